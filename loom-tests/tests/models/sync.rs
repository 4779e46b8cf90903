//! Stands in for the library's module of this name, with loom's atomics.

use std::ops::Deref;

pub use loom::sync::atomic::{AtomicBool, AtomicU32, Ordering};
pub use loom::sync::{Mutex, MutexGuard};
pub use loom::thread::yield_now;

/// Together the two fences act as full ones, which is what the kernel promises.
pub fn light_fence() {
    loom::sync::atomic::fence(Ordering::SeqCst);
}

pub fn heavy_fence() {
    light_fence();
}

pub trait Unpoisoned<T> {
    fn unpoisoned(self) -> T;
}

impl<T> Unpoisoned<T> for std::sync::LockResult<T> {
    fn unpoisoned(self) -> T {
        self.unwrap()
    }
}

/// loom's, but with every order of its loads tried.
///
/// loom reorders a write only with the last access before it. In a compare-and-swap loop that is
/// the thread's own load, which hides the loads of other threads, and whole schedules are skipped.
/// So each load first writes to `turn`. The write is relaxed, and publishes nothing.
#[derive(Default)]
pub struct AtomicU64 {
    value: loom::sync::atomic::AtomicU64,
    turn: AtomicU32,
}

impl AtomicU64 {
    #[track_caller]
    pub fn new(value: u64) -> Self {
        Self { value: value.into(), turn: AtomicU32::new(0) }
    }

    #[track_caller]
    pub fn load(&self, order: Ordering) -> u64 {
        self.turn.fetch_add(1, Ordering::Relaxed);
        self.value.load(order)
    }
}

impl Deref for AtomicU64 {
    type Target = loom::sync::atomic::AtomicU64;

    fn deref(&self) -> &Self::Target {
        &self.value
    }
}
