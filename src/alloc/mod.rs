//! The front end: a stream's handle, and the warm paths that make and free a block on it.
//!
//! A *lane* is the part of a stream's state that needs no lock. The rest is its record in the heap.

mod ahead;
mod block;
mod callbacks;
mod cold;
mod export;
mod forks;
mod handle;
mod large;
mod overflow;
mod poison;
mod resize;
mod shape;
#[cfg(feature = "cudarc")]
mod siblings;
mod stream;
mod uses;

pub(crate) use self::ahead::Ahead;
pub(crate) use self::block::Block;
pub(crate) use self::callbacks::{Callback, Fallbacks, Progress};
pub use self::handle::Stream;
pub(crate) use self::handle::{Kept, Scope, Shared};
pub(crate) use self::resize::moving_in_capture;
pub(crate) use self::shape::Shape;
pub(crate) use self::uses::StreamUses;
