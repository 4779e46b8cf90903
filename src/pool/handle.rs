//! The handle that users hold.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use super::graph::GraphMemory;
use crate::alloc::{Shared, Stream};
use crate::driver::cuda::Keeper;
use crate::driver::{MemoryKind, StreamHandle};
use crate::error::{Error, Result};
use crate::heap::HeapGuard;
use crate::ipc::Imports;
use crate::observe::{self, Extent, LiveBlock, Stats};
use crate::stream::{RawStream, Role, Timeout};

/// A pool of GPU memory. Clones share it, across any number of threads.
///
/// Memory is allocated through a [`Stream`]: the pool's [own](Self::stream), a
/// [new](Self::create_stream) one, or [the caller's](Self::adopt_stream). The pool gives its memory
/// back when the last handle, stream and buffer is gone, after waiting for queued work.
///
/// ```
/// # use vmpool::{Pool, testing::HostCard};
/// // On a GPU: `Pool::new(0)?`.
/// let pool = Pool::builder().host(HostCard::new(1 << 30)).build()?;
/// let buffer = pool.stream().alloc::<f32>(1 << 20)?;
/// assert_eq!(pool.stats().live, 4 << 20);
/// drop(buffer);
/// pool.trim()?;
/// assert_eq!(pool.stats().held, 0);
/// # Ok::<(), vmpool::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool {
    pub(super) stream: Stream,
    /// The stream of host buffers, in a pool that the CPU can read.
    pub(crate) cpu: Option<Stream>,
}

impl Stream {
    /// The pool that this stream allocates from, even if every other handle to it has been dropped.
    /// It takes the pool's lock, and fails only in a forked child.
    pub fn pool(&self) -> Result<Pool> {
        Pool::of(&self.state().shared)
    }
}

impl Pool {
    /// The stream that the pool starts with. It is not CUDA's default stream.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Creates a stream, which is non-blocking: it does not synchronise with the default stream.
    pub fn create_stream(&self) -> Result<Stream> {
        let shared = self.shared();
        shared.born.check()?;
        let raw = Arc::new(RawStream::create(&shared.device)?);
        Stream::find_or_open(shared, raw.key(), |_| false, || Ok(raw))
    }

    /// Allocates on the caller's `CUstream` or `cudaStream_t`. Null is the legacy default stream.
    /// `cudaStreamPerThread` is the default stream of the calling thread, wherever the result is used later.
    ///
    /// Adopting a stream again gives the same [`Stream`], with the same caches.
    ///
    /// # Safety
    /// `stream` must stay valid until the result, its clones, the memory allocated on it and any
    /// [`GraphMemory`] that has served it are all dropped, since the pool may record a fence on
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
        let handle =
            StreamHandle(if stream == vmpool_sys::CU_STREAM_LEGACY { 0 } else { stream as usize });
        // SAFETY: the caller's promise.
        let raw = Arc::new(unsafe { RawStream::adopt(&shared.device, handle, keeper) }?);
        // A borrowed stream may end sooner than a keeper promises.
        let lasts = |known: &RawStream| raw.is_borrowed() || !known.is_borrowed();
        let suits = |known: &RawStream| known.is(&raw) && lasts(known);
        let stream = Stream::find_or_open(shared, raw.key(), suits, || Ok(Arc::clone(&raw)))?;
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
    ///
    /// After a trim the pool makes fewer chunks, to save driver calls. It may then hold an eighth
    /// more than it needs, until its use is back at the earlier peak.
    pub fn trim(&self) -> Result<usize> {
        self.trim_by(trim)
    }

    /// As [`trim`](Self::trim), but it waits for no stream: what queued work may still use stays.
    pub fn try_trim(&self) -> Result<usize> {
        self.trim_by(|heap| heap.release_all(Timeout::Brief))
    }

    /// For the launchers alone. As [`try_trim`](Self::try_trim), but only down to about `keep` bytes held.
    #[doc(hidden)]
    pub fn try_trim_to(&self, keep: usize) -> Result<usize> {
        self.release_by(|heap| {
            heap.wait_for_frees(Timeout::Brief)?;
            let excess = heap.budget.held().saturating_sub(keep);
            heap.release_some(excess);
            Ok(())
        })
    }

    /// For the launchers alone, which call the result just before the program ends the context. From
    /// then on no thread touches that, and the pool can only take frees and give memory back. The
    /// result keeps nothing alive.
    #[doc(hidden)]
    pub fn context_ender(&self) -> impl FnOnce() + use<> {
        let device = Arc::downgrade(&self.shared().device);
        move || _ = device.upgrade().inspect(|device| device.end_context())
    }

    /// Changes the most that the pool may hold, up to the [limit](crate::PoolBuilder::limit) that
    /// it was built with. If it holds more, it [trims](Self::trim). Live blocks are left alone.
    pub fn set_limit(&self, bytes: usize) -> Result<()> {
        let step = |heap: &mut HeapGuard<'_>| {
            self.shared().limit.set(heap, bytes)?;
            if heap.budget.held() > bytes { trim(heap) } else { Ok(()) }
        };
        self.release_by(step).map(drop)
    }

    /// The limit as it is now, whoever has set it, or `None` if only the card bounds the pool.
    pub fn limit(&self) -> Option<usize> {
        self.shared().limit.get()
    }

    /// Lets kernels and copies on another device reach all of this pool's memory, now and later.
    pub fn allow_peer(&self, device: u32) -> Result<()> {
        self.shared().peers.add(&self.shared().heap, device)
    }

    /// Where the memory is. It reads a few counters for each stream, however many blocks there are.
    /// In a forked child all figures are 0.
    ///
    /// A pool that is fixed, managed or may compact also looks at each free range of a granule or
    /// more.
    pub fn stats(&self) -> Stats {
        self.shared().heap.enter().map(|heap| Stats::of(&heap)).unwrap_or_default()
    }

    /// Starts [`Stats::peak_held`] and [`Stats::peak_overflow`] again from the present figures.
    pub fn reset_peak(&self) {
        self.shared().device.reset_peak();
    }

    /// Every held byte, by address.
    pub fn layout(&self) -> Vec<Extent> {
        self.shared().heap.enter().map(|heap| observe::layout(&heap)).unwrap_or_default()
    }

    /// The blocks that have not been freed, with where each was allocated. `None` unless the pool
    /// is in [debug](crate::PoolBuilder::debug) mode.
    pub fn live_blocks(&self) -> Option<Vec<LiveBlock>> {
        let shared = self.shared();
        shared.born.is_current().then(|| shared.observers.live_blocks())?
    }

    /// Reports any write of the [trace](crate::PoolBuilder::record_trace) that has failed. Each line
    /// is written at once, so nothing is left to write out.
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

    pub(super) fn of(shared: &Arc<Shared>) -> Result<Self> {
        let heap = &mut shared.heap.enter()?;
        let is_on_host = shared.settings.kind != MemoryKind::Device;
        let cpu = is_on_host.then(|| Stream::own(shared, heap, Role::Cpu));
        Ok(Self { stream: Stream::own(shared, heap, Role::Stream), cpu })
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.stream.state().shared
    }

    /// Names the first of the pool's own rules that is broken, if any is.
    pub(crate) fn check(&self) -> Result<(), &'static str> {
        self.shared().heap.enter().map_or(Ok(()), |heap| observe::check(&heap))
    }

    /// Carries out a trim that the user has asked for, and notes it in the trace.
    fn trim_by(&self, step: impl FnOnce(&mut HeapGuard<'_>) -> Result<()>) -> Result<usize> {
        self.shared().born.check()?;
        self.shared().observers.trimmed();
        self.release_by(step)
    }

    /// Runs `step` on the heap, and returns by how much held fell meanwhile.
    pub(super) fn release_by(
        &self,
        step: impl FnOnce(&mut HeapGuard<'_>) -> Result<()>,
    ) -> Result<usize> {
        let shared = self.shared();
        let mut heap = shared.heap.enter()?;
        let before = shared.device.held();
        step(&mut heap).map(|()| before.saturating_sub(shared.device.held()))
    }
}

fn trim(heap: &mut HeapGuard<'_>) -> Result<()> {
    let imports = Imports::unmap_ended(heap);
    heap.trim().and(imports)
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut pool = f.debug_struct("Pool");
        pool.field("device", &self.device())
            .field("kind", &self.memory_kind())
            .finish_non_exhaustive()
    }
}
