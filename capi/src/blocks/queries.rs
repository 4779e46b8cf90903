//! What can be asked of a live block. Each function fails if no block starts at the address.

use std::ffi::c_void;
use std::sync::Arc;

use vmpool::DeviceBuffer;

use super::table::{BLOCKS, Block, unknown};
use crate::status::vmpool_status::VMPOOL_INVALID_ARGUMENT;
use crate::status::{Failure, Outcome};
use crate::streams::StreamRef;

/// Shows `look` the block's buffer, with its shard locked.
pub(crate) fn with_buffer<R>(address: usize, look: impl Fn(&DeviceBuffer<u8>) -> R) -> Outcome<R> {
    find(address, |block, _| block.buffer.as_ref().map(&look))
}

/// As [`with_buffer`], for a caller who needs the block's stream.
pub(crate) fn with_attached_buffer<R>(
    address: usize,
    look: impl Fn(&DeviceBuffer<u8>) -> R,
) -> Outcome<R> {
    let found = find(address, |block, _| {
        block.buffer.as_ref().map(|buffer| (!block.is_detached).then(|| look(buffer)))
    })?;
    let message = "this block is from vmpool_alloc_async, and its stream may be gone: \
                   it cannot be exported, and only vmpool_free_async frees it";
    found.ok_or_else(|| Failure::new(VMPOOL_INVALID_ARGUMENT, message))
}

/// The start and the size of the block that `address` lies in, unless that has been cut up.
pub(crate) fn extent_around(address: usize) -> Option<[usize; 2]> {
    BLOCKS
        .search(address, |shard| shard.entries.containing(address).map(|it| [it.address, it.size]))
}

/// Makes the stream `raw` a user of the block until that is freed.
///
/// # Safety
/// `raw` must be null, or a stream that stays valid until then.
pub(crate) unsafe fn record_use(address: usize, raw: *mut c_void) -> Outcome {
    let streams = find(address, |_, own| Some(Arc::clone(own.streams())))?;
    // SAFETY: passed on to the caller.
    let stream = unsafe { streams.acquire(raw) }?;
    Ok(find(address, |Block { buffer, recorded_streams, .. }, _| {
        Some(buffer.as_ref()?.record_use(stream.get()).map(|()| stream.add_to(recorded_streams)))
    })??)
}

/// Shows `look` the block and its own stream.
fn find<R>(address: usize, look: impl Fn(&mut Block, &StreamRef) -> Option<R>) -> Outcome<R> {
    let found = BLOCKS.search(address, |shard| {
        let block = &mut shard.entries.get(address).filter(|it| it.value.buffer.is_some())?.value;
        look(block, shard.local.all[block.counted_in].stream.as_ref()?)
    });
    found.ok_or_else(|| unknown(address))
}
