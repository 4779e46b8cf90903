//! Jobs: driver calls and waits, each made with the heap unlocked so that other streams go on.

use std::thread;

use super::state::{Heap, HeapGuard};
use crate::driver::{Batch, Discards};
use crate::error::Result;
use crate::placement::Stamp;
use crate::stream::{Mark, Timeout};
use crate::tuning::JOB_POLL;

#[cfg(test)]
thread_local! {
    /// Tells a test that this thread has begun to wait for another's job.
    pub(crate) static BEFORE_PAUSE: std::cell::Cell<Option<std::sync::mpsc::Sender<()>>> =
        const { std::cell::Cell::new(None) };
}

impl HeapGuard<'_> {
    /// Runs `step` with the heap unlocked. The heap cannot go to sleep meanwhile, and a thread that
    /// finds no memory waits for the outcome before it gives up.
    pub fn job<R>(&mut self, step: impl FnOnce() -> R) -> R {
        self.job_with_room(0, step)
    }

    /// As [`job`](Self::job), with `len` bytes of the budget kept for it.
    pub fn job_with_room<R>(&mut self, len: usize, step: impl FnOnce() -> R) -> R {
        self.jobs += 1;
        self.budget.promised += len;
        let end = |heap: &mut Heap| {
            heap.jobs -= 1;
            heap.budget.promised -= len;
        };
        self.finally(|heap| heap.unlocked(step), end)
    }

    /// Runs `step`, in which the pool may take the room that it usually leaves to libraries.
    pub fn with_whole_card<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.budget.desperate += 1;
        let step = |heap: &mut Self| heap.budget.look_at_card().and_then(|()| step(heap));
        self.finally(step, |heap| {
            heap.budget.desperate -= 1;
            heap.budget.look_at_card().unwrap_or_else(|error| heap.device.report(error));
        })
    }

    /// Makes a batch's mappings, or else none. The budget has room for its new chunks on the card.
    pub fn map(&mut self, batch: Batch) -> Result<()> {
        let mappings = self.job_with_room(batch.new_bytes(), || batch.run());
        self.pages.insert(mappings?);
        Ok(())
    }

    /// Gives back addresses that no queued work can reach, and the chunks that were only there.
    pub fn discard(&mut self, discards: Discards) {
        let removed = self.pages.remove(discards);
        self.job(|| removed.finish()).into_iter().for_each(|it| self.pages.addresses.add_spare(it));
    }

    /// Waits for the free that `stamp` names, and says whether it has passed.
    pub fn wait_on_host(&mut self, stamp: Stamp, timeout: Timeout) -> Result<bool> {
        self.streams.mark(stamp).map_or(Ok(true), |mark| self.wait(|| mark.wait_on_host(timeout)))
    }

    /// Waits for `marks`. Each is then known to have passed, if it has.
    pub fn wait_on_host_for_all(&mut self, marks: Vec<Mark>, timeout: Timeout) -> Result<()> {
        if marks.is_empty() {
            Ok(())
        } else {
            self.wait(|| Mark::wait_on_host_for_all(marks, timeout))
        }
    }

    /// A job that maps nothing, and may last for as long as the program's work does.
    fn wait<R>(&mut self, step: impl FnOnce() -> R) -> R {
        self.waits += 1;
        self.finally(|heap| heap.job(step), |heap| heap.waits -= 1)
    }

    /// Lets other threads go on with their jobs for as long as `is_waiting`.
    pub fn wait_for_jobs(&mut self, is_waiting: impl Fn(&Self) -> bool) {
        while is_waiting(self) {
            self.pause();
        }
    }

    pub fn pause(&mut self) {
        #[cfg(test)]
        BEFORE_PAUSE.take().map(|test| test.send(()));
        self.unlocked(|| thread::sleep(JOB_POLL));
    }
}
