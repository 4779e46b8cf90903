//! Offsets for buffers whose lifetimes are known before anything runs.
//!
//! Describe the buffers as [`Lifetimes`] or as a [`TaskGraph`], and solve. The [`Plan`] gives each
//! buffer an offset, so that buffers which are never in use together share bytes.
//!
//! This crate knows nothing of GPUs. `vmpool::plan` re-exports it, and places plans in a pool.

#![forbid(unsafe_code)]

mod check;
mod error;
mod input;
mod plan;
mod problem;
mod solve;

pub use error::PlanError;
pub use input::{BufferId, Shape, TaskId};
pub use plan::{Allocator, Plan};
pub use problem::{Lifetimes, TaskGraph};
