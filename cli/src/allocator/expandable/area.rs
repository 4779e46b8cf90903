//! One expandable segment: a run of addresses, with pages mapped where blocks have needed them.

use std::collections::{BTreeMap, BTreeSet};

/// PyTorch opens another segment when one runs out of addresses. This one is too long for that.
const LENGTH: u64 = 1 << 62;

/// Addresses with no block in them. Neighbours of the same kind are always joined.
#[derive(Clone, Copy)]
struct Span {
    bytes: u64,
    is_mapped: bool,
}

pub struct Area {
    page: u64,
    /// By their starts.
    spans: BTreeMap<u64, Span>,
    /// The size and start of each mapped span.
    free: BTreeSet<(u64, u64)>,
    /// The start of each other span.
    unmapped: BTreeSet<u64>,
}

/// Where a block would go, and the bytes that must be mapped for it.
#[derive(Clone, Copy)]
pub struct Place {
    pub start: u64,
    pub to_map: u64,
}

impl Area {
    pub fn new(page: u64) -> Self {
        let (spans, free, unmapped) = Default::default();
        let mut area = Self { page, spans, free, unmapped };
        area.insert(0, LENGTH / page * page, false);
        area
    }

    /// Mapped memory if any will do, and otherwise the lowest addresses that mapping can serve.
    pub fn find(&self, bytes: u64) -> Option<Place> {
        let mapped = self.best_fit(bytes).map(|start| Place { start, to_map: 0 });
        mapped.or_else(|| {
            self.unmapped.iter().find_map(|&hole| {
                let start = self.ending_at(hole).map_or(hole, |(start, _)| start);
                Some(Place { start, to_map: self.missing(start, bytes)? })
            })
        })
    }

    /// Gives out `bytes` at a place that [`Self::find`] has just chosen.
    pub fn take(&mut self, start: u64, bytes: u64) {
        let (end, mut at) = (start + bytes, start);
        while at < end {
            let span = self.remove(at);
            at += span.bytes;
            if at > end {
                let mapped_end = if span.is_mapped { at } else { end.next_multiple_of(self.page) };
                self.insert(mapped_end, at - mapped_end, false);
                self.insert(end, mapped_end - end, true);
            }
        }
    }

    pub fn give_back(&mut self, start: u64, bytes: u64) {
        self.insert(start, bytes, true);
    }

    /// Unmaps the pages that no block touches, and gives their bytes.
    pub fn release(&mut self) -> u64 {
        let mut released = 0;
        for (bytes, start) in self.free.range((self.page, 0)..).copied().collect::<Vec<_>>() {
            let end = start + bytes;
            let (first, last) = (start.next_multiple_of(self.page), end - end % self.page);
            if first < last {
                self.remove(start);
                self.insert(start, first - start, true);
                self.insert(first, last - first, false);
                self.insert(last, end - last, true);
                released += last - first;
            }
        }
        released
    }

    /// The smallest free span that fits. One that could grow counts with its room to grow, so it
    /// gives way to the next in size for as long as that is less.
    fn best_fit(&self, bytes: u64) -> Option<u64> {
        let reach = |&(bytes, start): &(u64, u64)| {
            bytes + self.spans.get(&(start + bytes)).map_or(0, |hole| hole.bytes)
        };
        let mut fitting = self.free.range((bytes, 0)..);
        let mut best = fitting.next()?;
        while let Some(next) = fitting.next().filter(|next| reach(next) < reach(best)) {
            best = next;
        }
        Some(best.1)
    }

    /// The unmapped bytes in the pages of a block at `start`, unless another block is in its way.
    fn missing(&self, start: u64, bytes: u64) -> Option<u64> {
        let end = start.checked_add(bytes).filter(|&end| end <= LENGTH)?;
        let (mut at, mut missing) = (start, 0);
        while at < end {
            let span = self.spans.get(&at)?;
            if !span.is_mapped {
                missing += span.bytes.min(end.next_multiple_of(self.page) - at);
            }
            at += span.bytes;
        }
        Some(missing)
    }

    fn ending_at(&self, end: u64) -> Option<(u64, Span)> {
        let (&start, &span) = self.spans.range(..end).next_back()?;
        (start + span.bytes == end).then_some((start, span))
    }

    fn insert(&mut self, mut start: u64, mut bytes: u64, is_mapped: bool) {
        if bytes == 0 {
            return;
        }
        if self.spans.get(&(start + bytes)).is_some_and(|next| next.is_mapped == is_mapped) {
            bytes += self.remove(start + bytes).bytes;
        }
        if let Some((before, _)) = self.ending_at(start).filter(|it| it.1.is_mapped == is_mapped) {
            (start, bytes) = (before, bytes + self.remove(before).bytes);
        }
        self.spans.insert(start, Span { bytes, is_mapped });
        _ = if is_mapped { self.free.insert((bytes, start)) } else { self.unmapped.insert(start) };
    }

    fn remove(&mut self, start: u64) -> Span {
        let span = self.spans.remove(&start).expect("a span starts there");
        self.free.remove(&(span.bytes, start));
        self.unmapped.remove(&start);
        span
    }
}
