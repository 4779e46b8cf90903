//! The solver: plain arithmetic on sizes and offsets.
//!
//! | file | its job |
//! |---|---|
//! | `item`, `deadline` | a buffer as the solver sees it, and when to stop |
//! | `timeline` | reduces steps to sections, and cuts a problem into independent parts |
//! | `sweep` | a first plan in O(n log n) |
//! | `reorder`, `occupancy` | first fit in ever better orders, for problems of any size |
//! | `search` | backtracking, which finds the exact fits that small, tight problems need |
//! | `portfolio` | shares the time among the parts and those methods |
//! | `graph`, `antichain` | which buffers of a task graph conflict, and their lower bound |

mod antichain;
mod deadline;
mod graph;
mod item;
mod occupancy;
mod portfolio;
mod reorder;
mod search;
mod sweep;
mod timeline;

use std::ops::Range;
use std::time::Duration;

use self::deadline::Deadline;
pub(super) use self::graph::graph;
pub(super) use self::item::Solution;
use crate::input::Shape;

pub(super) fn lifetimes(shapes: &[Shape], steps: &[Range<u64>], limit: Duration) -> Solution {
    portfolio::solve(shapes, steps, Deadline::after(limit))
}
