//! The calls that unmap live memory for a while: compaction, and sleep.

use super::handle::Pool;
use crate::alloc::{Fallbacks, Kind, Need, obtain};
use crate::error::Result;
use crate::placement::Effort;
use crate::relocate::{self, Choice, Sleep};
use crate::small::Drain;

impl Pool {
    /// Gives back the free parts of partly used chunks, and returns how many bytes that was.
    /// Every address and every byte stays as it was. It works on a full card.
    ///
    /// Only a pool that [may compact](crate::PoolBuilder::compact_before_out_of_memory) has such
    /// chunks. In any other this is a [`trim`](Self::trim).
    ///
    /// It fails with [`Exported`](crate::ErrorKind::Exported) while an importer has a block.
    ///
    /// It first waits for all work in the context. If the driver keeps failing midway, the pool is
    /// left [asleep](Self::is_asleep) with its data whole, and [`wake`](Self::wake) finishes.
    ///
    /// # Safety
    /// Live addresses are unmapped for a moment. Until this returns, no other thread, device or
    /// process may queue or run work on the pool's memory, and no stream in the context may be in
    /// a capture.
    ///
    /// Other physical memory comes to lie at those addresses. So nothing that keeps the old memory,
    /// such as a registration with NCCL, UCX or a network card, may be used afterwards, unless it
    /// is of a [dedicated](crate::Stream::alloc_dedicated) block.
    pub unsafe fn compact(&self) -> Result<usize> {
        self.release_by(|heap| relocate::compact(heap, &self.shared().own_stream))
    }

    /// Gives all of the pool's memory back to the card while every buffer keeps its address, and
    /// returns how many bytes that was. A pool that is asleep stays as it is. Every [tag](crate::Tag)
    /// sleeps too. [Dedicated](crate::Stream::alloc_dedicated) blocks stay on the card, with their contents.
    ///
    /// It first waits for all work in the context. Until [`wake`](Self::wake), buffers can be
    /// dropped, and allocations and copies fail with [`Asleep`](crate::ErrorKind::Asleep).
    ///
    /// It fails with [`Exported`](crate::ErrorKind::Exported) while an importer has a block that would
    /// sleep, and with [`Unsupported`](crate::ErrorKind::Unsupported) if the host has too little memory
    /// for the contents. Nothing is lost by any failure. If the driver keeps failing midway, the pool is
    /// left asleep.
    ///
    /// # Safety
    /// As for [`compact`](Self::compact), outside registrations included. And until the pool wakes,
    /// no kernel or graph may touch its memory.
    pub unsafe fn sleep(&self, contents: Sleep) -> Result<usize> {
        self.sleep_chosen(Choice::All, contents)
    }

    /// Maps memory under every buffer again, those of every [tag](crate::Tag) included. If it cannot
    /// have all of that, it takes none, and what slept sleeps on. Giving the backup back to the system
    /// may wait for running kernels.
    pub fn wake(&self) -> Result<()> {
        self.wake_chosen(Choice::All)
    }

    /// Whether the whole pool sleeps, and must be [woken](Self::wake) before it is used.
    pub fn is_asleep(&self) -> bool {
        self.shared().device.is_asleep()
    }

    pub(super) fn sleep_chosen(&self, choice: Choice, contents: Sleep) -> Result<usize> {
        self.release_by(|heap| relocate::sleep(heap, choice, contents, &self.shared().own_stream))
    }

    /// It finds room as any request does, so it can have the pool's cache.
    pub(super) fn wake_chosen(&self, choice: Choice) -> Result<()> {
        let heap = &mut self.shared().heap.enter()?;
        let Some(len) = relocate::lack(heap, choice)? else { return Ok(()) };
        // While the whole pool sleeps, nothing that a callback could free is on the card.
        let _fallbacks = heap.device.is_asleep().then(Fallbacks::card_only);
        let need = Need { kind: Kind::Wake, ..Need::new(len, Drain::Idle) };
        obtain(self.stream.state(), heap, need, |heap, attempt| {
            (attempt.effort > Effort::Held).then(|| relocate::wake(heap, choice)).transpose()
        })
    }
}
