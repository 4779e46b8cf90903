//! Fails driver calls on purpose, and counts what is left open.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::SeqCst};

use super::backend::{Call, Code, Outcome};

/// Stands between a pool and its driver, real or not, to test how a program takes failures.
///
/// Give it to [`PoolBuilder::probe`](crate::PoolBuilder::probe) and keep a clone. A call that it
/// fails never reaches the driver, and gives `CUDA_ERROR_UNKNOWN` (999).
///
/// ```
/// use vmpool::{Pool, testing::{HostCard, Probe}};
///
/// let probe = Probe::new();
/// let pool = Pool::builder().host(HostCard::new(1 << 30)).probe(probe.clone()).build()?;
/// probe.fail_nth(0);
/// assert!(pool.stream().alloc::<u8>(8 << 20).is_err());
/// assert!(pool.stream().alloc::<u8>(8 << 20).is_ok());
/// drop(pool);
/// assert_eq!(probe.open_handles(), 0);
/// # Ok::<(), vmpool::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Probe(Arc<Counts>);

#[derive(Debug, Default)]
struct Counts {
    calls: AtomicU64,
    /// Calls numbered from `first_failure` up to `first_success` fail.
    first_failure: AtomicU64,
    first_success: AtomicU64,
    failures: AtomicU64,
    waits: AtomicU64,
    open: AtomicI64,
}

impl Probe {
    /// A probe that fails nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets `n` more calls through and fails the next.
    pub fn fail_nth(&self, n: u64) {
        self.fail(n, 1);
    }

    /// Lets `n` more calls through and fails all others until [`heal`](Self::heal).
    pub fn fail_from(&self, n: u64) {
        self.fail(n, u64::MAX);
    }

    /// Fails no more calls.
    pub fn heal(&self) {
        self.fail(0, 0);
    }

    /// The calls seen so far, of every kind.
    pub fn calls(&self) -> u64 {
        self.0.calls.load(SeqCst)
    }

    /// The calls failed so far.
    pub fn failures(&self) -> u64 {
        self.0.failures.load(SeqCst)
    }

    /// The calls begun so far that make the host wait for a stream, an event or the context.
    pub fn waits(&self) -> u64 {
        self.0.waits.load(SeqCst)
    }

    /// Address ranges, chunks, mappings, pinned pages, streams and events made and not yet given back.
    pub fn open_handles(&self) -> i64 {
        self.0.open.load(SeqCst)
    }

    fn fail(&self, after: u64, count: u64) {
        let first = self.calls().saturating_add(after);
        self.0.first_failure.store(first, SeqCst);
        self.0.first_success.store(first.saturating_add(count), SeqCst);
    }

    pub(super) fn watch<T>(&self, call: Call, make: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        use Call::*;
        let counts = &*self.0;
        let failing = counts.first_failure.load(SeqCst)..counts.first_success.load(SeqCst);
        if failing.contains(&counts.calls.fetch_add(1, SeqCst)) {
            counts.failures.fetch_add(1, SeqCst);
            return Err(Code::UNKNOWN);
        }
        if matches!(call, Synchronize | SynchronizeStream | SynchronizeEvent) {
            counts.waits.fetch_add(1, SeqCst);
        }
        let opened = match call {
            Reserve | Create | Import | Map | AllocateManaged | CreateStream | CreateEvent => 1,
            Pin => 1,
            Unpin => -1,
            Unreserve | Release | Unmap | FreeManaged | DestroyStream | DestroyEvent => -1,
            _ => 0,
        };
        make().inspect(|_| _ = counts.open.fetch_add(opened, SeqCst))
    }
}
