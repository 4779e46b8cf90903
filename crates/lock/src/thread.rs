//! Names threads, more cheaply than the standard library does.

use std::cell::Cell;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// No two threads ever have the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Thread(NonZeroUsize);

thread_local! {
    // It has no destructor, so it still works while other locals are being dropped.
    static CURRENT: Cell<Option<Thread>> = const { Cell::new(None) };
}

impl Thread {
    /// The calling thread.
    #[inline]
    pub fn current() -> Self {
        CURRENT.get().unwrap_or_else(Self::name_current)
    }

    /// A number from 1 up.
    #[inline]
    pub fn number(self) -> usize {
        self.0.get()
    }

    #[cold]
    fn name_current() -> Self {
        static NAMED: AtomicUsize = AtomicUsize::new(0);
        let thread = Self(NonZeroUsize::MIN.saturating_add(NAMED.fetch_add(1, Relaxed)));
        CURRENT.set(Some(thread));
        thread
    }
}
