//! Locks that cost their usual user no locked instruction, for vmpool and its C interface.
//!
//! This crate is internal to vmpool, and its interface may change in any release.

pub mod exclusion;
mod fence;
mod locked;
pub mod shard;
mod sharded;
pub mod sync;
mod thread;

pub use self::locked::{Bypass, Guard, Locked};
pub use self::sharded::{OwnShard, Sharded};
pub use self::thread::Thread;
