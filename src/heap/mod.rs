//! Large blocks: carries out what placement decides.
//!
//! Every chunk has a *home* address, where [`Ranges`] keeps its books, and it never moves. A block
//! that fits no free range is *stitched*: it takes scattered ranges at home and is handed out in a
//! *window*, where their chunks are mapped a second time, side by side. A vector is a window that
//! grows. Windows outlive their blocks, so a step that repeats finds them ready.

mod chunks;
mod compact;
mod grow;
mod growable;
mod recut;
mod release;
mod sleep;
mod survey;
mod tenants;
mod windows;

use std::sync::Arc;

use slab::Slab;

use self::chunks::Chunks;
use self::grow::Card;
use self::growable::Growable;
pub(crate) use self::growable::{GrowableId, Growth};
use self::sleep::Dormant;
pub use self::survey::{Extent, ExtentKind};
use self::tenants::Tenant;
pub(crate) use self::windows::WindowId;
use self::windows::Windows;
use crate::backend::{Address, MemoryKind};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{AddressRange, Device};
use crate::placement::{MAX_LEN, Owner, RangeId, Ranges, Span, Tag, UNIT, Use};
use crate::streams::Mark;

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub kind: MemoryKind,
    pub granule: usize,
    pub max_chunk: usize,
    pub limit: usize,
    pub headroom: usize,
    /// All memory is taken at the start, and no call to create or map any is made after.
    pub is_fixed: bool,
}

impl Settings {
    pub fn can_remap(&self) -> bool {
        self.kind != MemoryKind::Managed && !self.is_fixed
    }

    /// The driver refuses a fill that runs from one pinned chunk into the next.
    pub fn fill_step(&self) -> usize {
        if self.kind == MemoryKind::Pinned { self.granule } else { MAX_LEN }
    }

    /// Fails unless chunks can be taken away and brought back, as sleep and compaction do.
    pub fn check_can_move(&self) -> Result<()> {
        if self.kind == MemoryKind::Device && !self.is_fixed {
            return Ok(());
        }
        let message = "only a pool of device memory that is not fixed can compact or sleep";
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Request {
    /// A multiple of [`UNIT`], and not 0.
    pub len: usize,
    /// A power of two, and at least [`UNIT`].
    pub align: usize,
    pub usage: Use,
}

/// How far an attempt may go.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Effort {
    /// Use only what is mapped already, or else give `None`.
    Mapped,
    /// Map as needed, but give `None` sooner than create memory.
    Held,
    /// Map and create as needed, after a search of bounded length.
    Normal,
    /// Search every free range.
    Exhaustive,
}

impl Effort {
    /// How many fruitless ranges a search may look at.
    fn patience(self) -> usize {
        if self == Self::Exhaustive { usize::MAX } else { 128 }
    }
}

/// What it takes to free a block.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Ticket {
    Range(RangeId),
    Window(WindowId),
    /// A range that is a chunk of its own.
    Dedicated(RangeId),
}

pub(crate) struct Heap {
    ranges: Ranges,
    /// By [`Owner::index`].
    tenants: Vec<Option<Tenant>>,
    /// Work of other streams that dropping the heap must wait for.
    guests: Vec<Mark>,
    /// Whether a block's end inside a chunk could strand more than the limit can bear.
    is_near_limit: bool,
    is_asleep: bool,
    /// Bytes in chunks that have a block's end inside. Counted only near the limit.
    blurred: usize,
    /// Bytes created for short blocks since the last trim.
    short_growth: usize,
    // Fields drop in this order: mappings and chunks go before the addresses under them.
    chunks: Chunks,
    dormant: Vec<Dormant>,
    windows: Windows,
    growables: Slab<Growable>,
    /// The growables that may have chunks to give back, or wait for a new vector.
    slack_growables: Vec<GrowableId>,
    /// The addresses that homes are in.
    regions: Vec<AddressRange>,
    peers: Vec<u32>,
    card: Card,
    pub settings: Settings,
    device: Arc<Device>,
}

impl Heap {
    pub fn new(device: &Arc<Device>, settings: Settings) -> Result<Self> {
        let (tenants, chunks, dormant, windows, growables, slack_growables, regions, peers) =
            Default::default();
        Ok(Self {
            ranges: Ranges::new(),
            tenants,
            guests: Vec::new(),
            is_near_limit: false,
            is_asleep: false,
            blurred: 0,
            short_growth: 0,
            chunks,
            dormant,
            windows,
            growables,
            slack_growables,
            regions,
            peers,
            card: Card::look(device, settings.headroom)?,
            settings,
            device: Arc::clone(device),
        })
    }

    /// The warm path: the best fit among the owner's own free ranges, far from the limit.
    #[inline(always)]
    pub fn take_own(&mut self, owner: Owner, len: usize) -> Option<(Address, Ticket)> {
        if self.is_near_limit | self.is_asleep {
            return None;
        }
        let range = self.ranges.best_fit(owner, len)?;
        let start = self.ranges.span(range).start;
        Some((start, Ticket::Range(self.ranges.take(range, Span { start, len }, Use::Block))))
    }

    /// Places a block in memory that `owner` may use at once, or in new memory.
    pub fn allocate(
        &mut self,
        owner: Owner,
        request: Request,
        effort: Effort,
    ) -> Result<Option<(Address, Ticket)>> {
        let mut fit = self.fit(owner, request, effort);
        if fit.is_none() && self.annex(owner, effort) {
            fit = self.fit(owner, request, effort);
        }
        if let Some((range, span)) = fit {
            return self.place(range, span, request.usage).map(Some);
        }
        let stitch = self.plan_stitch(owner, request, effort);
        if let Some(found) = stitch.as_ref().and_then(|stitch| self.restitch(stitch, request)) {
            return Ok(Some(found));
        }
        if effort == Effort::Mapped {
            return Ok(self.revisit(owner, request));
        }
        let site = self.site(owner, request);
        let stitch = stitch.filter(|it| {
            it.missing() < site.lack && !self.prefers_growth(owner, site.lack, request)
        });
        match stitch {
            Some(stitch) if stitch.missing() == 0 || effort > Effort::Held => {
                self.stitch(owner, &stitch, request).map(Some)
            }
            _ if effort == Effort::Held => Ok(None),
            _ => self.grow(owner, site, request).map(Some),
        }
    }

    /// Frees a block in the order of the stream that `tag` names.
    #[inline(always)]
    pub fn free(&mut self, ticket: Ticket, tag: Tag) {
        match ticket {
            Ticket::Range(range) | Ticket::Dedicated(range) => {
                if *self.ranges.flag(range) {
                    self.forget_edge(range);
                }
                self.ranges.free(range, tag);
            }
            Ticket::Window(window) => self.close_window(window, tag),
        }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Bytes in blocks, slabs and vectors, less what vectors could give back.
    pub fn in_use(&self) -> usize {
        self.ranges.taken().0 - self.spare_in_growables()
    }

    fn fit(&self, owner: Owner, request: Request, effort: Effort) -> Option<(RangeId, Span)> {
        let Request { len, align, .. } = request;
        let ranges = &self.ranges;
        let fits = |range| Some((range, ranges.span(range).fit(len, align)?));
        [owner, Owner::ANYONE].into_iter().find_map(|owner| {
            let best = |len| ranges.best_fit(owner, len).and_then(fits);
            let long_enough =
                ranges.largest(owner).take_while(|&it| ranges.span(it).len >= len / 2);
            let depth = if effort == Effort::Exhaustive { usize::MAX } else { 0 };
            (best(len).or_else(|| best((len + align - UNIT).min(MAX_LEN))))
                .or_else(|| long_enough.take(depth).find_map(fits))
        })
    }

    /// The free ranges of a granule or more that `owner` may use, its own and the longest first.
    fn usable(&self, owner: Owner) -> impl Iterator<Item = (RangeId, Span)> {
        [owner, Owner::ANYONE].into_iter().flat_map(|owner| {
            (self.ranges.largest(owner).map(|range| (range, self.ranges.span(range))))
                .take_while(|(_, span)| span.len >= self.settings.granule)
        })
    }
}
