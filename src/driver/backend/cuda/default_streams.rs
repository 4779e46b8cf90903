//! Keeps the pool's default streams in step with those of green contexts.
//!
//! A default stream's handle names a stream of whichever context is current. So a caller in a green
//! context queues work there, while the pool's fences and copies go to its own context.

use vmpool_sys::{self as sys, CUevent, CUresult, CUstream, Driver};

use super::super::{Code, Outcome, StreamHandle};
use super::context::{Context, out};
use super::green;

/// Where green contexts may have work under a default stream's handle.
#[derive(Clone, Copy)]
pub(super) struct GreenWork<'a> {
    context: &'a Context,
    stream: CUstream,
    /// Another thread's green context cannot be named, since it may be destroyed at any time. Only
    /// the calls on the whole context reach it, and those ruin captures.
    is_elsewhere: bool,
}

impl<'a> GreenWork<'a> {
    /// Makes what is next queued on `stream` follow such work, if there can be any.
    pub fn follow(context: &'a Context, stream: StreamHandle) -> Outcome<Option<Self>> {
        let work = if stream.is_default() { Self::find(context, stream.as_raw())? } else { None };
        work.map(|work| work.come_first().map(|()| work)).transpose()
    }

    fn find(context: &'a Context, stream: CUstream) -> Outcome<Option<Self>> {
        let is_here = context.is_left_for_green()?;
        let is_elsewhere = green::threads(context.device) > usize::from(is_here);
        // No wait may cross the edge of a capture.
        let is_free = |driver: &Driver| Ok(green::is_outside_captures(driver, stream));
        let is_due =
            (is_elsewhere || is_here && is_free(context.driver)?) && context.enter(is_free)?;
        Ok(is_due.then_some(Self { context, stream, is_elsewhere }))
    }

    fn come_first(self) -> Outcome {
        let (Self { context, stream, .. }, driver) = (self, self.context.driver);
        if !self.is_elsewhere {
            let event = Event::after(driver, stream)?;
            return context.enter(|_| event.hold_up(stream));
        }
        context.enter(|_| {
            let event = Event::new(driver)?;
            // SAFETY: the context and the event are live.
            match Code::check(unsafe { driver.cuCtxRecordEvent(context.handle(), event.handle) }) {
                // SAFETY: it takes no argument. Drivers before CUDA 12.5 have only this.
                Err(Code::NOT_SUPPORTED) => Code::check(unsafe { driver.cuCtxSynchronize() }),
                outcome => outcome.and_then(|()| event.hold_up(stream)),
            }
        })
    }

    /// Makes their later work follow what has been queued on the stream since.
    pub fn resume(self) -> Outcome {
        let Self { context, stream, is_elsewhere } = self;
        if !is_elsewhere {
            return context.enter(|driver| Event::after(driver, stream))?.hold_up(stream);
        }
        context.enter(|driver| {
            let event = Event::after(driver, stream)?;
            // SAFETY: the context and the event are live.
            Code::check(unsafe {
                match driver.cuCtxWaitEvent(context.handle(), event.handle) {
                    CUresult::NOT_SUPPORTED => driver.cuEventSynchronize(event.handle),
                    result => result,
                }
            })
        })
    }
}

/// An event of the current context. A wait that has been queued outlasts it.
struct Event {
    driver: &'static Driver,
    handle: CUevent,
}

impl Event {
    fn new(driver: &'static Driver) -> Outcome<Self> {
        // SAFETY: `out` passes a pointer to a `CUevent`.
        let handle = out(|to| unsafe { driver.cuEventCreate(to, sys::CU_EVENT_DISABLE_TIMING) })?;
        Ok(Self { driver, handle })
    }

    /// One that follows the work on a default stream.
    fn after(driver: &'static Driver, stream: CUstream) -> Outcome<Self> {
        let event = Self::new(driver)?;
        // SAFETY: the event is live, as a default stream always is.
        Code::check(unsafe { driver.cuEventRecord(event.handle, stream) }).map(|()| event)
    }

    /// Makes a default stream of the context that is current now wait for it.
    fn hold_up(&self, stream: CUstream) -> Outcome {
        // SAFETY: as above.
        Code::check(unsafe { self.driver.cuStreamWaitEvent(stream, self.handle, 0) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is live, and this is its last use.
        _ = unsafe { self.driver.cuEventDestroy(self.handle) };
    }
}
