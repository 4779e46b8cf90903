//! Asks a card what is in use on it, and what kernel stacks cost there.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use vmpool_sys as sys;

use super::Report;
use crate::driver::cuda::{Context, Cuda, out};
use crate::driver::host::{Host, HostCard};
use crate::driver::{Backend, Call, Code, Device, MemoryInfo, MemoryKind, Outcome};
use crate::error::{Error, ErrorKind, Result};
use crate::fork::Process;
use crate::observe::Stats;
use crate::pool::Pool;

/// A GPU as one context sees it. It needs no pool, nor a card that could have one.
///
/// The driver keeps a stack for every thread that the card can run at once. One launch of a kernel
/// with a larger stack raises them all, for good, unless [`shrink_stacks`](Self::shrink_stacks)
/// is called.
///
/// ```no_run
/// # fn f(kernel: *mut std::ffi::c_void, launch: fn()) -> vmpool::Result<()> {
/// let card = vmpool::Card::new(0)?;
/// let usual = card.stack_limit()?;
/// // SAFETY: `kernel` is a loaded `CUfunction`.
/// println!("the launch will take {} bytes", unsafe { card.stack_cost(kernel) }?);
/// launch();
/// card.shrink_stacks(usual)?;
/// # Ok(()) }
/// ```
pub struct Card {
    source: Source,
    born: Process,
}

enum Source {
    Context(Context),
    Device(Arc<Device>),
}

impl Pool {
    /// The pool's card, in the pool's context.
    pub fn card(&self) -> Card {
        Card { source: Source::Device(Arc::clone(&self.shared().device)), born: self.shared().born }
    }

    /// What the card says is in use, with this pool's share of it itemised.
    ///
    /// A pinned or managed pool has no share of its own: [`stats`](Self::stats) describes it, and
    /// managed pages that are on the card count as [`other`](Report::other).
    pub fn report(&self) -> Result<Report> {
        let mut stats = self.stats();
        if self.memory_kind() != MemoryKind::Device {
            stats = Stats::default();
        } else if self.shared().device.is_asleep() {
            // Its blocks still count as live, but the card has only what is held.
            stats = Stats { live: stats.held, held: stats.held, ..Stats::default() };
        }
        self.card().report_with(stats)
    }
}

/// A card with no kernels, and so no stacks.
impl From<HostCard> for Card {
    fn from(card: HostCard) -> Self {
        let device = Device::new(Box::new(card.backend(MemoryKind::Device)), None);
        Self { source: Source::Device(Arc::new(device)), born: Process::current() }
    }
}

impl Card {
    /// This GPU in its primary context. If the process has none yet, one is made, and the memory
    /// that it takes shows in every report.
    pub fn new(device: u32) -> Result<Self> {
        Ok(Self { source: Source::Context(Context::primary(device)?), born: Process::current() })
    }

    /// What the card says is in use. Any pool's memory counts as [`other`](Report::other).
    pub fn report(&self) -> Result<Report> {
        self.report_with(Stats::default())
    }

    /// The bytes of stack that each thread has now. A context starts with 1 KiB.
    pub fn stack_limit(&self) -> Result<usize> {
        let limit = self.ask(Call::GetLimit, |context| {
            // SAFETY: `out` passes a pointer to a `usize`.
            context.enter(|it| out(|to| unsafe { it.cuCtxGetLimit(to, sys::CU_LIMIT_STACK_SIZE) }))
        })?;
        Ok(limit.unwrap_or(0))
    }

    /// An estimate of the card's memory that launching `function` would take, beyond what stacks
    /// have now. It is the same for one thread as for a full grid.
    ///
    /// # Safety
    /// `function` is null, which is refused, or a `CUfunction` that is loaded in this context.
    pub unsafe fn stack_cost(&self, function: *mut c_void) -> Result<usize> {
        if function.is_null() {
            return Err(Error::invalid("the function handle is null"));
        }
        let attribute = sys::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES;
        let frame = self.ask(Call::FunctionAttribute, |context| {
            // SAFETY: the caller vouches for `function`, and `out` passes a pointer to an `int`.
            context.enter(|it| out(|to| unsafe { it.cuFuncGetAttribute(to, attribute, function) }))
        })?;
        let frame = frame
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, "a host card has no kernels"))?;
        self.for_every_thread((frame as usize).saturating_sub(self.stack_limit()?))
    }

    /// Lowers the stack limit to `limit` bytes a thread, and returns how much of the card that
    /// freed. A limit that is no higher already is left alone.
    ///
    /// It waits for all work in the context, so do not call it during a graph capture. The driver
    /// raises the limit again for a kernel that needs it, unless that kernel is recursive.
    pub fn shrink_stacks(&self, limit: usize) -> Result<usize> {
        if self.stack_limit()? <= limit {
            return Ok(0);
        }
        let before = self.memory_info()?.free;
        self.ask(Call::SetLimit, |context| {
            context.enter(|it| {
                // SAFETY: it takes no pointer.
                Code::check(unsafe { it.cuCtxSetLimit(sys::CU_LIMIT_STACK_SIZE, limit) })
            })
        })?;
        Ok(self.memory_info()?.free.saturating_sub(before))
    }

    fn report_with(&self, pool: Stats) -> Result<Report> {
        let card = self.memory_info()?;
        Ok(Report::new(card, pool, self.for_every_thread(self.stack_limit()?)?))
    }

    /// `bytes` for each thread that the card can run at once.
    fn for_every_thread(&self, bytes: usize) -> Result<usize> {
        let threads = self.ask(Call::DeviceAttribute, |context| {
            let each =
                context.attribute(sys::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?;
            let count = context.attribute(sys::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
            Ok(each as usize * count as usize)
        })?;
        Ok(bytes.saturating_mul(threads.unwrap_or(0)))
    }

    /// Of the card itself, whatever kind of memory the backend creates.
    fn memory_info(&self) -> Result<MemoryInfo> {
        self.born.check()?;
        match &self.source {
            Source::Context(context) => {
                context.memory_info().map_err(|code| Error::driver(Call::MemoryInfo, code))
            }
            Source::Device(device) => device.call(Call::MemoryInfo, |backend| {
                match (backend.downcast::<Cuda>(), backend.downcast::<Host>()) {
                    (Some(cuda), _) => cuda.context.memory_info(),
                    (_, Some(host)) => {
                        Host { kind: MemoryKind::Device, ..host.clone() }.memory_info()
                    }
                    _ => backend.memory_info(),
                }
            }),
        }
    }

    /// Makes a call that only a real driver has, and gives `None` on a host card.
    fn ask<T>(&self, call: Call, make: impl FnOnce(&Context) -> Outcome<T>) -> Result<Option<T>> {
        self.born.check()?;
        match &self.source {
            Source::Context(context) => {
                make(context).map(Some).map_err(|code| Error::driver(call, code))
            }
            Source::Device(device) => device
                .backend()
                .downcast::<Cuda>()
                .map(|cuda| device.call(call, |_| make(&cuda.context)))
                .transpose(),
        }
    }
}

impl fmt::Debug for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = match &self.source {
            Source::Context(context) => context.device.unsigned_abs(),
            Source::Device(device) => device.backend().ordinal(),
        };
        f.debug_struct("Card").field("device", &device).finish_non_exhaustive()
    }
}
