//! Stands in for the shipped module of this name, with loom's atomics, locks and fences.

use std::ops::{Deref, DerefMut};
use std::sync::LockResult;

use loom::sync::atomic;
pub use loom::sync::atomic::Ordering;

use crate::cost::Cost;
use crate::mortal::Mortal;

/// The shortest that is a streak, so that a model can reach both sides of it.
pub const STREAK: usize = 2;

/// Together the two fences act as full ones, which is what the kernel promises.
pub fn light_fence() {
    atomic::fence(Ordering::SeqCst);
}

/// See [`light_fence`].
pub fn heavy_fence() {
    light_fence();
}

/// A model that wants a thread without it has that thread claim no shard.
pub fn has_heavy_fence() -> bool {
    true
}

/// It only yields, since loom has no priorities.
#[derive(Default)]
pub struct Backoff(());

impl Backoff {
    /// Lets another thread run.
    pub fn pause(&mut self) {
        loom::thread::yield_now();
    }
}

/// loom's, watched.
pub type AtomicBool = Mortal<atomic::AtomicBool>;
/// loom's, watched.
pub type AtomicU8 = Mortal<atomic::AtomicU8>;
/// loom's, watched.
pub type AtomicU32 = Mortal<atomic::AtomicU32>;

macro_rules! swapped_atomic {
    ($name:ident, $int:ty) => {
        /// loom's, watched, and with every order of its loads tried.
        ///
        /// loom reorders a write only with the last access before it. In a compare-and-swap loop
        /// that is the thread's own load, which hides the loads of other threads, and whole
        /// schedules are skipped. So each load first writes to `turn`, which publishes nothing.
        #[derive(Default)]
        pub struct $name {
            value: Mortal<atomic::$name>,
            turn: atomic::AtomicU8,
        }

        #[allow(missing_docs, reason = "they are the standard library's")]
        impl $name {
            pub fn new(value: $int) -> Self {
                Self { value: Mortal::new(value), turn: atomic::AtomicU8::new(0) }
            }

            #[track_caller]
            pub fn load(&self, order: Ordering) -> $int {
                self.take_turn().load(order)
            }

            #[track_caller]
            pub fn fetch_update(
                &self,
                set: Ordering,
                fetch: Ordering,
                update: impl FnMut($int) -> Option<$int>,
            ) -> Result<$int, $int> {
                self.take_turn().fetch_update(set, fetch, update)
            }

            #[track_caller]
            pub fn compare_exchange_weak(
                &self,
                seen: $int,
                new: $int,
                success: Ordering,
                failure: Ordering,
            ) -> Result<$int, $int> {
                Cost::note(|cost| cost.swaps += 1);
                self.value.compare_exchange_weak(seen, new, success, failure)
            }

            #[track_caller]
            fn take_turn(&self) -> &atomic::$name {
                let value = &*self.value;
                self.turn.fetch_add(1, Ordering::Relaxed);
                value
            }
        }

        impl Deref for $name {
            type Target = atomic::$name;

            #[track_caller]
            fn deref(&self) -> &Self::Target {
                &self.value
            }
        }
    };
}

swapped_atomic!(AtomicU64, u64);
swapped_atomic!(AtomicUsize, usize);

/// loom's, with the standard library's interface. Each `get` counts as a write.
#[derive(Default)]
pub(crate) struct UnsafeCell<T>(Mortal<loom::cell::UnsafeCell<T>>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(Mortal::new(value))
    }

    #[track_caller]
    pub fn get(&self) -> *mut T {
        self.0.with_mut(|value| value)
    }
}

/// loom's, watched until it is unlocked.
#[derive(Default)]
pub struct Mutex<T>(Mortal<loom::sync::Mutex<T>>);

/// Holds a [`Mutex`].
pub struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    held: loom::sync::MutexGuard<'a, T>,
}

impl<T> Mutex<T> {
    /// It starts unlocked.
    pub fn new(value: T) -> Self {
        Self(Mortal::new(value))
    }

    /// Never fails, since a panic ends the model.
    #[track_caller]
    pub fn lock(&self) -> LockResult<MutexGuard<'_, T>> {
        Cost::note(|cost| cost.locks += 1);
        Ok(MutexGuard { mutex: self, held: self.0.lock().unpoisoned() })
    }

    /// The value, which nobody else can reach.
    pub fn get_mut(&mut self) -> LockResult<&mut T> {
        self.0.get_mut()
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.held
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.held
    }
}

impl<T> Drop for MutexGuard<'_, T> {
    fn drop(&mut self) {
        self.mutex.0.touch();
    }
}

/// Takes a lock even though a thread panicked while holding it.
pub trait Unpoisoned<T> {
    /// The guard.
    fn unpoisoned(self) -> T;
}

impl<T> Unpoisoned<T> for LockResult<T> {
    fn unpoisoned(self) -> T {
        self.unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}
