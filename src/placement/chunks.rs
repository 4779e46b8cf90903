//! Where chunks begin and end, at their home addresses.

use fixedbitset::FixedBitSet;

use super::span::{Span, round_down};

#[derive(Clone)]
struct Region {
    span: Span,
    /// Two bits for each granule, for its start and for the rest: that lies inside a large chunk.
    inside: FixedBitSet,
}

/// Counts every granule as a chunk of its own until told otherwise.
#[derive(Clone)]
pub struct Chunks {
    granule: usize,
    /// In address order.
    regions: Vec<Region>,
}

impl Chunks {
    pub fn new(granule: usize) -> Self {
        Self { granule, regions: Vec::new() }
    }

    pub fn granule(&self) -> usize {
        self.granule
    }

    pub fn add_region(&mut self, span: Span) {
        let inside = FixedBitSet::with_capacity(2 * (span.len / self.granule));
        let place = self.regions.partition_point(|region| region.span.start < span.start);
        self.regions.insert(place, Region { span, inside });
    }

    pub fn remove_region(&mut self, span: Span) {
        self.regions.retain(|region| region.span != span);
    }

    pub fn add(&mut self, chunks: &[Span]) {
        chunks.iter().for_each(|&chunk| self.set(chunk, true));
    }

    /// Notes that the chunks in `span` are gone.
    pub fn remove(&mut self, span: Span) {
        self.set(span, false);
    }

    /// Whether a block that began or ended at `edge` would share a chunk of several granules.
    #[inline(always)]
    pub fn is_inside_large(&self, edge: usize) -> bool {
        let region = &self.regions[self.region_of(edge)];
        let (offset, shift) = (edge - region.span.start, self.granule.trailing_zeros());
        region.inside.contains((offset >> shift) + ((offset + self.granule - 1) >> shift))
    }

    /// The chunk that has the byte at `address`.
    pub fn around(&self, address: usize) -> Span {
        let base = self.regions[self.region_of(address)].span.start;
        let mut start = base + round_down(address - base, self.granule);
        while self.is_inside_large(start) {
            start -= self.granule;
        }
        Span::between(start, self.end_of(address))
    }

    /// Where the chunk that has the byte at `address` ends.
    pub fn end_of(&self, address: usize) -> usize {
        const BITS: usize = usize::BITS as usize;
        let region = &self.regions[self.region_of(address)];
        let mut bit = 2 * ((address - region.span.start) / self.granule + 1);
        while let Some(word) = region.inside.as_slice().get(bit / BITS)
            && let run @ 1.. = (word >> (bit % BITS)).trailing_ones()
        {
            bit += run as usize;
        }
        region.span.start + bit / 2 * self.granule
    }

    /// `span`, widened to whole chunks.
    pub fn cover(&self, span: Span) -> Span {
        Span::between(self.around(span.start).start, self.around(span.end() - 1).end())
    }

    /// From the first chunk boundary in `span` to the last, its own ends included. `None` if it
    /// lies inside one chunk.
    pub fn whole(&self, span: Span) -> Option<Span> {
        let (first, last) = (self.around(span.start), self.around(span.end() - 1));
        let start = if first.start == span.start { span.start } else { first.end() };
        let end = if last.end() == span.end() { span.end() } else { last.start };
        (start <= end).then(|| Span::between(start, end))
    }

    fn set(&mut self, span: Span, is_inside: bool) {
        let index = self.region_of(span.start);
        let region = &mut self.regions[index];
        let [first, end] =
            [span.start, span.end()].map(|at| 2 * ((at - region.span.start) / self.granule));
        region.inside.set_range(first + 1..end, is_inside && span.len > self.granule);
    }

    #[inline(always)]
    fn region_of(&self, address: usize) -> usize {
        // A pool has one region or very few, unless it is managed. That one has no use for this
        // on its warm path.
        self.regions.iter().rposition(|region| region.span.start <= address).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Granules of 2, with one large chunk from 104 to 112.
    fn chunks() -> Chunks {
        let mut chunks = Chunks::new(2);
        [(120, 130), (100, 120)].iter().for_each(|&(a, b)| chunks.add_region(Span::between(a, b)));
        chunks.add(&[Span::between(104, 112)]);
        chunks
    }

    #[test]
    fn only_edges_strictly_inside_a_large_chunk_share_it() {
        let chunks = chunks();
        let inside: Vec<_> = (100..=130).filter(|&edge| chunks.is_inside_large(edge)).collect();
        assert_eq!(inside, (105..112).collect::<Vec<_>>());
    }

    #[test]
    fn spans_narrow_and_widen_to_chunk_boundaries() {
        let (chunks, span) = (chunks(), Span::between);
        assert_eq!(chunks.whole(span(101, 111)), Some(span(102, 104)));
        assert_eq!(chunks.whole(span(105, 111)), None);
        assert_eq!(chunks.cover(span(107, 119)), span(104, 120));
    }

    #[test]
    fn a_chunk_of_many_granules_ends_where_the_next_begins() {
        let (mut chunks, span) = (Chunks::new(2), Span::between);
        chunks.add_region(span(0, 384));
        chunks.add(&[span(2, 64), span(64, 250), span(250, 384)]);
        let ends = [1, 2, 63, 64, 249, 250].map(|address| chunks.end_of(address));
        assert_eq!(ends, [2, 64, 64, 250, 250, 384]);
    }
}
