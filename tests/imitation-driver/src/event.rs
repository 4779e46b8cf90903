//! Events. A `CUevent` is the host backend's handle plus one, so that none is null.

use std::ffi::c_uint;

use vmpool_sys::{CUresult, CUstream};

use crate::backend::{Backend, Code, EventHandle, Outcome};
use crate::driver::{Driver, Out, require, serve};

impl Driver {
    /// A live event.
    fn event(&self, raw: usize) -> Outcome<EventHandle> {
        require(self.event_owners.contains_key(&raw), Code::INVALID_HANDLE)?;
        Ok(EventHandle(raw - 1))
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<usize>, _flags: c_uint) -> CUresult {
    serve(|driver| {
        let context = driver.current()?;
        let raw = driver.card.create_event()?.0 + 1;
        driver.event_owners.insert(raw, context);
        event.set(raw)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(raw: usize) -> CUresult {
    serve(|driver| {
        let event = driver.event(raw)?;
        driver.event_owners.remove(&raw);
        driver.card.lock().work.destroy_event(event)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(raw: usize, stream: CUstream) -> CUresult {
    serve(|driver| {
        let (event, stream) = (driver.event(raw)?, driver.ordered_stream(stream)?);
        let is_of_same_context = driver.event_owners[&raw] == driver.streams[&stream].context;
        require(is_of_same_context, Code::INVALID_HANDLE)?;
        // SAFETY: both handles were just found live.
        unsafe { driver.card_for(stream).record(event, stream) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: usize) -> CUresult {
    serve(|driver| {
        driver.refuse_during_captures()?;
        // SAFETY: `event` gives only live handles.
        require(unsafe { driver.card.has_passed(driver.event(event)?) }?, Code::NOT_READY)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: usize) -> CUresult {
    serve(|driver| {
        driver.refuse_during_captures()?;
        // SAFETY: `event` gives only live handles.
        unsafe { driver.card.synchronize_event(driver.event(event)?) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: CUstream, event: usize, _flags: c_uint) -> CUresult {
    serve(|driver| {
        let (event, stream) = (driver.event(event)?, driver.ordered_stream(stream)?);
        // SAFETY: both handles were just found live.
        unsafe { driver.card_for(stream).wait_event(stream, event) }
    })
}
