//! Which addresses are taken, where chunks lie, and what windows show.

use super::chunks::Chunks;
use super::precedents::Precedents;
use super::ranges::{RangeId, Ranges, Use};
use super::span::Span;
use super::tag::{Owner, Tag};
use super::windows::{Discards, Spot, StitchedId, Windows};

/// What it takes to free a block.
#[derive(Clone, Copy, Debug)]
pub enum Ticket {
    Range(RangeId),
    Stitched(StitchedId),
}

pub struct Books {
    pub ranges: Ranges,
    pub chunks: Chunks,
    pub windows: Windows,
    pub precedents: Precedents,
    /// The rule behind the pool's promise: a chunk of several granules lies wholly in one block,
    /// or is wholly free. So every granule that no block touches can be stitched or released.
    pub keeps_large_chunks_whole: bool,
}

impl Books {
    /// Vacant addresses of `wide` bytes or more are where the heap grows.
    pub fn new(granule: usize, wide: usize, keeps_large_chunks_whole: bool) -> Self {
        let (ranges, chunks) = (Ranges::new(wide), Chunks::new(granule));
        let (windows, precedents) = Default::default();
        Self { ranges, chunks, windows, precedents, keeps_large_chunks_whole }
    }

    /// The warm path: the best fit among the owner's own free ranges.
    #[inline(always)]
    pub fn take_warm(&mut self, owner: Owner, len: usize) -> Option<(usize, RangeId)> {
        let range = self.ranges.best_fit(owner, len)?;
        let span = Span { len, ..self.ranges.span(range) };
        (!self.splits_chunk(span.end()) && self.precedents.of(span).is_empty())
            .then(|| (span.start, self.ranges.take_front(range, len)))
    }

    pub fn take_spot(&mut self, spot: &Spot) -> StitchedId {
        let ranges = self.ranges.take_all(&spot.pieces, Use::Block);
        self.windows.enter(spot.window, ranges)
    }

    /// Frees a block in the order of the stream that `tag` names.
    #[inline(always)]
    pub fn free(&mut self, ticket: Ticket, tag: Tag) {
        match ticket {
            Ticket::Range(range) => _ = self.ranges.free(range, tag),
            Ticket::Stitched(block) => self.free_stitched(block, tag),
        }
    }

    #[cold]
    pub fn free_stitched(&mut self, block: StitchedId, tag: Tag) {
        for range in self.windows.leave(block, tag) {
            self.ranges.free(range, tag);
        }
    }

    /// Whether a block with an edge here would break the rule for large chunks.
    #[inline(always)]
    pub fn splits_chunk(&self, edge: usize) -> bool {
        self.keeps_large_chunks_whole && self.chunks.is_inside_large(edge)
    }

    pub fn add_region(&mut self, span: Span, tag: Tag) -> RangeId {
        self.chunks.add_region(span);
        self.ranges.add_region(span, tag)
    }

    /// Forgets the regions that have no chunk in them, and returns those.
    pub fn remove_vacant_regions(&mut self) -> Vec<Span> {
        let mut removed = Vec::new();
        for gap in self.ranges.largest(Owner::VACANT).collect::<Vec<_>>() {
            let span = self.ranges.span(gap);
            if self.ranges.remove_region(gap) {
                self.chunks.remove_region(span);
                removed.push(span);
            }
        }
        removed
    }

    /// Forgets the chunks at `home`, and adds every place where they are mapped to `discards`.
    pub fn remove_chunks(&mut self, home: Span, discards: &mut Discards) {
        self.chunks.remove(home);
        self.windows.hide(home, discards);
        discards.unmap.push(home);
    }

    /// Names the first rule that is broken, if any is.
    pub fn check(&self) -> Result<(), &'static str> {
        let mut starts = self.ranges.all().into_iter().map(|range| self.ranges.span(range).start);
        if starts.any(|start| self.splits_chunk(start)) {
            return Err("a block shares a large chunk");
        }
        self.ranges.check()
    }
}
