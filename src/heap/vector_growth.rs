//! Maps memory at the end of a vector.

use std::thread;

use super::blocks::Attempt;
use super::lock::HeapGuard;
use super::state::Heap;
use super::vector_spares::SLACK;
use super::vectors::{Growth, Home, Part, VectorId};
use crate::driver::{Discards, Purpose, Source};
use crate::error::{Error, Result};
use crate::placement::{Decision, Effort, RangeId, Request, Stamp, Stitch, Use};
use crate::span::{Span, round_up};
use crate::stream::Timeout;

impl HeapGuard<'_> {
    /// Raises the capacity, and says whether `attempt` allowed that. If it takes new addresses, the
    /// old stay valid until [`leave_former`](Heap::leave_former).
    pub fn extend(&mut self, id: VectorId, growth: Growth, attempt: Attempt) -> Result<bool> {
        let wanted = round_up(growth.len, self.settings.granule);
        let is_ahead = |heap: &Self| {
            heap.vectors.filling == Some(id) && heap.vectors.get(id).mapped() >= wanted
        };
        // That is a few driver calls, and a sleep would outlast them.
        while self.vectors.get(id).is_busy && !is_ahead(self) {
            self.unlocked(thread::yield_now);
        }
        self.check_awake()?;
        if is_ahead(self) {
            self.set_capacity(id, wanted);
            return Ok(true);
        }
        self.while_busy(id, |heap| {
            heap.avoid_overshoot(id, wanted)?;
            if heap.vectors.get(id).mapped() < wanted {
                if attempt.effort <= Effort::Held {
                    return Ok(false);
                }
                if heap.vectors.get(id).addresses.len < wanted {
                    heap.widen(id, growth)?;
                }
                match attempt.overflow {
                    None => heap.append(id, wanted, attempt)?,
                    Some(_) => heap.append_with_overflow(id, wanted, attempt)?,
                }
            }
            heap.set_capacity(id, wanted);
            Ok(true)
        })
    }

    /// Maps up to `piece` more bytes of what the vector expects, as spare, and says whether to go
    /// on. It touches no stream, since the program may be capturing on any.
    pub fn map_ahead(&mut self, id: VectorId, piece: usize) -> Result<bool> {
        // A clean-up that is owed may be a wait for a stream.
        self.check_awake().and_then(|()| self.device.check_owed())?;
        let vector = self.vectors.get(id);
        let (has, more) = (vector.mapped(), vector.due().min(piece));
        if more == 0 {
            return Ok(false);
        }
        if vector.is_busy || self.vectors.requests > 0 {
            self.pause();
            return Ok(true);
        }
        self.while_busy(id, |heap| {
            heap.vectors.filling = Some(id);
            let timeout = Timeout::NoDriverCall;
            let outcome = heap.take_back_spares(more, timeout).and_then(|()| {
                let attempt = Attempt { effort: heap.effort_ahead(), timeout, overflow: None };
                heap.append(id, has + more, attempt)
            });
            heap.vectors.filling = None;
            outcome.map(|()| heap.vectors.get(id).due() > 0)
        })
    }

    /// While much is free, no new memory is mapped ahead. The free memory may only lack a fence,
    /// which the vector's own request will record.
    fn effort_ahead(&self) -> Effort {
        let held = self.budget.held();
        let free = held.saturating_sub(self.space.ranges.taken().0);
        if free > (held / SLACK).max(4 * self.settings.granule) {
            Effort::Held
        } else {
            Effort::Normal
        }
    }

    /// Gives up spare chunks that would take the capacity far past `wanted`, since capacity counts
    /// as live. The host waits for that only if the pool cannot afford the excess.
    fn avoid_overshoot(&mut self, id: VectorId, wanted: usize) -> Result<()> {
        let (room, given_up) = (self.budget.room(), self.vectors.get(id).given_up);
        let excess = self.chunk_end(id, wanted).saturating_sub(wanted);
        if excess > if self.budget.held() > room { 0 } else { wanted } {
            let timeout = if excess > room { Timeout::Never } else { Timeout::Brief };
            if self.wait_on_host(given_up, timeout)? {
                self.take_back(id)?;
            }
        }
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
        // Free pieces may be some that the stream has only just freed. Should they end up spare,
        // others must wait for that.
        let frees = pieces.iter().map(|piece| self.space.ranges.stamp(piece.range));
        let frees = frees.chain([self.vectors.get(id).given_up]);
        let last =
            frees.filter(|&stamp| !self.streams.has_passed(stamp)).max_by_key(|stamp| stamp.epoch);
        debug_assert!(last.is_none_or(|stamp| stamp.owner == request.owner));
        let homes: Vec<_> = pieces.iter().map(|piece| piece.span).collect();
        let new = (missing > 0).then(|| self.vacant(request.owner, missing)).transpose()?;
        let chunks = new.map_or(Vec::new(), |new| self.cut(new.span, missing, request));
        let created = Span::row(&chunks, start + len - missing);
        let created = created.map(|(_, at)| (at, Source::New(Purpose::General)));
        let batch = self.pages.batch(self.pages.copies_in_row(&homes, start + has).chain(created));

        pieces.extend(new);
        let ranges = self.space.ranges.take_all(&pieces, Use::Pending);
        let outcome = self.map(batch);
        outcome.inspect_err(|_| ranges.iter().for_each(|&it| self.space.ranges.put_back(it)))?;
        self.space.chunks_mut().add(&chunks);
        self.vectors.get_mut(id).given_up = last.unwrap_or(Stamp::ANYONE);
        self.attach(id, ranges);
        Ok(())
    }

    /// As [`append`](Self::append), with host memory for what the card lacks.
    fn append_with_overflow(&mut self, id: VectorId, len: usize, attempt: Attempt) -> Result<()> {
        let vector = self.vectors.get(id);
        let (owner, start, has) = (vector.owner, vector.addresses.start, vector.mapped());
        let request =
            Request { owner, len: len - has, align: self.settings.granule, usage: Use::Vector };
        let (_, on_host) = self.divide(request, attempt)?;
        if len - on_host > has {
            self.append(id, len - on_host, attempt)?;
            // If the rest fails this is spare, and the stream may have only just freed it.
            self.vectors.get_mut(id).given_up = self.streams.of(owner).now();
        }
        let places: Vec<_> =
            Span::between(len - on_host, len).tiles(self.settings.max_chunk).collect();
        let new = places.iter().map(|it| (it.moved(0, start), Source::New(Purpose::Overflow)));
        self.map(self.pages.batch(new))?;
        for place in places {
            let home = Home::Host(self.overflow.add_part(place.len));
            self.vectors.get_mut(id).parts.push(Part { home, place, is_shared: false });
        }
        let capacity = self.vectors.get(id).capacity();
        self.vectors.resize(id, capacity, len);
        Ok(())
    }
}

impl Heap {
    /// A vector's address, and its capacity in bytes.
    pub fn vector_span(&self, id: VectorId) -> Span {
        Span { len: self.vectors.get(id).capacity(), ..self.vectors.get(id).addresses }
    }

    /// Notes that `len` bytes in all should be mapped ahead for the vector.
    pub fn expect_growth(&mut self, id: VectorId, len: usize) {
        self.vectors.expect(id, len);
        self.vectors.note_peak(self.in_use());
    }

    /// Adds pending ranges, which are whole chunks mapped at the vector's end, to what it has spare.
    pub(super) fn attach(&mut self, id: VectorId, ranges: Vec<RangeId>) {
        let vector = self.vectors.get_mut(id);
        let (capacity, mut mapped) = (vector.capacity(), vector.mapped());
        for range in ranges {
            let range = self.space.ranges.give(range, vector.owner, Use::Vector);
            let mut rest = Some(range);
            while let Some(home) = rest {
                let span = self.space.ranges.span(home);
                let chunk = self.space.chunks.around(span.start);
                rest = (chunk.len < span.len).then(|| self.space.ranges.split(home, chunk.end()));
                let place = Span { start: mapped, ..chunk };
                vector.parts.push(Part { home: Home::Range(home), place, is_shared: false });
                mapped = place.end();
            }
        }
        self.vectors.resize(id, capacity, mapped);
    }
}
