//! The pool leaves other libraries room to start: after it has run out, and before it overflows.

use std::sync::mpsc;

use vmpool::testing::HostCard;
use vmpool::{DeviceBuffer, DeviceVec, Pool};

use crate::common::*;

/// What cuBLAS, cuDNN, cuFFT and cuSOLVER need together.
const ENOUGH: usize = 435 * MIB;

/// Another pool takes all of the card but 2 GiB.
fn ballast(rig: &Rig) -> DeviceBuffer<u8> {
    rig.pool().stream().alloc(rig.free() - 2 * GIB).unwrap()
}

fn fill(pool: &Pool, size: usize) -> Vec<DeviceBuffer<u8>> {
    std::iter::from_fn(|| pool.stream().alloc(size).ok()).collect()
}

#[test]
fn frees_after_an_error_make_room_and_the_rest_stays_cached() {
    for size in [200 * KIB, 23 * MIB] {
        let (rig, pool) = Rig::with_pool();
        let _ballast = ballast(&rig);
        drop(fill(&pool, size));
        eventually(|| rig.free() >= ENOUGH);
        assert!(pool.stats().held > GIB + 400 * MIB, "{}", pool.stats());
        check(&pool);
    }
}

#[test]
fn a_dropped_vector_makes_room_too() {
    let (rig, pool) = Rig::with_pool();
    let _ballast = ballast(&rig);
    let mut vec = DeviceVec::<u8>::new(pool.stream());
    while vec.reserve_exact(vec.capacity() + 64 * MIB).is_ok() {}
    drop(vec);
    eventually(|| rig.free() >= ENOUGH);
}

#[test]
fn room_is_made_once_queued_work_allows_with_no_further_call() {
    let (rig, pool) = Rig::with_pool();
    let _ballast = ballast(&rig);
    let blocks = fill(&pool, 23 * MIB);
    let blocker = rig.block(pool.stream());
    drop(blocks);
    assert!(blocker.holds() && rig.free() < ENOUGH);
    drop(blocker);
    eventually(|| rig.free() >= ENOUGH);
}

#[test]
fn steps_on_a_full_card_pay_for_an_error_once() {
    let (rig, pool) = Rig::with_pool();
    let _ballast = ballast(&rig);
    let count = fill(&pool, 32 * MIB).len();
    eventually(|| rig.free() >= ENOUGH);
    let step =
        || drop(Vec::from_iter((0..count).map(|_| pool.stream().alloc::<u8>(32 * MIB).unwrap())));
    step();
    assert_eq!(calls_of(&pool, || (0..3).for_each(|_| step())), 0);
}

#[test]
fn steps_that_free_too_little_stop_paying() {
    let (rig, pool) = Rig::with_pool();
    let _ballast = ballast(&rig);
    let mut blocks = fill(&pool, 32 * MIB);
    let mut steps = || {
        for _ in 0..100 {
            blocks.pop();
            blocks.push(pool.stream().alloc(32 * MIB).unwrap());
        }
    };
    steps();
    assert_eq!(calls_of(&pool, steps), 0);
}

#[test]
fn overflow_leaves_room_unless_nothing_else_would_do() {
    let rig = Rig::new();
    let pool = rig.builder().overflow(256 * MIB).build().unwrap();
    let _ballast = ballast(&rig);
    let _spike = pool.stream().alloc::<u8>(GIB + 640 * MIB).unwrap();
    assert!(pool.stats().overflow > 0 && rig.free() >= ENOUGH);
    let overflow = pool.stats().overflow;
    let _dedicated = pool.stream().alloc_dedicated::<u8>(64 * MIB).unwrap();
    let _past_the_bound = pool.stream().alloc::<u8>(300 * MIB).unwrap();
    assert_eq!(pool.stats().overflow, overflow);
}

#[test]
fn a_premap_and_a_callback_may_have_the_room_that_overflow_leaves() {
    let builder = || Pool::builder().host(HostCard::new(GIB)).overflow(GRANULE);
    assert_eq!(builder().premap(960 * MIB).build().unwrap().stats().held, 960 * MIB);

    let pool = builder().build().unwrap();
    let (_full, stream) = (pool.stream().alloc::<u8>(896 * MIB).unwrap(), pool.stream().clone());
    let (sender, outcomes) = mpsc::channel();
    let _hook =
        pool.on_out_of_memory(move |_| sender.send(stream.alloc::<u8>(8 * MIB).is_ok()).is_err());
    assert!(pool.stream().alloc::<u8>(500 * MIB).is_err());
    assert_eq!(outcomes.try_recv(), Ok(true));
}
