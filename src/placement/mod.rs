//! Which addresses a block gets: plain arithmetic, with no driver and no `unsafe`.

#![forbid(unsafe_code)]

mod bins;
mod ranges;
mod row;
mod stitch;

pub(crate) use self::ranges::{Epoch, Owner, RangeId, Ranges, Tag, Use};
pub(crate) use self::row::find_in_row;
pub(crate) use self::stitch::{Piece, Stitch};

/// Every range starts and ends on a multiple of this, the alignment that `cuMemAlloc` promises.
pub(crate) const UNIT: usize = 256;

/// No range is longer: the whole of a 64-bit process's address space.
pub(crate) const MAX_LEN: usize = 1 << 47;

/// A stretch of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub start: usize,
    pub len: usize,
}

impl Span {
    /// From `start` up to `end`, and empty if `end` comes first.
    pub fn between(start: usize, end: usize) -> Self {
        Self { start, len: end.saturating_sub(start) }
    }

    #[inline]
    pub fn end(self) -> usize {
        self.start + self.len
    }

    pub fn contains(self, address: usize) -> bool {
        (self.start..self.end()).contains(&address)
    }

    pub fn covers(self, other: Self) -> bool {
        self.start <= other.start && other.end() <= self.end()
    }

    pub fn intersect(self, other: Self) -> Self {
        Self::between(self.start.max(other.start), self.end().min(other.end()))
    }

    /// The first `len` bytes here that start on a multiple of `align`, if there is room.
    #[inline]
    pub fn fit(self, len: usize, align: usize) -> Option<Self> {
        let found = Self { start: round_up(self.start, align), len };
        (found.end() <= self.end()).then_some(found)
    }
}

/// `step` is a power of two.
#[inline]
pub(crate) fn round_up(value: usize, step: usize) -> usize {
    (value + (step - 1)) & !(step - 1)
}

/// `step` is a power of two.
#[inline]
pub(crate) fn round_down(value: usize, step: usize) -> usize {
    value & !(step - 1)
}
