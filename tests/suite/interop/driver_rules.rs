//! What the driver does with contexts, default streams and captures, which the host backend lacks.
//!
//! These call it directly, to hold the imitation driver and the real one to the same answers.

// Each test passes handles of its own that are live, and pointers to locals of the right types.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::ptr::null_mut;

use vmpool_sys::{self as sys, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD, CUresult, Driver};

use crate::common::*;
use crate::cu;

fn driver() -> &'static Driver {
    Driver::load().unwrap()
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_new_thread_has_no_context_and_can_reserve_but_not_work() {
    let rig = Rig::cuda();
    let buffer = rig.pool().stream().alloc::<u8>(KIB).unwrap();
    on_new_thread(|| {
        let current: sys::CUcontext = cu!(cuCtxGetCurrent(context) => context);
        assert!(current.is_null());
        let address = cu!(cuMemAddressReserve(address, 2 * MIB, 0, 0, 0) => address);
        cu!(cuMemAddressFree(address, 2 * MIB));
        let event = unsafe { driver().cuEventCreate(&mut null_mut(), 0) };
        let fill = unsafe { driver().cuMemsetD8Async(buffer.address(), 0, KIB, null_mut()) };
        assert_eq!([event, fill], [CUresult::INVALID_CONTEXT; 2]);
    });
}

#[test]
#[ignore = "needs a CUDA driver"]
fn one_handle_names_each_threads_own_stream() {
    let _rig = Rig::cuda();
    let ids = || -> [u64; 3] {
        gpu::enter();
        [null_mut(), CU_STREAM_LEGACY, CU_STREAM_PER_THREAD]
            .map(|stream| cu!(cuStreamGetId(stream, id) => id))
    };
    let ([null, legacy, ours], [_, their_legacy, theirs]) = (ids(), on_new_thread(ids));
    assert_eq!(ids(), [null, legacy, ours]);
    assert_eq!([null, their_legacy], [legacy; 2]);
    assert!(ours != theirs && ours != legacy && theirs != legacy);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn the_legacy_stream_waits_for_blocking_streams_alone() {
    let rig = Rig::cuda();
    let pool = rig.pool();
    for (flags, is_blocking) in [(0, true), (sys::CU_STREAM_NON_BLOCKING, false)] {
        let raw = cu!(cuStreamCreate(stream, flags) => stream);
        let blocker = rig.block(&unsafe { pool.adopt_stream(raw) }.unwrap());
        let event = cu!(cuEventCreate(event, sys::CU_EVENT_DISABLE_TIMING) => event);
        cu!(cuEventRecord(event, CU_STREAM_LEGACY));
        cu!(cuEventSynchronize(event));
        assert_eq!(blocker.holds(), !is_blocking);
        drop(blocker);
        cu!(cuEventDestroy(event));
        cu!(cuStreamDestroy(raw));
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn another_threads_query_ruins_a_global_capture_unless_that_thread_is_relaxed() {
    let _rig = Rig::cuda();
    let stream = cu!(cuStreamCreate(stream, sys::CU_STREAM_NON_BLOCKING) => stream);
    let query_and_end = |mut mode| {
        cu!(cuStreamBeginCapture(stream, sys::CU_STREAM_CAPTURE_MODE_GLOBAL));
        let query = on_new_thread(|| {
            gpu::enter();
            let event = cu!(cuEventCreate(event, sys::CU_EVENT_DISABLE_TIMING) => event);
            let other = cu!(cuStreamCreate(other, sys::CU_STREAM_NON_BLOCKING) => other);
            cu!(cuEventRecord(event, other));
            cu!(cuThreadExchangeStreamCaptureMode(&mut mode));
            let query = unsafe { driver().cuEventQuery(event) };
            cu!(cuEventDestroy(event));
            cu!(cuStreamDestroy(other));
            if query == CUresult::NOT_READY { CUresult::SUCCESS } else { query }
        });
        let mut graph = null_mut();
        let end = unsafe { driver().cuStreamEndCapture(stream, &mut graph) };
        if end == CUresult::SUCCESS {
            cu!(cuGraphDestroy(graph));
        }
        [query, end]
    };
    assert_eq!(query_and_end(sys::CU_STREAM_CAPTURE_MODE_RELAXED), [CUresult::SUCCESS; 2]);
    assert_eq!(
        query_and_end(sys::CU_STREAM_CAPTURE_MODE_GLOBAL),
        [CUresult::STREAM_CAPTURE_UNSUPPORTED, CUresult::STREAM_CAPTURE_INVALIDATED]
    );
    cu!(cuStreamDestroy(stream));
}

/// The pool relies on this to notice a fence that fell into a short capture.
#[test]
#[ignore = "needs a CUDA driver"]
fn an_event_from_a_capture_that_has_ended_is_refused() {
    let rig = Rig::cuda();
    let pool = rig.pool();
    let event = cu!(cuEventCreate(event, sys::CU_EVENT_DISABLE_TIMING) => event);
    rig.capture(pool.stream(), || cu!(cuEventRecord(event, pool.stream().as_raw())));
    let code = unsafe { driver().cuEventQuery(event) };
    assert!([CUresult::CAPTURED_EVENT, CUresult::INVALID_VALUE].contains(&code), "{code}");
    cu!(cuEventDestroy(event));
}
