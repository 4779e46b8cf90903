//! The atomics of the lock-free code. `loom-tests` compiles that code against a module of the
//! same name that supplies loom's.

pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{LockResult, PoisonError};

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
