//! The pool's account of its memory.

use std::fmt;

use super::layout::backed;
use crate::bytes::Bytes;
use crate::classes::Tally;
use crate::error::{Error, ErrorKind};
use crate::heap::Heap;
use crate::placement::{RangeId, Span};

/// Where a pool's memory is, in bytes.
///
/// While the pool is awake, `held` is exactly
/// `live + rounding + cached + reserved + waiting + stranded`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// What callers asked for and still hold. A vector counts with its capacity.
    pub live: usize,
    /// What rounding up those sizes adds.
    pub rounding: usize,
    /// Free, and ready for reuse or for [`trim`](crate::Pool::trim).
    pub cached: usize,
    /// Free, but set aside for a reservation or a graph.
    pub reserved: usize,
    /// Freed, but of use to no stream until a fence passes.
    pub waiting: usize,
    /// Free, but in a chunk or a slab with something live. Blocks that fit can still use it.
    pub stranded: usize,
    /// Every physical byte that the pool has from the driver.
    pub held: usize,
    /// The most held at once, since the start or [`reset_peak`](crate::Pool::reset_peak).
    pub peak_held: usize,
    /// The most that the pool may hold: its limit, or else the size of the card.
    pub limit: usize,
    /// Driver calls so far, other than copies, fills and asking whether a stream is in a capture.
    pub driver_calls: u64,
}

impl Stats {
    pub(crate) fn of(heap: &Heap) -> Self {
        let (ranges, device) = (&heap.books.ranges, &heap.device);
        let mut small = Tally::default();
        heap.streams.iter().for_each(|record| record.cache.tally(&mut small));
        let large: usize = heap.streams.iter().map(|record| record.live).sum();
        let all = backed(heap);
        let len = |&range: &RangeId| ranges.span(range).len;
        let (held, deferred) = (device.held(), heap.deferred.bytes());
        // What another thread is mapping or releasing, and what a failed release has left with us.
        let unlisted = held.saturating_sub(all.iter().map(len).sum());
        let mut stats = Self {
            live: large + small.live,
            rounding: heap.in_use() - heap.slab_bytes() - large - deferred + small.rounding,
            cached: heap.vectors.spare() + small.cached,
            reserved: 0,
            waiting: unlisted + deferred + small.parked,
            stranded: small.stranded,
            held,
            peak_held: device.peak_held().max(held),
            limit: heap.budget.capacity(),
            driver_calls: device.calls(),
        };
        let is_private =
            |range| heap.streams.get(ranges.tag(range).owner).is_some_and(|it| it.is_private);
        let is_open = |range| ranges.usage(range).is_none() && !is_private(range);
        // Free neighbours of different streams still make a chunk wholly free between them.
        for run in
            all.chunk_by(|&a, &b| is_open(a) && is_open(b) && ranges.neighbours(a)[1] == Some(b))
        {
            if is_open(run[0]) {
                stats.add_free(heap, run);
            } else if ranges.usage(run[0]).is_none() {
                stats.reserved += len(&run[0]);
            }
        }
        stats
    }

    /// Counts free ranges that are neighbours.
    fn add_free(&mut self, heap: &Heap, run: &[RangeId]) {
        let ranges = &heap.books.ranges;
        let span = Span::between(ranges.span(run[0]).start, ranges.span(run[run.len() - 1]).end());
        let whole = heap.books.chunks.whole(span).unwrap_or(Span { len: 0, ..span });
        self.stranded += span.len - whole.len;
        for &range in run {
            let tag = ranges.tag(range);
            // No stream can use what a departed one freed until its last fence has passed.
            let has_left = heap.streams.get(tag.owner).is_some_and(|record| record.has_left());
            let waits = has_left && !heap.streams.has_passed(tag);
            let len = ranges.span(range).intersect(whole).len;
            *(if waits { &mut self.waiting } else { &mut self.cached }) += len;
        }
    }

    /// The parts of `held`, with their names.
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
        write!(f, "{} held: {}", Bytes(self.held), parts.join(", "))
    }
}

/// Adds the pool's figures to an out-of-memory error.
#[cold]
pub(crate) fn explain(heap: &Heap, mut error: Error, requested: usize) -> Error {
    let is_memory = matches!(error.kind(), ErrorKind::Limit | ErrorKind::CardFull);
    if let Some(shortage) = error.shortage_mut() {
        let stats = Stats::of(heap);
        (shortage.requested, shortage.live) = (requested, stats.live);
        (shortage.held, shortage.stranded) = (stats.held, stats.stranded);
        let free = heap.budget.room().saturating_add(stats.cached + stats.waiting);
        let is_cause = is_memory && (1..=stats.stranded).contains(&requested.saturating_sub(free));
        shortage.hint = is_cause.then_some(if heap.settings.is_fixed {
            "the stranded bytes would do if the pool could remap: use `limit` in place of `fixed`"
        } else if heap.settings.may_compact && !heap.books.keeps_large_chunks_whole {
            "compaction could not run here: without `compact` the pool strands no whole granule"
        } else {
            "the stranded bytes lie between live blocks: an arena keeps short-lived ones apart"
        });
    }
    error
}
