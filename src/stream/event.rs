//! A driver event, taken from its device's spares.

use std::sync::Arc;

use crate::driver::{Call, Code, Device, EventHandle};
use crate::error::Result;

/// Outside a capture it can be recorded again at once: a wait keeps what it saw when it was queued.
pub(super) struct Event {
    pub handle: EventHandle,
    device: Arc<Device>,
}

impl Event {
    /// A spare one of the device's, for the caller to record.
    pub fn take(device: &Arc<Device>) -> Result<Self> {
        Ok(Self { handle: device.take_event()?, device: Arc::clone(device) })
    }

    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is live.
        self.device.call(Call::Query, |backend| unsafe { backend.has_passed(self.handle) })
    }

    /// Whether it was recorded in a capture that has ended, and so marks no point in any work.
    pub fn was_captured(&self) -> Result<bool> {
        let refusals = [Code::CAPTURED_EVENT, Code::INVALID_VALUE];
        match self.has_passed() {
            Err(error) if error.code().is_some_and(|code| refusals.contains(&code)) => Ok(true),
            outcome => outcome.map(|_| false),
        }
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        self.device.call(Call::SynchronizeEvent, |b| unsafe { b.synchronize_event(self.handle) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.device.return_event(self.handle);
    }
}
