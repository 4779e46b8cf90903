//! A large vector's memory: a block whose size can change.

use std::panic::Location;

use super::block::Block;
use super::callbacks::Fallbacks;
use super::cold;
use super::handle::{Stream, StreamState};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Growth, Heap, Need, Origin, VectorId};
use crate::observe::explain;
use crate::placement::Traffic;
use crate::small::Drain;
use crate::span::{Span, round_up};

fn need(state: &StreamState, len: usize, drain: Drain) -> Need {
    Need { owner: state.owner, len, drain, is_dedicated: false, may_wait: true, overflows: false }
}

fn least(heap: &mut Heap, id: VectorId, bytes: usize) -> usize {
    let shared_end = heap.shared_end(id);
    heap.chunk_end(id, bytes.max(shared_end))
}

/// Takes `bytes` from the lane's allowance, if it is a reservation's.
fn charge(state: &StreamState, heap: &mut Heap, bytes: usize) -> Result<()> {
    if state.is_reservation() {
        let left = heap.streams.of(state.owner).allowance;
        let spent =
            || explain(heap, Error::out_of_memory(ErrorKind::ReservationSpent, left), bytes);
        heap.streams.of(state.owner).allowance = left.checked_sub(bytes).ok_or_else(spent)?;
    }
    Ok(())
}

pub(crate) fn moving_in_capture() -> Error {
    let message =
        "a vector cannot move during a capture: reserve first, or give it a maximum capacity";
    Error::new(ErrorKind::Capturing, message)
}

impl Block {
    /// A block of no bytes yet, with addresses for `growth`.
    pub fn growable(stream: &Stream, growth: Growth) -> Result<Self> {
        let state = stream.state();
        let heap = &mut state.shared.enter()?;
        let need = need(state, growth.len, Drain::Bloated);
        let id = cold::obtain(state, heap, need, |heap, _| {
            heap.open_vector(state.owner, growth).map(Some)
        });
        let id = id.map_err(|error| match (error.kind(), growth.max_len) {
            (ErrorKind::AddressSpace, Some(max_len)) => error.asking(max_len),
            _ => error,
        })?;
        heap.streams.count(state.owner, Traffic::made(0));
        Ok(Self::with(stream, 0, (heap.vector_span(id).start, Origin::Vector(id))))
    }

    /// Whether a dropped vector's first granule is there for [`growable`](Self::growable).
    pub fn is_growable_waiting(stream: &Stream, growth: Growth) -> bool {
        let state = stream.state();
        state.shared.heap.lock_for(state.owner).has_vector_waiting(state.owner, growth)
    }

    /// The size that [`shrink`](Self::shrink) would leave.
    pub fn least(&self, bytes: usize) -> usize {
        self.ask(|heap, id| least(heap, id, bytes)).unwrap_or(self.bytes)
    }

    /// An importer keeps the chunks that it has mapped, so those of an exported block stay.
    pub fn is_growable(&self) -> bool {
        self.vector_id().is_some() && !self.uses.is_exported()
    }

    /// Gets the memory for `growth` ready, and says where it is. The block itself stays as it is
    /// until it [settles](Self::settle) there, or [shrinks](Self::shrink) back.
    pub fn extend(&mut self, growth: Growth) -> Result<Span> {
        let state = self.home.state();
        state.born.check()?;
        let id = self.vector_id().ok_or_else(|| Error::invalid("this block cannot grow"))?;
        let is_scoped = state.scope().is_some();
        if !is_scoped {
            state.check_capture()?;
        }
        let heap = &mut state.shared.heap.lock();
        if !heap.vectors.get(id).addresses.covers(Span { start: self.address, len: growth.len }) {
            if is_scoped {
                return Err(moving_in_capture());
            }
            // The old addresses go behind a fence on the home stream alone.
            heap.unlocked(|| self.uses.wait_on_gpu(&self.home))?;
        }
        // No spill makes room for a vector that is larger than the pool.
        let _fallbacks =
            (growth.len > heap.budget.capacity() + heap.settings.overflow).then(Fallbacks::none);
        let need = need(state, growth.len - self.bytes, Drain::Idle);
        let cost = round_up(growth.len, heap.settings.granule) - self.bytes;
        charge(state, heap, cost)?;
        let outcome = cold::obtain(state, heap, need, |heap, attempt| {
            Ok(heap.extend(id, growth, attempt)?.then(|| heap.vector_span(id)))
        });
        // A spare chunk can take it further than it asked.
        let gained = heap.vector_span(id).len - self.bytes;
        heap.credit(state.owner, cost);
        let allowance = &mut heap.streams.of(state.owner).allowance;
        *allowance = allowance.saturating_sub(gained);
        outcome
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

    /// Gives up the whole chunks beyond `bytes` and the last shared one. No guest may still be using them.
    #[track_caller]
    pub fn shrink(&mut self, bytes: usize) {
        let (start, owner) = (self.address, self.home.state().owner);
        self.resize(|heap, id| {
            let len = least(heap, id, bytes);
            heap.credit(owner, heap.vector_span(id).len - len);
            heap.shrink_vector(id, len);
            Span { start, len }
        });
    }

    /// Changes the heap and the stream's record in one step, so that statistics see both or neither.
    #[track_caller]
    fn resize(&mut self, change: impl FnOnce(&mut Heap, VectorId) -> Span) {
        let Some(id) = self.vector_id() else { return };
        let state = self.home.state();
        state.shared.observers.freed(self.address);
        let mut heap = state.shared.heap.lock();
        let span = change(&mut heap, id);
        let bytes = span.len as isize - self.bytes as isize;
        heap.streams.count(state.owner, Traffic { bytes, ..Traffic::default() });
        drop(heap);
        (self.address, self.bytes) = (span.start, span.len);
        self.show_observers(Location::caller());
        self.uses.show(&state.shared.observers, self.address);
    }

    /// Looks at a growable block's books. `None` for any other, and in a forked process.
    pub(super) fn ask<R>(&self, question: impl FnOnce(&mut Heap, VectorId) -> R) -> Option<R> {
        let id = self.vector_id()?;
        Some(question(&mut *self.home.state().shared.enter().ok()?, id))
    }

    pub(super) fn vector_id(&self) -> Option<VectorId> {
        match self.origin {
            Origin::Vector(id) => Some(id),
            _ => None,
        }
    }
}
