//! Which bytes are taken in which sections, so that first fit need not visit each live buffer.
//!
//! A segment tree over the sections. Its nodes hold merged runs of bytes, and buffers that touch
//! cost one run however many they are.

use super::item::Item;
use super::reorder::FirstFit;
use super::timeline;

/// Sorted ranges of bytes that neither overlap nor touch.
#[derive(Clone, Default)]
struct Runs(Vec<(u64, u64)>);

impl Runs {
    /// Returns whether any of the bytes were new.
    fn add(&mut self, start: u64, end: u64) -> bool {
        let first = self.0.partition_point(|run| run.1 < start);
        let touched = self.0[first..].iter().take_while(|run| run.0 <= end).count();
        if touched == 0 {
            self.0.insert(first, (start, end));
            return true;
        }
        let merged = (start.min(self.0[first].0), end.max(self.0[first + touched - 1].1));
        self.0.drain(first + 1..first + touched);
        std::mem::replace(&mut self.0[first], merged) != merged
    }
}

pub(super) struct Occupancy {
    /// Node 1 is the root, node `n` has children `2n` and `2n + 1`, and section 0 is this node.
    leaves: usize,
    /// For each node, the bytes of items that span it but not its parent.
    throughout: Vec<Runs>,
    /// For each node, the union of `throughout` over its subtree.
    somewhere: Vec<Runs>,
}

impl Occupancy {
    pub fn new(items: &[Item]) -> Self {
        let leaves = timeline::sections(items).next_power_of_two();
        let empty = vec![Runs::default(); 2 * leaves];
        Self { leaves, throughout: empty.clone(), somewhere: empty }
    }

    /// The fewest nodes that make up the item's span.
    fn tiles(&self, item: &Item) -> impl Iterator<Item = usize> + use<> {
        let (mut next, end) = (self.leaves + item.start, self.leaves + item.end);
        std::iter::from_fn(move || {
            let level = (end - next).checked_ilog2()?.min(next.trailing_zeros());
            let node = next >> level;
            next += 1 << level;
            Some(node)
        })
    }

    fn lowest_gap(&self, item: &Item) -> u64 {
        let mut lists: Vec<&[(u64, u64)]> = Vec::with_capacity(64);
        lists.extend(self.tiles(item).map(|node| &self.somewhere[node].0[..]));
        let (mut left, mut right) = (self.leaves + item.start, self.leaves + item.end - 1);
        while left > 1 {
            (left, right) = (left / 2, right / 2);
            lists.push(&self.throughout[left].0);
            if right != left {
                lists.push(&self.throughout[right].0);
            }
        }
        lists.retain(|runs| !runs.is_empty());

        let mut offset = 0;
        loop {
            let before = offset;
            for runs in lists.iter_mut().rev() {
                while let [(start, end), rest @ ..] = *runs
                    && *start < offset + item.footprint
                {
                    offset = offset.max(item.align(*end));
                    *runs = rest;
                }
            }
            if offset == before {
                return offset;
            }
        }
    }
}

impl FirstFit for Occupancy {
    fn clear(&mut self) {
        self.throughout.iter_mut().chain(&mut self.somewhere).for_each(|runs| runs.0.clear());
    }

    fn place(&mut self, item: &Item) -> u64 {
        let start = self.lowest_gap(item);
        let end = start + item.footprint;
        for mut node in self.tiles(item) {
            self.throughout[node].add(start, end);
            while node > 0 && self.somewhere[node].add(start, end) {
                node /= 2;
            }
        }
        start
    }
}
