//! What the heap asks of the driver: little for sizes that never repeat, nothing for those that do.

use vmpool::{Pool, Stream};

use crate::common::*;

/// Allocates `count` blocks of 1 MiB to 1 GiB, freeing at random to stay within `budget`. Returns
/// the driver calls that it took.
fn churn(pool: &Pool, count: usize, budget: usize, seed: u64) -> u64 {
    let (mut random, calls) = (fastrand::Rng::with_seed(seed), pool.stats().driver_calls);
    let (mut blocks, mut live) = (Vec::<vmpool::DeviceBuffer<u8>>::new(), 0);
    for _ in 0..count {
        let size = (MIB as f64 * 1024_f64.powf(random.f64())) as usize;
        while live + size > budget {
            live -= blocks.swap_remove(random.usize(..blocks.len())).len();
        }
        blocks.push(pool.stream().alloc(size).unwrap());
        live += size;
    }
    pool.stats().driver_calls - calls
}

#[test]
fn sizes_that_never_repeat_settle_while_there_is_room() {
    let (_rig, pool) = Rig::with_pool();
    assert!(churn(&pool, 20_000, 8 * GIB, 1) < 2 * 20_000);
    assert!(churn(&pool, 20_000, 8 * GIB, 2) < 20_000 / 4);
    assert!(pool.stats().peak_held < 2 * 8 * GIB);
}

#[test]
fn sizes_that_never_repeat_fit_with_little_room() {
    let (_rig, pool) = Rig::with_limit(8400 * MIB);
    churn(&pool, 1000, 8 * GIB, 1);
    check(&pool);
}

#[test]
fn a_card_that_was_full_of_single_granules_costs_about_what_a_new_one_does() {
    let rig = Rig::new();
    let [new, used] = [0, 4096].map(|granules| {
        let pool = rig.pool();
        drop(
            (0..granules).map(|_| pool.stream().alloc::<u8>(2 * MIB).unwrap()).collect::<Vec<_>>(),
        );
        churn(&pool, 5000, 7 * GIB, 1)
    });
    assert!(used < new + new / 2, "{used} calls, against {new}");
}

/// Training steps of several sizes: layers keep activations, with a larger temporary beside each.
fn epoch(stream: &Stream) {
    for mib in [23, 37, 19, 41, 29] {
        let alloc = |times: usize| stream.alloc::<u8>(times * (mib * MIB + 1000 * mib)).unwrap();
        let layer = |n: usize| (alloc(2 + n % 3), stream.alloc::<u8>(mib * KIB), alloc(1)).2;
        let mut activations: Vec<_> = (0..12).map(layer).collect();
        while let Some(_activation) = activations.pop() {
            drop((alloc(1), alloc(5)));
        }
    }
}

#[test]
fn an_epoch_that_repeats_makes_no_driver_call_from_its_second_time_on() {
    let rig = Rig::new();
    for (is_trimmed, is_blocked) in [(false, false), (true, false), (false, true)] {
        let pool = rig.pool();
        let weight = |n: usize| pool.stream().alloc::<u8>(n * 3 * MIB + 5).unwrap();
        let _weights = every_other((1..20).map(weight));
        if is_trimmed {
            pool.trim().unwrap();
        }
        let blocker = is_blocked.then(|| rig.block(pool.stream()));
        epoch(pool.stream());
        drop(blocker);
        let calls = calls_of(&pool, || epoch(pool.stream()));
        assert_eq!(calls, 0, "trimmed: {is_trimmed}, blocked: {is_blocked}");
        check(&pool);
    }
}

#[test]
fn memory_that_is_never_cut_another_way_stays_in_large_chunks() {
    let (_rig, pool) = Rig::with_pool();
    let load = || [(); 16].map(|()| pool.stream().alloc::<u8>(250 * MIB + 5).unwrap());
    (0..2).for_each(|_| drop(load()));
    assert!(pool.stats().driver_calls < 400, "granules would take over 4,000");
}

#[test]
fn a_step_that_repeats_settles_to_no_driver_calls() {
    let rig = Rig::new();
    for pool in
        [rig.pool(), rig.limited(810 * MIB), rig.builder().premap(500 * MIB).build().unwrap()]
    {
        let alloc = |mib: usize| pool.stream().alloc::<u8>(mib * MIB).unwrap();
        let step = || {
            let (a, b, c, small) =
                (alloc(200), alloc(300), alloc(300), pool.stream().alloc::<u8>(999));
            drop((a, c));
            drop((alloc(500), b, small));
        };
        (0..5).for_each(|_| step());
        let settled = pool.stats();
        (0..5).for_each(|_| step());
        assert_eq!(pool.stats().driver_calls, settled.driver_calls);
        assert!(settled.peak_held <= 900 * MIB, "{settled}");
    }
}

#[test]
fn a_shorter_block_reuses_a_window() {
    let (_rig, pool) = Rig::with(|builder| builder.max_chunk(2 * MIB));
    let [block, _wall] = stitched(&pool);
    drop(block);
    let reuse = || Stamped::new(pool.stream(), 90 * MIB + 5, 1).unwrap().verify();
    assert_eq!(calls_of(&pool, reuse), 0);
    check(&pool);
}

#[test]
fn a_window_of_a_thousand_pieces_is_found_again() {
    let (_rig, pool) = Rig::with_pool();
    let step = || {
        let _kept = every_other((0..2048).map(|_| pool.stream().alloc::<u8>(4 * MIB).unwrap()));
        pool.stream().alloc::<u8>(4 * GIB).unwrap();
        pool.stats().driver_calls
    };
    assert_eq!(step(), step());
}
