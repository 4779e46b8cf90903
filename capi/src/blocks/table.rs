//! The table of blocks, and what it keeps for each.

use vmpool::DeviceBuffer;
use vmpool::internal::{self, Table};

use super::stream_counts::StreamCounts;
use crate::status::Failure;
use crate::status::vmpool_status::VMPOOL_UNKNOWN_POINTER;
use crate::streams::StreamRef;

pub(super) static BLOCKS: Table<Block, StreamCounts> = Table::empty();

pub(super) type Entry = internal::Entry<Block>;
pub(super) type Shard = internal::Shard<Block, StreamCounts>;
pub(super) type OwnShard = internal::OwnShard<'static, Block, StreamCounts>;

#[derive(Default)]
pub(super) struct Block {
    /// `None` in a spare entry, and in one that is there only for its user data.
    pub buffer: Option<DeviceBuffer<u8>>,
    /// Which of the shard's stream counts includes it.
    pub counted_in: usize,
    /// Its stream may be gone, so it is counted on the pool's own: see [`super::detached`].
    pub is_detached: bool,
    /// The other streams that have used it.
    pub recorded_streams: Vec<StreamRef>,
    /// An exposed pointer, or zero.
    pub user_data: usize,
}

/// The failure for an address at which the table has no block.
#[cold]
pub(super) fn unknown(address: usize) -> Failure {
    let causes = "it was already freed, points inside a block, or is not from vmpool";
    Failure::new(VMPOOL_UNKNOWN_POINTER, format!("no live block starts at {address:#x}: {causes}"))
}
