//! Statistics and the memory report.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::mem::{MaybeUninit, offset_of};
use std::ptr::NonNull;

use vmpool::Pool;

use super::pool::vmpool_pool;
use crate::status::{c_text, required, run, store, vmpool_status};
use crate::versioned::Versioned;

/// What a pool holds and has handed out.
#[repr(C)]
#[derive(Debug, Default)]
pub struct vmpool_stats {
    /// `sizeof(vmpool_stats)`, set by the caller.
    pub struct_size: usize,
    /// Asked for and not yet freed.
    pub live_bytes: usize,
    /// The most that `live_bytes` has been. If threads' calls overlap, it is an estimate of at most
    /// the sum of each thread's own peak.
    pub peak_live_bytes: usize,
    /// Taken from the driver, cached memory included.
    pub held_bytes: usize,
    /// The most that `held_bytes` has been.
    pub peak_held_bytes: usize,
    /// Allocations not yet freed.
    pub live_blocks: usize,
    /// The pool's limit, or zero if it has none.
    pub limit_bytes: usize,
    /// Freed, but of use to no stream until the GPU has caught up.
    pub waiting_bytes: usize,
    /// Free, but beside something live, so that a trim cannot give it back.
    pub stranded_bytes: usize,
    /// All that the pool has ever taken from the driver.
    pub created_bytes: u64,
    /// Host memory that stands in for the card's. It is not part of `held_bytes`.
    pub overflow_bytes: usize,
    /// The most that `overflow_bytes` has been.
    pub peak_overflow_bytes: usize,
    /// What the pool or its tags have given back to sleep, and would take to wake.
    pub asleep_bytes: usize,
}

// SAFETY: it starts with its size, and all of its fields are numbers.
unsafe impl Versioned for vmpool_stats {
    const FIRST_SIZE: usize = offset_of!(Self, waiting_bytes);
}

impl vmpool_pool {
    /// The figures as they are now: unlike [`vmpool_get_stats`], it completes no trim.
    pub fn stats(&self) -> vmpool_stats {
        let figures = self.opened().map(Pool::stats).unwrap_or_default();
        let live_bytes = self.usage.bytes();
        vmpool_stats {
            struct_size: size_of::<vmpool_stats>(),
            live_bytes,
            peak_live_bytes: self.usage.peak().max(live_bytes),
            held_bytes: figures.held,
            peak_held_bytes: figures.peak_held,
            live_blocks: self.usage.blocks(),
            limit_bytes: self.limit(),
            waiting_bytes: figures.waiting,
            stranded_bytes: figures.stranded,
            created_bytes: figures.created,
            overflow_bytes: figures.overflow,
            peak_overflow_bytes: figures.peak_overflow,
            asleep_bytes: figures.asleep,
        }
    }
}

/// Fills in `*stats`, whose `struct_size` must be set.
///
/// # Safety
/// `stats` must be NULL or point to `struct_size` writable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_get_stats(
    pool: Option<&vmpool_pool>,
    stats: *mut vmpool_stats,
) -> vmpool_status {
    run(|| {
        let pool = required("pool", pool)?;
        pool.put_off.notice();
        // SAFETY: passed on to the caller.
        unsafe { pool.stats().write(required("stats", NonNull::new(stats))?) }
    })
}

/// Starts the peaks again from the present figures.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_reset_peaks(pool: Option<&vmpool_pool>) -> vmpool_status {
    run(|| required("pool", pool)?.reset_peaks())
}

/// Stores in `*text` a table that accounts for all memory in use on the pool's card, and a line for
/// each tag. It is for people to read, and valid until this thread's next report.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_report(
    pool: Option<&vmpool_pool>,
    text: Option<&mut MaybeUninit<*const c_char>>,
) -> vmpool_status {
    thread_local! {
        static LAST_REPORT: RefCell<CString> = RefCell::default();
    }
    store("text", text, c"".as_ptr(), || {
        LAST_REPORT.set(c_text(&required("pool", pool)?.report()?));
        Ok(LAST_REPORT.with_borrow(|report| report.as_ptr()))
    })
}
