//! Chooses scattered free ranges whose chunks, mapped side by side, make one block.
//!
//! A chunk maps whole or not at all, so the pieces in the middle are whole chunks. Only the first
//! piece may start inside a chunk, and only the last may end inside one.

use super::{RangeId, Span, round_up};

/// Part of a free range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece<Id = RangeId> {
    pub range: Id,
    pub span: Span,
}

/// A free range, as its whole chunks and the usable bytes on either side of them.
#[derive(Clone, Copy)]
struct Candidate<Id> {
    range: Id,
    lead: usize,
    whole: Span,
    trail: usize,
}

/// Gathers free ranges until they are enough for a block.
pub struct Stitch<Id = RangeId> {
    len: usize,
    align: usize,
    granule: usize,
    first: Option<Candidate<Id>>,
    middle: Vec<Candidate<Id>>,
    last: Option<Candidate<Id>>,
    whole_bytes: usize,
}

impl<Id: Copy> Stitch<Id> {
    pub fn new(len: usize, align: usize, granule: usize) -> Self {
        Self { len, align, granule, first: None, middle: Vec::new(), last: None, whole_bytes: 0 }
    }

    /// Offers a free range, with the stretch from its first chunk boundary to its last.
    pub fn offer(&mut self, range: Id, span: Span, whole: Span) {
        // A second mapping keeps an address's place in its granule, and nothing more.
        let keeps_alignment = self.align <= self.granule;
        let lead = if keeps_alignment { whole.start - round_up(span.start, self.align) } else { 0 };
        let offered = Candidate { range, lead, whole, trail: span.end() - whole.end() };
        let lead_gain = offered.lead.saturating_sub(self.lead());
        let trail_gain = offered.trail.saturating_sub(self.trail());
        let displaced = match (lead_gain, trail_gain) {
            (0, 0) => Some(offered),
            _ if lead_gain >= trail_gain => self.first.replace(offered),
            _ => self.last.replace(offered),
        };
        self.middle.extend(displaced.filter(|candidate| candidate.whole.len > 0));
        self.whole_bytes += whole.len;
    }

    /// The new memory that must be added to what was offered, in whole granules.
    pub fn missing(&self) -> usize {
        let found = self.lead() + self.whole_bytes + self.trail();
        round_up(self.len.saturating_sub(found), self.granule)
    }

    /// The pieces in order, exactly as long as the block. `new` supplies the missing bytes.
    pub fn pieces(&self, new: Option<Piece<Id>>) -> Vec<Piece<Id>> {
        let piece = |candidate: &Candidate<Id>, lead, trail| Piece {
            range: candidate.range,
            span: Span::between(candidate.whole.start - lead, candidate.whole.end() + trail),
        };
        let mut left = self.len;
        (self.first.iter().map(|first| piece(first, first.lead, 0)))
            .chain(new)
            .chain(self.middle.iter().map(|middle| piece(middle, 0, 0)))
            .chain(self.last.iter().map(|last| piece(last, 0, last.trail)))
            .map_while(|mut piece| {
                piece.span.len = piece.span.len.min(left);
                left -= piece.span.len;
                (piece.span.len > 0).then_some(piece)
            })
            .collect()
    }

    fn lead(&self) -> usize {
        self.first.map_or(0, |first| first.lead)
    }

    fn trail(&self) -> usize {
        self.last.map_or(0, |last| last.trail)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Chunks of 8 and granules of 2. Each free range is `(start, end)`.
    fn offered(len: usize, align: usize, free: &[(usize, usize)]) -> Stitch<()> {
        let mut stitch = Stitch::new(len, align, 2);
        for &(start, end) in free {
            stitch.offer(
                (),
                Span::between(start, end),
                Span::between(round_up(start, 8), end & !7),
            );
        }
        stitch
    }

    fn bounds(pieces: Vec<Piece<()>>) -> Vec<(usize, usize)> {
        pieces.iter().map(|piece| (piece.span.start, piece.span.end())).collect()
    }

    #[test]
    fn the_largest_partial_chunks_go_to_the_ends() {
        let stitch = offered(36, 1, &[(7, 17), (32, 47), (49, 64)]);
        assert_eq!(stitch.missing(), 0);
        assert_eq!(bounds(stitch.pieces(None)), [(49, 64), (8, 16), (32, 45)]);
    }

    #[test]
    fn new_memory_fills_the_shortfall_in_granules() {
        let stitch = offered(14, 1, &[(8, 19)]);
        assert_eq!(stitch.missing(), 4);
        let new = Piece { range: (), span: Span::between(100, 104) };
        assert_eq!(bounds(stitch.pieces(Some(new))), [(100, 104), (8, 18)]);
    }

    #[test]
    fn alignment_trims_the_first_piece() {
        assert_eq!(bounds(offered(12, 2, &[(3, 16)]).pieces(None)), [(4, 16)]);
        assert_eq!(offered(12, 4, &[(3, 16)]).missing(), 4);
    }
}
