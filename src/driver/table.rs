//! What is mapped where.
//!
//! The table itself makes few driver calls. It hands out a [`Batch`] to map and [`Removed`] to
//! unmap, which borrow nothing, so that the heap can be unlocked while the driver works.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::addresses::{Addresses, Reserved};
use super::backend::{Address, Purpose};
use super::device::Device;
use super::mapping::{Mapping, open};
use super::owned::{AddressRange, Chunk};
use crate::error::Result;
use crate::span::Span;

/// The chunk for a new mapping.
pub(crate) enum Source {
    New(Purpose),
    Existing(Arc<Chunk>),
}

impl Source {
    fn existing(&self) -> Option<&Chunk> {
        if let Self::Existing(chunk) = self { Some(chunk) } else { None }
    }
}

/// Mappings that are to be made.
pub(crate) struct Batch {
    device: Arc<Device>,
    peers: Vec<u32>,
    items: Vec<(Span, Source, Arc<AddressRange>)>,
}

impl Batch {
    /// The bytes that it will take from the card.
    pub fn new_bytes(&self) -> usize {
        let is_new =
            |source: &Source| matches!(source, Source::New(it) if *it != Purpose::Overflow);
        self.items.iter().filter(|item| is_new(&item.1)).map(|(span, ..)| span.len).sum()
    }

    /// Makes every mapping, or else none.
    pub fn run(self) -> Result<Vec<Mapping>> {
        // An unmap that is still owed could be in the way.
        self.device.retry_owed()?;
        let mut mappings = Vec::with_capacity(self.items.len());
        let are_joined =
            |a: &(Span, _, _), b: &(Span, _, _)| a.0.end() == b.0.start && Arc::ptr_eq(&a.2, &b.2);
        for run in self.items.chunk_by(are_joined) {
            // Dropped before `mappings` on a failure, since dropping a mapping takes its chunk's lock.
            let _locks = Chunk::lock_all(run.iter().filter_map(|item| item.1.existing()).collect());
            // An unmap that has become owed since would be made with no chunk's lock.
            self.device.check_owed()?;
            for (span, source, addresses) in run {
                let chunk = match source {
                    Source::New(purpose) => Chunk::create(&self.device, span.len, *purpose)?,
                    Source::Existing(chunk) => Arc::clone(chunk),
                };
                mappings.push(Mapping::new(chunk, span.start, addresses)?);
            }
            let whole = Span::between(run[0].0.start, run[run.len() - 1].0.end());
            open(&self.device, whole, run.len(), &self.peers)?;
        }
        Ok(mappings)
    }
}

/// Addresses to give back to the driver.
#[derive(Default)]
pub(crate) struct Discards {
    pub unmap: Vec<Span>,
    /// These are unmapped too, and then freed.
    pub unreserve: Vec<Span>,
}

impl Discards {
    pub fn unmap(unmap: Vec<Span>) -> Self {
        Self { unmap, ..Self::default() }
    }

    pub fn unreserve(addresses: Span) -> Self {
        Self { unreserve: vec![addresses], ..Self::default() }
    }
}

/// What has left the table. Dropping it unmaps, releases and unreserves.
pub(crate) struct Removed {
    mappings: Vec<Mapping>,
    addresses: Vec<Reserved>,
}

impl Removed {
    /// Does what a drop does, and returns the addresses that only part of a reservation had.
    pub fn finish(mut self) -> Vec<Reserved> {
        drop(self.mappings);
        self.addresses.retain(|it| !it.is_whole());
        self.addresses
    }
}

pub(crate) struct PageTable {
    mappings: BTreeMap<Address, Mapping>,
    pub addresses: Addresses,
    /// The other devices that new mappings are opened to.
    pub peers: Vec<u32>,
    device: Arc<Device>,
}

impl PageTable {
    pub fn new(device: &Arc<Device>) -> Self {
        let (mappings, addresses, peers) = Default::default();
        Self { mappings, addresses, peers, device: Arc::clone(device) }
    }

    pub fn reserve(&mut self, len: usize, align: usize) -> Result<Span> {
        Ok(self.addresses.add(AddressRange::reserve(&self.device, len, align)?))
    }

    /// The mappings that start in `span`, in order.
    pub fn within(&self, span: Span) -> impl DoubleEndedIterator<Item = &Mapping> {
        self.mappings.range(span.start..span.end()).map(|(_, mapping)| mapping)
    }

    pub fn all(&self) -> impl Iterator<Item = &Mapping> {
        self.mappings.values()
    }

    /// The mapping that has the byte at `address`.
    pub fn around(&self, address: Address) -> Option<&Mapping> {
        self.within(Span::between(0, address + 1))
            .next_back()
            .filter(|it| it.span.contains(address))
    }

    /// The items of a batch that shows the chunks at `from` again, from `to` on.
    pub fn aliases(&self, from: Span, to: Address) -> impl Iterator<Item = (Span, Source)> {
        self.within(from).filter_map(move |mapping| {
            let span = mapping.span.moved(from.start, to);
            Some((span, Source::Existing(Arc::clone(mapping.chunk()?))))
        })
    }

    /// As [`aliases`](Self::aliases), for several primary ranges side by side.
    pub fn aliases_in_row(
        &self,
        primaries: &[Span],
        to: Address,
    ) -> impl Iterator<Item = (Span, Source)> {
        Span::row(primaries, to).flat_map(|(primary, at)| self.aliases(primary, at.start))
    }

    /// Each item's addresses are reserved here, and have nothing mapped.
    pub fn batch(&self, items: impl IntoIterator<Item = (Span, Source)>) -> Batch {
        let with_range = |(span, source): (Span, Source)| {
            Some((span, source, Arc::clone(self.addresses.around(span.start)?)))
        };
        let items = items.into_iter().filter_map(with_range).collect();
        Batch { device: Arc::clone(&self.device), peers: self.peers.clone(), items }
    }

    /// Each of `mappings` is at a free address, or at a place that was kept for it.
    pub fn insert(&mut self, mappings: impl IntoIterator<Item = Mapping>) {
        self.mappings.extend(mappings.into_iter().map(|mapping| (mapping.span.start, mapping)));
    }

    pub fn remove(&mut self, Discards { unmap, unreserve }: Discards) -> Removed {
        let spans = unmap.iter().chain(&unreserve);
        let starts: Vec<_> =
            spans.flat_map(|&it| self.within(it)).map(|it| it.span.start).collect();
        Removed {
            mappings: starts.iter().filter_map(|start| self.mappings.remove(start)).collect(),
            addresses: unreserve
                .iter()
                .filter_map(|span| self.addresses.remove(span.start))
                .collect(),
        }
    }

    /// Opens the first mapping from `address` on to every peer, and returns where it ends.
    pub fn open_next(&self, address: Address) -> Result<Option<Address>> {
        let mut later = self.within(Span::between(address, usize::MAX));
        let next = later.find(|mapping| mapping.chunk().is_some()).map(|mapping| mapping.span);
        next.map(|span| open(&self.device, span, 1, &self.peers).map(|()| span.end())).transpose()
    }
}
