//! Compaction, sleep and waking keep every address and every byte.
//!
//! Blocks share large chunks only in a pool that may compact, so compaction is tested in those.

use vmpool::testing::Probe;
use vmpool::{DeviceVec, ErrorKind, Pool, Sleep};

use crate::common::*;

/// Every other block of `size`, out of memory that was one block of `total` before.
fn survivors(pool: &Pool, total: usize, size: usize) -> Vec<Stamped> {
    pool.stream().alloc::<u8>(total).unwrap();
    let block = |n| Stamped::new(pool.stream(), size, n).unwrap();
    every_other((0..total / size).map(block))
}

#[test]
fn compaction_leaves_at_most_two_granules_for_each_block() {
    let rig = Rig::new();
    let pool = rig.compacting().build().unwrap();
    let mut kept = survivors(&pool, 256 * MIB, 13 * MIB + 7);
    // Stitched, so that its first and last chunks are mapped twice.
    kept.push(Stamped::new(pool.stream(), 300 * MIB, 1).unwrap());
    let _blocker = rig.block(pool.stream());
    kept.push(Stamped::new(pool.stream(), MIB, 2).unwrap());
    let (before, free) = (pool.stats(), rig.free());
    let released = compact(&pool).unwrap();
    let after = pool.stats();
    assert!(after.held <= after.live + kept.len() * 2 * pool.granule(), "{after}");
    assert!(released > 0 && released == before.held - after.held);
    assert!(rig.free() + 4 * MIB >= free + released);
    kept.iter().for_each(Stamped::verify);
    check(&pool);
    assert_eq!(compact(&pool).unwrap(), 0);
}

#[test]
fn compaction_works_on_a_full_card_and_loses_nothing_to_a_fault() {
    let rig = Rig::new();
    let (probe, hog) = (Probe::new(), rig.pool());
    let _most = hog.stream().alloc::<u8>(rig.free() - 160 * MIB).unwrap();
    for n in 0.. {
        let pool = rig.compacting().probe(probe.clone()).max_chunk(16 * MIB).build().unwrap();
        let kept = survivors(&pool, 32 * MIB, 4 * MIB);
        let rest: Vec<_> = std::iter::from_fn(|| hog.stream().alloc::<u8>(2 * MIB).ok()).collect();
        let failures = probe.failures();
        probe.fail_from(n);
        let outcome = compact(&pool);
        probe.heal();
        pool.wake().unwrap();
        kept.iter().for_each(Stamped::verify);
        check(&pool);
        if probe.failures() == failures {
            assert_eq!(outcome.unwrap(), 16 * MIB);
            break;
        }
        drop(rest);
        hog.trim().unwrap();
    }
}

#[test]
fn a_pool_that_may_compact_pays_nothing_ahead_and_compacts_once_at_need() {
    let rig = Rig::new();
    let pool = rig.compacting().limit(128 * MIB).build().unwrap();
    let kept = survivors(&pool, 128 * MIB, 4 * MIB);
    assert!(pool.stats().driver_calls < 40, "no chunk was split");
    Stamped::new(pool.stream(), 64 * MIB, 9).unwrap().verify();
    kept.iter().for_each(Stamped::verify);
    drop(kept);
    let _kept = survivors(&pool, 128 * MIB, 2 * MIB);
    assert_eq!(pool.stats().stranded, 0, "from then on it splits chunks as any pool does");
}

#[test]
fn a_pool_wakes_with_its_addresses_and_contents() {
    let (rig, pool) = Rig::with_pool();
    let free = rig.free();
    let mut blocks = Vec::from(stitched(&pool).map(|buffer| Stamped::over(buffer, 1).unwrap()));
    blocks.extend([KIB, 3 * MIB].map(|size| Stamped::new(pool.stream(), size, size).unwrap()));
    let mut vec = DeviceVec::new(pool.stream());
    let _blocker = rig.block(pool.stream());
    vec.resize(5 * MIB, 7_u8).unwrap();

    assert!(put_to_sleep(&pool, Sleep::KeepContents).unwrap() >= 200 * MIB);
    assert_eq!((put_to_sleep(&pool, Sleep::DiscardContents).unwrap(), pool.stats().held), (0, 0));
    assert!(rig.free() + 4 * MIB >= free);
    blocks.pop();
    for error in [
        pool.stream().alloc::<u8>(KIB).map(drop),
        pool.stream().alloc::<u8>(MIB).map(drop),
        vec.push(1),
    ] {
        assert_fails(error, ErrorKind::Asleep);
    }

    pool.wake().and_then(|()| pool.wake()).unwrap();
    blocks.iter().for_each(Stamped::verify);
    vec.resize(9 * MIB, 7).unwrap();
    assert_all(&vec, 7);
    check(&pool);
}

#[test]
fn waking_is_all_or_nothing() {
    let rig = Rig::new();
    let (pool, hog) = (rig.pool(), rig.pool());
    let mut buffer = pool.stream().alloc::<u8>(GIB).unwrap();
    put_to_sleep(&pool, Sleep::DiscardContents).unwrap();
    let most = hog.stream().alloc::<u8>(rig.free() - GIB / 2).unwrap();
    assert_fails(pool.wake(), ErrorKind::CardFull);
    assert!(pool.is_asleep() && pool.stats().held == 0);
    drop((most, hog));
    pool.wake().unwrap();
    buffer.set(GIB - 1, 4).unwrap();
    assert_eq!(buffer.get(GIB - 1).unwrap(), 4);
}

#[test]
fn a_window_whose_edge_chunk_was_compacted_is_still_given_back() {
    let rig = Rig::new();
    let pool = rig.compacting().max_chunk(16 * MIB).premap(64 * MIB).build().unwrap();
    let alloc = |mib| pool.stream().alloc::<u8>(mib * MIB).unwrap();
    let [a, _b, c, _d, _e] = [16, 16, 12, 4, 16].map(alloc);
    drop((a, c));
    let stitched = alloc(20);
    assert_eq!(compact(&pool).unwrap(), 8 * MIB);
    drop(stitched);
    assert_eq!(pool.trim().unwrap(), 20 * MIB);
}

#[test]
fn compaction_works_while_the_pool_holds_more_than_a_lowered_limit() {
    let rig = Rig::new();
    let pool = rig.compacting().build().unwrap();
    let stream = pool.stream();
    drop(stream.alloc::<u8>(256 * MIB).unwrap());
    let blocks: Vec<_> =
        (0..128).map(|seed| Stamped::new(stream, 2 * MIB, seed).unwrap()).collect();
    let survivors: Vec<_> = blocks.into_iter().step_by(8).collect();
    pool.set_limit(64 * MIB).unwrap();
    assert!(pool.stats().held > 200 * MIB);
    let rest = Stamped::new(stream, 32 * MIB, 0).unwrap();
    assert_eq!((pool.stats().held, pool.stats().limit), (64 * MIB, 64 * MIB));
    survivors.iter().chain([&rest]).for_each(Stamped::verify);
}

/// A network card that has registered a block goes on using its chunk, whatever is mapped there.
#[test]
fn a_dedicated_block_keeps_its_chunk_through_compaction_and_sleep() {
    let rig = Rig::new();
    let pool = rig.compacting().build().unwrap();
    pool.stream().alloc::<u8>(32 * MIB).unwrap();
    let _ordinary = every_other((0..4).map(|_| pool.stream().alloc::<u8>(8 * MIB).unwrap()));
    let dedicated = |n| Stamped::over(pool.stream().alloc_dedicated(5 * MIB).unwrap(), n).unwrap();
    let [kept, dropped] = [1, 2].map(dedicated);
    compact(&pool).unwrap();
    assert_eq!(put_to_sleep(&pool, Sleep::DiscardContents).unwrap(), 16 * MIB);
    assert_eq!(pool.stats().held, 12 * MIB);
    drop(dropped);
    pool.wake().unwrap();
    kept.verify();
    check(&pool);
    put_to_sleep(&pool, Sleep::DiscardContents).unwrap();
    assert_eq!(pool.stats().held, 6 * MIB);
}
