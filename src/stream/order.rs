//! Makes one stream wait for another, with events that never cross the edge of a capture.

use super::event::Event;
use super::raw::RawStream;
use crate::driver::Call;
use crate::error::{Error, Result};
use crate::sync::Unpoisoned;

impl RawStream {
    /// Makes later work here wait, on the GPU, for what `other` has queued so far.
    pub fn wait_on_gpu(&self, other: &Self) -> Result<()> {
        if self.is_in_step_with(other)? { Ok(()) } else { other.signal(self) }
    }

    /// Waits for `other`, unless that would cross the edge of a capture: it would ruin one, or
    /// draw this stream into one. Says whether it waited.
    pub fn try_wait_on_gpu(&self, other: &Self) -> Result<bool> {
        if self.is_in_step_with(other)? {
            return Ok(true);
        }
        let waited = match (self.capture()?, other.capture()?) {
            (None, None) => other.record_outside_capture()?.map(|event| self.wait_event(&event)),
            (ours, theirs) => (ours == theirs).then(|| other.signal(self)),
        };
        Ok(waited.transpose()?.is_some())
    }

    /// Whether the two are one stream. It fails if neither could ever wait for the other.
    fn is_in_step_with(&self, other: &Self) -> Result<bool> {
        if self.device.backend().machine() != other.device.backend().machine() {
            return Err(Error::invalid("these streams belong to different backends or host cards"));
        }
        Ok(std::ptr::eq(self, other) || self.id.is_some() && self.id == other.id)
    }

    fn record(&self) -> Result<Event> {
        if self.is_stand_in {
            self.synchronize()?;
        }
        self.record_on(None)
    }

    /// Records `spare`, or else an event that is not in use.
    fn record_on(&self, spare: Option<Event>) -> Result<Event> {
        let own = spare.or_else(|| self.own_events.lock().unpoisoned().pop());
        let event = own.map_or_else(|| Event::take(&self.device), Ok)?;
        // SAFETY: the stream and the event are live, and of one context.
        self.call(Call::Record, |backend, stream| unsafe { backend.record(event.handle, stream) })?;
        Ok(event)
    }

    /// Makes `other` wait for the work here so far, which may be in a capture.
    fn signal(&self, other: &Self) -> Result<()> {
        let event = self.record()?;
        let waited = other.wait_event(&event);
        self.own_events.lock().unpoisoned().push(event);
        waited
    }

    pub(super) fn record_outside_capture(&self) -> Result<Option<Event>> {
        while !self.is_capturing()? {
            let event = self.record()?;
            // A capture that the pool was not told of may have begun in between, and even be over.
            // The event is then part of it, and a query or a wait would ruin it.
            if !(self.is_exposed() && (self.is_capturing()? || event.was_captured()?)) {
                return Ok(Some(event));
            }
            self.own_events.lock().unpoisoned().push(event);
        }
        Ok(None)
    }

    /// As [`record_outside_capture`](Self::record_outside_capture), for a stream that has begun to
    /// rest. It leaves [`Event::was_captured`], which costs as much as the record, to whoever first
    /// needs the event: usually nobody does.
    pub(super) fn record_unconfirmed(
        &self,
        spare: Option<Event>,
        is_capturing: impl Fn(&Self) -> Result<bool>,
    ) -> Result<Option<Event>> {
        if is_capturing(self)? {
            return Ok(None);
        }
        let event = self.record_on(spare)?;
        if !is_capturing(self)? {
            return Ok(Some(event));
        }
        self.own_events.lock().unpoisoned().push(event);
        Ok(None)
    }

    pub(super) fn wait_event(&self, event: &Event) -> Result<()> {
        // SAFETY: the stream and the event are live, and callers check that they share a machine.
        self.queue(Call::WaitEvent, |b, stream| unsafe { b.wait_event(stream, event.handle) })
    }
}

#[cfg(test)]
mod tests {
    use crate::Pool;
    use crate::testing::HostCard;

    #[test]
    fn an_event_from_a_capture_serves_no_other_stream() {
        let card = HostCard::new(1 << 30);
        let pool = Pool::builder().host(card.clone()).build().unwrap();
        let streams = [(); 2].map(|()| pool.create_stream().unwrap());
        let [capturing, other] = streams.each_ref().map(|stream| &stream.state().raw);
        let first = capturing.record().unwrap().handle;
        card.begin_capture(&streams[0]).unwrap();
        // The host backend refuses the wait, but only after the event has been recorded.
        other.wait_on_gpu(capturing).unwrap_err();
        assert_ne!(other.record().unwrap().handle, first);
        card.end_capture(&streams[0]).unwrap();
        assert_eq!(capturing.record().unwrap().handle, first);
    }
}
