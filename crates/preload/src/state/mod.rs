//! The pools, and what is known of the program's contexts, streams and blocks.
//!
//! Locks are taken in this order: a context's, the process's, and then one inside a pool or the C
//! interface.

pub mod blocks;
pub mod context_lock;
pub mod guest;
mod imports;
pub mod ledger;
pub mod libraries;
mod mempool;
mod periods;
mod pool;
pub mod pools;
mod process;
mod stream_uses;
pub mod sweeper;

pub use self::mempool::MemPool;
pub use self::pool::{ALIGNMENT, ContextPool, Refusal};
pub use self::process::{Capture, Grant, State, has_capture, mempool, read, write};
