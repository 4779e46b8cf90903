//! Captures of one stream, and the graphs that they make.
//!
//! A graph, executable or not, is a list of tasks. Its handle is its key plus one.

use std::ffi::{c_uint, c_void};

use vmpool_sys::{CU_STREAM_CAPTURE_MODE_RELAXED, CUresult, CUstream};

use crate::backend::host::Task;
use crate::backend::{Code, Outcome, StreamHandle};
use crate::driver::{Capture, Driver, Kind, Out, export, require};

impl Driver {
    fn capture_on(&mut self, raw: CUstream) -> Outcome<Option<Capture>> {
        let stream = self.stream(raw)?;
        let is_capturing = |other: &StreamHandle| self.streams[other].capture.is_some();
        if self.implicitly_followed(stream).iter().any(is_capturing) {
            return Err(Code::STREAM_CAPTURE_IMPLICIT);
        }
        Ok(self.streams[&stream].capture)
    }

    fn capture_slot(&mut self, stream: StreamHandle) -> Outcome<&mut Option<Capture>> {
        Ok(&mut self.streams.get_mut(&stream).ok_or(Code::INVALID_HANDLE)?.capture)
    }

    fn destroy_graph(&mut self, raw: usize) -> Outcome {
        self.graphs.try_remove(raw.wrapping_sub(1)).map(drop).ok_or(Code::INVALID_VALUE)
    }

    fn graph(&self, raw: usize) -> Outcome<Vec<Task>> {
        self.graphs.get(raw.wrapping_sub(1)).cloned().ok_or(Code::INVALID_VALUE)
    }
}

export!(
    fn cuThreadExchangeStreamCaptureMode(&mut self, mode: &mut c_uint) -> Outcome {
        std::mem::swap(mode, &mut self.thread().capture_mode);
        Ok(())
    }

    fn cuStreamIsCapturing(&mut self, stream: CUstream, status: Out<c_uint>) -> Outcome {
        status.set(self.capture_on(stream)?.is_some().into())
    }

    fn cuStreamGetCaptureInfo_v2(
        &mut self,
        stream: CUstream,
        status: Out<c_uint>,
        id: Out<u64>,
        _graph: *mut c_void,
        _dependencies: *mut c_void,
        _dependency_count: *mut usize,
    ) -> Outcome {
        let capture = self.capture_on(stream)?;
        if let Some(capture) = capture {
            id.set_if_wanted(capture.id);
        }
        status.set(capture.is_some().into())
    }

    fn cuStreamBeginCapture_v2(&mut self, stream: CUstream, mode: c_uint) -> Outcome {
        let stream = self.stream(stream)?;
        require(self.streams[&stream].kind != Kind::Legacy, Code::STREAM_CAPTURE_UNSUPPORTED)?;
        self.card_for(stream).on(stream, |work, id, _| work.begin_capture(id))?;
        let (id, thread) = (self.fresh_number() as u64, self.thread_number());
        *self.capture_slot(stream)? = Some(Capture { id, mode, thread });
        Ok(())
    }

    /// It leaves the old graph alone.
    fn cuStreamBeginRecaptureToGraph(
        &mut self,
        on: CUstream,
        mode: c_uint,
        graph: usize,
    ) -> Outcome {
        self.graph(graph)?;
        // SAFETY: it takes no pointer.
        unsafe { self.cuStreamBeginCapture_v2(on, mode) }
    }

    /// Only a relaxed capture can be ended by a thread that has not begun it.
    fn cuStreamEndCapture(&mut self, stream: CUstream, graph: Out<usize>) -> Outcome {
        const WRONG_THREAD: CUresult = CUresult(908);
        let (stream, thread) = (self.stream(stream)?, self.thread_number());
        let may_end =
            |it: Capture| it.thread == thread || it.mode == CU_STREAM_CAPTURE_MODE_RELAXED;
        if !self.capture_slot(stream)?.is_none_or(may_end) {
            return Code::check(WRONG_THREAD);
        }
        *self.capture_slot(stream)? = None;
        let tasks = self.card_for(stream).on(stream, |work, id, _| work.end_capture(id))?;
        if graph.is_wanted() { graph.set(self.graphs.insert(tasks) + 1) } else { Ok(()) }
    }

    fn cuGraphInstantiateWithFlags(
        &mut self,
        copy: Out<usize>,
        graph: usize,
        _flags: u64,
    ) -> Outcome {
        copy.set(self.graphs.insert(self.graph(graph)?) + 1)
    }

    fn cuGraphLaunch(&mut self, graph: usize, stream: CUstream) -> Outcome {
        let stream = self.ordered_stream(stream)?;
        self.graph(graph)?.into_iter().try_for_each(|task| self.submit(stream, task))
    }

    fn cuGraphDestroy(&mut self, graph: usize) -> Outcome {
        self.destroy_graph(graph)
    }

    fn cuGraphExecDestroy(&mut self, graph: usize) -> Outcome {
        self.destroy_graph(graph)
    }
);
