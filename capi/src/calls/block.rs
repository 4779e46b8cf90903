//! The calls on blocks: allocating, freeing, and what is asked of a live one.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use vmpool::Stream;

use super::pool::vmpool_pool;
use crate::blocks;
use crate::status::vmpool_status::{self, VMPOOL_OK};
use crate::status::{Failure, Outcome, PROCESS, catch, required, run, store};

impl vmpool_pool {
    /// # Safety
    /// As for [`vmpool_alloc_aligned`].
    #[inline(always)]
    pub unsafe fn alloc(
        &self,
        size: usize,
        alignment: usize,
        stream: *mut c_void,
    ) -> Outcome<usize> {
        // SAFETY: passed on to the caller.
        unsafe {
            blocks::allocate(
                &self.0,
                stream,
                size,
                #[inline(always)]
                |on, size| on.alloc_aligned(size, alignment),
            )
        }
    }
}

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
    store_block(
        block,
        #[inline(always)]
        || {
            let pool = required("pool", pool)?;
            // SAFETY: passed on to the caller.
            unsafe { blocks::allocate(&pool.0, stream, size, Stream::alloc) }
        },
    )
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
    store_block(
        block,
        #[inline(always)]
        || {
            let pool = required("pool", pool)?;
            // SAFETY: passed on to the caller.
            unsafe { pool.alloc(size, alignment, stream) }
        },
    )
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
    store_block(block, || unsafe {
        blocks::allocate(&required("pool", pool)?.0, stream, size, Stream::try_alloc)
    })
}

/// As `vmpool_alloc`, in a driver allocation of its own: for `vmpool_export`, or to register the
/// block with a network card. Compaction and sleep leave it alone. It always costs driver calls, and
/// whole granules.
///
/// # Safety
/// `stream` must stay valid until the block is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_alloc_dedicated(
    pool: Option<&vmpool_pool>,
    size: usize,
    stream: *mut c_void,
    block: Option<&mut MaybeUninit<*mut c_void>>,
) -> vmpool_status {
    // SAFETY: passed on to the caller.
    store_block(block, || unsafe {
        blocks::allocate(&required("pool", pool)?.0, stream, size, Stream::alloc_dedicated)
    })
}

/// As `vmpool_alloc_aligned`, on the terms of `cudaMallocAsync`: `stream` may be destroyed while the
/// block lives. Free the block with `vmpool_free_async`, and do not export it.
///
/// On a default stream or a retained one, it is as fast as `vmpool_alloc`. On any other, the free
/// records an event, and this call may record one unless it finds a cached block.
///
/// # Safety
/// `stream` must be NULL or a stream. If it is retained, or has a capture scope, it must stay valid
/// until the block is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_alloc_async(
    pool: Option<&vmpool_pool>,
    size: usize,
    alignment: usize,
    stream: *mut c_void,
    block: Option<&mut MaybeUninit<*mut c_void>>,
) -> vmpool_status {
    store_block(
        block,
        #[inline(always)]
        || {
            let pool = required("pool", pool)?;
            // SAFETY: passed on to the caller.
            unsafe { blocks::allocate_async(&pool.0, stream, size, alignment) }
        },
    )
}

/// Stores in `*block` the address that `allocate` gives.
#[inline(always)]
pub(super) fn store_block(
    block: Option<&mut MaybeUninit<*mut c_void>>,
    allocate: impl FnOnce() -> Outcome<usize>,
) -> vmpool_status {
    store(
        "block",
        block,
        ptr::null_mut(),
        #[inline(always)]
        || allocate().map(ptr::with_exposed_provenance_mut),
    )
}

/// Frees a block of any pool, after the work queued so far on the stream it was allocated on.
/// NULL is ignored, and so is every block in a forked child.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_free(block: *mut c_void) -> vmpool_status {
    free_with(block, blocks::free)
}

/// As `vmpool_free`, on the terms of `cudaFreeAsync`: the memory is not reused before the work queued
/// so far on `stream`, which may be any of the pool's device. The caller has ordered all other work
/// on the block before that, or has recorded its streams. After a failure the block is still live.
///
/// # Safety
/// `stream` must be NULL or a stream. It may be destroyed as soon as this returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_free_async(
    block: *mut c_void,
    stream: *mut c_void,
) -> vmpool_status {
    free_with(
        block,
        #[inline(always)]
        // SAFETY: passed on to the caller.
        |address| unsafe { blocks::free_async(address, stream) },
    )
}

#[inline(always)]
fn free_with(block: *mut c_void, free: impl FnOnce(usize) -> Outcome) -> vmpool_status {
    if block.is_null() || PROCESS.is_inherited() {
        return VMPOOL_OK;
    }
    catch(
        #[inline(always)]
        || free(block.addr()),
    )
    .map_or_else(Failure::report, |()| VMPOOL_OK)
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
    // SAFETY: passed on to the caller.
    run(|| unsafe { blocks::record_use(block.addr(), stream) })
}

/// Stores in `*size` the size that the block was allocated with.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_block_size(
    block: *mut c_void,
    size: Option<&mut MaybeUninit<usize>>,
) -> vmpool_status {
    run(|| {
        let bytes = blocks::with_buffer(block.addr(), |buffer| buffer.len())?;
        required("size", size)?.write(bytes);
        Ok(())
    })
}
