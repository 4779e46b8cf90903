//! Knows which threads have a green context current.
//!
//! A green context shares the memory of its device's primary one, but has default streams of its own.
//! The driver lists none, so the pool learns of one only when a thread calls it from there.

use std::cell::Cell;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use vmpool_sys::{self as sys, CUdevice, CUresult, CUstream, Driver};

thread_local! {
    /// The count that this thread is in. It stays there if the thread ends, since its work may go on.
    static OWN: Cell<Option<&'static AtomicUsize>> = const { Cell::new(None) };
}

fn visits(device: CUdevice) -> &'static AtomicUsize {
    static COUNTS: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; _];
    &COUNTS[device.unsigned_abs() as usize % COUNTS.len()]
}

/// Notes whether this thread has a green context of `device` current.
pub(super) fn note(device: CUdevice, is_in_one: bool) {
    let (count, former) = (visits(device), OWN.get());
    if is_in_one {
        count.fetch_add(1, SeqCst);
    } else if !former.is_some_and(|it| std::ptr::eq(it, count)) {
        return;
    }
    OWN.set(is_in_one.then_some(count));
    if let Some(former) = former {
        former.fetch_sub(1, SeqCst);
    }
}

/// How many threads had a green context of `device` current when they were last seen.
pub(super) fn threads(device: CUdevice) -> usize {
    visits(device).load(SeqCst)
}

/// Whether this thread's current context is a green one of `device`. It has a current context.
/// `None` if asking would ruin a capture.
pub(super) fn is_current(driver: &Driver, device: CUdevice) -> Option<bool> {
    let (mut its_device, mut green) = (-1, null_mut());
    // SAFETY: the pointer is to a device.
    if unsafe { driver.cuCtxGetDevice(&mut its_device) } != CUresult::SUCCESS
        || its_device != device
    {
        return Some(false);
    }
    is_outside_captures(driver, null_mut()).then(|| {
        // SAFETY: the pointer is to a green context's handle.
        let result = unsafe { driver.cuStreamGetGreenCtx(null_mut(), &mut green) };
        result == CUresult::SUCCESS && !green.is_null()
    })
}

/// Whether a use of this default stream of the current context would leave every capture alone.
pub(super) fn is_outside_captures(driver: &Driver, stream: CUstream) -> bool {
    let mut status = sys::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: a default stream is always live, and the pointer is to a status.
    let result = unsafe { driver.cuStreamIsCapturing(stream, &mut status) };
    result == CUresult::SUCCESS && status == sys::CU_STREAM_CAPTURE_STATUS_NONE
}

/// Whether this thread had a green context of `device` current when it was last seen.
pub(super) fn is_counted(device: CUdevice) -> bool {
    OWN.get().is_some_and(|it| std::ptr::eq(it, visits(device)))
}
