//! The slow steps, each made with the heap unlocked so that other streams go on.

use std::thread;
use std::time::Duration;

use super::lock::HeapGuard;
use crate::driver::{Batch, Call, Discards, Purpose};
use crate::error::{Error, ErrorKind, Result};
use crate::placement::Stamp;
use crate::stream::{Mark, Timeout};

/// How often a thread looks whether others have finished their driver calls.
const POLL: Duration = Duration::from_micros(100);

impl HeapGuard<'_> {
    /// Runs `step` with the heap unlocked. The heap cannot go to sleep meanwhile, and a thread that
    /// finds no memory waits for the outcome before it gives up.
    pub(super) fn job<R>(&mut self, step: impl FnOnce() -> R) -> R {
        self.jobs += 1;
        let outcome = self.unlocked(step);
        self.jobs -= 1;
        outcome
    }

    /// As [`job`](Self::job), with `len` bytes of the budget kept for it.
    pub(super) fn job_with_room<R>(&mut self, len: usize, step: impl FnOnce() -> R) -> R {
        self.budget.promised += len;
        let outcome = self.job(step);
        self.budget.promised -= len;
        outcome
    }

    /// Makes a batch's mappings, or else none. The budget has room for its new chunks on the card.
    pub(super) fn map(&mut self, batch: Batch) -> Result<()> {
        let on_host = batch.bytes_for(Purpose::Overflow);
        self.budget.check_overflow(on_host)?;
        self.budget.promised_overflow += on_host;
        let mappings = self.job_with_room(batch.new_bytes(), || batch.run());
        self.budget.promised_overflow -= on_host;
        self.pages.insert(mappings?);
        Ok(())
    }

    /// Gives back addresses that no queued work can reach, and the chunks that were only there.
    pub(super) fn discard(&mut self, discards: Discards) {
        let garbage = self.pages.remove(discards);
        self.job(|| drop(garbage));
    }

    /// Waits for the free that `stamp` names, and says whether it has passed.
    pub(super) fn wait_on_host(&mut self, stamp: Stamp, timeout: Timeout) -> Result<bool> {
        self.streams.mark(stamp).map_or(Ok(true), |mark| self.job(|| mark.wait_on_host(timeout)))
    }

    /// Waits for `marks`. Each is then known to have passed, if it has.
    pub(super) fn wait_on_host_for_all(
        &mut self,
        marks: Vec<Mark>,
        timeout: Timeout,
    ) -> Result<()> {
        if marks.is_empty() {
            Ok(())
        } else {
            self.job(|| Mark::wait_on_host_for_all(marks, timeout))
        }
    }

    /// Lets other threads go on with their jobs for as long as `is_waiting`.
    pub(super) fn wait_for_jobs(&mut self, is_waiting: impl Fn(&Self) -> bool) {
        while is_waiting(self) {
            self.pause();
        }
    }

    pub(super) fn pause(&mut self) {
        self.unlocked(|| thread::sleep(POLL));
    }

    /// Opens all memory, now and later, to another device. One thread at a time calls this.
    pub fn allow_peer(&mut self, peer: u32) -> Result<()> {
        if self.is_open_to(peer) {
            return Ok(());
        }
        if !self.device.call(Call::CanAccessPeer, |backend| backend.can_be_reached_by(peer))? {
            let message = format!("device {peer} has no path to this device's memory");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let (imports, peers) = (self.imports.live(), [&self.peers[..], &[peer]].concat());
        self.unlocked(|| imports.into_iter().try_for_each(|import| import.open_to(&peers)))?;
        self.pages.peers.push(peer);
        // A batch that is under way knows nothing of the peer.
        self.wait_for_jobs(|heap| heap.jobs > 0);
        let mut done_up_to = 0;
        while let Some(end) =
            self.pages.open_next(done_up_to).inspect_err(|_| _ = self.pages.peers.pop())?
        {
            done_up_to = end;
            self.unlocked(thread::yield_now);
        }
        self.peers.push(peer);
        Ok(())
    }

    pub fn is_open_to(&self, device: u32) -> bool {
        device == self.device.backend().ordinal() || self.peers.contains(&device)
    }
}
