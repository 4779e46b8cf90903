//! A backend with its state: calls made, bytes held, and clean-ups still owed.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock};

use super::backend::{
    Address, Backend, Call, ChunkHandle, Code, EventHandle, MemoryInfo, Outcome, StreamHandle,
};
use super::probe::Probe;
use crate::driver::backend::cuda::{CaptureCheck, Cuda};
use crate::error::{Error, ErrorKind, Result};
use crate::retry;
use crate::sync::Unpoisoned;

/// A call that gives something back to the driver.
#[derive(Clone, Copy)]
pub(crate) enum Undo {
    Unreserve(Address, usize),
    /// With the bytes that it counts as held.
    Release(ChunkHandle, usize),
    /// With the bytes that it counts as overflow.
    ReleaseOverflow(ChunkHandle, usize),
    Unmap(Address, usize),
    FreeManaged(Address, usize),
    Unpin(Address),
    /// Pages from `mmap`. It takes no driver call, but must follow any wait that is owed.
    FreeHostPages(Address, usize),
    DestroyStream(StreamHandle),
    DestroyEvent(EventHandle),
    /// Gives nothing back, but keeps what follows mapped until the stream's work is done.
    Outwait(StreamHandle),
}

/// Clean-ups that wait because the first of them failed. They keep their order, so that no chunk
/// is released, and no range freed, while it is still mapped.
#[derive(Default)]
struct Owed {
    queue: VecDeque<Undo>,
    failure: Option<Error>,
}

#[cfg(test)]
thread_local! {
    #[allow(clippy::type_complexity, reason = "it is named once")]
    pub(crate) static BEFORE_CALL: std::cell::RefCell<Option<Box<dyn Fn(Call)>>> = None.into();
}

thread_local! {
    static IS_IN_CALL: Cell<bool> = const { Cell::new(false) };
}

/// Whether a pool has called the driver on this thread, and that call has yet to return.
pub fn is_in_driver_call() -> bool {
    IS_IN_CALL.get()
}

pub(crate) struct Device {
    backend: Arc<dyn Backend>,
    probe: Option<Probe>,
    calls: AtomicU64,
    held: Gauge,
    /// Chunks of host memory that stand in for the card's. They do not count as held.
    overflow: Gauge,
    created: AtomicU64,
    /// The bytes of the chunks that sleep has released, and that waking would create again.
    pub(super) sleeping: AtomicUsize,
    /// The whole pool sleeps, so nothing may use any of its addresses.
    is_asleep: AtomicBool,
    spare_events: Mutex<Vec<EventHandle>>,
    owed: Mutex<Owed>,
    /// The first failure that had no caller to tell.
    unreported: Mutex<Option<Error>>,
    /// Written to open a capture scope, and read through a wait that would ruin its capture.
    pub opening_scope: RwLock<()>,
}

/// A count of bytes, and the most that it has been.
#[derive(Default)]
struct Gauge {
    now: AtomicUsize,
    peak: AtomicUsize,
}

impl Gauge {
    fn add(&self, len: usize) {
        self.peak.fetch_max(self.now.fetch_add(len, Relaxed) + len, Relaxed);
    }
}

impl Device {
    pub fn new(backend: Box<dyn Backend>, probe: Option<Probe>) -> Self {
        Self::over(backend.into(), probe)
    }

    fn over(backend: Arc<dyn Backend>, probe: Option<Probe>) -> Self {
        Self {
            backend,
            probe,
            calls: AtomicU64::default(),
            held: Gauge::default(),
            overflow: Gauge::default(),
            created: AtomicU64::default(),
            sleeping: AtomicUsize::default(),
            is_asleep: AtomicBool::default(),
            spare_events: Mutex::default(),
            owed: Mutex::default(),
            unreported: Mutex::default(),
            opening_scope: RwLock::default(),
        }
    }

    /// For what takes no driver call. Everything else goes through [`call`](Self::call).
    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    pub fn call<T>(&self, call: Call, make: impl FnOnce(&dyn Backend) -> Outcome<T>) -> Result<T> {
        #[cfg(test)]
        BEFORE_CALL.with_borrow(|hook| hook.iter().for_each(|hook| hook(call)));
        if !call.is_transfer() && call != Call::IsCapturing {
            self.calls.fetch_add(1, Relaxed);
        }
        self.backend.downcast::<Cuda>().inspect(|cuda| cuda.context.look_for_reset());
        let was_in_call = IS_IN_CALL.replace(true);
        let outcome = match &self.probe {
            Some(probe) => probe.watch(call, || make(&*self.backend)),
            None => make(&*self.backend),
        };
        IS_IN_CALL.set(was_in_call);
        outcome.map_err(|code| Error::driver(call, code))
    }

    /// The way round [`call`](Self::call), on a real driver that no probe watches.
    pub fn capture_check(&self) -> Option<CaptureCheck> {
        let cuda = self.backend.downcast::<Cuda>().filter(|_| self.probe.is_none())?;
        Some(CaptureCheck(cuda.context.driver))
    }

    /// False if the caller may destroy the context as soon as the pool is dropped.
    pub fn keeps_context(&self) -> bool {
        self.backend.downcast::<Cuda>().is_none_or(|cuda| cuda.context.is_kept())
    }

    /// Call before the program's reset or end of the context. No later call reaches that.
    pub fn end_context(&self) {
        self.backend.downcast::<Cuda>().inspect(|cuda| cuda.context.end());
    }

    pub fn memory_info(&self) -> Result<MemoryInfo> {
        self.call(Call::MemoryInfo, |backend| backend.memory_info())
    }

    /// Waits for all work in the context.
    pub fn synchronize(&self) -> Result<()> {
        self.call(Call::Synchronize, |backend| backend.synchronize())
    }

    pub fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }

    pub fn held(&self) -> usize {
        self.held.now.load(Relaxed)
    }

    pub fn peak_held(&self) -> usize {
        self.held.peak.load(Relaxed)
    }

    pub fn created(&self) -> u64 {
        self.created.load(Relaxed)
    }

    pub fn overflow(&self) -> usize {
        self.overflow.now.load(Relaxed)
    }

    pub fn peak_overflow(&self) -> usize {
        self.overflow.peak.load(Relaxed)
    }

    pub fn reset_peak(&self) {
        self.overflow.peak.store(self.overflow(), Relaxed);
        self.held.peak.store(self.held(), Relaxed);
    }

    pub(super) fn hold(&self, len: usize) {
        self.created.fetch_add(len as u64, Relaxed);
        self.held.add(len);
    }

    pub(super) fn add_overflow(&self, len: usize) {
        self.overflow.add(len);
    }

    pub fn sleeping(&self) -> usize {
        self.sleeping.load(Relaxed)
    }

    pub fn is_asleep(&self) -> bool {
        self.is_asleep.load(Relaxed)
    }

    /// Call under the heap's lock.
    pub fn set_asleep(&self, is_asleep: bool) {
        self.is_asleep.store(is_asleep, Relaxed);
    }

    pub fn check_awake(&self) -> Result<()> {
        let asleep = || Error::new(ErrorKind::Asleep, "the pool is asleep: wake it first");
        if self.is_asleep() { Err(asleep()) } else { Ok(()) }
    }

    pub fn take_event(&self) -> Result<EventHandle> {
        let spare = self.spare_events.lock().unpoisoned().pop();
        spare.map_or_else(|| self.call(Call::CreateEvent, |backend| backend.create_event()), Ok)
    }

    pub fn return_event(&self, event: EventHandle) {
        self.spare_events.lock().unpoisoned().push(event);
    }

    /// Keeps a failure for [`take_unreported`](Self::take_unreported).
    pub fn report(&self, error: Error) {
        self.unreported.lock().unpoisoned().get_or_insert(error);
    }

    pub fn take_unreported(&self) -> Option<Error> {
        self.unreported.lock().unpoisoned().take()
    }

    /// Gives something back now, or at the next [`retry_owed`](Self::retry_owed) if that fails.
    ///
    /// # Safety
    /// The caller owns what `undo` names, and nothing uses it again.
    pub unsafe fn undo(&self, undo: Undo) {
        // The call is made with no lock held, since it may be one of thousands.
        let outcome = self.check_owed().and_then(|()| self.perform(undo));
        if let Err(error) = outcome {
            let mut owed = self.owed.lock().unpoisoned();
            owed.queue.push_back(undo);
            if owed.failure.is_none() {
                self.report(owed.failure.insert(error).clone());
            }
        }
    }

    /// Fails if a clean-up has failed and is still owed.
    pub fn check_owed(&self) -> Result<()> {
        self.owed.lock().unpoisoned().failure.clone().map_or(Ok(()), Err)
    }

    pub fn retry_owed(&self) -> Result<()> {
        let mut owed = self.owed.lock().unpoisoned();
        owed.failure = None;
        while let Some(&undo) = owed.queue.front() {
            self.perform(undo).inspect_err(|error| owed.failure = Some(error.clone()))?;
            owed.queue.pop_front();
        }
        Ok(())
    }

    /// Says whether that leaves nothing that a later try could do.
    fn pay_if_possible(&self) -> bool {
        !self.retry_owed().is_err_and(|error| error.code().is_some_and(Code::may_pass))
    }

    fn perform(&self, undo: Undo) -> Result<()> {
        // SAFETY: only `undo` fills the queue, and its caller gave up what each entry names.
        unsafe {
            match undo {
                Undo::Unreserve(at, len) => self.call(Call::Unreserve, |it| it.unreserve(at, len)),
                Undo::Release(chunk, _) | Undo::ReleaseOverflow(chunk, _) => {
                    self.call(Call::Release, |it| it.release(chunk))
                }
                Undo::Unmap(at, len) => self.call(Call::Unmap, |it| it.unmap(at, len)),
                Undo::FreeManaged(at, _) => self.call(Call::FreeManaged, |it| it.free_managed(at)),
                Undo::Unpin(at) => self.call(Call::Unpin, |it| it.unpin(at)),
                Undo::FreeHostPages(at, len) => {
                    // It fails only for a range that is not of whole pages.
                    _ = rustix::mm::munmap(at as *mut _, len);
                    Ok(())
                }
                Undo::DestroyStream(stream) => {
                    self.call(Call::DestroyStream, |it| it.destroy_stream(stream))
                }
                Undo::DestroyEvent(event) => {
                    self.call(Call::DestroyEvent, |it| it.destroy_event(event))
                }
                Undo::Outwait(stream) => {
                    self.call(Call::SynchronizeStream, |it| it.synchronize_stream(stream))
                }
            }
        }?;
        match undo {
            Undo::Release(_, len) | Undo::FreeManaged(_, len) => {
                _ = self.held.now.fetch_sub(len, Relaxed)
            }
            Undo::ReleaseOverflow(_, len) => _ = self.overflow.now.fetch_sub(len, Relaxed),
            _ => {}
        }
        Ok(())
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let events = self.spare_events.get_mut().unpoisoned().drain(..);
        self.owed.get_mut().unpoisoned().queue.extend(events.map(Undo::DestroyEvent));
        let is_settled = self.pay_if_possible() || self.pay_if_possible();
        let owed = std::mem::take(self.owed.get_mut().unpoisoned());
        if !is_settled && self.keeps_context() {
            let heir = Self::over(Arc::clone(&self.backend), self.probe.clone());
            *heir.owed.lock().unpoisoned() = owed;
            return retry::in_background(move || heir.pay_if_possible());
        }
        // The last chance: each gets two tries, and only a wait that fails both stops the rest.
        for undo in owed.queue {
            let outcome = self.perform(undo).or_else(|_| self.perform(undo));
            if outcome.is_err() && matches!(undo, Undo::Outwait(_)) {
                return;
            }
        }
    }
}
