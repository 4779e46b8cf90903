//! Arenas: placement, reuse, limits, and order between streams.

use std::thread;

use vmpool::testing::Probe;
use vmpool::{Arena, DeviceSliceMut, ErrorKind};

use crate::common::*;

#[track_caller]
fn assert_disjoint<'a>(slices: impl IntoIterator<Item = &'a DeviceSliceMut<'a, u8>>) {
    let mut spans: Vec<_> = slices.into_iter().map(|it| (it.address(), it.len() as u64)).collect();
    spans.sort_unstable();
    assert!(spans.is_sorted_by(|a, b| a.0 + a.1 <= b.0), "two slices overlap");
}

/// From a byte to 8 MiB, most of them small.
fn some_size(random: &mut fastrand::Rng) -> usize {
    let bits = random.u32(0..=23).min(random.u32(0..=23));
    random.usize(1..=1 << bits)
}

#[test]
fn slices_of_any_size_and_alignment_keep_their_contents_across_rounds() {
    let (_rig, pool) = Rig::with_pool();
    let (mut arena, mut random) = (Arena::new(pool.stream()), fastrand::Rng::with_seed(1));
    for _ in 0..4 {
        let mut slices = Vec::new();
        for value in 0..=255 {
            let align = 1 << random.u32(0..=22).min(random.u32(0..=22));
            let mut slice = arena.alloc_aligned::<u8>(some_size(&mut random), align).unwrap();
            assert_eq!(slice.address() % align as u64, 0);
            slice.fill(value).unwrap();
            slices.push(slice);
        }
        assert_disjoint(&slices);
        slices.iter().zip(0..=255).for_each(|(slice, value)| assert_all(slice, value));
        arena.reset().unwrap();
        check(&pool);
    }
}

#[test]
fn slices_are_packed_as_tightly_as_their_alignment_allows() {
    let rig = Rig::new();
    let arena = Arena::new(rig.pool().stream());
    let first = arena.alloc::<u8>(1).unwrap().address();
    let offsets = [
        arena.alloc_aligned::<u8>(2, 1).unwrap().address(),
        arena.alloc_aligned::<u64>(1, 1).unwrap().address(),
        arena.alloc::<u8>(1).unwrap().address(),
    ];
    assert_eq!(offsets.map(|address| address - first), [1, 8, 256]);
}

#[test]
fn bad_requests_are_errors_and_empty_ones_hold_nothing() {
    let rig = Rig::new();
    let (pool, stranger) = (rig.pool(), rig.pool());
    let arena = Arena::new(pool.stream());
    for refused in [
        arena.alloc_aligned::<u32>(1, 0),
        arena.alloc_aligned(1, 3),
        arena.alloc(usize::MAX),
        arena.alloc_on(stranger.stream(), 1),
    ] {
        assert_fails(refused, ErrorKind::InvalidRequest);
    }
    assert!(arena.alloc::<u8>(isize::MAX as usize).unwrap_err().is_out_of_memory());
    assert_eq!(arena.alloc::<u8>(0).unwrap().to_vec().unwrap().len(), 0);
    assert_eq!(arena.alloc::<()>(5).unwrap().len(), 5);
    assert_eq!((arena.capacity(), pool.stats().held), (0, 0));
}

#[test]
fn threads_never_get_the_same_bytes() {
    let (_rig, pool) = Rig::with_pool();
    let streams = [pool.stream().clone(), pool.create_stream().unwrap()];
    let mut arena = Arena::new(pool.stream());
    for _ in 0..3 {
        let work = |seed: usize| {
            let mut random = fastrand::Rng::with_seed(seed as u64);
            let one = |_| arena.alloc_on::<u8>(&streams[seed % 2], random.usize(1..4 * KIB));
            (0..20_000).map(one).collect::<Result<Vec<_>, _>>().unwrap()
        };
        let slices = thread::scope(|scope| {
            [0, 1, 2, 3, 4, 5].map(|seed| scope.spawn(move || work(seed))).map(|it| it.join())
        });
        assert_disjoint(slices.iter().flatten().flatten());
        arena.reset().unwrap();
    }
}

#[test]
fn two_threads_that_take_turns_neither_overlap_nor_waste_much() {
    let rig = Rig::new();
    let arena = Arena::with_capacity(rig.pool().stream(), 64 * MIB).unwrap();
    let (mut slices, mut random) = (Vec::new(), fastrand::Rng::with_seed(5));
    let mut turn = || {
        let most = 1 << random.u32(12..17);
        slices.extend((0..10).map(|_| arena.alloc_aligned(random.usize(1..most), 1).unwrap()));
    };
    for _ in 0..200 {
        turn();
        on_new_thread(&mut turn);
    }
    assert_disjoint(&slices);
    let addresses = || slices.iter().map(DeviceSliceMut::address);
    let spread = (addresses().max().unwrap() - addresses().min().unwrap()) as usize;
    assert!(spread <= slices.iter().map(DeviceSliceMut::len).sum::<usize>() / 8 * 9);
}

#[test]
fn the_same_work_again_gets_the_same_addresses_and_makes_no_driver_call() {
    let (rig, probe) = (Rig::new(), Probe::new());
    let pool = rig.probed(&probe).build().unwrap();
    let streams = [pool.stream().clone(), pool.create_stream().unwrap()];
    let mut arena = Arena::new(pool.stream());
    let mut round = || {
        let mut random = fastrand::Rng::with_seed(2);
        let one = |n: usize| arena.alloc_on::<u8>(&streams[n % 2], some_size(&mut random));
        let addresses: Vec<_> = (0..2000).map(one).map(|it| it.unwrap().address()).collect();
        arena.reset().unwrap();
        addresses
    };
    let (first, calls) = (round(), probe.calls());
    assert!(round() == first && round() == first);
    assert_eq!(probe.calls(), calls);
}

#[test]
fn ever_larger_rounds_do_not_pile_up_segments() {
    let (_rig, pool) = Rig::with_limit(128 * MIB);
    let mut arena = Arena::new(pool.stream());
    for bytes in (8 * MIB..=128 * MIB).step_by(8 * MIB) {
        arena.alloc::<u8>(bytes).unwrap();
        assert_eq!(arena.capacity(), bytes);
        arena.reset().unwrap();
    }
}

#[test]
fn an_arena_can_fill_the_limit_and_leaves_nothing_stranded() {
    let (_rig, pool) = Rig::with_limit(70 * MIB);
    let arena = Arena::new(pool.stream());
    let count = (0..).take_while(|_| arena.alloc::<u8>(32 * KIB).is_ok()).count();
    assert!(count * 32 * KIB >= 69 * MIB, "{count}");
    assert_fails(arena.alloc::<u8>(32 * KIB), ErrorKind::Limit);
    drop(arena);
    pool.trim().unwrap();
    assert_eq!(pool.stats().held, 0);
}

#[test]
fn a_capacity_given_up_front_is_all_usable() {
    let (_rig, pool) = Rig::with_limit(4 * MIB);
    let arena = Arena::with_capacity(pool.stream(), 4 * MIB).unwrap();
    assert_eq!((0..).take_while(|_| arena.alloc::<u8>(KIB).is_ok()).count(), 4 * KIB);
}

#[test]
fn a_busy_stream_does_not_hold_back_another() {
    let (rig, pool) = Rig::with_pool();
    let (a, b) = (pool.stream(), &pool.create_stream().unwrap());
    for (busy, other) in [(a, b), (b, a)] {
        let mut arena = Arena::new(a);
        let blocker = rig.block(busy);
        for value in 0..2 {
            arena.alloc_on::<u8>(busy, KIB).unwrap().fill(9).unwrap();
            let mut slice = arena.alloc_on::<u8>(other, KIB).unwrap();
            slice.fill(value).unwrap();
            assert_all(&slice, value);
            arena.reset().unwrap();
        }
        assert!(blocker.holds());
    }
}

#[test]
fn a_reset_waits_on_the_gpu_for_a_stream_that_borrowed_a_slice() {
    let (rig, pool) = Rig::with_pool();
    let recorded = pool.create_stream().unwrap();
    let mut arena = Arena::new(pool.stream());
    let mut old = arena.alloc::<u8>(KIB).unwrap();
    let (address, blocker) = (old.address(), rig.block(&recorded));
    old.on(&recorded).unwrap().fill(0xAA).unwrap();
    arena.reset().unwrap();

    let mut new = arena.alloc::<u8>(KIB).unwrap();
    new.fill(0xBB).unwrap();
    assert!(new.address() == address && blocker.holds());
    recorded.synchronize().unwrap();
    assert_all(&new, 0xBB);
}

#[test]
fn a_dropped_arena_is_not_reused_under_any_streams_work() {
    let rig = Rig::new();
    for (is_lent, is_reserved) in [(true, false), (false, false), (true, true), (false, true)] {
        let pool = rig.limited(2 * MIB);
        let other = pool.create_stream().unwrap();
        let reservation = is_reserved.then(|| pool.stream().reserve(2 * MIB).unwrap());
        let arena = Arena::new(reservation.as_ref().map_or(pool.stream(), |it| it.stream()));
        let owner = if is_lent { pool.stream() } else { &other };
        let mut slice = arena.alloc_on::<u8>(owner, 2 * MIB).unwrap();
        let blocker = rig.block(&other);
        slice.on(&other).unwrap().fill(0xAA).unwrap();
        drop((arena, reservation));
        assert!(blocker.holds());

        let mut next = pool.stream().alloc::<u8>(2 * MIB).unwrap();
        next.fill(0xBB).unwrap();
        other.synchronize().unwrap();
        assert_all(&next, 0xBB);
    }
}

#[test]
fn a_stream_that_sits_out_a_round_gives_its_segments_back() {
    let (_rig, pool) = Rig::with_limit(16 * MIB);
    let mut arena = Arena::new(pool.stream());
    for _ in 0..20 {
        arena.alloc_on::<u8>(&pool.create_stream().unwrap(), 8 * MIB).unwrap();
        arena.reset().unwrap();
        assert_eq!(arena.capacity(), 8 * MIB);
    }
}

#[test]
fn any_driver_call_may_fail_and_the_next_try_succeeds() {
    let rig = Rig::new();
    let calls = each_call(|probe, n| {
        let pool = rig.probed(probe).build().unwrap();
        let other = pool.create_stream().unwrap();
        let mut arena = Arena::new(pool.stream());
        let mut round = || {
            let mut from = arena.alloc::<u8>(KIB)?;
            from.fill(7)?;
            let mut to = arena.alloc_on::<u8>(&other, 3 * MIB)?;
            to.slice_mut(..KIB)?.copy_from(&from)?;
            assert_eq!(to.get(KIB - 1)?, 7);
            arena.reset()
        };
        fails(probe, n, &mut round);
        round().unwrap();
        check(&pool);
    });
    assert!(calls > 10);
}

#[test]
fn slices_can_start_as_zeros_or_as_a_copy() {
    let rig = Rig::new();
    let mut arena = Arena::new(rig.pool().stream());
    assert_eq!(arena.alloc_from(&[1_u32, 2, 3]).unwrap().to_vec().unwrap(), [1, 2, 3]);
    arena.reset().unwrap();
    assert_eq!(arena.alloc_zeros::<u32>(3).unwrap().to_vec().unwrap(), [0; 3]);
}
