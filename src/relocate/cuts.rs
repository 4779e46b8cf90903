//! Where to cut the large chunks that blocks share. Only a pool that may compact has such chunks.

use crate::placement::{AddressSpace, Piece};
use crate::span::{Span, round_down, round_up};

/// The edges of ranges that lie inside a large chunk, in order.
pub(super) fn shared_edges(space: &AddressSpace) -> Vec<usize> {
    let edges = space.ranges.all().into_iter().map(|it| space.ranges.span(it).start);
    edges.filter(|&edge| space.chunks.is_inside_large(edge)).collect()
}

/// `primary`, cut at the granules around each of `edges`, without `holes`. Both are in order.
pub(super) fn kept_parts(
    primary: Span,
    edges: &[usize],
    holes: &[Piece],
    granule: usize,
) -> Vec<Span> {
    let inside = &edges[edges.partition_point(|&edge| edge < primary.start)..];
    let inside = inside.iter().take_while(|&&edge| edge < primary.end());
    let cuts = inside.flat_map(|&edge| [round_down(edge, granule), round_up(edge, granule)]);
    let mut cuts: Vec<_> = cuts.chain([primary.start, primary.end()]).collect();
    cuts.sort_unstable();
    let is_free = |part: &Span| {
        let next = holes.partition_point(|hole| hole.span.end() <= part.start);
        holes.get(next).is_some_and(|hole| hole.span.covers(*part))
    };
    let parts = cuts.windows(2).map(|pair| Span::between(pair[0], pair[1]));
    parts.filter(|part| part.len > 0 && !is_free(part)).collect()
}
