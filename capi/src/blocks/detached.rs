//! Blocks on the terms of `cudaMallocAsync`: a free names its stream, and a stream need be valid
//! only during a call that names it.
//!
//! On a stream that is known to last, such a block is an ordinary one. On any other it is
//! *detached*: it has no reference to its stream, which rests. The pool's own stream counts it
//! instead. A hit in the stream's caches leaves it at rest, and so does a free on the same stream,
//! which only records the rest's event again. Any other call takes a reference until it returns.

use std::ffi::c_void;
use std::sync::Arc;

use vmpool::{DeviceBuffer, Stream};

use super::lifetime::{allocate, fill, put_back, release, reserve_cold, reserve_warm, take_out};
use super::stream_counts::Key;
use super::table::{BLOCKS, Block, Shard, unknown};
use crate::status::Outcome;
use crate::streams::{Adopted, Streams, handle_of};
use crate::tag::current_tag;

/// # Safety
/// As for `vmpool_alloc_async`.
#[inline(always)]
pub(crate) unsafe fn allocate_async(
    streams: &Arc<Streams>,
    raw: *mut c_void,
    size: usize,
    alignment: usize,
) -> Outcome<usize> {
    let own = BLOCKS.own();
    if size > 0
        && let Some(reserved) = reserve_warm(own.as_ref(), streams, raw, Adopted::lasts)
    {
        return fill(
            own,
            streams,
            reserved,
            size,
            #[inline(always)]
            |on, size| on.alloc_aligned(size, alignment),
        );
    }
    // SAFETY: passed on to the caller.
    unsafe { allocate_on_any(streams, raw, size, alignment) }
}

/// # Safety
/// As for `vmpool_free_async`.
#[inline(always)]
pub(crate) unsafe fn free_async(address: usize, raw: *mut c_void) -> Outcome {
    let (own, (entry, counter)) = take_out(address, |_| true).ok_or_else(|| unknown(address))?;
    // SAFETY: the entry is still counted.
    let counter = unsafe { counter.as_ref() };
    if (entry.value.is_detached || counter.handle() != handle_of(raw))
        // SAFETY: the block is freed in this call.
        && let Err(failure) = unsafe { record_free(&mut entry.value, counter.streams(), raw) }
    {
        put_back(entry);
        return Err(failure);
    }
    release(own, entry);
    Ok(())
}

/// # Safety
/// As for [`allocate_async`].
#[inline(never)]
unsafe fn allocate_on_any(
    streams: &Arc<Streams>,
    raw: *mut c_void,
    size: usize,
    alignment: usize,
) -> Outcome<usize> {
    let cached = last_used(streams, raw)
        .filter(|named| !named.lasts() && current_tag().is_none())
        // SAFETY: the handle is valid during this call.
        .and_then(|named| unsafe { named.alloc_cached(size, alignment) });
    if let Some(buffer) = cached {
        return enter_detached(streams, size, |_, _| Ok(buffer));
    }
    // SAFETY: the reference ends with this call.
    let named = unsafe { streams.acquire(raw) }?;
    if size == 0 || named.lasts() || named.get().has_scope() {
        // SAFETY: in these cases the stream outlives any block.
        return unsafe {
            allocate(streams, raw, size, |on, size| on.alloc_aligned(size, alignment))
        };
    }
    BLOCKS.lock_to_insert().local.remember(&named);
    enter_detached(streams, size, |pools_own, size| {
        if current_tag().is_none() {
            return named.get().alloc_aligned(size, alignment);
        }
        // A stream cannot rest while it has memory under a tag.
        let buffer = pools_own.alloc_aligned(size, alignment)?;
        named.get().wait_for(pools_own).map(|()| buffer)
    })
}

/// The stream that this thread's shard last knew by that handle.
fn last_used(streams: &Arc<Streams>, raw: *mut c_void) -> Option<Arc<Adopted>> {
    let key = Key::new(streams, handle_of(raw));
    let look = |shard: &mut Shard| shard.local.find(key)?.1.last_used.upgrade();
    // SAFETY: `look` uses only the shard that it is given.
    unsafe { BLOCKS.look_in_usual(look) }
}

/// Enters the block that `take` gives, and counts it on the pool's own stream, which `take` is shown.
fn enter_detached(
    streams: &Arc<Streams>,
    size: usize,
    take: impl FnOnce(&Stream, usize) -> vmpool::Result<DeviceBuffer<u8>>,
) -> Outcome<usize> {
    let (own, raw) = (BLOCKS.own(), streams.pool.open()?.stream().as_raw());
    let reserved = match reserve_warm(own.as_ref(), streams, raw, Adopted::is_retained) {
        Some(reserved) => reserved,
        // SAFETY: the pool's own stream lasts as long as the pool.
        None => unsafe {
            streams.retain(&streams.acquire(raw)?);
            reserve_cold(streams, raw)?
        },
    };
    reserved.0.value.is_detached = true;
    fill(own, streams, reserved, size, take)
}

/// Makes the drop of the block's buffer a free on `raw`.
///
/// # Safety
/// `raw` is null, or a stream that stays valid until the block is freed.
#[inline(never)]
unsafe fn record_free(block: &mut Block, streams: &Arc<Streams>, raw: *mut c_void) -> Outcome {
    let Some(buffer) = &block.buffer else { return Ok(()) };
    // SAFETY: passed on to the caller.
    if unsafe { buffer.try_record_free_on_own(raw) } {
        return Ok(());
    }
    // SAFETY: the reference ends with the block.
    let named = unsafe { streams.acquire(raw) }?;
    // It would come to rest with no fence, and only a wait for the whole context could follow.
    if !named.lasts() && !named.get().has_scope() {
        named
            .get()
            .refuse_in_capture("free on a stream that is neither retained nor in a scope")?;
    }
    buffer.record_free_on(named.get())?;
    named.add_to(&mut block.recorded_streams);
    Ok(())
}
