//! A pool's settings.

use std::ffi::c_void;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::handle::Pool;
use crate::alloc::Shared;
use crate::bytes::Bytes;
use crate::control::{Control, Gate};
use crate::driver::cuda::{Context, Cuda, Keeper};
use crate::driver::host::HostCard;
use crate::driver::{
    Backend, Code, Device, MemoryKind, PageTable, Probe, Purpose, Source, chunks_work,
};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Heap, HeapLock, Settings};
use crate::observe::{Observers, explain};
use crate::span::{MAX_LEN, round_down, round_up};
use crate::stream::RawStream;
use crate::sync::has_heavy_fence;
use crate::tuning::DEFAULT_MAX_CHUNK;

enum Target {
    Device(u32),
    /// A `CUcontext` of the caller's.
    Context(usize, Option<Keeper>),
    Host(HostCard),
}

/// Makes a [`Pool`]. Every size is in bytes.
///
/// Of [`device`](Self::device), [`context`](Self::context) and [`host`](Self::host), the last one
/// called counts. The default is device 0.
///
/// ```
/// # use vmpool::{Pool, testing::HostCard};
/// let builder = Pool::builder().limit(256 << 20).premap(16 << 20);
/// # let builder = builder.host(HostCard::new(1 << 30));
/// let stats = builder.build()?.stats();
/// assert_eq!((stats.limit, stats.held), (256 << 20, 16 << 20));
/// # Ok::<(), vmpool::Error>(())
/// ```
#[must_use]
pub struct PoolBuilder {
    target: Target,
    kind: MemoryKind,
    limit: Option<usize>,
    premap: usize,
    headroom: usize,
    overflow: usize,
    max_chunk: Option<usize>,
    fixed: Option<usize>,
    trace: Option<PathBuf>,
    debug: bool,
    probe: Option<Probe>,
    may_compact: bool,
    checks_captures: bool,
    copy_kernel: Option<bool>,
    remote_control: bool,
    share: bool,
    gate: Gate,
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
}

impl Default for PoolBuilder {
    fn default() -> Self {
        Self {
            target: Target::Device(0),
            kind: MemoryKind::Device,
            limit: None,
            premap: 0,
            headroom: 0,
            overflow: 0,
            max_chunk: None,
            fixed: None,
            trace: None,
            debug: false,
            probe: None,
            may_compact: false,
            checks_captures: true,
            copy_kernel: None,
            remote_control: false,
            share: false,
            gate: Box::new(|step| step()),
        }
    }
}

impl PoolBuilder {
    /// Uses this GPU's primary context, the one that the CUDA runtime and most libraries share.
    pub fn device(self, ordinal: u32) -> Self {
        Self { target: Target::Device(ordinal), ..self }
    }

    /// Uses the caller's `CUcontext`.
    ///
    /// # Safety
    /// `context` must stay valid until the pool and everything made from it are dropped.
    pub unsafe fn context(self, context: *mut c_void) -> Self {
        Self { target: Target::Context(context as usize, None), ..self }
    }

    /// Uses no GPU, but an imitation of one in host memory. A pool never does so unasked.
    pub fn host(self, card: HostCard) -> Self {
        Self { target: Target::Host(card), ..self }
    }

    /// Where the memory lives. The default is on the card.
    pub fn memory(self, kind: MemoryKind) -> Self {
        Self { kind, ..self }
    }

    /// The most that the pool may hold, caches included. The default is all that the card has.
    pub fn limit(self, bytes: usize) -> Self {
        Self { limit: Some(bytes), ..self }
    }

    /// Memory to map when the pool is made, so that the first allocations need no driver call.
    /// It comes in granules, unless the pool is fixed or may compact.
    pub fn premap(self, bytes: usize) -> Self {
        Self { premap: bytes, ..self }
    }

    /// Memory that the pool leaves free on the card, for libraries and other processes.
    pub fn headroom(self, bytes: usize) -> Self {
        Self { headroom: bytes, ..self }
    }

    /// Lets a request that would fail at the limit or on a full card take what it lacks from pinned
    /// host memory, up to `bytes` in all, rounded down to whole granules. The default, 0, is off.
    ///
    /// Overflow is the last resort, after the [callbacks](Pool::on_out_of_memory) and a wait for
    /// every pending free. The block is still one range of addresses, but kernels reach its host
    /// part far more slowly. The first overflow of a process is announced on standard error. Past
    /// `bytes`, or if the host is full, the request gets the usual out-of-memory error.
    ///
    /// - A block gets all that the card can give, and whole granules of host memory for the rest.
    ///   Blocks of up to a granule share one on the host.
    /// - A vector or an arena gets what it needs to grow. An arena gives that up at its reset.
    /// - Live memory never moves back to the card. Sleep and compaction leave it where it is, and
    ///   exporting it fails with [`Unsupported`](ErrorKind::Unsupported).
    /// - Freed host memory is not reused, unless a vector grows back into it while the GPU is
    ///   behind. It is released at the drop if the GPU is done with it, or else at the first large
    ///   allocation, `synchronize` or `trim` after the GPU is.
    /// - Graphs, reservations, dedicated blocks, [`try_alloc`](crate::Stream::try_alloc),
    ///   [`wake`](Pool::wake) and a callback's own requests do not overflow.
    /// - The driver refuses a memset that crosses two chunks of host memory. A block has only one,
    ///   but a vector may have several, so use the vector's own `fill`.
    ///
    /// Unless [`headroom`](Self::headroom) is set, the pool leaves up to 512 MiB of the card to
    /// other libraries, and takes those only for a request that would otherwise fail.
    ///
    /// [`build`](Self::build) fails with [`Unsupported`](ErrorKind::Unsupported) for a fixed,
    /// pinned or managed pool, and on a driver older than CUDA 12.2.
    ///
    /// ```
    /// # use vmpool::{Pool, testing::HostCard};
    /// let builder = Pool::builder().limit(64 << 20).overflow(1 << 30);
    /// # let builder = builder.host(HostCard::new(1 << 30));
    /// let pool = builder.build()?;
    /// let batch = pool.stream().alloc::<u8>(100 << 20)?;
    /// assert_eq!((pool.stats().held, pool.stats().overflow), (64 << 20, 36 << 20));
    /// # Ok::<(), vmpool::Error>(())
    /// ```
    pub fn overflow(self, bytes: usize) -> Self {
        Self { overflow: bytes, ..self }
    }

    /// The largest chunk, rounded down to whole granules. A chunk is one physical allocation from
    /// the driver. The default is 128 MiB, which only vectors and blocks of 4 GiB reach: most new
    /// chunks have 32 MiB.
    ///
    /// Smaller chunks take more driver calls to create. With one granule, no chunk is ever split,
    /// so a stream never waits for its own work.
    pub fn max_chunk(self, bytes: usize) -> Self {
        Self { max_chunk: Some(bytes), ..self }
    }

    /// Takes `bytes`, rounded up to whole granules, at the start, and never asks the driver for
    /// memory or a mapping again. It replaces [`limit`](Self::limit) and [`premap`](Self::premap),
    /// whichever is called first.
    ///
    /// Such a pool cannot remap: a block needs one free range, so a request can fail though enough
    /// memory is free, and vectors grow by copying.
    pub fn fixed(self, bytes: usize) -> Self {
        Self { fixed: Some(bytes), ..self }
    }

    /// Writes every allocation and free to a file that `vmpool replay` reads.
    pub fn record_trace(self, path: impl Into<PathBuf>) -> Self {
        Self { trace: Some(path.into()), ..self }
    }

    /// Fills freed memory with `0xFF` bytes, and keeps the list for [`Pool::live_blocks`].
    pub fn debug(self, on: bool) -> Self {
        Self { debug: on, ..self }
    }

    /// Whether a pool of device memory does large copies with a kernel of its own. The driver's copy
    /// is slow over memory of many small chunks.
    ///
    /// Like any loading of code, loading the kernel waits for the context's running kernels. So by
    /// default a pool has it only if it starts the context itself, or if an earlier pool has loaded it
    /// there. With `true`, `build` loads it in any case: no kernel may then be waiting for the host.
    ///
    /// The kernel does each copy of 16 MiB or more within the card's memory whose two ranges do not
    /// overlap and whose addresses are equal modulo 16. The driver does all other copies. It also
    /// does every copy where the kernel cannot be loaded, as with `CUDA_DISABLE_PTX_JIT=1`.
    pub fn copy_kernel(self, on: bool) -> Self {
        Self { copy_kernel: Some(on), ..self }
    }

    /// Lets this user see the pool with `vmpool top`, and act on it with `vmpool trim` and
    /// `vmpool limit`. The first such pool starts a thread, which listens until the process ends.
    ///
    /// A process that cannot listen still gets its pool, and [`Pool::take_error`] has the reason.
    pub fn remote_control(self, on: bool) -> Self {
        Self { remote_control: on, ..self }
    }

    /// Shares the card with this user's other pools that do so, in any process. A request that finds
    /// the card full gets their idle cache, before any [callback](Pool::on_out_of_memory) or
    /// [overflow](Self::overflow). In turn this pool gives up its own, and may not get it back.
    ///
    /// It includes [`remote_control`](Self::remote_control), and needs a pool of device memory that
    /// is not fixed. [`try_alloc`](crate::Stream::try_alloc) asks nobody.
    ///
    /// ```
    /// # use vmpool::{Pool, testing::HostCard};
    /// # let card = HostCard::new(1 << 30);
    /// # let builder = || Pool::builder().host(card.clone());
    /// // The card has 1 GiB.
    /// let (first, second) = (builder().share(true).build()?, builder().share(true).build()?);
    /// drop(first.stream().alloc::<u8>(600 << 20)?);
    /// let _batch = second.stream().alloc::<u8>(600 << 20)?;
    /// # Ok::<(), vmpool::Error>(())
    /// ```
    pub fn share(self, on: bool) -> Self {
        Self { share: on, ..self }
    }

    /// For `vmpool run` alone. `gate` runs each step that another process has ordered, or refuses to.
    #[doc(hidden)]
    pub fn gate_orders(self, gate: impl Fn(&mut dyn FnMut()) + Send + Sync + 'static) -> Self {
        Self { gate: Box::new(gate), ..self }
    }

    /// Passes every driver call through `probe`, which can make it fail.
    pub fn probe(self, probe: Probe) -> Self {
        Self { probe: Some(probe), ..self }
    }

    /// Lets blocks share large chunks, which makes the first steps several times cheaper, and runs
    /// [`Pool::compact`] when a request would otherwise fail.
    ///
    /// Compaction cannot run during a capture or for [`try_alloc`](crate::Stream::try_alloc), so
    /// those requests can fail though enough memory is free.
    ///
    /// After a compaction, the pool works as a default pool does until the next
    /// [`trim`](Pool::trim).
    ///
    /// # Safety
    /// The contract of [`Pool::compact`] must hold during every allocation, as it does when one
    /// thread alone queues work on the pool's memory.
    pub unsafe fn compact_before_out_of_memory(self) -> Self {
        Self { may_compact: true, ..self }
    }

    /// Stops allocations from asking the driver whether their stream is in a capture, which they
    /// otherwise do on any stream whose handle others know.
    ///
    /// # Safety
    /// Every allocation during a capture must be in a [`GraphMemory`](crate::GraphMemory) scope.
    pub unsafe fn skip_capture_checks(self) -> Self {
        Self { checks_captures: false, ..self }
    }

    /// Makes the pool, or says why this machine or these settings cannot have one.
    pub fn build(mut self) -> Result<Pool> {
        // Asked now, so that no allocation has to wait for the answer.
        has_heavy_fence();
        self.premap = self.fixed.unwrap_or(self.premap);
        let backend: Box<dyn Backend> = match std::mem::replace(&mut self.target, Target::Device(0))
        {
            Target::Device(ordinal) => self.cuda(Context::primary(ordinal)?)?,
            Target::Context(handle, keeper) => {
                // SAFETY: whoever set this target promised that the context outlives the pool.
                self.cuda(unsafe { Context::borrow(handle as *mut c_void, keeper) }?)?
            }
            Target::Host(card) => Box::new(card.backend(self.kind)),
        };
        let device = Arc::new(Device::new(backend, self.probe.take()));
        let settings = self.settings(device.backend().granule())?;
        let raw = Arc::new(RawStream::create(&device)?);
        let heap = HeapLock::new(Heap::new(&device, settings)?);
        if settings.overflow > 0 {
            try_overflow(&device, settings.granule)?;
        }
        if self.premap > 0 {
            let (heap, len) = (&mut heap.lock(), round_up(self.premap, settings.granule));
            heap.with_whole_card(|heap| heap.premap(len).map_err(|it| explain(heap, it, len)))?;
        } else if self.kind != MemoryKind::Managed {
            try_mapping(&device, settings.granule)?;
        }
        let observers = Observers::new(self.trace.as_deref(), self.debug)?;
        let mut shared = Shared::new(heap, raw, observers, self.checks_captures);
        if self.remote_control || self.share {
            match Control::new(&shared.heap, &shared.limit, self.share, self.gate) {
                Ok(control) => shared.control = Some(control),
                Err(error) if self.share => return Err(error),
                Err(error) => device.report(error),
            }
        }
        Pool::of(&Arc::new(shared))
    }

    fn cuda(&self, context: Context) -> Result<Box<Cuda>> {
        let mut cuda = Cuda::new(context, self.kind)?;
        if self.copy_kernel != Some(false) {
            cuda.load_copy_kernel(self.copy_kernel.is_some());
        }
        cuda.narrow_sharing(|cuda| chunks_work(cuda));
        Ok(Box::new(cuda))
    }

    fn settings(&self, granule: usize) -> Result<Settings> {
        let at_least_a_granule = |name: &str, bytes: usize| {
            let message =
                format!("{name} is {}, less than a granule of {}", Bytes(bytes), Bytes(granule));
            if bytes >= granule { Ok(bytes) } else { Err(Error::invalid(message)) }
        };
        let premap = round_up(self.premap.min(MAX_LEN), granule);
        let is_fixed = self.fixed.is_some();
        let limit = match is_fixed {
            true => at_least_a_granule("the fixed size", premap)?,
            false => at_least_a_granule("the limit", self.limit.unwrap_or(usize::MAX))?,
        };
        if premap > limit || self.premap > premap {
            let (premap, limit) = (Bytes(self.premap), Bytes(limit.min(MAX_LEN)));
            return Err(Error::invalid(format_args!(
                "cannot map {premap} up front within {limit}"
            )));
        }
        let max_chunk = self.max_chunk.unwrap_or(DEFAULT_MAX_CHUNK.max(granule));
        let max_chunk = round_down(at_least_a_granule("max_chunk", max_chunk)?, granule);
        let Self { kind, headroom, may_compact, .. } = *self;
        if self.overflow > 0 {
            at_least_a_granule("the overflow", self.overflow)?;
            if kind != MemoryKind::Device || is_fixed {
                let message = "only a pool of device memory that is not fixed can overflow";
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        }
        if self.share && (kind != MemoryKind::Device || is_fixed) {
            let message = "only a pool of device memory that is not fixed can share its cache";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let overflow = round_down(self.overflow.min(MAX_LEN / 4), granule);
        let settings =
            Settings { kind, granule, max_chunk, limit, headroom, overflow, is_fixed, may_compact };
        if may_compact {
            settings.check_can_move()?;
        }
        Ok(settings)
    }

    #[cfg(feature = "cudarc")]
    pub(crate) fn kept_context(self, context: *mut c_void, keeper: Keeper) -> Self {
        Self { target: Target::Context(context as usize, Some(keeper)), ..self }
    }
}

/// Maps one granule and gives it back. A full card is no reason to refuse a pool.
fn map_once(device: &Arc<Device>, granule: usize, purpose: Purpose) -> Result<()> {
    let attempt = || {
        let mut pages = PageTable::new(device);
        let span = pages.reserve(granule, granule)?;
        pages.batch([(span, Source::New(purpose))]).run().map(drop)
    };
    let outcome = attempt();
    device.reset_peak();
    match outcome {
        Err(error) if error.is_out_of_memory() => Ok(()),
        outcome => outcome.and_then(|()| device.check_owed()),
    }
}

/// Some virtual GPUs advertise the virtual memory calls and then refuse them.
fn try_mapping(device: &Arc<Device>, granule: usize) -> Result<()> {
    map_once(device, granule, Purpose::General).map_err(|error| match error.code() {
        Some(Code::NOT_SUPPORTED | Code::NOT_PERMITTED) => Error::new(
            ErrorKind::Unsupported,
            format_args!("this GPU refuses the virtual memory calls: {error}"),
        ),
        _ => error,
    })
}

/// A program that counts on overflow should learn that there is none now, and not at its peak.
fn try_overflow(device: &Arc<Device>, granule: usize) -> Result<()> {
    map_once(device, granule, Purpose::Overflow).map_err(|error| match error.code() {
        Some(Code::NOT_SUPPORTED | Code::NOT_PERMITTED | Code::INVALID_VALUE) => Error::new(
            ErrorKind::Unsupported,
            format_args!("this GPU or its driver lacks overflow to host memory, which needs CUDA 12.2: {error}"),
        ),
        _ => error,
    })
}

impl fmt::Debug for PoolBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut builder = f.debug_struct("PoolBuilder");
        builder.field("kind", &self.kind).field("limit", &self.limit).finish_non_exhaustive()
    }
}
