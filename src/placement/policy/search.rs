//! The four places where a block could go: one free range, a window, a new stitch, new memory.
//!
//! These searches of the address space only find places. `decide` chooses among them.

use crate::placement::ranges::{LEFT, Piece, RangeId, Use, medium};
use crate::placement::space::{AddressSpace, HintKey, Spot, WindowId};
use crate::placement::stamp::Owner;
use crate::span::{MAX_LEN, Span, UNIT, round_down, round_up};
use crate::tuning::{WINDOW_SEARCH_RANGES, WINDOW_SEARCH_WINDOWS};

#[derive(Clone, Copy)]
pub struct Request {
    pub owner: Owner,
    /// A multiple of [`UNIT`], and not 0.
    pub len: usize,
    /// A power of two, and at least [`UNIT`].
    pub align: usize,
    pub usage: Use,
}

/// A free large chunk that a block would begin or end in.
#[derive(Clone, Copy)]
pub struct Obstacle {
    pub chunk: Piece,
    /// Where the block would.
    pub edge: usize,
}

/// Free memory whose chunks, mapped side by side, make most or all of a block.
///
/// A chunk maps whole or not at all, so only the first piece may start inside one, and only a
/// piece that completes the block may end inside one.
#[derive(Default)]
pub struct Stitch {
    pub pieces: Vec<Piece>,
    /// The bytes that new memory must supply, after the pieces.
    pub missing: usize,
    /// The first large chunk that was passed over because the block would have ended inside it,
    /// and that can be split.
    pub obstacle: Option<Obstacle>,
}

/// Where a block could lie in one piece, if vacant addresses were given memory.
#[derive(Clone, Copy)]
pub struct Site {
    /// The vacant range, and the block's address. `None` if it takes a new region.
    pub place: Option<(RangeId, usize)>,
    /// The part of the block that is free memory already.
    pub head: Option<Piece>,
    /// The new memory that it takes, in whole granules.
    pub lack: usize,
}

impl AddressSpace {
    /// About the shortest of `list`'s free ranges that has room, large chunks notwithstanding.
    pub fn best_fit(&self, list: Owner, request: Request) -> Option<Piece> {
        let best = |least| {
            let range = self.ranges.best_fit(list, least)?;
            let rest = Span::between(self.start_in(range, request), self.ranges.span(range).end());
            Some(Piece { range, span: rest.fit(request.len, request.align)? })
        };
        best(request.len).or_else(|| best((request.len + request.align - UNIT).min(MAX_LEN)))
    }

    /// The best fit of the first list that has one, among those that the request may use.
    pub fn first_fit(&self, request: Request) -> Option<Piece> {
        self.ranges.lists_for(request.owner).find_map(|list| self.best_fit(list, request))
    }

    pub fn is_medium(&self, request: Request) -> bool {
        request.usage == Use::Block && request.len <= self.ranges.medium(request.owner)
    }

    /// Where the block would start in a free range, alignment aside.
    fn start_in(&self, range: RangeId, request: Request) -> usize {
        let (span, granule) = (self.ranges.span(range), self.chunks.granule());
        let leaves_hole = self.is_medium(request) && {
            let before = self.ranges.neighbour(range, LEFT, request.owner);
            let before = before.map_or(0, |it| self.ranges.span(it).len);
            medium::leaves_hole(before, span, self.ranges.is_top(range), granule)
        };
        let front = Span { len: request.len, ..span };
        if leaves_hole { medium::after_hole(front, granule).start } else { front.start }
    }

    pub fn obstacle(&self, Piece { range, span }: Piece) -> Option<Obstacle> {
        let edge =
            [span.start, span.end()].into_iter().find(|&edge| self.would_share_chunk(edge))?;
        Some(Obstacle { chunk: Piece { range, span: self.chunks.around(edge) }, edge })
    }

    /// The best fit if it splits no chunk. Otherwise a place that splits none, in one of the `depth`
    /// shortest ranges with room, and at most `near` from its start.
    pub fn near_fit(&self, request: Request, near: usize, depth: usize) -> Option<Piece> {
        let slide = |Piece { range, span }| {
            let front = Span { len: span.len.min(near + request.len), ..span };
            Some(Piece { range, span: self.slide(front, request)? })
        };
        self.ranges.lists_for(request.owner).find_map(|list| {
            let best = self.best_fit(list, request)?;
            let others = || self.ranges.shortest(list, request.len).take(depth).find_map(slide);
            self.obstacle(best).map_or(Some(best), |_| others())
        })
    }

    /// A place in any of the `depth` longest ranges where the block splits no chunk.
    pub fn any_fit(&self, request: Request, depth: usize) -> Option<Piece> {
        let long = self.usable(request.owner, request.len);
        long.take(depth).find_map(|it| Some(Piece { span: self.slide(it.span, request)?, ..it }))
    }

    /// The block at `start`, if that is free and splits no chunk.
    pub fn fit_at(&self, request: Request, start: usize) -> Option<Piece> {
        let span = Span { start, len: request.len };
        let mut free = self.usable(request.owner, span.len);
        let fit = Piece { span, ..free.find(|it| it.span.covers(span))? };
        (start.is_multiple_of(request.align) && self.obstacle(fit).is_none()).then_some(fit)
    }

    /// A place in an idle window.
    pub fn spot(&self, request: Request) -> Option<Spot> {
        self.spot_among(
            request,
            self.windows.idle(request.len).take(WINDOW_SEARCH_WINDOWS),
            WINDOW_SEARCH_RANGES,
        )
    }

    /// A place in this window, which was made of the longest ranges of its time.
    pub fn spot_in(&self, request: Request, window: WindowId) -> Option<Spot> {
        self.spot_among(
            request,
            [window].into_iter(),
            WINDOW_SEARCH_RANGES + self.windows.pieces(window),
        )
    }

    fn spot_among(
        &self,
        request: Request,
        windows: impl Iterator<Item = WindowId>,
        depth: usize,
    ) -> Option<Spot> {
        let mut windows = windows.peekable();
        windows.peek()?;
        let shares_none = |pieces: &[Piece]| pieces.iter().all(|&it| self.obstacle(it).is_none());
        let free = self.free_by_address(request.owner, depth);
        self.windows.find(windows, &free, (request.len, request.align), shares_none)
    }

    /// The `depth` longest free ranges that `owner` may use, in address order.
    pub fn free_by_address(&self, owner: Owner, depth: usize) -> Vec<Piece> {
        let free = self.usable(owner, self.chunks.granule()).take(depth);
        let mut free: Vec<_> = free.collect();
        free.sort_unstable_by_key(|piece| piece.span.start);
        free
    }

    /// Gathers the longest free ranges, and gives up after `depth` that add nothing.
    pub fn stitch(
        &self,
        request: Request,
        mut depth: usize,
        can_split: impl Fn(&Piece) -> bool,
    ) -> Stitch {
        let granule = self.chunks.granule();
        // A vector grows and shrinks by whole chunks, whatever the rule for blocks.
        let is_vector = request.usage == Use::Vector;
        let mut stitch = Stitch { missing: request.len, ..Stitch::default() };
        for Piece { range, span } in self.usable(request.owner, granule) {
            if stitch.missing == 0 || depth == 0 {
                break;
            }
            let Some(whole) = self.chunks.whole(span) else {
                depth -= 1;
                continue;
            };
            // A second mapping keeps an address's place in its granule, and nothing more.
            let aligned = round_up(span.start, request.align);
            let may_lead = stitch.pieces.is_empty() && request.align <= granule && !is_vector;
            let is_lead = may_lead && aligned < whole.start && !self.would_share_chunk(aligned);
            let start = if is_lead { aligned } else { whole.start };
            let mut end = start + stitch.missing;
            if end > span.end() {
                end = whole.end();
            } else if self.would_share_chunk(end) || is_vector && self.chunks.is_inside_large(end) {
                let chunk = Piece { range, span: self.chunks.around(end) };
                if stitch.obstacle.is_none() && span.covers(chunk.span) && can_split(&chunk) {
                    stitch.obstacle = Some(Obstacle { chunk, edge: end });
                }
                end = chunk.span.start;
            }
            if end > start {
                stitch.pieces.push(Piece { range, span: Span::between(start, end) });
                stitch.missing -= end - start;
            } else {
                depth -= 1;
            }
        }
        stitch
    }

    /// What the request's hints are filed under.
    pub fn hint_key(&self, request: Request) -> HintKey {
        let fit = self.first_fit(request);
        let start = fit.map(|fit| fit.span.start).or_else(|| Some(self.at_top(request)?.1));
        let first_choice = Span { start: start.unwrap_or(0), len: request.len };
        HintKey { first_choice, in_use: self.ranges.outside_slabs(request.owner) }
    }

    /// The vacant addresses where `owner` grows: a wide stretch in its region, or else the longest.
    /// The holes of a trim stay empty, as filling one would change where later blocks land.
    pub fn gap(&self, owner: Owner) -> Option<RangeId> {
        let region = self.regions.of(owner);
        let own = self.ranges.wide_gaps().find(|gap| region.is_some_and(|it| it.covers(gap.span)));
        own.map(|gap| gap.range).or_else(|| self.ranges.largest(Owner::VACANT).next())
    }

    pub fn site(&self, request: Request) -> Site {
        let granule = self.chunks.granule();
        let site = self.at_top(request).and_then(|(gap, top)| {
            let vacant = self.ranges.span(gap);
            // However much is free before, the block ends in the new memory.
            let from = top.max((vacant.start + UNIT).saturating_sub(request.len));
            let block = self.slide(Span::between(from, vacant.end()), request)?;
            let lack =
                round_up(block.end(), granule) - round_down(block.start, granule).max(vacant.start);
            let span = Span::between(block.start, vacant.start);
            let before = self.before(gap, request.owner).filter(|_| span.len > 0);
            let head = before.map(|range| Piece { range, span });
            Some(Site { place: Some((gap, block.start)), head, lack })
        });
        site.unwrap_or(Site { place: None, head: None, lack: round_up(request.len, granule) })
    }

    /// The bytes between `owner`'s longest hole and the top, if there are any.
    pub fn before_top(&self, owner: Owner) -> Option<usize> {
        let gap = self.gap(owner)?;
        let top = self.ranges.span(self.before(gap, owner).unwrap_or(gap)).start;
        let hole = self.usable(owner, self.chunks.granule()).find(|it| it.span.start != top)?;
        (hole.span.end() < top).then(|| top - hole.span.end())
    }

    /// The last whole chunks of the top, if it has `len` bytes of them.
    pub fn end_of_top(&self, owner: Owner, len: usize) -> Option<Piece> {
        let range = self.before(self.gap(owner)?, owner)?;
        let top = self.chunks.whole(self.ranges.span(range)).filter(|it| it.len >= len)?;
        let start = self.chunks.around(top.end() - len).start;
        Some(Piece { range, span: Span::between(start, top.end()) })
    }

    /// The [`gap`](Self::gap), and where the block would start if all of that were free memory.
    fn at_top(&self, request: Request) -> Option<(RangeId, usize)> {
        let gap = self.gap(request.owner)?;
        Some((gap, self.start_in(self.before(gap, request.owner).unwrap_or(gap), request)))
    }

    /// The free range that ends at `gap`, if `owner` may use it.
    fn before(&self, gap: RangeId, owner: Owner) -> Option<RangeId> {
        self.ranges.lists_for(owner).find_map(|it| self.ranges.free_neighbour(gap, LEFT, it))
    }

    /// The first place in `span` where neither of the block's edges splits a chunk.
    fn slide(&self, mut span: Span, request: Request) -> Option<Span> {
        loop {
            let block = span.fit(request.len, request.align)?;
            if !self.would_share_chunk(block.start) && !self.would_share_chunk(block.end()) {
                return Some(block);
            }
            span =
                Span::between(self.chunks.next_place(block, span.end() - block.len)?, span.end());
        }
    }

    /// The free ranges of `least` bytes or more that `owner` may use, its own and the
    /// longest first.
    fn usable(&self, owner: Owner, least: usize) -> impl Iterator<Item = Piece> {
        self.ranges.lists_for(owner).flat_map(move |list| self.ranges.at_least(list, least))
    }
}
