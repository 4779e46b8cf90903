//! The hooks that allocate. A request that is odd in any way goes to the driver, whose error it gets.

use std::ffi::c_uint;
use std::sync::atomic::Ordering::Relaxed;

use vmpool_sys::{CUdeviceptr, CUresult};

use super::shortage::{retry, trim_neighbours};
use super::{exempt, free, streams};
use crate::driver::{Context, Device, MemPoolHandle, Outcome, Stream};
use crate::entry::limit;
use crate::report::say_once;
use crate::state::ledger::{self, Charge, Holder, Until};
use crate::state::{self, ALIGNMENT, ContextPool, MemPool, Refusal, pools, sweeper};

/// The widest row that a two-dimensional copy accepts.
const MAX_PITCH: usize = i32::MAX as usize;

/// `cuMemAlloc`.
///
/// # Safety
/// `to` is null or writable.
pub unsafe fn plain(to: *mut CUdeviceptr, len: usize, driver: impl Fn() -> Outcome) -> Outcome {
    // SAFETY: passed on to the caller.
    unsafe { serve_plain(to, len).unwrap_or_else(|| leave(to, len, plain_account, driver)) }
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
    let is_valid = !pitch_to.is_null() && [4, 8, 16].contains(&element);
    let pitch = width.checked_next_multiple_of(ALIGNMENT).filter(|&it| is_valid && it <= MAX_PITCH);
    let Some((pitch, len)) = pitch.and_then(|pitch| Some((pitch, pitch.checked_mul(rows)?))) else {
        return retry(driver);
    };
    // SAFETY: passed on to the caller, and `pitch_to` has been checked.
    unsafe {
        match serve_plain(to, len) {
            Some(outcome) => outcome.map(|()| pitch_to.write(pitch)),
            None => leave(to, len, plain_account, driver),
        }
    }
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
    let find = |device: &dyn Fn() -> Outcome<Device>| -> Option<&'static MemPool> {
        state::mempool(mempool.map_or_else(|| device()?.current_mempool(), Ok).ok()?)
    };
    let take = |pool: &ContextPool| {
        let served =
            find(&|| Ok(pool.device)).filter(|it| it.is_ordinary && it.device == pool.device);
        pool.allocate(len, stream, Some(served.ok_or(Refusal::AskTheDriver)?))
    };
    let account = || {
        let until = if stream.is_capturing().ok()? { Until::CapturesEnd } else { Until::Freed };
        Some((find(&|| stream.likely_context()?.device())?.device, until))
    };
    // SAFETY: passed on to the caller.
    unsafe {
        let served =
            if exempt::all() { None } else { serve(to, len, stream.likely_context(), take) };
        served.unwrap_or_else(|| leave(to, len, account, driver))
    }
}

/// # Safety
/// `to` is null or writable.
unsafe fn serve_plain(to: *mut CUdeviceptr, len: usize) -> Option<Outcome> {
    if exempt::plain() {
        return None;
    }
    // SAFETY: passed on to the caller.
    unsafe { serve(to, len, Context::current(), |pool| pool.allocate_plain(len)) }
}

fn plain_account() -> Option<(Device, Until)> {
    let context = Context::current().ok()?;
    Some((context.device().ok()?, Until::EndOf(context)))
}

/// Has the driver allocate, within the limit. `account` says on which card, and for how long.
///
/// # Safety
/// `to` is the pointer that `driver` passes.
unsafe fn leave(
    to: *const CUdeviceptr,
    len: usize,
    account: impl FnOnce() -> Option<(Device, Until)>,
    driver: impl Fn() -> Outcome,
) -> Outcome {
    let is_counted = limit().is_some() && !to.is_null() && len > 0;
    let Some((device, until)) = is_counted.then(account).flatten() else { return retry(driver) };
    retry(|| {
        let charge = Charge::new(device, len)?;
        driver()?;
        if let Some(charge) = charge {
            // SAFETY: the driver has just written it.
            ledger::keep(Holder::Allocation(unsafe { *to }), charge, until);
        }
        Ok(())
    })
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
    streams::end_orphans();
    let attempt = || {
        let pool = pools::lock_or_open(context).ok_or(Refusal::AskTheDriver)?;
        sweeper::start();
        // Only the driver can make a graph's memory, or knows what a capture forbids to this thread.
        let outcome = if state::has_capture() { Err(Refusal::AskTheDriver) } else { take(&pool) };
        if matches!(outcome, Err(Refusal::AskTheDriver)) {
            pool.left_to_driver.fetch_add(1, Relaxed);
        }
        outcome
    };
    let outcome = match attempt() {
        Err(Refusal::Limit(_) | Refusal::CardFull)
            if free::finish_late(context) | trim_neighbours(context) =>
        {
            attempt()
        }
        outcome => outcome,
    };
    match outcome {
        Ok(start) => {
            // SAFETY: it is not null, and the rest is passed on to the caller.
            unsafe { to.write(start) };
            Some(Ok(()))
        }
        Err(Refusal::Limit(why)) => {
            say_once!("{why}");
            Some(Err(CUresult::OUT_OF_MEMORY))
        }
        Err(Refusal::CardFull | Refusal::AskTheDriver) => None,
    }
}
