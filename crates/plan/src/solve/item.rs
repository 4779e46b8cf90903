//! What every method of the solver takes, and what it gives.

use std::ops::Range;

/// Offsets that the checker has yet to see.
pub(crate) struct Solution {
    pub offsets: Vec<u64>,
    pub lower_bound_bytes: u64,
}

/// A buffer of at least one byte, as the solver sees it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Item {
    /// Its place among the caller's buffers.
    pub id: usize,
    /// The first section in which it is live.
    pub start: usize,
    /// The section after its last.
    pub end: usize,
    pub size: u64,
    /// The size with the padding that no other buffer's alignment lets it use.
    pub footprint: u64,
    pub alignment: u64,
}

impl Item {
    pub fn span(&self) -> Range<usize> {
        self.start..self.end
    }

    /// The lowest offset that it may have at or above `offset`.
    pub fn align(&self, offset: u64) -> u64 {
        if self.alignment.is_power_of_two() {
            (offset + self.alignment - 1) & !(self.alignment - 1)
        } else {
            offset.next_multiple_of(self.alignment)
        }
    }
}

pub(super) fn peak(items: &[Item], offsets: &[u64]) -> u64 {
    items.iter().zip(offsets).map(|(item, offset)| offset + item.size).max().unwrap_or(0)
}
