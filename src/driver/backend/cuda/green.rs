//! Knows which threads have a green context current.
//!
//! A green context shares the memory of its device's primary one, but has default streams of its own.
//! The driver lists none, so the pool learns of one only when a thread calls it from there.

use std::cell::Cell;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use vmpool_sys::{self as sys, CUdevice, CUresult, CUstream, Driver};

thread_local! {
    static OWN: Cell<Option<Visit>> = const { Cell::new(None) };
}

/// A thread's stay in a green context, as long as the pool knows no better.
struct Visit(&'static AtomicUsize);

impl Drop for Visit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

fn visits(device: CUdevice) -> &'static AtomicUsize {
    static COUNTS: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; _];
    &COUNTS[device.unsigned_abs() as usize % COUNTS.len()]
}

/// Notes whether this thread has a green context of `device` current.
pub(super) fn note(device: CUdevice, is_in_one: bool) {
    let count = visits(device);
    _ = OWN.try_with(|own| {
        let former = own.take();
        own.set(match is_in_one {
            true => Some((count.fetch_add(1, SeqCst), Visit(count)).1),
            false => former.filter(|visit| !std::ptr::eq(visit.0, count)),
        });
    });
}

/// How many threads had a green context of `device` current when they were last seen.
pub(super) fn threads(device: CUdevice) -> usize {
    visits(device).load(SeqCst)
}

/// Whether this thread's current context is a green one of `device`. It has a current context.
pub(super) fn is_current(driver: &Driver, device: CUdevice) -> bool {
    let (mut its_device, mut green) = (-1, null_mut());
    // SAFETY: both pointers are to locals of the type that the call writes.
    unsafe {
        driver.cuCtxGetDevice(&mut its_device) == CUresult::SUCCESS
            && its_device == device
            && is_outside_captures(driver, null_mut())
            && driver.cuStreamGetGreenCtx(null_mut(), &mut green) == CUresult::SUCCESS
            && !green.is_null()
    }
}

/// Whether a use of this default stream of the current context would leave every capture alone.
pub(super) fn is_outside_captures(driver: &Driver, stream: CUstream) -> bool {
    let mut status = sys::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: a default stream is always live, and the pointer is to a status.
    let result = unsafe { driver.cuStreamIsCapturing(stream, &mut status) };
    result == CUresult::SUCCESS && status == sys::CU_STREAM_CAPTURE_STATUS_NONE
}
