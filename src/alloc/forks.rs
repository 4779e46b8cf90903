//! Growable blocks of one stream that have chunks in common. Spans count from a block's start.

use std::panic::Location;

use super::block::Block;
use crate::error::{Error, Result};
use crate::heap::{HeapGuard, VectorId};
use crate::span::Span;

impl Block {
    /// The offset from which no other block has this one's chunks.
    pub fn shared_end(&self) -> usize {
        self.ask(|heap, id| heap.shared_end(id)).unwrap_or(0)
    }

    /// The bytes that other blocks have too.
    pub fn shared_bytes(&self) -> usize {
        let own = self.ask(|heap, id| {
            heap.claim(id);
            heap.own_bytes(self.origin, self.bytes)
        });
        self.bytes - own.unwrap_or(self.bytes)
    }

    /// The first chunks in a row that other blocks have too, among those that `place` touches.
    pub fn first_shared(&self, place: Span) -> Option<Span> {
        self.ask(|heap, id| heap.first_shared(id, place))?
    }

    /// The chunk that has bytes on both sides of `offset`, or else an empty span there.
    pub fn chunk_across(&self, offset: usize) -> Span {
        let edge = Span { start: offset, len: 0 };
        let across = self.ask(|heap, id| {
            let vector = heap.vectors.get(id);
            vector.parts[vector.parts_in(edge)].first().map(|part| part.place)
        });
        across.flatten().unwrap_or(edge)
    }

    /// Grows by the whole chunks at `place` in `other`. It has never given any up.
    #[track_caller]
    pub fn share(&mut self, other: &Self, place: Span) -> Result<()> {
        self.remap(other, |heap, id, other| heap.share(other, place, id))
    }

    /// Puts the chunks of `new` in the place of those at `old`. If they are shorter, `old` is the
    /// block's end. `new` has addresses for both, and no queued work can reach this block.
    #[track_caller]
    pub fn exchange(&mut self, old: Span, mut new: Self) -> Result<()> {
        let len = new.bytes;
        new.share(self, old)?;
        self.remap(&new, |heap, id, new| heap.exchange(id, old, new, len))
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
        let shared = &self.home.state().shared;
        let mut heap = shared.enter()?;
        change(&mut heap, id, other).inspect_err(|_| shared.note_sleep(&heap))?;
        self.bytes = heap.vector_span(id).len;
        drop(heap);
        shared.observers.freed(self.address);
        self.show_observers(Location::caller());
        self.uses.show(&shared.observers, self.address);
        Ok(())
    }
}
