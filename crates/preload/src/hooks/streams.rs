//! The hooks on streams: their end, and the captures on them.

use vmpool_lock::Thread;

use crate::driver::{Context, Outcome, Stream};
use crate::state::ledger::{self, Until};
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
    match pools::lock_each(|pool| pool.streams.knows(stream)).next() {
        Some(pool) if !pool.end_stream_use(stream) => {
            let captures = &mut state::write().captures;
            captures.iter_mut().for_each(|it| it.is_orphan |= it.stream == stream);
            return Ok(());
        }
        Some(_) => {}
        None => pools::wait_for_closing(stream),
    }
    // The driver may have let only the thread that began it end it.
    let unended = capture_on(stream);
    driver().map(|()| unended.into_iter().for_each(forget))
}

/// Ends this thread's captures whose streams another has destroyed, and forgets those whose streams
/// have gone with their last block.
pub fn end_orphans() {
    let orphans = Vec::from_iter(state::read().captures.iter().copied().filter(|it| it.is_orphan));
    for capture @ Capture { stream, .. } in orphans {
        let pool = pools::lock(capture.context);
        if !pool.as_ref().is_some_and(|pool| pool.streams.knows(stream)) {
            forget(capture);
        } else if capture.thread == Thread::current().number() {
            _ = end_capture(stream, || stream.abandon_capture());
        }
    }
}

/// Each call that begins a capture into a graph.
pub fn begin_capture(stream: Stream, driver: impl Fn() -> Outcome) -> Outcome {
    let context = stream.context().unwrap_or_default();
    let _guard = context_lock::exclusive(context);
    // Listed first, so that the other contexts keep clear of it from its start.
    let capture = Capture { context, stream, thread: Thread::current().number(), is_orphan: false };
    state::write().captures.push(capture);
    driver().inspect_err(|_| forget(capture))
}

/// `cuStreamEndCapture`. Some of its errors end the capture and some do not, so the stream is asked.
pub fn end_capture(stream: Stream, driver: impl Fn() -> Outcome) -> Outcome {
    let Some(capture) = capture_on(stream) else { return driver() };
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
    if captures.is_empty() {
        ledger::expire(Until::CapturesEnd);
    }
}
