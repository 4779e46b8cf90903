//! The atomics and fences of the lock-free code. `loom-tests` compiles that code against a module
//! of the same name that supplies loom's.

use std::ffi::c_int;
use std::sync::atomic::compiler_fence;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{LazyLock, LockResult, PoisonError};
pub(crate) use std::thread::yield_now;

/// A full fence with respect to [`heavy_fence`], at the cost of no instruction.
/// Rely on it only if [`has_heavy_fence`].
#[inline]
pub(crate) fn light_fence() {
    compiler_fence(Ordering::SeqCst);
}

/// Makes every thread of the process pass a full fence, if any may rely on that. False if it could
/// not, as when a sandbox has been entered since.
#[must_use]
pub(crate) fn heavy_fence() -> bool {
    !has_heavy_fence() || membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED)
}

/// Whether the kernel offers [`heavy_fence`]. The first call can take some milliseconds.
pub(crate) fn has_heavy_fence() -> bool {
    static IS_REGISTERED: LazyLock<bool> =
        LazyLock::new(|| membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED));
    *IS_REGISTERED
}

fn membarrier(command: c_int) -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Takes a lock even though a thread panicked while holding it.
///
/// No caller's code runs under this crate's locks, so only a bug here can poison one, and a
/// second panic, perhaps in a `Drop`, would only hide the first.
pub(crate) trait Unpoisoned<T> {
    fn unpoisoned(self) -> T;
}

impl<T> Unpoisoned<T> for LockResult<T> {
    #[inline]
    fn unpoisoned(self) -> T {
        self.unwrap_or_else(PoisonError::into_inner)
    }
}
