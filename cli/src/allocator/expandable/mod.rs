//! A model of PyTorch's allocator with `expandable_segments:True`, and its other settings at their
//! defaults. It only counts bytes.

mod area;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use vmpool_cli::error::{Error, Result};

use self::area::{Area, Place};
use super::interface::{Allocator, Usage};

/// Every size is rounded up to a multiple of this.
const QUANTUM: u64 = 512;
/// Blocks up to this size have a segment of their own on each stream, with smaller pages.
const MAX_SMALL: u64 = 1 << 20;
/// The default allocator packs larger blocks below this size into segments of a large page.
const MAX_PACKED: u64 = 10 << 20;
const SMALL_PAGE: u64 = 2 << 20;
pub const LARGE_PAGE: u64 = 20 << 20;

/// A stream and a page size. Segments share no memory.
type Key = (Option<u16>, u64);

/// What ends the allocator's growth.
#[derive(Clone, Copy)]
pub enum Bound {
    /// A card with this many bytes for PyTorch.
    Card(u64),
    /// `set_per_process_memory_fraction`, in bytes. It is checked against the segment that the
    /// default allocator would make for a request, and not against the pages that are missing.
    Fraction(u64),
}

pub struct Expandable {
    areas: BTreeMap<Key, Area>,
    bound: Bound,
    usage: Usage,
}

pub struct Block {
    key: Key,
    start: u64,
    bytes: u64,
}

impl Expandable {
    pub fn new(bound: Bound) -> Self {
        Self { areas: BTreeMap::new(), bound, usage: Usage::default() }
    }

    /// What a request would add to the memory held. `None` is a stream that has no memory yet.
    pub fn growth(&mut self, bytes: u64, stream: Option<u16>) -> u64 {
        let (key, rounded) = classify(bytes, stream);
        self.area(key).find(rounded).map_or(rounded, |place| place.to_map)
    }

    fn area(&mut self, key: Key) -> &mut Area {
        self.areas.entry(key).or_insert_with(|| Area::new(key.1))
    }

    fn place_in_limit(&mut self, key: Key, bytes: u64) -> Option<Place> {
        let place = self.area(key).find(bytes)?;
        let (charge, most) = match self.bound {
            Bound::Card(most) => (place.to_map, most),
            Bound::Fraction(most) if bytes > MAX_SMALL && bytes < MAX_PACKED => (LARGE_PAGE, most),
            Bound::Fraction(most) => (bytes.next_multiple_of(SMALL_PAGE), most),
        };
        (place.to_map == 0 || self.usage.held + charge <= most).then_some(place)
    }
}

/// The segment for a request, and its rounded size.
fn classify(bytes: u64, stream: Option<u16>) -> (Key, u64) {
    let page = if bytes <= MAX_SMALL { SMALL_PAGE } else { LARGE_PAGE };
    ((stream, page), bytes.checked_next_multiple_of(QUANTUM).unwrap_or(bytes))
}

impl Allocator for Expandable {
    type Block = Block;

    fn alloc(&mut self, bytes: u64, stream: u16) -> Result<Block> {
        let (key, bytes) = classify(bytes, Some(stream));
        let mut place = self.place_in_limit(key, bytes);
        if place.is_none() {
            self.trim()?;
            place = self.place_in_limit(key, bytes);
        }
        let Place { start, to_map } = place.ok_or(Error::OutOfMemory("out of memory".into()))?;
        self.area(key).take(start, bytes);
        self.usage.held += to_map;
        self.usage.peak_held = self.usage.peak_held.max(self.usage.held);
        Ok(Block { key, start, bytes })
    }

    fn free(&mut self, Block { key, start, bytes }: Block) {
        self.area(key).give_back(start, bytes);
    }

    fn trim(&mut self) -> Result<()> {
        self.usage.held -= self.areas.values_mut().map(Area::release).sum::<u64>();
        Ok(())
    }

    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }

    fn usage(&mut self) -> Result<Usage> {
        Ok(self.usage)
    }
}
