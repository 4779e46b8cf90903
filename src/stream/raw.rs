//! A driver stream: how long it is valid, and whether it is in a capture.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, RwLock};

use vmpool_lock::Thread;

use super::event::Event;
use crate::driver::cuda::{CaptureCheck, Keeper};
use crate::driver::{Backend, Call, Code, Device, Outcome, Pattern, StreamHandle, StreamId, Undo};
use crate::error::{Error, ErrorKind, Result};
use crate::placement::Epoch;
use crate::span::{Span, round_up};
use crate::sync::Unpoisoned;

/// No fence ever covers this epoch.
const UNSETTLED: Epoch = Epoch::MAX;

/// A driver stream that stays valid for as long as this value exists, with one exception: a
/// [`Hold::Borrowed`] one is valid only until its timeline is detached, and, while
/// that rests, only during a call that names it.
pub(crate) struct RawStream {
    pub device: Arc<Device>,
    handle: StreamHandle,
    /// The thread whose default stream it is, if it is one.
    thread: Option<Thread>,
    /// Unknown for a stream adopted during a capture, which asking would ruin. A thread's default
    /// stream goes by its thread instead.
    pub(super) id: Option<StreamId>,
    hold: Hold,
    capture_check: Option<CaptureCheck>,
    /// Whether the caller may have destroyed the stream.
    is_resting: RwLock<bool>,
    /// Whether anyone else knows the handle, and so could begin a capture on it.
    is_exposed: AtomicBool,
    /// The thread that has said that it will capture here. No other may then queue anything for
    /// the pool: it could fall into the capture, and the driver can crash if it meets the end.
    capturer: Mutex<Option<Thread>>,
    /// The epoch that the caller closed by synchronizing or by opening a scope, if the pool has seen
    /// no work and no wait since, a capture's aside. Otherwise [`UNSETTLED`].
    settled: AtomicU64,
    /// Events that may be part of a capture here. They serve this stream alone, since the driver
    /// can also crash if another thread records one as that capture ends.
    pub(super) own_events: Mutex<Vec<Event>>,
    /// It stands for every stream of the context: to wait for it is to wait, on the host, for all.
    pub is_stand_in: bool,
}

/// What a pool looks a stream up by. It does not prove that two streams are the same, since the
/// driver uses a handle's value again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum StreamKey {
    Handle(usize),
    /// The default stream of the thread with this number.
    PerThread(usize),
    StandIn,
}

impl StreamKey {
    /// The key of the stream that `handle` names on this thread.
    #[cfg(feature = "cudarc")]
    pub fn of(handle: StreamHandle) -> Self {
        match handle {
            StreamHandle::PER_THREAD => Self::PerThread(Thread::current().number()),
            _ => Self::Handle(handle.0),
        }
    }
}

enum Hold {
    Owned,
    Kept(Keeper),
    Borrowed,
}

/// The driver's answer to a stream of another context says nothing of streams.
fn name_foreign_stream(error: Error) -> Error {
    let message =
        "this stream is not of the pool's context: it is another device's, or a green context's";
    if error.code() == Some(Code::INVALID_CONTEXT) { Error::invalid(message) } else { error }
}

impl RawStream {
    pub fn create(device: &Arc<Device>) -> Result<Self> {
        let handle = device.call(Call::CreateStream, |backend| backend.create_stream())?;
        Self::identify(device, handle, Hold::Owned)
    }

    /// # Safety
    /// `handle` is a live stream, and stays so while `keeper` lives or, without one, until the
    /// timeline on it is detached.
    pub unsafe fn adopt(
        device: &Arc<Device>,
        handle: StreamHandle,
        keeper: Option<Keeper>,
    ) -> Result<Self> {
        Self::identify(device, handle, keeper.map_or(Hold::Borrowed, Hold::Kept))
    }

    fn identify(device: &Arc<Device>, handle: StreamHandle, hold: Hold) -> Result<Self> {
        let mut stream = Self {
            device: Arc::clone(device),
            handle,
            thread: (handle == StreamHandle::PER_THREAD).then(Thread::current),
            id: None,
            is_exposed: AtomicBool::new(!matches!(hold, Hold::Owned)),
            hold,
            capture_check: device.capture_check(),
            is_resting: RwLock::new(false),
            capturer: Mutex::default(),
            settled: AtomicU64::new(UNSETTLED),
            own_events: Mutex::default(),
            is_stand_in: false,
        };
        if stream.thread.is_none() && !stream.is_capturing()? {
            // SAFETY: the stream is live.
            let id = stream.call(Call::StreamId, |b, handle| unsafe { b.stream_id(handle) });
            stream.id = Some(id.map_err(name_foreign_stream)?);
        }
        Ok(stream)
    }

    pub fn key(&self) -> StreamKey {
        match self.thread {
            Some(thread) => StreamKey::PerThread(thread.number()),
            None if self.is_stand_in => StreamKey::StandIn,
            None => StreamKey::Handle(self.handle.0),
        }
    }

    /// The handle that queues work in this stream's order, on the calling thread.
    ///
    /// No thread can name another's default stream, so it gets the legacy stream. Work there waits
    /// for all earlier work on every thread's default stream, and holds up all later work.
    #[inline]
    pub fn handle(&self) -> StreamHandle {
        if self.is_anothers() { StreamHandle::LEGACY } else { self.handle }
    }

    #[inline]
    fn is_anothers(&self) -> bool {
        self.thread.is_some_and(|thread| thread != Thread::current())
    }

    /// Notes that work is about to be queued here, perhaps by another library. It fails if that
    /// would go to the legacy stream in this one's place, and ruin a capture.
    #[inline]
    pub fn expect_work(&self) -> Result<()> {
        if self.is_anothers() {
            self.refuse_in_capture("use another thread's default stream")?;
        }
        self.note_work();
        Ok(())
    }

    /// The epoch that a fence must cover to answer for all known work outside a capture.
    #[inline]
    pub fn settled(&self) -> Epoch {
        self.settled.load(Ordering::SeqCst)
    }

    pub(super) fn set_settled(&self, epoch: Option<Epoch>) {
        self.settled.store(epoch.unwrap_or(UNSETTLED), Ordering::SeqCst);
    }

    /// The handle is valid. It takes no lock, since the caller may be keeping the stream from resting.
    #[inline]
    fn note_work(&self) {
        let is_captured = || self.is_exposed() && matches!(self.ask_is_capturing(), Ok(true));
        if self.settled() != UNSETTLED && !is_captured() {
            self.set_settled(None);
        }
    }

    /// Whether both are the same stream of one context. A handle's value alone is not proof, as
    /// the driver uses it again. A resting stream is like no other, since it may be gone.
    pub fn is(&self, other: &Self) -> bool {
        (self.handle, self.thread) == (other.handle, other.thread)
            && self.id.zip(other.id).is_none_or(|(a, b)| a == b)
            && !*self.is_resting.read().unpoisoned()
    }

    /// Whether the handle, which names some live stream, can be shown to name this one still.
    pub(super) fn is_unchanged(&self) -> Result<bool> {
        let Some(id) = self.id.filter(|_| self.is_surely_not_capturing()) else { return Ok(false) };
        // SAFETY: the handle names a live stream, which is in no capture.
        self.call(Call::StreamId, |backend, stream| unsafe { backend.has_id(stream, id) })
    }

    /// Waits for any step of [`unless_resting`](Self::unless_resting) that is under way.
    pub(super) fn set_resting(&self, is_resting: bool) {
        *self.is_resting.write().unpoisoned() = is_resting;
    }

    /// Runs `step`, which uses the handle, if that is valid. This is for the heap, which reaches
    /// streams that have no block and so may begin to rest at any moment.
    pub(super) fn unless_resting(&self, step: impl FnOnce() -> Result<bool>) -> Result<bool> {
        let is_resting = self.is_borrowed().then(|| self.is_resting.read().unpoisoned());
        if is_resting.as_deref() == Some(&true) { Ok(false) } else { step() }
    }

    #[cfg(feature = "cudarc")]
    pub fn keeper(&self) -> Option<&Keeper> {
        if let Hold::Kept(keeper) = &self.hold { Some(keeper) } else { None }
    }

    pub fn expose(&self) {
        // Threads that share the stream would fight over the cache line.
        if !self.is_exposed() {
            self.is_exposed.store(true, Ordering::SeqCst);
        }
    }

    /// Names the thread that may begin and end captures, once no fence is being recorded.
    pub(super) fn set_capturer(&self, capturer: Option<Thread>) {
        *self.capturer.lock().unpoisoned() = capturer;
    }

    /// Ends a timeline's claim. The graph's launches will come unseen.
    pub fn release(&self) {
        self.set_settled(None);
        self.set_capturer(None);
    }

    pub fn has_capturer(&self) -> bool {
        self.capturer.lock().unpoisoned().is_some()
    }

    #[inline]
    pub fn is_exposed(&self) -> bool {
        self.is_exposed.load(Ordering::SeqCst)
    }

    pub fn call<T>(
        &self,
        call: Call,
        make: impl FnOnce(&dyn Backend, StreamHandle) -> Outcome<T>,
    ) -> Result<T> {
        self.device.call(call, |backend| make(backend, self.handle()))
    }

    /// As [`call`](Self::call), for one that leaves work or a wait on the stream.
    pub fn queue(
        &self,
        call: Call,
        make: impl FnOnce(&dyn Backend, StreamHandle) -> Outcome,
    ) -> Result<()> {
        let outcome = self.call(call, make);
        // Last, since another thread may have settled the stream just before the call.
        self.note_work();
        outcome
    }

    /// A resting stream is not asked, and counts as in no capture.
    #[inline]
    pub fn is_capturing(&self) -> Result<bool> {
        Ok(self.is_exposed() && self.unless_resting(|| self.ask_is_capturing())?)
    }

    /// The warm path's question, for a caller who knows the handle to be valid.
    #[inline(always)]
    pub fn is_surely_not_capturing(&self) -> bool {
        #[cold]
        fn by_backend(stream: &RawStream) -> bool {
            matches!(stream.ask_is_capturing(), Ok(false))
        }
        // SAFETY: the stream is live.
        self.capture_check.is_some_and(|check| unsafe { check.finds_none(self.handle()) })
            || by_backend(self)
    }

    pub(super) fn ask_is_capturing(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        self.call(Call::IsCapturing, |backend, stream| unsafe { backend.is_capturing(stream) })
    }

    /// Refuses `what` during a capture, which it would ruin or which could not replay it.
    pub fn refuse_in_capture(&self, what: &str) -> Result<()> {
        if !self.is_capturing()? {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Capturing, format_args!("cannot {what} during a graph capture")))
    }

    pub fn synchronize(&self) -> Result<()> {
        if self.is_stand_in {
            return self.device.synchronize();
        }
        self.refuse_in_capture("wait for a stream")?;
        // SAFETY: the stream is live.
        self.call(Call::SynchronizeStream, |b, stream| unsafe { b.synchronize_stream(stream) })
    }

    /// Waits for a stream of the heap's own. If that fails, nothing is unmapped until it succeeds.
    pub fn synchronize_before_unmapping(&self) -> Result<()> {
        debug_assert!(matches!(self.hold, Hold::Owned));
        // SAFETY: it gives nothing up, and the stream's destruction will queue behind it.
        self.synchronize().inspect_err(|_| unsafe { self.device.undo(Undo::Outwait(self.handle)) })
    }

    /// Queues a fill, in pieces that cross no multiple of `step`.
    ///
    /// # Safety
    /// `span` is in a block, whose free comes after this work.
    pub unsafe fn fill(&self, span: Span, pattern: Pattern, step: usize) -> Result<()> {
        let mut at = span.start;
        while at < span.end() {
            let len = round_up(at + 1, step).min(span.end()) - at;
            // SAFETY: the caller's promise.
            self.queue(Call::Fill, |b, stream| unsafe { b.fill(at, len, pattern, stream) })?;
            at += len;
        }
        Ok(())
    }

    /// The capture that the stream is in.
    pub fn capture(&self) -> Result<Option<u64>> {
        // SAFETY: the stream is live.
        let id = || self.call(Call::CaptureId, |b, stream| unsafe { b.capture_id(stream) });
        self.is_capturing()?.then(id).transpose()
    }

    /// Whether the handle is valid only for as long as the caller has promised.
    pub fn is_borrowed(&self) -> bool {
        matches!(self.hold, Hold::Borrowed) && !self.handle.is_default()
    }

    /// Whether the program can still queue work here once it has dropped all that it has of the pool.
    pub fn outlives_handles(&self) -> bool {
        matches!(self.hold, Hold::Kept(_)) || self.handle.is_default() || self.is_stand_in
    }

    /// Whether another library made the stream, and nothing but this value still has it.
    pub fn is_only_ours(&self) -> bool {
        matches!(&self.hold, Hold::Kept(it) if it.is_unique()) && !self.handle.is_default()
    }

    /// Runs `step`, which queues something here for a call that names some other stream, unless a
    /// capture may begin or end here at any moment.
    ///
    /// The thread that opened the scope is trusted only if it has `asked`, by naming memory that this
    /// stream has used. It may have sent the scope to another thread since.
    pub fn unless_claimed<T: Default>(
        &self,
        asked: bool,
        step: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let capturer = self.capturer.lock().unpoisoned();
        let is_claimed = capturer.is_some_and(|it| !asked || it != Thread::current());
        if is_claimed { Ok(T::default()) } else { step() }
    }
}

impl Drop for RawStream {
    fn drop(&mut self) {
        if matches!(self.hold, Hold::Owned) {
            // SAFETY: we created the stream, and this was the last reference to it.
            unsafe { self.device.undo(Undo::DestroyStream(self.handle)) }
        }
    }
}
