//! Addresses for a vector: those of a dropped one, with its memory, or else new ones.

use super::lock::HeapGuard;
use super::state::Heap;
use super::vectors::{Growth, Vector, VectorId};
use crate::bytes::GIB;
use crate::error::{ErrorKind, Result};
use crate::placement::{Effort, Owner, Stamp, Use};
use crate::span::{Span, round_down, round_up};
use crate::stream::Timeout;

/// A vector with no maximum reserves this many times its size, and at least `MIN_ADDRESSES`.
const ADDRESS_FACTOR: usize = 256;
const MIN_ADDRESSES: usize = GIB;

/// How many dropped vectors may keep their memory for new ones.
const MAX_DROPPED: usize = 256;

impl HeapGuard<'_> {
    /// A vector of no capacity, with addresses for `growth`. It takes over a dropped one if it can.
    pub fn open_vector(&mut self, owner: Owner, growth: Growth) -> Result<VectorId> {
        if !growth.adopts {
            // Such vectors leave windows behind that nobody can take over.
            while let Some(id) = self.dropped_fork() {
                self.while_busy(id, |heap| heap.take_back(id))?;
            }
            self.evict_windows(0, Timeout::Zero)?;
        } else if let Some(id) = self.adopt(owner, growth)? {
            return Ok(id);
        }
        let oldest = self.vectors.dropped().rev().map(|(id, _)| id).nth(MAX_DROPPED);
        if let Some(oldest) = oldest {
            self.while_busy(oldest, |heap| heap.take_back(oldest))?;
            self.evict_windows(0, Timeout::Zero)?;
        }
        self.bound_windows(growth.len)?;
        let addresses = self.reserve_for(growth)?;
        let id = self.vectors.add(owner, addresses, growth.rank);
        self.vectors.get_mut(id).is_reserved = self.streams.of(owner).is_private;
        Ok(id)
    }

    fn adopt(&mut self, owner: Owner, growth: Growth) -> Result<Option<VectorId>> {
        if let Some(id) = self.adopt_dropped(owner, growth) {
            return Ok(Some(id));
        }
        let dropped = self.vectors.dropped().take(MAX_DROPPED);
        let marks = self.streams.marks(dropped.map(|(_, vector)| vector.given_up));
        self.wait_on_host_for_all(marks, Timeout::Brief)?;
        Ok(self.adopt_dropped(owner, growth).or_else(|| self.adopt_window(owner, growth)))
    }
}

impl Heap {
    /// Whether a new vector could have these addresses, last used at `stamp`.
    fn suits(&self, addresses: Span, stamp: Stamp, owner: Owner, growth: Growth) -> bool {
        let first_chunk = self.pages.around(addresses.start).map_or(0, |it| it.span.len);
        // Until the fence passes, the first chunk could not make way for a smaller one.
        let is_medium = first_chunk <= 2 * growth.len.max(self.settings.granule / 2);
        addresses.len >= growth.max_len.unwrap_or(growth.len)
            && addresses.start.is_multiple_of(growth.align)
            && (self.streams.has_passed(stamp) || stamp.owner == owner && is_medium)
    }

    fn dropped_fork(&self) -> Option<VectorId> {
        let mut last = self.vectors.dropped().rev().take(MAX_DROPPED);
        last.find(|(_, vector)| vector.window.is_some()).map(|(id, _)| id)
    }

    fn first_dropped(&self, owner: Owner, growth: Growth) -> Option<(VectorId, &Vector)> {
        self.vectors.dropped().take(MAX_DROPPED).find(|(_, it)| {
            it.window.is_none()
                && !(self.device.overflow() > 0 && it.has_spare_overflow())
                && !it.is_reserved
                && self.suits(it.addresses, it.given_up, owner, growth)
        })
    }

    /// Takes over the first dropped vector that suits. So when a step repeats, each of its vectors
    /// finds the memory that it grew into before.
    fn adopt_dropped(&mut self, owner: Owner, growth: Growth) -> Option<VectorId> {
        let (id, _) = self.first_dropped(owner, growth)?;
        let vector = self.vectors.get_mut(id);
        (vector.is_dropped, vector.owner) = (false, owner);
        let mapped = vector.mapped();
        self.vectors.resize(id, 0, mapped);
        Some(id)
    }

    /// Whether a vector that would still fit a block should take over a dropped one. The block
    /// would likely be cut from that very memory, which would then have to be mapped all over again.
    pub fn has_vector_waiting(&self, owner: Owner, growth: Growth) -> bool {
        let first = self.first_dropped(owner, growth).and_then(|(_, it)| it.parts.first());
        let starts_small = first.is_some_and(|part| part.place.len == self.settings.granule);
        // The granule counts as live from then on, so few may have one that they do not need.
        let are_few =
            self.vectors.live_count() * self.settings.granule < self.budget.capacity() / 32;
        starts_small && are_few && self.budget.held() <= self.budget.room()
    }

    /// Takes over the window of a vector whose memory went back to the heap and is free again.
    fn adopt_window(&mut self, owner: Owner, growth: Growth) -> Option<VectorId> {
        let now = self.streams.of(owner).now();
        self.space.ranges.join_neighbours(owner, Effort::Normal.depth());
        let suits = |addresses, frees: &[Stamp]| {
            frees.iter().chain([&now]).all(|&stamp| self.suits(addresses, stamp, owner, growth))
        };
        let spot = self
            .space
            .windows
            .find_for_vector(&self.space.free_by_address(owner, Effort::Normal.depth()), suits)?;
        // Each part is one range, so no chunk may lie in two.
        if spot.pieces.iter().any(|it| self.space.chunks.cover(it.span) != it.span) {
            return None;
        }
        let id = self.vectors.add(owner, self.space.windows.remove(spot.window), growth.rank);
        self.vectors.get_mut(id).given_up = now;
        let ranges = self.space.ranges.take_all(&spot.pieces, Use::Pending);
        self.attach(id, ranges);
        Some(id)
    }

    pub(super) fn reserve_for(&mut self, growth: Growth) -> Result<Span> {
        let granule = self.settings.granule;
        let generous = growth.len.saturating_mul(ADDRESS_FACTOR).max(MIN_ADDRESSES);
        let least = round_up(growth.max_len.unwrap_or(growth.len), granule);
        let most = self.budget.capacity() + self.settings.overflow;
        let generous = round_up(generous.min(most), granule);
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
