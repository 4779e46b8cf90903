//! Makes and frees blocks on a stream.
//!
//! `block` has the warm paths, which take a small block from a lock-free list, or through `large` a
//! large one from the stream's local heap. `cold` goes to the heap when those have nothing, and
//! `shortage` says what to try when the heap has nothing either.

mod block;
mod callbacks;
mod cold;
mod export;
mod large;
mod poison;
mod shape;
mod shortage;
#[cfg(feature = "cudarc")]
mod siblings;
mod state;
mod stream;
mod uses;

pub(crate) use self::block::Block;
pub(crate) use self::callbacks::{Callback, Fallbacks, Progress};
pub(crate) use self::export::Beside;
pub(crate) use self::shape::Shape;
pub(crate) use self::shortage::{Need, obtain};
pub(crate) use self::state::{Kept, Scope, Shared};
pub(crate) use self::uses::StreamUses;

pub use self::state::Stream;
