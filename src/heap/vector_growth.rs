//! Maps memory at the end of a vector, and takes back what a vector has spare.

use super::blocks::Attempt;
use super::state::{Heap, HeapGuard};
use super::vectors::{Growth, Vector, VectorId};
use crate::backend::Purpose;
use crate::bytes::GIB;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Source;
use crate::placement::{
    Decision, Discards, Effort, Owner, RangeId, Request, Reuse, Span, Stitch, Tag, Use, round_down, round_up,
};
use crate::streams::Patience;

/// A vector with no maximum reserves this many times its size, and at least `MIN_ADDRESSES`.
const ADDRESS_FACTOR: usize = 256;
const MIN_ADDRESSES: usize = GIB;

/// How many dropped vectors may keep their memory for new ones.
const MAX_DROPPED: usize = 256;

impl HeapGuard<'_> {
    /// A vector of no capacity, with addresses for `growth`. It takes over a dropped one if it can.
    pub fn open_vector(&mut self, owner: Owner, growth: Growth) -> Result<VectorId> {
        if let Some(id) = self.adopt_dropped(owner, growth) {
            return Ok(id);
        }
        let dropped = self.vectors.idle().filter(|(_, vector)| vector.is_dropped);
        self.wait_on_host(dropped.map(|(_, vector)| vector.given_up).collect(), Patience::Brief)?;
        let adopted = self.adopt_dropped(owner, growth);
        if let Some(id) = adopted.or_else(|| self.adopt_window(owner, growth)) {
            return Ok(id);
        }
        let dropped = self.vectors.idle().rev().filter(|(_, vector)| vector.is_dropped);
        let oldest = dropped.map(|(id, _)| id).nth(MAX_DROPPED);
        if let Some(oldest) = oldest {
            self.while_busy(oldest, |heap| heap.take_back(oldest))?;
            self.evict_windows(0, Patience::None)?;
        }
        self.bound_windows(growth.len)?;
        let addresses = self.reserve_for(growth)?;
        Ok(self.vectors.add(owner, addresses))
    }

    /// Raises the capacity, and says whether `attempt` allowed that. If it takes new addresses, the
    /// old stay valid until [`leave_former`](Heap::leave_former).
    pub fn extend(&mut self, id: VectorId, growth: Growth, attempt: Attempt) -> Result<bool> {
        self.wait_for_jobs(|heap| heap.vectors.get(id).is_busy);
        self.check_awake()?;
        let wanted = round_up(growth.len, self.settings.granule);
        self.while_busy(id, |heap| {
            heap.avoid_overshoot(id, wanted)?;
            if heap.vectors.get(id).mapped() < wanted {
                if attempt.effort <= Effort::Held {
                    return Ok(false);
                }
                if heap.vectors.get(id).addresses.len < wanted {
                    heap.widen(id, growth)?;
                }
                heap.append(id, wanted, attempt)?;
            }
            heap.set_capacity(id, wanted);
            Ok(true)
        })
    }

    /// Takes back spare memory, oldest first, until there are `enough` bytes of it.
    pub(super) fn take_back_spares(&mut self, enough: usize, patience: Patience) -> Result<()> {
        self.vectors.prune();
        let live = self.vectors.idle().filter(|(_, vector)| !vector.is_dropped);
        self.wait_on_host(live.map(|(_, vector)| vector.given_up).collect(), patience)?;
        let mut taken = 0;
        while taken < enough {
            // A live vector may soon need other chunks at those addresses, and could not unmap
            // these without waiting. So it keeps them until their fence has passed.
            let is_ready = |it: &Vector| it.is_dropped || self.streams.has_passed(it.given_up);
            let next = self.vectors.idle().find(|(_, vector)| is_ready(vector));
            let Some((id, spare)) = next.map(|(id, it)| (id, it.mapped() - it.capacity())) else {
                break;
            };
            self.while_busy(id, |heap| heap.take_back(id))?;
            taken += spare;
        }
        Ok(())
    }

    /// Runs `step` with no other thread changing the vector's mappings, and then forgets the vector
    /// if `step` has taken its addresses.
    fn while_busy<T>(&mut self, id: VectorId, step: impl FnOnce(&mut Self) -> T) -> T {
        self.vectors.get_mut(id).is_busy = true;
        let outcome = step(self);
        self.vectors.get_mut(id).is_busy = false;
        if self.vectors.get(id).addresses.len == 0 {
            self.vectors.remove(id);
        }
        outcome
    }

    /// Gives up spare chunks that would take the capacity far past `wanted`, since capacity counts
    /// as live. The host waits for that only if the pool cannot afford the excess.
    fn avoid_overshoot(&mut self, id: VectorId, wanted: usize) -> Result<()> {
        let (room, given_up) = (self.budget.room(), self.vectors.get(id).given_up);
        let excess = self.chunk_end(id, wanted).saturating_sub(wanted);
        if excess > if self.budget.held() > room { 0 } else { wanted } {
            let patience = if excess > room { Patience::Endless } else { Patience::Brief };
            if self.wait_in_job(given_up, patience)? {
                self.take_back(id)?;
            }
        }
        Ok(())
    }

    /// Frees a vector's spare memory at home. A live vector's fence has passed.
    fn take_back(&mut self, id: VectorId) -> Result<()> {
        let vector = self.vectors.get(id);
        let Vector { addresses, given_up, is_dropped, .. } = *vector;
        let (keep, homes) = (vector.capacity(), self.homes(id));
        // A vector's new chunks are mapped at home only now, which makes its growth cheaper.
        let in_window = Span::row(&homes, addresses.start).flat_map(|(home, at)| {
            let spare = at.intersect(Span::between(addresses.start + keep, at.end()));
            self.pages.copies(spare, home.start + (spare.start - at.start))
        });
        let absent = in_window.filter(|(home, _)| self.pages.around(home.start).is_none());
        self.map(self.pages.batch(absent))?;

        let Heap { books, vectors, streams, .. } = &mut **self;
        let tag = if streams.has_passed(given_up) { Tag::ANYONE } else { given_up };
        let vector = vectors.get_mut(id);
        let mut excess = vector.mapped() - keep;
        while let Some(range) = vector.ranges.pop_if(|_| excess > 0) {
            let span = books.ranges.span(range);
            let kept = Span { len: span.len.saturating_sub(excess), ..span };
            excess -= span.len - kept.len;
            match kept.len {
                0 => _ = books.ranges.free(range, tag),
                _ => vector.ranges.push(books.ranges.shrink(range, kept, tag)),
            }
        }
        let mut discards = Discards::default();
        if is_dropped {
            books.windows.add(addresses, &homes, Reuse::ByVector, tag);
            vector.addresses.len = 0;
        } else {
            let all = vector.former.iter().chain([&addresses]);
            discards.unmap.extend(all.map(|it| Span::between(it.start + keep, it.end())));
        }
        let capacity = vector.capacity();
        vectors.resize(id, capacity, keep);
        self.discard(discards);
        Ok(())
    }

    /// Maps the chunks a second time in a larger window.
    fn widen(&mut self, id: VectorId, growth: Growth) -> Result<()> {
        if growth.max_len.is_some() {
            return Err(Error::invalid("a vector cannot grow past its maximum capacity"));
        }
        let (old, new) = (self.vectors.get(id).addresses, self.reserve_for(growth)?);
        let batch = self.pages.batch(self.pages.copies(old, new.start));
        self.map(batch).inspect_err(|_| self.discard(Discards::unreserve(new)))?;
        let vector = self.vectors.get_mut(id);
        vector.former.push(old);
        vector.addresses = new;
        Ok(())
    }

    /// Maps chunks until the vector has `len` bytes: free ones first, then new ones.
    fn append(&mut self, id: VectorId, len: usize, attempt: Attempt) -> Result<()> {
        let vector = self.vectors.get(id);
        let (start, has) = (vector.addresses.start, vector.mapped());
        let align = self.settings.granule;
        let request = Request { owner: vector.owner, len: len - has, align, usage: Use::Vector };
        let Decision::Stitch(Stitch { mut pieces, missing, .. }) = self.decide(request, attempt)?
        else {
            return Err(self.budget.no_room());
        };
        let homes: Vec<_> = pieces.iter().map(|piece| piece.span).collect();
        let new = (missing > 0).then(|| self.vacant(missing)).transpose()?;
        let chunks = new.map_or(Vec::new(), |new| self.cut(new.span, missing, request));
        let created = Span::row(&chunks, start + len - missing);
        let created = created.map(|(_, at)| (at, Source::New(Purpose::General)));
        let batch = self.pages.batch(self.pages.copies_in_row(&homes, start + has).chain(created));

        pieces.extend(new);
        let ranges = self.books.ranges.take_all(&pieces, Use::Pending);
        let outcome = self.map(batch);
        outcome.inspect_err(|_| ranges.iter().for_each(|&it| self.books.ranges.put_back(it)))?;
        self.note_created(&chunks);
        self.attach(id, ranges);
        Ok(())
    }
}

impl Heap {
    /// A vector's address, and its capacity in bytes.
    pub fn vector_span(&self, id: VectorId) -> Span {
        Span { len: self.vectors.get(id).capacity(), ..self.vectors.get(id).addresses }
    }

    /// Lets the addresses that the vector has moved from go, once its queued work has passed.
    pub fn leave_former(&mut self, id: VectorId) {
        let now = self.streams.of(self.vectors.get(id).owner).now();
        for addresses in std::mem::take(&mut self.vectors.get_mut(id).former) {
            self.books.windows.add(addresses, &self.homes(id), Reuse::Never, now);
        }
    }

    /// Makes the whole chunks beyond `len` bytes spare.
    pub fn shrink_vector(&mut self, id: VectorId, len: usize) {
        let vector = self.vectors.get_mut(id);
        vector.given_up = self.streams.of(vector.owner).now();
        self.set_capacity(id, len);
    }

    pub(super) fn drop_vector(&mut self, id: VectorId) {
        self.leave_former(id);
        self.vectors.get_mut(id).is_dropped = true;
        self.shrink_vector(id, 0);
    }

    fn set_capacity(&mut self, id: VectorId, len: usize) {
        self.vectors.resize(id, self.chunk_end(id, len), self.vectors.get(id).mapped());
    }

    /// The offset where the chunk with the vector's `len`th byte ends, if it has that many.
    fn chunk_end(&self, id: VectorId, len: usize) -> usize {
        let vector = self.vectors.get(id);
        let mut end = vector.mapped();
        // From the back, since a vector changes at its end.
        for home in vector.ranges.iter().rev().map(|&range| self.books.ranges.span(range)) {
            let start = end - home.len;
            if start < len.min(end) {
                let last = home.start + (len.min(end) - 1 - start);
                return start + (self.books.chunks.around(last).end() - home.start);
            }
            end = start;
        }
        0
    }

    fn homes(&self, id: VectorId) -> Vec<Span> {
        self.vectors.get(id).ranges.iter().map(|&range| self.books.ranges.span(range)).collect()
    }

    /// Adds pending ranges, which are mapped at the vector's end, to what it has spare.
    fn attach(&mut self, id: VectorId, ranges: Vec<RangeId>) {
        let vector = self.vectors.get_mut(id);
        let (capacity, mut mapped) = (vector.capacity(), vector.mapped());
        for range in ranges {
            self.books.ranges.assign(range, Use::Vector);
            mapped += self.books.ranges.span(range).len;
            vector.ranges.push(range);
        }
        self.vectors.resize(id, capacity, mapped);
    }

    /// Whether a new vector could have these addresses, last used at `tag`.
    fn suits(&self, addresses: Span, tag: Tag, owner: Owner, growth: Growth) -> bool {
        let first_chunk = self.pages.around(addresses.start).map_or(0, |it| it.span.len);
        // Until the fence passes, the first chunk could not make way for a smaller one.
        let is_modest = first_chunk <= 2 * growth.len.max(self.settings.granule / 2);
        addresses.len >= growth.max_len.unwrap_or(growth.len)
            && addresses.start.is_multiple_of(growth.align)
            && (self.streams.has_passed(tag) || tag.owner == owner && is_modest)
    }

    fn adopt_dropped(&mut self, owner: Owner, growth: Growth) -> Option<VectorId> {
        let suits = |it: &Vector| it.is_dropped && self.suits(it.addresses, it.given_up, owner, growth);
        let (id, _) = self.vectors.idle().rfind(|(_, vector)| suits(vector))?;
        let vector = self.vectors.get_mut(id);
        (vector.is_dropped, vector.owner) = (false, owner);
        Some(id)
    }

    /// Takes over the window of a vector whose memory went back to the heap and is free again.
    fn adopt_window(&mut self, owner: Owner, growth: Growth) -> Option<VectorId> {
        let now = self.streams.of(owner).now();
        let suits = |addresses, frees: &[Tag]| {
            frees.iter().chain([&now]).all(|&tag| self.suits(addresses, tag, owner, growth))
        };
        let spot = self.books.windows.find_for_vector(&self.books.free_by_address(owner), suits)?;
        let id = self.vectors.add(owner, self.books.windows.remove(spot.window));
        self.vectors.get_mut(id).given_up = now;
        let ranges = self.books.ranges.take_all(&spot.pieces, Use::Pending);
        self.attach(id, ranges);
        Some(id)
    }

    fn reserve_for(&mut self, growth: Growth) -> Result<Span> {
        let granule = self.settings.granule;
        let generous = growth.len.saturating_mul(ADDRESS_FACTOR).max(MIN_ADDRESSES);
        let least = round_up(growth.max_len.unwrap_or(growth.len), granule);
        let generous = round_up(generous.min(self.budget.capacity()), granule);
        let mut len = if growth.max_len.is_some() { least } else { generous };
        loop {
            match self.pages.reserve(len.max(least), growth.align.max(granule)) {
                Err(error) if error.kind() == ErrorKind::AddressSpace && len > least => {
                    len = round_down(len / 4, granule);
                }
                outcome => return outcome,
            }
        }
    }
}
