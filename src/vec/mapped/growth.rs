//! Maps memory at the end of a vector.

use super::addresses::reserve_addresses;
use super::table::{Growth, VectorId, Vectors};
use crate::driver::{Discards, Purpose, Source};
use crate::error::{Error, Result};
use crate::heap::{Attempt, Heap, HeapGuard};
use crate::overflow;
use crate::placement::{Decision, Effort, Request, Stamp, Stitch, Use};
use crate::span::{Span, round_up};
use crate::stream::Timeout;
use crate::sync::Backoff;
use crate::tuning::MOVED_VECTOR_MARGIN_SHARE;

impl VectorId {
    /// Raises the capacity, and says whether `attempt` allowed that. If it takes new addresses, the
    /// old stay valid until [`leave_former`](Self::leave_former).
    pub fn extend(
        self,
        heap: &mut HeapGuard<'_>,
        growth: Growth,
        attempt: Attempt,
    ) -> Result<bool> {
        let wanted = round_up(growth.len, heap.settings.granule);
        let is_mapped_ahead = |heap: &Heap| {
            Vectors::of(heap).filling == Some(self) && self.get(heap).mapped() >= wanted
        };
        let mut backoff = Backoff::default();
        while self.get(heap).is_busy && !is_mapped_ahead(heap) {
            heap.unlocked(|| backoff.pause());
        }
        self.check_awake(heap)?;
        if is_mapped_ahead(heap) {
            self.set_capacity(heap, wanted);
            return Ok(true);
        }
        self.while_busy(heap, |heap| {
            self.avoid_overshoot(heap, wanted)?;
            if self.get(heap).mapped() < wanted {
                if attempt.effort <= Effort::Held {
                    return Ok(false);
                }
                if self.get(heap).addresses.len < wanted {
                    self.move_to_more_addresses(heap, growth)?;
                }
                match attempt.overflow {
                    None => self.append(heap, wanted, attempt)?,
                    Some(_) => self.append_with_overflow(heap, wanted, attempt)?,
                }
            }
            self.set_capacity(heap, wanted);
            Ok(true)
        })
    }

    /// Gives up spare chunks that would take the capacity far past `wanted`, since capacity counts
    /// as live. The host waits for that only if the pool cannot afford the excess.
    fn avoid_overshoot(self, heap: &mut HeapGuard<'_>, wanted: usize) -> Result<()> {
        let (room, given_up) = (heap.budget.room(), self.get(heap).given_up);
        let excess = self.get(heap).chunk_end(wanted).saturating_sub(wanted);
        if excess > if heap.budget.held() > room { 0 } else { wanted } {
            let timeout = if excess > room { Timeout::Never } else { Timeout::Brief };
            if heap.wait_on_host(given_up, timeout)? {
                self.take_back(heap)?;
            }
        }
        Ok(())
    }

    /// Maps the chunks a second time, at the start of a longer range of addresses.
    fn move_to_more_addresses(self, heap: &mut HeapGuard<'_>, growth: Growth) -> Result<()> {
        if growth.max_len.is_some() {
            return Err(Error::invalid("a vector cannot grow past its maximum capacity"));
        }
        let (old, new) =
            (self.get(heap).addresses, reserve_addresses(heap, growth, MOVED_VECTOR_MARGIN_SHARE)?);
        let batch = heap.pages.batch(heap.pages.aliases(old, new.start));
        heap.map(batch).inspect_err(|_| heap.discard(Discards::unreserve(new)))?;
        let vector = self.get_mut(heap);
        vector.former.push(old);
        vector.addresses = new;
        Ok(())
    }

    /// The request for what the vector lacks of `len` bytes.
    fn request(self, heap: &Heap, len: usize) -> Request {
        let (vector, align) = (self.get(heap), heap.settings.granule);
        Request { owner: vector.owner, len: len - vector.mapped(), align, usage: Use::Vector }
    }

    /// Maps chunks until the vector has `len` bytes: free ones first, then new ones.
    pub fn append(self, heap: &mut HeapGuard<'_>, len: usize, attempt: Attempt) -> Result<()> {
        let (request, end) = (self.request(heap, len), self.get(heap).addresses.start + len);
        // For a vector, a stitch only names the free chunks. No window is made.
        let Decision::Stitch(Stitch { mut pieces, missing, .. }) = heap.decide(request, attempt)?
        else {
            return Err(heap.budget.no_room());
        };
        // Free pieces may be some that the stream has only just freed. Should they end up spare,
        // others must wait for that.
        let frees = pieces.iter().map(|piece| heap.space.ranges.stamp(piece.range));
        let frees = frees.chain([self.get(heap).given_up]);
        let last = frees.filter(|&it| !heap.streams.has_passed(it)).max_by_key(|it| it.epoch);
        debug_assert!(last.is_none_or(|stamp| stamp.owner == request.owner));
        let primaries: Vec<_> = pieces.iter().map(|piece| piece.span).collect();
        let new = (missing > 0).then(|| heap.vacant(request.owner, missing)).transpose()?;
        let chunks = new.map_or(Vec::new(), |new| heap.cut(new.span, missing, request));
        // New chunks are mapped only in the vector. `take_back` makes their primary mappings.
        let created = Span::row(&chunks, end - missing);
        let created = created.map(|(_, at)| (at, Source::New(Purpose::General)));
        let reused = heap.pages.aliases_in_row(&primaries, end - request.len);
        let batch = heap.pages.batch(reused.chain(created));

        pieces.extend(new);
        let ranges = heap.space.ranges.take_all(&pieces, Use::Pending);
        let outcome = heap.map(batch);
        outcome.inspect_err(|_| ranges.iter().for_each(|&it| heap.space.ranges.put_back(it)))?;
        heap.space.chunks_mut().add(&chunks);
        self.get_mut(heap).given_up = last.unwrap_or(Stamp::ANYONE);
        self.attach(heap, ranges);
        Ok(())
    }

    /// As [`append`](Self::append), with host memory for what the card lacks.
    fn append_with_overflow(
        self,
        heap: &mut HeapGuard<'_>,
        len: usize,
        attempt: Attempt,
    ) -> Result<()> {
        let request = self.request(heap, len);
        let (_, on_host) = overflow::divide(heap, request, attempt)?;
        if on_host < request.len {
            self.append(heap, len - on_host, attempt)?;
            // If the rest fails this is spare, and the stream may have only just freed it.
            self.get_mut(heap).given_up = self.now(heap);
        }
        let rest = Span::between(len - on_host, len).moved(0, self.get(heap).addresses.start);
        for name in overflow::map_chunks(heap, rest)? {
            self.push(heap, name, None);
        }
        Ok(())
    }
}
