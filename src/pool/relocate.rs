//! The calls that unmap live memory for a while: compaction, and sleep.

use super::handle::Pool;
use crate::error::Result;
use crate::relocate;

/// What [`Pool::sleep`] does with the contents of live memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sleep {
    /// Keeps them in host memory, and puts them back on waking.
    KeepContents,
    /// Forgets them. After waking every value is unspecified.
    DiscardContents,
}

impl Pool {
    /// Gives back the free parts of partly used chunks, and returns how many bytes that was.
    /// Every address and every byte stays as it was. It works on a full card.
    ///
    /// Only a pool that [may compact](crate::PoolBuilder::compact_before_out_of_memory) has such
    /// chunks. In any other this is a [`trim`](Self::trim).
    ///
    /// It fails with [`Exported`](crate::ErrorKind::Exported) while any block is exported.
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
    /// returns how many bytes that was. A pool that is asleep stays as it is.
    /// [Dedicated](crate::Stream::alloc_dedicated) blocks stay on the card, with their contents.
    ///
    /// It fails with [`Exported`](crate::ErrorKind::Exported) while any block is exported.
    ///
    /// It first waits for all work in the context. Until [`wake`](Self::wake), buffers can be
    /// dropped, and allocations and copies fail with [`Asleep`](crate::ErrorKind::Asleep).
    ///
    /// # Safety
    /// As for [`compact`](Self::compact), outside registrations included. And until the pool wakes,
    /// no kernel or graph may touch its memory.
    pub unsafe fn sleep(&self, contents: Sleep) -> Result<usize> {
        let keep = contents == Sleep::KeepContents;
        self.release_by(|heap| relocate::sleep(heap, &self.shared().own_stream, keep))
    }

    /// Maps memory under every buffer again. If it cannot have all of it, it takes none and the
    /// pool sleeps on. A pool that is awake stays as it is.
    pub fn wake(&self) -> Result<()> {
        relocate::wake(&mut *self.shared().heap.enter()?)
    }

    /// Whether the pool must be [woken](Self::wake) before it is used.
    pub fn is_asleep(&self) -> bool {
        self.shared().device.is_asleep()
    }
}
