//! Patterns of real programs that cut memory up, and what the pool may hold and call for each.

use vmpool::{DeviceBuffer, Pool, Stream};

use crate::common::*;

fn alloc(stream: &Stream, len: usize) -> DeviceBuffer<u8> {
    stream.alloc(len).unwrap()
}

/// Quantises a model: each layer leaves a medium block beside a large one. The large ones go, and
/// one as large as all of them comes.
fn quantise(pool: &Pool, layers: usize, weight: usize, scale: usize) {
    let layer = |_| (alloc(pool.stream(), weight), alloc(pool.stream(), scale));
    let (weights, _scales): (Vec<_>, Vec<_>) = (0..layers).map(layer).unzip();
    drop(weights);
    alloc(pool.stream(), layers * weight);
    check(pool);
}

#[test]
fn medium_blocks_that_outlive_large_neighbours_pin_few_granules() {
    let (rig, layers) = (Rig::new(), 200);
    let sizes = [(4096, 300), (5837, 300), (3072, 260), (8192, 600), (11571, 1024)];
    for (weight, scale) in sizes.map(|(weight, scale)| (weight * KIB, scale * KIB)) {
        // Side by side with the weights, each scale would pin a granule of 2 MiB.
        let pool = rig.limited(layers * (weight + 2 * scale) + 8 * MIB);
        (0..2).for_each(|_| quantise(&pool, layers, weight, scale));
        pool.trim().unwrap();
        alloc(pool.stream(), layers * weight);
        quantise(&pool, layers, weight, scale);
    }
}

#[test]
fn the_holes_for_medium_blocks_cost_no_memory_once_they_are_filled() {
    let rig = Rig::new();
    for sizes in [&[700 * KIB][..], &[4 * MIB, 700 * KIB]] {
        let pool = rig.pool();
        let sizes = sizes.iter().cycle().take(400);
        let _blocks: Vec<_> = sizes.map(|&len| alloc(pool.stream(), len)).collect();
        assert!(pool.stats().held < pool.stats().live + 6 * MIB, "{}", pool.stats());
    }
}

/// Steps that each have one huge block of a new size, made while the last step's medium result is
/// alive. Returns the driver calls that they took.
fn logits(pool: &Pool, largest: usize, seed: u64) -> u64 {
    let (mut random, calls) = (fastrand::Rng::with_seed(seed), pool.stats().driver_calls);
    let mut _result;
    for _ in 0..300 {
        let _logits = alloc(pool.stream(), random.usize(largest / 8..largest));
        _result = alloc(pool.stream(), random.usize(2 * MIB..64 * MIB));
    }
    check(pool);
    pool.stats().driver_calls - calls
}

#[test]
fn huge_blocks_of_ever_new_sizes_settle_beside_medium_survivors() {
    let rig = Rig::new();
    for (largest, seed) in [(6 * GIB, 1), (3 * GIB, 2)] {
        for (limit, is_trimmed) in
            [(40 * GIB, false), (40 * GIB, true), (largest + 156 * MIB, false)]
        {
            let pool = rig.limited(limit);
            if is_trimmed {
                pool.trim().unwrap();
            }
            logits(&pool, largest, seed);
            let calls = logits(&pool, largest, seed);
            assert!(calls < 15_000, "{calls} calls under a limit of {limit}");
            assert!(pool.stats().peak_held < largest + largest / 8, "{}", pool.stats());
        }
    }
}

/// Side streams take turns to fetch a layer's weights, while the pool's own computes with large
/// activations. That one is behind the host for the first `busy_layers`. Returns the peak held.
fn prefetch(rig: &Rig, streams: usize, busy_layers: usize) -> usize {
    let pool = rig.pool();
    let side: Vec<_> = (0..streams).map(|_| pool.create_stream().unwrap()).collect();
    let mut blockers = (0..busy_layers).map(|_| rig.block(pool.stream()));
    for _ in 0..10 {
        let (mut random, mut fetched) = (fastrand::Rng::with_seed(1), Vec::new());
        for stream in side.iter().cycle().take(64) {
            fetched.push([48, 48, 48, 48, 130, 130, 130].map(|mib| alloc(stream, mib * MIB)));
            let blocker = blockers.next();
            for _ in 0..4 {
                let mut size = || [96, 192, 192, 520, 768][random.usize(..5)] * MIB;
                drop([(); 5].map(|()| alloc(pool.stream(), size())));
            }
            if fetched.len() > 2 {
                fetched.remove(0).iter().for_each(|it| it.record_use(pool.stream()).unwrap());
            }
            drop(blocker);
            pool.stream().synchronize().unwrap();
        }
    }
    check(&pool);
    pool.stats().peak_held
}

#[test]
fn streams_that_take_turns_to_prefetch_hold_what_one_would() {
    let rig = Rig::new();
    let on_one = prefetch(&rig, 1, 0);
    for busy_layers in [0, 3, 200] {
        let held = prefetch(&rig, 8, busy_layers);
        assert!(held < on_one + on_one / 7, "{held} against {on_one}, with {busy_layers} busy");
    }
}

#[test]
fn each_of_many_equal_blocks_finds_its_own_window_again() {
    let (_rig, pool) = Rig::with_pool();
    let pass = || {
        let _kept = every_other((0..2000).map(|_| alloc(pool.stream(), 4 * MIB)));
        let stitched: Vec<_> = (0..250).map(|_| alloc(pool.stream(), 16 * MIB)).collect();
        (pool.stats().driver_calls, stitched.iter().map(|it| it.address()).collect::<Vec<_>>())
    };
    assert_eq!(pass(), pass());
}
