//! Gives memory and addresses back to the driver, only ever after their fences have passed.

use super::{Heap, Ticket};
use crate::backend::{Call, Code, MemoryKind};
use crate::error::{Error, ErrorKind, Result};
use crate::memory;
use crate::placement::{Owner, RangeId, Span, Tag, Use};

impl Heap {
    /// Releases every chunk that is wholly free and safe for anyone, and all idle addresses.
    pub fn trim(&mut self) -> Result<()> {
        if self.settings.is_fixed {
            return Ok(());
        }
        self.device.retry_owed()?;
        self.evict_windows(0, true)?;
        self.evict_orphans(0, true)?;
        let free = self.ranges.largest(Owner::ANYONE);
        let whole =
            free.filter_map(|range| Some((range, self.chunks.whole(self.ranges.span(range))?)));
        for (range, whole) in whole.filter(|(_, whole)| whole.len > 0).collect::<Vec<_>>() {
            let taken = self.ranges.take(range, whole, Use::Block);
            self.release_taken(taken);
        }
        for gap in self.ranges.largest(Owner::VACANT).collect::<Vec<_>>() {
            let span = self.ranges.span(gap);
            if self.ranges.remove_region(gap) {
                self.regions.retain(|region| region.span != span);
            }
        }
        self.ranges.reset_peak();
        self.short_growth = 0;
        self.device.check_owed()?;
        self.look_at_card()
    }

    /// Frees a block whose work has all passed. A chunk of its own goes back to the driver, as it
    /// is too large to be good for much else.
    pub fn free_idle(&mut self, ticket: Ticket, tag: Tag) {
        match ticket {
            Ticket::Dedicated(range) if !self.is_asleep() => self.release_taken(range),
            _ => self.free(ticket, tag),
        }
    }

    /// Releases the chunks of a taken range, which are whole and which no work can touch.
    pub(super) fn release_taken(&mut self, range: RangeId) {
        self.chunks.release(self.ranges.span(range));
        let gap = self.ranges.free(range, Tag::VACANT);
        if self.settings.kind == MemoryKind::Managed {
            self.ranges.remove_region(gap);
        }
        self.reckon();
    }

    /// Opens all memory, now and later, to another device.
    pub fn allow_peer(&mut self, peer: u32) -> Result<()> {
        if self.is_open_to(peer) {
            return Ok(());
        }
        if !self.device.call(Call::CanAccessPeer, |backend| backend.can_be_reached_by(peer))? {
            let message = format!("device {peer} has no path to this device's memory");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let peers = [&self.peers[..], &[peer]].concat();
        for chunk in self.chunks.iter() {
            for start in chunk.places() {
                memory::open(&self.device, Span { start, len: chunk.home.len }, &peers)?;
            }
        }
        self.peers = peers;
        Ok(())
    }

    pub fn is_open_to(&self, device: u32) -> bool {
        device == self.device.backend().ordinal() || self.peers.contains(&device)
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        let is_dead = |error: Error| error.code().is_some_and(Code::is_fatal);
        let is_quiet = (self.wait_for_all_work().or_else(|_| self.wait_for_all_work()))
            .unwrap_or_else(is_dead);
        if !is_quiet {
            // Queued work may still reach this memory, and a leak is better than a fault.
            use std::mem::{forget, take};
            forget((take(&mut self.chunks), take(&mut self.regions)));
            forget((take(&mut self.windows), take(&mut self.growables)));
        }
    }
}
