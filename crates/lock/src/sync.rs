//! The atomics, locks and fences of all code that `loom-tests` checks. That crate compiles the same
//! code against a module of this name that supplies loom's.

pub(crate) use std::cell::UnsafeCell;
use std::ffi::c_int;
pub use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::sync::atomic::{compiler_fence, fence};
use std::sync::{LockResult, PoisonError};
pub use std::sync::{Mutex, MutexGuard};
pub use std::thread::yield_now;
use std::time::Duration;

use once_cell::race::OnceBool;

/// A lock favours a thread that has taken it this often in a row. Ending that takes a
/// [`heavy_fence`], which costs about as much as the locked instructions of so many turns.
pub(crate) const STREAK: usize = 1024;

/// A full fence with respect to [`heavy_fence`], at the cost of no instruction.
/// Rely on it only if [`has_heavy_fence`].
#[inline]
pub fn light_fence() {
    compiler_fence(Ordering::SeqCst);
}

/// Makes every thread of the process pass a full fence, if any may rely on that.
pub fn heavy_fence() {
    if has_heavy_fence() && !membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
        // A sandbox has been entered since. No processor holds a store back for this long.
        fence(Ordering::SeqCst);
        std::thread::sleep(Duration::from_millis(20));
        fence(Ordering::SeqCst);
    }
}

/// Whether the kernel offers [`heavy_fence`]. The first call can take some milliseconds.
pub fn has_heavy_fence() -> bool {
    // Threads may race to ask. A lock could be held at a fork, and for ever in the child.
    static IS_REGISTERED: OnceBool = OnceBool::new();
    IS_REGISTERED.get_or_init(|| membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED))
}

fn membarrier(command: c_int) -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Takes a lock even though a thread panicked while holding it.
///
/// No caller's code runs under vmpool's locks, so only a bug here can poison one, and a
/// second panic, perhaps in a `Drop`, would only hide the first.
pub trait Unpoisoned<T> {
    /// The guard.
    fn unpoisoned(self) -> T;
}

impl<T> Unpoisoned<T> for LockResult<T> {
    #[inline]
    fn unpoisoned(self) -> T {
        self.unwrap_or_else(PoisonError::into_inner)
    }
}
