//! Keeps chunk edges at block edges when memory is short.
//!
//! A block that ends inside a chunk *blurs* it: freeing either side alone frees nothing that can
//! be stitched. That is harmless while the limit leaves room to make up for every blurred chunk.
//! Past that, a free chunk is released and created again in parts, cut where the block ends. If
//! that is inside a granule, the granule that the two sides share becomes a chunk of its own.

use super::{Heap, Ticket};
use crate::backend::Address;
use crate::error::Result;
use crate::placement::{RangeId, Span, Tag, Use, round_down, round_up};

impl Heap {
    /// Takes `span` out of the free `range` for a block.
    pub(super) fn place(
        &mut self,
        mut range: RangeId,
        span: Span,
        usage: Use,
    ) -> Result<(Address, Ticket)> {
        // Private memory has no room beyond itself to fall back on.
        let is_private = self.settings.can_remap() && self.is_private(self.ranges.tag(range).owner);
        let mut blurred =
            (self.is_near_limit || is_private).then(|| self.blurred_by(span)).flatten();
        if let Some(home) = blurred
            && (is_private || self.blurred + home.len > self.sure_room())
            && self.ranges.span(range).covers(home)
            && self.has_passed(self.ranges.tag(range))?
        {
            range = self.recut(range, home, span.end())?;
            blurred = None;
        }
        let taken = self.ranges.take(range, span, usage);
        if let Some(chunk) = blurred.and_then(|home| self.chunks.around_mut(home.start)) {
            self.blurred += if chunk.edges == 0 { chunk.home.len } else { 0 };
            chunk.edges += 1;
            *self.ranges.flag(taken) = true;
        }
        Ok((span.start, Ticket::Range(taken)))
    }

    /// Stops counting the end of a block that `place` flagged.
    #[cold]
    pub(super) fn forget_edge(&mut self, range: RangeId) {
        let last = self.ranges.span(range).end() - 1;
        // Sleep and compaction replace chunks, and the new ones count no edges.
        if let Some(chunk) = self.chunks.around_mut(last).filter(|chunk| chunk.edges > 0) {
            chunk.edges -= 1;
            self.blurred -= if chunk.edges == 0 { chunk.home.len } else { 0 };
        }
    }

    /// The chunk that a block would blur.
    fn blurred_by(&self, block: Span) -> Option<Span> {
        let home = self.chunks.around(block.end() - 1)?.home;
        (block.end() < home.end() && home.len > self.settings.granule).then_some(home)
    }

    /// Replaces the chunk at `home`, which lies in the free `range`. Returns that range's new id.
    fn recut(&mut self, range: RangeId, home: Span, at: Address) -> Result<RangeId> {
        let tag = self.ranges.tag(range);
        let taken = self.ranges.take(range, home, Use::Block);
        self.chunks.release(home);
        let granule = self.settings.granule;
        let edges = [home.start, round_down(at, granule), round_up(at, granule), home.end()];
        let parts = edges.windows(2).map(|pair| Span::between(pair[0], pair[1]));
        let cut = self.cut_for(0);
        let outcome = self.device.check_owed().and_then(|()| self.create_chunks(home, parts, cut));
        let range = self.ranges.free(taken, if outcome.is_ok() { tag } else { Tag::VACANT });
        outcome.map(|()| range)
    }
}
