//! Places a large block or a slab: asks the policy, and does what it says.

use std::sync::Arc;

use super::origin::Origin;
use super::state::{Heap, HeapGuard};
use crate::driver::{Address, Discards, Mapping, Purpose, Source};
use crate::error::Result;
use crate::placement::{
    Decision, Effort, HintKey, Obstacle, Piece, Place, RangeId, Request, Reuse, Situation, Stamp,
    Stitch, StitchedId, Use, WindowId,
};
use crate::span::{Span, round_up};
use crate::stream::Timeout;
use crate::sync::Backoff;
use crate::tuning::REMAPPED_WINDOWS;

/// How far one try at a request may go.
#[derive(Clone, Copy)]
pub(crate) struct Attempt {
    pub effort: Effort,
    /// For the fence of a large chunk that is in the way.
    pub timeout: Timeout,
    /// If set, the host gives what the card lacks, and this much of the card's room is left alone.
    pub overflow: Option<usize>,
}

/// A block's address, what frees it, and how to find that place again.
type Placed = (Address, Origin, Place);

impl HeapGuard<'_> {
    /// Places a block in memory that its owner may use at once, or in new memory. `None` if that
    /// takes more effort.
    pub fn allocate(
        &mut self,
        request: Request,
        attempt: Attempt,
    ) -> Result<Option<(Address, Origin)>> {
        let (peak, granule) = (self.space.ranges.taken().1, self.settings.granule);
        if self.policy.history.end_coarse_if_costly(peak, granule) {
            // Idle windows go first, or each coming split would be mapped again in them.
            self.evict_windows(usize::MAX, Timeout::Zero)?;
        }
        let decision = self.decide(request, attempt)?;
        let key = self.space.hint_key(request);
        let placed = match decision {
            Decision::Grow(site) => {
                let range = self.grow(request, site)?;
                Some(self.hand_out(range, request))
            }
            Decision::Stitch(stitch) => {
                let (address, block, window) = self.stitch(request, &stitch, 0)?;
                Some((address, Origin::Stitched(block), Place::Window(window)))
            }
            decision => self.take_mapped(decision, request),
        };
        Ok(placed.map(|placed| self.note_place(request, key, placed)))
    }

    /// Asks the policy, and prepares memory until it has an answer that places the request.
    pub fn decide(&mut self, request: Request, attempt: Attempt) -> Result<Decision> {
        let mut is_busy = attempt.timeout == Timeout::NoDriverCall;
        loop {
            match self.ask_policy(request, attempt.effort, is_busy) {
                Decision::Split(it) => is_busy |= !self.split_chunk(it, attempt.timeout)?,
                Decision::Release(piece) => match self.take_idle(piece, attempt.timeout)? {
                    Some(range) => self.release(&[range]),
                    None => is_busy = true,
                },
                Decision::GrowAside(owner, len) => self.grow_aside(owner, len)?,
                Decision::Separate => self.separate(request.owner)?,
                decision => return Ok(decision),
            }
        }
    }

    /// Makes free memory pending, if its fence passes.
    fn take_idle(&mut self, piece: Piece, timeout: Timeout) -> Result<Option<RangeId>> {
        let stamp = self.space.ranges.stamp(piece.range);
        let range = self.space.ranges.take(piece, Use::Pending);
        let has_passed = self.wait_on_host(stamp, timeout);
        if !matches!(has_passed, Ok(true)) {
            self.space.ranges.put_back(range);
            self.policy.history.note_busy();
        }
        Ok(has_passed?.then_some(range))
    }

    /// Replaces a free chunk with smaller ones at the same addresses. False if its fence did not pass.
    fn split_chunk(&mut self, obstacle: Obstacle, timeout: Timeout) -> Result<bool> {
        let (primary, stamp) = (obstacle.chunk.span, self.space.ranges.stamp(obstacle.chunk.range));
        let Some(range) = self.take_idle(obstacle.chunk, timeout)? else { return Ok(false) };
        let pinned = self.space.windows.pin(primary, REMAPPED_WINDOWS);
        let mut discards = Discards::default();
        self.space.remove_chunks(primary, &mut discards);
        let old = self.pages.around(primary.start).and_then(Mapping::chunk).cloned();
        let removed = self.pages.remove(discards);
        // The room stays promised, so that no other thread takes it in between.
        self.job_with_room(primary.len, || {
            drop(removed);
            // A thread that evicts a window may have the chunk's last mapping.
            let mut backoff = Backoff::default();
            while old.as_ref().is_some_and(|old| Arc::strong_count(old) > 1) {
                backoff.pause();
            }
            drop(old);
        });

        let parts = self.policy.parts(&self.space, obstacle);
        let batch = self.pages.batch(parts.iter().map(|&it| (it, Source::New(Purpose::General))));
        self.policy.history.note_mappings(parts.len() * (1 + pinned.len()));
        let outcome = self.map(batch);
        if outcome.is_ok() {
            self.space.chunks_mut().add(&parts);
        }
        let aliases = pinned.iter().flat_map(|(_, place)| self.pages.aliases(primary, place.start));
        let mended = self.map(self.pages.batch(aliases));
        let shown = (outcome.is_ok() && mended.is_ok()).then_some(primary);
        pinned.into_iter().for_each(|place| self.space.windows.mend(place, shown));
        self.space.ranges.free(range, if outcome.is_ok() { stamp } else { Stamp::VACANT });
        outcome.and(mended).map(|()| true)
    }

    /// Puts a block in a new window, with new memory for what is missing, and then `on_host` bytes
    /// of overflow.
    pub fn stitch(
        &mut self,
        request: Request,
        stitch: &Stitch,
        on_host: usize,
    ) -> Result<(Address, StitchedId, WindowId)> {
        let new_len = round_up(stitch.missing, self.settings.granule);
        self.budget.check_room(new_len)?;
        let mut ranges = self.space.ranges.take_all(&stitch.pieces, Use::Pending);
        let outcome = self.bound_windows(request.len).and_then(|()| {
            if new_len > 0 {
                let piece = self.vacant(request.owner, new_len)?;
                let chunks = self.cut(piece.span, stitch.missing, request);
                ranges.push(self.create(piece, &chunks, Purpose::General)?);
            }
            self.open_window(&ranges, on_host, request.align)
        });
        let new = ranges.get(stitch.pieces.len()).copied();
        let (addresses, primaries) = outcome.inspect_err(|_| {
            ranges.drain(..stitch.pieces.len()).for_each(|it| self.space.ranges.put_back(it));
            self.release(new.as_slice());
        })?;

        let mappings = self.pages.within(addresses).count();
        let Heap { space, policy, .. } = &mut **self;
        if let Some(new) = new {
            let used = Span { len: stitch.missing, ..space.ranges.span(new) };
            space.ranges.shrink(new, used, Stamp { owner: request.owner, epoch: 0 });
        }
        ranges.iter_mut().for_each(|it| *it = space.ranges.give(*it, request.owner, request.usage));
        policy.history.note_stitch(space.ranges.taken().1, request.len);
        policy.history.note_mappings(mappings);
        let offset =
            ranges.first().map_or(0, |&it| space.ranges.span(it).start - primaries[0].start);
        let reuse = if on_host == 0 { Reuse::ByBlocks } else { Reuse::Never };
        let window = space.windows.add(addresses, &primaries, reuse, Stamp::ANYONE);
        Ok((addresses.start + offset, space.windows.enter(window, ranges), window))
    }

    /// Maps the chunks under `ranges` side by side, and new overflow after them. Returns where, and
    /// the primary addresses of those chunks.
    fn open_window(
        &mut self,
        ranges: &[RangeId],
        on_host: usize,
        align: usize,
    ) -> Result<(Span, Vec<Span>)> {
        let primary = |&range: &RangeId| self.space.chunks.cover(self.space.ranges.span(range));
        let primaries: Vec<_> = ranges.iter().map(primary).collect();
        let on_card: usize = primaries.iter().map(|it| it.len).sum();
        let align = align.max(self.settings.granule);
        let addresses = self.pages.reserve(on_card + on_host, align)?;
        // One chunk however long, so that no fill of a caller's runs from one into another.
        let rest = Span { start: addresses.start + on_card, len: on_host };
        let overflow = (on_host > 0).then_some((rest, Source::New(Purpose::Overflow)));
        let batch = self
            .pages
            .batch(self.pages.aliases_in_row(&primaries, addresses.start).chain(overflow));
        self.map(batch).inspect_err(|_| self.discard(Discards::unreserve(addresses)))?;
        Ok((addresses, primaries))
    }
}

impl Heap {
    /// Places a block if that takes no driver call, and no look at another stream's ranges.
    pub fn allocate_mapped(&mut self, request: Request) -> Option<(Address, Origin)> {
        if self.device.is_asleep() || self.has_garbage() {
            return None;
        }
        let decision = self.ask_policy(request, Effort::Mapped, false);
        let key = self.space.hint_key(request);
        let placed = self.take_mapped(decision, request)?;
        Some(self.note_place(request, key, placed))
    }

    fn take_mapped(&mut self, decision: Decision, request: Request) -> Option<Placed> {
        match decision {
            Decision::Fit(piece) => {
                let range = self.space.ranges.take(piece, Use::Pending);
                Some(self.hand_out(range, request))
            }
            Decision::Reuse(spot) => {
                let block = self.space.take_spot(&spot, request.owner);
                Some((spot.address, Origin::Stitched(block), Place::Window(spot.window)))
            }
            _ => None,
        }
    }

    fn hand_out(&mut self, pending: RangeId, request: Request) -> Placed {
        let range = self.space.ranges.give(pending, request.owner, request.usage);
        let start = self.space.ranges.span(range).start;
        (start, Origin::Range(range.node), Place::Primary(start))
    }

    fn note_place(&mut self, request: Request, key: HintKey, placed: Placed) -> (Address, Origin) {
        let (address, origin, place) = placed;
        if request.usage == Use::Block
            && self.settings.can_remap()
            && self.space.hints_mut(request.owner).note(key, place)
        {
            self.policy.history.note_search();
        }
        (address, origin)
    }

    /// `is_busy` says that a fence has just failed to pass in time.
    fn ask_policy(&mut self, request: Request, effort: Effort, is_busy: bool) -> Decision {
        let Self { space, streams, budget, device, .. } = self;
        let record = streams.of(request.owner);
        let is_private = record.is_private;
        let is_apart = record.contention.keeps_apart && effort < Effort::Exhaustive;
        if !is_private {
            space.claim_scraps(request.owner);
            if space.first_fit(request).is_none() {
                space.join_neighbours(request.owner, effort.depth());
            }
        }
        if record.tag.is_some() && space.first_fit(request).is_none() {
            let padding = request.align.saturating_sub(space.chunks.granule());
            space.supply_tagged(request.owner, request.len + padding, is_private);
        }
        let situation = Situation {
            effort,
            is_private,
            // The peak that the policy compares it with has the sleeping blocks in it.
            held: budget.held() + device.sleeping(),
            room: budget.room(),
            is_apart,
            can_split: &|stamp| !is_busy || streams.has_passed(stamp),
        };
        self.policy.decide(space, request, situation)
    }
}
