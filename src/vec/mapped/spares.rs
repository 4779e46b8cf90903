//! How a vector gives memory up, and how that returns to the free lists.

use super::table::{Part, Vector, VectorId, Vectors};
use crate::driver::Discards;
use crate::error::Result;
use crate::heap::{Heap, HeapGuard};
use crate::overflow;
use crate::placement::{Reuse, Stamp, Traffic};
use crate::span::{Span, round_up};
use crate::tuning::{MIN_VECTOR_MARGIN, NEW_VECTOR_MARGIN_SHARE, PLENTIFUL_ADDRESSES};

pub(super) fn are_addresses_scarce(heap: &Heap) -> bool {
    heap.pages.addresses.total() > PLENTIFUL_ADDRESSES
}

/// `len`, and a `share` of it more.
pub(super) fn with_margin(len: usize, share: usize) -> usize {
    len.saturating_add((len / share).max(MIN_VECTOR_MARGIN))
}

impl VectorId {
    /// Makes the whole chunks beyond `len` bytes spare. None of them is shared.
    pub fn give_up_beyond(self, heap: &mut Heap, len: usize) {
        self.get_mut(heap).given_up = self.now(heap);
        self.get_mut(heap).asked = len;
        self.set_capacity(heap, len);
    }

    /// Drops the vector. Its chunks become spare, except those that others share.
    pub fn give_up_all(self, heap: &mut Heap) {
        self.leave_former(heap);
        let vector = self.get(heap);
        let (owner, addresses, primaries) = (vector.owner, vector.addresses, vector.primaries());
        // Others may have let go since the block's free was counted.
        let before = vector.shared_part().bytes;
        let last_held = before - Vectors::of_mut(heap).claim(self).shared_part().bytes;
        heap.streams.count(owner, Traffic::resized(last_held, 0));
        heap.streams.of(owner).credit(last_held);

        let shared: Vec<_> = self.get_mut(heap).parts.extract_if(.., |it| it.is_shared).collect();
        shared.iter().for_each(|&part| *Vectors::of_mut(heap).sharers(part) -= 1);
        let now = self.now(heap);
        // A window stops mapping the others' chunks when those are released.
        let window = (!shared.is_empty()).then(|| {
            let window = heap.space.windows.add(addresses, &primaries, Reuse::Never, now);
            heap.space.windows.enter(window, Vec::new())
        });
        let vector = self.get_mut(heap);
        (vector.is_dropped, vector.given_up, vector.window) = (true, now, window);
        let mapped = vector.parts.iter().map(|part| part.primary.len).sum();
        self.set_sizes(heap, 0, mapped);
    }

    /// Lets the addresses that the vector has moved from go, once its queued work has passed.
    pub fn leave_former(self, heap: &mut Heap) {
        let now = self.now(heap);
        for addresses in std::mem::take(&mut self.get_mut(heap).former) {
            let primaries = self.get(heap).primaries();
            heap.space.windows.add(addresses, &primaries, Reuse::Never, now);
        }
    }

    /// Puts the spare memory on the free lists. The vector is busy, and if it is live, the work on
    /// that memory has passed. If its tag sleeps, there is no memory, and the addresses become vacant.
    pub fn take_back(self, heap: &mut HeapGuard<'_>) -> Result<()> {
        let is_asleep = self.get(heap).is_asleep();
        let vector = self.get(heap);
        let Vector { addresses, given_up, is_dropped, is_in_reservation, .. } = *vector;
        let (keep, primaries) = (vector.capacity(), vector.primaries());
        let spare = vector.parts[vector.parts.partition_point(|it| it.offset < keep)..].to_vec();
        // A vector's new chunks get their primary mappings only now, which makes its growth cheaper.
        let lacks_primary =
            |it: &&Part| !it.is_overflow() && heap.pages.around(it.primary.start).is_none();
        let copy =
            |it: &Part| heap.pages.aliases(it.place().moved(0, addresses.start), it.primary.start);
        let batch = heap.pages.batch(spare.iter().filter(lacks_primary).flat_map(copy));
        if !is_asleep {
            heap.device.check_awake()?;
            heap.map(batch)?;
        }

        let stays =
            is_in_reservation && heap.streams.get(given_up.owner).is_some_and(|it| it.is_private);
        let is_anyones = heap.streams.has_passed(given_up) && !stays;
        let stamp = if is_anyones { Stamp::ANYONE } else { given_up };
        // The vector may have been dropped meanwhile, and lost its shared parts.
        let parts = &mut self.get_mut(heap).parts;
        parts.truncate(parts.len() - spare.len());
        let mut vacated = Vec::new();
        for part in &spare {
            match part.range {
                Some(range) if is_asleep => vacated.push(range),
                Some(range) => _ = heap.space.ranges.free(range, stamp),
                None => overflow::give_up_chunk(heap, part.primary),
            }
        }

        let (vector, mut unmap) = (self.get_mut(heap), Vec::new());
        let mapped = vector.mapped() - spare.iter().map(|it| it.primary.len).sum::<usize>();
        let capacity = vector.capacity();
        if is_dropped {
            // This tells `while_busy` to forget the vector.
            vector.addresses.len = 0;
            let is_spent = is_asleep || spare.iter().any(Part::is_overflow);
            let reuse = if is_spent { Reuse::Never } else { Reuse::ByVector };
            match vector.window.take() {
                Some(window) => _ = heap.space.windows.leave(window, stamp),
                None => _ = heap.space.windows.add(addresses, &primaries, reuse, stamp),
            }
        } else if vector.window.is_none() {
            unmap.extend(vector.all_addresses().map(|it| Span::between(it.start + keep, it.end())));
        }
        self.set_sizes(heap, capacity, mapped);
        if is_asleep {
            heap.release(&vacated);
        }
        heap.discard(Discards::unmap(unmap));
        self.give_up_addresses(heap);
        Ok(())
    }

    /// While addresses are scarce, a live vector keeps only a few more than it has mapped.
    fn give_up_addresses(self, heap: &mut Heap) {
        let vector = self.get(heap);
        let needed = with_margin(vector.mapped().max(vector.asked), NEW_VECTOR_MARGIN_SHARE);
        let len = round_up(needed, heap.settings.granule);
        let may_lose = !vector.is_fixed && !vector.is_dropped && vector.former.is_empty();
        if may_lose && len < vector.addresses.len && are_addresses_scarce(heap) {
            let start = vector.addresses.start;
            heap.pages.addresses.truncate(start, len);
            self.get_mut(heap).addresses.len = len;
        }
    }

    /// The stamp for memory that the vector's stream frees now.
    pub fn now(self, heap: &mut Heap) -> Stamp {
        let owner = self.get(heap).owner;
        heap.streams.of(owner).now()
    }
}
