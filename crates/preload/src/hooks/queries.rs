//! The hooks that describe memory. The driver would describe the pool's chunks, and not its blocks.

use std::ffi::{c_uint, c_void};
use std::ops::Range;

use vmpool_sys::{CUdeviceptr, CUresult};

use crate::driver::{Context, MemPoolHandle, Outcome};
use crate::entry::limit;
use crate::state::blocks::{self, Block};
use crate::state::{self, guest, ledger};

// The attributes of a pointer that differ between a block and a chunk.
const CONTEXT: c_uint = 1;
const MEMORY_TYPE: c_uint = 2;
const HOST_POINTER: c_uint = 4;
const SYNC_MEMOPS: c_uint = 6;
const BUFFER_ID: c_uint = 7;
const DEVICE_ORDINAL: c_uint = 9;
const RANGE_START: c_uint = 11;
const RANGE_SIZE: c_uint = 12;
const ALLOWED_HANDLE_TYPES: c_uint = 14;
const MEMPOOL: c_uint = 17;

const DEVICE_MEMORY: c_uint = 2;

/// `cuMemGetInfo`. The card is no larger than the limit. The cache is free, but for the mempools'
/// claims on it.
///
/// # Safety
/// The pointers are the ones that `driver` passes.
pub unsafe fn memory(free: *mut usize, total: *mut usize, driver: impl Fn() -> Outcome) -> Outcome {
    // Those trims wait for the GPU, so during a capture they stay put off.
    if !state::has_capture() {
        guest::complete_trims();
    }
    driver()?;
    let Ok(context) = Context::current() else { return Ok(()) };
    let Ok(device) = context.device() else { return Ok(()) };
    let state = state::read();
    let own = state.pool_of(context);
    // SAFETY: the driver has just written it, unless it is null.
    if let Some(total) = unsafe { total.as_mut() } {
        *total = own.and_then(|pool| pool.limit()).or(limit()).unwrap_or(*total).min(*total);
    }
    // SAFETY: as above.
    if let Some(free) = unsafe { free.as_mut() } {
        let neighbours = state.pools.iter().filter(|pool| pool.device == device);
        let cache = neighbours.map(|pool| pool.cache()).sum::<usize>();
        *free = ledger::room(device).unwrap_or(*free).min(*free) + cache;
        *free = own.and_then(|pool| pool.room()).unwrap_or(*free).min(*free);
        *free = free.saturating_sub(state.claims_on(device).min(cache));
    }
    Ok(())
}

/// `cuDeviceTotalMem`.
///
/// # Safety
/// `total` is the pointer that `driver` passes.
pub unsafe fn total_memory(total: *mut usize, driver: impl Fn() -> Outcome) -> Outcome {
    driver()?;
    // SAFETY: the driver has just written it, unless it is null.
    if let Some((total, limit)) = unsafe { total.as_mut() }.zip(limit()) {
        *total = limit.min(*total);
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
    let Some(range) = range_around(address) else { return driver() };
    // SAFETY: passed on to the caller.
    unsafe {
        put(start.cast(), range.start);
        put(len.cast(), range.end - range.start);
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
    // SAFETY: passed on to the caller.
    let is_answered =
        !to.is_null() && unsafe { describe(to, which, address, blocks::containing(address)) };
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
    let block = blocks::containing(address);
    for index in 0..count as usize {
        // SAFETY: the driver has just read both lists, and written each attribute.
        unsafe { describe(*to.add(index), *which.add(index), address, block) };
    }
    Ok(())
}

/// `cuPointerSetAttribute`. Drivers refuse `SYNC_MEMOPS` for mapped memory, so the hooks on copies
/// and fills see to it.
///
/// # Safety
/// `value` is null, or holds the attribute.
pub unsafe fn set_attribute(
    value: *const u8,
    which: c_uint,
    address: CUdeviceptr,
    driver: impl Fn() -> Outcome,
) -> Outcome {
    // SAFETY: passed on to the caller. The first byte tells 0 from 1, whatever the width.
    let is_set = (which == SYNC_MEMOPS && !value.is_null()).then(|| unsafe { *value } != 0);
    let set = |is_set| blocks::with_containing(address, |block| block.syncs_memops = is_set);
    is_set.and_then(set).map_or_else(driver, Ok)
}

/// The block that `address` lies in: one of ours, another process's, or a framework's.
fn range_around(address: CUdeviceptr) -> Option<Range<CUdeviceptr>> {
    let own = blocks::containing(address).map(|it| it.start..it.start + it.len as u64);
    let imported =
        || state::read().pools.iter().find_map(|pool| pool.imports().containing(address));
    own.or_else(imported).or_else(|| Some(guest::containing(address)?.0))
}

/// Writes an attribute of `address`, and says so, if it is one for us to answer. `block` is ours there.
///
/// # Safety
/// `to` is null, or has room for the attribute.
unsafe fn describe(
    to: *mut c_void,
    which: c_uint,
    address: CUdeviceptr,
    block: Option<Block>,
) -> bool {
    if let RANGE_START | RANGE_SIZE = which {
        let Some(Range { start, end }) = range_around(address) else { return false };
        // SAFETY: both attributes have 64 bits.
        unsafe { put(to, if which == RANGE_START { start } else { end - start }) };
        return true;
    }
    let Some(block) = block else { return false };
    let mempool = || block.mempool.map_or(MemPoolHandle::default(), |it| it.handle);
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
            // A boolean whose width is not documented. The driver has cleared the rest of it.
            SYNC_MEMOPS => put(to, block.syncs_memops),
            BUFFER_ID => put(to, block.id),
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
