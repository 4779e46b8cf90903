//! A first plan in O(n log n), whatever the input: what a best-fit allocator would do.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use super::item::Item;

/// Offsets for items that are sorted by their first section.
pub(super) fn best_fit(items: &[Item]) -> Vec<u64> {
    let mut gaps = Gaps::default();
    gaps.insert(0, u64::MAX);
    let mut live = BinaryHeap::new();
    let place = |item: &Item| {
        while let Some(&Reverse((end, from, to))) = live.peek()
            && end <= item.start
        {
            live.pop();
            gaps.free(from, to);
        }
        let offset = gaps.take(item);
        live.push(Reverse((item.end, offset, offset + item.footprint)));
        offset
    };
    items.iter().map(place).collect()
}

/// The free ranges. The last is longer than all items together.
#[derive(Default)]
struct Gaps {
    end_by_start: BTreeMap<u64, u64>,
    by_length: BTreeSet<(u64, u64)>,
}

impl Gaps {
    fn take(&mut self, item: &Item) -> u64 {
        let shortest = |length| self.by_length.range((length, 0)..).next().copied();
        let (length, start) = shortest(item.footprint)
            .filter(|&(length, start)| item.align(start) + item.footprint <= start + length)
            .or_else(|| shortest(item.footprint + item.alignment - 1))
            .expect("the last gap holds any item");
        let offset = item.align(start);
        self.remove(start);
        self.insert(start, offset);
        self.insert(offset + item.footprint, start + length);
        offset
    }

    fn free(&mut self, mut start: u64, end: u64) {
        if let Some((&below, &below_end)) = self.end_by_start.range(..start).next_back()
            && below_end == start
        {
            self.remove(below);
            start = below;
        }
        let end = self.remove(end).unwrap_or(end);
        self.insert(start, end);
    }

    fn insert(&mut self, start: u64, end: u64) {
        if start < end {
            self.end_by_start.insert(start, end);
            self.by_length.insert((end - start, start));
        }
    }

    /// Removes the gap at `start`, if there is one, and returns its end.
    fn remove(&mut self, start: u64) -> Option<u64> {
        let end = self.end_by_start.remove(&start)?;
        self.by_length.remove(&(end - start, start));
        Some(end)
    }
}
