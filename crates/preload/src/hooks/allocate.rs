//! The hooks that allocate. A request that is odd in any way goes to the driver, whose error it gets.

use std::ffi::c_uint;
use std::sync::atomic::Ordering::Relaxed;

use vmpool_sys::{CUdeviceptr, CUresult};

use super::shortage::{retry, trim_neighbours};
use crate::driver::{Context, MemPoolHandle, Outcome, Stream};
use crate::state::{self, ALIGNMENT, ContextPool, Refusal, pools};

/// The widest row that a two-dimensional copy accepts.
const MAX_PITCH: usize = i32::MAX as usize;

/// `cuMemAlloc`.
///
/// # Safety
/// `to` is null or writable.
pub unsafe fn plain(to: *mut CUdeviceptr, len: usize, driver: impl Fn() -> Outcome) -> Outcome {
    // SAFETY: passed on to the caller.
    unsafe { serve(to, len, Context::current(), |pool| pool.allocate_plain(len)) }
        .unwrap_or_else(|| retry(driver))
}

/// `cuMemAllocPitch`.
///
/// # Safety
/// Both pointers are null or writable.
pub unsafe fn pitched(
    to: *mut CUdeviceptr,
    pitch_to: *mut usize,
    width: usize,
    rows: usize,
    element: c_uint,
    driver: impl Fn() -> Outcome,
) -> Outcome {
    let from_pool = || {
        let pitch = width.checked_next_multiple_of(ALIGNMENT).filter(|&it| it <= MAX_PITCH)?;
        let len = pitch.checked_mul(rows)?;
        // SAFETY: passed on to the caller, and `pitch_to` has been checked.
        unsafe {
            let outcome = serve(to, len, Context::current(), |pool| pool.allocate_plain(len))?;
            Some(outcome.map(|()| pitch_to.write(pitch)))
        }
    };
    let is_valid = !pitch_to.is_null() && [4, 8, 16].contains(&element);
    is_valid.then(from_pool).flatten().unwrap_or_else(|| retry(driver))
}

/// `cuMemAllocFromPoolAsync`, or with no mempool `cuMemAllocAsync`.
///
/// # Safety
/// `to` is null or writable.
pub unsafe fn ordered(
    to: *mut CUdeviceptr,
    len: usize,
    mempool: Option<MemPoolHandle>,
    stream: Stream,
    driver: impl Fn() -> Outcome,
) -> Outcome {
    let take = |pool: &ContextPool| {
        let handle = mempool.map_or_else(|| pool.device.current_mempool(), Ok)?;
        let mempool = state::read().mempool(handle).filter(|it| it.device == pool.device).cloned();
        pool.allocate(len, stream, Some(mempool.ok_or(Refusal::AskTheDriver)?))
    };
    // Some questions about a stream ruin its capture, and its request goes to the driver anyway.
    let is_capturing = stream.is_capturing() != Ok(false);
    let context = if is_capturing { Context::current() } else { stream.context() };
    // SAFETY: passed on to the caller.
    unsafe { serve(to, len, context, take) }.unwrap_or_else(|| retry(driver))
}

/// Writes the address that `take` gets from the context's pool. `None` leaves it to the driver.
///
/// # Safety
/// `to` is null or writable.
unsafe fn serve(
    to: *mut CUdeviceptr,
    len: usize,
    context: Outcome<Context>,
    take: impl Fn(&ContextPool) -> Result<CUdeviceptr, Refusal>,
) -> Option<Outcome> {
    let context = context.ok().filter(|_| !to.is_null() && len > 0)?;
    let attempt = || {
        let pool = pools::lock_or_open(context).ok_or(Refusal::AskTheDriver)?;
        // Only the driver can make a graph's memory, or knows what a capture forbids to this thread.
        let outcome = if state::has_capture() { Err(Refusal::AskTheDriver) } else { take(&pool) };
        if matches!(outcome, Err(Refusal::AskTheDriver)) {
            pool.left_to_driver.fetch_add(1, Relaxed);
        }
        outcome
    };
    let outcome = match attempt() {
        Err(Refusal::Limit) if trim_neighbours(context) => attempt(),
        outcome => outcome,
    };
    match outcome {
        Ok(start) => {
            // SAFETY: it is not null, and the rest is passed on to the caller.
            unsafe { to.write(start) };
            Some(Ok(()))
        }
        Err(Refusal::Limit) => Some(Err(CUresult::OUT_OF_MEMORY)),
        Err(Refusal::AskTheDriver) => None,
    }
}
