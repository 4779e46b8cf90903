//! New memory: whether there is room for it, where it goes, and how it is cut into chunks.

use super::chunks::{Backing, Chunk};
use super::{Effort, Heap, Request, Ticket};
use crate::backend::{Address, MemoryKind, Purpose};
use crate::bytes::{GIB, MIB};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{self, AddressRange, Device, ManagedSlab};
use crate::placement::{MAX_LEN, Owner, RangeId, Span, Tag, UNIT, Use, round_down, round_up};

/// Held may pass the peak in use by this fraction to keep a block in one piece at home. A stitch
/// maps every chunk of the block, so a little memory buys many driver calls.
const SLACK: usize = 64;

/// A driver call costs the same for any chunk, but one live byte pins all of it. So chunks have
/// this size, until a block would need more than `CHUNKS_IN_A_BLOCK` of them.
const USUAL_CHUNK: usize = 32 * MIB;
const CHUNKS_IN_A_BLOCK: usize = 32;

/// Growth for a short block runs ahead by this fraction of all such growth, to share driver calls.
const LEAD: usize = 4;

/// Streams compete once this fraction of the pool has been freed by others and is still in use.
const CONTENTION: usize = 8;

/// A region takes at most this fraction of the addresses that the driver would grant, so that
/// other pools find some too.
const REGION_SHARE: usize = 8;

/// What page tables, kernels and libraries may take from the card behind the pool's back.
const CARD_MARGIN: usize = 512 * MIB;

/// What the card had to give when it was last asked.
pub(super) struct Card {
    total: usize,
    /// The most that the pool could hold.
    ceiling: usize,
    /// Ask again before holding more than this, since other processes come and go.
    trusted_up_to: usize,
}

impl Card {
    pub fn look(device: &Device, headroom: usize) -> Result<Self> {
        let (info, held) = (device.memory_info()?, device.held());
        let room = info.free.saturating_sub(headroom);
        let trust = if headroom == 0 { (room / 4).min(GIB) } else { 0 };
        Ok(Self { total: info.total, ceiling: held + room, trusted_up_to: held + trust })
    }
}

/// Where a block could grow in one piece.
pub(super) struct Site {
    /// The vacant range to fill, and the block's address. `None` if it takes a new region.
    place: Option<(RangeId, Address)>,
    /// The new memory that it takes.
    pub lack: usize,
}

/// How to make the chunks for a stretch of new memory.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    pub chunk_len: usize,
    /// The last granule is a chunk of its own, as the next block will share it.
    pub splits_tail: bool,
    pub purpose: Purpose,
    /// A vector's chunks are mapped at home only once it gives them up.
    pub map_at_home: bool,
}

impl Heap {
    /// The most that the pool could ever hold.
    pub fn capacity(&self) -> usize {
        self.settings.limit.min(self.card.total).min(MAX_LEN / 2)
    }

    /// Fails if `len` more bytes could not fit even with everything but `live` given back.
    pub fn check_hope(&self, live: usize, len: usize) -> Result<()> {
        let is_limit = self.settings.limit <= self.card.total;
        if len <= self.capacity().saturating_sub(live) {
            Ok(())
        } else {
            Err(self.shortage(is_limit))
        }
    }

    /// Adds `len` free bytes that anyone may use.
    pub fn premap(&mut self, len: usize) -> Result<()> {
        let request = Request { len, align: UNIT, usage: Use::Block };
        let (_, ticket) = self.grow(Owner::ANYONE, self.site(Owner::ANYONE, request), request)?;
        self.free(ticket, Tag::ANYONE);
        self.ranges.reset_peak();
        Ok(())
    }

    /// Makes a block that is one whole new chunk.
    pub fn dedicate(&mut self, len: usize, effort: Effort) -> Result<Option<(Address, Ticket)>> {
        if effort <= Effort::Held {
            return Ok(None);
        }
        let len = round_up(len, self.settings.granule);
        let cut = Cut { chunk_len: len, purpose: Purpose::Dedicated, ..self.cut_for(0) };
        let range = self.create_anywhere(len, cut, Use::Block)?;
        Ok(Some((self.ranges.span(range).start, Ticket::Dedicated(range))))
    }

    pub(super) fn room(&self) -> usize {
        self.settings.limit.min(self.card.ceiling).saturating_sub(self.device.held())
    }

    /// The room that can be counted on later, when others may have taken some of the card.
    pub(super) fn sure_room(&self) -> usize {
        let ceiling = self.card.ceiling.saturating_sub(CARD_MARGIN);
        self.settings.limit.min(ceiling).saturating_sub(self.device.held())
    }

    fn may_run_short(&self) -> bool {
        self.settings.limit < self.card.total || self.is_near_limit
    }

    /// Call after any change to what is held.
    pub(super) fn reckon(&mut self) {
        self.is_near_limit = self.settings.can_remap() && self.device.held() > self.room();
    }

    pub fn look_at_card(&mut self) -> Result<()> {
        self.card = Card::look(&self.device, self.settings.headroom)?;
        self.reckon();
        Ok(())
    }

    pub(super) fn ensure_room(&mut self, len: usize) -> Result<()> {
        // A release that is still owed counts as held, and an unmap could be in the way.
        self.device.retry_owed()?;
        let after = self.device.held().saturating_add(len);
        if after > self.settings.limit {
            return Err(self.shortage(true));
        }
        if after > self.card.trusted_up_to || self.settings.kind == MemoryKind::Managed {
            self.look_at_card()?;
        }
        if after > self.card.ceiling { Err(self.shortage(false)) } else { Ok(()) }
    }

    fn shortage(&self, is_limit: bool) -> Error {
        if is_limit {
            return Error::out_of_memory(ErrorKind::Limit, self.settings.limit);
        }
        Error::out_of_memory(
            ErrorKind::CardFull,
            self.card.ceiling.saturating_sub(self.device.held()),
        )
    }

    /// Whether to create `lack` bytes for `request` sooner than stitch it.
    ///
    /// Competing streams would pass chunks back and forth for ever, through a new window each time.
    /// So while there is plenty of room, each grows to what it needs.
    pub(super) fn prefers_growth(&self, owner: Owner, lack: usize, request: Request) -> bool {
        let is_contended = || self.in_flight(owner) > self.device.held() / CONTENTION;
        self.can_spare(lack, request)
            || !self.is_near_limit && lack <= self.room() && is_contended()
    }

    /// Whether `lack` new bytes for `request` would keep held close to the peak in use.
    fn can_spare(&self, lack: usize, request: Request) -> bool {
        let (taken, peak) = self.ranges.taken();
        let peak = peak.max(taken + request.len);
        lack <= self.room() && self.device.held() + lack <= peak + peak / SLACK
    }

    /// How much to create for a block that lacks `lack`. One of whole granules gets no more, so
    /// that its free leaves whole chunks.
    fn with_lead(&mut self, lack: usize, request: Request) -> usize {
        let (granule, chunk_len) = (self.settings.granule, self.cut_for(0).chunk_len);
        let shares_chunks = request.usage == Use::Slab || !request.len.is_multiple_of(granule);
        if !shares_chunks || request.len >= chunk_len || self.may_run_short() {
            return lack;
        }
        let lead = round_down(self.short_growth / LEAD, granule).min(chunk_len);
        let lead = lead.min(round_down(self.device.held() / (2 * SLACK), granule));
        let len = if lead > lack && self.can_spare(lead, request) { lead } else { lack };
        self.short_growth += len;
        len
    }

    pub(super) fn cut_for(&self, block_len: usize) -> Cut {
        let wanted = round_down(block_len / CHUNKS_IN_A_BLOCK, self.settings.granule);
        let chunk_len = round_up(wanted.max(USUAL_CHUNK), self.settings.granule);
        let chunk_len = chunk_len.min(self.settings.max_chunk);
        Cut { chunk_len, splits_tail: false, purpose: Purpose::General, map_at_home: true }
    }

    /// The vacant addresses where the block lacks the least, given the free memory before them.
    pub(super) fn site(&self, owner: Owner, request: Request) -> Site {
        let (ranges, granule) = (&self.ranges, self.settings.granule);
        let is_usable = |&range: &RangeId| {
            ranges.usage(range).is_none()
                && [owner, Owner::ANYONE].contains(&ranges.tag(range).owner)
        };
        let sites =
            ranges.largest(Owner::VACANT).take(Effort::Normal.patience()).filter_map(|gap| {
                let vacant = ranges.span(gap);
                let before = ranges.neighbours(gap)[0].filter(is_usable);
                let from = before.map_or(vacant.start, |range| ranges.span(range).start);
                let block = Span::between(from, vacant.end()).fit(request.len, request.align)?;
                let lack =
                    round_up(block.end(), granule).checked_sub(block.start.max(vacant.start))?;
                (lack > 0).then_some(Site { place: Some((gap, block.start)), lack })
            });
        // Among equals the last is the tightest gap.
        let best = sites.reduce(|best, site| if site.lack <= best.lack { site } else { best });
        best.unwrap_or(Site { place: None, lack: round_up(request.len, granule) })
    }

    /// Creates what `site` lacks and places the block there.
    pub(super) fn grow(
        &mut self,
        owner: Owner,
        site: Site,
        request: Request,
    ) -> Result<(Address, Ticket)> {
        if self.settings.kind == MemoryKind::Managed {
            return self.grow_managed(owner, request);
        }
        self.ensure_room(site.lack)?;
        let len = self.with_lead(site.lack, request);
        let (gap, start) = match site.place {
            Some(place) => place,
            None => self.add_region(site.lack, request.align)?,
        };
        let vacant = self.ranges.span(gap);
        let before = self.ranges.neighbours(gap)[0].filter(|_| start < vacant.start);
        let owner = before.map_or(owner, |range| self.ranges.tag(range).owner);
        let span = Span { start: start.max(vacant.start), len }.intersect(vacant);
        let block = Span { start, len: request.len };
        // It costs a chunk, which only a limit or a large block repays.
        let is_worth_it = self.may_run_short() || request.len >= 2 * USUAL_CHUNK;
        let splits_tail = block.end() < span.end() && span.len == site.lack && is_worth_it;
        let new = self.create(
            gap,
            span,
            Cut { splits_tail, ..self.cut_for(request.len) },
            request.usage,
        )?;
        let merged = self.ranges.free(new, Tag { owner, epoch: 0 });
        Ok((start, Ticket::Range(self.ranges.take(merged, block, request.usage))))
    }

    /// Creates `len` bytes wherever there are vacant addresses, as a taken range.
    pub(super) fn create_anywhere(&mut self, len: usize, cut: Cut, usage: Use) -> Result<RangeId> {
        self.ensure_room(len)?;
        let (gap, start) = match self.ranges.best_fit(Owner::VACANT, len) {
            Some(gap) => (gap, self.ranges.span(gap).start),
            None => self.add_region(len, UNIT)?,
        };
        self.create(gap, Span { start, len }, cut, usage)
    }

    fn create(&mut self, gap: RangeId, span: Span, cut: Cut, usage: Use) -> Result<RangeId> {
        let tail = if cut.splits_tail { self.settings.granule } else { 0 };
        let body = Span { len: span.len - tail, ..span };
        let homes = (body.start..body.end()).step_by(cut.chunk_len);
        let homes = homes.map(|start| Span { start, len: cut.chunk_len }.intersect(body));
        self.create_chunks(span, homes.chain([Span::between(body.end(), span.end())]), cut)?;
        Ok(self.ranges.take(gap, span, usage))
    }

    /// Creates a chunk for each of `homes`, which tile `span`, or else none.
    pub(super) fn create_chunks(
        &mut self,
        span: Span,
        homes: impl Iterator<Item = Span>,
        cut: Cut,
    ) -> Result<()> {
        let create = |home: Span| {
            let mut chunk = Chunk::create(&self.device, home, cut.purpose)?;
            if cut.map_at_home {
                chunk.map(home.start)?;
            }
            Ok(chunk)
        };
        let chunks = homes.filter(|home| home.len > 0).map(create).collect::<Result<Vec<_>>>()?;
        if cut.map_at_home {
            memory::open(&self.device, span, &self.peers)?;
        }
        chunks.into_iter().for_each(|chunk| self.chunks.insert(chunk));
        self.reckon();
        Ok(())
    }

    /// Reserves addresses for homes, with at least `len` bytes at `align`.
    fn add_region(&mut self, len: usize, align: usize) -> Result<(RangeId, Address)> {
        let granule = self.settings.granule;
        let align = align.max(granule);
        // Twice the capacity, since vacant addresses fragment too.
        let mut wanted = round_up((2 * self.capacity().min(MAX_LEN >> 5)).max(len), granule);
        while wanted > len {
            match AddressRange::reserve(&self.device, wanted * REGION_SHARE, granule) {
                Ok(_) => break,
                Err(error) if error.is_out_of_memory() => wanted = round_down(wanted / 2, granule),
                Err(error) => return Err(error),
            }
        }
        let region = AddressRange::reserve(&self.device, wanted.max(len), align)?;
        let span = region.span;
        self.regions.push(region);
        Ok((self.ranges.add_region(span, Tag::VACANT), span.start))
    }

    /// Managed memory cannot be mapped, so each slab of it is a region and a chunk at once.
    fn grow_managed(&mut self, owner: Owner, request: Request) -> Result<(Address, Ticket)> {
        let granule = self.settings.granule;
        let needed = round_up(request.len + request.align - UNIT, granule);
        self.ensure_room(needed)?;
        let doubling = self.device.held().min(self.cut_for(0).chunk_len).min(self.room());
        let slab = ManagedSlab::allocate(&self.device, needed.max(round_down(doubling, granule)))?;
        let home = slab.span;
        self.chunks.insert(Chunk::new(home, Backing::Managed { _slab: slab }));
        let range = self.ranges.add_region(home, Tag { owner, epoch: 0 });
        let block = Span { start: round_up(home.start, request.align), len: request.len };
        Ok((block.start, Ticket::Range(self.ranges.take(range, block, request.usage))))
    }
}
