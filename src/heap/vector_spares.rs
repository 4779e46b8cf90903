//! What a vector gives up, and how the heap takes it back.

use super::lock::HeapGuard;
use super::state::Heap;
use super::vectors::{Home, Part, Vector, VectorId};
use crate::driver::Discards;
use crate::error::Result;
use crate::placement::{Owner, Reuse, Stamp, Traffic};
use crate::span::Span;
use crate::stream::{Role, Timeout};

/// How many vectors of each kind a miss looks at, unless memory is short.
const FEW_VECTORS: usize = 32;

/// Held may pass the peak in use by this fraction before spare memory is taken back. Vectors that
/// grow side by side would otherwise take from each other what they are all about to need.
pub(super) const SLACK: usize = 16;

impl HeapGuard<'_> {
    /// Takes back spare memory until there are `enough` bytes of it. `usize::MAX` takes it all.
    pub(super) fn take_back_spares(&mut self, enough: usize, timeout: Timeout) -> Result<()> {
        let (is_short, peak) = (enough == usize::MAX, self.vectors.peak_in_use);
        if is_short {
            self.vectors.peak_in_use = 0;
            self.stop_mapping_ahead();
        } else if enough <= self.budget.room() && self.budget.held() + enough <= peak + peak / SLACK
        {
            return Ok(());
        }
        let most = if is_short { usize::MAX } else { FEW_VECTORS };
        let with_spare = self.vectors.with_spare().take(most);
        let marks = self.streams.marks(with_spare.map(|(_, vector)| vector.given_up));
        self.wait_on_host_for_all(marks, timeout)?;
        if is_short {
            // Vectors may have asked again meanwhile.
            self.stop_mapping_ahead();
        }
        let donors =
            self.vectors.dropped().rev().take(most).chain(self.vectors.with_spare().take(most));
        let mut taken = 0;
        for id in donors.map(|(id, _)| id).collect::<Vec<_>>() {
            // A live vector may soon need other chunks at those addresses, and could not unmap
            // these without waiting. So it keeps them until their fence has passed.
            let is_ready = |it: &&Vector| it.is_dropped || self.streams.has_passed(it.given_up);
            if let Some(vector) = self.vectors.donor(id).filter(is_ready).filter(|_| taken < enough)
            {
                taken += vector.mapped() - vector.capacity();
                self.while_busy(id, |heap| heap.take_back(id))?;
            }
        }
        if is_short && taken > 0 {
            self.shrink_reservations();
        }
        Ok(())
    }

    /// Waits for the background thread's step, which is a few driver calls and no fence.
    fn stop_mapping_ahead(&mut self) {
        self.vectors.expect_nothing();
        while self.vectors.filling.is_some() {
            self.pause();
            self.vectors.expect_nothing();
        }
    }

    /// Runs `step` with no other thread changing the vector's mappings, and then forgets the vector
    /// if `step` has taken its addresses.
    pub(super) fn while_busy<T>(&mut self, id: VectorId, step: impl FnOnce(&mut Self) -> T) -> T {
        self.vectors.get_mut(id).is_busy = true;
        let outcome = step(self);
        self.vectors.get_mut(id).is_busy = false;
        if self.vectors.get(id).addresses.len == 0 {
            self.vectors.remove(id);
        }
        outcome
    }

    /// Frees a vector's spare memory at home. A live vector's fence has passed.
    pub(super) fn take_back(&mut self, id: VectorId) -> Result<()> {
        self.check_awake()?;
        let vector = self.vectors.get(id);
        let Vector { addresses, given_up, is_dropped, is_reserved, .. } = *vector;
        let (keep, homes) = (vector.capacity(), self.homes(id));
        let first = vector.parts.partition_point(|it| it.place.start < keep);
        let spare_len: usize = vector.parts[first..].iter().map(|part| part.place.len).sum();
        let count = vector.parts.len() - first;
        // A vector's new chunks are mapped at home only now, which makes its growth cheaper.
        let spare = vector.parts.iter().zip(&homes).skip(first);
        let absent =
            spare.filter(|(it, home)| !it.is_overflow() && self.pages.around(home.start).is_none());
        let at_home =
            absent.flat_map(|(it, home)| self.pages.copies(it.at(addresses.start), home.start));
        self.map(self.pages.batch(at_home))?;

        let Heap { space, vectors, streams, overflow, .. } = &mut **self;
        let stays = is_reserved && streams.get(given_up.owner).is_some_and(|it| it.is_private);
        let stamp = if streams.has_passed(given_up) && !stays { Stamp::ANYONE } else { given_up };
        let vector = vectors.get_mut(id);
        // The vector may have been dropped meanwhile, and lost its shared parts.
        let mut reuse = Reuse::ByVector;
        for part in vector.parts.drain(vector.parts.len() - count..) {
            match part.home {
                Home::Range(range) => _ = space.ranges.free(range, stamp),
                Home::Host(home) => {
                    overflow.remove_part(home);
                    reuse = Reuse::Never;
                }
            }
        }
        let mut discards = Discards::default();
        if is_dropped {
            match vector.window.take() {
                Some(window) => _ = space.windows.leave(window, stamp),
                None => _ = space.windows.add(addresses, &homes, reuse, stamp),
            }
            vector.addresses.len = 0;
        } else if vector.window.is_none() {
            let all = vector.former.iter().chain([&addresses]);
            discards.unmap.extend(all.map(|it| Span::between(it.start + keep, it.end())));
        }
        let (capacity, mapped) = (vector.capacity(), vector.mapped() - spare_len);
        vectors.resize(id, capacity, mapped);
        self.discard(discards);
        Ok(())
    }
}

impl Heap {
    /// Lets the addresses that the vector has moved from go, once its queued work has passed.
    pub fn leave_former(&mut self, id: VectorId) {
        let now = self.streams.of(self.vectors.get(id).owner).now();
        for addresses in std::mem::take(&mut self.vectors.get_mut(id).former) {
            self.space.windows.add(addresses, &self.homes(id), Reuse::Never, now);
        }
    }

    /// Makes the whole chunks beyond `len` bytes spare. None of them is shared.
    pub fn shrink_vector(&mut self, id: VectorId, len: usize) {
        let vector = self.vectors.get_mut(id);
        vector.given_up = self.streams.of(vector.owner).now();
        self.set_capacity(id, len);
    }

    pub(super) fn drop_vector(&mut self, id: VectorId) {
        self.leave_former(id);
        let (owner, homes) = (self.vectors.get(id).owner, self.homes(id));
        let before = self.shared_bytes(id);
        self.claim(id);
        let last_held = before - self.shared_bytes(id);
        self.streams.count(owner, Traffic { bytes: -(last_held as isize), ..Traffic::default() });
        self.credit(owner, last_held);
        let now = self.streams.of(owner).now();
        let shared = self.vectors.get_mut(id).parts.extract_if(.., |part| part.is_shared);
        let shared: Vec<_> = shared.collect();
        shared.iter().for_each(|&part| *self.sharers(part) -= 1);

        let vector = self.vectors.get_mut(id);
        (vector.is_dropped, vector.given_up) = (true, now);
        if !shared.is_empty() {
            // As a window, it stops showing the others' chunks when those are released.
            let windows = &mut self.space.windows;
            let window = windows.add(vector.addresses, &homes, Reuse::Never, now);
            vector.window = Some(windows.enter(window, Vec::new()));
        }
        let mapped = vector.parts.iter().map(|part| part.place.len).sum();
        self.vectors.resize(id, 0, mapped);
    }

    /// Gives `bytes` back to the allowance of `owner`, if that is a reservation.
    pub fn credit(&mut self, owner: Owner, bytes: usize) {
        let record = self.streams.of(owner);
        record.allowance += if matches!(record.role, Role::Reservation { .. }) { bytes } else { 0 };
    }

    pub(super) fn set_capacity(&mut self, id: VectorId, len: usize) {
        self.vectors.resize(id, self.chunk_end(id, len), self.vectors.get(id).mapped());
        self.vectors.note_peak(self.in_use());
    }

    /// The offset where the chunk with the vector's `len`th byte ends, if it has that many.
    pub fn chunk_end(&self, id: VectorId, len: usize) -> usize {
        let vector = self.vectors.get(id);
        let reached = &vector.parts[vector.parts_in(Span { start: 0, len })];
        reached.last().map_or(0, |part| part.place.end())
    }

    fn homes(&self, id: VectorId) -> Vec<Span> {
        self.vectors.get(id).parts.iter().map(|&part| self.home_of(part)).collect()
    }

    pub(super) fn home_of(&self, part: Part) -> Span {
        match part.home {
            Home::Range(range) => self.space.ranges.span(range),
            Home::Host(home) => home,
        }
    }
}
