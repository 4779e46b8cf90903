//! A mutex guard that can let its lock go for a while.

use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::sync::{Mutex, MutexGuard, Unpoisoned};

pub(crate) struct Guard<'a, T> {
    mutex: &'a Mutex<T>,
    /// `None` only inside [`unlocked`](Self::unlocked).
    held: Option<MutexGuard<'a, T>>,
    /// Runs each time that the lock has been taken again.
    on_relock: fn(&mut T),
}

impl<'a, T> Guard<'a, T> {
    pub(super) fn lock(mutex: &'a Mutex<T>, on_relock: fn(&mut T)) -> Self {
        Self { mutex, held: Some(mutex.lock().unpoisoned()), on_relock }
    }

    /// Runs `step` with the lock let go. Anything behind it may have changed afterwards.
    pub fn unlocked<R>(&mut self, step: impl FnOnce() -> R) -> R {
        /// Takes the lock again, even in a panic.
        struct Relock<'g, 'a, T>(&'g mut Guard<'a, T>);
        impl<T> Drop for Relock<'_, '_, T> {
            fn drop(&mut self) {
                let Guard { mutex, held, on_relock } = self.0;
                on_relock(held.insert(mutex.lock().unpoisoned()));
            }
        }
        self.held = None;
        let _relock = Relock(self);
        step()
    }

    /// Runs `step` and then `end`, even in a panic. It is for what other threads wait to see undone.
    pub fn finally<R>(&mut self, step: impl FnOnce(&mut Self) -> R, end: impl FnOnce(&mut T)) -> R {
        let outcome = catch_unwind(AssertUnwindSafe(|| step(self)));
        end(self);
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

const HELD: &str = "`unlocked` has the guard to itself";

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.held.as_ref().expect(HELD)
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.held.as_mut().expect(HELD)
    }
}
