//! Memory is neither reused nor unmapped while work that uses it is still queued.

use vmpool::testing::Probe;
use vmpool::{DeviceBuffer, DeviceVec, Stream};

use crate::common::*;

/// Queues a fill of `memory` and a copy of its last bytes, which must both find it mapped and
/// untouched by others. Returns the copy.
fn queue_use(
    stream: &Stream,
    mut memory: vmpool::DeviceSliceMut<'_, u8>,
    value: u8,
) -> DeviceBuffer<u8> {
    let mut witness = stream.alloc(KIB).unwrap();
    let mut end = memory.slice_mut(memory.len() - KIB..).unwrap();
    end.fill(value).unwrap();
    witness.copy_from(&end).unwrap();
    witness
}

#[test]
fn trim_waits_for_work_on_what_it_unmaps() {
    let rig = Rig::new();
    let (pool, other) = (rig.pool(), rig.pool());
    let [block, wall] = stitched(&pool);
    let dedicated = pool.stream().alloc_dedicated(3 * MIB).unwrap();
    let small = pool.stream().alloc(KIB).unwrap();
    for mut buffer in [block, wall, dedicated, small] {
        let _blocker = rig.block(pool.stream());
        let witness = queue_use(other.stream(), buffer.as_mut_slice(), 0xAA);
        drop(buffer);
        pool.trim().unwrap();
        assert_all(&witness, 0xAA);
    }
    assert_eq!(pool.stats().held, 0);
}

#[test]
fn trim_waits_for_the_stream_of_a_plain_free() {
    let (rig, pool) = Rig::with_pool();
    let mut witness = pool.stream().alloc::<u8>(MIB).unwrap();
    let mut buffer = pool.stream().alloc::<u8>(64 * MIB).unwrap();
    let _blocker = rig.block(pool.stream());
    buffer.fill(0xAA).unwrap();
    witness.copy_from(buffer.slice(63 * MIB..).unwrap()).unwrap();
    drop(buffer);
    assert!(pool.trim().unwrap() >= 62 * MIB);
    assert_all(&witness, 0xAA);
}

#[test]
fn try_trim_leaves_what_queued_work_may_use() {
    let (rig, pool) = Rig::with_pool();
    let (busy, idle) = (pool.stream(), pool.create_stream().unwrap());
    let (mut used, unused) = (busy.alloc(64 * MIB).unwrap(), idle.alloc::<u8>(32 * MIB).unwrap());
    let _blocker = rig.block(busy);
    let witness = queue_use(busy, used.as_mut_slice(), 0xAA);
    drop((used, unused));
    idle.synchronize().unwrap();
    assert_eq!(pool.try_trim().unwrap(), 32 * MIB);
    assert_all(&witness, 0xAA);
    assert_eq!(pool.try_trim().unwrap(), 64 * MIB);
}

#[test]
fn remapping_neither_waits_nor_disturbs_queued_work() {
    let (rig, pool) = Rig::with_limit(200 * MIB);
    let alloc = |mib| pool.stream().alloc::<u8>(mib * MIB).unwrap();
    let (mut a, _wall, b) = (alloc(64), alloc(64), alloc(64));
    let blocker = rig.block(pool.stream());
    let witness = queue_use(pool.stream(), a.as_mut_slice(), 0xAA);
    drop((a, b));
    let mut large = alloc(128);
    large.fill(0xBB).unwrap();
    // This would split a chunk, if its fence had passed.
    drop(large);
    let _odd = alloc(5);
    assert!(blocker.holds());
    assert_all(&witness, 0xAA);
}

#[test]
fn a_shrunk_vector_keeps_its_tail_mapped_for_queued_work() {
    let (rig, pool) = Rig::with_limit(256 * MIB);
    let other = pool.create_stream().unwrap();
    let mut vec = DeviceVec::<u8>::with_max_capacity(pool.stream(), GIB).unwrap();
    vec.reserve(192 * MIB).unwrap();
    let _blocker = rig.block(pool.stream());
    let witness = queue_use(pool.stream(), vec.spare_capacity_mut(), 0xAA);
    vec.shrink_to_fit().unwrap();
    let mut taker = other.alloc::<u8>(200 * MIB).unwrap();
    taker.fill(0xBB).unwrap();
    assert_all(&witness, 0xAA);
    assert_all(&taker, 0xBB);
}

#[test]
fn a_vector_that_moves_keeps_its_old_addresses_for_queued_work() {
    let (rig, pool) = Rig::with_pool();
    let mut vec = DeviceVec::<u8>::with_capacity(pool.stream(), 2 * MIB).unwrap();
    let (blocker, before) = (rig.block(pool.stream()), vec.address());
    vec.resize(2 * MIB, 0xAA).unwrap();
    vec.reserve(2 * GIB).unwrap();
    assert!(vec.address() != before && blocker.holds());
    pool.trim().unwrap();
    assert_all(&vec, 0xAA);
}

#[test]
fn dropping_the_pool_waits_for_its_own_streams_and_for_recorded_ones() {
    let rig = Rig::new();
    let other = rig.pool();
    for is_other_blocked in [false, true] {
        let pool = rig.pool();
        let mut buffer = pool.stream().alloc::<u8>(8 * MIB).unwrap();
        let _blocker = rig.block(if is_other_blocked { other.stream() } else { pool.stream() });
        let witness =
            is_other_blocked.then(|| queue_use(other.stream(), buffer.as_mut_slice(), 0xAA));
        if !is_other_blocked {
            buffer.fill(0xAA).unwrap();
        }
        drop((buffer, pool));
        witness.iter().for_each(|witness| assert_all(witness, 0xAA));
    }
    // Work on unmapped memory would have killed the context.
    assert_all(&other.stream().alloc_zeros::<u8>(1).unwrap(), 0);
}

#[test]
fn a_block_used_on_another_stream_is_not_reused_early() {
    let rig = Rig::new();
    for size in [256 * MIB, 4 * KIB] {
        let pool = rig.limited(GIB);
        let (a, b) = (pool.stream(), pool.create_stream().unwrap());
        let mut seen = b.alloc::<u8>(100).unwrap();
        let blocker = rig.block(&b);
        for round in 0..100 {
            let mut block = a.alloc::<u8>(size).unwrap();
            block.set(0, round as u8).unwrap();
            seen.slice_mut(round..=round).unwrap().copy_from(block.slice(..1).unwrap()).unwrap();
        }
        assert!(blocker.holds(), "only the GPU waits");
        assert_eq!(seen.to_vec().unwrap(), (0..100).collect::<Vec<u8>>());
        check(&pool);
    }
}

#[test]
fn a_full_pool_passes_to_another_stream_behind_a_wait_on_the_gpu() {
    let (rig, pool) = Rig::with_limit(64 * MIB);
    let (a, b) = (pool.stream(), pool.create_stream().unwrap());
    let mut blocks: Vec<_> = (0..8).map(|_| a.alloc::<u8>(8 * MIB).unwrap()).collect();
    let blocker = rig.block(a);
    blocks.iter_mut().for_each(|block| block.fill(0xAA).unwrap());
    drop(blocks);
    let mut all = b.alloc::<u8>(64 * MIB).unwrap();
    all.fill(0xBB).unwrap();
    assert!(blocker.holds());
    a.synchronize().unwrap();
    assert_all(&all, 0xBB);
}

#[test]
fn a_new_stream_with_an_old_handle_gets_none_of_its_pending_frees() {
    let rig = Rig::new();
    let (pool, maker) = (rig.pool(), rig.pool());
    for size in [KIB, 8 * MIB] {
        let adopt = |owner: &Stream| {
            // SAFETY: each adopted stream is dropped, with its buffers, before its owner.
            unsafe { pool.adopt_stream(owner.as_raw()) }.unwrap()
        };
        let old = maker.create_stream().unwrap();
        let (handle, blocker) = (old.as_raw(), rig.block(&old));
        adopt(&old).alloc::<u8>(size).unwrap().fill(0xAA).unwrap();
        drop(old);

        let new = maker.create_stream().unwrap();
        assert!(new.as_raw() == handle || on_gpu(), "the host backend always reuses the value");
        let mut buffer = adopt(&new).alloc::<u8>(size).unwrap();
        buffer.fill(0xBB).unwrap();
        drop(blocker);
        assert_all(&buffer, 0xBB);
    }
}

#[test]
fn memory_whose_fence_could_not_be_recorded_is_not_reused_early() {
    let (rig, probe) = (Rig::new(), Probe::new());
    let pool = rig.probed(&probe).limit(8 * MIB).build().unwrap();
    let recorded = pool.create_stream().unwrap();
    let mut buffer = pool.stream().alloc::<u8>(8 * MIB).unwrap();
    let _blocker = rig.block(&recorded);
    buffer.on(&recorded).unwrap().fill(0xAA).unwrap();
    probe.fail_from(0);
    drop((buffer, recorded));
    probe.heal();
    assert!(pool.take_error().is_some_and(|error| error.driver_call().is_some()));
    assert_eq!(pool.stats().waiting, 8 * MIB);

    let mut next = pool.stream().alloc::<u8>(8 * MIB).unwrap();
    next.fill(0xBB).unwrap();
    drop(_blocker);
    assert_all(&next, 0xBB);
}

#[test]
fn a_stuck_stream_does_not_hold_up_another_that_has_room() {
    let rig = Rig::new();
    for pool in [rig.pool(), rig.builder().premap(GIB).build().unwrap()] {
        let (a, b) = (pool.stream(), pool.create_stream().unwrap());
        let blocker = rig.block(a);
        a.alloc_zeros::<u8>(64 * MIB).unwrap();
        let mut vec = DeviceVec::new(&b);
        for size in [KIB, 4 * MIB, 100 * MIB] {
            b.alloc_zeros::<u8>(size).unwrap();
            vec.resize(size, 1_u8).unwrap();
        }
        drop(vec);
        b.synchronize().unwrap();
        assert!(blocker.holds());
    }
}

#[test]
fn idle_streams_share_their_freed_memory_without_pressure() {
    let (_rig, pool) = Rig::with_pool();
    for _ in 0..8 {
        pool.create_stream().unwrap().alloc::<u8>(GIB).unwrap();
    }
    // On a GPU a fence may take a moment to pass even on an idle stream.
    assert!(pool.stats().peak_held <= if on_gpu() { 2 * GIB } else { GIB });
}

#[test]
fn a_recorded_stream_may_be_destroyed_before_the_buffer_that_it_used() {
    let rig = Rig::new();
    let (pool, maker) = (rig.pool(), rig.pool());
    let mut buffer = pool.stream().alloc_zeros::<u8>(KIB).unwrap();
    let owner = maker.create_stream().unwrap();
    // SAFETY: it is dropped before its owner, and nothing is allocated on it.
    let recorded = unsafe { pool.adopt_stream(owner.as_raw()) }.unwrap();
    let _blocker = rig.block(&recorded);
    buffer.on(&recorded).unwrap().fill(0xAA).unwrap();
    drop((recorded, owner));
    assert_all(&buffer, 0xAA);
    drop(buffer);
    assert!(pool.take_error().is_none());
}

#[test]
fn a_view_on_a_stream_comes_after_streams_that_were_recorded_earlier() {
    let (rig, pool) = Rig::with_pool();
    let [first, second] = new_streams(&pool);
    let mut buffer = pool.stream().alloc::<u8>(MIB).unwrap();
    let blocker = rig.block(&first);
    buffer.on(&first).unwrap().fill(1).unwrap();
    buffer.on(&second).unwrap();
    second.synchronize().unwrap();
    assert!(!blocker.holds());
}

#[test]
fn a_view_on_another_stream_comes_after_work_on_it_in_the_buffers_own_stream() {
    let (rig, pool) = Rig::with_pool();
    let (owner, recorded) = (pool.stream(), pool.create_stream().unwrap());
    for is_write in [false, true] {
        let [mut buffer, mut copy] = [(); 2].map(|()| owner.alloc_zeros::<u8>(KIB).unwrap());
        let mut view = buffer.on(&recorded).unwrap();
        let blocker = rig.block(owner);
        match is_write {
            true => view.on(owner).unwrap().fill(1).unwrap(),
            false => copy.copy_from(&view).unwrap(),
        }
        view.fill(2).unwrap();
        recorded.synchronize().unwrap();
        drop(blocker);
        assert_all(&copy, 0);
        assert_all(&buffer, 2);
    }
    pool.trim().unwrap();
    assert_eq!(pool.stats().held, 0);
}

#[test]
#[ignore = "needs a GPU: a wait on a host card ends at once"]
fn warm_blocks_flow_while_another_thread_waits_for_a_busy_stream() {
    let (rig, probe) = (Rig::cuda(), Probe::new());
    for is_trim in [true, false] {
        let pool = rig.probed(&probe).limit(66 * MIB).build().unwrap();
        let other = pool.create_stream().unwrap();
        let _pin = other.alloc::<u8>(MIB).unwrap();
        let block = pool.stream().alloc::<u8>(64 * MIB).unwrap();
        let blocker = rig.block(pool.stream());
        drop(block);
        let waits = probe.waits();
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| match is_trim {
                true => pool.trim().map(drop),
                false => pool.stream().alloc::<u8>(5 * MIB).map(drop),
            });
            eventually(|| probe.waits() > waits);
            (0..1000).for_each(|_| drop(other.alloc::<u8>(512 * KIB).unwrap()));
            assert!(blocker.holds() && !waiter.is_finished());
            waiter.join().unwrap().unwrap();
        });
    }
}
