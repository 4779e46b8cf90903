//! The little of CUDA that tests and benchmarks need beside the pool.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{LazyLock, OnceLock};

use cudarc::driver::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, cuMemHostAlloc};
use vmpool::Stream;
use vmpool_sys::{self as sys, Driver};

/// Calls the driver and panics on failure. `=> name` gives a result that is written by pointer.
#[macro_export]
macro_rules! cu {
    ($function:ident($($argument:expr),*)) => {{
        let driver = vmpool_sys::Driver::load().expect("this needs a CUDA driver");
        #[allow(clippy::macro_metavars_in_unsafe, reason = "the arguments are plain values")]
        // SAFETY: callers pass live handles, and pointers of the types that the function expects.
        let code = unsafe { driver.$function($($argument),*) };
        code.ok().expect(stringify!($function))
    }};
    ($function:ident($($argument:expr),*) => $result:ident) => {{
        let mut value = Default::default();
        let $result = &raw mut value;
        $crate::cu!($function($($argument),*));
        value
    }};
}

const KERNELS: &str = concat!(include_str!("kernels.ptx"), "\0");

/// Makes device 0's primary context current on this thread, and gives the kernels' module.
pub fn enter() -> sys::CUmodule {
    static LOADED: OnceLock<(usize, usize)> = OnceLock::new();
    let &(context, module) = LOADED.get_or_init(|| {
        cu!(cuInit(0));
        let context = cu!(cuDevicePrimaryCtxRetain(context, 0) => context);
        cu!(cuCtxSetCurrent(context));
        let module = cu!(cuModuleLoadData(module, KERNELS.as_ptr().cast()) => module);
        // Loading a kernel may wait for the card, so none is left to its first launch.
        for name in [c"spin", c"exchange"] {
            let _: sys::CUfunction = cu!(cuModuleGetFunction(to, module, name.as_ptr()) => to);
        }
        LazyLock::force(&STOP_WORDS);
        (context as usize, module as usize)
    });
    cu!(cuCtxSetCurrent(context as sys::CUcontext));
    module as sys::CUmodule
}

pub fn free() -> usize {
    enter();
    let mut total = 0;
    cu!(cuMemGetInfo(free, &mut total) => free)
}

fn launch<const N: usize>(
    module: sys::CUmodule,
    name: &CStr,
    blocks: u32,
    threads: u32,
    stream: *mut c_void,
    mut values: [u64; N],
) {
    let function = cu!(cuModuleGetFunction(function, module, name.as_ptr()) => function);
    let mut arguments = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
    let arguments = arguments.as_mut_ptr();
    cu!(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, null_mut()));
}

/// Queues a kernel that writes `value` to `words` 32-bit words. With `check`, it first counts the
/// words that differ from `check.0` into the `u32` at address `check.1`.
pub fn exchange(
    stream: *mut c_void,
    address: u64,
    words: usize,
    check: Option<(u32, u64)>,
    value: u32,
) {
    let (expected, errors) = check.unwrap_or_default();
    let blocks = words.div_ceil(1024).clamp(1, 8192) as u32;
    launch(
        enter(),
        c"exchange",
        blocks,
        256,
        stream,
        [address, words as u64, expected.into(), value.into(), errors],
    );
}

/// How long a [`Spin`] runs if it is not dropped, which is what a wait for its stream costs.
const SPIN_NANOSECONDS: u64 = 300_000_000;
/// How long it goes on after its drop. Work that should have waited for it gets this head start.
const LINGER_NANOSECONDS: u64 = 5_000_000;

/// Words of pinned memory, by which the host stops a [`Spin`]. Each takes the next one.
static STOP_WORDS: LazyLock<&[AtomicU32; 1024]> = LazyLock::new(|| {
    let (mut words, flags) = (null_mut(), CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
    // SAFETY: the memory is never freed, is aligned for any type, and is zeroed before it is lent.
    unsafe {
        cuMemHostAlloc(&mut words, size_of::<[AtomicU32; 1024]>(), flags).result().unwrap();
        let words = words.cast::<[AtomicU32; 1024]>();
        words.write_bytes(0, 1);
        &*words
    }
});

/// A kernel that keeps its stream busy until it is dropped, or its time is up.
pub struct Spin {
    end: sys::CUevent,
    stop: &'static AtomicU32,
}

impl Spin {
    pub fn start(stream: &Stream) -> Self {
        Self::from_module(enter(), stream)
    }

    /// For a context that the test has made. The module goes with the context.
    pub fn start_in_current_context(stream: &Stream) -> Self {
        Self::from_module(cu!(cuModuleLoadData(module, KERNELS.as_ptr().cast()) => module), stream)
    }

    fn from_module(module: sys::CUmodule, stream: &Stream) -> Self {
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        let stop = &STOP_WORDS[STARTED.fetch_add(1, SeqCst) % STOP_WORDS.len()];
        stop.store(0, SeqCst);
        let arguments = [SPIN_NANOSECONDS, stop.as_ptr() as u64, LINGER_NANOSECONDS];
        launch(module, c"spin", 1, 1, stream.as_raw(), arguments);
        let end = cu!(cuEventCreate(event, sys::CU_EVENT_DISABLE_TIMING) => event);
        cu!(cuEventRecord(end, stream.as_raw()));
        Self { end, stop }
    }

    pub fn is_running(&self) -> bool {
        // SAFETY: the event is live.
        unsafe { Driver::load().unwrap().cuEventQuery(self.end) == sys::CUresult::NOT_READY }
    }
}

impl Drop for Spin {
    fn drop(&mut self) {
        self.stop.store(1, SeqCst);
        cu!(cuEventSynchronize(self.end));
        cu!(cuEventDestroy(self.end));
    }
}

pub struct Graph(sys::CUgraphExec);

impl Graph {
    pub fn capture(stream: &Stream, work: impl FnOnce()) -> Self {
        enter();
        cu!(cuStreamBeginCapture(stream.as_raw(), sys::CU_STREAM_CAPTURE_MODE_GLOBAL));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        let graph = cu!(cuStreamEndCapture(stream.as_raw(), graph) => graph);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        let executable = cu!(cuGraphInstantiateWithFlags(executable, graph, 0) => executable);
        cu!(cuGraphDestroy(graph));
        Self(executable)
    }

    pub fn launch(&self, stream: &Stream) {
        cu!(cuGraphLaunch(self.0, stream.as_raw()));
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        cu!(cuGraphExecDestroy(self.0));
    }
}
