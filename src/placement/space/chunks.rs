//! Where chunks begin and end, at their primary addresses.

use fixedbitset::FixedBitSet;

use crate::span::{Span, round_down};

#[derive(Clone)]
struct Region {
    span: Span,
    /// Two bits for each granule, for its start and for the rest: that lies inside a large chunk.
    inside: FixedBitSet,
}

const WORD: usize = usize::BITS as usize;

impl Region {
    /// A word of `inside`, from any bit on.
    fn word_at(&self, bit: usize) -> usize {
        let word = |index| self.inside.as_slice().get(index).map_or(0, |&it| it as u128);
        ((word(bit / WORD + 1) << WORD | word(bit / WORD)) >> (bit % WORD)) as usize
    }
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
        region.inside.contains(self.bit_of(edge - region.span.start))
    }

    /// The chunk that has the byte at `address`.
    pub fn around(&self, address: usize) -> Span {
        let base = self.regions[self.region_of(address)].span.start;
        let mut start = base + round_down(address - base, self.granule);
        let mut end = start + self.granule;
        while self.is_inside_large(start) {
            start -= self.granule;
        }
        while self.is_inside_large(end) {
            end += self.granule;
        }
        Span::between(start, end)
    }

    /// The next address after the start of `block`, where a block of its length has an edge between
    /// two granules and neither inside a large chunk. The search ends at about `last`.
    pub fn next_place(&self, block: Span, last: usize) -> Option<usize> {
        let region = &self.regions[self.region_of(block.start)];
        let [first, end] = [block.start, last].map(|at| self.bit_of(at - region.span.start));
        let (length, rest) = (self.bit_of(block.len), block.len & (self.granule - 1));
        // An even bit is the start of a granule. From an odd one, the block ends with a granule.
        let address =
            |bit: usize| region.span.start + bit.div_ceil(2) * self.granule - bit % 2 * rest;
        (first..=end).step_by(WORD).find_map(|bit| {
            let mut places = !(region.word_at(bit) | region.word_at(bit + length));
            while places != 0 {
                let place = address(bit + places.trailing_zeros() as usize);
                if place > block.start {
                    return Some(place);
                }
                places &= places - 1;
            }
            None
        })
    }

    /// The place in [`Region::inside`] for an edge that is `offset` bytes into its region.
    #[inline(always)]
    fn bit_of(&self, offset: usize) -> usize {
        let shift = self.granule.trailing_zeros();
        (offset >> shift) + ((offset + self.granule - 1) >> shift)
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
    fn the_next_place_is_the_one_that_trying_each_address_finds() {
        let (mut chunks, mut random) = (Chunks::new(4), fastrand::Rng::with_seed(1));
        chunks.add_region(Span::between(400, 2400));
        let mut start = 400;
        while start < 2000 {
            let len = 4 * if random.bool() { 1 } else { random.usize(2..50) };
            chunks.add(&[Span { start, len }]);
            start += len;
        }
        for _ in 0..2000 {
            let block = Span { start: random.usize(400..1500), len: random.usize(1..300) };
            let suits = |&start: &usize| {
                let edges = [start, start + block.len];
                edges.iter().any(|it| it % 4 == 0)
                    && !edges.iter().any(|&it| chunks.is_inside_large(it))
            };
            assert_eq!(
                chunks.next_place(block, 2400),
                (block.start + 1..).find(suits),
                "{block:?}"
            );
        }
    }
}
