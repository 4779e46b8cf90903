//! The warm paths of large blocks, which work on their stream's local heap.

use vmpool_lock::shard;

use super::state::{StatePointer, StreamState};
use crate::driver::Address;
use crate::heap::Origin;
use crate::placement::{LocalHeap, NodeId, Request, Traffic, Use};
use crate::span::{WIDE_UNIT, round_up};

impl StreamState {
    /// A block from the local heap, if this thread is its usual user.
    #[inline(never)]
    pub(super) fn take_range(&self, bytes: usize) -> Option<(Address, NodeId)> {
        // SAFETY: no block is made under a local heap's lock, and the step takes none.
        unsafe { self.local.bypass()?.run(|local| local.as_mut()?.take(bytes)) }
    }

    /// A block in any memory that is mapped and ready for this stream, if there is some.
    pub(super) fn take_mapped(&self, bytes: usize) -> Option<(Address, Origin)> {
        shard::settle();
        if let Some((address, range)) = self.local.lock().as_mut().and_then(|it| it.take(bytes)) {
            return Some((address, Origin::Range(range)));
        }
        let (owner, len) = (self.owner, round_up(bytes, WIDE_UNIT));
        let mut heap = self.shared.heap.lock_for(owner);
        let request = Request { owner, len, align: WIDE_UNIT, usage: Use::Block };
        let (address, origin) = heap.allocate_mapped(request)?;
        heap.streams.count(owner, Traffic::made(bytes));
        if !self.is_closed() {
            heap.check_out(owner);
        }
        Some((address, origin))
    }
}

/// Frees a block that is one range.
///
/// # Safety
/// The stream has this block in use, and the caller gives it up.
#[inline(never)]
pub(super) unsafe fn free_range(source: StatePointer, range: NodeId, bytes: usize) {
    // SAFETY: the block is in use until the local heap or the heap has it.
    let state = unsafe { source.get() };
    let epoch = state.timeline.now();
    let step = {
        #[inline(always)]
        move |local: &mut Option<LocalHeap>| {
            local.as_mut().map(|local| local.free(range, bytes, epoch))
        }
    };
    // SAFETY: no block is dropped under a local heap's lock, and the step takes none. A state with a local heap
    // is open, and whoever closes it first waits for the step.
    if state.local.bypass().and_then(|bypass| unsafe { bypass.run(step) }).is_none() {
        // SAFETY: the caller's promise.
        unsafe { free_locked(source, Origin::Range(range), bytes) }
    }
}

/// Frees a block that is one range, or is stitched.
///
/// # Safety
/// As for [`free_range`].
#[inline(never)]
pub(super) unsafe fn free_locked(source: StatePointer, origin: Origin, bytes: usize) {
    // SAFETY: the block is in use until the local heap or the heap has it.
    let state = unsafe { source.get() };
    shard::settle();
    if let Origin::Range(range) = origin
        && let Some(local) = &mut *state.local.lock()
    {
        return local.free(range, bytes, state.timeline.now());
    }
    let mut heap = state.shared.heap.lock_for(state.owner);
    heap.streams.count(state.owner, Traffic::freed(bytes));
    heap.free(state.owner, origin);
    match state.is_closed() || heap.has_garbage() {
        // SAFETY: locked since before the block was given up.
        true => unsafe { source.unlock_after_free(heap) },
        false => heap.check_out(state.owner),
    }
}
