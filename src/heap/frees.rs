//! The ways that memory comes back to the free lists: blocks, slabs and deferred frees.

use std::ops::Range;
use std::sync::Arc;

use super::deferred::{DeferredFree, Origin, QueueId};
use super::lock::HeapGuard;
use super::state::Heap;
use crate::driver::Discards;
use crate::error::Result;
use crate::placement::{Owner, RangeId, Stamp};
use crate::small::Drain;
use crate::span::Span;
use crate::stream::{Mark, Timeout};

impl Heap {
    /// Frees memory in the order of its owner's stream.
    pub fn free(&mut self, owner: Owner, origin: Origin) {
        let now = self.streams.of(owner).now();
        let range = match origin {
            Origin::Empty => None,
            Origin::Small(slot, _) => self.streams.edit_cache(owner, |it| it.restock(slot)),
            Origin::Range(node) | Origin::Dedicated(node) => Some(RangeId { owner, node }),
            Origin::Stitched(block) => return self.space.free_stitched(block, now),
            Origin::Overflowed(block) => {
                self.space
                    .windows
                    .left_empty_by(block)
                    .inspect(|&it| self.overflow.remove_window(it));
                return self.space.free_stitched(block, now);
            }
            Origin::Vector(id) => return self.drop_vector(id),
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
    pub(super) fn unpark(&mut self, free: DeferredFree) {
        self.deferred.unpark(&free);
        if free.marks.is_empty() {
            return self.finish(free, false);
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

    /// Drains up to `count` streams.
    pub(super) fn drain_some(&mut self, level: Drain, count: usize) {
        let before = self.space.ranges.in_slabs();
        self.streams.with_lists.some(count).into_iter().for_each(|owner| self.drain(owner, level));
        // What the slabs leave may make whole granules with what was kept for them.
        if level == Drain::All || self.space.ranges.in_slabs() < before {
            self.space.ranges.hand_over(Owner::SLABS, 0, Stamp::ANYONE);
        }
    }

    /// Frees the unused ends of slabs, so that a slab pins no granule that its blocks do not touch.
    pub(super) fn trim_slabs(&mut self) {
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

    /// Carries out deferred frees now, by making each block's own stream wait for its guests.
    pub(super) fn finish_on_gpu(&mut self) -> Result<()> {
        self.finish_if(|heap, free| {
            let Some(raw) = heap.streams.of(free.owner).waiter()? else { return Ok(false) };
            all(&free.marks, |mark| {
                Ok(mark.is_known_passed() || mark.timeline.wait_on_gpu(&raw, mark.epoch)?)
            })
        })
    }

    /// Carries out what has passed in a few queues, so that frees cannot pile up between misses.
    fn finish_some(&mut self) -> Result<()> {
        for guest in self.deferred.some_queues(2) {
            self.deferred.ends(guest).take(1).try_for_each(|it| it.timeline.poll().map(drop))?;
            self.finish_passed(guest);
        }
        Ok(())
    }

    fn finish_passed(&mut self, guest: QueueId) {
        while let Some(free) = self.deferred.pop_passed(guest) {
            self.finish(free, true);
        }
    }

    fn finish_if(
        &mut self,
        is_ready: impl Fn(&mut Self, &DeferredFree) -> Result<bool>,
    ) -> Result<()> {
        let mut outcome = Ok(());
        for free in self.deferred.take_all() {
            match outcome.clone().and_then(|()| is_ready(self, &free)) {
                Ok(true) => {
                    let has_passed = free.marks.iter().all(Mark::is_known_passed);
                    self.finish(free, has_passed);
                }
                unready => {
                    outcome = unready.map(drop);
                    self.deferred.push(free);
                }
            }
        }
        outcome
    }

    fn finish(&mut self, DeferredFree { owner, origin, .. }: DeferredFree, has_passed: bool) {
        match origin {
            Origin::Dedicated(node) if has_passed && self.asleep.is_none() => {
                self.release_dedicated(RangeId { owner, node });
            }
            _ => self.free(owner, origin),
        }
        let record = self.streams.of(owner);
        record.deferred -= 1;
        record.deferred_small -= usize::from(origin.is_small());
    }

    /// Such a chunk is too large to be good for much else. It takes only two driver calls.
    fn release_dedicated(&mut self, range: RangeId) {
        let mut discards = Discards::default();
        self.space.remove_chunks(self.space.ranges.span(range), &mut discards);
        drop(self.pages.remove(discards));
        self.space.ranges.free(range, Stamp::VACANT);
    }
}

impl HeapGuard<'_> {
    /// Carries out the deferred frees that up to `count` guests have finished with.
    pub(super) fn finish_briefly(&mut self, count: usize) -> Result<()> {
        let uses = self.deferred.some_queues(count);
        let marks = uses.iter().flat_map(|&guest| self.deferred.ends(guest)).collect();
        self.wait_on_host_for_all(marks, Timeout::Brief)?;
        uses.into_iter().for_each(|guest| self.finish_passed(guest));
        Ok(())
    }

    /// Carries out the deferred frees whose guests finish within `timeout`.
    pub(super) fn finish_on_host(&mut self, timeout: Timeout) -> Result<()> {
        let marks = self.deferred.marks().filter(|mark| !mark.is_known_passed()).collect();
        self.wait_on_host_for_all(marks, timeout)?;
        self.finish_if(|_, free| Ok(free.marks.iter().all(Mark::is_known_passed)))
    }
}

fn all(marks: &[Mark], holds: impl Fn(&Mark) -> Result<bool>) -> Result<bool> {
    marks.iter().try_fold(true, |so_far, mark| Ok(so_far && holds(mark)?))
}
