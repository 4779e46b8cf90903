//! `vmpool-lock` for loom: the shipped locks, over stand-ins for what they ask of the system.

#[path = "../../../crates/lock/src/exclusion/mod.rs"]
pub mod exclusion;
#[path = "../../../crates/lock/src/locked.rs"]
mod locked;
#[path = "../../../crates/lock/src/sharded.rs"]
mod sharded;

pub mod cost;
mod mortal;
pub mod shard;
pub mod sync;
mod thread;

pub use self::locked::{Bypass, Guard, Locked};
pub use self::sharded::{OwnShard, Sharded};
pub use self::thread::Thread;
