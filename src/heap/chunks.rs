//! The chunks, by home address, each with every mapping that it has.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::backend::{Address, Purpose};
use crate::error::Result;
use crate::memory::{Device, ManagedSlab, Mapping, Physical};
use crate::placement::Span;

/// Names a chunk for good: unlike its home or its handle, never used again.
pub(super) type Serial = u64;

pub(super) struct Chunk {
    pub home: Span,
    pub serial: Serial,
    /// Counted blocks that end inside it. See `recut`.
    pub edges: u32,
    // Before `backing`, so that they drop first.
    mappings: Vec<Mapping>,
    backing: Backing,
}

pub(super) enum Backing {
    Physical(Physical),
    Managed { _slab: ManagedSlab },
}

impl Chunk {
    /// A chunk that is not mapped anywhere yet, not even at home.
    pub fn new(home: Span, backing: Backing) -> Self {
        Self { home, serial: 0, edges: 0, mappings: Vec::new(), backing }
    }

    pub fn create(device: &Arc<Device>, home: Span, purpose: Purpose) -> Result<Self> {
        Ok(Self::new(home, Backing::Physical(Physical::create(device, home.len, purpose)?)))
    }

    pub fn map(&mut self, at: Address) -> Result<()> {
        if let Backing::Physical(physical) = &self.backing {
            // Most chunks only ever have one.
            self.mappings.reserve_exact(1);
            self.mappings.push(physical.map(at)?);
        }
        Ok(())
    }

    /// Drops the mappings that start in `span`.
    pub fn unmap(&mut self, span: Span) {
        self.mappings.retain(|mapping| !span.contains(mapping.start));
    }

    pub fn unmap_all(&mut self) {
        self.mappings.clear();
    }

    /// Where it is mapped.
    pub fn places(&self) -> impl Iterator<Item = Address> {
        self.mappings.iter().map(|mapping| mapping.start)
    }

    pub fn is_mapped_at_home(&self) -> bool {
        matches!(self.backing, Backing::Managed { .. })
            || self.places().any(|at| at == self.home.start)
    }
}

#[derive(Default)]
pub(super) struct Chunks {
    by_home: BTreeMap<Address, Chunk>,
    last_serial: Serial,
}

impl Chunks {
    pub fn len(&self) -> usize {
        self.by_home.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Chunk> {
        self.by_home.values()
    }

    pub fn insert(&mut self, mut chunk: Chunk) {
        self.last_serial += 1;
        chunk.serial = self.last_serial;
        self.by_home.insert(chunk.home.start, chunk);
    }

    pub fn remove(&mut self, home: Address) -> Option<Chunk> {
        self.by_home.remove(&home)
    }

    /// Unmaps and releases the chunks whose homes start in `span`.
    pub fn release(&mut self, span: Span) {
        while let Some((&home, _)) = self.by_home.range(span.start..span.end()).next() {
            self.remove(home);
        }
    }

    pub fn around(&self, address: Address) -> Option<&Chunk> {
        let before = self.by_home.range(..=address).next_back();
        before.map(|(_, chunk)| chunk).filter(|chunk| chunk.home.contains(address))
    }

    pub fn around_mut(&mut self, address: Address) -> Option<&mut Chunk> {
        let before = self.by_home.range_mut(..=address).next_back();
        before.map(|(_, chunk)| chunk).filter(|chunk| chunk.home.contains(address))
    }

    /// The chunks that have a byte in `span`, in order.
    pub fn under(&self, span: Span) -> impl Iterator<Item = &Chunk> {
        self.by_home.range(self.first_under(span)..span.end()).map(|(_, chunk)| chunk)
    }

    pub fn under_mut(&mut self, span: Span) -> impl Iterator<Item = &mut Chunk> {
        self.by_home.range_mut(self.first_under(span)..span.end()).map(|(_, chunk)| chunk)
    }

    /// From the first chunk boundary in `span` to the last, its own ends included. `None` if it
    /// lies inside one chunk.
    pub fn whole(&self, span: Span) -> Option<Span> {
        let (first, last) = (self.around(span.start)?.home, self.around(span.end() - 1)?.home);
        let start = if first.start == span.start { span.start } else { first.end() };
        let end = if last.end() == span.end() { span.end() } else { last.start };
        (start <= end).then(|| Span::between(start, end))
    }

    /// Maps the chunks under `homes` side by side from `at`, and returns where they end.
    pub fn map_in_row(&mut self, homes: &[Span], mut at: Address) -> Result<Address> {
        for &home in homes {
            for chunk in self.under_mut(home) {
                chunk.map(at)?;
                at += chunk.home.len;
            }
        }
        Ok(at)
    }

    /// Drops the mappings that the chunks under `homes` have in `window`.
    pub fn unmap(&mut self, homes: &[Span], window: Span) {
        for &home in homes {
            self.under_mut(home).for_each(|chunk| chunk.unmap(window));
        }
    }

    fn first_under(&self, span: Span) -> Address {
        self.around(span.start).map_or(span.start, |chunk| chunk.home.start)
    }
}
