//! Runs a test on either backend: the host's, or with `VMPOOL_BACKEND=cuda` the driver's.

#![allow(dead_code, unused_imports, reason = "each test binary uses its own part")]

mod blocks;
mod faults;
pub mod gpu;
pub mod processes;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use proptest::test_runner::{Config, RngSeed, TestRunner};
use vmpool::testing::{Gate, HostCard, HostGraph, Probe, check_invariants};
use vmpool::{ErrorKind, Pool, PoolBuilder, Result, Sleep, Stream, Tag};

pub use self::blocks::*;
pub use self::faults::*;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;
pub const GRANULE: usize = 2 * MIB;

/// How long a test waits for another thread or process before it fails.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Whether the CUDA backend was asked for, be its driver real or the imitation. With neither, tests
/// then fail. One that cannot run on the host backend is marked `#[ignore]`, and uses `Rig::cuda`.
pub fn on_gpu() -> bool {
    match std::env::var("VMPOOL_BACKEND").as_deref() {
        Ok("cuda") => true,
        Ok("host") | Err(_) => false,
        Ok(other) => panic!("VMPOOL_BACKEND is {other:?}: it must be host or cuda"),
    }
}

/// A card that one test has to itself.
pub struct Rig {
    /// `None` on the CUDA backend.
    pub host: Option<HostCard>,
    _turn: Option<MutexGuard<'static, ()>>,
}

impl Rig {
    pub fn new() -> Self {
        if on_gpu() {
            Self::cuda()
        } else {
            Self { host: Some(HostCard::new(80 * GIB)), _turn: None }
        }
    }

    /// The driver's device 0, whatever `VMPOOL_BACKEND` says.
    pub fn cuda() -> Self {
        static GPU: Mutex<()> = Mutex::new(());
        let turn = GPU.lock().unwrap_or_else(PoisonError::into_inner);
        gpu::enter();
        Self { host: None, _turn: Some(turn) }
    }

    /// A rig, and a pool on it with the default settings.
    pub fn with_pool() -> (Self, Pool) {
        Self::with(|builder| builder)
    }

    pub fn with_limit(limit: usize) -> (Self, Pool) {
        Self::with(|builder| builder.limit(limit))
    }

    pub fn with(settings: impl FnOnce(PoolBuilder) -> PoolBuilder) -> (Self, Pool) {
        let rig = Self::new();
        let pool = settings(rig.builder()).build().unwrap();
        (rig, pool)
    }

    pub fn builder(&self) -> PoolBuilder {
        // The rig has started the context, so by default no pool would load the kernel.
        let on_gpu = || Pool::builder().copy_kernel(true);
        self.host.clone().map_or_else(on_gpu, |card| Pool::builder().host(card))
    }

    pub fn pool(&self) -> Pool {
        self.builder().build().unwrap()
    }

    pub fn limited(&self, limit: usize) -> Pool {
        self.builder().limit(limit).build().unwrap()
    }

    /// A builder whose pool makes its driver calls through `probe`.
    pub fn probed(&self, probe: &Probe) -> PoolBuilder {
        self.builder().probe(probe.clone())
    }

    /// A builder whose pool may compact. Only one thread may use that pool.
    pub fn compacting(&self) -> PoolBuilder {
        // SAFETY: the tests that call this use the pool from one thread.
        unsafe { self.builder().compact_before_out_of_memory() }
    }

    /// What the card itself says is free.
    pub fn free(&self) -> usize {
        self.host.as_ref().map_or_else(gpu::free, |card| 80 * GIB - card.in_use())
    }

    /// Holds a stream back: with a gate on the host, with a kernel that spins on a GPU.
    pub fn block(&self, stream: &Stream) -> Blocker {
        match &self.host {
            Some(card) => Blocker::Gate(card.block(stream).unwrap()),
            None => Blocker::Kernel(gpu::Spin::start(stream)),
        }
    }

    /// Captures what `work` queues on `stream`, in global mode. Panics if the capture is ruined.
    pub fn capture(&self, stream: &Stream, work: impl FnOnce()) -> Graph {
        let Some(card) = &self.host else { return Graph::Gpu(gpu::Graph::capture(stream, work)) };
        card.begin_capture(stream).unwrap();
        work();
        Graph::Host(card.end_capture(stream).unwrap())
    }
}

pub enum Blocker {
    Gate(Gate),
    Kernel(gpu::Spin),
}

impl Blocker {
    /// True proves that the host has not waited for the stream.
    pub fn holds(&self) -> bool {
        match self {
            Self::Gate(gate) => gate.is_closed(),
            Self::Kernel(spin) => spin.is_running(),
        }
    }
}

pub enum Graph {
    Host(HostGraph),
    Gpu(gpu::Graph),
}

impl Graph {
    pub fn launch(&self, stream: &Stream) {
        match self {
            // SAFETY: no test gives a graph memory that the CPU has a slice of.
            Self::Host(graph) => unsafe { graph.launch(stream) }.unwrap(),
            Self::Gpu(graph) => graph.launch(stream),
        }
    }
}

#[track_caller]
pub fn check(pool: &Pool) {
    check_invariants(pool).unwrap();
}

#[track_caller]
pub fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind) {
    assert_eq!(outcome.err().map(|error| error.kind()), Some(kind));
}

/// For a test that needs the host backend, whatever `VMPOOL_BACKEND` says.
pub fn host_pool(card: HostCard) -> Pool {
    Pool::builder().host(card).build().unwrap()
}

pub fn new_streams<const N: usize>(pool: &Pool) -> [Stream; N] {
    [(); N].map(|()| pool.create_stream().unwrap())
}

/// The driver calls that `pool` makes during `work`.
pub fn calls_of(pool: &Pool, work: impl FnOnce()) -> u64 {
    let before = pool.stats().driver_calls;
    work();
    pool.stats().driver_calls - before
}

/// Only one thread may be using the pool.
pub fn compact(pool: &Pool) -> Result<usize> {
    // SAFETY: the tests that call this queue nothing from another thread meanwhile.
    unsafe { pool.compact() }
}

/// Only one thread may be using the pool, and it must launch nothing until the pool wakes.
pub fn put_to_sleep(pool: &Pool, contents: Sleep) -> Result<usize> {
    // SAFETY: the tests that call this keep to that.
    unsafe { pool.sleep(contents) }
}

/// Nothing may be launched on the tag's memory until it wakes.
pub fn put_tag_to_sleep(tag: &Tag, contents: Sleep) -> Result<usize> {
    // SAFETY: the tests that call this keep to that.
    unsafe { tag.sleep(contents) }
}

pub fn sleep_and_wake(pool: &Pool, contents: Sleep) -> Result<()> {
    put_to_sleep(pool, contents).and_then(|_| pool.wake())
}

pub fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// Polls for a state that another thread or process is about to reach. The pause between polls only
/// leaves them the processor and the pool's lock: no outcome depends on its length.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT, "it never came true");
        thread::sleep(Duration::from_micros(100));
    }
}

/// Runs a property test from a fixed seed. `PROPTEST_CASES` asks for more cases.
pub fn runner(cases: u32) -> TestRunner {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    };
    TestRunner::new(config)
}
