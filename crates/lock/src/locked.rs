//! A lock with the state behind it, which its usual user gets round.

use std::ops::{Deref, DerefMut};
use std::panic::RefUnwindSafe;

use crate::exclusion::{Bias, BiasedGuard, BiasedLock};
use crate::shard::{self, SHARDS};
use crate::sync::{STREAK, UnsafeCell};

/// A mutex that a thread can [bypass](Self::bypass) once it has long been the only user.
pub struct Locked<T> {
    lock: BiasedLock,
    value: UnsafeCell<T>,
}

// SAFETY: as with a mutex, one thread at a time reaches the value.
unsafe impl<T: Send> Sync for Locked<T> {}

// No caller's code runs under the lock, so no caller's panic can leave the value half changed.
impl<T> RefUnwindSafe for Locked<T> {}

/// Holds the lock of a [`Locked`].
pub struct Guard<'a, T> {
    locked: &'a Locked<T>,
    _held: BiasedGuard<'a>,
}

impl<T> Locked<T> {
    /// No thread is favoured yet.
    pub fn new(value: T) -> Self {
        Self { lock: BiasedLock::new(SHARDS, STREAK), value: UnsafeCell::new(value) }
    }

    /// Waits for the lock, and for the favoured thread to leave.
    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        Guard { _held: self.lock.lock(shard::own()), locked: self }
    }

    /// The way round the lock, which is open if this thread is favoured.
    #[inline(always)]
    pub fn bypass(&self) -> Option<Bypass<'_, T>> {
        Some(Bypass { bias: self.lock.bias(shard::own())?, value: &self.value })
    }
}

/// It borrows only cells, since another thread may destroy the pool as soon as a step is over.
pub struct Bypass<'a, T> {
    bias: &'a Bias,
    value: &'a UnsafeCell<T>,
}

impl<T> Bypass<'_, T> {
    /// Runs `step` as if under the lock, if the way is open.
    ///
    /// # Safety
    /// This thread does not hold the lock, and `step` does not take it.
    #[inline(always)]
    pub unsafe fn run<R>(self, step: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        self.bias.pass(
            #[inline(always)]
            // SAFETY: every other thread revokes the bias and waits before it takes the lock.
            move || step(unsafe { &mut *self.value.get() }),
        )
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the lock is held.
        unsafe { &*self.locked.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the lock is held.
        unsafe { &mut *self.locked.value.get() }
    }
}
