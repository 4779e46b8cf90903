//! Offsets for buffers whose lifetimes are known before anything runs.
//!
//! Describe the buffers as [`Lifetimes`] or as a [`TaskGraph`], and solve. The [`Plan`] gives each
//! buffer an offset, so that buffers which are never in use together share bytes. Solving needs no
//! GPU. [`Plan::place`] then takes the memory from a pool, and hands it out as typed views.
//!
//! ```
//! use std::time::Duration;
//! use vmpool::plan::Lifetimes;
//!
//! let mut query = Lifetimes::new();
//! let scanned = query.add(0..2, 4096, 256)?;
//! let filtered = query.add(1..3, 1024, 256)?;
//! let sorted = query.add(2..4, 4096, 256)?;
//!
//! let plan = query.solve(Duration::from_secs(1))?;
//! assert_eq!(plan.peak_bytes(), 5120);
//! assert_eq!(plan.offset(scanned), plan.offset(sorted));
//! assert_ne!(plan.offset(scanned), plan.offset(filtered));
//! # Ok::<(), vmpool::plan::PlanError>(())
//! ```

#![forbid(unsafe_code)]

mod check;
mod error;
mod placed;
mod problem;
mod solve;

pub use error::PlanError;
pub use placed::{Placed, Views};
pub use problem::{BufferId, Lifetimes, TaskGraph, TaskId};

use problem::Shape;

/// An offset for each buffer, which the checker has accepted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    shapes: Vec<Shape>,
    offsets: Vec<u64>,
    peak_bytes: u64,
    lower_bound_bytes: u64,
}

impl Plan {
    /// The bytes that the plan needs: where its highest buffer ends.
    pub fn peak_bytes(&self) -> u64 {
        self.peak_bytes
    }

    /// The most bytes that can be live at once. No plan needs fewer, and the best may need more.
    pub fn lower_bound_bytes(&self) -> u64 {
        self.lower_bound_bytes
    }

    /// Where `buffer` starts, or `None` if the plan has no such buffer.
    pub fn offset(&self, buffer: BufferId) -> Option<u64> {
        self.offsets.get(buffer.index()).copied()
    }

    /// Where each buffer starts, in the order in which they were added.
    pub fn offsets(&self) -> &[u64] {
        &self.offsets
    }
}
