//! Moves free ranges from one owner's list to another's.

use super::state::AddressSpace;
use crate::placement::ranges::{LEFT, Piece, RIGHT, RangeId, Ranges, Use};
use crate::placement::stamp::{Epoch, Owner, Stamp};
use crate::span::Span;
use crate::tuning::MAX_SCRAPS;

impl Ranges {
    /// Gives `to` all that `from` freed up to an epoch.
    pub fn hand_over(&mut self, from: Owner, up_to: Epoch, to: Stamp) {
        let due = self.largest(from).filter(|&range| self.stamp(range).epoch <= up_to);
        for range in due.collect::<Vec<_>>() {
            self.restamp(range, to);
        }
    }

    /// Joins anyone's ranges to the neighbours that `owner` has, looking at up to `depth` of each.
    ///
    /// Only a miss does this. If every free did, one busy stream would soon own all idle memory.
    pub fn join_neighbours(&mut self, owner: Owner, depth: usize) {
        if self.totals(Owner::ANYONE).free == 0 || self.totals(owner).free == 0 {
            return;
        }
        let some = |owner| self.largest(owner).take(depth);
        let ranges = &*self;
        let beside = |range, owner| {
            [LEFT, RIGHT]
                .into_iter()
                .filter_map(move |side| ranges.free_neighbour(range, side, owner))
        };
        let mut bordering: Vec<RangeId> = (some(Owner::ANYONE))
            .filter(|&range| beside(range, owner).next().is_some())
            .chain(some(owner).flat_map(|range| beside(range, Owner::ANYONE)))
            .collect();
        bordering.sort_unstable_by_key(|&range| self.span(range).start);
        bordering.dedup();
        for range in bordering {
            self.restamp(range, Stamp { owner, epoch: 0 });
        }
    }
}

impl AddressSpace {
    /// Gives `owner` anyone's ranges if they are only a few scraps, such as a trim leaves. Taken one by
    /// one, they would make the iteration after a trim land differently from those that follow.
    pub fn claim_scraps(&mut self, owner: Owner) {
        let is_scrap = |range| self.ranges.span(range).len < 2 * self.chunks.granule();
        let mut anyones = self.ranges.largest(Owner::ANYONE);
        let is_first_miss = self.ranges.totals(owner).free == 0;
        let are_few_scraps = is_first_miss
            && anyones.by_ref().take(MAX_SCRAPS).all(is_scrap)
            && anyones.next().is_none();
        drop(anyones);
        if are_few_scraps {
            self.ranges.hand_over(Owner::ANYONE, 0, Stamp { owner, epoch: 0 });
        }
    }

    /// Gives `to` about `len` bytes of what `from` freed up to an epoch, the longest ranges first.
    /// Returns how much is still missing.
    pub fn hand_over_some(&mut self, from: Stamp, mut len: usize, to: Stamp) -> usize {
        for range in self.ranges.largest(from.owner).collect::<Vec<_>>() {
            if len > 0 && self.ranges.stamp(range).epoch <= from.epoch {
                let whole = self.ranges.span(range);
                let last = self.chunks.around(whole.start + len.min(whole.len) - 1);
                let span = Span::between(whole.start, last.end()).intersect(whole);
                let taken = self.ranges.take(Piece { range, span }, Use::Pending);
                self.ranges.free(taken, to);
                len = len.saturating_sub(span.len);
            }
        }
        len
    }

    /// Gives `to` all that `from` has free beyond `keep` bytes. The longest ranges stay.
    pub fn hand_over_excess(&mut self, from: Owner, mut keep: usize, to: Stamp) {
        for range in self.ranges.largest(from).collect::<Vec<_>>() {
            let whole = self.ranges.span(range);
            let cut = whole.start + keep.min(whole.len);
            let cut = if self.would_share_chunk(cut) { self.chunks.around(cut).end() } else { cut };
            keep = keep.saturating_sub(whole.len);
            if cut < whole.end() {
                let excess = Piece { range, span: Span::between(cut, whole.end()) };
                let taken = self.ranges.take(excess, Use::Pending);
                self.ranges.free(taken, to);
            }
        }
    }
}
