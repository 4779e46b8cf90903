//! The handle that users hold, and what ties the layers under it together.

mod block;
mod builder;
mod cold;
mod graph;
mod guests;
mod lane;
mod locked;
mod observers;
mod pressure;
mod relocate;
mod reservation;
mod shape;
mod shard;
#[cfg(feature = "cudarc")]
mod siblings;
mod state;
mod stats;
mod stream;

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub(crate) use self::block::Block;
pub use self::builder::PoolBuilder;
pub use self::graph::{CaptureScope, GraphMemory};
pub(crate) use self::guests::Guests;
use self::lane::Role;
pub use self::lane::Stream;
use self::locked::{Guard, Locked};
pub use self::observers::LiveBlock;
use self::observers::Observers;
pub use self::relocate::Sleep;
pub use self::reservation::Reservation;
pub(crate) use self::shape::Shape;
use self::state::State;
pub use self::stats::Stats;
use crate::backend::cuda::Keeper;
use crate::backend::{MemoryKind, StreamHandle};
use crate::error::{Error, Result};
use crate::fork::Process;
use crate::heap::{Extent, Settings};
use crate::memory::Device;
use crate::streams::RawStream;

/// A pool of GPU memory. Clones share it, across any number of threads.
///
/// Memory is allocated through a [`Stream`]: the pool's [own](Self::stream), a
/// [new](Self::create_stream) one, or [the caller's](Self::adopt_stream). The pool gives its memory
/// back when the last handle, stream and buffer is gone, after waiting for queued work.
#[derive(Clone)]
pub struct Pool {
    stream: Stream,
    /// The lane of host buffers, in a pool that the CPU can read.
    pub(crate) cpu: Option<Stream>,
}

pub(crate) struct Shared {
    state: Locked<State>,
    /// The heap's own flag, for those who do not take the lock.
    is_asleep: AtomicBool,
    observers: Observers,
    compacts_when_short: bool,
    checks_captures: bool,
    pub born: Process,
    pub settings: Settings,
    pub device: Arc<Device>,
}

impl Shared {
    #[inline]
    fn lock(&self) -> Guard<'_, State> {
        self.state.lock()
    }

    /// As [`lock`](Self::lock), unless this is a forked child, where the lock may never come free.
    fn enter(&self) -> Result<Guard<'_, State>> {
        self.born.check().map(|()| self.lock())
    }

    pub fn is_asleep(&self) -> bool {
        self.is_asleep.load(Ordering::Relaxed)
    }
}

impl Pool {
    /// A pool on this GPU with default settings.
    pub fn new(device: u32) -> Result<Self> {
        Self::builder().device(device).build()
    }

    /// The way to any other settings.
    pub fn builder() -> PoolBuilder {
        PoolBuilder::default()
    }

    /// The stream that the pool starts with. It is not CUDA's default stream.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Creates a stream, which is non-blocking: it does not synchronise with the default stream.
    pub fn create_stream(&self) -> Result<Stream> {
        let shared = self.shared();
        shared.born.check()?;
        let raw = Arc::new(RawStream::create(&shared.device)?);
        let mut state = shared.lock();
        state.heap.collect_leavers()?;
        Ok(Stream::open(shared, &mut state, raw, Role::Stream))
    }

    /// Allocates on the caller's `CUstream` or `cudaStream_t`. Null is the legacy default stream.
    /// The per-thread default stream is refused, since no other thread can name it.
    ///
    /// Adopting a stream again gives the same [`Stream`], with the same caches.
    ///
    /// # Safety
    /// `stream` must stay valid until the result, its clones, the memory allocated on it and any
    /// [`GraphMemory`] that had a scope on it are all dropped, since the pool may record a fence on
    /// it at any time until then. At that point it must not be in a capture, but its work need not
    /// be done.
    pub unsafe fn adopt_stream(&self, stream: *mut c_void) -> Result<Stream> {
        // SAFETY: the caller's promise.
        unsafe { self.adopt(stream, None) }
    }

    /// # Safety
    /// `stream` stays valid while `keeper` lives or, without one, as `adopt_stream` demands.
    pub(crate) unsafe fn adopt(
        &self,
        stream: *mut c_void,
        keeper: Option<Keeper>,
    ) -> Result<Stream> {
        let shared = self.shared();
        shared.born.check()?;
        if stream == vmpool_sys::CU_STREAM_PER_THREAD {
            return Err(Error::invalid("the per-thread default stream cannot be adopted"));
        }
        let handle =
            StreamHandle(if stream == vmpool_sys::CU_STREAM_LEGACY { 0 } else { stream as usize });
        // SAFETY: the caller's promise.
        let raw = Arc::new(unsafe { RawStream::adopt(&shared.device, handle, keeper) }?);
        let mut state = shared.lock();
        state.heap.collect_leavers()?;
        // A borrowed stream may end sooner than a keeper promises.
        let lasts = |known: &RawStream| raw.is_borrowed() || !known.is_borrowed();
        let known = Stream::find(&state, |known| known.is(&raw) && lasts(known));
        let stream = known
            .unwrap_or_else(|| Stream::open(shared, &mut state, Arc::clone(&raw), Role::Stream));
        stream.as_raw();
        Ok(stream)
    }

    /// Empty memory for graph captures.
    pub fn graph_memory(&self) -> GraphMemory {
        GraphMemory::new(self.shared())
    }

    /// Gives every wholly free chunk back to the driver, and returns how many bytes that was.
    ///
    /// It blocks until the work queued before those frees is done. It leaves alone what a stream
    /// in a capture has freed, and does nothing in a fixed pool.
    pub fn trim(&self) -> Result<usize> {
        self.release_by(State::trim)
    }

    /// Lets kernels and copies on another device reach all of this pool's memory, now and later.
    pub fn allow_peer(&self, device: u32) -> Result<()> {
        self.shared().enter()?.heap.allow_peer(device)
    }

    /// Where the memory is. It walks every block, so keep it out of inner loops.
    /// In a forked child all figures are 0.
    pub fn stats(&self) -> Stats {
        self.shared().enter().map(|state| state.stats()).unwrap_or_default()
    }

    /// Starts [`Stats::peak_held`] again from what is held now.
    pub fn reset_peak(&self) {
        self.shared().device.reset_peak();
    }

    /// Every held byte, by address.
    pub fn layout(&self) -> Vec<Extent> {
        self.shared().enter().map(|state| state.heap.layout()).unwrap_or_default()
    }

    /// The blocks that have not been freed, with where each was allocated. `None` unless the pool
    /// is in [debug](PoolBuilder::debug) mode.
    pub fn live_blocks(&self) -> Option<Vec<LiveBlock>> {
        let shared = self.shared();
        shared.born.is_current().then(|| shared.observers.live_blocks())?
    }

    /// Writes out what the [trace](PoolBuilder::record_trace) has buffered, and reports any write
    /// that has failed. The end of the pool flushes too, but cannot report.
    pub fn flush_trace(&self) -> Result<()> {
        self.shared().born.check()?;
        self.shared().observers.flush()
    }

    /// The first failure since the last call that had no caller to tell, as in a drop. Nothing was
    /// lost by it: the step is tried again later.
    pub fn take_error(&self) -> Option<Error> {
        let shared = self.shared();
        shared.born.is_current().then(|| shared.device.take_unreported())?
    }

    /// The GPU's ordinal.
    pub fn device(&self) -> u32 {
        self.shared().device.backend().ordinal()
    }

    /// Where the pool's memory lives.
    pub fn memory_kind(&self) -> MemoryKind {
        self.shared().settings.kind
    }

    /// The unit in which the driver gives memory: 2 MiB on current cards.
    pub fn granule(&self) -> usize {
        self.shared().settings.granule
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.stream.lane().shared
    }

    /// Names the first of the pool's own rules that is broken, if any is.
    pub(crate) fn check(&self) -> Result<(), &'static str> {
        let Ok(state) = self.shared().enter() else { return Ok(()) };
        state.heap.check()?;
        let stats = state.stats();
        let parts: usize = stats.parts().iter().map(|(_, bytes)| bytes).sum();
        if parts == stats.held || state.heap.is_asleep() {
            Ok(())
        } else {
            Err("statistics do not add up")
        }
    }

    /// Runs `step` under the lock, and returns by how much it lowered held.
    fn release_by(&self, step: impl FnOnce(&mut State) -> Result<()>) -> Result<usize> {
        let shared = self.shared();
        let mut state = shared.enter()?;
        let before = shared.device.held();
        step(&mut state).map(|()| before.saturating_sub(shared.device.held()))
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut pool = f.debug_struct("Pool");
        pool.field("device", &self.device())
            .field("kind", &self.memory_kind())
            .finish_non_exhaustive()
    }
}
