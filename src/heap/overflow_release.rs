//! Gives the overflow that has been freed back to the driver.

use super::lock::HeapGuard;
use super::share::FEW_STREAMS;
use super::vectors::VectorId;
use crate::error::Result;
use crate::stream::Timeout;

impl HeapGuard<'_> {
    /// Releases all of it whose work passes within `timeout`.
    pub fn release_overflow(&mut self, timeout: Timeout) -> Result<()> {
        // A heap that sleeps needs the addresses of its windows to wake.
        if !self.has_freed_overflow() || self.asleep.is_some() {
            return Ok(());
        }
        self.finish_briefly(FEW_STREAMS)?;
        for id in self.overflow_givers().collect::<Vec<_>>() {
            self.take_back_overflow(id, timeout)?;
        }
        self.wait_on_host_for_all(self.streams.marks(self.space.windows.spent_frees()), timeout)?;
        if self.asleep.is_none() {
            self.evict_passed(0);
        }
        self.device.retry_owed()
    }

    /// A dropped vector leaves a window, which waits for its fence. A live one must wait itself.
    fn take_back_overflow(&mut self, id: VectorId, timeout: Timeout) -> Result<()> {
        if let Some(live) = self.vectors.donor(id).filter(|it| !it.is_dropped) {
            self.wait_on_host(live.given_up, timeout)?;
        }
        match self.vectors.donor(id) {
            Some(it) if it.is_dropped || self.streams.has_passed(it.given_up) => {
                self.while_busy(id, |heap| heap.take_back(id))
            }
            _ => Ok(()),
        }
    }
}
