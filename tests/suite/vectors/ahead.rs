//! Memory that is mapped in the background, before a vector grows into it.

use vmpool::testing::{HostCard, Probe};
use vmpool::{DeviceVec, Pool, Sleep, Stream};

use crate::common::*;

fn with_lead(pool: &Pool, lead: usize) -> DeviceVec<u8> {
    let mut vec = DeviceVec::with_max_capacity(pool.stream(), GIB).unwrap();
    vec.map_ahead(lead);
    vec
}

/// Returns once the background thread has worked on every request so far. It serves all pools in
/// turn, so it has done that when it has served a new request of another pool.
fn let_the_thread_catch_up() {
    let witness = host_pool(HostCard::new(GIB));
    let _last = with_lead(&witness, 4 * MIB);
    eventually(|| witness.stats().cached == 4 * MIB);
}

#[test]
fn steady_growth_makes_no_driver_call_of_its_own() {
    let (_rig, pool) = Rig::with_pool();
    let mut vec = with_lead(&pool, MIB);
    // Up to a size at which `reserve` would otherwise add spare capacity of its own.
    for mib in 1..100_usize {
        let mapped = mib.next_multiple_of(2) * MIB;
        eventually(|| pool.stats().live + pool.stats().cached == mapped);
        let calls = pool.stats().driver_calls;
        vec.reserve(MIB).and_then(|()| vec.set_len(mib * MIB)).unwrap();
        assert_eq!(vec.capacity(), mapped);
        // After an even step, the calls are the background thread's, for the next granule.
        assert!(mib % 2 == 0 || pool.stats().driver_calls == calls, "at {mib} MiB");
    }
    check(&pool);
}

fn append(vec: &mut DeviceVec<u8>, bytes: usize) {
    vec.reserve(bytes).and_then(|()| vec.set_len(vec.len() + bytes)).unwrap();
}

/// A vector whose last small append has left it no room for another.
fn steady(stream: &Stream, mib: usize) -> DeviceVec<u8> {
    let mut vec = DeviceVec::with_max_capacity(stream, GIB).unwrap();
    (0..8 * mib).for_each(|_| append(&mut vec, 128 * KIB));
    assert_eq!(vec.capacity(), vec.len());
    vec
}

#[test]
fn small_appends_are_mapped_ahead_unasked() {
    let (_rig, pool) = Rig::with_pool();
    let mut vec = steady(pool.stream(), 8);
    // Far enough that a growth is several granules.
    while vec.len() < 300 * MIB {
        eventually(|| pool.stats().cached > 0);
        let (held, ahead) = (pool.stats().held, pool.stats().cached);
        assert!(ahead <= (vec.len() / 36).max(2 * MIB), "{ahead} for {}", vec.len());
        append(&mut vec, 128 * KIB);
        assert_eq!(vec.capacity(), held);
        (1..ahead / (128 * KIB)).for_each(|_| append(&mut vec, 128 * KIB));
    }
    check(&pool);
}

#[test]
fn the_first_growth_after_a_prompt_is_mapped_ahead() {
    let (_rig, pool) = Rig::with_pool();
    let mut vec = DeviceVec::with_max_capacity(pool.stream(), GIB).unwrap();
    append(&mut vec, 21 * MIB);
    (0..2).for_each(|_| append(&mut vec, 128 * KIB));
    eventually(|| pool.stats().cached == 2 * MIB);
    assert_eq!(vec.capacity(), 22 * MIB);
}

#[test]
fn nothing_is_mapped_ahead_for_large_steps_or_a_known_size_or_once_it_is_turned_off_or_trimmed() {
    let (_rig, pool) = Rig::with_pool();
    let _trimmed = steady(pool.stream(), 8);
    pool.trim().unwrap();
    let (mut large, mut off) = (DeviceVec::new(pool.stream()), with_lead(&pool, 0));
    (0..8).for_each(|_| append(&mut large, 8 * MIB));
    (0..64).for_each(|_| append(&mut off, 128 * KIB));
    let mut sized = DeviceVec::with_capacity(pool.stream(), 2 * MIB).unwrap();
    (0..16).for_each(|_| append(&mut sized, 128 * KIB));
    let_the_thread_catch_up();
    assert_eq!(pool.stats().held, 82 * MIB);
}

#[test]
fn an_ordinary_miss_leaves_what_is_mapped_ahead() {
    let (_rig, pool) = Rig::with_pool();
    let _vec = with_lead(&pool, 32 * MIB);
    eventually(|| pool.stats().cached == 32 * MIB);
    pool.stream().synchronize().unwrap();
    let _block = pool.stream().alloc::<u8>(16 * MIB).unwrap();
    assert_eq!(pool.stats().cached, 32 * MIB);
}

#[test]
fn steady_growth_uses_what_others_have_given_up() {
    let rig = Rig::new();
    for is_vector in [false, true] {
        let pool = rig.pool();
        let (mut vec, other) = (steady(pool.stream(), 8), pool.create_stream().unwrap());
        match is_vector {
            true => _ = DeviceVec::<u8>::with_capacity(&other, 256 * MIB).unwrap(),
            false => _ = other.alloc::<u8>(256 * MIB).unwrap(),
        }
        while vec.len() < 200 * MIB {
            append(&mut vec, MIB);
            let_the_thread_catch_up();
        }
        assert!(pool.stats().peak_held < 300 * MIB, "{}", pool.stats());
        check(&pool);
    }
}

#[test]
fn what_is_mapped_ahead_stays_under_the_limit_and_is_given_up_in_a_shortage() {
    let (_rig, pool) = Rig::with_limit(16 * MIB);
    let mut vec = with_lead(&pool, usize::MAX);
    vec.resize(MIB, 1).unwrap();
    eventually(|| pool.stats().cached == 14 * MIB);
    Stamped::new(pool.stream(), 14 * MIB, 1).unwrap().verify();
    assert_eq!((pool.stats().live, pool.stats().peak_held), (2 * MIB, 16 * MIB));
    assert_all(&vec, 1);
}

#[test]
fn new_memory_is_given_up_with_no_wait_for_the_vectors_stream() {
    let rig = Rig::new();
    for head_start in [0, 2, 4, 16] {
        let pool = rig.limited(16 * MIB);
        let (other, blocker) = (pool.create_stream().unwrap(), rig.block(pool.stream()));
        let _vec = with_lead(&pool, usize::MAX);
        eventually(|| pool.stats().cached >= head_start * MIB);
        other.try_alloc::<u8>(16 * MIB).unwrap();
        assert!(blocker.holds());
    }
}

#[test]
fn memory_that_queued_work_still_uses_is_not_given_up_early() {
    let (rig, pool) = Rig::with(|builder| builder.limit(16 * MIB).max_chunk(2 * MIB));
    let (other, _blocker) = (pool.create_stream().unwrap(), rig.block(pool.stream()));
    drop(pool.stream().alloc::<u8>(16 * MIB).unwrap());
    let _vec = with_lead(&pool, 2 * MIB);
    let_the_thread_catch_up();
    assert!(other.try_alloc::<u8>(16 * MIB).is_err_and(|error| error.is_out_of_memory()));
}

#[test]
fn a_lead_comes_back_after_a_trim() {
    let (_rig, pool) = Rig::with_limit(16 * MIB);
    let mut vec = with_lead(&pool, usize::MAX);
    eventually(|| pool.stats().cached == 16 * MIB);
    pool.trim().unwrap();
    assert_eq!(pool.stats().held, 0);
    append(&mut vec, MIB);
    eventually(|| pool.stats().cached == 14 * MIB);
}

#[test]
fn a_vector_can_do_anything_while_the_thread_is_at_work() {
    let (rig, probe) = (Rig::new(), Probe::new());
    let pool = rig.probed(&probe).limit(64 * MIB).build().unwrap();
    for round in 0..20 {
        let mut vec = DeviceVec::new(&pool.create_stream().unwrap());
        vec.map_ahead(40 * MIB);
        for _ in 0..3 {
            vec.reserve(3 * MIB).and_then(|()| vec.set_len(vec.len() + 3 * MIB)).unwrap();
        }
        vec.set(0, 1_u8).unwrap();
        let fork = vec.fork().unwrap();
        vec.set(0, 2).unwrap();
        vec.reserve(MIB).unwrap();
        match round % 4 {
            0 => vec.set_len(1).and_then(|()| vec.shrink_to_fit()).unwrap(),
            1 => _ = pool.trim().unwrap(),
            2 => _ = pool.stream().alloc::<u8>(40 * MIB).unwrap(),
            _ => sleep_and_wake(&pool, Sleep::KeepContents).unwrap(),
        }
        assert_eq!((vec.get(0).unwrap(), fork.get(0).unwrap()), (2, 1));
        drop((vec, fork));
        check(&pool);
    }
    drop(pool);
    assert_eq!(probe.open_handles(), 0);
}

#[test]
fn a_driver_fault_in_the_background_loses_nothing() {
    let rig = Rig::new();
    each_call(|probe, n| {
        let pool = rig.probed(probe).build().unwrap();
        let mut vec = with_lead(&pool, 0);
        vec.resize(2 * MIB, 1).unwrap();
        probe.fail_nth(n);
        vec.map_ahead(4 * MIB);
        eventually(|| probe.failures() > 0 || pool.stats().cached == 4 * MIB);
        vec.map_ahead(0);
        probe.heal();
        vec.resize(6 * MIB, 1).unwrap();
        assert_all(&vec, 1);
        check(&pool);
    });
}
