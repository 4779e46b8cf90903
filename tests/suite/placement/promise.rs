//! A request succeeds whenever the granules that live blocks touch, and the request, fit.

use vmpool::testing::{HostCard, Probe};
use vmpool::{DeviceBuffer, DeviceVec, ErrorKind, Pool, Stream};

use crate::common::*;

/// One block of `total` comes and goes, blocks of `sizes` take its place, and one in `n` stays.
fn survivors(
    stream: &Stream,
    total: usize,
    sizes: std::ops::RangeInclusive<usize>,
    n: usize,
) -> Vec<DeviceBuffer<u8>> {
    stream.alloc::<u8>(total).unwrap();
    let (mut random, mut blocks, mut sum) = (fastrand::Rng::with_seed(1), Vec::new(), 0);
    while sum + sizes.end() <= total {
        blocks.push(stream.alloc::<u8>(random.usize(sizes.clone())).unwrap());
        sum += blocks[blocks.len() - 1].len().next_multiple_of(256);
    }
    blocks.into_iter().step_by(n).collect()
}

#[track_caller]
fn assert_keeps_promise(pool: &Pool, limit: usize, kept: &[DeviceBuffer<u8>]) -> usize {
    let largest = largest_promised(limit, kept.iter().map(|it| (it.address(), it.len())));
    Stamped::new(pool.stream(), largest, 1).unwrap().verify();
    check(pool);
    largest
}

#[test]
fn a_large_block_fits_beside_a_comb() {
    let (_rig, pool) = Rig::with_limit(16 * GIB);
    let kept = survivors(pool.stream(), 9 * GIB, 24 * MIB..=24 * MIB, 2);
    assert_eq!(assert_keeps_promise(&pool, 16 * GIB, &kept), 16 * GIB - 9 * GIB / 2);
}

#[test]
fn a_large_block_fits_beside_scattered_survivors() {
    let (_rig, pool) = Rig::with_limit(8 * GIB);
    let kept = survivors(pool.stream(), 4000 * MIB, 3 * MIB..=5 * MIB, 8);
    assert!(assert_keeps_promise(&pool, 8 * GIB, &kept) > 7 * GIB);
}

#[test]
fn a_blocked_stream_gets_as_large_a_block_as_an_idle_one() {
    let rig = Rig::new();
    let largest = [false, true].map(|is_blocked| {
        let pool = rig.limited(8 * GIB);
        let _blocker = is_blocked.then(|| rig.block(pool.stream()));
        let kept = survivors(pool.stream(), 8 * GIB, 300 * KIB..=20 * MIB, 15);
        let _blocker = is_blocked.then(|| rig.block(pool.stream()));
        assert_keeps_promise(&pool, 8 * GIB, &kept)
    });
    assert!(largest[0] > 7 * GIB && largest[0] == largest[1], "{largest:?}");
}

#[test]
fn the_promise_holds_on_a_full_card_with_no_limit() {
    let rig = Rig::new();
    let (pool, hog) = (rig.pool(), rig.pool());
    let blocker = rig.block(pool.stream());
    let _most = hog.stream().alloc::<u8>(rig.free() - 4 * GIB).unwrap();
    drop(blocker);
    // A real card needs a little for page tables.
    let room = rig.free() - if on_gpu() { 16 * MIB } else { 0 };
    let _blocker = rig.block(pool.stream());
    let kept = survivors(pool.stream(), room, 300 * KIB..=2 * MIB, 15);
    assert!(assert_keeps_promise(&pool, room, &kept) > 3 * GIB);
}

#[test]
fn a_slab_pins_only_the_granules_of_its_live_blocks() {
    let (_rig, pool) = Rig::with_limit(256 * MIB);
    let kept = survivors(pool.stream(), 240 * MIB, 208 * KIB..=208 * KIB, 20);
    assert!(assert_keeps_promise(&pool, 256 * MIB, &kept) > 100 * MIB);
}

#[test]
fn small_vectors_do_not_inherit_the_large_chunks_of_dropped_ones() {
    let (rig, pool) = Rig::with_limit(GIB);
    let _blocker = rig.block(pool.stream());
    drop([(); 8].map(|()| DeviceVec::<u8>::with_capacity(pool.stream(), 128 * MIB).unwrap()));
    let small = || {
        let mut vec = DeviceVec::<u8>::with_max_capacity(pool.stream(), 128 * MIB).ok()?;
        vec.reserve(KIB).ok().map(|()| vec)
    };
    assert_eq!(std::iter::from_fn(small).collect::<Vec<_>>().len(), 512);
}

#[test]
fn a_graph_can_cut_up_the_memory_of_its_warm_up() {
    let rig = Rig::new();
    for builder in [rig.builder(), rig.compacting()] {
        let pool = builder.limit(64 * MIB).build().unwrap();
        let alloc = |mib| pool.stream().alloc::<u8>(mib * MIB).unwrap();
        drop(alloc(40));
        let memory = pool.graph_memory();
        let scope = memory.scope(pool.stream()).unwrap();
        drop((alloc(64), scope));
        compact(&pool).unwrap();
        let _scope = memory.scope(pool.stream()).unwrap();
        assert_eq!([5, 59].map(alloc).map(|block| block.len()), [5 * MIB, 59 * MIB]);
    }
}

#[test]
fn a_reservation_of_used_memory_needs_no_wait_and_never_lets_its_memory_go() {
    let rig = Rig::new();
    for used in [64, 40] {
        let pool = rig.limited(64 * MIB);
        pool.stream().alloc::<u8>(used * MIB).unwrap();
        let reservation = pool.stream().reserve(64 * MIB).unwrap();
        let (blocker, calls) = (rig.block(pool.stream()), pool.stats().driver_calls);
        let _blocks = [5, 40].map(|mib| reservation.stream().alloc::<u8>(mib * MIB).unwrap());
        assert!(blocker.holds() && pool.stats().driver_calls == calls);
    }
}

#[test]
fn threads_whose_shares_fit_never_run_out() {
    let rig = Rig::new();
    let (threads, most) = (4, 60 * MIB);
    // Each has one block at a time, which may touch a granule at either end.
    let pool = rig.limited(threads * (most + 2 * GRANULE));
    let work = |seed: usize| {
        let (stream, mut random) =
            (pool.create_stream().unwrap(), fastrand::Rng::with_seed(seed as u64));
        for round in 0..300 {
            Stamped::new(&stream, random.usize(most / 2..=most), round).unwrap().verify();
            if random.u8(..16) == 0 {
                pool.trim().unwrap();
            }
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|seed| _ = scope.spawn(move || work(seed))));
    check(&pool);
}

#[test]
fn try_alloc_fails_where_alloc_would_wait() {
    let (rig, probe) = (Rig::new(), Probe::new());
    let pool = rig.probed(&probe).limit(64 * MIB).build().unwrap();
    let stream = pool.stream();
    let (blocker, waits) = (rig.block(stream), probe.waits());
    stream.try_alloc::<u8>(64 * MIB).unwrap();
    // Whole chunks need no wait, but splitting one does.
    stream.try_alloc::<u8>(32 * MIB).unwrap();
    for size in [KIB, 5 * MIB] {
        assert_fails(stream.try_alloc::<u8>(size), ErrorKind::Limit);
    }
    assert!(blocker.holds() && probe.waits() == waits);
    stream.alloc::<u8>(5 * MIB).unwrap();
    assert!(!blocker.holds() && probe.waits() > waits);
}

#[test]
fn with_room_a_block_goes_round_a_busy_chunk_and_that_memory_is_used_again() {
    let (rig, pool) = Rig::with_pool();
    let blocker = rig.block(pool.stream());
    pool.stream().alloc::<u8>(256 * MIB).unwrap();
    (0..20).for_each(|_| drop(pool.stream().alloc::<u8>(5 * MIB).unwrap()));
    assert!(blocker.holds());
    assert_eq!(pool.stats().held, 262 * MIB);
}

#[test]
fn an_error_names_the_setting_that_strands_the_memory() {
    let card = HostCard::new(GIB);
    let message = |builder: vmpool::PoolBuilder, ask: usize| {
        let pool = builder.host(card.clone()).build().unwrap();
        let _kept = survivors(pool.stream(), 96 * MIB, 24 * MIB..=24 * MIB, 2);
        pool.stream().try_alloc::<u8>(ask).unwrap_err().to_string()
    };
    let fixed = || Pool::builder().fixed(96 * MIB);
    assert!(message(fixed(), 48 * MIB).ends_with("use `limit` in place of `fixed`"));
    assert!(message(fixed(), 50 * MIB).ends_with("raise the limit"));
    // SAFETY: one thread uses the pool.
    let compacting = unsafe { Pool::builder().limit(96 * MIB).compact_before_out_of_memory() };
    assert!(message(compacting, 48 * MIB).contains("without `compact`"));
}
