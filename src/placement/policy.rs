//! Decides how a request is served: a request in, a decision out.

use super::books::Books;
use super::history::{History, SLACK};
use super::list::Use;
use super::precedents::Place;
use super::ranges::Piece;
use super::search::{Obstacle, Request, Site, Stitch};
use super::span::{Span, round_down, round_up};
use super::tag::{Owner, Tag};
use super::windows::Spot;
use crate::bytes::{GIB, MIB};

/// Held may pass the peak in use by this fraction to keep slabs apart. It is a little more than
/// [`SLACK`], so that blocks cannot use it all up.
const SLAB_SLACK: usize = 56;

/// How far a thrifty pool moves a block along a free range to spare a break. Further would cut up
/// the long ranges that the largest blocks need.
const NEAR: usize = 256 * MIB;

/// The memory that is set aside for the blocks in a request's way is at most this fraction of it.
const ASIDE_SHARE: usize = 8;

/// Windows may show each held byte this many times, or `MIN_SHOWN` in all if that is more.
const SHOWN_PER_HELD: usize = 4;
const MIN_SHOWN: usize = 32 * GIB;

/// Unmapping this much in granules takes about 2 ms.
const QUICK_EVICTION: usize = 256 * MIB;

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
        if self == Self::Exhaustive { usize::MAX } else { 128 }
    }
}

/// What the policy needs to know beyond the books.
#[derive(Clone, Copy)]
pub struct Situation<'a> {
    pub effort: Effort,
    /// The request is a graph's or a reservation's. Those get only granules, since a later break
    /// would need a fence to pass, and would let the memory go for a moment.
    pub is_private: bool,
    pub held: usize,
    /// How much more the pool may hold.
    pub room: usize,
    /// The stream leaves others their free memory, and so answers for its own alone.
    pub is_apart: bool,
    /// Whether a chunk that was freed with this tag can be replaced without a long wait.
    pub can_break: &'a dyn Fn(Tag) -> bool,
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
    Break(Obstacle),
    /// Create this much free memory for that owner at the far end of the addresses, and ask again.
    GrowAside(Owner, usize),
    /// Release these free chunks, and ask again.
    Release(Piece),
    /// Give the stream a region of its own to grow in, and ask again.
    Separate,
    /// It takes more effort.
    Miss,
}

pub struct Policy {
    pub(super) max_chunk: usize,
    can_remap: bool,
    pub history: History,
}

impl Policy {
    pub fn new(max_chunk: usize, can_remap: bool) -> Self {
        Self { max_chunk, can_remap, history: History::default() }
    }

    pub fn decide(&self, books: &Books, request: Request, now: Situation) -> Decision {
        let decision = match request.usage {
            Use::Slab if self.can_remap => self.for_slab(books, request, now),
            Use::Block if self.can_remap => self.for_block(books, request, now),
            Use::Vector => stitch(books, request, now),
            _ => fit(books, request, now).unwrap_or_else(|| Decision::Grow(books.site(request))),
        };
        let least = match &decision {
            // Another stream may have left a hole that fits better, which the heap collects first.
            // Otherwise the blocks of streams that take turns get scattered over all the memory.
            Decision::Fit(it)
                if it.range.owner == Owner::ANYONE && self.history.is_stitching_dear() =>
            {
                Effort::Held
            }
            Decision::Stitch(stitch) if stitch.missing == 0 => Effort::Held,
            Decision::Stitch(_) | Decision::Grow(_) => Effort::Normal,
            Decision::GrowAside(..) | Decision::Release(_) | Decision::Separate => Effort::Normal,
            _ => Effort::Mapped,
        };
        if now.effort < least {
            return Decision::Miss;
        }
        let large =
            (now.is_private && self.can_remap).then(|| large_chunk_in(books, &decision)).flatten();
        large.and_then(|chunk| breaking(books, chunk, now)).unwrap_or(decision)
    }

    fn for_block(&self, books: &Books, request: Request, now: Situation) -> Decision {
        let again = |place: &Place| match *place {
            Place::Home(start) => books.fit_at(request, start).map(Decision::Fit),
            Place::Window(id) => books.spot_in(request, id).map(Decision::Reuse),
        };
        let precedents = books.precedents(request.owner).of(books.case(request));
        let grow =
            || separate(books, request, now).or_else(|| self.cheap_growth(books, request, now));
        // A break would make later blocks fit too, but the next trim undoes it.
        let without_break = || {
            let near = books.near_fit(request, NEAR, now.effort.depth());
            near.map(Decision::Fit).or_else(grow)
        };
        let searches = self.history.is_thrifty() && !books.is_modest(request);
        (precedents.iter().find_map(again))
            .or_else(|| gather(books, request, now))
            .or_else(|| searches.then(without_break)?)
            .or_else(|| fit(books, request, now))
            .or_else(|| books.spot(request).map(Decision::Reuse))
            .or_else(grow)
            .unwrap_or_else(|| self.last_resort(books, request, now))
    }

    /// Growth, if the pool can afford to prefer that to a stitch.
    fn cheap_growth(&self, books: &Books, request: Request, now: Situation) -> Option<Decision> {
        let (site, own) = (books.site(request), books.ranges.totals(request.owner));
        let peak = |in_use: usize, peak: usize| peak.max(in_use + request.len);
        let (held, peak, cost) = if now.is_apart {
            (own.taken + own.free, peak(own.taken, own.peak), now.held)
        } else {
            let (in_use, most) = books.ranges.taken();
            (now.held, self.history.expected(peak(in_use, most)), peak(in_use, most))
        };
        let allowed = peak + peak / SLACK + self.history.earned(cost);
        (now.may_grow(site.lack) && held + site.lack <= allowed).then_some(Decision::Grow(site))
    }

    /// A stitch, unless that would take as much new memory as growth.
    fn last_resort(&self, books: &Books, request: Request, now: Situation) -> Decision {
        if now.effort == Effort::Mapped {
            return Decision::Miss;
        }
        let site = books.site(request);
        match self.make_way(books, request, now).unwrap_or_else(|| stitch(books, request, now)) {
            Decision::Stitch(it) if round_up(it.missing, books.chunks.granule()) >= site.lack => {
                Decision::Grow(site)
            }
            decision => decision,
        }
    }

    /// Modest blocks that outlive a huge neighbour stand in the way of the next, and a window for
    /// each of those is dear. So they get a hole of their own, which best fit then prefers.
    fn make_way(&self, books: &Books, request: Request, now: Situation) -> Option<Decision> {
        let len = round_up(books.before_top(request.owner)?, books.chunks.granule());
        if now.is_private || !self.history.may_set_aside(len, request.len / ASIDE_SHARE) {
            return None;
        }
        if len <= now.room {
            return now.may_grow(len).then_some(Decision::GrowAside(request.owner, len));
        }
        let end = books.end_of_top(request.owner, len - now.room)?;
        let is_idle = (now.can_break)(books.ranges.tag(end.range));
        (is_idle && now.effort < Effort::Exhaustive).then_some(Decision::Release(end))
    }

    /// Slabs outlive the blocks around them, and would cut up what those leave. So they have memory
    /// of their own, for as long as that costs little. One fits any granule, and is never stitched.
    fn for_slab(&self, books: &Books, request: Request, now: Situation) -> Decision {
        if let Some(Piece { range, span }) = books.best_fit(Owner::SLABS, request) {
            // That memory grows downwards.
            let start = round_down(books.ranges.span(range).end() - span.len, request.align);
            return Decision::Fit(Piece { range, span: Span { start, ..span } });
        }
        let len = round_up(request.len, books.chunks.granule());
        let peak = self.history.expected(books.ranges.taken().1);
        let is_cheap = now.held + len <= peak + (peak / SLAB_SLACK).max(4 * len);
        let grow = || now.may_grow(len).then_some(Decision::GrowAside(Owner::SLABS, len));
        best_fit(books, Owner::ANYONE, request, now)
            .or_else(|| grow().filter(|_| is_cheap))
            .or_else(|| fit(books, request, now))
            .or_else(grow)
            .unwrap_or_else(|| Decision::Grow(books.site(request)))
    }

    /// How much of what windows show should go before `len` more bytes are added. A block pays for
    /// no more than its own size, and for less while there is room, as growth then ends stitching.
    pub fn eviction(&self, books: &Books, len: usize, held: usize, room: usize) -> usize {
        let bound = MIN_SHOWN.max(SHOWN_PER_HELD * held);
        let most = if room >= len { len.min(QUICK_EVICTION) } else { len };
        (books.windows.shown() + len).saturating_sub(bound).min(most)
    }
}

/// Growth for a modest block that has no free range with room for its hole. It takes one granule.
fn gather(books: &Books, request: Request, now: Situation) -> Option<Decision> {
    let lacks_room = |list| books.best_fit(list, request).is_none();
    let grows = books.is_modest(request)
        && now.may_grow(books.chunks.granule())
        && [request.owner, Owner::ANYONE].into_iter().all(lacks_room);
    grows.then(|| {
        separate(books, request, now).unwrap_or_else(|| Decision::Grow(books.site(request)))
    })
}

/// A stream that keeps its memory apart gets a region before it grows.
fn separate(books: &Books, request: Request, now: Situation) -> Option<Decision> {
    (now.is_apart && books.regions.could_separate(request.owner)).then_some(Decision::Separate)
}

/// One free range for the request, or the large chunk to break for that.
fn fit(books: &Books, request: Request, now: Situation) -> Option<Decision> {
    let mut lists = [request.owner, Owner::ANYONE].into_iter();
    let best = lists.find_map(|list| best_fit(books, list, request, now));
    best.or_else(|| books.any_fit(request, now.effort.depth()).map(Decision::Fit))
}

fn best_fit(books: &Books, list: Owner, request: Request, now: Situation) -> Option<Decision> {
    let fit = books.best_fit(list, request)?;
    books.obstacle(fit).map_or(Some(Decision::Fit(fit)), |it| breaking(books, it, now))
}

/// Scattered free ranges for the request, or the large chunk to break for those.
fn stitch(books: &Books, request: Request, now: Situation) -> Decision {
    let can_break = |chunk: &Piece| (now.can_break)(books.ranges.tag(chunk.range));
    let stitch = books.stitch(request, now.effort.depth(), can_break);
    stitch.obstacle.map_or(Decision::Stitch(stitch), Decision::Break)
}

/// A large chunk among the free memory that `decision` takes.
fn large_chunk_in(books: &Books, decision: &Decision) -> Option<Obstacle> {
    let pieces = match decision {
        Decision::Fit(piece) => std::slice::from_ref(piece),
        Decision::Reuse(Spot { pieces, .. }) | Decision::Stitch(Stitch { pieces, .. }) => pieces,
        Decision::Grow(site) => site.head.as_slice(),
        _ => &[],
    };
    pieces.iter().find_map(|&Piece { range, span }| {
        let granule = books.chunks.granule();
        let mut chunks =
            books.chunks.cover(span).tiles(granule).map(|it| books.chunks.around(it.start));
        let is_free_and_large =
            |it: &Span| it.len > granule && books.ranges.span(range).covers(*it);
        chunks
            .find(is_free_and_large)
            .map(|span| Obstacle { chunk: Piece { range, span }, edge: span.start })
    })
}

fn breaking(books: &Books, obstacle: Obstacle, now: Situation) -> Option<Decision> {
    (now.can_break)(books.ranges.tag(obstacle.chunk.range)).then_some(Decision::Break(obstacle))
}
