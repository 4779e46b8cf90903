//! Gives memory and addresses back to the driver, only ever after their fences have passed.

use crate::driver::{Discards, MemoryKind};
use crate::error::Result;
use crate::heap::feature::Reclaim;
use crate::heap::state::HeapGuard;
use crate::placement::{Owner, Piece, RangeId, Stamp, Use};
use crate::small::Drain;
use crate::span::Span;
use crate::stream::Timeout;
use crate::tuning::FEW_STREAMS;

impl HeapGuard<'_> {
    /// Gives back all that it can, after which a pool that may compact drops the whole-chunk rule again.
    pub fn trim(&mut self) -> Result<()> {
        self.space.keeps_large_chunks_whole &= !self.settings.may_compact;
        self.release_all(Timeout::Never)
    }

    /// Waits for every free as long as `timeout` says, and gives back all that it can.
    pub fn release_all(&mut self, timeout: Timeout) -> Result<()> {
        self.wait_for_frees(timeout)?;
        self.release_free(timeout)
    }

    /// Makes all that has been freed safe for anyone, captures and graphs aside.
    pub fn wait_for_frees(&mut self, timeout: Timeout) -> Result<()> {
        self.finish_on_host(timeout)?;
        self.drain_some(Drain::All, usize::MAX);
        self.trim_slabs();
        self.shrink_reservations();
        self.reclaim(Reclaim::All, timeout)?;
        self.collect(Owner::ANYONE, timeout)
    }

    /// Asks each feature to give memory back.
    pub fn reclaim(&mut self, what: Reclaim, timeout: Timeout) -> Result<()> {
        self.features.all_hooks().try_for_each(|hooks| (hooks.reclaim)(self, what, timeout))
    }

    /// Releases the features' garbage, as far as its work passes within `timeout`.
    pub fn release_garbage(&mut self, timeout: Timeout) -> Result<()> {
        if !self.has_garbage() {
            return Ok(());
        }
        self.finish_briefly(FEW_STREAMS)?;
        self.reclaim(Reclaim::Garbage, timeout)?;
        self.wait_on_host_for_all(self.streams.marks(self.space.windows.spent_frees()), timeout)?;
        self.evict_passed(0);
        self.device.retry_owed()
    }

    /// Releases every chunk that is wholly free and safe for anyone, and all idle addresses. The
    /// policy counts that as a trim: it forgets its peaks and hints, and becomes coarse.
    pub fn release_free(&mut self, timeout: Timeout) -> Result<()> {
        if self.settings.is_fixed || self.device.is_asleep() {
            return Ok(());
        }
        self.device.retry_owed()?;
        self.evict_windows(usize::MAX, timeout)?;
        self.release_some(usize::MAX);
        let peak = self.space.ranges.taken().1;
        self.policy.history.note_trim(peak);
        self.space.note_trim();
        self.device.check_owed()?;
        self.budget.look_at_card()
    }

    /// Releases about `len` bytes of the chunks that are wholly free and safe for anyone, from the
    /// ends of the longest ranges. Returns how many that was.
    pub fn release_some(&mut self, len: usize) -> usize {
        let (space, mut released) = (&mut self.space, 0);
        let long = space.ranges.at_least(Owner::ANYONE, space.chunks.granule());
        let whole = long.filter_map(|free| {
            let whole = space.chunks.whole(free.span).filter(|it| it.len > 0 && released < len)?;
            let first = space.chunks.around(whole.end() - whole.len.min(len - released));
            let span = Span::between(first.start, whole.end());
            released += span.len;
            Some(Piece { span, ..free })
        });
        let whole: Vec<_> = whole.collect();
        let ranges = space.ranges.take_all(&whole, Use::Pending);
        self.release(&ranges);
        released
    }

    /// Releases pending ranges, which are whole chunks that no work can touch.
    pub fn release(&mut self, ranges: &[RangeId]) {
        let (mut discards, space) = (Discards::default(), &mut self.space);
        ranges.iter().for_each(|&it| space.remove_chunks(space.ranges.span(it), &mut discards));
        // An address may be mapped again only once it is unmapped. Managed addresses are the driver's,
        // which may hand them out again at once, so the free lists must forget those first.
        let is_managed = self.settings.kind == MemoryKind::Managed;
        if !is_managed {
            self.discard(std::mem::take(&mut discards));
        }
        ranges.iter().for_each(|&range| _ = self.space.ranges.free(range, Stamp::VACANT));
        discards.unreserve = self.space.remove_vacant_regions();
        self.discard(discards);
    }

    /// Makes room among the windows for one of `len` bytes.
    pub fn bound_windows(&mut self, len: usize) -> Result<()> {
        match self.policy.eviction(&self.space, len, self.budget.held(), self.budget.room()) {
            0 => Ok(()),
            bytes => self.evict_windows(bytes, Timeout::Zero),
        }
    }

    /// Unmaps about `bytes` of the windows that have no block in them.
    pub fn evict_windows(&mut self, bytes: usize, timeout: Timeout) -> Result<()> {
        self.wait_on_host_for_all(self.streams.marks(self.space.windows.idle_frees()), timeout)?;
        self.evict_passed(bytes);
        Ok(())
    }

    /// The same without a look at any fence.
    fn evict_passed(&mut self, bytes: usize) {
        let heap = &mut **self;
        let (chunks, streams) = (&heap.space.chunks, &heap.streams);
        let chunk_start = |address| chunks.around(address).start;
        let discards =
            heap.space.windows.evict(bytes, |stamp| streams.has_passed(stamp), chunk_start);
        self.discard(discards);
    }
}
