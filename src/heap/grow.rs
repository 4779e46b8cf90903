//! Creates new memory, and reserves the primary addresses for it.

use super::state::{Heap, HeapGuard};
use crate::driver::{Address, AddressRange, Mapping, MemoryKind, Purpose, Source};
use crate::error::{Error, ErrorKind, Result};
use crate::placement::{Owner, Piece, RangeId, Request, Site, Stamp, Use};
use crate::span::{MAX_LEN, Span, UNIT, WIDE_UNIT, round_down, round_up};
use crate::tuning::{MANAGED_STEP, REGION_SHARE};

impl HeapGuard<'_> {
    /// Creates what `site` lacks, and returns the block there as a pending range.
    pub(super) fn grow(&mut self, request: Request, site: Site) -> Result<RangeId> {
        if self.settings.kind == MemoryKind::Managed {
            return self.grow_managed(request);
        }
        self.budget.check_room(site.lack)?;
        let (gap, start) =
            site.place.map_or_else(|| self.add_region(site.lack, request.align), Ok)?;
        self.space.regions.claim(request.owner);
        let (vacant, block) = (self.space.ranges.span(gap), Span { start, len: request.len });
        let len =
            self.policy.growth(&self.space, site.lack, self.budget.held(), self.budget.room());
        let from = round_down(start, self.settings.granule).max(vacant.start);
        let span = Span { start: from, len }.intersect(vacant);
        let chunks = self.cut(span, block.end() - span.start, request);

        let head = site.head.map(|piece| self.space.ranges.take(piece, Use::Pending));
        let created = self.create(Piece { range: gap, span }, &chunks, Purpose::General);

        // Freeing both parts to one owner joins them.
        let ranges = &mut self.space.ranges;
        let owner = head.map_or(request.owner, |head| ranges.stamp(head).owner);
        head.into_iter().for_each(|head| ranges.put_back(head));
        let range = ranges.free(created?, Stamp { owner, epoch: 0 });
        Ok(ranges.take(Piece { range, span: block }, Use::Pending))
    }

    /// Adds `len` free bytes that anyone may use.
    pub fn premap(&mut self, len: usize) -> Result<()> {
        let request = Request { owner: Owner::ANYONE, len, align: UNIT, usage: Use::Block };
        let range = if self.settings.kind == MemoryKind::Managed {
            self.grow_managed(request)?
        } else {
            let piece = self.vacant(Owner::ANYONE, len)?;
            self.create(piece, &self.cut(piece.span, 0, request), Purpose::General)?
        };
        self.space.ranges.free(range, Stamp::ANYONE);
        Ok(())
    }

    /// Adds `len` free bytes for `owner`, at the far end of the vacant addresses.
    pub(super) fn grow_aside(&mut self, owner: Owner, len: usize) -> Result<()> {
        if owner.is_stream() {
            self.policy.history.note_aside(len);
        }
        let range = self.vacant(owner, len)?.range;
        let span = Span { start: self.space.ranges.span(range).end() - len, len };
        let granules: Vec<_> = span.tiles(self.settings.granule).collect();
        let range = self.create(Piece { range, span }, &granules, Purpose::General)?;
        self.space.ranges.free(range, Stamp { owner, epoch: 0 });
        Ok(())
    }

    /// Takes a block that is one whole new chunk.
    pub fn dedicate(&mut self, owner: Owner, len: usize) -> Result<(Address, RangeId)> {
        let len = round_up(len, self.settings.granule);
        let piece = self.vacant(owner, len)?;
        let range = self.create(piece, &[piece.span], Purpose::Dedicated)?;
        Ok((piece.span.start, self.space.ranges.give(range, owner, Use::Block)))
    }

    /// Gives vacant addresses the `chunks` that tile them, and returns them as a pending range.
    pub(super) fn create(
        &mut self,
        vacant: Piece,
        chunks: &[Span],
        purpose: Purpose,
    ) -> Result<RangeId> {
        let range = self.space.ranges.take(vacant, Use::Pending);
        let batch = self.pages.batch(chunks.iter().map(|&primary| (primary, Source::New(purpose))));
        self.map(batch).inspect_err(|_| _ = self.space.ranges.free(range, Stamp::VACANT))?;
        self.space.chunks_mut().add(chunks);
        Ok(range)
    }

    /// Managed memory cannot be mapped, so each allocation of it is a region and a chunk at once.
    fn grow_managed(&mut self, request: Request) -> Result<RangeId> {
        let (granule, device) = (self.settings.granule, self.device.clone());
        // The driver gives so large an allocation far more alignment than this.
        let needed = round_up(request.len + request.align.saturating_sub(WIDE_UNIT), granule);
        self.budget.check_room(needed)?;
        let doubling = self.budget.held().min(MANAGED_STEP * granule).min(self.budget.room());
        let len = needed.max(round_down(doubling.min(self.settings.max_chunk), granule));
        let mapping = self.job_with_room(len, || Mapping::managed(&device, len))?;
        let primary = mapping.span;
        self.pages.insert([mapping]);
        let range = self.space.add_region(primary, Stamp { owner: request.owner, epoch: 0 });
        self.space.chunks_mut().add(&[primary]);
        let misaligned =
            || Error::new(ErrorKind::Unsupported, "the driver misaligns managed memory");
        let span = primary.fit(request.len, request.align).ok_or_else(misaligned)?;
        Ok(self.space.ranges.take(Piece { range, span }, Use::Pending))
    }
}

impl Heap {
    /// The chunks for new memory at `span`, of which the first `used` bytes go to `request`.
    pub fn cut(&self, span: Span, used: usize, request: Request) -> Vec<Span> {
        if self.streams.get(request.owner).is_some_and(|record| record.is_private) {
            // `Situation::is_private` says why.
            return span.tiles(self.settings.granule).collect();
        }
        self.policy.cut(&self.space, span, used, request)
    }

    /// Vacant addresses for `len` new bytes, if there is room for those.
    pub fn vacant(&mut self, owner: Owner, len: usize) -> Result<Piece> {
        self.budget.check_room(len)?;
        let (range, start) =
            match self.space.gap(owner).filter(|&it| self.space.ranges.span(it).len >= len) {
                Some(gap) => (gap, self.space.ranges.span(gap).start),
                None => self.add_region(len, UNIT)?,
            };
        Ok(Piece { range, span: Span { start, len } })
    }

    /// Gives `owner` a region of its own to grow in.
    pub(super) fn separate(&mut self, owner: Owner) -> Result<()> {
        while !self.space.regions.claim(owner) {
            self.add_region(self.settings.granule, UNIT)?;
        }
        Ok(())
    }

    /// Reserves a region of primary addresses, with at least `len` bytes at `align`.
    fn add_region(&mut self, len: usize, align: usize) -> Result<(RangeId, Address)> {
        let granule = self.settings.granule;
        // Twice the capacity, since vacant addresses fragment too.
        let mut wanted = round_up((2 * self.budget.capacity().min(MAX_LEN >> 5)).max(len), granule);
        // Only a probe: the region is a share of the most that the driver would grant.
        while wanted > len {
            match AddressRange::reserve(&self.device, wanted * REGION_SHARE, granule) {
                Ok(_) => break,
                Err(error) if error.is_out_of_memory() => wanted = round_down(wanted / 2, granule),
                Err(error) => return Err(error),
            }
        }
        let span = self.pages.reserve(wanted.max(len), align.max(granule))?;
        self.space.regions.add(span);
        Ok((self.space.add_region(span, Stamp::VACANT), span.start))
    }
}
