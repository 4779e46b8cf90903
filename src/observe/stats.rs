//! The pool's account of its memory.

use std::fmt;

use crate::bytes::Bytes;
use crate::heap::Heap;
use crate::placement::{Owner, Stamp};
use crate::small::Tally;

/// Where a pool's memory is, in bytes.
///
/// `held + overflow + asleep` is exactly `live + rounding + cached + reserved + waiting + stranded`.
/// `overflow` is 0 unless it was asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// What callers asked for and still hold. A vector counts with its capacity.
    pub live: usize,
    /// What rounding up those sizes adds.
    pub rounding: usize,
    /// Free, and ready for reuse: whole chunks, which [`trim`](crate::Pool::trim) gives back, and
    /// small blocks in the threads' caches.
    pub cached: usize,
    /// Free, but set aside for a reservation or a graph.
    pub reserved: usize,
    /// Freed, but of use to no stream until a fence passes.
    pub waiting: usize,
    /// Free, but in a chunk or a slab with something else in it. Blocks that fit can still use it.
    pub stranded: usize,
    /// Every physical byte that the pool has from the driver, other than `overflow`.
    pub held: usize,
    /// The most held at once, since the start or [`reset_peak`](crate::Pool::reset_peak).
    pub peak_held: usize,
    /// All that the pool has ever taken from the driver, whether or not it still holds it.
    pub created: u64,
    /// The most that the pool may hold: its limit, or else the size of the card.
    pub limit: usize,
    /// Driver calls so far, other than copies, fills and asking whether a stream is in a capture.
    pub driver_calls: u64,
    /// The host memory that stands in for the card's. See [`overflow`](crate::PoolBuilder::overflow).
    pub overflow: usize,
    /// The most that `overflow` has been, since the same time as `peak_held`.
    pub peak_overflow: usize,
    /// What the pool or its [tags](crate::Pool::tags) have given back to sleep, and would take to wake.
    pub asleep: usize,
}

impl Stats {
    pub(crate) fn of(heap: &Heap) -> Self {
        let (ranges, device) = (&heap.space.ranges, &heap.device);
        let mut small = Tally::default();
        heap.streams.iter().for_each(|record| record.cache().tally(&mut small));
        let (held, overflow, large) = (device.held(), device.overflow(), heap.streams.live());
        let [deferred, deferred_small] = heap.deferred.bytes();
        let deferred_small = deferred_small.min(small.free);
        let mut stats = Self {
            live: large + small.live,
            rounding: heap.in_use() - ranges.in_slabs() - large - deferred + small.rounding,
            cached: heap.usage().spare + small.free - deferred_small,
            reserved: 0,
            waiting: deferred + deferred_small,
            stranded: small.stranded,
            held,
            peak_held: device.peak_held().max(held),
            created: device.created(),
            limit: heap.budget.capacity(),
            driver_calls: device.calls(),
            overflow,
            peak_overflow: device.peak_overflow().max(overflow),
            asleep: device.sleeping(),
        };
        let streams = heap.streams.iter().map(|record| record.owner);
        streams.chain([Owner::ANYONE, Owner::SLABS]).for_each(|it| stats.add_free(heap, it));
        // What another thread is mapping or releasing, and what a failed release has left with us, and
        // overflow that has been freed.
        let counted = stats.parts().iter().map(|part| part.1).sum();
        stats.waiting += (held + overflow + stats.asleep).saturating_sub(counted);
        stats
    }

    pub(super) fn add_free(&mut self, heap: &Heap, owner: Owner) {
        let (space, record) = (&heap.space, heap.streams.get(owner));
        let totals = space.ranges.totals(owner);
        if record.is_some_and(|record| record.is_private) {
            self.reserved += totals.free;
            return;
        }
        let in_whole_chunks = if space.keeps_large_chunks_whole {
            totals.free - totals.ends
        } else {
            let long = space.ranges.at_least(owner, space.chunks.granule());
            long.filter_map(|free| space.chunks.whole(free.span)).map(|whole| whole.len).sum()
        };
        self.stranded += totals.free - in_whole_chunks;
        // No stream can use what a departed one freed until its last fence has passed.
        let is_pending = |epoch| !heap.streams.has_passed(Stamp { owner, epoch });
        let waits = record.is_some_and(|record| record.has_left())
            && space.ranges.newest(owner).is_some_and(is_pending);
        *(if waits { &mut self.waiting } else { &mut self.cached }) += in_whole_chunks;
    }

    /// The parts of `held`, `overflow` and `asleep`, with their names.
    pub(crate) fn parts(&self) -> [(&'static str, usize); 6] {
        [
            ("live", self.live),
            ("rounding", self.rounding),
            ("cached", self.cached),
            ("reserved", self.reserved),
            ("waiting", self.waiting),
            ("stranded", self.stranded),
        ]
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.parts().map(|(name, bytes)| format!("{} {name}", Bytes(bytes)));
        write!(f, "{} held", Bytes(self.held))?;
        if self.overflow > 0 {
            write!(f, " and {} of overflow", Bytes(self.overflow))?;
        }
        if self.asleep > 0 {
            write!(f, " and {} asleep", Bytes(self.asleep))?;
        }
        write!(f, ": {}", parts.join(", "))
    }
}
