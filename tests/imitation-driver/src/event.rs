//! Events. A `CUevent` is the host backend's handle plus one, so that none is null.

use std::ffi::c_uint;

use vmpool_sys::{CUresult, CUstream};

use crate::backend::{Backend, Code, EventHandle, Outcome};
use crate::driver::{Driver, Out, export, require, serve};

impl Driver {
    /// A live event.
    pub fn event(&self, raw: usize) -> Outcome<EventHandle> {
        require(self.event_owners.contains_key(&raw), Code::INVALID_HANDLE)?;
        Ok(EventHandle(raw - 1))
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: usize) -> CUresult {
    crate::inspect::begin_wait();
    serve(|driver| {
        driver.refuse_during_captures()?;
        // SAFETY: `event` gives only live handles.
        unsafe { driver.card.synchronize_event(driver.event(event)?) }
    })
}

export!(
    fn cuEventCreate(&mut self, event: Out<usize>, _flags: c_uint) -> Outcome {
        let context = self.current()?;
        let raw = self.card.create_event()?.0 + 1;
        self.event_owners.insert(raw, context);
        event.set(raw)
    }

    fn cuEventDestroy_v2(&mut self, raw: usize) -> Outcome {
        let event = self.event(raw)?;
        self.event_owners.remove(&raw);
        self.card.lock().work.destroy_event(event)
    }

    fn cuEventRecord(&mut self, raw: usize, stream: CUstream) -> Outcome {
        let (event, stream) = (self.event(raw)?, self.ordered_stream(stream)?);
        let is_of_same_context = self.event_owners[&raw] == self.streams[&stream].context;
        require(is_of_same_context, Code::INVALID_HANDLE)?;
        // SAFETY: both handles were just found live.
        unsafe { self.card_for(stream).record(event, stream) }
    }

    fn cuEventQuery(&mut self, event: usize) -> Outcome {
        self.refuse_during_captures()?;
        // SAFETY: `event` gives only live handles.
        require(unsafe { self.card.has_passed(self.event(event)?) }?, Code::NOT_READY)
    }

    fn cuStreamWaitEvent(&mut self, stream: CUstream, event: usize, _flags: c_uint) -> Outcome {
        let (event, stream) = (self.event(event)?, self.ordered_stream(stream)?);
        // SAFETY: both handles were just found live.
        unsafe { self.card_for(stream).wait_event(stream, event) }
    }
);
