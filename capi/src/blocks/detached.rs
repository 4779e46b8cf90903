//! Blocks on the terms of `cudaMallocAsync`: a free names its stream, and a stream need be valid
//! only during a call that names it.
//!
//! On a stream that is known to last, such a block is an ordinary one. On any other it is
//! *detached*: it has no reference to its stream, which comes to rest as the call returns. The
//! pool's own stream counts it instead. Its free records the stream that it names as a user.

use std::ffi::c_void;
use std::sync::Arc;

use vmpool::DeviceBuffer;

use super::lifetime::{allocate, fill, free_if, reserve_cold, reserve_warm};
use super::queries::record_stream;
use super::table::{BLOCKS, unknown};
use crate::status::Outcome;
use crate::streams::{StreamRef, Streams, handle_of};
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
        && let Some(reserved) = reserve_warm(own.as_ref(), streams, raw, StreamRef::lasts)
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
    unsafe { allocate_cold(streams, raw, size, alignment) }
}

/// # Safety
/// As for `vmpool_free_async`.
#[inline(always)]
pub(crate) unsafe fn free_async(address: usize, raw: *mut c_void) -> Outcome {
    let named = handle_of(raw);
    if free_if(address, move |block, own| own == named && !block.is_detached) {
        return Ok(());
    }
    // SAFETY: passed on to the caller.
    unsafe { free_cold(address, raw) }
}

/// # Safety
/// As for [`allocate_async`].
#[inline(never)]
unsafe fn allocate_cold(
    streams: &Arc<Streams>,
    raw: *mut c_void,
    size: usize,
    alignment: usize,
) -> Outcome<usize> {
    // SAFETY: the reference ends with this call.
    let named = unsafe { streams.acquire(raw) }?;
    if size == 0 || named.lasts() || named.get().has_scope() {
        // SAFETY: in these cases the stream outlives any block.
        return unsafe {
            allocate(streams, raw, size, |on, size| on.alloc_aligned(size, alignment))
        };
    }
    // SAFETY: the pool's own stream lasts as long as the pool.
    let reserved = unsafe { reserve_cold(streams, streams.pool.open()?.stream().as_raw()) }?;
    reserved.0.value.is_detached = true;
    fill(None, streams, reserved, size, |pools_own, size| {
        if current_tag().is_none() {
            return named.get().alloc_aligned(size, alignment);
        }
        // A stream cannot rest while it has memory under a tag.
        let buffer = pools_own.alloc_aligned(size, alignment)?;
        named.get().wait_for(pools_own).map(|()| buffer)
    })
}

/// # Safety
/// As for [`free_async`].
#[inline(never)]
unsafe fn free_cold(address: usize, raw: *mut c_void) -> Outcome {
    let record = |buffer: &DeviceBuffer<u8>, named: &StreamRef| {
        // It would come to rest with no fence, and only a wait for the whole context could follow.
        if !named.lasts() && !named.get().has_scope() {
            named
                .get()
                .refuse_in_capture("free on a stream that is neither retained nor in a scope")?;
        }
        buffer.record_free_on(named.get())
    };
    // SAFETY: the block is freed in this call.
    unsafe { record_stream(address, raw, record) }?;
    free_if(address, |_, _| true).then_some(()).ok_or_else(|| unknown(address))
}
