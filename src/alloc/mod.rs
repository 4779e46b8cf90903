//! Makes and frees blocks on a stream.
//!
//! `Stream::alloc`, in `buffer`, calls `Block::new`, which tries these in order:
//!
//! 1. `take_own`: this thread's small-block list or the stream's local heap, with no lock.
//! 2. `take_warm`: the same under a lock, and then any mapped memory that is ready for the stream.
//! 3. `cold::take`: a miss. It locks the whole heap and runs the steps of `shortage`, most often only
//!    as far as ordinary growth.

mod block;
mod callbacks;
mod cold;
mod export;
mod fallbacks;
mod graph;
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
pub(crate) use self::callbacks::{Callback, Progress};
pub(crate) use self::export::Beside;
pub(crate) use self::fallbacks::Fallbacks;
pub(crate) use self::shape::Shape;
pub(crate) use self::shortage::{Kind, Need, obtain};
pub(crate) use self::state::{Graph, Shared};
pub(crate) use self::uses::StreamUses;

pub use self::state::Stream;
