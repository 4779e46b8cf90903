//! The memory of a large vector: a window that grows at its end, a whole chunk at a time.
//!
//! Its chunks fall into three runs, in this order:
//! - *used* ones, which are the vector's capacity;
//! - *spare* ones, given up by a shrink or a drop but still taken at home, and ready for a regrowth;
//! - *stale* ones, which the heap has taken back but which are still mapped, in case they return.
//!
//! An *orphan* is a growable whose vector is gone. The next vector adopts it.

use super::chunks::Serial;
use super::grow::Cut;
use super::{Effort, Heap};
use crate::backend::Address;
use crate::bytes::GIB;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::AddressRange;
use crate::placement::{Owner, RangeId, Span, Use, round_down, round_up};
use crate::streams::Mark;

/// A vector with no maximum reserves this many times its size, and at least `MIN_ADDRESSES`.
const ADDRESS_FACTOR: usize = 256;
const MIN_ADDRESSES: usize = GIB;

/// How many orphans may wait for a vector.
const MAX_ORPHANS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GrowableId(u32);

impl GrowableId {
    fn index(self) -> usize {
        self.0 as usize
    }
}

/// What a vector asks for.
#[derive(Clone, Copy)]
pub(crate) struct Growth {
    /// The capacity, in bytes.
    pub len: usize,
    pub align: usize,
    /// If set, the addresses span this much from the start and never change.
    pub max_len: Option<usize>,
}

struct Part {
    home: Span,
    serial: Serial,
    /// Its offset in the window, plus its length.
    end: usize,
}

pub(super) struct Growable {
    addresses: AddressRange,
    /// Where the vector was before it outgrew its addresses, until it has moved.
    former: Vec<AddressRange>,
    parts: Vec<Part>,
    /// The home ranges of the used and spare parts.
    claims: Vec<RangeId>,
    used: usize,
    owner: Owner,
    /// When it last gave up a part.
    given_up: Option<Mark>,
    is_orphan: bool,
}

impl Growable {
    /// The bytes in the first `parts` parts.
    fn len(&self, parts: usize) -> usize {
        parts.checked_sub(1).map_or(0, |last| self.parts[last].end)
    }

    /// How many of the used and spare parts it takes to have `len` bytes.
    fn parts_for(&self, len: usize) -> usize {
        self.parts[..self.claims.len()].partition_point(|part| part.end - part.home.len < len)
    }

    fn spare(&self) -> usize {
        self.len(self.claims.len()) - self.len(self.used)
    }

    fn homes(&self, parts: std::ops::Range<usize>) -> Vec<Span> {
        self.parts[parts].iter().map(|part| part.home).collect()
    }

    /// The addresses from part `first` on.
    fn tail(&self, first: usize) -> Span {
        Span::between(self.addresses.span.start + self.len(first), self.addresses.span.end())
    }

    fn is_quiet(&self, wait: bool) -> Result<bool> {
        self.given_up.as_ref().map_or(Ok(true), |mark| mark.reach(wait))
    }
}

impl Heap {
    /// An empty growable with addresses for `growth`.
    pub fn open_growable(&mut self, owner: Owner, growth: Growth) -> Result<GrowableId> {
        if let Some(id) = self.find_orphan(owner, growth)? {
            let orphan = &mut self.growables[id.index()];
            (orphan.is_orphan, orphan.owner) = (false, owner);
            return Ok(id);
        }
        self.evict_orphans(MAX_ORPHANS, false)?;
        let addresses = self.reserve_for(growth)?;
        let (former, parts, claims) = Default::default();
        let (used, given_up, is_orphan) = (0, None, false);
        let growable =
            Growable { addresses, former, parts, claims, used, owner, given_up, is_orphan };
        Ok(GrowableId(self.growables.insert(growable) as u32))
    }

    /// Its address and its capacity in bytes.
    pub fn growable_span(&self, id: GrowableId) -> Span {
        let growable = &self.growables[id.index()];
        Span { start: growable.addresses.span.start, len: growable.len(growable.used) }
    }

    /// Raises the capacity. If that takes new addresses, the old stay valid until
    /// [`leave_former`](Self::leave_former).
    pub fn extend(&mut self, id: GrowableId, growth: Growth, effort: Effort) -> Result<Option<()>> {
        let growable = &self.growables[id.index()];
        // Near the limit, spare chunks that run past the new end are too much to lock up.
        let reach = growable.len(growable.parts_for(growth.len));
        let overshoots = reach > round_up(growth.len, self.settings.granule);
        if self.is_near_limit && overshoots && growable.is_quiet(false)? {
            self.unclaim(id)?;
        }
        let growable = &self.growables[id.index()];
        if growable.len(growable.claims.len()) < growth.len {
            if effort <= Effort::Held {
                return Ok(None);
            }
            if growable.addresses.span.len < growth.len {
                self.widen(id, growth)?;
            }
            self.claim(id, growth.len, effort)?;
        }
        self.set_used(id, growth.len);
        Ok(Some(()))
    }

    /// Whether `len` bytes fit at the address `start`.
    pub fn can_stay(&self, id: GrowableId, start: Address, len: usize) -> bool {
        self.growables[id.index()].addresses.span.covers(Span { start, len })
    }

    /// Lets the addresses that the vector has moved from go, once its queued work has passed.
    pub fn leave_former(&mut self, id: GrowableId) {
        let Some(mark) = self.mark(self.now(self.growables[id.index()].owner)) else { return };
        let growable = &mut self.growables[id.index()];
        for addresses in std::mem::take(&mut growable.former) {
            self.windows.retire(addresses, growable.homes(0..growable.parts.len()), mark.clone());
        }
    }

    /// Gives up the parts beyond `len` bytes. `None` gives up all, and the addresses too.
    pub fn shrink(&mut self, id: GrowableId, len: Option<usize>) {
        if len.is_none() {
            self.leave_former(id);
        }
        self.set_used(id, len.unwrap_or(0));
        let mark = self.mark(self.now(self.growables[id.index()].owner));
        let growable = &mut self.growables[id.index()];
        (growable.given_up, growable.is_orphan) = (mark, len.is_none());
        self.slack_growables.retain(|&other| other != id);
        self.slack_growables.push(id);
    }

    /// Takes back spare chunks, oldest first, until there are `enough` bytes of them.
    pub fn reclaim_spares(&mut self, enough: usize, wait: bool) -> Result<()> {
        let mut reclaimed = 0;
        for id in self.slack_growables.clone() {
            let growable = &self.growables[id.index()];
            let spare = growable.spare();
            // A live vector may soon need other chunks at those addresses, and could not unmap
            // these without waiting. So it keeps them until their fence has passed.
            if spare > 0 && reclaimed < enough && (growable.is_orphan || growable.is_quiet(wait)?) {
                self.unclaim(id)?;
                reclaimed += spare;
            }
        }
        let growables = &self.growables;
        self.slack_growables
            .retain(|id| growables[id.index()].is_orphan || growables[id.index()].spare() > 0);
        Ok(())
    }

    pub(super) fn spare_in_growables(&self) -> usize {
        self.slack_growables.iter().map(|id| self.growables[id.index()].spare()).sum()
    }

    /// Unmaps the oldest orphans until at most `keep` are left.
    pub(super) fn evict_orphans(&mut self, keep: usize, wait: bool) -> Result<()> {
        let mut orphans = self.slack_growables.clone();
        orphans.retain(|id| self.growables[id.index()].is_orphan);
        for &id in &orphans[..orphans.len().saturating_sub(keep)] {
            if self.growables[id.index()].is_quiet(wait)? {
                self.unclaim(id)?;
                self.cut_stale(id, 0);
                self.growables.remove(id.index());
                self.slack_growables.retain(|&other| other != id);
            }
        }
        Ok(())
    }

    fn set_used(&mut self, id: GrowableId, len: usize) {
        let growable = &mut self.growables[id.index()];
        growable.used = growable.parts_for(len);
    }

    fn find_orphan(&self, owner: Owner, growth: Growth) -> Result<Option<GrowableId>> {
        for &id in self.slack_growables.iter().rev() {
            let orphan = &self.growables[id.index()];
            let (span, Some(mark)) = (orphan.addresses.span, &orphan.given_up) else { continue };
            let heir = self.tag_at(orphan.owner, mark).owner;
            let suits = orphan.is_orphan
                && span.len >= growth.max_len.unwrap_or(growth.len)
                && span.start.is_multiple_of(growth.align)
                && (heir == owner || !self.is_private(heir) && !self.is_private(owner));
            let is_in_order = heir == owner && orphan.claims.len() == orphan.parts.len();
            if suits && (is_in_order || orphan.is_quiet(false)?) {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    fn reserve_for(&self, growth: Growth) -> Result<AddressRange> {
        let granule = self.settings.granule;
        let generous =
            growth.len.saturating_mul(ADDRESS_FACTOR).max(MIN_ADDRESSES).min(self.capacity());
        let least = round_up(growth.max_len.unwrap_or(growth.len), granule);
        let mut len = if growth.max_len.is_some() { least } else { round_up(generous, granule) };
        loop {
            match AddressRange::reserve(&self.device, len.max(least), growth.align.max(granule)) {
                Err(error) if error.kind() == ErrorKind::AddressSpace && len > least => {
                    len = round_down(len / 4, granule);
                }
                outcome => return outcome,
            }
        }
    }

    /// Maps the chunks a second time in a larger window.
    fn widen(&mut self, id: GrowableId, growth: Growth) -> Result<()> {
        if growth.max_len.is_some() {
            return Err(Error::invalid("a vector cannot grow past its maximum capacity"));
        }
        self.bound_windows()?;
        let addresses = self.reserve_for(growth)?;
        let claimed = self.growables[id.index()].claims.len();
        self.cut_stale(id, claimed);
        self.show(&self.growables[id.index()].homes(0..claimed), addresses.span)?;
        let growable = &mut self.growables[id.index()];
        growable.former.push(std::mem::replace(&mut growable.addresses, addresses));
        Ok(())
    }

    /// Adds spare chunks until the growable has `len` bytes: free ones first, then new ones.
    fn claim(&mut self, id: GrowableId, len: usize, effort: Effort) -> Result<()> {
        let growable = &self.growables[id.index()];
        let (owner, has) = (growable.owner, growable.len(growable.claims.len()));
        // A chunk that is held anyway may overshoot, as far as doubling the vector.
        let overshoot = if self.is_near_limit { 0 } else { has };
        let end = round_up(len, self.settings.granule);
        let most = (end + overshoot).min(growable.addresses.span.len);
        let (mut claims, mut reached) = (Vec::new(), has);
        while reached < end
            && let Some((range, home)) = self.find_free_chunk(owner, most - reached, effort)
        {
            claims.push(self.ranges.take(range, home, Use::Vector));
            reached += home.len;
        }
        let reused = claims.len();
        let outcome = self.create_parts(end.saturating_sub(reached), &mut claims);
        outcome.and_then(|()| self.attach(id, &claims)).inspect_err(|_| {
            for range in claims.drain(reused..) {
                self.release_taken(range);
            }
            for range in claims {
                self.ranges.free(range, self.ranges.tag(range));
            }
        })
    }

    fn find_free_chunk(
        &self,
        owner: Owner,
        most: usize,
        effort: Effort,
    ) -> Option<(RangeId, Span)> {
        let chunks = self.usable(owner).flat_map(|(range, span)| {
            self.chunks.under(span).map(move |chunk| (range, span, chunk.home))
        });
        (chunks.take(effort.patience()))
            .find(|&(_, span, home)| span.covers(home) && home.len <= most)
            .map(|(range, _, home)| (range, home))
    }

    fn create_parts(&mut self, len: usize, claims: &mut Vec<RangeId>) -> Result<()> {
        if len > 0 {
            self.ensure_room(len)?;
        }
        let cut = Cut { chunk_len: self.settings.max_chunk, map_at_home: false, ..self.cut_for(0) };
        for done in (0..len).step_by(cut.chunk_len) {
            claims.push(self.create_anywhere(cut.chunk_len.min(len - done), cut, Use::Vector)?);
        }
        Ok(())
    }

    /// Appends whole chunks to the window, mapping those that are not there already.
    fn attach(&mut self, id: GrowableId, claims: &[RangeId]) -> Result<()> {
        let homes: Vec<_> = claims.iter().map(|&range| self.ranges.span(range)).collect();
        let chunks = homes.iter().filter_map(|home| self.chunks.around(home.start));
        let serials: Vec<_> = chunks.map(|chunk| chunk.serial).collect();
        let growable = &self.growables[id.index()];
        let stale = &growable.parts[growable.claims.len()..];
        let same = stale.iter().zip(&serials).take_while(|&(part, &it)| part.serial == it).count();
        let first_new = growable.claims.len() + same;
        if same < claims.len() {
            self.cut_stale(id, first_new);
            self.show(&homes[same..], self.growables[id.index()].tail(first_new))?;
        }
        let growable = &mut self.growables[id.index()];
        for (home, serial) in homes.into_iter().zip(serials).skip(same) {
            let end = growable.len(growable.parts.len()) + home.len;
            growable.parts.push(Part { home, serial, end });
        }
        growable.claims.extend(claims);
        Ok(())
    }

    /// Unmaps the parts from `first` on. They are stale, so their fence has passed.
    fn cut_stale(&mut self, id: GrowableId, first: usize) {
        let growable = &mut self.growables[id.index()];
        let homes = growable.homes(first..growable.parts.len());
        for addresses in growable.former.iter().chain([&growable.addresses]) {
            let span = addresses.span;
            self.chunks.unmap(&homes, Span::between(span.start + growable.len(first), span.end()));
        }
        growable.parts.truncate(first);
    }

    /// Frees the spare parts at home, which leaves them stale.
    fn unclaim(&mut self, id: GrowableId) -> Result<()> {
        let Growable { owner, used, given_up: Some(ref mark), .. } = self.growables[id.index()]
        else {
            return Ok(());
        };
        let tag = self.tag_at(owner, mark);
        while let Some(&range) = self.growables[id.index()].claims[used..].last() {
            let home = self.ranges.span(range);
            if self.chunks.around(home.start).is_some_and(|chunk| !chunk.is_mapped_at_home()) {
                self.show(&[home], home)?;
            }
            self.ranges.free(range, tag);
            self.growables[id.index()].claims.pop();
        }
        Ok(())
    }
}
