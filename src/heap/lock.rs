//! The heap's lock, and the local heaps that let a stream's warm large blocks do without it.
//!
//! A stream *checks out* its own free list, and keeps it behind a lock of its own as its local heap.
//! Whoever locks the whole heap first checks every local heap in, so no other code meets one.

use super::guard::Guard;
use super::state::{Heap, HeapGuard};
use crate::error::Result;
use crate::fork::Process;
use crate::placement::Owner;
use crate::sync::Mutex;
use crate::tuning::MAX_LOCAL_HEAPS;

pub(crate) struct HeapLock {
    heap: Mutex<Heap>,
    pub born: Process,
}

impl HeapLock {
    pub fn new(heap: Heap) -> Self {
        Self { heap: Mutex::new(heap), born: Process::current() }
    }

    /// Locks the whole heap, unless this is a forked child, where the lock may never come free.
    pub fn enter(&self) -> Result<HeapGuard<'_>> {
        self.born.check().map(|()| self.lock())
    }

    /// Locks the whole heap, for a caller who knows that this is no forked child.
    pub fn lock(&self) -> HeapGuard<'_> {
        let mut heap = Guard::lock(&self.heap, check_in_all);
        check_in_all(&mut heap);
        heap
    }

    /// Leaves other streams their local heaps. It is only for taking and freeing `owner`'s blocks in
    /// memory that is mapped, which looks at no other stream's ranges.
    pub fn lock_for(&self, owner: Owner) -> HeapGuard<'_> {
        let mut heap = Guard::lock(&self.heap, check_in_all);
        if let Some(place) = heap.streams.checked_out.iter().position(|&it| it == owner) {
            heap.streams.checked_out.swap_remove(place);
            check_in(&mut heap, owner);
        }
        heap
    }
}

impl HeapGuard<'_> {
    /// Gives `owner`, which has a handle, its local heap, and unlocks.
    pub fn check_out(mut self, owner: Owner) {
        // With no local heap, the stream's next large block comes by the heap and releases garbage.
        if self.device.is_asleep() || self.has_garbage() {
            return;
        }
        let Heap { space, streams, .. } = &mut *self;
        let record = streams.of(owner);
        record.contention.note_thread();
        *record.local.lock() = Some(space.check_out(owner));
        streams.checked_out.push(owner);
        if streams.checked_out.len() > MAX_LOCAL_HEAPS {
            let oldest = streams.checked_out.remove(0);
            check_in(&mut self, oldest);
        }
    }
}

fn check_in_all(heap: &mut Heap) {
    while let Some(owner) = heap.streams.checked_out.pop() {
        check_in(heap, owner);
    }
}

fn check_in(heap: &mut Heap, owner: Owner) {
    let local = heap.streams.of(owner).local.lock().take();
    if let Some(local) = local {
        let traffic = heap.space.check_in(owner, local);
        heap.streams.count(owner, traffic);
    }
}
