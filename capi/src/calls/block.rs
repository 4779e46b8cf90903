//! The calls on blocks: allocating, freeing, and what is asked of a live one.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use vmpool::{DeviceBuffer, Stream};

use super::pool::{streams_of, vmpool_pool};
use crate::blocks;
use crate::status::vmpool_status::{self, VMPOOL_OK, VMPOOL_UNKNOWN_POINTER};
use crate::status::{Failure, PROCESS, required, run, run_in_parent};

/// Allocates `size` bytes, aligned to 256, for work queued on `stream` from now on, and stores
/// their address in `*block`. A size of zero, or a failure, stores NULL.
///
/// # Safety
/// `stream` must stay valid until the block is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_alloc(
    pool: Option<&vmpool_pool>,
    size: usize,
    stream: *mut c_void,
    block: Option<&mut MaybeUninit<*mut c_void>>,
) -> vmpool_status {
    // SAFETY: passed on to the caller.
    unsafe { allocate(pool, size, stream, block, Stream::alloc) }
}

/// As `vmpool_alloc`, at a multiple of `alignment`, which is a power of two. Up to 512 that is just
/// as fast.
///
/// # Safety
/// `stream` must stay valid until the block is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_alloc_aligned(
    pool: Option<&vmpool_pool>,
    size: usize,
    alignment: usize,
    stream: *mut c_void,
    block: Option<&mut MaybeUninit<*mut c_void>>,
) -> vmpool_status {
    // SAFETY: passed on to the caller.
    unsafe {
        allocate(
            pool,
            size,
            stream,
            block,
            #[inline(always)]
            |on, size| on.alloc_aligned(size, alignment),
        )
    }
}

/// As `vmpool_alloc`, but never waits for the GPU: where that would wait, this fails with
/// `VMPOOL_OUT_OF_MEMORY`.
///
/// # Safety
/// `stream` must stay valid until the block is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_try_alloc(
    pool: Option<&vmpool_pool>,
    size: usize,
    stream: *mut c_void,
    block: Option<&mut MaybeUninit<*mut c_void>>,
) -> vmpool_status {
    // SAFETY: passed on to the caller.
    unsafe { allocate(pool, size, stream, block, Stream::try_alloc) }
}

/// # Safety
/// `stream` must stay valid until the block is freed.
#[inline(always)]
unsafe fn allocate(
    pool: Option<&vmpool_pool>,
    size: usize,
    stream: *mut c_void,
    block: Option<&mut MaybeUninit<*mut c_void>>,
    take: impl FnOnce(&Stream, usize) -> vmpool::Result<DeviceBuffer<u8>>,
) -> vmpool_status {
    let block = block.map(|slot| slot.write(ptr::null_mut()));
    run(
        #[inline(always)]
        || {
            let block = required("block", block)?;
            let streams = streams_of(pool)?;
            if size == 0 {
                // SAFETY: passed on to the caller.
                return unsafe { streams.check(stream) };
            }
            // SAFETY: passed on to the caller.
            let address = unsafe { blocks::allocate(streams, stream, size, take) }?;
            *block = ptr::with_exposed_provenance_mut(address);
            Ok(())
        },
    )
}

/// Frees a block of any pool, after the work queued so far on the stream it was allocated on.
/// NULL is ignored, and so is every block in a forked child.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_free(block: *mut c_void) -> vmpool_status {
    if block.is_null() || PROCESS.is_inherited() {
        return VMPOOL_OK;
    }
    run_in_parent(
        #[inline(always)]
        || blocks::free(block.addr()).ok_or_else(|| unknown(block)),
    )
}

/// Notes that `stream`, of the same device, uses the block too: once freed, it is not reused before
/// the work that was queued on `stream` by then. Ordering the two streams' work is still up to the
/// caller. A NULL block is ignored.
///
/// # Safety
/// `stream` must stay valid until the block is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_record_use(
    block: *mut c_void,
    stream: *mut c_void,
) -> vmpool_status {
    if block.is_null() {
        return VMPOOL_OK;
    }
    run(|| {
        let streams = blocks::streams_of(block.addr()).ok_or_else(|| unknown(block))?;
        // SAFETY: passed on to the caller.
        let stream = unsafe { streams.acquire(stream) }?;
        Ok(blocks::record_use(block.addr(), &stream).ok_or_else(|| unknown(block))??)
    })
}

/// Stores in `*size` the size that the block was allocated with.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_block_size(
    block: *mut c_void,
    size: Option<&mut MaybeUninit<usize>>,
) -> vmpool_status {
    run(|| {
        let bytes = blocks::size_of(block.addr()).ok_or_else(|| unknown(block))?;
        required("size", size)?.write(bytes);
        Ok(())
    })
}

#[cold]
pub(super) fn unknown(block: *mut c_void) -> Failure {
    let causes = "it was already freed, points inside a block, or is not from vmpool";
    Failure::new(
        VMPOOL_UNKNOWN_POINTER,
        format_args!("no live block starts at {block:p}: {causes}"),
    )
}
