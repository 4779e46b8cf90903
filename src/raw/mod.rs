//! Blocks that are owned by their address alone, as foreign code owns memory.
//!
//! [`Table`] finds a block from its address. `DeviceBuffer::into_raw` keeps its blocks in one, and
//! the C interface keeps its own in another, so neither can free the other's. The PyTorch shim and
//! `vmpool run` keep what they know of a block in its entry of the C interface's table.

mod buffer;
mod entries;
mod table;

pub use self::entries::{Entries, Entry};
pub use self::table::{OwnShard, Shard, Table};
