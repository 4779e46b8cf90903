//! A large vector's memory as a [`Block`] whose size can change. Spans count from the block's start.

use std::panic::Location;

use super::addresses::{is_worth_adopting_early, open_vector};
use super::table::{Growth, Part, Vector, VectorId, Vectors};
use crate::alloc::{Block, Fallbacks, Need, Stream, obtain};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{FeatureId, Heap, HeapGuard, Origin, SharedPart};
use crate::placement::Traffic;
use crate::small::Drain;
use crate::span::{Span, round_up};
use crate::tuning::TINY_POOL;

pub(crate) fn moving_in_capture() -> Error {
    let message =
        "a vector cannot move during a capture: reserve first, or give it a maximum capacity";
    Error::new(ErrorKind::Capturing, message)
}

impl Block {
    /// A block of no bytes yet, with addresses for `growth`.
    pub fn growable(stream: &Stream, growth: Growth) -> Result<Self> {
        let state = stream.state();
        let heap = &mut state.shared.heap.enter()?;
        let need = Need::new(growth.len, Drain::Bloated);
        let id =
            obtain(state, heap, need, |heap, _| open_vector(heap, state.owner, growth).map(Some));
        let id = id.map_err(|error| match (error.kind(), growth.max_len) {
            (ErrorKind::AddressSpace, Some(max_len)) => error.asking(max_len),
            _ => error,
        })?;
        heap.streams.count(state.owner, Traffic::made(0));
        let origin = Origin::Feature(FeatureId::Vectors, id.0);
        Ok(Self::with(stream, 0, (id.get(heap).addresses.start, origin)))
    }

    /// Whether a dropped vector's first granule is there for [`growable`](Self::growable).
    pub fn is_growable_waiting(stream: &Stream, growth: Growth) -> bool {
        let state = stream.state();
        is_worth_adopting_early(&state.shared.heap.lock_for(state.owner), state.owner, growth)
    }

    /// An importer keeps the chunks that it has mapped, so those of an exported block stay.
    pub fn is_growable(&self) -> bool {
        self.vector_id().is_some() && !self.uses.is_exported()
    }

    /// Gets the memory for `growth` ready, and gives its addresses. The block itself stays as it is
    /// until it [commits](Self::commit) to them, or [shrinks](Self::shrink) back.
    pub fn extend(&mut self, growth: Growth) -> Result<Span> {
        let state = self.state();
        state.born.check()?;
        let id = self.vector_id().ok_or_else(|| Error::invalid("this block cannot grow"))?;
        let is_scoped = state.scope().is_some();
        if !is_scoped {
            state.check_capture()?;
        }
        let heap = &mut state.shared.heap.lock();
        id.get_mut(heap).asked = growth.len;
        if !id.get(heap).addresses.covers(Span { start: self.address, len: growth.len }) {
            if is_scoped {
                return Err(moving_in_capture());
            }
            // The old addresses go behind a fence on the block's own stream alone.
            heap.unlocked(|| self.uses.wait_on_gpu(&self.source))?;
        }
        // No callback can make room for a vector that is larger than the pool.
        let is_hopeless = growth.len > heap.budget.capacity() + heap.settings.overflow;
        let _fallbacks = is_hopeless.then(Fallbacks::none);
        let cost = round_up(growth.len, heap.settings.granule) - self.bytes;
        if state.is_reservation() {
            state.check_allowance(heap, cost, cost)?;
            heap.streams.of(state.owner).allowance -= cost;
        }
        // In a tiny pool, the small blocks that this vector has outgrown may be all that pins a granule.
        let is_tiny = self.bytes == 0 && heap.budget.held() <= TINY_POOL;
        let need =
            Need::new(growth.len - self.bytes, if is_tiny { Drain::All } else { Drain::Idle });
        let outcome = obtain(state, heap, need, |heap, attempt| {
            Ok(id.extend(heap, growth, attempt)?.then(|| id.get(heap).span()))
        });
        // A spare chunk can take it further than it asked.
        let gained = id.get(heap).capacity() - self.bytes;
        let record = heap.streams.of(state.owner);
        record.credit(cost);
        record.allowance = record.allowance.saturating_sub(gained);
        outcome
    }

    /// Makes `addresses`, which [`extend`](Self::extend) gave, the block's own.
    #[track_caller]
    pub fn commit(&mut self, addresses: Span) {
        let has_moved = addresses.start != self.address;
        self.resize(|heap, id| {
            if has_moved {
                id.leave_former(heap);
            }
            addresses
        });
    }

    /// The size that [`shrink`](Self::shrink) would leave.
    pub fn least(&self, bytes: usize) -> usize {
        self.ask(|vector| least(vector, bytes)).unwrap_or(self.bytes)
    }

    /// Gives up the whole chunks beyond `bytes` and the last shared one. No other stream may still be
    /// using them.
    #[track_caller]
    pub fn shrink(&mut self, bytes: usize) {
        let (start, owner) = (self.address, self.state().owner);
        self.resize(|heap, id| {
            let vector = Vectors::of_mut(heap).claim(id);
            let (capacity, len) = (vector.capacity(), least(vector, bytes));
            heap.streams.of(owner).credit(capacity - len);
            id.give_up_beyond(heap, len);
            Span { start, len }
        });
    }

    /// What other blocks have too.
    pub fn shared_part(&self) -> SharedPart {
        self.ask(Vector::shared_part).unwrap_or_default()
    }

    /// The first chunks in a row that other blocks have too, among those that `place` touches.
    pub fn first_shared(&self, place: Span) -> Option<Span> {
        self.ask_about(place, |vector| {
            let parts = vector.parts[vector.parts_in(place)].iter().skip_while(|it| !it.is_shared);
            let run = parts.take_while(|it| it.is_shared).map(Part::place);
            run.reduce(|first, next| Span::between(first.start, next.end()))
        })?
    }

    /// The chunk that has bytes on both sides of `offset`, or else an empty span there.
    pub fn chunk_across(&self, offset: usize) -> Span {
        let edge = Span { start: offset, len: 0 };
        let across = self.ask(|it| it.parts[it.parts_in(edge)].first().map(Part::place));
        across.flatten().unwrap_or(edge)
    }

    /// A new block for `growth`, which has the whole chunks of this one's first `len` bytes.
    #[track_caller]
    pub fn fork(&self, len: usize, growth: Growth) -> Result<Self> {
        let (stream, place) = (self.stream(), Span { start: 0, len });
        let mut heap = stream.state().shared.heap.enter()?;
        stream.state().check_awake()?;
        let Some(id) = self.vector_id().and_then(|it| it.revive_fork(&mut heap, len, growth))
        else {
            drop(heap);
            let mut fork = Self::growable(stream, growth)?;
            return fork.share(self, place).map(|()| fork);
        };
        heap.streams.count(stream.state().owner, Traffic::made(0));
        let found = (id.get(&heap).addresses.start, Origin::Feature(FeatureId::Vectors, id.0));
        drop(heap);
        let fork = Self::with(stream, len, found);
        fork.show_observers(Location::caller());
        Ok(fork)
    }

    /// Grows by the whole chunks at `place` in `other`. It must never have given any up.
    #[track_caller]
    fn share(&mut self, other: &Self, place: Span) -> Result<()> {
        self.remap(other, |heap, id, other| id.share(heap, other, place))
    }

    /// Puts the chunks of `new` in the place of those at `old`. If they are shorter, `old` is the
    /// block's end. `new` has addresses for both, and no queued work can reach this block.
    #[track_caller]
    pub fn exchange(&mut self, old: Span, mut new: Self) -> Result<()> {
        let len = new.bytes;
        new.share(self, old)?;
        self.remap(&new, |heap, id, new| id.exchange(heap, old, new, len))
    }

    /// Shared chunks count apart from their blocks, so the bytes that are live do not change.
    #[track_caller]
    fn remap(
        &mut self,
        other: &Self,
        change: impl FnOnce(&mut HeapGuard<'_>, VectorId, VectorId) -> Result<()>,
    ) -> Result<()> {
        let ids = self.vector_id().zip(other.vector_id());
        let (id, other) =
            ids.ok_or_else(|| Error::invalid("this block cannot share its chunks"))?;
        let shared = &self.source.state().shared;
        let mut heap = shared.heap.enter()?;
        change(&mut heap, id, other)?;
        let len = id.get(&heap).capacity();
        drop(heap);
        shared.observers.freed(self.address);
        self.reappear(Span { start: self.address, len });
        Ok(())
    }

    /// Changes the vector and the stream's record in one step, so that statistics see both or neither.
    #[track_caller]
    fn resize(&mut self, change: impl FnOnce(&mut Heap, VectorId) -> Span) {
        let Some(id) = self.vector_id() else { return };
        let state = self.state();
        state.shared.observers.freed(self.address);
        let mut heap = state.shared.heap.lock();
        let addresses = change(&mut heap, id);
        heap.streams.count(state.owner, Traffic::resized(self.bytes, addresses.len));
        drop(heap);
        self.reappear(addresses);
    }

    /// Takes new addresses, and shows itself to the observers as a new block.
    #[track_caller]
    fn reappear(&mut self, addresses: Span) {
        (self.address, self.bytes) = (addresses.start, addresses.len);
        self.show_observers(Location::caller());
        self.uses.show(&self.state().shared.observers, self.address);
    }

    /// Looks at a growable block's vector. `None` for any other block, and in a forked process.
    fn ask<R>(&self, question: impl FnOnce(&Vector) -> R) -> Option<R> {
        self.ask_about(Span::between(0, usize::MAX), question)
    }

    /// The same, where only the parts at `place` need to be up to date.
    fn ask_about<R>(&self, place: Span, question: impl FnOnce(&Vector) -> R) -> Option<R> {
        let (id, state) = (self.vector_id()?, self.state());
        state.born.check().ok()?;
        let mut heap = state.shared.heap.lock_for(state.owner);
        Some(question(Vectors::of_mut(&mut heap).claim_in(id, place)))
    }

    pub(super) fn vector_id(&self) -> Option<VectorId> {
        self.origin.key_in(FeatureId::Vectors).map(VectorId)
    }
}

fn least(vector: &Vector, bytes: usize) -> usize {
    vector.chunk_end(bytes.max(vector.shared_part().end))
}
