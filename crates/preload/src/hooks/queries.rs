//! The hooks that describe memory. The driver would describe the pool's chunks, and not its blocks.

use std::ffi::{c_uint, c_void};

use vmpool_sys::{CUdeviceptr, CUresult};

use super::shortage::complete_put_off_trims;
use crate::driver::{Context, MemPoolHandle, Outcome};
use crate::entry::settings;
use crate::report::say_once;
use crate::state;
use crate::state::blocks::{self, Block};

// The attributes of a pointer that differ between a block and a chunk.
const CONTEXT: c_uint = 1;
const MEMORY_TYPE: c_uint = 2;
const HOST_POINTER: c_uint = 4;
const BUFFER_ID: c_uint = 7;
const DEVICE_ORDINAL: c_uint = 9;
const RANGE_START: c_uint = 11;
const RANGE_SIZE: c_uint = 12;
const ALLOWED_HANDLE_TYPES: c_uint = 14;
const MEMPOOL: c_uint = 17;

const DEVICE_MEMORY: c_uint = 2;

const WAY_OUT: &str = "start this process with `env -u VMPOOL_RUN`, which leaves it to the driver";

/// `cuMemGetInfo`. The cache is free, and nothing beyond the limit is.
///
/// # Safety
/// `free` is the pointer that `driver` passes.
pub unsafe fn free_memory(free: *mut usize, driver: impl Fn() -> Outcome) -> Outcome {
    complete_put_off_trims();
    driver()?;
    // SAFETY: the driver has just written it, unless it is null.
    let Some(free) = (unsafe { free.as_mut() }) else { return Ok(()) };
    let Ok(context) = Context::current() else { return Ok(()) };
    let Ok(device) = context.device() else { return Ok(()) };
    let state = state::read();
    let neighbours = state.pools.iter().filter(|pool| pool.device == device);
    *free += neighbours.map(|pool| pool.cache()).sum::<usize>();
    if let Some(room) = state.pool_of(context).map_or(settings().limit, |pool| pool.room()) {
        *free = room.min(*free);
    }
    Ok(())
}

/// `cuMemGetAddressRange`.
///
/// # Safety
/// Both pointers are null or writable.
pub unsafe fn address_range(
    start: *mut CUdeviceptr,
    len: *mut usize,
    address: CUdeviceptr,
    driver: impl Fn() -> Outcome,
) -> Outcome {
    let Some(block) = blocks::containing(address) else { return driver() };
    // SAFETY: passed on to the caller.
    unsafe {
        put(start.cast(), block.start);
        put(len.cast(), block.len);
    }
    Ok(())
}

/// `cuPointerGetAttribute`.
///
/// # Safety
/// `to` is null, or has room for the attribute.
pub unsafe fn attribute(
    to: *mut c_void,
    which: c_uint,
    address: CUdeviceptr,
    driver: impl Fn() -> Outcome,
) -> Outcome {
    let outcome = driver();
    let Some(block) = blocks::containing(address).filter(|_| !to.is_null()) else { return outcome };
    // SAFETY: passed on to the caller.
    let is_answered = unsafe { describe(to, which, &block) };
    // The driver may refuse to tell of a chunk what it would tell of a block.
    if is_answered && outcome == Err(CUresult::INVALID_VALUE) { Ok(()) } else { outcome }
}

/// `cuPointerGetAttributes`.
///
/// # Safety
/// The count and the lists are those that `driver` passes.
pub unsafe fn attributes(
    count: c_uint,
    which: *const c_uint,
    to: *const *mut c_void,
    address: CUdeviceptr,
    driver: impl Fn() -> Outcome,
) -> Outcome {
    driver()?;
    if let Some(block) = blocks::containing(address) {
        for index in 0..count as usize {
            // SAFETY: the driver has just read both lists, and written each attribute.
            unsafe { describe(*to.add(index), *which.add(index), &block) };
        }
    }
    Ok(())
}

/// `cuPointerSetAttribute`, which drivers refuse for mapped memory.
pub fn set_attribute(address: CUdeviceptr, driver: impl Fn() -> Outcome) -> Outcome {
    let outcome = driver();
    if outcome == Err(CUresult::NOT_SUPPORTED) && blocks::containing(address).is_some() {
        say_once!(
            "SYNC_MEMOPS cannot be set on the pool's memory. Set it on the context, or {WAY_OUT}"
        );
    }
    outcome
}

/// `cuIpcGetMemHandle`.
pub fn ipc_handle(address: CUdeviceptr, driver: impl Fn() -> Outcome) -> Outcome {
    if blocks::containing(address).is_none() {
        return driver();
    }
    say_once!(
        "the pool's memory has no legacy IPC handle. Share memory from cuMemCreate, or {WAY_OUT}"
    );
    Err(CUresult::INVALID_VALUE)
}

/// `cuMemRetainAllocationHandle`. It fails as for the driver's own allocations: a library that got
/// a chunk's handle would take it for the whole block, and share the wrong bytes.
pub fn chunk_handle(address: CUdeviceptr, driver: impl Fn() -> Outcome) -> Outcome {
    if blocks::containing(address).is_some() { Err(CUresult::INVALID_VALUE) } else { driver() }
}

/// Writes an attribute, and says so, if it is one for us to answer.
///
/// # Safety
/// `to` is null, or has room for the attribute.
unsafe fn describe(to: *mut c_void, which: c_uint, block: &Block) -> bool {
    let mempool = || block.mempool.as_ref().map_or(MemPoolHandle::default(), |it| it.handle);
    // SAFETY: each value has its attribute's type.
    unsafe {
        match which {
            // A stream-ordered block belongs to no context.
            CONTEXT => {
                put(to, block.context.filter(|_| block.mempool.is_none()).unwrap_or_default())
            }
            // The driver calls overflow host memory, but the host cannot reach it.
            MEMORY_TYPE => put(to, DEVICE_MEMORY),
            DEVICE_ORDINAL => put(to, block.device),
            HOST_POINTER => {
                put(to, 0_usize);
                return false;
            }
            BUFFER_ID => put(to, block.id),
            RANGE_START => put(to, block.start),
            RANGE_SIZE => put(to, block.len),
            // A mask whose width is not documented. No flag lies beyond its first four bytes.
            ALLOWED_HANDLE_TYPES => put(to, 0 as c_uint),
            MEMPOOL => put(to, mempool()),
            _ => return false,
        }
    }
    true
}

/// # Safety
/// `to` is null, or has room for the value.
unsafe fn put<T>(to: *mut c_void, value: T) {
    if !to.is_null() {
        // SAFETY: passed on to the caller.
        unsafe { to.cast::<T>().write_unaligned(value) }
    }
}
