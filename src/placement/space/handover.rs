//! Moves free ranges from one owner's list to another's.
//!
//! Only whole chunks go to or from a tagged owner. So it shares no chunk, and all of its chunks can
//! sleep while others are in use.

use super::state::AddressSpace;
use crate::placement::ranges::{LEFT, Piece, RIGHT, RangeId};
use crate::placement::stamp::{Epoch, Owner, Stamp};
use crate::span::Span;
use crate::tuning::{MAX_REGIONS, MAX_SCRAPS};

impl AddressSpace {
    /// Gives `to` all that `from` freed up to an epoch.
    pub fn hand_over(&mut self, from: Owner, up_to: Epoch, to: Stamp) {
        let due: Vec<_> = self.movable(Stamp { owner: from, epoch: up_to }, to.owner).collect();
        due.into_iter().for_each(|piece| self.ranges.restamp(piece, to));
    }

    /// Gives `to` about `len` bytes of what `from` freed up to an epoch, the longest ranges first.
    /// Returns how much is still missing.
    pub fn hand_over_some(&mut self, from: Stamp, mut len: usize, to: Stamp) -> usize {
        while len > 0
            && let Some(Piece { range, span }) = { self.movable(from, to.owner).next() }
        {
            let last = self.chunks.around(span.start + len.min(span.len) - 1);
            let span = Span::between(span.start, last.end()).intersect(span);
            self.ranges.restamp(Piece { range, span }, to);
            len = len.saturating_sub(span.len);
        }
        len
    }

    /// As [`hand_over_some`](Self::hand_over_some), but `to` gets the far half of a long range.
    ///
    /// Each side can then go on filling its own half. If they took turns at the front, each turn
    /// would leave part of a granule that only its tag could use.
    pub fn share_out(&mut self, from: Stamp, len: usize, to: Stamp) -> usize {
        let Some(Piece { range, span }) = self.long_enough(from, len, to.owner) else {
            return self.hand_over_some(from, len, to);
        };
        let first = self.chunks.around(span.end() - len.max(span.len / 2));
        let span = Span::between(first.start, span.end()).intersect(span);
        self.ranges.restamp(Piece { range, span }, to);
        0
    }

    /// Gives `to` all that `from` has free beyond `keep` bytes. The longest ranges stay.
    pub fn hand_over_excess(&mut self, from: Owner, mut keep: usize, to: Stamp) {
        for range in self.ranges.largest(from).collect::<Vec<_>>() {
            let whole = self.ranges.span(range);
            let cut = whole.start + keep.min(whole.len);
            let cut = if self.would_share_chunk(cut) { self.chunks.around(cut).end() } else { cut };
            keep = keep.saturating_sub(whole.len);
            let excess = Piece { range, span: Span::between(cut, whole.end()) };
            self.part_for(excess, to.owner).inspect(|&piece| self.ranges.restamp(piece, to));
        }
    }

    /// Joins anyone's ranges to the neighbours that `owner` has, looking at up to `depth` of each.
    ///
    /// Only a miss does this. If every free did, one busy stream would soon own all idle memory.
    pub fn join_neighbours(&mut self, owner: Owner, depth: usize) {
        let ranges = &self.ranges;
        if ranges.totals(Owner::ANYONE).free == 0 || ranges.totals(owner).free == 0 {
            return;
        }
        let some = |owner| ranges.largest(owner).take(depth);
        let beside = |range, owner| {
            [LEFT, RIGHT]
                .into_iter()
                .filter_map(move |side| ranges.free_neighbour(range, side, owner))
        };
        let mut bordering: Vec<RangeId> = (some(Owner::ANYONE))
            .filter(|&range| beside(range, owner).next().is_some())
            .chain(some(owner).flat_map(|range| beside(range, Owner::ANYONE)))
            .collect();
        bordering.sort_unstable_by_key(|&range| ranges.span(range).start);
        bordering.dedup();
        for range in bordering {
            let piece = self.part_for(Piece { range, span: self.ranges.span(range) }, owner);
            piece.inspect(|&piece| self.ranges.restamp(piece, Stamp { owner, epoch: 0 }));
        }
    }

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
            self.hand_over(Owner::ANYONE, 0, Stamp { owner, epoch: 0 });
        }
    }

    /// Gives a tagged owner, which cannot use anyone's ranges as they are, whole chunks for a block
    /// of `len` bytes: in one range if there is one, or else what it lacks for a stitch. An owner
    /// that `keeps` its free memory gets no more than that.
    pub fn supply_tagged(&mut self, owner: Owner, len: usize, keeps: bool) {
        let has_fit = self.long_enough(Stamp::ANYONE, len, owner).is_some();
        let own = if has_fit { 0 } else { self.ranges.on_offer(owner) };
        let (len, to) = (len.saturating_sub(own), Stamp { owner, epoch: 0 });
        match keeps || !has_fit {
            true => self.hand_over_some(Stamp::ANYONE, len, to),
            false => self.share_out(Stamp::ANYONE, len, to),
        };
    }

    /// Tops come before the longest range, and there is at most one for each region.
    fn long_enough(&self, from: Stamp, len: usize, to: Owner) -> Option<Piece> {
        self.movable(from, to).take(MAX_REGIONS + 1).find(|it| it.span.len >= len)
    }

    /// What could go to `to` of the ranges that were freed by `from`, the longest first.
    fn movable(&self, from: Stamp, to: Owner) -> impl Iterator<Item = Piece> {
        let least = if self.has_tag(from.owner, to) { self.chunks.granule() } else { 0 };
        let is_due = move |it: &Piece| self.ranges.stamp(it.range).epoch <= from.epoch;
        let due = self.ranges.at_least(from.owner, least).filter(is_due);
        due.filter_map(move |piece| self.part_for(piece, to))
    }

    /// As much of some free memory as may go to `to`.
    fn part_for(&self, Piece { range, span }: Piece, to: Owner) -> Option<Piece> {
        let is_cut = span.len > 0 && self.has_tag(range.owner, to);
        let span = if is_cut { self.chunks.whole(span)? } else { span };
        (span.len > 0).then_some(Piece { range, span })
    }

    fn has_tag(&self, one: Owner, other: Owner) -> bool {
        self.ranges.is_tagged(one) || self.ranges.is_tagged(other)
    }
}
