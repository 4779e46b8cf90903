//! The ways that memory comes back to the free lists: blocks, slabs and deferred frees.

use std::ops::Range;
use std::sync::Arc;

use crate::driver::Discards;
use crate::error::Result;
use crate::heap::deferred::{DeferredFree, QueueId};
use crate::heap::origin::Origin;
use crate::heap::state::{Heap, HeapGuard};
use crate::placement::{Owner, RangeId, Stamp};
use crate::small::Drain;
use crate::span::Span;
use crate::stream::{Mark, Timeout};
use crate::tuning::SWEEP_SHARE;

impl Heap {
    /// Frees memory in the order of its owner's stream.
    pub fn free(&mut self, owner: Owner, origin: Origin) {
        let record = self.streams.of(owner);
        let (now, is_asleep) = (record.now(), record.is_asleep());
        self.streams.has_sleeping_frees |= is_asleep;
        let range = match origin {
            Origin::Empty => None,
            Origin::Small(slot, _) => self.streams.edit_cache(owner, |it| it.restock(slot)),
            Origin::Range(node) | Origin::Dedicated(node) => Some(RangeId { owner, node }),
            Origin::Stitched(block) => return self.space.free_stitched(block, now),
            Origin::Feature(feature, key) => {
                return (self.features.hooks(feature).free)(self, owner, key);
            }
        };
        range.into_iter().for_each(|range| _ = self.space.ranges.free(range, now));
    }

    /// Frees memory once `marks` have passed.
    pub fn free_later(&mut self, owner: Owner, origin: Origin, bytes: usize, marks: Vec<Mark>) {
        let free = self.park(DeferredFree { owner, origin, bytes, marks });
        self.unpark(free);
    }

    /// Takes a block from its stream, which may then go. The memory waits for [`unpark`](Self::unpark).
    pub fn park(&mut self, free: DeferredFree) -> DeferredFree {
        let record = self.streams.of(free.owner);
        record.deferred += 1;
        record.deferred_small += usize::from(free.origin.is_small());
        self.deferred.park(&free);
        free
    }

    /// Frees parked memory once its marks have passed.
    pub fn unpark(&mut self, free: DeferredFree) {
        self.deferred.unpark(&free);
        if free.marks.is_empty() {
            return self.finish(free);
        }
        self.deferred.push(free);
        self.finish_some().unwrap_or_else(|error| self.device.report(error));
    }

    /// Empties one stream's lists of small blocks, and frees the slabs that this leaves unused.
    pub fn drain(&mut self, owner: Owner, level: Drain) {
        let (timeline, ranges) =
            (Arc::clone(&self.streams.of(owner).timeline), &mut self.space.ranges);
        // The epoch is read for each slab, after its last block came off the list.
        let now = || Stamp { owner, epoch: timeline.now() };
        self.streams.edit_cache(owner, |it| it.drain(level, |slab| _ = ranges.free(slab, now())));
    }

    /// Drains up to `count` streams. Now and then their unused lists go too at any level.
    pub fn drain_some(&mut self, level: Drain, count: usize) {
        let before = self.space.ranges.in_slabs();
        let (made, interval) = (self.streams.slab_bytes_made, self.budget.held() / SWEEP_SHARE);
        for owner in self.streams.with_lists.some(count) {
            let swept_at = &mut self.streams.of(owner).swept_at;
            let level = if made - *swept_at > interval { level.max(Drain::Idle) } else { level };
            if level >= Drain::Idle {
                *swept_at = made;
            }
            self.drain(owner, level);
        }
        // What the slabs leave may make whole granules with what was kept for them.
        if level == Drain::All || self.space.ranges.in_slabs() < before {
            self.space.hand_over(Owner::SLABS, 0, Stamp::ANYONE);
        }
    }

    /// Frees the unused ends of slabs, so that a slab pins no granule that its blocks do not touch.
    pub fn trim_slabs(&mut self) {
        let space = &mut self.space;
        for owner in self.streams.untrimmed.some(usize::MAX) {
            let now = self.streams.of(owner).now();
            let shrink = |&slab: &RangeId, keep: Range<usize>| {
                let start = space.ranges.span(slab).start;
                space.ranges.shrink(slab, Span::between(start + keep.start, start + keep.end), now)
            };
            self.streams.edit_cache(owner, |it| it.trim_slabs(shrink));
        }
    }

    /// Carries out deferred frees now, by making each block's own stream wait for the others.
    pub fn finish_on_gpu(&mut self) -> Result<()> {
        self.finish_if(|heap, free| {
            // Its chunk is released, which needs the work to be over.
            if matches!(free.origin, Origin::Dedicated(_)) {
                return Ok(free.marks.iter().all(Mark::is_known_passed));
            }
            let Some(raw) = heap.streams.of(free.owner).waiter()? else { return Ok(false) };
            all(&free.marks, |mark| {
                Ok(mark.is_known_passed() || mark.timeline.wait_on_gpu(&raw, mark.epoch)?)
            })
        })
    }

    /// Carries out what has passed in a few queues, so that frees cannot pile up between misses.
    fn finish_some(&mut self) -> Result<()> {
        for queue in self.deferred.some_queues(2) {
            self.deferred.ends(queue).take(1).try_for_each(|it| it.timeline.poll().map(drop))?;
            self.finish_passed(queue);
        }
        Ok(())
    }

    fn finish_passed(&mut self, queue: QueueId) {
        while let Some(free) = self.deferred.pop_passed(queue) {
            self.finish(free);
        }
    }

    fn finish_if(
        &mut self,
        is_ready: impl Fn(&mut Self, &DeferredFree) -> Result<bool>,
    ) -> Result<()> {
        let mut outcome = Ok(());
        for free in self.deferred.take_all() {
            match outcome.clone().and_then(|()| is_ready(self, &free)) {
                Ok(true) => self.finish(free),
                unready => {
                    outcome = unready.map(drop);
                    self.deferred.push(free);
                }
            }
        }
        outcome
    }

    fn finish(&mut self, DeferredFree { owner, origin, .. }: DeferredFree) {
        match origin {
            Origin::Dedicated(node) => self.release_dedicated(RangeId { owner, node }),
            _ => self.free(owner, origin),
        }
        let record = self.streams.of(owner);
        record.deferred -= 1;
        record.deferred_small -= usize::from(origin.is_small());
    }

    /// A network card or a dead importer may still reach such a chunk, so it is never reused.
    fn release_dedicated(&mut self, range: RangeId) {
        let mut discards = Discards::default();
        self.space.remove_chunks(self.space.ranges.span(range), &mut discards);
        drop(self.pages.remove(discards));
        self.space.ranges.free(range, Stamp::VACANT);
    }
}

impl HeapGuard<'_> {
    /// Carries out the deferred frees that have passed in up to `count` queues.
    pub fn finish_briefly(&mut self, count: usize) -> Result<()> {
        let queues = self.deferred.some_queues(count);
        let marks = queues.iter().flat_map(|&queue| self.deferred.ends(queue)).collect();
        self.wait_on_host_for_all(marks, Timeout::Brief)?;
        queues.into_iter().for_each(|queue| self.finish_passed(queue));
        Ok(())
    }

    /// Carries out the deferred frees whose streams finish within `timeout`.
    pub fn finish_on_host(&mut self, timeout: Timeout) -> Result<()> {
        let marks = self.deferred.marks().filter(|mark| !mark.is_known_passed()).collect();
        self.wait_on_host_for_all(marks, timeout)?;
        self.finish_if(|_, free| Ok(free.marks.iter().all(Mark::is_known_passed)))
    }
}

fn all(marks: &[Mark], holds: impl Fn(&Mark) -> Result<bool>) -> Result<bool> {
    marks.iter().try_fold(true, |so_far, mark| Ok(so_far && holds(mark)?))
}
