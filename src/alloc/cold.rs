//! Allocation when nothing warm fits: a new slab, or a large block by way of the heap's policy.

use super::shape::Shape;
use super::shortage::{Kind, Need, obtain};
use super::state::{Stream, StreamState};
use crate::driver::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Heap, HeapGuard, Origin};
use crate::observe::explain;
use crate::overflow;
use crate::placement::{Effort, RangeId, Request, Traffic, Use};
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
    state.check_allowance(heap, charge, shape.bytes)?;
    let (address, origin) = obtain_large(state, heap, shape)?;
    // Another thread may have spent it while the heap was unlocked.
    if heap.streams.of(state.owner).allowance < charge {
        heap.free(state.owner, origin);
        state.check_allowance(heap, charge, shape.bytes)?;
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
            // A reservation keeps what it frees.
            let (_, origin) = obtain_large(state, heap, shape)?;
            heap.free(state.owner, origin);
            heap.streams.of(state.owner).allowance = size;
        }
        Ok(size)
    }
}

impl StreamState {
    /// Fails unless a reservation has `charge` bytes left, for a request of `requested`.
    pub(crate) fn check_allowance(
        &self,
        heap: &mut Heap,
        charge: usize,
        requested: usize,
    ) -> Result<()> {
        let left = heap.streams.of(self.owner).allowance;
        if left >= charge {
            return Ok(());
        }
        Err(explain(heap, Error::out_of_memory(ErrorKind::ReservationSpent, left), requested))
    }
}

fn obtain_large(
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
    let kind = if is_dedicated { Kind::Dedicated } else { Kind::Plain };
    let need = Need { len: bytes, drain: Drain::Idle, kind, may_wait };
    obtain(state, heap, need, |heap, attempt| match is_dedicated {
        true if attempt.effort <= Effort::Held => Ok(None),
        true => heap.dedicate(owner, bytes).map(|(at, it)| Some((at, Origin::Dedicated(it.node)))),
        false if attempt.overflow.is_some() => overflow::allocate(heap, request, attempt).map(Some),
        false => heap.allocate(request, attempt),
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
        let Some((base, Origin::Range(node))) = found else { return Ok(()) };
        if !heap.streams.of(owner).cache().can_add_slab() {
            heap.free(owner, Origin::Range(node));
            return Err(Error::invalid("one stream cannot have more than a billion small blocks"));
        }
        heap.streams.slab_bytes_made += len;
        heap.streams
            .edit_cache(owner, |it| it.add_slab(list.class, base, blocks, RangeId { owner, node }));
        Ok(())
    };
    // Lists in use are left alone, or threads would keep draining each other and never warm up.
    let need = Need { may_wait: shape.may_wait, ..Need::new(shape.bytes, Drain::Bloated) };
    obtain(state, heap, need, |heap, attempt| {
        if let Some(found) = take(heap) {
            return Ok(Some(found));
        }
        // Not as a slab, whose blocks the lists would hand out again when the card has room.
        if attempt.overflow.is_some() {
            let (len, align) = (round_up(shape.bytes, UNIT), shape.align);
            let found = overflow::allocate(
                heap,
                Request { owner, len, align, usage: Use::Block },
                attempt,
            )?;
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
