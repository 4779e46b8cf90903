//! The C interface of vmpool. `include/vmpool.h` is generated from this crate, so its types
//! carry their C names.

#![allow(non_camel_case_types)]

mod block;
mod fork;
mod graph;
mod options;
mod pool;
mod stats;
mod status;

pub use block::*;
pub use graph::*;
pub use options::*;
pub use pool::*;
pub use stats::*;
pub use status::*;
