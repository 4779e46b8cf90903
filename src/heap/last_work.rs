//! Gives the memory of a dropped pool back once the last work on it is over.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use crate::driver::{Code, Device};
use crate::error::Result;
use crate::retry;
use crate::stream::{Mark, Timeout};

/// The work that may still reach some memory of `device`.
pub(crate) struct LastWork {
    pub device: Arc<Device>,
    pub marks: Vec<Mark>,
    /// Whether it may also be on streams of the context that the pool has never seen.
    pub is_on_any_stream: bool,
}

impl LastWork {
    /// Blocks until it has passed. False if a capture or a scope keeps some from being waited for.
    pub fn wait(&self) -> Result<bool> {
        for mark in &self.marks {
            if !or_dead(mark.wait_on_host(Timeout::Never))? {
                return Ok(false);
            }
        }
        if self.is_on_any_stream {
            or_dead(self.device.synchronize().map(|()| true))
        } else {
            Ok(true)
        }
    }

    /// Drops `memory` after the work: now if it can be waited for, and otherwise in the background.
    pub fn then_drop(self, memory: impl Send + 'static) {
        let devices = self.marks.iter().map(|mark| &mark.timeline.device);
        // Nothing may be asked of a context that its owner is free to destroy.
        let may_ask_later = devices.chain([&self.device]).all(|device| device.keeps_context());
        // If the work can never be waited for, a leak is better than a fault.
        let mut memory = ManuallyDrop::new(Some(memory));
        let mut step = move || match self.wait() {
            Ok(has_passed) => memory.take_if(|_| has_passed).is_some(),
            Err(error) => !error.code().is_some_and(Code::may_pass),
        };
        let is_done = step() || step();
        if !is_done && may_ask_later {
            retry::in_background(step);
        }
    }
}

/// Nothing runs in a dead context.
fn or_dead(has_passed: Result<bool>) -> Result<bool> {
    match has_passed {
        Err(error) if error.code().is_some_and(Code::is_fatal) => Ok(true),
        outcome => outcome,
    }
}
