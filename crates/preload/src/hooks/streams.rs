//! The hooks on streams: their end, and the captures on them.

use crate::driver::{Context, Outcome, Stream};
use crate::state::{self, Capture, context_lock, pools};

/// `cuStreamDestroy`.
pub fn destroy(stream: Stream, driver: impl Fn() -> Outcome) -> Outcome {
    if stream.is_default() {
        return driver();
    }
    // The capture ends now, though the stream may have to stay for its blocks.
    if capture_on(stream).is_some() {
        _ = end_capture(stream, || stream.abandon_capture());
    }
    match pools::lock_each(|pool| pool.streams().knows(stream)).next() {
        Some(pool) if !pool.end_stream_use(stream) => return Ok(()),
        Some(_) => {}
        None => pools::wait_for_closing(stream),
    }
    // The driver may have let only the thread that began it end it.
    let unended = capture_on(stream);
    driver().map(|()| unended.into_iter().for_each(forget))
}

/// `cuStreamBeginCapture` and `cuStreamBeginCaptureToGraph`.
pub fn begin_capture(stream: Stream, driver: impl Fn() -> Outcome) -> Outcome {
    let context = stream.context().unwrap_or_default();
    let _guard = context_lock::exclusive(context);
    // Listed first, so that the other contexts keep clear of it from its start.
    let capture = Capture { context, stream };
    state::write().captures.push(capture);
    driver().inspect_err(|_| forget(capture))
}

/// `cuStreamEndCapture`. Some of its errors end the capture and some do not, so the stream is asked.
pub fn end_capture(stream: Stream, driver: impl Fn() -> Outcome) -> Outcome {
    let Some(capture) = capture_on(stream) else { return driver() };
    let _guard = context_lock::exclusive(capture.context);
    let was_capturing = stream.is_capturing() == Ok(true);
    let outcome = driver();
    if was_capturing && stream.is_capturing() != Ok(true) {
        forget(capture);
    }
    outcome
}

/// The capture that began on `stream`. A default stream's handle means that of the current context.
fn capture_on(stream: Stream) -> Option<Capture> {
    let context = stream.is_default().then(Context::current).and_then(Result::ok);
    let is_it = |it: &Capture| it.stream == stream && context.is_none_or(|own| own == it.context);
    state::read().captures.iter().copied().find(is_it)
}

/// One handle names every thread's default stream, so there may be several alike, and one goes.
fn forget(capture: Capture) {
    let captures = &mut state::write().captures;
    if let Some(index) = captures.iter().position(|&it| it == capture) {
        captures.swap_remove(index);
    }
}
