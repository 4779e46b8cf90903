//! Chunks that several vectors of one stream have mapped, and how one gets chunks of its own again.

use super::deferred::Origin;
use super::lock::HeapGuard;
use super::state::{Contents, Heap, SavedChunk};
use super::vectors::{Part, VectorId};
use crate::driver::{Discards, Source};
use crate::error::Result;
use crate::span::Span;

impl HeapGuard<'_> {
    /// Maps the whole chunks at `place` in `from` at the end of `to`, which has nothing spare.
    pub fn share(&mut self, from: VectorId, place: Span, to: VectorId) -> Result<()> {
        self.check_awake()?;
        let (source, end) = (self.vector_span(from).start, self.vector_span(to));
        self.map(self.pages.batch(self.pages.copies(place.moved(0, source), end.end())))?;
        let parts = self.lend_parts(from, place, end.len);
        self.vectors.get_mut(to).parts.extend(parts);
        self.vectors.resize(to, end.len + place.len, end.len + place.len);
        Ok(())
    }

    /// Maps the first `len` bytes of `new` in the place of the whole chunks at `old`, which `new`
    /// shares after those. If that is less, the vector then ends there. No queued work can reach it.
    pub fn exchange(&mut self, id: VectorId, old: Span, new: VectorId, len: usize) -> Result<()> {
        self.wait_for_jobs(|heap| heap.vectors.get(id).is_busy);
        self.check_awake()?;
        self.while_busy(id, |heap| {
            if len < old.len {
                heap.take_back(id)?;
            }
            let (vector, start) = (heap.vectors.get(id), heap.vector_span(new).start);
            let all = vector.former.iter().chain([&vector.addresses]);
            let places: Vec<_> = all.map(|it| old.moved(0, it.start)).collect();
            heap.discard(Discards::unmap(places.clone()));
            if let Err(error) = heap.map_at(&places, Span { start, len }) {
                heap.map_again(&places, Span { start: start + len, ..old });
                return Err(error);
            }

            let parts = heap.lend_parts(new, Span { start: 0, len }, old.start);
            let vector = heap.vectors.get_mut(id);
            let gone: Vec<_> = vector.parts.splice(vector.parts_in(old), parts).collect();
            let [capacity, mapped] =
                [vector.capacity(), vector.mapped()].map(|it| it - (old.len - len));
            gone.into_iter().for_each(|part| *heap.sharers(part) -= 1);
            heap.vectors.resize(id, capacity, mapped);
            Ok(())
        })
    }

    fn map_at(&mut self, places: &[Span], shown: Span) -> Result<()> {
        self.map(self.pages.batch(places.iter().flat_map(|it| self.pages.copies(shown, it.start))))
    }

    /// Undoes an unmap. If the driver refuses that too, the heap falls asleep, so that nothing
    /// reaches the gap before waking has filled it.
    fn map_again(&mut self, places: &[Span], shown: Span) {
        if self.map_at(places, shown).is_ok() {
            return;
        }
        let saved = self.pages.copies(shown, 0).filter_map(|(span, source)| {
            let Source::Existing(chunk) = source else { return None };
            let places = places.iter().map(|it| it.start + span.start).collect();
            Some(SavedChunk { len: span.len, places, contents: Contents::OnCard(chunk) })
        });
        let saved: Vec<_> = saved.collect();
        self.asleep.get_or_insert_default().extend(saved);
    }
}

impl Heap {
    /// Makes the shared chunks that no other vector has any more this one's own.
    pub fn claim(&mut self, id: VectorId) {
        for index in 0..self.vectors.get(id).parts.len() {
            let part = self.vectors.get(id).parts[index];
            if part.is_shared && *self.sharers(part) == 1 {
                self.vectors.sharers.remove(&self.home_of(part).start);
                self.vectors.get_mut(id).parts[index].is_shared = false;
            }
        }
    }

    /// How many vectors have a shared part.
    pub(super) fn sharers(&mut self, part: Part) -> &mut usize {
        self.vectors.sharers.entry(self.home_of(part).start).or_insert(1)
    }

    /// The bytes in a vector's shared parts. They count as live once, and not with the vector.
    pub(super) fn shared_bytes(&self, id: VectorId) -> usize {
        let shared = self.vectors.get(id).parts.iter().filter(|part| part.is_shared);
        shared.map(|part| part.place.len).sum()
    }

    /// How many of a block's `bytes` stop being live when it is freed.
    pub fn own_bytes(&self, origin: Origin, bytes: usize) -> usize {
        if let Origin::Vector(id) = origin { bytes - self.shared_bytes(id) } else { bytes }
    }

    /// The offset from which no other vector has this one's chunks.
    pub fn shared_end(&mut self, id: VectorId) -> usize {
        self.claim(id);
        self.vectors.get(id).shared_end()
    }

    /// The first chunks in a row that other vectors have too, among those that `place` touches.
    pub fn first_shared(&mut self, id: VectorId, place: Span) -> Option<Span> {
        self.claim(id);
        let vector = self.vectors.get(id);
        let parts = vector.parts[vector.parts_in(place)].iter().skip_while(|it| !it.is_shared);
        let run = parts.take_while(|it| it.is_shared).map(|it| it.place);
        run.reduce(|first, next| Span::between(first.start, next.end()))
    }

    /// The parts at `place`, for one more vector that has them from the offset `to` on.
    fn lend_parts(&mut self, id: VectorId, place: Span, to: usize) -> Vec<Part> {
        let indices = self.vectors.get(id).parts_in(place);
        let lend = |index: usize| {
            let part = &mut self.vectors.get_mut(id).parts[index];
            part.is_shared = true;
            let part = Part { place: part.place.moved(place.start, to), ..*part };
            *self.sharers(part) += 1;
            part
        };
        indices.map(lend).collect()
    }
}
