//! Memory that vectors give up is reused, with few driver calls.

use vmpool::{DeviceVec, Pool};

use crate::common::*;

#[test]
fn a_short_vector_gives_up_a_large_chunk() {
    let rig = Rig::new();
    for (len, has_max_capacity) in [(KIB, false), (5 * MIB, false), (KIB, true)] {
        let (pool, most) = (rig.pool(), len.next_multiple_of(GRANULE));
        let mut vec = match has_max_capacity {
            true => DeviceVec::with_max_capacity(pool.stream(), GIB).unwrap(),
            false => DeviceVec::with_capacity(pool.stream(), 256 * MIB).unwrap(),
        };
        vec.reserve(256 * MIB).and_then(|()| vec.resize(len, 7)).unwrap();
        let (address, blocker) = (vec.address(), rig.block(pool.stream()));
        vec.shrink_to_fit().unwrap();
        assert!(blocker.holds());
        drop(blocker);
        pool.stream().synchronize().and_then(|()| vec.shrink_to_fit()).unwrap();
        pool.trim().unwrap();
        assert_eq!((vec.address(), pool.stats().held), (address, most));
        vec.resize(len + 3 * MIB, 7).unwrap();
        assert_all(&vec, 7);
    }
}

#[test]
fn a_vector_does_not_keep_its_reservation() {
    let (_rig, pool) = Rig::with_limit(GIB);
    let reservation = pool.stream().reserve(900 * MIB).unwrap();
    let mut vec = DeviceVec::from_slice(reservation.stream(), &[7_u8]).unwrap();
    drop(reservation);
    assert_eq!(pool.stats().reserved, 0);
    pool.trim().unwrap();
    assert_eq!(pool.stats().held, 2 * MIB);
    vec.resize(3 * MIB, 7).unwrap();
    assert_all(&vec, 7);
    check(&pool);
}

/// Deals 4 GiB out to 256 vectors in 64 batches, and returns the driver calls that it took.
fn partition(pool: &Pool, weight: fn(usize) -> usize, maps_ahead: bool) -> u64 {
    let (mut random, calls) = (fastrand::Rng::with_seed(1), pool.stats().driver_calls);
    let mut parts = [(); 256].map(|()| DeviceVec::<u8>::new(pool.stream()));
    parts.iter_mut().filter(|_| !maps_ahead).for_each(|part| part.map_ahead(0));
    let total: usize = (0..256).map(weight).sum();
    for _ in 0..64 {
        for (index, part) in parts.iter_mut().enumerate() {
            let more = 64 * MIB * weight(index) / total * random.usize(90..=110) / 100;
            part.reserve(more).and_then(|()| part.set_len(part.len() + more)).unwrap();
        }
    }
    pool.stats().driver_calls - calls
}

#[test]
fn a_partition_that_repeats_grows_into_the_memory_of_its_first_run() {
    let rig = Rig::new();
    for weight in [|_| 1, |index| 10_000 / (8 + index * 77 % 256)] as [fn(usize) -> usize; 2] {
        let pool = rig.pool();
        let (first, held) = (partition(&pool, weight, false), pool.stats().held);
        let [second, third] = [(); 2].map(|()| partition(&pool, weight, false));
        assert!(second < first / 100 && third == 0, "{first}, {second} and {third} calls");
        assert!(pool.stats().peak_held <= held + held / 100);

        // How far the background thread gets in each run varies, by one growth of each vector.
        let later: u64 = (0..3).map(|_| partition(&pool, weight, true)).sum();
        assert!(later < first / 6, "{first} and then {later} calls");
        assert!(pool.stats().peak_held <= held + held / 36 + 256 * pool.granule());
        check(&pool);
    }
}

#[test]
fn small_vectors_take_little_of_what_larger_ones_have_left() {
    let (_rig, pool) = Rig::with_limit(256 * MIB);
    let filled = |len| {
        let mut vec = DeviceVec::new(pool.stream());
        vec.resize(len, 7_u8).map(|()| vec).unwrap()
    };
    drop([3 * MIB / 2; 64].map(filled));
    let _small = [100 * KIB; 64].map(filled);
    pool.stream().alloc::<u8>(230 * MIB).unwrap();
}

#[test]
fn sequences_that_come_and_go_hold_little_more_than_their_tokens() {
    const TOKEN: usize = 128 * KIB;
    let rig = Rig::new();
    let (pool, mut random) = (rig.pool(), fastrand::Rng::with_seed(1));
    let new = || DeviceVec::<u8>::with_max_capacity(pool.stream(), GIB).unwrap();
    let (mut batch, mut most) = ([(); 16].map(|()| new()), 0);
    for _ in 0..4000 {
        for cache in &mut batch {
            if cache.len() > 2000 * TOKEN && random.u32(..500) == 0 {
                *cache = new();
            }
            let more = TOKEN * if cache.is_empty() { random.usize(100..2000) } else { 1 };
            cache.reserve(more).and_then(|()| cache.set_len(cache.len() + more)).unwrap();
        }
        most = most.max(batch.iter().map(DeviceVec::len).sum());
        pool.stream().synchronize().unwrap();
    }
    let ratio = pool.stats().peak_held as f64 / most as f64;
    assert!(ratio < 1.15, "{ratio}");
    check(&pool);
}
