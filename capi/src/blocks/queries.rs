//! What can be asked of a live block. Each function gives `None` if no block starts at the address.

use std::sync::Arc;

use vmpool::Ticket;

use super::table::{BLOCKS, Block};
use crate::streams::{StreamRef, Streams};

/// The size that the block was allocated with.
pub(crate) fn size_of(address: usize) -> Option<usize> {
    with_block(address, |block| Some(block.buffer.as_ref()?.len()))
}

/// The streams of the block's pool.
pub(crate) fn streams_of(address: usize) -> Option<Arc<Streams>> {
    BLOCKS.search(address, |shard| {
        let block = &shard.entries.get(address)?.value;
        let count = block.buffer.as_ref().map(|_| &shard.local[block.counted_in])?;
        Some(Arc::clone(count.stream.as_ref()?.streams()))
    })
}

/// Makes `stream`, of the same pool, a user of the block until that is freed.
pub(crate) fn record_use(address: usize, stream: &StreamRef) -> Option<vmpool::Result<()>> {
    with_block(address, |Block { buffer, recorded_streams, .. }| {
        Some(buffer.as_ref()?.record_use(stream.get()).map(|()| stream.add_to(recorded_streams)))
    })
}

pub(crate) fn export(address: usize) -> Option<vmpool::Result<Ticket>> {
    with_block(address, |block| Some(block.buffer.as_ref()?.export()))
}

fn with_block<R>(address: usize, step: impl Fn(&mut Block) -> Option<R>) -> Option<R> {
    BLOCKS.search(address, |shard| step(&mut shard.entries.get(address)?.value))
}
