//! Decides how a request is served: a request in, a decision out.

use super::history::History;
use super::search::{Obstacle, Request, Site, Stitch};
use crate::placement::ranges::{Piece, Use};
use crate::placement::space::{AddressSpace, Place, Spot};
use crate::placement::stamp::{Owner, Stamp};
use crate::span::{Span, round_down, round_up};
use crate::tuning::{
    ASIDE_SHARE, GROWTH_SLACK, MAX_SLIDE, MIN_SLAB_GROWTHS, MIN_WINDOW_BYTES, QUICK_EVICTION,
    SEARCH_DEPTH, SLAB_SLACK, WINDOW_BYTES_PER_HELD,
};

/// How far an attempt may go.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    /// Hold no more memory, and make no new window.
    Mapped,
    /// Hold no more memory.
    Held,
    /// Create memory as needed, after a search of bounded length.
    Normal,
    /// Search every free range, and create as little as will do.
    Exhaustive,
}

impl Effort {
    /// How many fruitless ranges a search may look at.
    pub fn depth(self) -> usize {
        if self == Self::Exhaustive { usize::MAX } else { SEARCH_DEPTH }
    }
}

/// What the policy needs to know beyond the address space.
#[derive(Clone, Copy)]
pub struct Situation<'a> {
    pub effort: Effort,
    /// The request is a graph's or a reservation's. Those get only granules, since a later split
    /// would need a fence to pass, and would let the memory go for a moment.
    pub is_private: bool,
    pub held: usize,
    /// How much more the pool may hold.
    pub room: usize,
    /// The stream leaves others their free memory, and so answers for its own alone.
    pub is_apart: bool,
    /// Whether a chunk that was freed with this stamp can be replaced without a long wait.
    pub can_split: &'a dyn Fn(Stamp) -> bool,
}

impl Situation<'_> {
    /// Whether to create `len` bytes that the request could do without.
    fn may_grow(&self, len: usize) -> bool {
        len <= self.room && self.effort < Effort::Exhaustive
    }
}

pub enum Decision {
    Fit(Piece),
    Reuse(Spot),
    Stitch(Stitch),
    Grow(Site),
    /// Replace this free chunk with smaller ones, and ask again.
    Split(Obstacle),
    /// Create this much free memory for that owner at the far end of the addresses, and ask again.
    GrowAside(Owner, usize),
    /// Release these free chunks, and ask again.
    Release(Piece),
    /// Give the stream a region of its own to grow in, and ask again.
    Separate,
    /// It takes more effort.
    NeedsEffort,
}

pub struct Policy {
    pub max_chunk: usize,
    can_remap: bool,
    pub history: History,
}

impl Policy {
    pub fn new(max_chunk: usize, can_remap: bool) -> Self {
        Self { max_chunk, can_remap, history: History::default() }
    }

    pub fn decide(&self, space: &AddressSpace, request: Request, now: Situation) -> Decision {
        let decision = match request.usage {
            // The slabs' own memory is shared by all that have no tag.
            Use::Slab if space.ranges.is_tagged(request.owner) => fit(space, request, now)
                .or_else(|| separate(space, request, now))
                .unwrap_or_else(|| Decision::Grow(space.site(request))),
            Use::Slab if self.can_remap => self.for_slab(space, request, now),
            Use::Block if self.can_remap => self.for_block(space, request, now),
            Use::Vector => stitch(space, request, now),
            _ => fit(space, request, now).unwrap_or_else(|| Decision::Grow(space.site(request))),
        };
        let least = match &decision {
            // Another stream may have left a hole that fits better, which the heap collects first.
            // Otherwise the blocks of streams that take turns get scattered over all the memory.
            Decision::Fit(it)
                if it.range.owner == Owner::ANYONE && self.history.is_stitching_costly() =>
            {
                Effort::Held
            }
            Decision::Stitch(stitch) if stitch.missing == 0 => Effort::Held,
            Decision::Stitch(_) | Decision::Grow(_) => Effort::Normal,
            Decision::GrowAside(..) | Decision::Release(_) | Decision::Separate => Effort::Normal,
            _ => Effort::Mapped,
        };
        if now.effort < least {
            return Decision::NeedsEffort;
        }
        let large =
            (now.is_private && self.can_remap).then(|| large_chunk_in(space, &decision)).flatten();
        large.and_then(|chunk| splitting(space, chunk, now)).unwrap_or(decision)
    }

    /// The first that is possible of: a hint, a granule for a medium block, a place that needs no
    /// split if the pool is coarse, a free range, an idle window, cheap growth, and a stitch.
    fn for_block(&self, space: &AddressSpace, request: Request, now: Situation) -> Decision {
        let again = |place: &Place| match *place {
            Place::Primary(start) => space.fit_at(request, start).map(Decision::Fit),
            Place::Window(id) => space.spot_in(request, id).map(Decision::Reuse),
        };
        let hints = space.hints(request.owner).of(space.hint_key(request));
        let grow =
            || separate(space, request, now).or_else(|| self.cheap_growth(space, request, now));
        // A split would make later blocks fit too, but the next trim undoes it.
        let without_split = || {
            let near = space.near_fit(request, MAX_SLIDE, now.effort.depth());
            near.map(Decision::Fit).or_else(grow)
        };
        let searches = self.history.is_coarse() && !space.is_medium(request);
        (hints.iter().find_map(again))
            .or_else(|| gather(space, request, now))
            .or_else(|| searches.then(without_split)?)
            .or_else(|| fit(space, request, now))
            .or_else(|| space.spot(request).map(Decision::Reuse))
            .or_else(grow)
            .unwrap_or_else(|| self.last_resort(space, request, now))
    }

    /// Growth, if the pool can afford to prefer that to a stitch.
    fn cheap_growth(
        &self,
        space: &AddressSpace,
        request: Request,
        now: Situation,
    ) -> Option<Decision> {
        let (site, own) = (space.site(request), space.ranges.totals(request.owner));
        let peak = |in_use: usize, peak: usize| peak.max(in_use + request.len);
        let (held, peak, cost) = if now.is_apart {
            (own.taken + own.free, peak(own.taken, own.peak), now.held)
        } else {
            let (in_use, most) = space.ranges.taken();
            (now.held, self.history.expected(peak(in_use, most)), peak(in_use, most))
        };
        let allowed = peak + peak / GROWTH_SLACK + self.history.earned(cost);
        (now.may_grow(site.lack) && held + site.lack <= allowed).then_some(Decision::Grow(site))
    }

    /// A stitch, unless that would take as much new memory as growth.
    fn last_resort(&self, space: &AddressSpace, request: Request, now: Situation) -> Decision {
        if now.effort == Effort::Mapped {
            return Decision::NeedsEffort;
        }
        let site = space.site(request);
        match self.make_way(space, request, now).unwrap_or_else(|| stitch(space, request, now)) {
            Decision::Stitch(it) if round_up(it.missing, space.chunks.granule()) >= site.lack => {
                Decision::Grow(site)
            }
            decision => decision,
        }
    }

    /// Blocks that outlive a huge neighbour stand in the way of the next, and a window for
    /// each of those is expensive. So they get a hole of their own, which best fit then prefers.
    fn make_way(&self, space: &AddressSpace, request: Request, now: Situation) -> Option<Decision> {
        let len = round_up(space.before_top(request.owner)?, space.chunks.granule());
        if now.is_private || !self.history.may_set_aside(len, request.len / ASIDE_SHARE) {
            return None;
        }
        if len <= now.room {
            return now.may_grow(len).then_some(Decision::GrowAside(request.owner, len));
        }
        let end = space.end_of_top(request.owner, len - now.room)?;
        let is_idle = (now.can_split)(space.ranges.stamp(end.range));
        (is_idle && now.effort < Effort::Exhaustive).then_some(Decision::Release(end))
    }

    /// Slabs outlive the blocks around them, and would cut up what those leave. So they have memory
    /// of their own, for as long as that costs little. One fits any granule, and is never stitched.
    fn for_slab(&self, space: &AddressSpace, request: Request, now: Situation) -> Decision {
        if let Some(Piece { range, span }) = space.best_fit(Owner::SLABS, request) {
            // That memory grows downwards.
            let start = round_down(space.ranges.span(range).end() - span.len, request.align);
            return Decision::Fit(Piece { range, span: Span { start, ..span } });
        }
        let len = round_up(request.len, space.chunks.granule());
        let peak = self.history.expected(space.ranges.taken().1);
        let is_cheap = now.held + len <= peak + (peak / SLAB_SLACK).max(MIN_SLAB_GROWTHS * len);
        let grow = || now.may_grow(len).then_some(Decision::GrowAside(Owner::SLABS, len));
        best_fit(space, Owner::ANYONE, request, now)
            .or_else(|| grow().filter(|_| is_cheap))
            .or_else(|| fit(space, request, now))
            .or_else(grow)
            .unwrap_or_else(|| Decision::Grow(space.site(request)))
    }

    /// How many bytes of idle windows to unmap before one of `len` bytes is added. A request unmaps
    /// no more than its own size, and less while there is room, as growth then ends stitching.
    pub fn eviction(&self, space: &AddressSpace, len: usize, held: usize, room: usize) -> usize {
        let bound = MIN_WINDOW_BYTES.max(WINDOW_BYTES_PER_HELD * held);
        let most = if room >= len { len.min(QUICK_EVICTION) } else { len };
        (space.windows.shown() + len).saturating_sub(bound).min(most)
    }
}

/// Growth for a medium block that has no free range with room for its hole. It takes one granule.
fn gather(space: &AddressSpace, request: Request, now: Situation) -> Option<Decision> {
    let grows = space.is_medium(request)
        && now.may_grow(space.chunks.granule())
        && space.first_fit(request).is_none();
    grows.then(|| {
        separate(space, request, now).unwrap_or_else(|| Decision::Grow(space.site(request)))
    })
}

/// A stream that keeps its memory apart gets a region before it grows. So does a tag, and whoever
/// would grow beside one: each turn at one top would leave part of a granule behind.
fn separate(space: &AddressSpace, request: Request, now: Situation) -> Option<Decision> {
    let owners = [request.owner, space.regions.first_owner()];
    let meets_tag = owners.into_iter().any(|it| space.ranges.is_tagged(it));
    let is_apart = now.is_apart || meets_tag && now.effort < Effort::Exhaustive;
    (is_apart && space.regions.could_separate(request.owner)).then_some(Decision::Separate)
}

/// One free range for the request, or the large chunk to split for that.
fn fit(space: &AddressSpace, request: Request, now: Situation) -> Option<Decision> {
    let mut lists = space.ranges.lists_for(request.owner);
    let best = lists.find_map(|list| best_fit(space, list, request, now));
    best.or_else(|| space.any_fit(request, now.effort.depth()).map(Decision::Fit))
}

fn best_fit(
    space: &AddressSpace,
    list: Owner,
    request: Request,
    now: Situation,
) -> Option<Decision> {
    let fit = space.best_fit(list, request)?;
    space.obstacle(fit).map_or(Some(Decision::Fit(fit)), |it| splitting(space, it, now))
}

/// Scattered free ranges for the request, or the large chunk to split for those.
fn stitch(space: &AddressSpace, request: Request, now: Situation) -> Decision {
    let can_split = |chunk: &Piece| (now.can_split)(space.ranges.stamp(chunk.range));
    let stitch = space.stitch(request, now.effort.depth(), can_split);
    stitch.obstacle.map_or(Decision::Stitch(stitch), Decision::Split)
}

/// A large chunk among the free memory that `decision` takes.
fn large_chunk_in(space: &AddressSpace, decision: &Decision) -> Option<Obstacle> {
    let pieces = match decision {
        Decision::Fit(piece) => std::slice::from_ref(piece),
        Decision::Reuse(Spot { pieces, .. }) | Decision::Stitch(Stitch { pieces, .. }) => pieces,
        Decision::Grow(site) => site.head.as_slice(),
        _ => &[],
    };
    pieces.iter().find_map(|&Piece { range, span }| {
        let granule = space.chunks.granule();
        let mut chunks =
            space.chunks.cover(span).tiles(granule).map(|it| space.chunks.around(it.start));
        let is_free_and_large =
            |it: &Span| it.len > granule && space.ranges.span(range).covers(*it);
        chunks
            .find(is_free_and_large)
            .map(|span| Obstacle { chunk: Piece { range, span }, edge: span.start })
    })
}

fn splitting(space: &AddressSpace, obstacle: Obstacle, now: Situation) -> Option<Decision> {
    (now.can_split)(space.ranges.stamp(obstacle.chunk.range)).then_some(Decision::Split(obstacle))
}
