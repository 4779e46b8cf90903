//! Allocation when nothing warm fits: new slabs, large blocks, and the growth of vectors.

use std::panic::Location;

use super::block::Block;
use super::lane::{Lane, Stream};
use super::pressure::Need;
use super::shape::Shape;
use super::shard::list_for;
use super::state::{Origin, State};
use crate::backend::Address;
use crate::classes::{Drain, SLAB_BLOCKS};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Effort, GrowableId, Growth, Heap, Request, Ticket};
use crate::placement::{Span, UNIT, Use, round_up};

impl State {
    pub(super) fn take_cold(&mut self, lane: &Lane, shape: Shape) -> Result<(Address, Origin)> {
        // A slab would take more from a reservation than the block that it is charged for.
        if shape.is_small() && !lane.is_reservation() {
            return self.refill(lane, shape.bytes);
        }
        let charge = if lane.is_reservation() { round_up(shape.bytes, UNIT) } else { 0 };
        let allowance = self.account(lane.owner).allowance;
        if charge > allowance {
            let error = Error::out_of_memory(ErrorKind::ReservationSpent, allowance);
            return Err(self.explain(error, shape.bytes));
        }
        let (address, ticket) = self.take_from_heap(lane, shape)?;
        let account = self.account(lane.owner);
        account.blocks += 1;
        account.live += shape.bytes;
        account.allowance -= charge;
        Ok((address, ticket.into()))
    }

    pub(super) fn take_from_heap(
        &mut self,
        lane: &Lane,
        shape: Shape,
    ) -> Result<(Address, Ticket)> {
        if shape.is_dedicated && !self.heap.settings.can_remap() {
            let message = "a managed or fixed pool cannot give a block a chunk of its own";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if shape.is_dedicated && lane.is_reservation() {
            let message = "a reservation cannot give a block a chunk of its own";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if shape.bytes > self.heap.capacity() {
            self.heap
                .check_hope(0, shape.bytes)
                .map_err(|error| self.explain(error, shape.bytes))?;
        }
        let request =
            Request { len: round_up(shape.bytes, UNIT), align: shape.align, usage: Use::Block };
        let need = Need { len: shape.bytes, drain: Drain::Idle, is_picky: shape.is_dedicated };
        self.obtain(lane, need, |state, effort| match shape.is_dedicated {
            true => state.heap.dedicate(request.len, effort),
            false => state.heap.allocate(lane.owner, request, effort),
        })
    }

    /// Takes a small block from stock or from a new slab, and refills the thread's list.
    fn refill(&mut self, lane: &Lane, bytes: usize) -> Result<(Address, Origin)> {
        let list = list_for(bytes);
        let take = |state: &mut Self| {
            let (slot, address) =
                state.account(lane.owner).cache.take(list, bytes, !lane.is_closed())?;
            Some((address, Origin::Small(slot)))
        };
        let add_slab = |state: &mut Self, blocks: usize, effort| {
            if !state.account(lane.owner).cache.can_add_slab() {
                return Err(Error::invalid(
                    "one stream cannot have more than a billion small blocks",
                ));
            }
            let request =
                Request { len: blocks * list.class.size(), align: UNIT, usage: Use::Slab };
            if let Some((base, ticket)) = state.heap.allocate(lane.owner, request, effort)? {
                state.account(lane.owner).cache.add_slab(list.class, base, blocks, ticket);
            }
            Ok(())
        };
        // Lists in use are left alone, or threads would keep draining each other and never warm up.
        let need = Need { len: bytes, drain: Drain::Bloated, is_picky: false };
        self.obtain(lane, need, |state, effort| {
            if let Some(found) = take(state) {
                return Ok(Some(found));
            }
            match add_slab(state, SLAB_BLOCKS, effort) {
                Err(error) if error.is_out_of_memory() && effort == Effort::Exhaustive => {
                    add_slab(state, 1, effort)
                }
                outcome => outcome,
            }?;
            Ok(take(state))
        })
    }
}

/// A vector's memory is a block whose size can change.
impl Block {
    /// A block of no bytes yet, with addresses for `growth`.
    pub fn growable(stream: &Stream, growth: Growth) -> Result<Self> {
        let lane = stream.lane();
        lane.born.check()?;
        let mut state = lane.shared.lock();
        let need = Need { len: growth.len, drain: Drain::Bloated, is_picky: false };
        if growth.len > state.heap.capacity() {
            state
                .heap
                .check_hope(0, growth.len)
                .map_err(|error| state.explain(error, growth.len))?;
        }
        let id = state.obtain(lane, need, |state, _| {
            state.heap.open_growable(lane.owner, growth).map(Some)
        })?;
        state.account(lane.owner).blocks += 1;
        Ok(Self::with(stream, 0, (state.heap.growable_span(id).start, Origin::Growable(id))))
    }

    pub fn is_growable(&self) -> bool {
        self.growable_id().is_some()
    }

    /// Gets the memory for `growth` ready, and says where it is. The block itself stays as it is
    /// until it [settles](Self::settle) there, or [shrinks](Self::shrink) back.
    pub fn extend(&mut self, growth: Growth) -> Result<Span> {
        let lane = self.home.lane();
        lane.born.check()?;
        let id = self.growable_id().ok_or_else(|| Error::invalid("this block cannot grow"))?;
        let is_scoped = lane.is_scoped();
        if !is_scoped {
            lane.check_capture()?;
        }
        if !lane.shared.lock().heap.can_stay(id, self.address, growth.len) {
            if is_scoped {
                let message = "a vector cannot move during a capture: give it a maximum capacity";
                return Err(Error::new(ErrorKind::Capturing, message));
            }
            // The old addresses go behind a fence on the home stream alone.
            self.guests.join(&self.home)?;
        }
        let state = &mut *lane.shared.lock();
        let need = Need { len: growth.len - self.bytes, drain: Drain::Idle, is_picky: true };
        if growth.len > state.heap.capacity() {
            state.heap.check_hope(0, growth.len).map_err(|error| state.explain(error, need.len))?;
        }
        state.obtain(lane, need, |state, effort| state.heap.extend(id, growth, effort))?;
        Ok(state.heap.growable_span(id))
    }

    /// Makes `span`, which [`extend`](Self::extend) gave, the block's address and size.
    #[track_caller]
    pub fn settle(&mut self, span: Span) {
        let has_moved = span.start != self.address;
        self.resize(|heap, id| {
            if has_moved {
                heap.leave_former(id);
            }
            span
        });
    }

    /// Gives up the whole chunks beyond `bytes`. No guest may still be using them.
    #[track_caller]
    pub fn shrink(&mut self, bytes: usize) {
        let start = self.address;
        self.resize(|heap, id| {
            heap.shrink(id, Some(bytes));
            Span { start, len: heap.growable_span(id).len }
        });
    }

    /// Changes the heap and the account in one step, so that statistics see both or neither.
    #[track_caller]
    fn resize(&mut self, change: impl FnOnce(&mut Heap, GrowableId) -> Span) {
        let Some(id) = self.growable_id() else { return };
        let lane = self.home.lane();
        lane.shared.observers.forget(self);
        let mut state = lane.shared.lock();
        let span = change(&mut state.heap, id);
        let account = state.account(lane.owner);
        account.live = account.live - self.bytes + span.len;
        drop(state);
        (self.address, self.bytes) = (span.start, span.len);
        lane.shared.observers.allocated(self, Location::caller());
    }

    fn growable_id(&self) -> Option<GrowableId> {
        match self.origin {
            Origin::Growable(id) => Some(id),
            _ => None,
        }
    }
}
