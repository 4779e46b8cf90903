//! The solver: plain arithmetic on sizes and offsets.
//!
//! | file | its job |
//! |---|---|
//! | `timeline` | reduces steps to sections, and cuts a problem into independent parts |
//! | `sweep` | a first plan in O(n log n) |
//! | `reorder`, `occupancy` | first fit in ever better orders, for problems of any size |
//! | `search` | backtracking, which finds the exact fits that small, tight problems need |
//! | `portfolio` | shares the time among the parts and those methods |
//! | `graph`, `antichain` | which buffers of a task graph conflict, and their lower bound |

mod antichain;
mod graph;
mod occupancy;
mod portfolio;
mod reorder;
mod search;
mod sweep;
mod timeline;

use std::ops::Range;
use std::time::{Duration, Instant};

use super::problem::Shape;
pub(super) use graph::graph;

/// Offsets that the checker has yet to see.
pub(super) struct Solution {
    pub offsets: Vec<u64>,
    pub lower_bound_bytes: u64,
}

pub(super) fn lifetimes(shapes: &[Shape], steps: &[Range<u64>], limit: Duration) -> Solution {
    portfolio::solve(shapes, steps, Deadline::after(limit))
}

/// A buffer of at least one byte, as the solver sees it.
#[derive(Clone, Copy, Debug)]
struct Item {
    /// Its place among the caller's buffers.
    id: usize,
    /// The first section in which it is live.
    start: usize,
    /// The section after its last.
    end: usize,
    size: u64,
    /// The size with the padding that no other buffer's alignment lets it use.
    footprint: u64,
    alignment: u64,
}

impl Item {
    fn span(&self) -> Range<usize> {
        self.start..self.end
    }

    /// The lowest offset that it may have at or above `offset`.
    fn align(&self, offset: u64) -> u64 {
        if self.alignment.is_power_of_two() {
            (offset + self.alignment - 1) & !(self.alignment - 1)
        } else {
            offset.next_multiple_of(self.alignment)
        }
    }
}

fn peak(items: &[Item], offsets: &[u64]) -> u64 {
    items.iter().zip(offsets).map(|(item, offset)| offset + item.size).max().unwrap_or(0)
}

/// When to stop. Kept as a start and a length, since an `Instant` cannot hold every sum.
#[derive(Clone, Copy)]
struct Deadline {
    start: Instant,
    limit: Duration,
}

impl Deadline {
    fn after(limit: Duration) -> Self {
        Self { start: Instant::now(), limit }
    }

    /// Leaves time to check the plan, which takes no longer than the setup so far, and 2% to spare.
    fn less_time_to_check(self) -> Self {
        Self { limit: self.limit.saturating_sub(self.start.elapsed() + self.limit / 50), ..self }
    }

    /// `None` once it has passed, for use with `?`.
    fn remains(self) -> Option<()> {
        (!self.passed()).then_some(())
    }

    fn passed(self) -> bool {
        self.start.elapsed() >= self.limit
    }
}
