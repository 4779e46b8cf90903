//! The CUDA backend on drivers and contexts that the machines at hand cannot show.

use std::ffi::{CStr, c_int, c_void};
use std::os::unix::fs::symlink;
use std::process::Command;
use std::ptr::{null, null_mut};
use std::sync::Barrier;
use std::{env, fs, process, thread};

use vmpool::{ErrorKind, Pool, Stream};
use vmpool_sys::{CUevent, CUresult, Driver};

const MIB: usize = 1 << 20;
const LACKS: &str = "IMITATION_LACKS";

/// Runs `case` in a new process for each entry of `lacks`, with the imitation as its driver.
fn on_drivers_that_lack(lacks: &[&str], case: impl FnOnce(&str)) {
    if let Ok(lacks) = env::var(LACKS) {
        return case(&lacks);
    }
    let (program, test) =
        (env::current_exe().unwrap(), thread::current().name().unwrap().to_owned());
    let folder = format!("{}/{test}-{}", env!("CARGO_TARGET_TMPDIR"), process::id());
    fs::create_dir_all(&folder).unwrap();
    symlink(program.with_file_name("libimitation_driver.so"), format!("{folder}/libcuda.so.1"))
        .unwrap();
    let run = |lacks: &&str| {
        let mut command = Command::new(&program);
        command.args([&test, "--exact"]).env(LACKS, lacks).env("LD_LIBRARY_PATH", &folder);
        command.env_remove("CUDA_VISIBLE_DEVICES").output().unwrap()
    };
    let outputs: Vec<_> = lacks.iter().map(run).collect();
    fs::remove_dir_all(folder).unwrap();
    for (output, lacks) in outputs.iter().zip(lacks) {
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && text.contains("1 passed"), "without {lacks:?}: {text}");
    }
}

/// Calls the driver, and gives what it writes through `result`.
macro_rules! cu {
    ($function:ident($($argument:expr),*) $(=> $result:ident)?) => {{
        $(let mut value = Default::default(); let $result = &raw mut value;)?
        #[allow(clippy::macro_metavars_in_unsafe, reason = "the arguments are plain values")]
        // SAFETY: the handles are live, and the pointers are of the types that the function expects.
        let code = unsafe { Driver::load().unwrap().$function($($argument),*) };
        code.ok().expect(stringify!($function));
        $(let _ = $result; value)?
    }};
}

/// Calls a function that `Driver` lacks.
///
/// # Safety
/// It takes a device or nothing, and returns a `T`.
unsafe fn call_on_device_0<T>(name: &CStr) -> T {
    // SAFETY: the library is loaded, and the rest is passed on to the caller.
    unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let function = libc::dlsym(library, name.as_ptr());
        std::mem::transmute::<*mut c_void, extern "C" fn(c_int) -> T>(function)(0)
    }
}

fn push_green_context() {
    // SAFETY: that is its signature.
    unsafe { call_on_device_0::<CUresult>(c"imitation_push_green_context") }.ok().unwrap();
}

/// Holds the current context's null stream back until something waits for it.
fn hold_null_stream() {
    let module = cu!(cuModuleLoadData(module, null()) => module);
    let spin = cu!(cuModuleGetFunction(function, module, c"spin".as_ptr()) => function);
    cu!(cuLaunchKernel(spin, 1, 1, 1, 1, 1, 1, 0, null_mut(), null_mut(), null_mut()));
}

fn null_stream(pool: &Pool) -> Stream {
    // SAFETY: the default stream is always valid.
    unsafe { pool.adopt_stream(null_mut()) }.unwrap()
}

#[test]
fn a_flag_that_is_refused_only_when_access_is_set_is_left_out() {
    on_drivers_that_lack(&["", "rdma", "export", "rdma,export"], |lacks| {
        let pool = Pool::new(0).unwrap();
        assert_eq!(pool.stream().alloc_from(&[7_u8]).unwrap().to_vec().unwrap(), [7]);
        let refusal = pool.stream().alloc_dedicated::<u8>(MIB).unwrap().export().err();
        let expected = lacks.contains("export").then_some(ErrorKind::Unsupported);
        assert_eq!(refusal.map(|error| error.kind()), expected);
    });
}

#[test]
fn a_pool_that_starts_its_context_has_the_copy_kernel() {
    on_drivers_that_lack(&[""], |_| {
        for pool in [(); 2].map(|()| Pool::new(0).unwrap()) {
            let [to, from] = [(); 2].map(|()| pool.stream().alloc::<u8>(16 * MIB).unwrap());
            let stream = pool.stream().as_raw();
            // SAFETY: both blocks are of that stream.
            assert!(unsafe { pool.try_copy_raw(to.address(), from.address(), 16 * MIB, stream) });
        }
    });
}

#[test]
fn a_pool_is_built_without_waiting_for_the_kernels_of_a_context_in_use() {
    on_drivers_that_lack(&[""], |_| {
        cu!(cuInit(0));
        let context = cu!(cuDevicePrimaryCtxRetain(context, 0) => context);
        cu!(cuCtxSetCurrent(context));
        hold_null_stream();
        let end: CUevent = cu!(cuEventCreate(event, 0) => event);
        cu!(cuEventRecord(end, null_mut()));
        let _pool = Pool::new(0).unwrap();
        // SAFETY: the event is live.
        assert_eq!(unsafe { Driver::load().unwrap().cuEventQuery(end) }, CUresult::NOT_READY);
    });
}

/// Frees all of a pool's memory behind a late fill on a green context's null stream, and has `reuse`
/// run its argument, which takes that memory for another stream.
fn reuse_after_green_work(reuse: impl FnOnce(&(dyn Fn() + Sync))) {
    let pool = Pool::builder().limit(4 * MIB).build().unwrap();
    let null = null_stream(&pool);
    push_green_context();
    let block = null.alloc::<u8>(4 * MIB).unwrap();
    hold_null_stream();
    cu!(cuMemsetD8Async(block.address(), 7, 4 * MIB, null_mut()));
    drop(block);
    let reused = std::sync::OnceLock::new();
    reuse(&|| {
        let block = pool.stream().alloc_zeros::<u8>(4 * MIB).unwrap();
        pool.stream().synchronize().unwrap();
        reused.set(block).unwrap();
    });
    cu!(cuStreamSynchronize(null_mut()));
    assert_eq!(reused.get().unwrap().get(0).unwrap(), 0);
}

#[test]
fn a_fence_on_the_null_stream_covers_the_current_green_context() {
    on_drivers_that_lack(&["", "context-events"], |_| reuse_after_green_work(|take| take()));
}

#[test]
fn a_fence_on_the_null_stream_covers_another_threads_green_context() {
    on_drivers_that_lack(&["", "context-events"], |_| {
        reuse_after_green_work(|take| thread::scope(|scope| _ = scope.spawn(take)));
    });
}

#[test]
fn a_fence_on_the_null_stream_covers_the_green_context_of_a_thread_that_has_ended() {
    on_drivers_that_lack(&[""], |_| {
        let pool = Pool::builder().limit(4 * MIB).build().unwrap();
        let null = null_stream(&pool);
        let worker = thread::spawn(move || {
            push_green_context();
            let block = null.alloc::<u8>(4 * MIB).unwrap();
            hold_null_stream();
            cu!(cuMemsetD8Async(block.address(), 7, 4 * MIB, null_mut()));
            let green: *mut c_void = cu!(cuCtxGetCurrent(it) => it);
            (block, null, green as usize)
        });
        let (block, _null, green) = worker.join().unwrap();
        drop(block);
        let reused = pool.stream().alloc_zeros::<u8>(4 * MIB).unwrap();
        pool.stream().synchronize().unwrap();
        cu!(cuCtxPushCurrent(green as _));
        cu!(cuStreamSynchronize(null_mut()));
        assert_eq!(reused.get(0).unwrap(), 0);
    });
}

#[test]
fn a_green_contexts_work_follows_what_the_pool_queues_on_the_null_stream() {
    on_drivers_that_lack(&["", "context-events"], |_| {
        let pool = Pool::new(0).unwrap();
        let (null, context) = (null_stream(&pool), cu!(cuDevicePrimaryCtxRetain(it, 0) => it));
        for is_on_another_thread in [false, true] {
            push_green_context();
            let mut block = null.alloc::<u8>(4 * MIB).unwrap();
            null.synchronize().unwrap();
            cu!(cuCtxPushCurrent(context));
            hold_null_stream();
            cu!(cuCtxPopCurrent(null_mut()));
            match is_on_another_thread {
                true => thread::scope(|scope| _ = scope.spawn(|| block.fill(1).unwrap())),
                false => block.fill(1).unwrap(),
            }
            cu!(cuMemsetD8Async(block.address(), 2, 4 * MIB, null_mut()));
            cu!(cuStreamSynchronize(null_mut()));
            assert_eq!(block.get(0).unwrap(), 2);
        }
    });
}

#[test]
fn a_fence_ruins_no_capture_once_other_threads_have_left_their_green_contexts() {
    on_drivers_that_lack(&[""], |_| {
        let (pool, turns) = (Pool::new(0).unwrap(), Barrier::new(2));
        let (null, capturing) = (null_stream(&pool), pool.stream().as_raw());
        thread::scope(|scope| {
            scope.spawn(|| {
                push_green_context();
                null.synchronize().unwrap();
                cu!(cuCtxPopCurrent(null_mut()));
                null.synchronize().unwrap();
                (turns.wait(), turns.wait())
            });
            turns.wait();
            push_green_context();
            cu!(cuStreamBeginCapture(capturing, vmpool_sys::CU_STREAM_CAPTURE_MODE_RELAXED));
            let outcome = null.synchronize();
            turns.wait();
            outcome.unwrap();
            let graph: *mut c_void = cu!(cuStreamEndCapture(capturing, graph) => graph);
            assert!(!graph.is_null());
        });
    });
}

#[test]
fn a_free_leaves_a_capture_in_the_threads_green_context_whole() {
    on_drivers_that_lack(&["", "context-events"], |_| {
        let pool = Pool::new(0).unwrap();
        let null = null_stream(&pool);
        push_green_context();
        let block = pool.stream().alloc::<u8>(4 * MIB).unwrap();
        block.record_use(&null).unwrap();
        null.synchronize().unwrap();
        let blocking: *mut c_void = cu!(cuStreamCreate(it, 0) => it);
        cu!(cuStreamBeginCapture(blocking, vmpool_sys::CU_STREAM_CAPTURE_MODE_RELAXED));
        drop(block);
        assert!(pool.take_error().is_none());
        let graph: *mut c_void = cu!(cuStreamEndCapture(blocking, graph) => graph);
        assert!(!graph.is_null());
    });
}

#[test]
fn nothing_is_reused_early_during_a_capture_in_a_green_context() {
    on_drivers_that_lack(&[""], |_| {
        let pool = Pool::builder().limit(4 * MIB).build().unwrap();
        let null = null_stream(&pool);
        push_green_context();
        let block = null.alloc::<u8>(4 * MIB).unwrap();
        hold_null_stream();
        cu!(cuMemsetD8Async(block.address(), 7, 4 * MIB, null_mut()));
        drop(block);
        let blocking: *mut c_void = cu!(cuStreamCreate(it, 0) => it);
        cu!(cuStreamBeginCapture(blocking, vmpool_sys::CU_STREAM_CAPTURE_MODE_RELAXED));
        assert!(pool.stream().alloc::<u8>(4 * MIB).unwrap_err().is_out_of_memory());
        let _graph: *mut c_void = cu!(cuStreamEndCapture(blocking, graph) => graph);
        let reused = pool.stream().alloc_zeros::<u8>(4 * MIB).unwrap();
        cu!(cuStreamSynchronize(null_mut()));
        assert_eq!(reused.get(0).unwrap(), 0);
    });
}

#[test]
fn a_pool_that_is_dropped_after_a_reset_uses_no_stale_handle_and_keeps_no_memory() {
    on_drivers_that_lack(&[""], |_| {
        // SAFETY: both functions return a count.
        let count = |name| unsafe { call_on_device_0::<usize>(name) };
        let pool = Pool::new(0).unwrap();
        let in_use = count(c"imitation_bytes");
        drop(pool.stream().alloc::<u8>(64 * MIB).unwrap());
        let buffer = pool.create_stream().unwrap().alloc::<u8>(128 * MIB).unwrap();
        let raw: *mut c_void = cu!(cuDevicePrimaryCtxRetain(context, 0) => context);
        cu!(cuCtxPushCurrent(raw));
        let stream = cu!(cuStreamCreate(stream, 1) => stream);
        // SAFETY: it is given no work, and a reset may end it.
        let adopted = unsafe { pool.adopt_stream(stream) }.unwrap();
        // SAFETY: that is its signature.
        unsafe { call_on_device_0::<CUresult>(c"cuDevicePrimaryCtxReset_v2") }.ok().unwrap();
        let _: *mut c_void = cu!(cuDevicePrimaryCtxRetain(context, 0) => context);
        // SAFETY: it has no memory. C's last free on a stream does this.
        unsafe { adopted.rest() };
        drop((adopted, buffer, pool));
        assert_eq!([c"imitation_bad_handles", c"imitation_bytes"].map(count), [0, in_use]);
    });
}

#[test]
fn an_import_that_is_dropped_after_a_reset_lets_its_block_go() {
    on_drivers_that_lack(&[""], |_| {
        // SAFETY: it returns a count.
        let bytes = || unsafe { call_on_device_0::<usize>(c"imitation_bytes") };
        let pool = Pool::new(0).unwrap();
        let (in_use, stream) = (bytes(), null_stream(&pool));
        let block = stream.alloc_dedicated::<u8>(4 * MIB).unwrap();
        // SAFETY: nothing touches the block.
        let import = unsafe { stream.import::<u8>(&block.export().unwrap()) }.unwrap();
        // SAFETY: that is its signature.
        unsafe { call_on_device_0::<CUresult>(c"cuDevicePrimaryCtxReset_v2") }.ok().unwrap();
        let _: *mut c_void = cu!(cuDevicePrimaryCtxRetain(context, 0) => context);
        drop((import, block, stream, pool));
        assert_eq!(bytes(), in_use);
    });
}
