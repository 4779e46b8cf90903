//! Decides how a request is served, and how new memory is cut into chunks.
//!
//! A driver call costs the same for any chunk, so new memory comes in large chunks that end with
//! their block. A large chunk is *broken* into granules when a later block would end inside it.
//! Memory that is never cut another way, as weights are not, never pays for granules.

use super::books::Books;
use super::ranges::{Piece, Use};
use super::search::{Request, Site, Stitch};
use super::span::{Span, round_down, round_up};
use super::tag::{Owner, Tag};
use super::windows::Spot;
use crate::bytes::{GIB, MIB};

pub fn knob(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |it| it.parse().unwrap())
}

/// Held may pass the peak in use by this fraction to keep a block in one piece at home. A stitch
/// maps every chunk of the block, so a little memory buys many driver calls.
const SLACK: usize = 64;

/// Large chunks have this size, until a block would need more than `CHUNKS_IN_A_BLOCK` of them.
const USUAL_CHUNK: usize = 32 * MIB;
const CHUNKS_IN_A_BLOCK: usize = 32;

/// Streams compete once this fraction of the pool has been freed by others and is still in use.
const CONTENTION: usize = 8;

/// Windows may show each held byte this many times, or `MIN_SHOWN` in all if that is more.
const SHOWN_PER_HELD: usize = 4;
const MIN_SHOWN: usize = 32 * GIB;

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
    pub held: usize,
    /// How much more the pool may hold.
    pub room: usize,
    /// What other streams have freed, and their queued work still holds.
    pub freed_by_others: usize,
    /// Whether a chunk that was freed with this tag can be replaced without a long wait.
    pub can_break: &'a dyn Fn(Tag) -> bool,
}

pub enum Decision {
    Fit(Piece),
    Reuse(Spot),
    Stitch(Stitch),
    Grow(Site),
    /// Replace this free chunk with granules, and ask again.
    Break(Piece),
    /// It takes more effort.
    Miss,
}

pub struct Policy {
    max_chunk: usize,
    can_remap: bool,
    /// Bytes since the last trim: created in large chunks, broken, mapped in new windows, and
    /// created to save such windows.
    large: usize,
    broken: usize,
    stitched: usize,
    bought: usize,
}

impl Policy {
    pub fn new(max_chunk: usize, can_remap: bool) -> Self {
        Self { max_chunk, can_remap, large: 0, broken: 0, stitched: 0, bought: 0 }
    }

    pub fn forget_history(&mut self) {
        *self = Self::new(self.max_chunk, self.can_remap);
    }

    pub fn note_created(&mut self, chunks: &[Span], granule: usize) {
        self.large += chunks.iter().map(|it| it.len).filter(|&len| len > granule).sum::<usize>();
    }

    pub fn note_broken(&mut self, len: usize) {
        self.broken += len;
    }

    pub fn note_stitched(&mut self, len: usize) {
        self.stitched += len;
    }

    pub fn decide(&self, books: &Books, request: Request, now: Situation) -> Decision {
        let breakable = |chunk: Piece| {
            (now.can_break)(books.ranges.tag(chunk.range)).then_some(Decision::Break(chunk))
        };
        if request.usage == Use::Vector {
            let stitch = books.stitch(request, now.effort.depth());
            let is_allowed = now.effort > Effort::Held;
            let decision = stitch.obstacle.and_then(breakable);
            return if is_allowed { decision.unwrap_or(Decision::Stitch(stitch)) } else { Decision::Miss };
        }
        let best = [request.owner, Owner::ANYONE].into_iter().find_map(|list| {
            let fit = books.best_fit(list, request)?;
            books.obstacle(fit).map_or(Some(Decision::Fit(fit)), breakable)
        });
        let other = || books.any_fit(request, now.effort.depth()).map(Decision::Fit);
        if let Some(decision) = best.or_else(other) {
            return decision;
        }
        // A slab fits any free granule, and must lie at home to give up its ends.
        let may_stitch = self.can_remap && request.usage == Use::Block;
        if let Some(spot) = may_stitch.then(|| books.spot(request)).flatten() {
            return Decision::Reuse(spot);
        }
        if now.effort == Effort::Mapped {
            return Decision::Miss;
        }
        let site = books.site(request);
        let stitch = (may_stitch && !self.prefers_growth(books, request, site.lack, now))
            .then(|| books.stitch(request, now.effort.depth()));
        if let Some(decision) = stitch.as_ref().and_then(|it| it.obstacle).and_then(breakable) {
            return decision;
        }
        let granule = books.chunks.granule();
        match stitch.filter(|stitch| round_up(stitch.missing, granule) < site.lack) {
            Some(stitch) if stitch.missing == 0 || now.effort > Effort::Held => {
                Decision::Stitch(stitch)
            }
            _ if now.effort == Effort::Held => Decision::Miss,
            _ => Decision::Grow(site),
        }
    }

    /// Whether to create `lack` bytes sooner than stitch.
    fn prefers_growth(&self, books: &Books, request: Request, lack: usize, now: Situation) -> bool {
        let (in_use, peak) = books.ranges.taken();
        let peak = peak.max(in_use + request.len);
        let excess = (now.held + lack).saturating_sub(peak + peak / SLACK);
        // Sizes that never repeat never find their windows again. Once stitching has cost more
        // than all the memory did, further windows earn the right to hold more.
        let earned = self.stitched.saturating_sub(peak * knob("K", 20) / 10) * knob("C", 10) / 10;
        // Streams that compete would pass chunks back and forth, through a new window each time.
        let is_contended = now.held <= now.room && now.freed_by_others > now.held / CONTENTION;
        now.effort < Effort::Exhaustive && lack <= now.room && (excess <= earned || is_contended)
    }

    /// How much to create for a block that lacks `lack`. Where blocks may share large chunks,
    /// growth runs ahead so that short ones share driver calls too.
    pub fn growth(&self, books: &Books, lack: usize, held: usize, room: usize) -> usize {
        let lead = (held / (2 * SLACK)).min(USUAL_CHUNK).min(self.max_chunk).min(room);
        let lead = if books.keeps_large_chunks_whole { 0 } else { lead };
        lack.max(round_down(lead, books.chunks.granule()))
    }

    /// The chunks for new memory at `span`, of which the first `used` bytes go to `request`.
    pub fn cut(&self, books: &Books, span: Span, used: usize, request: Request) -> Vec<Span> {
        let granule = books.chunks.granule();
        let usual = round_up((request.len / CHUNKS_IN_A_BLOCK).max(USUAL_CHUNK), granule);
        // Where most large chunks end up broken, creating them only adds to the cost.
        let is_futile = self.broken > (self.large + 512 * MIB) * knob("STOP", 50) / 100 && used < knob("HUGE", 1024) * MIB;
        let (chunk_len, in_large) = match request.usage {
            Use::Vector => (self.max_chunk, span.len),
            _ if !books.keeps_large_chunks_whole => (usual, span.len),
            _ if is_futile => (granule, 0),
            _ => (usual, round_down(used, granule)),
        };
        let large = Span { len: in_large, ..span }.tiles(chunk_len.min(self.max_chunk));
        large.chain(Span::between(span.start + in_large, span.end()).tiles(granule)).collect()
    }

    /// How much of what windows show should go before `len` more bytes are added. It is never more
    /// than `len`, so that no block pays for much but itself.
    pub fn eviction(&self, books: &Books, len: usize, held: usize) -> usize {
        let bound = MIN_SHOWN.max(SHOWN_PER_HELD * held);
        (books.windows.shown() + len).saturating_sub(bound).min(len)
    }
}
