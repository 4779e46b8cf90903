//! Which addresses are taken, where chunks lie, and what windows show.

use std::sync::Arc;

use super::chunks::Chunks;
use super::list::Use;
use super::loan::{Loan, Traffic};
use super::modest;
use super::precedents::Precedents;
use super::ranges::{RangeId, Ranges};
use super::regions::Regions;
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
    /// Changed only while no loan is out, so never copied.
    pub chunks: Arc<Chunks>,
    pub regions: Regions,
    pub windows: Windows,
    /// By [`Owner::index`].
    precedents: Vec<Precedents>,
    /// The rule behind the pool's promise: a chunk of several granules lies wholly in one block,
    /// or is wholly free. So every granule that no block touches can be stitched or released.
    pub keeps_large_chunks_whole: bool,
}

impl Books {
    /// Vacant addresses of `wide` bytes or more are where the heap grows.
    pub fn new(granule: usize, wide: usize, keeps_large_chunks_whole: bool) -> Self {
        let (ranges, chunks) = (Ranges::new(granule, wide), Arc::new(Chunks::new(granule)));
        let (regions, windows, precedents) = Default::default();
        Self { ranges, chunks, regions, windows, precedents, keeps_large_chunks_whole }
    }

    pub fn chunks_mut(&mut self) -> &mut Chunks {
        Arc::make_mut(&mut self.chunks)
    }

    /// Gathering [`modest`] blocks leaves holes, so it is not for an owner whose memory must last.
    pub fn add_owner(&mut self, gathers: bool) -> Owner {
        let owner = self.ranges.add_owner();
        self.ranges
            .set_modest(owner, if gathers { modest::most(self.chunks.granule()) } else { 0 });
        self.precedents.resize_with(self.precedents.len().max(owner.index() + 1), Default::default);
        owner
    }

    /// `owner` has no free range left.
    pub fn remove_owner(&mut self, owner: Owner) {
        self.ranges.remove_owner(owner);
        self.regions.leave(owner);
        *self.precedents_mut(owner) = Precedents::default();
    }

    pub fn precedents(&self, owner: Owner) -> &Precedents {
        &self.precedents[owner.index()]
    }

    pub fn precedents_mut(&mut self, owner: Owner) -> &mut Precedents {
        &mut self.precedents[owner.index()]
    }

    /// Forgets peaks and precedents, as the memory that they were about has gone.
    pub fn note_trim(&mut self) {
        for owner in self.ranges.reset_peak().into_iter().filter(|it| it.is_stream()) {
            *self.precedents_mut(owner) = Precedents::default();
        }
    }

    pub fn lend(&mut self, owner: Owner) -> Loan {
        Loan {
            in_slabs: self.ranges.totals(owner).taken - self.ranges.outside_slabs(owner),
            list: self.ranges.lend(owner),
            chunks: self.keeps_large_chunks_whole.then(|| Arc::clone(&self.chunks)),
            precedents: std::mem::take(self.precedents_mut(owner)),
            traffic: Traffic::default(),
        }
    }

    pub fn bring_back(&mut self, owner: Owner, loan: Loan) -> Traffic {
        self.ranges.bring_back(owner, loan.list);
        *self.precedents_mut(owner) = loan.precedents;
        loan.traffic
    }

    pub fn take_spot(&mut self, spot: &Spot, owner: Owner) -> StitchedId {
        let mut ranges = self.ranges.take_all(&spot.pieces, Use::Pending);
        ranges.iter_mut().for_each(|range| *range = self.ranges.give(*range, owner, Use::Block));
        self.windows.enter(spot.window, ranges)
    }

    pub fn free_stitched(&mut self, block: StitchedId, tag: Tag) {
        for range in self.windows.leave(block, tag) {
            self.ranges.free(range, tag);
        }
    }

    /// Whether a block with an edge here would break the rule for large chunks.
    pub fn splits_chunk(&self, edge: usize) -> bool {
        self.keeps_large_chunks_whole && self.chunks.is_inside_large(edge)
    }

    pub fn add_region(&mut self, span: Span, tag: Tag) -> RangeId {
        self.chunks_mut().add_region(span);
        self.ranges.add_region(span, tag)
    }

    /// Forgets the regions that have no chunk in them, and returns those.
    pub fn remove_vacant_regions(&mut self) -> Vec<Span> {
        let mut removed = Vec::new();
        for gap in self.ranges.largest(Owner::VACANT).collect::<Vec<_>>() {
            let span = self.ranges.span(gap);
            if self.ranges.remove_region(gap) {
                self.chunks_mut().remove_region(span);
                self.regions.remove(span);
                removed.push(span);
            }
        }
        removed
    }

    /// Forgets the chunks at `home`, and adds every place where they are mapped to `discards`.
    pub fn remove_chunks(&mut self, home: Span, discards: &mut Discards) {
        self.chunks_mut().remove(home);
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
