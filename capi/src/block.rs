//! Live blocks by address, so that a pointer alone can be freed and a wrong one is caught.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Arc, LazyLock};

use dashmap::DashMap;
use rustc_hash::FxBuildHasher;
use vmpool::{DeviceBuffer, Stream};

use crate::fork;
use crate::pool::{Shared, vmpool_pool};
use crate::status::vmpool_status::{self, VMPOOL_OK, VMPOOL_UNKNOWN_POINTER};
use crate::status::{Failure, required, run};

struct Block {
    buffer: DeviceBuffer<u8>,
    /// Dropped after the buffer: a stream's last fence comes when its last handle goes.
    users: Vec<Stream>,
    pool: Arc<Shared>,
}

/// The blocks of all pools, whose addresses never overlap. Threads meet only within a shard.
static BLOCKS: LazyLock<DashMap<usize, Block, FxBuildHasher>> = LazyLock::new(|| {
    fork::watch();
    DashMap::default()
});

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
unsafe fn allocate(
    pool: Option<&vmpool_pool>,
    size: usize,
    stream: *mut c_void,
    block: Option<&mut MaybeUninit<*mut c_void>>,
    take: impl FnOnce(&Stream, usize) -> vmpool::Result<DeviceBuffer<u8>>,
) -> vmpool_status {
    let block = block.map(|slot| slot.write(ptr::null_mut()));
    run(|| {
        let block = required("block", block)?;
        let pool = &required("pool", pool)?.0;
        // SAFETY: passed on to the caller.
        let stream = unsafe { pool.stream(stream) }?;
        if size != 0 {
            *block = register(pool, take(&stream, size)?);
        }
        Ok(())
    })
}

fn register(pool: &Arc<Shared>, buffer: DeviceBuffer<u8>) -> *mut c_void {
    let address = buffer.address() as usize;
    pool.usage.add(buffer.len());
    BLOCKS.insert(address, Block { buffer, users: Vec::new(), pool: Arc::clone(pool) });
    ptr::with_exposed_provenance_mut(address)
}

/// Frees a block of any pool, after the work queued so far on the stream it was allocated on.
/// NULL is ignored, and so is every block in a forked child.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_free(block: *mut c_void) -> vmpool_status {
    if block.is_null() || fork::in_child() {
        return VMPOOL_OK;
    }
    run(|| {
        let (_, live) = BLOCKS.remove(&block.addr()).ok_or_else(|| unknown(block))?;
        live.pool.usage.remove(live.buffer.len());
        Ok(())
    })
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
        let mut live = BLOCKS.get_mut(&block.addr()).ok_or_else(|| unknown(block))?;
        // SAFETY: passed on to the caller.
        let stream = unsafe { live.pool.stream(stream) }?;
        live.buffer.record_use(&stream)?;
        if !live.users.contains(&stream) {
            live.users.push(stream);
        }
        Ok(())
    })
}

/// Stores in `*size` the size that the block was allocated with.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_block_size(
    block: *mut c_void,
    size: Option<&mut MaybeUninit<usize>>,
) -> vmpool_status {
    run(|| {
        let live = BLOCKS.get(&block.addr()).ok_or_else(|| unknown(block))?;
        required("size", size)?.write(live.buffer.len());
        Ok(())
    })
}

fn unknown(block: *mut c_void) -> Failure {
    let causes = "it was already freed, points inside a block, or is not from vmpool";
    Failure::new(
        VMPOOL_UNKNOWN_POINTER,
        format_args!("no live block starts at {block:p}: {causes}"),
    )
}
