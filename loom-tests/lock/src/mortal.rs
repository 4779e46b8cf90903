//! Catches a value that is used after its drop, at the same time as its drop, or dropped twice.
//!
//! Every atomic and lock is one, so this watches whatever contains them: a stream's state, its lists, its local heap
//! and the heap. The models keep freed memory intact, so that a late use finds the mark.

use std::hint::black_box;
use std::ops::{Deref, DerefMut};
use std::thread::panicking;

use loom::cell::Cell;

/// A value whose every use must happen before its drop.
#[derive(Default)]
pub struct Mortal<T> {
    value: T,
    /// Each use reads it and the drop writes it, so loom reports the two unless they are ordered.
    is_dropped: Cell<bool>,
}

// SAFETY: loom's threads take turns on one real thread, and loom reports any race for the mark.
unsafe impl<T: Sync> Sync for Mortal<T> {}

impl<T> Mortal<T> {
    /// Takes whatever a `T` is made from.
    pub fn new(value: impl Into<T>) -> Self {
        Self { value: value.into(), is_dropped: Cell::new(false) }
    }

    /// Counts as a use.
    #[track_caller]
    pub(crate) fn touch(&self) {
        assert!(panicking() || !self.is_dropped.get(), "used after it was destroyed");
    }
}

impl<T> Deref for Mortal<T> {
    type Target = T;

    #[track_caller]
    fn deref(&self) -> &T {
        self.touch();
        &self.value
    }
}

impl<T> DerefMut for Mortal<T> {
    #[track_caller]
    fn deref_mut(&mut self) -> &mut T {
        self.touch();
        &mut self.value
    }
}

impl<T> Drop for Mortal<T> {
    fn drop(&mut self) {
        assert!(panicking() || !self.is_dropped.replace(true), "destroyed twice");
        // Or the compiler may leave out a write to memory that is about to be freed.
        black_box(self);
    }
}
