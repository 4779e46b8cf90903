//! The heap's lock, and the numbers by which it and the lists of small blocks know threads.

mod locked;
pub(crate) mod shard;

pub(crate) use self::locked::{Guard, Locked};
