//! Stretches of addresses.

/// Every range starts and ends on a multiple of this, the alignment that `cuMemAlloc` promises.
pub(crate) const UNIT: usize = 256;

/// Large blocks and slabs keep to this, which PyTorch and CuPy expect, unless a reservation pays.
pub(crate) const WIDE_UNIT: usize = 512;

/// No range is longer: the whole of a 64-bit process's address space.
pub(crate) const MAX_LEN: usize = 1 << 47;

/// A stretch of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

    /// Pieces of `len` bytes in a row, of which the last may be shorter.
    pub fn tiles(self, len: usize) -> impl Iterator<Item = Self> {
        (self.start..self.end()).step_by(len).map(move |start| Self { start, len }.intersect(self))
    }

    /// The same offsets, counted from `to` in place of `from`.
    pub fn moved(self, from: usize, to: usize) -> Self {
        Self { start: to + (self.start - from), ..self }
    }

    /// Each of `spans`, with its place when they are laid side by side from `start`.
    pub fn row(spans: &[Self], mut start: usize) -> impl Iterator<Item = (Self, Self)> {
        spans.iter().map(move |&span| {
            start += span.len;
            (span, Self { start: start - span.len, ..span })
        })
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
