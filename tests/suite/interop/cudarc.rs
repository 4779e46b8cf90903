//! The pool's memory in cudarc's hands, and a pool on raw driver handles.
//!
//! cudarc has no host backend, so these need a driver: a real one, or the imitation.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, DriverError,
    LaunchArgs, LaunchConfig, PushKernelArg, sys,
};
use vmpool::testing::HostCard;
use vmpool::{DeviceBuffer, DeviceVec, ErrorKind, Launch, Pool, Sleep, Stream};

use crate::common::*;
use crate::cu;

const WORDS: usize = MIB;

/// A pool on cudarc's context, with one adopted stream.
struct Setup {
    context: Arc<CudaContext>,
    cuda: Arc<CudaStream>,
    exchange: CudaFunction,
    pool: Pool,
    stream: Stream,
    rig: Rig,
}

impl Setup {
    fn new() -> Self {
        let rig = Rig::cuda();
        let context = CudaContext::new(0).unwrap();
        let cuda = context.new_stream().unwrap();
        let module = context.load_module(include_str!("../../common/kernels.ptx").into()).unwrap();
        let exchange = module.load_function("exchange").unwrap();
        let pool = Pool::builder().cudarc_context(&context).build().unwrap();
        let stream = pool.adopt_cudarc_stream(&cuda).unwrap();
        let it = Self { context, cuda, exchange, pool, stream, rig };
        // A kernel's first launch may wait for the card, which would hide a missing wait.
        it.write(&it.cuda, &0_u64, &[0, 0]).unwrap();
        it
    }

    /// Launches a kernel that writes `value` to the first `words` of `memory`.
    fn write<'a, M>(
        &'a self,
        on: &'a CudaStream,
        memory: M,
        [words, value]: &'a [u64; 2],
    ) -> Result<(), DriverError>
    where
        LaunchArgs<'a>: PushKernelArg<M> + PushKernelArg<&'a u64>,
    {
        let mut launch = Launch::new(on, &self.exchange);
        launch.arg(memory).arg(words).arg(&0_u64).arg(value).arg(&0_u64);
        // SAFETY: these are the kernel's parameters, and callers pass as many words as there are.
        unsafe { launch.launch(LaunchConfig::for_num_elems(4096)) }.map(drop)
    }

    /// Adds all the other arguments of a kernel that zeroes a whole buffer, and launches it.
    fn finish_zeroing(launch: &mut LaunchArgs<'_>) {
        launch.arg(&(WORDS as u64)).arg(&0_u64).arg(&0_u64).arg(&0_u64);
        // SAFETY: these are the kernel's parameters, and callers have added a buffer of `WORDS`.
        unsafe { launch.launch(LaunchConfig::for_num_elems(4096)) }.unwrap();
    }

    /// A stream of each kind other than the buffers' own: adopted, default and not adopted.
    fn others(&self) -> [(Arc<CudaStream>, Option<Stream>); 3] {
        let adopted = self.context.new_stream().unwrap();
        let handle = self.pool.adopt_cudarc_stream(&adopted).unwrap();
        let stranger = self.context.new_stream().unwrap();
        [(adopted, Some(handle)), (self.context.default_stream(), None), (stranger, None)]
    }
}

#[track_caller]
fn assert_words(buffer: &DeviceBuffer<u32>, value: u32) {
    let words = buffer.to_vec().unwrap();
    assert_eq!(words.iter().find(|&&word| word != value), None, "expected only {value}");
}

#[test]
#[ignore = "needs a CUDA driver"]
fn buffers_vectors_and_views_go_into_copies() {
    let it = Setup::new();
    let mut buffer = it.stream.alloc::<u32>(6).unwrap();
    it.cuda.memcpy_htod(&[1, 2, 3, 4, 5, 6], &mut buffer).unwrap();
    let mut vec = DeviceVec::from_slice(&it.stream, &[9; 4]).unwrap();
    it.cuda.memcpy_dtod(&buffer.slice(4..).unwrap(), &mut vec).unwrap();
    it.cuda.memset_zeros(&mut vec.slice_mut(3..).unwrap()).unwrap();
    assert_eq!(it.cuda.clone_dtoh(&vec).unwrap(), [5, 6, 9, 0]);

    let theirs = it.cuda.clone_dtod(&vec).unwrap();
    it.cuda.memcpy_dtod(&theirs, &mut buffer.slice_mut(1..5).unwrap()).unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [1, 5, 6, 9, 0, 6]);
    assert!(Arc::ptr_eq(DeviceSlice::stream(&buffer), &it.cuda));
    assert_eq!(it.cuda.clone_dtoh(&DeviceVec::<u32>::new(&it.stream)).unwrap().len(), 0);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn buffers_vectors_and_views_go_into_launches() {
    let it = Setup::new();
    let mut buffer = it.stream.alloc::<u32>(4).unwrap();
    it.write(&it.cuda, &mut buffer, &[4, 1]).unwrap();
    it.write(&it.cuda, &mut buffer.slice_mut(1..).unwrap(), &[2, 2]).unwrap();
    it.write(&it.cuda, &buffer.slice(2..).unwrap(), &[1, 3]).unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [1, 2, 3, 1]);

    let mut vec = DeviceVec::from_slice(&it.stream, &[0_u32; 2]).unwrap();
    it.write(&it.cuda, &mut vec, &[2, 4]).unwrap();
    vec.reserve(WORDS).unwrap();
    it.write(&it.cuda, &mut vec.spare_capacity_mut(), &[WORDS as u64, 5]).unwrap();
    vec.set_len(2 + WORDS).unwrap();
    assert_eq!([1, 2, 1 + WORDS].map(|at| vec.get(at).unwrap()), [4, 5, 5]);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_copy_or_a_launch_that_may_write_a_fork_leaves_the_other_alone() {
    let it = Setup::new();
    let mut vec = DeviceVec::from_slice(&it.stream, &vec![9_u32; 1 << 19]).unwrap();
    let [mut copied, mut launched] = [(); 2].map(|()| vec.fork().unwrap());
    it.cuda.memset_zeros(&mut copied).unwrap();
    it.write(&it.cuda, &mut launched, &[1, 4]).unwrap();
    assert_eq!([vec, copied, launched].map(|vec| vec.get(0).unwrap()), [9, 0, 4]);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_launch_takes_cudarc_s_own_slices_too() {
    let it = Setup::new();
    let mut theirs = it.cuda.alloc_zeros::<u32>(4).unwrap();
    it.write(&it.cuda, &mut theirs, &[3, 1]).unwrap();
    it.write(&it.cuda, &theirs.slice(1..), &[1, 2]).unwrap();
    assert_eq!(it.cuda.clone_dtoh(&theirs).unwrap(), [1, 2, 1, 0]);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_pool_made_without_cudarc_lends_too() {
    let it = Setup::new();
    for pool in [it.pool.clone(), Pool::new(0).unwrap()] {
        let mut buffer = pool.stream().alloc::<u32>(3).unwrap();
        it.write(&it.cuda, &mut buffer, &[3, 7]).unwrap();
        let copy = it.cuda.clone_dtod(&buffer).unwrap();
        assert_eq!(it.cuda.clone_dtoh(&copy).unwrap(), [7; 3]);
    }
}

/// Queues a write of zeros to all of a buffer through cudarc.
type Zeroing = fn(&Setup, &Arc<CudaStream>, &mut DeviceBuffer<u32>);

const ZEROINGS: [Zeroing; 4] = [
    |_, on, buffer| on.memset_zeros(buffer).unwrap(),
    |it, on, buffer| it.write(on, buffer, &[WORDS as u64, 0]).unwrap(),
    |it, on, buffer| Setup::finish_zeroing(on.launch_builder(&it.exchange).arg(buffer)),
    // The stream that a launch began on no longer counts once its builder is replaced.
    |it, on, buffer| {
        let mut launch = Launch::new(&it.cuda, &it.exchange);
        *launch = on.launch_builder(&it.exchange);
        Setup::finish_zeroing(launch.arg(buffer));
    },
];

#[test]
#[ignore = "needs a CUDA driver"]
fn another_stream_waits_for_earlier_writes() {
    let it = Setup::new();
    for (kind, (other, _handle)) in it.others().iter().enumerate() {
        for zero in ZEROINGS {
            let mut buffer = it.stream.alloc(WORDS).unwrap();
            let blocker = it.rig.block(&it.stream);
            buffer.fill(1).unwrap();
            zero(&it, other, &mut buffer);
            assert_eq!(blocker.holds(), kind < 2, "the host waits only for a stranger: {kind}");
            it.context.synchronize().unwrap();
            assert_words(&buffer, 0);
        }
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn later_writes_and_the_next_owner_wait_for_another_stream() {
    let it = Setup::new();
    for (other, handle) in &it.others() {
        for (zero, is_freed) in ZEROINGS.into_iter().flat_map(|zero| [(zero, false), (zero, true)])
        {
            // With room for just one block, the next owner gets the same bytes.
            let pool = Pool::builder().cudarc_context(&it.context).limit(4 * WORDS);
            let pool = pool.build().unwrap();
            let _adopted = handle.as_ref().map(|_| pool.adopt_cudarc_stream(other).unwrap());
            let mut buffer = pool.stream().alloc(WORDS).unwrap();
            // Through the setup's pool, so that this one does not learn of the stream.
            let _blocker = it.rig.block(&it.pool.adopt_cudarc_stream(other).unwrap());
            zero(&it, other, &mut buffer);
            if is_freed {
                drop(buffer);
                buffer = pool.stream().alloc(WORDS).unwrap();
            }
            buffer.fill(2).unwrap();
            it.context.synchronize().unwrap();
            assert_words(&buffer, 2);
        }
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn later_writes_wait_for_a_launch_that_is_held_up_after_its_arguments_were_added() {
    let it = Setup::new();
    for (other, handle) in &it.others() {
        for is_freed in [false, true] {
            let pool = Pool::builder().cudarc_context(&it.context).limit(4 * WORDS);
            let pool = pool.build().unwrap();
            let _adopted = handle.as_ref().map(|_| pool.adopt_cudarc_stream(other).unwrap());
            let mut buffer = pool.stream().alloc::<u32>(WORDS).unwrap();
            let blocker = {
                let mut launch = other.launch_builder(&it.exchange);
                launch.arg(&mut buffer);
                let blocker = it.rig.block(&it.pool.adopt_cudarc_stream(other).unwrap());
                Setup::finish_zeroing(&mut launch);
                blocker
            };
            if is_freed {
                drop(buffer);
                buffer = pool.stream().alloc(WORDS).unwrap();
            }
            buffer.fill(2).and_then(|()| pool.stream().synchronize()).unwrap();
            drop(blocker);
            it.context.synchronize().unwrap();
            assert_words(&buffer, 2);
        }
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_graph_captures_launches_on_an_adopted_stream() {
    let it = Setup::new();
    let mut buffer = it.stream.alloc(WORDS).unwrap();
    it.write(&it.cuda, &mut buffer, &[WORDS as u64, 1]).unwrap();
    let capture = || it.write(&it.cuda, &mut buffer, &[WORDS as u64, 2]).unwrap();
    let graph = it.rig.capture(&it.stream, capture);
    assert_words(&buffer, 1);
    graph.launch(&it.stream);
    assert_words(&buffer, 2);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_panic_while_a_buffer_is_lent_frees_it_only_to_the_pool() {
    let it = Setup::new();
    let mut address = 0;
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let mut buffer = it.stream.alloc::<u32>(WORDS).unwrap();
        address = buffer.device_ptr(&it.cuda).0;
        // cudarc panics at the lengths, with the buffer in its hands.
        it.cuda.memcpy_htod(&vec![0; WORDS + 1], &mut buffer)
    }));
    assert!(outcome.is_err());
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let mut buffer = it.stream.alloc::<u32>(WORDS).unwrap();
        let _lent = buffer.device_ptr_mut(&it.cuda);
        panic!("while the guard lives");
    }));
    assert!(outcome.is_err());

    // A driver free of our address would have left an error here, or unmapped the block.
    it.context.check_err().unwrap();
    assert_eq!(it.pool.stats().live, 0);
    let mut again = it.stream.alloc(WORDS).unwrap();
    assert_eq!(again.address(), address);
    it.write(&it.cuda, &mut again, &[WORDS as u64, 3]).unwrap();
    assert_words(&again, 3);
    check(&it.pool);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn memory_that_cannot_be_lent_fails_the_call() {
    let it = Setup::new();
    let mut buffer = it.stream.alloc_from(&[1_u32; 4]).unwrap();
    put_to_sleep(&it.pool, Sleep::KeepContents).unwrap();
    assert!(it.write(&it.cuda, &mut buffer, &[4, 2]).is_err());
    assert_eq!(it.pool.take_error().unwrap().kind(), ErrorKind::Asleep);
    assert!(it.cuda.memcpy_htod(&[2; 4], &mut buffer).is_err());
    assert!(it.context.check_err().is_err());
    it.pool.wake().unwrap();
    assert_words(&buffer, 1);

    let host = host_pool(HostCard::new(GIB));
    assert!(it.cuda.memcpy_htod(&[2; 4], &mut host.stream().alloc::<u32>(4).unwrap()).is_err());
    assert_eq!(host.take_error().unwrap().kind(), ErrorKind::InvalidRequest);
    assert!(it.context.check_err().is_err());
    assert_fails(host.adopt_cudarc_stream(&it.cuda), ErrorKind::InvalidRequest);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_per_thread_stream_that_is_shared_orders_the_threads() {
    let it = Setup::new();
    let cuda = it.context.per_thread_stream();
    let ours = it.pool.adopt_cudarc_stream(&cuda).unwrap();
    let mut buffer = ours.alloc::<u32>(WORDS).unwrap();
    let _blocker = it.rig.block(&ours);
    it.write(&cuda, &mut buffer, &[WORDS as u64, 1]).unwrap();
    let exchange = &it.exchange;
    on_new_thread(|| Setup::finish_zeroing(Launch::new(&cuda, exchange).arg(&mut buffer)));
    assert_words(&buffer, 0);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_buffer_keeps_cudarc_s_own_context_and_stream_alive() {
    let it = Setup::new();
    let context = CudaContext::new_non_primary(0, 0).unwrap();
    let foreign = it.pool.adopt_cudarc_stream(&context.default_stream());
    assert_fails(foreign, ErrorKind::InvalidRequest);
    let pool = Pool::builder().cudarc_context(&context).build().unwrap();
    let stream = pool.adopt_cudarc_stream(&context.new_stream().unwrap()).unwrap();
    let mut buffer = stream.alloc(WORDS).unwrap();
    let alive = Arc::downgrade(&context);
    drop((stream, pool, context));
    buffer.fill(4).unwrap();
    assert_words(&buffer, 4);
    drop(buffer);
    assert_eq!(alive.strong_count(), 0);
    gpu::enter();
}

#[test]
#[ignore = "needs a GPU and cuBLAS"]
fn a_cublas_operand_may_end_where_its_mapping_ends() {
    let it = Setup::new();
    let blas = CudaBlas::new(Arc::clone(&it.cuda)).unwrap();
    // One granule each, followed by addresses with nothing under them.
    let floats = it.pool.granule() / 4;
    let [a, b, mut c] = [1.0, 2.0, 0.0].map(|value: f32| {
        let mut vec = DeviceVec::with_max_capacity(&it.stream, 4 * floats).unwrap();
        vec.resize(floats, value).unwrap();
        assert_eq!(vec.capacity(), floats);
        vec
    });
    for [m, n, k] in [[1, 1, 1], [3, 5, 7], [1, 127, 129], [255, 1, 33], [129, 67, 515], [512; 3]] {
        for (transa, lda, transb, ldb) in
            [(CUBLAS_OP_N, m, CUBLAS_OP_N, k), (CUBLAS_OP_T, k, CUBLAS_OP_T, n)]
        {
            let last = |count: i32| floats - count as usize..;
            let (alpha, beta) = (1.0, 0.0);
            let config = GemmConfig { transa, transb, m, n, k, alpha, lda, ldb, beta, ldc: m };
            let (a, b) = (a.slice(last(m * k)).unwrap(), b.slice(last(k * n)).unwrap());
            let mut c = c.slice_mut(last(m * n)).unwrap();
            c.fill(0.0).unwrap();
            // SAFETY: each matrix has as many elements as the configuration says.
            unsafe { blas.gemm(config, &a, &b, &mut c) }.unwrap();
            assert!(c.to_vec().unwrap().iter().all(|&sum| sum == 2.0 * k as f32), "{m} {n} {k}");
        }
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_2d_copy_straddles_a_chunk_boundary() {
    let it = Setup::new();
    let (edge, width, pitch, rows) = (it.pool.granule(), 300, 512, 3);
    let pool = Pool::builder().cudarc_context(&it.context).max_chunk(edge).build().unwrap();
    let stream = pool.adopt_cudarc_stream(&it.cuda).unwrap();
    let mut pitched = stream.alloc::<u8>(2 * edge).unwrap();
    assert!(pitched.address().is_multiple_of(edge as u64));
    let bytes: Vec<u8> = (0..width * rows).map(|n| (n % 251 + 1) as u8).collect();
    let packed = stream.alloc_from(&bytes).unwrap();
    let copy = |to, to_pitch, from, from_pitch| {
        let on_card = sys::CUmemorytype::CU_MEMORYTYPE_DEVICE;
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: on_card,
            srcHost: std::ptr::null(),
            srcDevice: from,
            srcArray: std::ptr::null_mut(),
            srcPitch: from_pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: on_card,
            dstHost: std::ptr::null_mut(),
            dstDevice: to,
            dstArray: std::ptr::null_mut(),
            dstPitch: to_pitch,
            WidthInBytes: width,
            Height: rows,
        };
        // SAFETY: all rows lie in live buffers of this stream.
        unsafe { sys::cuMemcpy2DAsync_v2(&copy, it.cuda.cu_stream()) }.result().unwrap();
    };
    let span = (rows - 1) * pitch + width;
    // The first row starts before the boundary, or the last ends after it.
    for start in [1, 128].into_iter().flat_map(|by| [edge - by, edge + by - span]) {
        pitched.fill(0).unwrap();
        copy(pitched.address() + start as u64, pitch, packed.address(), width);
        let mut expected = vec![0; 2 * edge];
        for (row, bytes) in bytes.chunks(width).enumerate() {
            expected[start + row * pitch..][..width].copy_from_slice(bytes);
        }
        assert!(pitched.to_vec().unwrap() == expected, "writing from {start}");
        let back = stream.alloc_zeros::<u8>(bytes.len()).unwrap();
        copy(back.address(), width, pitched.address() + start as u64, pitch);
        assert_eq!(back.to_vec().unwrap(), bytes, "reading from {start}");
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_pool_runs_on_a_raw_context_and_stream() {
    let _rig = Rig::cuda();
    let current = || -> vmpool_sys::CUcontext { cu!(cuCtxGetCurrent(context) => context) };
    let primary = current();
    let of_primary = cu!(cuStreamCreate(stream, 0) => stream);
    let context = cu!(cuCtxCreate(context, 0, 0) => context);
    let raw = cu!(cuStreamCreate(stream, vmpool_sys::CU_STREAM_NON_BLOCKING) => stream);
    cu!(cuCtxPopCurrent(std::ptr::null_mut()));
    {
        // SAFETY: the context and both streams are destroyed after this block.
        let (pool, stream) = unsafe {
            let pool = Pool::builder().context(context).build().unwrap();
            assert!(pool.adopt_stream(of_primary).is_err());
            let stream = pool.adopt_stream(raw).unwrap();
            (pool, stream)
        };
        assert_eq!(stream.as_raw(), raw);
        let mut vec = DeviceVec::new(&stream);
        vec.resize(8 * WORDS, 1_u32).unwrap();
        assert_eq!(current(), primary, "the thread's context is left alone");
        cu!(cuCtxPushCurrent(context));
        cu!(cuMemsetD32Async(vec.address() + 4, 2, vec.len() - 1, raw));
        cu!(cuCtxPopCurrent(std::ptr::null_mut()));
        assert_eq!([0, 1, 8 * WORDS - 1].map(|at| vec.get(at).unwrap()), [1, 2, 2]);
        check(&pool);
    }
    // The pool has destroyed neither.
    cu!(cuStreamDestroy(raw));
    cu!(cuCtxDestroy(context));
    cu!(cuStreamDestroy(of_primary));
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_copy_to_or_from_a_pinned_buffer_is_over_when_cudarc_returns() {
    let it = Setup::new();
    let pinned = Pool::builder().memory(vmpool::MemoryKind::Pinned).build().unwrap();
    let mut host = pinned.alloc_host::<u32>(WORDS).unwrap();
    let mut device = it.stream.alloc::<u32>(WORDS).unwrap();
    host.as_mut_slice().unwrap().fill(1);
    let _blocker = it.rig.block(&it.stream);
    it.cuda.memcpy_htod(&host, &mut device).unwrap();
    host.as_mut_slice().unwrap().fill(2);
    let _blocker = it.rig.block(&it.stream);
    it.cuda.memcpy_dtoh(&device, &mut host).unwrap();
    assert!(host.as_slice().unwrap().iter().all(|&word| word == 1));
}

#[test]
#[ignore = "needs a driver"]
fn a_buffer_lets_go_of_adopted_streams_that_their_owner_has_dropped() {
    let it = Setup::new();
    let buffer = it.stream.alloc::<u32>(4).unwrap();
    let use_once = |cuda: &Arc<CudaStream>| {
        buffer.record_use(&it.pool.adopt_cudarc_stream(cuda).unwrap()).unwrap();
        Arc::downgrade(cuda)
    };
    let kept = it.context.new_stream().unwrap();
    use_once(&kept);
    let ended: Vec<_> = (0..100).map(|_| use_once(&it.context.new_stream().unwrap())).collect();
    buffer.to_vec().unwrap();
    assert!(ended.iter().all(|stream| stream.strong_count() == 0));
    assert_eq!(Arc::strong_count(&kept), 2, "kernels may still be launched there");
}
