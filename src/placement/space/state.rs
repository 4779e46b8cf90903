//! Which addresses are taken, where chunks lie, and what windows show.

use std::sync::Arc;

use super::chunks::Chunks;
use super::hints::Hints;
use super::local::{LocalHeap, Traffic};
use super::regions::Regions;
use super::windows::{Spot, StitchedId, Windows};
use crate::driver::Discards;
use crate::placement::ranges::{RangeId, Ranges, Use, medium};
use crate::placement::stamp::{Owner, Stamp};
use crate::span::Span;

pub struct AddressSpace {
    pub ranges: Ranges,
    /// Changed only while no local heap is out, so never copied.
    pub chunks: Arc<Chunks>,
    pub regions: Regions,
    pub windows: Windows,
    /// By [`Owner::index`].
    hints: Vec<Hints>,
    /// The rule behind the pool's promise: a chunk of several granules lies wholly in one block,
    /// or is wholly free. So every granule that no block touches can be stitched or released.
    pub keeps_large_chunks_whole: bool,
}

impl AddressSpace {
    /// Vacant addresses of `wide` bytes or more are where the heap grows.
    pub fn new(granule: usize, wide: usize, keeps_large_chunks_whole: bool) -> Self {
        let (ranges, chunks) = (Ranges::new(granule, wide), Arc::new(Chunks::new(granule)));
        let (regions, windows, hints) = Default::default();
        Self { ranges, chunks, regions, windows, hints, keeps_large_chunks_whole }
    }

    pub fn chunks_mut(&mut self) -> &mut Chunks {
        Arc::make_mut(&mut self.chunks)
    }

    /// Gathering [`medium`] blocks leaves holes, so it is not for an owner whose memory must last.
    pub fn add_owner(&mut self, gathers: bool, is_tagged: bool) -> Owner {
        let owner = self.ranges.add_owner();
        self.ranges.set_tagged(owner, is_tagged);
        self.ranges
            .set_medium(owner, if gathers { medium::most(self.chunks.granule()) } else { 0 });
        self.hints.resize_with(self.hints.len().max(owner.index() + 1), Default::default);
        owner
    }

    /// `owner` has no free range left.
    pub fn remove_owner(&mut self, owner: Owner) {
        self.ranges.remove_owner(owner);
        self.regions.leave(owner);
        *self.hints_mut(owner) = Hints::default();
    }

    pub fn hints(&self, owner: Owner) -> &Hints {
        &self.hints[owner.index()]
    }

    pub fn hints_mut(&mut self, owner: Owner) -> &mut Hints {
        &mut self.hints[owner.index()]
    }

    /// Forgets peaks and hints, as the memory that they were about has gone.
    pub fn note_trim(&mut self) {
        for owner in self.ranges.reset_peak().into_iter().filter(|it| it.is_stream()) {
            *self.hints_mut(owner) = Hints::default();
        }
    }

    pub fn check_out(&mut self, owner: Owner) -> LocalHeap {
        LocalHeap {
            in_slabs: self.ranges.totals(owner).taken - self.ranges.outside_slabs(owner),
            list: self.ranges.check_out(owner),
            chunks: self.keeps_large_chunks_whole.then(|| Arc::clone(&self.chunks)),
            hints: std::mem::take(self.hints_mut(owner)),
            traffic: Traffic::default(),
        }
    }

    pub fn check_in(&mut self, owner: Owner, local: LocalHeap) -> Traffic {
        self.ranges.check_in(owner, local.list);
        *self.hints_mut(owner) = local.hints;
        local.traffic
    }

    pub fn take_spot(&mut self, spot: &Spot, owner: Owner) -> StitchedId {
        let mut ranges = self.ranges.take_all(&spot.pieces, Use::Pending);
        ranges.iter_mut().for_each(|range| *range = self.ranges.give(*range, owner, Use::Block));
        self.windows.enter(spot.window, ranges)
    }

    pub fn free_stitched(&mut self, block: StitchedId, stamp: Stamp) {
        for range in self.windows.leave(block, stamp) {
            self.ranges.free(range, stamp);
        }
    }

    /// Whether a block with an edge here would break the rule for large chunks.
    pub fn would_share_chunk(&self, edge: usize) -> bool {
        self.keeps_large_chunks_whole && self.chunks.is_inside_large(edge)
    }

    pub fn add_region(&mut self, span: Span, stamp: Stamp) -> RangeId {
        self.chunks_mut().add_region(span);
        self.ranges.add_region(span, stamp)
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

    /// Forgets the chunks at `primary`, and adds every place where they are mapped to `discards`.
    pub fn remove_chunks(&mut self, primary: Span, discards: &mut Discards) {
        self.chunks_mut().remove(primary);
        self.windows.hide(primary, discards);
        discards.unmap.push(primary);
    }

    /// Names the first rule that is broken, if any is.
    pub fn check(&self) -> Result<(), &'static str> {
        let mut starts = self.ranges.all().into_iter().map(|range| self.ranges.span(range).start);
        if starts.any(|start| self.would_share_chunk(start)) {
            return Err("a block shares a large chunk");
        }
        let is_tagged_block = |it: RangeId| {
            self.ranges.is_tagged(it.owner) && self.ranges.usage(it) != Some(Use::Vector)
        };
        let is_shared = |pair: &[RangeId]| {
            let edge = self.ranges.span(pair[1]).start;
            pair[0].owner != pair[1].owner
                && pair.iter().any(|&it| is_tagged_block(it))
                && self.chunks.around(edge).start != edge
        };
        if self.ranges.all().windows(2).any(is_shared) {
            return Err("a tag shares a chunk");
        }
        self.ranges.check()
    }
}
