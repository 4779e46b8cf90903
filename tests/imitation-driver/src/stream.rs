//! Streams, the handles that name default ones, the order that the legacy one imposes, and the
//! calls that ruin a capture.

use std::ffi::c_uint;

use vmpool_sys::{self as sys, CUstream};

use crate::backend::host::{Host, Task};
use crate::backend::{Backend, Code, Outcome, StreamHandle};
use crate::driver::{Capture, ContextHandle, Driver, Kind, Out, Stream, export, require};

const GLOBAL: c_uint = sys::CU_STREAM_CAPTURE_MODE_GLOBAL;
const RELAXED: c_uint = sys::CU_STREAM_CAPTURE_MODE_RELAXED;

impl Driver {
    /// The stream that `raw` means on this thread, in its current context.
    pub fn stream(&mut self, raw: CUstream) -> Outcome<StreamHandle> {
        let (owner, kind) = if raw.is_null() || raw == sys::CU_STREAM_LEGACY {
            (None, Kind::Legacy)
        } else if raw == sys::CU_STREAM_PER_THREAD {
            (Some(self.thread_number()), Kind::Blocking)
        } else {
            return self.created_stream(raw);
        };
        let context = self.current()?;
        if let Some(&stream) = self.context(context)?.default_streams.get(&owner) {
            return Ok(stream);
        }
        let stream = self.create_stream(kind)?;
        self.context(context)?.default_streams.insert(owner, stream);
        Ok(stream)
    }

    /// As [`stream`](Self::stream), for a call that queues or waits there.
    pub fn ordered_stream(&mut self, raw: CUstream) -> Outcome<StreamHandle> {
        let stream = self.stream(raw)?;
        for earlier in self.implicitly_followed(stream) {
            if self.streams[&earlier].capture.is_some() {
                self.ruin_capture(earlier);
                return Err(Code::STREAM_CAPTURE_IMPLICIT);
            }
            self.follow(stream, earlier)?;
        }
        Ok(stream)
    }

    /// As [`ordered_stream`](Self::ordered_stream), for work that needs a current context.
    pub fn working_stream(&mut self, raw: CUstream) -> Outcome<StreamHandle> {
        self.current()?;
        self.ordered_stream(raw)
    }

    /// The streams whose earlier work comes before what is next queued on `stream`.
    pub fn implicitly_followed(&self, stream: StreamHandle) -> Vec<StreamHandle> {
        let Stream { context, kind, capture, .. } = &self.streams[&stream];
        let followed = match kind {
            Kind::Legacy => Kind::Blocking,
            Kind::Blocking if capture.is_none() => Kind::Legacy,
            _ => return Vec::new(),
        };
        self.streams_where(|other| other.context == *context && other.kind == followed)
    }

    pub fn streams_where(&self, test: impl Fn(&Stream) -> bool) -> Vec<StreamHandle> {
        self.streams.iter().filter(|(_, stream)| test(stream)).map(|(&handle, _)| handle).collect()
    }

    /// The device that a live stream is on.
    pub fn card_for(&self, stream: StreamHandle) -> Host {
        self.card_of(self.streams[&stream].device)
    }

    pub fn submit(&self, stream: StreamHandle, task: Task) -> Outcome {
        self.card_for(stream).on(stream, |work, id, space| work.submit(id, task, space))
    }

    pub fn wait_for(&self, stream: StreamHandle) -> Outcome {
        self.card_for(stream).on(stream, |work, id, space| work.synchronize_stream(id, space))
    }

    pub fn destroy_stream(&mut self, stream: StreamHandle) -> Outcome {
        self.streams.remove(&stream);
        self.card.lock().work.destroy_stream(stream)
    }

    /// For a call that a graph could not replay. It fails, and ruins each capture whose mode and
    /// the thread's forbid it.
    pub fn refuse_during_captures(&mut self) -> Outcome {
        let (thread, mode) = (self.thread_number(), self.thread().capture_mode);
        if mode == RELAXED {
            return Ok(());
        }
        let forbids = |capture: Capture| match capture.thread == thread {
            true => capture.mode != RELAXED,
            false => capture.mode == GLOBAL && mode == GLOBAL,
        };
        let offended = self.streams_where(|stream| stream.capture.is_some_and(forbids));
        offended.iter().for_each(|&stream| self.ruin_capture(stream));
        require(offended.is_empty(), Code::STREAM_CAPTURE_UNSUPPORTED)
    }

    fn ruin_capture(&self, stream: StreamHandle) {
        self.wait_for(stream).expect_err("a wait for a capturing stream ruins its capture");
    }

    /// Makes what is next queued on `stream` wait for all that is now queued on `earlier`.
    pub fn follow(&self, stream: StreamHandle, earlier: StreamHandle) -> Outcome {
        let event = self.card.create_event()?;
        // SAFETY: the event is new, and the driver lists only live streams.
        unsafe {
            self.card_for(earlier).record(event, earlier)?;
            self.card_for(stream).wait_event(stream, event)?;
            self.card.destroy_event(event)
        }
    }

    pub fn create_stream(&mut self, kind: Kind) -> Outcome<StreamHandle> {
        let (context, device) = (self.current()?, self.current_device()?);
        let stream = self.card_of(device).create_stream()?;
        self.streams.insert(stream, Stream { context, device, kind, capture: None });
        Ok(stream)
    }

    /// Its handle is the host backend's, whose values are used again as the driver's are.
    fn created_stream(&self, raw: CUstream) -> Outcome<StreamHandle> {
        let stream = StreamHandle(raw.addr());
        require(self.streams.contains_key(&stream), Code::INVALID_HANDLE).map(|()| stream)
    }
}

export!(
    fn cuStreamCreate(&mut self, stream: Out<CUstream>, flags: c_uint) -> Outcome {
        let kind =
            if flags == sys::CU_STREAM_NON_BLOCKING { Kind::NonBlocking } else { Kind::Blocking };
        stream.set(self.create_stream(kind)?.as_raw())
    }

    fn cuStreamDestroy_v2(&mut self, stream: CUstream) -> Outcome {
        self.destroy_stream(self.created_stream(stream)?)
    }

    fn cuStreamGetId(&mut self, stream: CUstream, id: Out<u64>) -> Outcome {
        let stream = self.stream(stream)?;
        self.card_for(stream).on(stream, |_, actual, _| id.set(actual.0))
    }

    fn cuStreamGetCtx(&mut self, stream: CUstream, context: Out<ContextHandle>) -> Outcome {
        let stream = self.stream(stream)?;
        context.set(self.streams[&stream].context)
    }

    fn cuStreamQuery(&mut self, stream: CUstream) -> Outcome {
        self.refuse_during_captures()?;
        let stream = self.stream(stream)?;
        self.implicitly_followed(stream).into_iter().chain([stream]).try_for_each(|stream| {
            self.card_for(stream).on(stream, |work, id, space| work.query(id, space))
        })
    }

    fn cuStreamSynchronize(&mut self, stream: CUstream) -> Outcome {
        self.refuse_during_captures()?;
        let stream = self.ordered_stream(stream)?;
        self.wait_for(stream)
    }
);
