//! What lies at each of the heap's addresses.

use crate::heap::Heap;
use crate::placement::{Owner, RangeId, Use};
use crate::span::Span;

/// A stretch of a pool's memory with one use. See [`Pool::layout`](crate::Pool::layout).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// The primary address of this memory. A stitched block or a vector is handed out
    /// at another address, and shows here as its pieces.
    pub address: u64,
    /// Its length in bytes.
    pub len: usize,
    /// What it holds.
    pub kind: ExtentKind,
}

/// What an [`Extent`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ExtentKind {
    /// A large block, or a piece of one.
    Block,
    /// Small blocks of one size.
    Slab,
    /// A chunk of a vector.
    Vector,
    /// Nothing.
    Free,
}

pub(crate) fn layout(heap: &Heap) -> Vec<Extent> {
    let extent = |range| {
        let Span { start, len } = heap.space.ranges.span(range);
        let kind = match heap.space.ranges.usage(range) {
            Some(Use::Block) => ExtentKind::Block,
            Some(Use::Slab) => ExtentKind::Slab,
            Some(Use::Vector) => ExtentKind::Vector,
            Some(Use::Pending) | None => ExtentKind::Free,
        };
        Extent { address: start as u64, len, kind }
    };
    backed(heap).into_iter().map(extent).collect()
}

/// The ranges that surely have memory behind them, by address.
pub(super) fn backed(heap: &Heap) -> Vec<RangeId> {
    let ranges = &heap.space.ranges;
    let mut all = ranges.all();
    all.retain(|&it| {
        ranges.usage(it).map_or(it.owner != Owner::VACANT, |usage| usage != Use::Pending)
    });
    all
}
