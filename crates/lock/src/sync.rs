//! The atomics, locks and fences of all code that `loom-tests` checks. That crate compiles the same
//! code against a module of this name that supplies loom's.

pub(crate) use std::cell::UnsafeCell;
pub use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::sync::{LockResult, PoisonError};
pub use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

pub use crate::fence::{has_heavy_fence, heavy_fence, light_fence};

/// A lock favours a thread that has taken it this often in a row. Ending that takes a
/// [`heavy_fence`], which costs about as much as the locked instructions of so many turns.
pub(crate) const STREAK: usize = 1024;

/// A thread that is running ends a step, or a few driver calls, within this many yields.
const YIELDS: u32 = 1024;
/// Long enough for the scheduler to start another thread.
const NAP: Duration = Duration::from_micros(50);

/// The pauses of a thread that waits for another to end a short step.
///
/// It yields at first and then sleeps, since a real-time thread yields to none of lower priority.
#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    /// Call between two looks.
    pub fn pause(&mut self) {
        self.0 = self.0.saturating_add(1);
        if self.0 <= YIELDS { thread::yield_now() } else { thread::sleep(NAP) }
    }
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
