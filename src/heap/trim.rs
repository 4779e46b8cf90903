//! Gives memory and addresses back to the driver, only ever after their fences have passed.

use super::lock::HeapGuard;
use crate::backend::MemoryKind;
use crate::error::Result;
use crate::placement::{Discards, Owner, Piece, RangeId, Tag, Use};
use crate::streams::Patience;

impl HeapGuard<'_> {
    /// Gives back all that it can, and starts afresh: a pool that may compact pays nothing ahead.
    pub fn trim(&mut self) -> Result<()> {
        self.books.keeps_large_chunks_whole &= !self.settings.may_compact;
        let ended = self.unmap_ended_imports();
        self.release_all(Patience::Endless).and(ended)
    }

    /// Waits for every free as long as `patience` says, and gives back all that it can.
    pub fn release_all(&mut self, patience: Patience) -> Result<()> {
        if self.asleep.is_some() {
            return Ok(());
        }
        self.wait_for_frees(patience)?;
        self.release_free(patience)
    }

    /// Releases every chunk that is wholly free and safe for anyone, and all idle addresses.
    pub(super) fn release_free(&mut self, patience: Patience) -> Result<()> {
        if self.settings.is_fixed {
            return Ok(());
        }
        self.device.retry_owed()?;
        self.evict_windows(usize::MAX, patience)?;
        let books = &mut self.books;
        let long = books.ranges.at_least(Owner::ANYONE, books.chunks.granule());
        let whole = long.filter_map(|free| {
            let span = books.chunks.whole(free.span)?;
            (span.len > 0).then_some(Piece { span, ..free })
        });
        let whole: Vec<_> = whole.collect();
        let ranges = books.ranges.take_all(&whole, Use::Pending);
        self.release(&ranges);
        let peak = self.books.ranges.taken().1;
        self.policy.history.note_trim(peak);
        self.books.note_trim();
        self.device.check_owed()?;
        self.budget.look_at_card()
    }

    /// Releases pending ranges, which are whole chunks that no work can touch.
    pub(super) fn release(&mut self, ranges: &[RangeId]) {
        let (mut discards, books) = (Discards::default(), &mut self.books);
        ranges.iter().for_each(|&it| books.remove_chunks(books.ranges.span(it), &mut discards));
        // A home may be mapped again only once it is unmapped. Managed addresses are the driver's,
        // which may hand them out again at once, so the books must forget those first.
        let is_managed = self.settings.kind == MemoryKind::Managed;
        if !is_managed {
            self.discard(std::mem::take(&mut discards));
        }
        ranges.iter().for_each(|&range| _ = self.books.ranges.free(range, Tag::VACANT));
        discards.unreserve = self.books.remove_vacant_regions();
        self.discard(discards);
    }

    /// Makes room among the windows for one of `len` bytes.
    pub(super) fn bound_windows(&mut self, len: usize) -> Result<()> {
        match self.policy.eviction(&self.books, len, self.budget.held(), self.budget.room()) {
            0 => Ok(()),
            bytes => self.evict_windows(bytes, Patience::None),
        }
    }

    /// Unmaps about `bytes` of the windows that have no block in them.
    pub(super) fn evict_windows(&mut self, bytes: usize, patience: Patience) -> Result<()> {
        self.wait_on_host_for_all(self.streams.marks(self.books.windows.idle_frees()), patience)?;
        self.evict_passed(bytes);
        Ok(())
    }

    /// The same without a look at any fence.
    pub(super) fn evict_passed(&mut self, bytes: usize) {
        let heap = &mut **self;
        let (chunks, streams) = (&heap.books.chunks, &heap.streams);
        let chunk_start = |address| chunks.around(address).start;
        let discards = heap.books.windows.evict(bytes, |tag| streams.has_passed(tag), chunk_start);
        self.discard(discards);
    }
}
