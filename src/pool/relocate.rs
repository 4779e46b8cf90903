//! The calls that unmap live memory for a while: compaction, and sleep.

use std::sync::atomic::Ordering;

use super::state::State;
use super::{Pool, Shared};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::Heap;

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
    /// It first waits for all work in the context. If the driver keeps failing midway, the pool is
    /// left [asleep](Self::is_asleep) with its data whole, and [`wake`](Self::wake) finishes.
    ///
    /// # Safety
    /// Live addresses are unmapped for a moment. Until this returns, no other thread, device or
    /// process may queue or run work on the pool's memory, and no stream in the context may be in
    /// a capture.
    pub unsafe fn compact(&self) -> Result<usize> {
        self.release_by(|state| self.shared().compact(state))
    }

    /// Gives all of the pool's memory back to the card while every buffer keeps its address, and
    /// returns how many bytes that was. A pool that is asleep stays as it is.
    ///
    /// It first waits for all work in the context. Until [`wake`](Self::wake), buffers can be
    /// dropped, and allocations and copies fail with [`ErrorKind::Asleep`].
    ///
    /// # Safety
    /// As for [`compact`](Self::compact). And until the pool wakes, no kernel or graph may touch
    /// its memory.
    pub unsafe fn sleep(&self, contents: Sleep) -> Result<usize> {
        let keep = contents == Sleep::KeepContents;
        self.release_by(|state| self.shared().relocate(state, |heap| heap.sleep(keep)))
    }

    /// Maps memory under every buffer again. If it cannot have all of it, it takes none and the
    /// pool sleeps on. A pool that is awake stays as it is.
    pub fn wake(&self) -> Result<()> {
        let shared = self.shared();
        let mut state = shared.enter()?;
        let needed = state.heap.dormant_bytes();
        state.heap.wake().map_err(|error| state.explain(error, needed))?;
        shared.is_asleep.store(false, Ordering::Relaxed);
        Ok(())
    }

    /// Whether the pool must be [woken](Self::wake) before it is used.
    pub fn is_asleep(&self) -> bool {
        self.shared().is_asleep()
    }
}

impl Shared {
    pub(super) fn compact(&self, state: &mut State) -> Result<()> {
        self.relocate(state, Heap::compact)
    }

    /// Runs `step` with no work queued anywhere and nothing wholly free left, unless asleep.
    fn relocate(
        &self,
        state: &mut State,
        step: impl FnOnce(&mut Heap) -> Result<()>,
    ) -> Result<()> {
        self.settings.check_can_move()?;
        if state.heap.is_asleep() {
            return Ok(());
        }
        if state.is_any_capturing()? {
            return Err(Error::new(
                ErrorKind::Capturing,
                "cannot compact or sleep during a capture",
            ));
        }
        self.device.synchronize()?;
        state.trim()?;
        let outcome = step(&mut state.heap);
        self.is_asleep.store(state.heap.is_asleep(), Ordering::Relaxed);
        outcome
    }
}
