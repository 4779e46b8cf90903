//! The C interface of vmpool. `include/vmpool.h` is generated from this crate, so its types
//! carry their C names.
//!
//! C frees by pointer alone and names a stream by its handle, so this crate keeps the books that
//! Rust's values make needless. `ledger` has each thread's blocks, `streams` a pool's streams, and
//! `usage` its counts. `put_off` holds back a Python program's needless trims. The other modules
//! are the exported functions.

#![allow(non_camel_case_types)]

mod block;
mod copy;
mod fork;
mod graph;
mod ledger;
mod options;
mod pool;
/// cbindgen:ignore
mod put_off;
mod sharing;
mod sleep;
mod stats;
mod status;
mod streams;
#[cfg(test)]
mod tests;
mod usage;
mod vector;

pub use block::*;
pub use copy::*;
pub use graph::*;
pub use options::*;
pub use pool::*;
pub use sharing::*;
pub use sleep::*;
pub use stats::*;
pub use status::*;
pub use vector::*;
