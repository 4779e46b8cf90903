//! What a trim costs the work that follows it.

use vmpool::{Pool, Stream};

use crate::common::*;

/// A training step whose activations are multiples of `unit`. Returns the most that was live.
fn step(stream: &Stream, unit: usize) -> usize {
    let alloc = |times: usize| stream.alloc::<u8>(times * unit).unwrap();
    let layer = |n: usize| (alloc(2 + n % 3), alloc(1 + n % 2 * 3)).1;
    let mut activations: Vec<_> = (0..40).map(layer).collect();
    let peak = activations.iter().map(|it| it.len()).sum::<usize>() + 6 * unit;
    while let Some(_activation) = activations.pop() {
        drop((alloc(1), alloc(5)));
    }
    peak
}

/// Ten steps of different sizes, with `between` after each. Returns the driver calls that they
/// took, and the most that was live.
fn epoch(pool: &Pool, seed: u64, between: impl Fn()) -> (usize, usize) {
    let (mut random, calls) = (fastrand::Rng::with_seed(seed), pool.stats().driver_calls);
    let steps = (0..10).map(|_| (step(pool.stream(), random.usize(24 * MIB..40 * MIB)), between()));
    let peak = steps.map(|(peak, ())| peak).max().unwrap();
    check(pool);
    ((pool.stats().driver_calls - calls) as usize, peak)
}

/// The calls that create and map `bytes` as granules.
fn calls_for_granules(pool: &Pool, bytes: usize) -> usize {
    2 * bytes / pool.granule()
}

#[test]
fn steps_that_each_end_in_a_trim_do_not_pay_for_granules() {
    let (_rig, pool) = Rig::with_pool();
    let (_, peak) = epoch(&pool, 1, || ());
    for limit in [usize::MAX, peak + peak / 20] {
        pool.set_limit(limit).unwrap();
        pool.trim().unwrap();
        let (calls, _) = epoch(&pool, 1, || assert!(pool.trim().unwrap() > peak / 2));
        // Chunks of one granule would also take as many calls again to release.
        assert!(calls / 10 < calls_for_granules(&pool, peak) / 3, "{calls} calls");
    }
}

#[test]
fn the_epoch_after_a_trim_is_cheaper_than_granules_and_the_next_is_free() {
    let rig = Rig::new();
    for seed in 1..4 {
        let pool = rig.pool();
        epoch(&pool, seed, || ());
        pool.trim().unwrap();
        pool.reset_peak();
        let (calls, peak) = epoch(&pool, seed, || ());
        assert!(calls < calls_for_granules(&pool, peak), "{calls} calls");
        assert_eq!(epoch(&pool, seed, || ()).0, 0);
        assert!(pool.stats().peak_held < peak + peak / 50, "{}", pool.stats());
    }
}

#[test]
fn smaller_work_after_a_trim_does_not_grow_back_to_the_earlier_peak() {
    let (_rig, pool) = Rig::with_pool();
    pool.stream().alloc::<u8>(16 * GIB).unwrap();
    pool.trim().unwrap();
    pool.reset_peak();
    let (_, peak) = epoch(&pool, 1, || ());
    assert!(pool.stats().peak_held < peak + peak / 6, "{}", pool.stats());
}

#[test]
fn sizes_that_never_repeat_settle_after_a_trim_too() {
    let (_rig, pool) = Rig::with_pool();
    pool.trim().unwrap();
    let calls: Vec<_> = (0..60).map(|seed| epoch(&pool, seed, || ()).0).collect();
    assert!(calls[50..].iter().sum::<usize>() < calls[0], "{calls:?}");
}
