//! Private copies of uploads, each kept until its stream has read it.
//!
//! The driver may read the source of an asynchronous copy at any time until the copy has run, even
//! if it is pageable. It promises to stage the synchronous copy only.

use std::collections::VecDeque;
use std::sync::Mutex;

use super::super::{Backend, EventHandle, Outcome};
use crate::sync::Unpoisoned;

/// Each copy with the event that follows its upload.
#[derive(Default)]
pub(super) struct Staging(Mutex<VecDeque<(EventHandle, Vec<u8>)>>);

impl Staging {
    /// An event for the next upload. It looks at two earlier ones, so those cannot pile up.
    pub fn take_event(&self, backend: &impl Backend) -> Outcome<EventHandle> {
        match [self.pop_passed(backend), self.pop_passed(backend)] {
            [Some(event), Some(extra)] => {
                // SAFETY: the event is live, and nothing else has it.
                let _ = unsafe { backend.destroy_event(extra) };
                Ok(event)
            }
            [first, second] => first.or(second).map_or_else(|| backend.create_event(), Ok),
        }
    }

    pub fn keep(&self, event: EventHandle, bytes: Vec<u8>) {
        self.0.lock().unpoisoned().push_back((event, bytes));
    }

    /// Waits for every upload.
    pub fn finish(&self, backend: &impl Backend) {
        for (event, bytes) in self.0.lock().unpoisoned().drain(..) {
            // SAFETY: the event is live, and nothing else has it.
            match unsafe { backend.synchronize_event(event).and(backend.destroy_event(event)) } {
                Ok(()) => drop(bytes),
                Err(_) => std::mem::forget(bytes),
            }
        }
    }

    fn pop_passed(&self, backend: &impl Backend) -> Option<EventHandle> {
        let (event, bytes) = self.0.lock().unpoisoned().pop_front()?;
        // SAFETY: the event is live.
        let has_passed = unsafe { backend.has_passed(event) } == Ok(true);
        if !has_passed {
            self.keep(event, bytes);
        }
        has_passed.then_some(event)
    }
}
