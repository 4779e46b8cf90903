//! Free memory serves any request, however it is scattered.

use vmpool::testing::Probe;
use vmpool::{DeviceVec, ErrorKind};

use crate::common::*;

#[test]
fn freed_memory_serves_larger_blocks_under_a_limit() {
    let (_rig, pool) = Rig::with_limit(8 * GIB);
    let block = |gib: usize, seed| Stamped::new(pool.stream(), gib * GIB, seed).unwrap();
    let first = block(1, 0);
    drop(block(4, 1));
    let blocks = [first, block(1, 2), block(1, 3), block(4, 4)];
    assert_eq!(pool.stats().held, 7 * GIB);
    blocks.iter().for_each(Stamped::verify);
}

#[test]
fn a_pool_hands_out_its_whole_limit() {
    let (_rig, pool) = Rig::with_limit(70 * MIB);
    Stamped::new(pool.stream(), 70 * MIB, 0).unwrap().verify();
    let blocks: Vec<_> =
        (0..35).map(|n| Stamped::new(pool.stream(), 2 * MIB, n).unwrap()).collect();
    blocks.iter().for_each(Stamped::verify);
    assert_fails(pool.stream().alloc::<u8>(1), ErrorKind::Limit);
}

#[test]
fn small_blocks_fill_the_limit_and_then_make_way_for_one_large() {
    let rig = Rig::new();
    for size in [64 * KIB, 80 * KIB] {
        let pool = rig.limited(GIB);
        let blocks: Vec<_> = std::iter::from_fn(|| pool.stream().alloc::<u8>(size).ok()).collect();
        assert_eq!(blocks.len(), GIB / size);
        drop(blocks);
        Stamped::new(pool.stream(), GIB, 0).unwrap().verify();
    }
}

#[test]
fn cached_small_blocks_make_way_with_no_limit_too() {
    let (_rig, pool) = Rig::with_pool();
    let fill = |size: usize| {
        (0..GIB / size).map(|_| pool.stream().alloc::<u8>(size).unwrap()).collect::<Vec<_>>()
    };
    for size in [64 * KIB, 128 * KIB, GIB] {
        drop(fill(size));
    }
    assert!(pool.stats().peak_held <= GIB + GIB / 50, "{}", pool.stats());
}

#[test]
fn waste_is_bounded_around_every_power_of_two() {
    let (_rig, pool) = Rig::with_pool();
    for size in (8..=34).flat_map(|k| [(1_usize << k) - 1, 1 << k, (1 << k) + 1]) {
        let block = pool.stream().alloc::<u8>(size).unwrap();
        let (stats, rounded) = (pool.stats(), size.next_multiple_of(256));
        assert_eq!(stats.live, size);
        let most =
            if size <= 256 * KIB { rounded + rounded / 8 } else { size.next_multiple_of(512) };
        assert!(size + stats.rounding <= most, "{size}: {stats}");
        assert!(size <= 256 * KIB || stats.held - size < pool.granule(), "{size}: {stats}");
        drop(block);
        pool.trim().unwrap();
    }
}

#[test]
fn trim_gives_the_driver_its_memory_back() {
    let (rig, pool) = Rig::with_pool();
    let before = rig.free();
    let large = pool.stream().alloc::<u8>(8 * GIB).unwrap();
    let small = Stamped::new(pool.stream(), MIB, 1).unwrap();
    let fall = before - rig.free();
    assert!(fall.abs_diff(pool.stats().held) <= 4 * MIB, "held agrees with the card: {fall}");
    drop(large);
    assert_eq!(pool.trim().unwrap(), 8 * GIB);
    assert!(before - rig.free() <= 6 * MIB);
    small.verify();
}

#[test]
fn statistics_name_what_remapping_cannot_fix() {
    let (_rig, pool) = Rig::with_limit(GIB);
    let blocks: Vec<_> =
        (0..GIB / (32 * KIB)).map(|_| pool.stream().alloc::<u8>(32 * KIB).unwrap()).collect();
    let _survivors: Vec<_> = blocks.into_iter().step_by(64).collect();
    assert_eq!(pool.trim().unwrap(), 0);
    let stats = pool.stats();
    assert_eq!((stats.live, stats.stranded), (GIB / 64, GIB - GIB / 64));

    let error = pool.stream().alloc::<u8>(100 * MIB).unwrap_err();
    assert_eq!(
        error.to_string(),
        "out of memory: asked for 100.00 MiB, but no room is left: the pool's limit is 1.00 GiB \
         (16.00 MiB live, 1.00 GiB held, 1008.00 MiB stranded). Free some blocks or raise the \
         limit; the stranded bytes lie between live blocks: an arena keeps short-lived ones apart"
    );
}

#[test]
fn small_vectors_take_no_granule_and_no_addresses_of_their_own() {
    let (rig, probe) = (Rig::new(), Probe::new());
    let pool = rig.probed(&probe).build().unwrap();
    let vec = |_| DeviceVec::<u8>::with_capacity(pool.stream(), KIB).unwrap();
    let _vecs: Vec<_> = (0..10_000).map(vec).collect();
    assert_eq!(pool.stats().held, 10 * MIB);
    assert!(probe.open_handles() < 20);
}

#[test]
fn checkerboards_complete_under_any_limit_from_one_percent_over() {
    let rig = Rig::new();
    for size in [100 * MIB, 20 * MIB, 4 * MIB] {
        let count = 8 * GIB / size;
        for (percent, is_used) in [(101, false), (101, true), (110, true), (130, true), (149, true)]
        {
            let pool = rig.limited(count * size / 100 * percent);
            if is_used {
                pool.stream().alloc::<u8>(count * size).unwrap();
            }
            checkerboard(pool.stream(), size, count);
        }
    }
}

#[test]
fn odd_sized_checkerboards_lose_only_the_granules_that_blocks_share() {
    let rig = Rig::new();
    let (size, count) = (20 * MIB + 300 * KIB, 100);
    for is_used in [false, true] {
        let pool = rig.limited(count * size + count * 2 * MIB);
        if is_used {
            pool.stream().alloc::<u8>(count * size).unwrap();
        }
        checkerboard(pool.stream(), size, count);
    }
}

#[test]
fn a_checkerboard_that_fills_the_card_completes_with_no_limit() {
    let rig = Rig::new();
    for (mib, is_used) in [(100, false), (100, true), (20, true), (4, true)] {
        let (pool, size) = (rig.pool(), mib * MIB);
        // Tens of thousands of blocks would take a real card minutes.
        let _hog =
            (mib < 100).then(|| rig.pool().stream().alloc::<u8>(rig.free() - 4 * GIB).unwrap());
        let count = (rig.free() - 16 * MIB) / size;
        if is_used {
            pool.stream().alloc::<u8>(count * size).unwrap();
        }
        checkerboard(pool.stream(), size, count);
        let left = rig.free();
        println!("{} MiB are left beside {count} blocks of {mib} MiB", left / MIB);
        // The card was full, but for what the driver has given back of its page tables since.
        assert!(left < size + 64 * MIB);
    }
}

#[test]
fn a_block_pins_less_than_two_granules_beyond_its_size() {
    let (_rig, pool) = Rig::with_pool();
    pool.stream().alloc::<u8>(GIB).unwrap();
    let blocks: Vec<_> =
        (0..90).map(|_| pool.stream().alloc::<u8>(11 * MIB + 5).unwrap()).collect();
    let kept: Vec<_> = blocks.into_iter().step_by(3).collect();
    pool.trim().unwrap();
    let stats = pool.stats();
    assert!(stats.held < stats.live + kept.len() * 2 * pool.granule(), "{stats}");
}

#[test]
fn a_block_inside_one_chunk_never_shares_a_window() {
    let (_rig, pool) = Rig::with_pool();
    let alloc = |mib| pool.stream().alloc::<u8>(mib * MIB).unwrap();
    let (first, _wall, second) = (alloc(32), alloc(32), alloc(32));
    drop(first);
    let (head, _pin) = (alloc(12), alloc(4));
    drop(second);
    drop(alloc(48));
    let in_the_way = (alloc(16), alloc(32));
    drop(head);
    pool.stream().synchronize().unwrap();
    // Inside the window's first chunk, a free range of the graph's now borders one of the pool's.
    let graph = pool.graph_memory();
    let scope = graph.scope(pool.stream()).unwrap();
    drop(alloc(6));
    let mut kept = alloc(8);
    drop(scope);
    kept.fill(0xAA).unwrap();
    drop(in_the_way);
    drop(alloc(48));
    (0..30).map(|_| alloc(2)).collect::<Vec<_>>().iter_mut().for_each(|it| it.fill(0xBB).unwrap());
    assert_all(&kept, 0xAA);
}
