//! Large copies, which a kernel does on the CUDA backend.

use std::ffi::c_void;
use std::ptr::null_mut;

use vmpool::{DeviceBuffer, MemoryKind, Pool};
use vmpool_sys as sys;

use crate::common::*;
use crate::cu;

/// The shortest copy that the kernel takes.
const LARGE: usize = 16 * MIB;

/// Bytes that are never 0, and whose period is no multiple of any alignment.
fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = (1..=251).collect::<Vec<u8>>().repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

/// A target of zeros and a source of sevens.
fn blocks(pool: &Pool) -> [DeviceBuffer<u8>; 2] {
    let blocks = [0, 7].map(|value| {
        let mut block = pool.stream().alloc(LARGE).unwrap();
        block.fill(value).map(|()| block).unwrap()
    });
    pool.stream().synchronize().unwrap();
    blocks
}

fn try_copy(pool: &Pool, [to, from]: &[DeviceBuffer<u8>; 2], stream: *mut c_void) -> bool {
    // SAFETY: the blocks are idle, and each test waits for the stream before it drops them.
    unsafe { pool.try_copy_raw(to.address(), from.address(), LARGE, stream) }
}

#[test]
#[ignore = "needs a GPU"]
fn a_copy_of_any_alignment_and_length_moves_its_own_bytes_and_no_others() {
    let rig = Rig::cuda();
    let pool = rig.builder().max_chunk(2 * MIB).build().unwrap();
    let bytes = pattern(LARGE + 8 * KIB);
    let [mut target, mut source] = [(); 2].map(|()| pool.stream().alloc(bytes.len()).unwrap());
    source.upload(&bytes).unwrap();
    for (to, from) in [(0, 0), (1, 1), (15, 31), (24, 8), (0, 4), (3, 0)] {
        for len in [LARGE - 1, LARGE, LARGE + 1, LARGE + 15, LARGE + 17, LARGE + 4095] {
            target.fill(0).unwrap();
            let part = source.slice(from..from + len).unwrap();
            target.slice_mut(to..to + len).unwrap().copy_from(part).unwrap();
            let mut wanted = vec![0; bytes.len()];
            wanted[to..to + len].copy_from_slice(&bytes[from..from + len]);
            assert!(target.to_vec().unwrap() == wanted, "{len} bytes from {from} to {to}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_copy_of_over_four_gib_reaches_its_end() {
    let rig = Rig::cuda();
    let (pool, len, end) = (rig.pool(), 4 * GIB + 5 * MIB + 3, pattern(8 * MIB));
    let [mut target, mut source] = [(); 2].map(|()| pool.stream().alloc_zeros(len).unwrap());
    source.slice_mut(len - end.len()..).unwrap().upload(&end).unwrap();
    target.copy_from(&source).unwrap();
    assert!(target.slice(len - end.len()..).unwrap().to_vec().unwrap() == end);
    assert_all(target.slice(..end.len()).unwrap(), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn the_kernel_copies_on_the_pools_stream_and_on_the_default_streams() {
    let rig = Rig::cuda();
    let pool = rig.pool();
    for stream in [pool.stream().as_raw(), null_mut(), sys::CU_STREAM_PER_THREAD] {
        let blocks = blocks(&pool);
        assert!(try_copy(&pool, &blocks, stream), "{stream:?}");
        cu!(cuStreamSynchronize(stream));
        assert_all(&blocks[0], 7);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_streams_of_another_context_are_left_to_the_driver() {
    let rig = Rig::cuda();
    let pool = rig.pool();
    let blocks = blocks(&pool);
    let context = cu!(cuCtxCreate(context, 0, 0) => context);
    let stream = cu!(cuStreamCreate(stream, 0) => stream);
    let queued = [stream, null_mut()].map(|stream| try_copy(&pool, &blocks, stream));
    cu!(cuCtxDestroy(context));
    assert_eq!(queued, [false; 2]);
    assert_all(&blocks[0], 0);
}

#[test]
#[ignore = "needs a GPU"]
fn only_a_device_pool_that_wants_the_kernel_has_it() {
    let rig = Rig::cuda();
    let (blocks, of_kind) = (blocks(&rig.pool()), |kind| rig.builder().memory(kind));
    let unwanted = rig.builder().copy_kernel(false);
    for builder in [unwanted, of_kind(MemoryKind::Pinned), of_kind(MemoryKind::Managed)] {
        assert!(!try_copy(&builder.build().unwrap(), &blocks, null_mut()));
    }
    assert!(try_copy(&rig.builder().fixed(2 * MIB).build().unwrap(), &blocks, null_mut()));
    cu!(cuStreamSynchronize(null_mut()));
    assert_all(&blocks[0], 7);
}

#[test]
#[ignore = "needs a GPU"]
fn pinned_and_managed_memory_is_left_to_the_driver() {
    let rig = Rig::cuda();
    let pool = rig.pool();
    for kind in [MemoryKind::Pinned, MemoryKind::Managed] {
        let [to, _] = blocks(&pool);
        let [_, from] = blocks(&rig.builder().memory(kind).build().unwrap());
        let mut pair = [to, from];
        assert!(!try_copy(&pool, &pair, null_mut()), "from {kind:?}");
        pair.reverse();
        assert!(!try_copy(&pool, &pair, null_mut()), "to {kind:?}");
    }
}

/// The context is new, so that no earlier test has launched the kernel in it.
#[test]
#[ignore = "needs a GPU"]
fn the_first_copy_of_a_context_waits_for_no_running_kernel() {
    let rig = Rig::cuda();
    let context = cu!(cuCtxCreate(context, 0, 0) => context);
    // SAFETY: the context is destroyed after the pool.
    let pool = unsafe { rig.builder().context(context) }.build().unwrap();
    let (blocks, busy) = (blocks(&pool), pool.create_stream().unwrap());
    let spin = gpu::Spin::start_in_current_context(&busy);
    assert!(try_copy(&pool, &blocks, pool.stream().as_raw()));
    assert!(spin.is_running());
    drop(spin);
    assert_all(&blocks[0], 7);
    drop((blocks, busy, pool));
    cu!(cuCtxDestroy(context));
}

#[test]
#[ignore = "needs a GPU"]
fn a_default_pool_waits_for_no_running_kernel_and_has_the_copy_kernel_if_that_is_loaded() {
    let _rig = Rig::cuda();
    let context = cu!(cuCtxCreate(context, 0, 0) => context);
    // SAFETY: the context is destroyed after the pools.
    let builder = || unsafe { Pool::builder().context(context) };
    let first = builder().copy_kernel(false).build().unwrap();
    let blocks = blocks(&first);
    let has_kernel_beside_a_spin = || {
        let spin = gpu::Spin::start_in_current_context(first.stream());
        let pool = builder().build().unwrap();
        assert!(spin.is_running());
        drop(spin);
        try_copy(&pool, &blocks, pool.stream().as_raw())
    };
    assert!(!has_kernel_beside_a_spin());
    builder().copy_kernel(true).build().unwrap();
    assert!(has_kernel_beside_a_spin());
    drop((blocks, first));
    cu!(cuCtxDestroy(context));
}

#[test]
#[ignore = "needs a GPU"]
fn a_captured_copy_outlives_the_pool_whose_kernel_it_uses() {
    let rig = Rig::cuda();
    let pool = rig.builder().copy_kernel(false).build().unwrap();
    let (mut blocks, stream, brief) = (blocks(&pool), pool.stream(), rig.pool());
    let graph = rig.capture(stream, || assert!(try_copy(&brief, &blocks, stream.as_raw())));
    drop(brief);
    assert_all(&blocks[0], 0);
    for value in [1, 2] {
        blocks[1].fill(value).unwrap();
        graph.launch(stream);
        assert_all(&blocks[0], value);
    }
}

/// A lazy pool of the C interface opens at its first allocation, wherever that is.
#[test]
#[ignore = "needs a GPU"]
fn loading_the_kernel_during_a_capture_does_the_capture_no_harm() {
    let rig = Rig::cuda();
    let context = cu!(cuCtxCreate(context, 0, 0) => context);
    let [to, from] = [(); 2].map(|()| cu!(cuMemAlloc(address, LARGE) => address));
    let stream = cu!(cuStreamCreate(stream, 0) => stream);
    cu!(cuStreamBeginCapture(stream, sys::CU_STREAM_CAPTURE_MODE_GLOBAL));
    // SAFETY: the context is destroyed after the pool.
    let pool = unsafe { rig.builder().context(context) }.build().unwrap();
    // SAFETY: the stream and both ranges live as long as the context.
    assert!(unsafe { pool.try_copy_raw(to, from, LARGE, stream) });
    let graph = cu!(cuStreamEndCapture(stream, graph) => graph);
    cu!(cuGraphDestroy(graph));
    drop(pool);
    cu!(cuCtxDestroy(context));
}
