//! Captures of one stream, and the graphs that they make.
//!
//! A graph, executable or not, is a list of tasks. Its handle is its key plus one.

use std::ffi::{c_uint, c_void};

use vmpool_sys::{CUresult, CUstream};

use crate::backend::host::Task;
use crate::backend::{Code, Outcome, StreamHandle};
use crate::driver::{Capture, Driver, Kind, Out, require, serve};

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

    fn graph(&self, raw: usize) -> Outcome<Vec<Task>> {
        self.graphs.get(raw.wrapping_sub(1)).cloned().ok_or(Code::INVALID_VALUE)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut c_uint) -> CUresult {
    serve(|driver| {
        std::mem::swap(mode, &mut driver.thread().capture_mode);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: CUstream, status: Out<c_uint>) -> CUresult {
    serve(|driver| status.set(driver.capture_on(stream)?.is_some().into()))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCaptureInfo_v2(
    stream: CUstream,
    status: Out<c_uint>,
    id: Out<u64>,
    _graph: *mut c_void,
    _dependencies: *mut c_void,
    _dependency_count: *mut usize,
) -> CUresult {
    serve(|driver| {
        let capture = driver.capture_on(stream)?;
        if let Some(capture) = capture {
            id.set_if_wanted(capture.id);
        }
        status.set(capture.is_some().into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: CUstream, mode: c_uint) -> CUresult {
    serve(|driver| {
        let stream = driver.stream(stream)?;
        require(driver.streams[&stream].kind != Kind::Legacy, Code::STREAM_CAPTURE_UNSUPPORTED)?;
        driver.card_for(stream).on(stream, |work, id, _| work.begin_capture(id))?;
        let (id, thread) = (driver.fresh_number() as u64, driver.thread_number());
        *driver.capture_slot(stream)? = Some(Capture { id, mode, thread });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: CUstream, graph: Out<usize>) -> CUresult {
    serve(|driver| {
        let stream = driver.stream(stream)?;
        *driver.capture_slot(stream)? = None;
        let tasks = driver.card_for(stream).on(stream, |work, id, _| work.end_capture(id))?;
        if graph.is_wanted() { graph.set(driver.graphs.insert(tasks) + 1) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(copy: Out<usize>, graph: usize, _: u64) -> CUresult {
    serve(|driver| copy.set(driver.graphs.insert(driver.graph(graph)?) + 1))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(graph: usize, stream: CUstream) -> CUresult {
    serve(|driver| {
        let stream = driver.ordered_stream(stream)?;
        driver.graph(graph)?.into_iter().try_for_each(|task| driver.submit(stream, task))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: usize) -> CUresult {
    serve(|driver| {
        driver.graphs.try_remove(graph.wrapping_sub(1)).map(drop).ok_or(Code::INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(graph: usize) -> CUresult {
    cuGraphDestroy(graph)
}
