//! Chunks that several vectors of one stream have mapped, and how one gets chunks of its own again.
//!
//! The vectors are on one stream, so the fence of the last to let a chunk go covers them all.

use super::table::{Growth, Part, Vector, VectorId, Vectors};
use crate::driver::{Address, Contents, Discards, Mapping, SavedChunk, Source, TagId};
use crate::error::Result;
use crate::heap::{Heap, HeapGuard};
use crate::span::Span;
use crate::stream::TagState;
use crate::tuning::FEW_VECTORS;

impl VectorId {
    /// Maps the whole chunks at `place` in `from` at the end of this vector, which has nothing spare.
    pub fn share(self, heap: &mut HeapGuard<'_>, from: Self, place: Span) -> Result<()> {
        self.check_awake(heap)?;
        let _change = self.get(heap).tag.as_ref().map(TagState::begin_change);
        let (source, own) = (from.get(heap).addresses.start, self.get(heap).span());
        map_at(heap, &[own.end()], place.moved(0, source))?;
        let parts = from.share_parts(heap, place, own.len);
        self.get_mut(heap).parts.extend(parts);
        self.set_sizes(heap, own.len + place.len, own.len + place.len);
        Ok(())
    }

    /// A new vector that shares the first `len` bytes of this one, if a dropped fork of the same
    /// stream still maps just those chunks, followed by its own. It takes no driver call.
    pub fn revive_fork(self, heap: &mut Heap, len: usize, growth: Growth) -> Option<Self> {
        let (parent, place) = (self.get(heap), Span { start: 0, len });
        let (owner, shared) = (parent.owner, &parent.parts[parent.parts_in(place)]);
        let suits = |fork: &Vector| {
            let wanted = shared.iter().chain(&fork.parts).map(|part| part.primary);
            fork.window.is_some_and(|it| heap.space.windows.shows_exactly(it, wanted))
                && fork.owner == owner
                && !fork.is_in_reservation
                && !fork.parts.iter().any(Part::is_overflow)
                && fork.addresses.len >= growth.max_len.unwrap_or(growth.len)
        };
        let (id, _) = Vectors::of(heap).dropped().rev().take(FEW_VECTORS).find(|it| suits(it.1))?;
        let parts = self.share_parts(heap, place, 0);
        let fork = id.get_mut(heap);
        fork.parts.splice(..0, parts);
        let (window, spare) = (fork.window.take(), fork.mapped());
        window.into_iter().for_each(|it| heap.space.windows.remove_with(it));
        id.revive(heap, owner, growth);
        id.set_sizes(heap, len, len + spare);
        Some(id)
    }

    /// Maps the first `len` bytes of `new` in the place of the whole chunks at `old`, which `new`
    /// shares after those. If that is less, the vector then ends there. No queued work can reach it.
    pub fn exchange(
        self,
        heap: &mut HeapGuard<'_>,
        old: Span,
        new: Self,
        len: usize,
    ) -> Result<()> {
        heap.wait_for_jobs(|heap| self.get(heap).is_busy);
        self.check_awake(heap)?;
        self.while_busy(heap, |heap| {
            if len < old.len {
                self.take_back(heap)?;
            }
            let start = new.get(heap).addresses.start;
            let places: Vec<_> =
                self.get(heap).all_addresses().map(|it| it.start + old.start).collect();
            heap.discard(Discards::unmap(
                places.iter().map(|&start| Span { start, ..old }).collect(),
            ));
            if let Err(error) = map_at(heap, &places, Span { start, len }) {
                map_again(heap, &places, Span { start: start + len, ..old });
                return Err(error);
            }

            let parts = new.share_parts(heap, Span { start: 0, len }, old.start);
            let vector = self.get_mut(heap);
            let gone: Vec<_> = vector.parts.splice(vector.parts_in(old), parts).collect();
            let [capacity, mapped] =
                [vector.capacity(), vector.mapped()].map(|it| it - (old.len - len));
            gone.into_iter().for_each(|part| *Vectors::of_mut(heap).sharers(part) -= 1);
            self.set_sizes(heap, capacity, mapped);
            Ok(())
        })
    }

    /// The parts at `place`, for one more vector that has them from the offset `to` on.
    fn share_parts(self, heap: &mut Heap, place: Span, to: usize) -> Vec<Part> {
        let vector = self.get_mut(heap);
        let indices = vector.parts_in(place);
        let share = |part: &mut Part| {
            part.is_shared = true;
            Part { offset: to + (part.offset - place.start), ..*part }
        };
        let parts: Vec<_> = vector.parts[indices].iter_mut().map(share).collect();
        parts.iter().for_each(|&part| *Vectors::of_mut(heap).sharers(part) += 1);
        parts
    }
}

/// Maps the chunks that are at `source` at each of `places` too.
fn map_at(heap: &mut HeapGuard<'_>, places: &[Address], source: Span) -> Result<()> {
    let batch = heap.pages.batch(places.iter().flat_map(|&at| heap.pages.aliases(source, at)));
    heap.map(batch)
}

/// Undoes an unmap. If the driver refuses that too, the pool falls asleep, so that nothing reaches
/// the gap before waking has filled it.
fn map_again(heap: &mut HeapGuard<'_>, places: &[Address], source: Span) {
    if map_at(heap, places, source).is_ok() {
        return;
    }
    for (span, source) in heap.pages.aliases(source, 0).collect::<Vec<_>>() {
        let Source::Existing(chunk) = source else { continue };
        let saved = SavedChunk::new(&heap.device, span.len, TagId::NONE, Contents::OnCard(chunk));
        heap.pages.insert(places.iter().map(|at| Mapping::place_for(&saved, at + span.start)));
    }
    heap.device.set_asleep(true);
}
