//! Keeps the program's signals away from the library's own threads.

use std::mem::MaybeUninit;
use std::ptr::null_mut;

/// A thread causes these itself, and the program's handlers should hear of that.
const FAULTS: [i32; 5] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGSYS];

/// Runs `spawn`, whose threads inherit a mask of every other signal. Otherwise one of them could die
/// of a signal that the program has blocked in order to wait for it.
pub fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    let [mut all, mut before] = [MaybeUninit::<libc::sigset_t>::zeroed(); 2];
    // SAFETY: both sets are locals, and zeros are a valid one.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        FAULTS.into_iter().for_each(|fault| _ = libc::sigdelset(all.as_mut_ptr(), fault));
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
    }
    let spawned = spawn();
    // SAFETY: as above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), null_mut()) };
    spawned
}
