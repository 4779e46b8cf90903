//! Allocation when nothing warm fits: a new slab, or a large block by way of the heap's policy.

use super::callbacks::Progress;
use super::handle::{Stream, StreamState};
use super::overflow;
use super::shape::Shape;
use crate::driver::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Attempt, HeapGuard, Need, Origin};
use crate::observe::explain;
use crate::placement::{Effort, Request, Ticket, Traffic, Use};
use crate::small::Drain;
use crate::span::{UNIT, WIDE_UNIT, round_up};

/// Takes memory for a block, and counts it as in use.
#[inline(never)]
pub(super) fn take(state: &StreamState, shape: Shape) -> Result<(Address, Origin)> {
    let heap = &mut state.shared.heap.lock();
    // A slab would take more from a reservation than the block that it is charged for.
    if shape.is_small() && !state.is_reservation() {
        return refill(state, heap, shape);
    }
    let charge = if state.is_reservation() { round_up(shape.bytes, UNIT) } else { 0 };
    let check_allowance = |heap: &mut HeapGuard<'_>| match heap.streams.of(state.owner).allowance {
        left if left >= charge => Ok(()),
        left => {
            Err(explain(heap, Error::out_of_memory(ErrorKind::ReservationSpent, left), shape.bytes))
        }
    };
    check_allowance(heap)?;
    let (address, origin) = take_large(state, heap, shape)?;
    // Another thread may have spent it while the heap was unlocked.
    let is_spent = heap.streams.of(state.owner).allowance < charge;
    if is_spent {
        heap.free(state.owner, origin);
        check_allowance(heap)?;
    }
    heap.streams.count(state.owner, Traffic::made(shape.bytes));
    heap.streams.of(state.owner).allowance -= charge;
    Ok((address, origin))
}

impl Stream {
    /// Gives a new reservation its memory, and returns how much that is.
    pub(crate) fn stock(&self, shape: Shape) -> Result<usize> {
        let (state, size) = (self.state(), round_up(shape.bytes, UNIT));
        if size > 0 {
            let heap = &mut state.shared.heap.lock();
            // A private lane keeps what it frees.
            let (_, origin) = take_large(state, heap, shape)?;
            heap.free(state.owner, origin);
            heap.streams.of(state.owner).allowance = size;
        }
        Ok(size)
    }
}

impl StreamState {
    /// Lets the pool's callbacks free memory after `error`, and gives it back unless the request is
    /// worth another try. The caller holds no lock.
    pub(crate) fn make_room(&self, error: Error, progress: &mut Progress) -> Result<()> {
        let callbacks = &self.shared.callbacks;
        let Some(shortage) = callbacks.concern(&error) else { return Err(error) };
        // A spill waits for the GPU, which ruins a capture, and a graph keeps what is dropped.
        let is_captured = self.scope().is_some() || self.raw.is_capturing()?;
        let has_freed = !is_captured && progress.goes_on(shortage) && callbacks.call(shortage);
        if has_freed { Ok(()) } else { Err(error) }
    }
}

/// [`HeapGuard::obtain`], with the callbacks and then overflow as the last steps, and the pool's
/// figures in any error.
pub(super) fn obtain<'a, T>(
    state: &StreamState,
    heap: &mut HeapGuard<'a>,
    need: Need,
    mut try_with: impl FnMut(&mut HeapGuard<'a>, Attempt) -> Result<Option<T>>,
) -> Result<T> {
    heap.streams.of(state.owner).contention.note_thread();
    let mut progress = Progress::new();
    let error = loop {
        let error = match heap.obtain(need, &mut try_with) {
            Ok(found) => return Ok(found),
            Err(error) => overflow::assess(state, heap, error, need),
        };
        // A compaction that fails leaves the heap asleep.
        state.shared.note_sleep(heap);
        if !need.may_wait || state.shared.callbacks.concern(&error).is_none() {
            break error;
        }
        let error = explain(heap, error, need.len);
        if let Err(error) = heap.unlocked(|| state.make_room(error, &mut progress)) {
            break error;
        }
    };
    // The figures take a look at every stream, so they wait until someone will read them.
    overflow::obtain(state, heap, need, error, try_with).map_err(|it| explain(heap, it, need.len))
}

fn take_large(
    state: &StreamState,
    heap: &mut HeapGuard<'_>,
    shape: Shape,
) -> Result<(Address, Origin)> {
    let Shape { bytes, align, is_dedicated, may_wait } = shape;
    if is_dedicated && !heap.settings.can_remap() {
        let message = "a managed or fixed pool cannot give a block a chunk of its own";
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    if is_dedicated && state.is_reservation() {
        let message = "a reservation cannot give a block a chunk of its own";
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    let owner = state.owner;
    let unit = if state.is_reservation() { UNIT } else { WIDE_UNIT };
    let request =
        Request { owner, len: round_up(bytes, unit), align: align.max(unit), usage: Use::Block };
    let need =
        Need { owner, len: bytes, drain: Drain::Idle, is_dedicated, may_wait, overflows: false };
    obtain(state, heap, need, |heap, attempt| match is_dedicated {
        true if attempt.effort <= Effort::Held => Ok(None),
        true => heap.dedicate(owner, bytes).map(|(at, it)| Some((at, Origin::Dedicated(it.node)))),
        false if attempt.overflow.is_some() => heap.overflow_block(request, attempt).map(Some),
        false => Ok(heap.allocate(request, attempt)?.map(|(at, ticket)| (at, ticket.into()))),
    })
}

/// Takes a small block from stock or from a new slab, and refills the thread's list.
fn refill(
    state: &StreamState,
    heap: &mut HeapGuard<'_>,
    shape: Shape,
) -> Result<(Address, Origin)> {
    let (owner, list) = (state.owner, shape.list());
    let take = |heap: &mut HeapGuard<'_>| {
        let refills = !state.is_closed();
        let (slot, address) =
            heap.streams.edit_cache(owner, |it| it.take(list, shape.bytes, refills))?;
        Some((address, Origin::Small(slot, list.class)))
    };
    let add_slab = |heap: &mut HeapGuard<'_>, blocks: usize, attempt| {
        let len = blocks * list.class.size();
        let found =
            heap.allocate(Request { owner, len, align: WIDE_UNIT, usage: Use::Slab }, attempt)?;
        let Some((base, Ticket::Range(range))) = found else { return Ok(()) };
        if !heap.streams.of(owner).cache().can_add_slab() {
            heap.free(owner, Origin::Range(range.node));
            return Err(Error::invalid("one stream cannot have more than a billion small blocks"));
        }
        heap.streams.edit_cache(owner, |it| it.add_slab(list.class, base, blocks, range));
        Ok(())
    };
    // Lists in use are left alone, or threads would keep draining each other and never warm up.
    let (len, drain, may_wait) = (shape.bytes, Drain::Bloated, shape.may_wait);
    let need = Need { owner, len, drain, is_dedicated: false, may_wait, overflows: false };
    obtain(state, heap, need, |heap, attempt| {
        if let Some(found) = take(heap) {
            return Ok(Some(found));
        }
        // Not as a slab, whose blocks the lists would hand out again when the card has room.
        if attempt.overflow.is_some() {
            let (len, align) = (round_up(len, UNIT), shape.align);
            let found =
                heap.overflow_block(Request { owner, len, align, usage: Use::Block }, attempt)?;
            heap.streams.count(owner, Traffic::made(shape.bytes));
            return Ok(Some(found));
        }
        let blocks = heap.streams.of(owner).cache().next_slab(list);
        match add_slab(heap, blocks, attempt) {
            Err(error) if error.is_out_of_memory() && attempt.effort == Effort::Exhaustive => {
                add_slab(heap, 1, attempt)
            }
            outcome => outcome,
        }?;
        Ok(take(heap))
    })
}
