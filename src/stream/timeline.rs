//! A stream's progress, counted in epochs.
//!
//! A free only notes the open epoch. When someone else wants the memory, a fence is recorded,
//! which closes that epoch; once the fence passes, so has everything freed in or before it.
//!
//! A timeline *rests* while its stream may be destroyed. It leaves a parting fence
//! and keeps that fence's epoch open, so that the fence also covers what is drained meanwhile.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use vmpool_lock::Thread;

use super::event::Event;
use super::raw::RawStream;
use crate::driver::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::placement::Epoch;
use crate::sync::Unpoisoned;
use crate::tuning::{BRIEF_POLL, STUCK_FENCE};

/// How long the host waits for a fence. `Never` waits in the driver, and the others poll.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Timeout {
    /// Goes by what is known, with no driver call.
    NoDriverCall,
    /// Records the fence, and looks once.
    Zero,
    /// As long as an idle stream would take.
    Brief,
    At(Instant),
    Never,
}

pub(crate) struct Timeline {
    pub device: Arc<Device>,
    open: AtomicU64,
    passed: AtomicU64,
    /// The pool queues nothing more here, so the open epoch is the last. Set under `state`.
    is_detached: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` once detached, while resting, and for the CPU.
    stream: Option<Arc<RawStream>>,
    /// Where the stream is while resting. Only a call that names it may use its handle.
    resting: Option<Arc<RawStream>>,
    /// The fence of the last rest, which is newer than all of `fences` and joins them when it is
    /// first needed. Until then each rest records the same event again.
    parting: Option<(Epoch, Event)>,
    /// Recorded and not yet seen to pass, oldest first.
    fences: VecDeque<Fence>,
    /// While a graph may replay the work, no fence says that it is over.
    is_frozen: bool,
    /// Once detached, the point in another timeline of the same stream that answers for this one.
    heir: Option<Mark>,
}

impl State {
    /// Asking for the id would ruin a capture. So it is asked only of a stream that rests, and under
    /// the lock, for which a scope waits as it ends the rest.
    fn is_named(&self) -> bool {
        self.stream.as_ref().is_some_and(|it| it.is_surely_not_capturing())
            || self.resting.as_ref().is_some_and(|it| matches!(it.is_unchanged(), Ok(true)))
    }

    /// Moves the parting fence to the others, unless it turns out to have fallen into a capture.
    fn confirm_parting(&mut self) -> Result<()> {
        let Some((_, event)) = &self.parting else { return Ok(()) };
        let was_captured = event.was_captured()?;
        if let Some((epoch, event)) = self.parting.take().filter(|_| !was_captured) {
            self.fences.push_back(Fence {
                epoch,
                event: Arc::new(event),
                recorded: Instant::now(),
            });
        }
        Ok(())
    }
}

#[derive(Clone)]
struct Fence {
    epoch: Epoch,
    event: Arc<Event>,
    recorded: Instant,
}

impl Timeline {
    /// With no stream it is the CPU's, whose work is over by the time of a free.
    pub fn new(device: &Arc<Device>, stream: Option<Arc<RawStream>>, passed: Epoch) -> Self {
        let open = AtomicU64::new(passed + Epoch::from(stream.is_some()));
        let state = Mutex::new(State { stream, ..State::default() });
        let is_detached = AtomicBool::new(false);
        Self {
            device: Arc::clone(device),
            open,
            passed: AtomicU64::new(passed),
            state,
            is_detached,
        }
    }

    /// The epoch that covers all work queued so far.
    #[inline]
    pub fn now(&self) -> Epoch {
        self.open.load(SeqCst)
    }

    /// The last epoch known to have passed.
    pub fn passed(&self) -> Epoch {
        self.passed.load(SeqCst)
    }

    pub fn mark(self: &Arc<Self>) -> Mark {
        Mark { timeline: Arc::clone(self), epoch: self.now() }
    }

    /// A mark with its fence recorded now. If that fails it is reported, and tried again later.
    pub fn fenced_mark(self: &Arc<Self>) -> Mark {
        let mark = self.mark();
        if let Err(error) = self.fence(mark.epoch) {
            self.device.report(error);
        }
        mark
    }

    /// Ends the open epoch with no fence, and returns it. The next fence covers it too.
    pub fn close_epoch(&self) -> Epoch {
        self.open.fetch_add(1, SeqCst)
    }

    pub fn set_frozen(&self, is_frozen: bool) {
        self.lock().is_frozen = is_frozen;
    }

    pub fn is_detached(&self) -> bool {
        self.is_detached.load(SeqCst)
    }

    pub fn is_frozen(&self) -> bool {
        self.lock().is_frozen
    }

    /// Makes sure that a fence covers `epoch`. False if none can be recorded now.
    pub fn fence(&self, epoch: Epoch) -> Result<bool> {
        self.fence_in(&mut self.lock(), epoch)
    }

    /// Makes this thread the capturer of `stream`, which is this timeline's, and fences the work so
    /// far. Others never see the one without the other.
    pub fn claim(&self, stream: &RawStream) -> Result<bool> {
        let state = &mut *self.lock();
        stream.set_capturer(Some(Thread::current()));
        let epoch = self.now();
        let is_fenced = self.fence_as(true, state, epoch)?;
        if is_fenced {
            stream.set_settled(Some(epoch));
        }
        Ok(is_fenced)
    }

    /// Waits for all work so far, for a caller who has named memory that this stream has used.
    pub fn wait_on_host_for_user(&self) -> Result<bool> {
        let epoch = self.now();
        self.fence_as(true, &mut self.lock(), epoch)?;
        self.wait_on_host(epoch, Timeout::Never)
    }

    /// Waits for the work so far on `stream`, which is this timeline's, and notes that it has passed.
    pub fn synchronize(&self, stream: &RawStream) -> Result<()> {
        stream.refuse_in_capture("wait for a stream")?;
        let epoch = self.open.fetch_add(1, SeqCst);
        // First, so that work which another thread queues meanwhile unsettles it again.
        stream.set_settled(Some(epoch));
        stream.synchronize()?;
        self.pass_until(&mut self.lock(), epoch);
        Ok(())
    }

    /// Asks the driver which fences have passed, unless another thread is busy here, and returns
    /// the last epoch that is known to have.
    pub fn poll(&self) -> Result<Epoch> {
        self.state.try_lock().map_or(Ok(self.passed()), |mut state| self.poll_in(&mut state))
    }

    /// Waits for `epoch`, and says whether it has passed. A capture or a graph can make that
    /// impossible. No lock is held meanwhile.
    pub fn wait_on_host(&self, epoch: Epoch, timeout: Timeout) -> Result<bool> {
        if epoch <= self.passed() {
            return Ok(true);
        }
        match timeout {
            Timeout::NoDriverCall => return Ok(false),
            Timeout::Never => return self.block_until(epoch),
            _ => {}
        }
        let (start, mut pause) = (Instant::now(), BRIEF_POLL / 8);
        loop {
            let mut oldest = start;
            // A stand-in waits for the whole context under this lock.
            if let Ok(mut state) = self.state.try_lock() {
                if epoch <= self.poll_in(&mut state)? {
                    return Ok(true);
                }
                oldest = state.fences.front().map_or(start, |fence| fence.recorded);
                if oldest.elapsed() > STUCK_FENCE || !self.fence_in(&mut state, epoch)? {
                    return Ok(false);
                }
            }
            let deadline = match timeout {
                Timeout::Brief => oldest + BRIEF_POLL,
                Timeout::At(deadline) => deadline.max(oldest + BRIEF_POLL),
                _ => start,
            };
            let (now, next) = (Instant::now(), deadline.min(Instant::now() + pause));
            if now >= deadline {
                return Ok(timeout != Timeout::Zero && epoch <= self.poll()?);
            }
            while Instant::now() < next {
                std::hint::spin_loop();
            }
            pause = (2 * pause).min(2 * BRIEF_POLL);
        }
    }

    fn block_until(&self, epoch: Epoch) -> Result<bool> {
        let mut state = self.lock();
        if let Some(heir) = self.heir_for(&state, epoch) {
            drop(state);
            return Ok(
                heir.wait_on_host(Timeout::Never)? && epoch <= self.poll_in(&mut self.lock())?
            );
        }
        if !self.fence_in(&mut state, epoch)? {
            if state.stream.is_some() {
                return Ok(false);
            }
            let end = self.now();
            drop(state);
            // The stream went without a last fence, so only the whole context can answer.
            self.device.synchronize()?;
            self.pass_until(&mut self.lock(), end);
        } else if let Some(fence) = self.covering(&state, epoch).cloned() {
            drop(state);
            fence.event.synchronize()?;
            self.pass_until(&mut self.lock(), fence.epoch);
        }
        Ok(true)
    }

    /// Makes later work on `other` wait for `epoch`. False if no fence can be recorded now, if
    /// `other` rests, or if another thread is busy here: the caller may hold the heap's lock, and
    /// so must not block.
    pub fn wait_on_gpu(&self, other: &RawStream, epoch: Epoch) -> Result<bool> {
        let Ok(state) = &mut self.state.try_lock() else { return Ok(false) };
        if let Some(heir) = self.heir_for(state, epoch) {
            return heir.timeline.wait_on_gpu(other, heir.epoch);
        }
        if !self.fence_in(state, epoch)? {
            return Ok(false);
        }
        let Some(fence) = self.covering(state, epoch) else { return Ok(true) };
        other.unless_resting(|| other.wait_event(&fence.event).map(|()| true))
    }

    /// Makes `other` wait for all work so far, and says whether it could.
    ///
    /// No wait crosses the edge of a capture, or enters another thread's scope. It then ends at the
    /// last fence, and fails unless that covers the epoch `needed`. If `other` is the one in a
    /// capture, the order is up to whoever launches the graph.
    pub fn wait_on_gpu_for_all(&self, other: &RawStream, needed: Epoch) -> Result<bool> {
        let mut state = self.lock();
        if let Some(stream) = &state.stream {
            if std::ptr::eq(other, &**stream) || other.is_capturing()? {
                return other.try_wait_on_gpu(stream);
            }
            self.poll_in(&mut state)?;
            let is_fenced = self.fence_as(true, &mut state, self.now())?;
            let last = state.fences.back();
            last.map(|fence| other.wait_event(&fence.event)).transpose()?;
            let is_enough = is_fenced || needed <= last.map_or(self.passed(), |fence| fence.epoch);
            let message = "this memory has work on a stream that is in a capture, or in another \
                           thread's capture scope: open the scope first, and queue only the capture in it";
            return is_enough
                .then_some(is_fenced)
                .ok_or_else(|| Error::new(ErrorKind::Capturing, message));
        }
        drop(state);
        let (end, passed) = (self.now(), self.poll_in(&mut self.lock())?);
        Ok(end <= passed
            || !other.is_capturing()?
                && (self.wait_on_gpu(other, end)? || self.block_until(end)?))
    }

    /// Lets go of the stream, on which the pool queues nothing more. What is left is up to `heir`,
    /// or else to a last fence.
    pub fn detach(&self, heir: Option<Mark>) {
        let state = &mut *self.lock();
        self.is_detached.store(true, SeqCst);
        if heir.is_some() {
            (state.stream, state.heir) = (None, heir);
            return;
        }
        if let Err(error) = self.fence_in(state, self.now()) {
            self.device.report(error);
        }
        // Without that fence the stream is kept for another try, unless it is not ours to keep.
        if state.stream.take_if(|it| it.is_borrowed()).is_some_and(|it| it.synchronize().is_ok()) {
            self.pass_all(state);
        }
    }

    /// Leaves a parting fence, and touches the stream again only in a call that names it. The stream
    /// is a borrowed one.
    pub fn rest(&self) {
        let state = &mut *self.lock();
        let Some(stream) = state.stream.take() else { return };
        // First, so that the fence follows any wait that the heap has queued here.
        stream.set_resting(true);
        // Not the warm path's question, since a reset may have ended the stream.
        self.part(state, stream, RawStream::ask_is_capturing);
    }

    /// Whether the handle, which names some live stream, names this one, and that is in no capture.
    pub fn is_named(&self) -> bool {
        self.lock().is_named()
    }

    /// Makes a rest's parting fence cover the work so far, if it [is named](Self::is_named).
    /// With no rest there is nothing to do, since each fence to come will cover that work.
    pub fn renew_rest(&self) -> bool {
        let state = &mut *self.lock();
        let is_named = state.is_named();
        if let Some(stream) = state.resting.take_if(|_| is_named) {
            self.close_epoch();
            self.part(state, stream, |stream| Ok(!stream.is_surely_not_capturing()));
        }
        is_named
    }

    /// Forgets a stream that rests, which is not named or resumed again.
    pub fn retire(&self) {
        self.lock().resting = None;
    }

    /// Records the parting fence, and puts the stream aside.
    fn part(
        &self,
        state: &mut State,
        stream: Arc<RawStream>,
        is_capturing: impl Fn(&RawStream) -> Result<bool>,
    ) {
        let spare = state.parting.take().map(|(_, event)| event);
        match stream.record_unconfirmed(spare, &is_capturing) {
            Ok(event) => state.parting = event.map(|event| (self.now(), event)),
            Err(error) => {
                self.device.report(error);
                if matches!(is_capturing(&stream), Ok(false)) && stream.synchronize().is_ok() {
                    self.pass_all(state);
                }
            }
        }
        state.resting = Some(stream);
    }

    /// Ends a rest, unless the handle may name another stream by now. It names a live one.
    pub fn resume(&self) -> Result<bool> {
        let state = &mut *self.lock();
        let Some(stream) = &state.resting else { return Ok(state.stream.is_some()) };
        if !stream.is_unchanged()? {
            return Ok(false);
        }
        // First, so that nothing queued from now on counts as before the parting fence.
        self.open.fetch_add(1, SeqCst);
        stream.set_resting(false);
        state.stream = state.resting.take();
        Ok(true)
    }

    fn heir_for(&self, state: &State, epoch: Epoch) -> Option<Mark> {
        state.heir.clone().filter(|_| self.passed() < epoch)
    }

    /// The oldest fence that covers `epoch`, unless that has passed.
    fn covering<'a>(&self, state: &'a State, epoch: Epoch) -> Option<&'a Fence> {
        state.fences.iter().find(|fence| fence.epoch >= epoch).filter(|_| self.passed() < epoch)
    }

    fn pass_all(&self, state: &mut State) {
        self.pass_until(state, self.now());
        state.heir = None;
    }

    fn pass_until(&self, state: &mut State, end: Epoch) {
        self.passed.fetch_max(end, SeqCst);
        state.fences.retain(|fence| fence.epoch > end);
        state.parting.take_if(|(epoch, _)| *epoch <= end);
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unpoisoned()
    }

    fn fence_in(&self, state: &mut State, epoch: Epoch) -> Result<bool> {
        self.fence_as(false, state, epoch)
    }

    /// See [`RawStream::unless_claimed`] for `asked`.
    fn fence_as(&self, asked: bool, state: &mut State, epoch: Epoch) -> Result<bool> {
        state.confirm_parting()?;
        if epoch <= state.fences.back().map_or(self.passed(), |fence| fence.epoch) {
            return Ok(true);
        }
        if let Some(heir) = &state.heir {
            return heir.timeline.fence(heir.epoch);
        }
        let Some(stream) = state.stream.as_ref().filter(|_| !state.is_frozen) else {
            return Ok(false);
        };
        // The epoch closes first: a free that still saw it open queued its work before the event.
        let epoch = self.open.fetch_add((!self.is_detached()).into(), SeqCst);
        let event = stream.unless_claimed(asked, || stream.record_outside_capture())?;
        let Some(event) = event.map(Arc::new) else { return Ok(false) };
        state.fences.push_back(Fence { epoch, event, recorded: Instant::now() });
        if self.is_detached() {
            state.stream = None;
        }
        Ok(true)
    }

    fn poll_in(&self, state: &mut State) -> Result<Epoch> {
        state.confirm_parting()?;
        if let Some(Mark { timeline, epoch }) = &state.heir
            && *epoch <= timeline.poll_in(&mut timeline.lock())?
        {
            self.pass_all(state);
        }
        while let Some(fence) = state.fences.front()
            && fence.event.has_passed()?
        {
            self.passed.store(fence.epoch, SeqCst);
            state.fences.pop_front();
        }
        Ok(self.passed())
    }
}

/// A point in one stream's work.
#[derive(Clone)]
pub(crate) struct Mark {
    pub timeline: Arc<Timeline>,
    pub epoch: Epoch,
}

impl Mark {
    /// Without asking the driver.
    pub fn is_known_passed(&self) -> bool {
        self.epoch <= self.timeline.passed()
    }

    pub fn wait_on_host(&self, timeout: Timeout) -> Result<bool> {
        self.timeline.wait_on_host(self.epoch, timeout)
    }

    /// Waits for each of `marks`, with every stream's fence recorded first.
    pub fn wait_on_host_for_all(mut marks: Vec<Self>, timeout: Timeout) -> Result<()> {
        if timeout == Timeout::NoDriverCall {
            return Ok(());
        }
        marks.sort_unstable_by_key(|mark| (Arc::as_ptr(&mark.timeline), mark.epoch));
        let by_stream = || marks.chunk_by(|a, b| Arc::ptr_eq(&a.timeline, &b.timeline));
        for last in by_stream().filter_map(<[_]>::last) {
            last.wait_on_host(Timeout::Zero)?;
        }
        for same in by_stream().filter(|_| timeout != Timeout::Zero) {
            for mark in same {
                if !mark.wait_on_host(timeout)? {
                    break;
                }
            }
        }
        Ok(())
    }
}
