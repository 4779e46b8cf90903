//! The streams, other than its own, that have used a block.

use std::sync::{Arc, Mutex};

use once_cell::race::OnceBox;

use super::Stream;
use crate::error::{Error, ErrorKind, Result};
use crate::streams::Mark;
use crate::sync::Unpoisoned;

/// One word, and no allocation, for a block that never has a guest.
#[derive(Default)]
pub(crate) struct Guests(OnceBox<Mutex<Vec<Stream>>>);

impl Guests {
    #[inline]
    pub fn never_came(&self) -> bool {
        self.0.get().is_none()
    }

    pub fn add(&self, stream: &Stream) {
        let mut guests = self.0.get_or_init(Box::default).lock().unpoisoned();
        if !guests.iter().any(|guest| Arc::ptr_eq(&guest.lane().raw, &stream.lane().raw)) {
            guests.push(stream.primary().clone());
        }
    }

    pub fn list(&self) -> Vec<Stream> {
        self.0.get().map_or_else(Vec::new, |guests| guests.lock().unpoisoned().clone())
    }

    /// Makes `stream` wait for what every guest has queued so far. Says whether that could be
    /// done for all: no wait crosses the edge of a capture.
    pub fn precede(&self, stream: &Stream) -> Result<bool> {
        self.list().iter().try_fold(true, |all, guest| Ok(stream.follow(guest)? && all))
    }

    /// As [`precede`](Self::precede), for when memory is about to go and no guest may be missed.
    pub fn join(&self, stream: &Stream) -> Result<()> {
        if self.precede(stream)? {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Capturing, "a stream that has used this memory is in a capture"))
    }

    /// Blocks until every guest's work is done, and then forgets them.
    pub fn see_out(&self) -> Result<()> {
        let Some(guests) = self.0.get() else { return Ok(()) };
        // Held throughout, so that a second thread cannot find the list empty too early.
        let mut guests = guests.lock().unpoisoned();
        guests.iter().try_for_each(Stream::synchronize)?;
        guests.clear();
        Ok(())
    }

    /// Forgets the guests, and gives the point that each has reached. Their fences are recorded
    /// at once, since a later one would wait for later work too.
    pub fn leave(&mut self) -> Vec<Mark> {
        let mark = |guest: &Stream| {
            let lane = guest.lane();
            let mark = lane.timeline.mark();
            if let Err(error) = lane.timeline.fence(mark.epoch) {
                lane.shared.device.report(error);
            }
            mark
        };
        std::mem::take(self).list().iter().map(mark).collect()
    }
}
