//! The heap's lock, and the loans that let a stream's warm large blocks do without it.
//!
//! A stream borrows its part of the books, and keeps it behind a lock of its own. Whoever locks the
//! whole heap first calls every loan in, so the rest of the heap never meets one.

use std::ops::{Deref, DerefMut};

use super::state::Heap;
use crate::placement::Owner;
use crate::sync::{Mutex, MutexGuard, Unpoisoned};

/// With more, one miss would take long to call them all in.
const MAX_LOCAL_HEAPS: usize = 256;

pub(crate) struct HeapLock(Mutex<Heap>);

pub(crate) struct HeapGuard<'a> {
    lock: &'a HeapLock,
    /// `None` only inside [`unlocked`](Self::unlocked).
    held: Option<MutexGuard<'a, Heap>>,
}

impl HeapLock {
    pub fn new(heap: Heap) -> Self {
        Self(Mutex::new(heap))
    }

    pub fn lock(&self) -> HeapGuard<'_> {
        HeapGuard { lock: self, held: Some(self.whole()) }
    }

    /// Leaves other streams their loans. It is only for taking and freeing `owner`'s blocks in
    /// memory that is mapped, which looks at no other stream's ranges.
    pub fn lock_for(&self, owner: Owner) -> HeapGuard<'_> {
        let mut heap = self.0.lock().unpoisoned();
        if let Some(place) = heap.checked_out.iter().position(|&it| it == owner) {
            heap.checked_out.swap_remove(place);
            heap.check_in(owner);
        }
        HeapGuard { lock: self, held: Some(heap) }
    }

    fn whole(&self) -> MutexGuard<'_, Heap> {
        let mut heap = self.0.lock().unpoisoned();
        while let Some(owner) = heap.checked_out.pop() {
            heap.check_in(owner);
        }
        heap
    }
}

impl HeapGuard<'_> {
    /// Lends `owner`, which has a handle, its part of the books, and unlocks the heap.
    pub fn lend(mut self, owner: Owner) {
        // With no loan, the next large block comes by the heap, which can release it then.
        if self.has_freed_overflow() {
            return;
        }
        let Heap { space, streams, checked_out, asleep: None, .. } = &mut *self else { return };
        let record = streams.of(owner);
        record.contention.note_thread();
        *record.local.lock() = Some(space.lend(owner));
        checked_out.push(owner);
        if checked_out.len() > MAX_LOCAL_HEAPS {
            let oldest = checked_out.remove(0);
            self.check_in(oldest);
        }
    }

    /// Runs `step` with the lock let go. Anything behind it may have changed afterwards.
    pub fn unlocked<R>(&mut self, step: impl FnOnce() -> R) -> R {
        /// Takes the lock again, even in a panic.
        struct Relock<'g, 'a>(&'g mut HeapGuard<'a>);
        impl Drop for Relock<'_, '_> {
            fn drop(&mut self) {
                self.0.held = Some(self.0.lock.whole());
            }
        }
        self.held = None;
        let _relock = Relock(self);
        step()
    }
}

impl Heap {
    fn check_in(&mut self, owner: Owner) {
        let local = self.streams.of(owner).local.lock().take();
        if let Some(local) = local {
            let traffic = self.space.check_in(owner, local);
            self.streams.count(owner, traffic);
        }
    }
}

const HELD: &str = "`unlocked` has the guard to itself";

impl Deref for HeapGuard<'_> {
    type Target = Heap;

    fn deref(&self) -> &Heap {
        self.held.as_ref().expect(HELD)
    }
}

impl DerefMut for HeapGuard<'_> {
    fn deref_mut(&mut self) -> &mut Heap {
        self.held.as_mut().expect(HELD)
    }
}
