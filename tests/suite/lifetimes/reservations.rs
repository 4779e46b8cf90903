//! Reservations: admitted work cannot run out, whatever the pool's other users do.

use vmpool::{Arena, DeviceBuffer, DeviceVec, ErrorKind, Pool, Reservation};

use crate::common::*;

/// Takes all that the pool has left, down to the last 256 bytes.
fn exhaust(pool: &Pool) -> Vec<DeviceBuffer<u8>> {
    let stream = pool.create_stream().unwrap();
    let all_of = |bytes| std::iter::repeat(bytes).map_while(|bytes| stream.alloc(bytes).ok());
    [16 * MIB, MIB, 32 * KIB, 256].into_iter().flat_map(all_of).collect()
}

/// A reservation in a pool that has nothing else to give.
fn under_pressure(rig: &Rig, bytes: usize) -> (Pool, Reservation, Vec<DeviceBuffer<u8>>) {
    let pool = rig.limited(2 * bytes);
    let reservation = pool.stream().reserve(bytes).unwrap();
    let others = exhaust(&pool);
    assert_eq!(others.iter().map(DeviceBuffer::len).sum::<usize>(), bytes);
    (pool, reservation, others)
}

#[test]
fn neither_other_users_nor_a_trim_can_take_a_reservation() {
    let rig = Rig::new();
    let (pool, reservation, _others) = under_pressure(&rig, 64 * MIB);
    assert_fails(pool.stream().alloc::<u8>(1), ErrorKind::Limit);
    assert_fails(pool.stream().reserve(1), ErrorKind::Limit);
    assert_eq!((pool.trim().unwrap(), pool.stats().reserved), (0, 64 * MIB));
    Stamped::new(reservation.stream(), 64 * MIB, 1).unwrap().verify();
    check(&pool);
}

#[test]
fn a_reservation_cannot_be_overdrawn_even_in_an_empty_pool() {
    let rig = Rig::new();
    let reservation = rig.pool().stream().reserve(1000).unwrap();
    let _block = reservation.stream().alloc::<u8>(257).unwrap();
    assert_eq!((reservation.size(), reservation.remaining()), (1024, 512));
    let error = reservation.stream().alloc::<u8>(513).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ReservationSpent);
    assert_eq!(reservation.remaining(), 512);
}

#[test]
fn a_reservation_that_cannot_be_had_fails_at_once_and_holds_nothing() {
    let (_rig, pool) = Rig::with_limit(64 * MIB);
    let kind = |bytes| pool.stream().reserve(bytes).unwrap_err().kind();
    assert_eq!([kind(65 * MIB), kind(usize::MAX)], [ErrorKind::Limit, ErrorKind::InvalidRequest]);
    assert_eq!(pool.stream().reserve(0).unwrap().remaining(), 0);
    assert_eq!(pool.stats().held, 0);
}

#[test]
fn mixed_sizes_can_spend_every_byte_again_and_again() {
    let rig = Rig::new();
    let (pool, reservation, _others) = under_pressure(&rig, 64 * MIB);
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..5 {
        let mut blocks = Vec::new();
        while reservation.remaining() > 0 {
            let most = 1 << random.u32(0..23);
            let bytes = random.usize(1..=most).min(reservation.remaining());
            blocks.push(Stamped::new(reservation.stream(), bytes, blocks.len()).unwrap());
        }
        blocks.iter().for_each(Stamped::verify);
        random.shuffle(&mut blocks);
        drop(blocks);
        assert_eq!(reservation.remaining(), 64 * MIB);
        check(&pool);
    }
}

#[test]
fn a_checkerboard_inside_a_reservation_needs_nothing_from_outside() {
    let rig = Rig::new();
    for bytes in [2 * MIB, 4 * MIB, 20 * MIB] {
        let (_pool, reservation, _others) = under_pressure(&rig, 160 * MIB);
        let _blocks = checkerboard(reservation.stream(), bytes, 160 * MIB / bytes);
        assert_eq!(reservation.remaining(), 0);
    }
}

/// A chunk cannot be split under queued work, so this takes chunks of one granule.
#[test]
fn a_checkerboard_made_while_its_stream_is_busy_needs_nothing_from_outside() {
    let (rig, pool) = Rig::with(|builder| builder.limit(160 * MIB).max_chunk(2 * MIB));
    let reservation = pool.stream().reserve(160 * MIB).unwrap();
    let _blocker = rig.block(pool.stream());
    checkerboard(reservation.stream(), 4 * MIB, 40);
}

#[test]
fn fragments_under_a_granule_make_a_block_draw_on_the_rest_of_the_pool() {
    let rig = Rig::new();
    let (pool, reservation, others) = under_pressure(&rig, 8 * MIB);
    let _kept = every_other((0..16).map(|_| reservation.stream().alloc::<u8>(MIB / 2).unwrap()));
    assert_fails(reservation.stream().alloc::<u8>(4 * MIB), ErrorKind::Limit);
    drop(others);
    let _block = reservation.stream().alloc::<u8>(4 * MIB).unwrap();
    assert_eq!(reservation.remaining(), 0);
    check(&pool);
}

#[test]
fn a_free_on_another_thread_credits_the_reservation_that_paid() {
    let (_rig, pool) = Rig::with_pool();
    let [payer, bystander] = [(); 2].map(|()| pool.stream().reserve(8 * MIB).unwrap());
    let blocks = [KIB, 4 * MIB].map(|bytes| payer.stream().alloc::<u8>(bytes).unwrap());
    let _stays = bystander.stream().alloc::<u8>(MIB).unwrap();
    assert_eq!(payer.remaining(), 4 * MIB - KIB);
    on_new_thread(|| drop(blocks));
    assert_eq!((payer.remaining(), bystander.remaining()), (8 * MIB, 7 * MIB));
}

#[test]
fn a_block_that_another_stream_used_is_reused_after_that_work() {
    let rig = Rig::new();
    let (pool, reservation, _others) = under_pressure(&rig, 4 * MIB);
    let recorded = pool.create_stream().unwrap();
    let mut old = reservation.stream().alloc::<u8>(4 * MIB).unwrap();
    let blocker = rig.block(&recorded);
    old.on(&recorded).unwrap().fill(0xAA).unwrap();
    drop(old);
    let mut new = reservation.stream().alloc::<u8>(4 * MIB).unwrap();
    new.fill(0xBB).unwrap();
    assert!(blocker.holds());
    recorded.synchronize().unwrap();
    assert_all(&new, 0xBB);
}

#[test]
fn what_a_reservation_drew_from_the_pool_goes_back_when_others_need_it() {
    let (rig, pool) = Rig::with_limit(32 * MIB);
    let reservation = pool.stream().reserve(8 * MIB).unwrap();
    let recorded = pool.create_stream().unwrap();
    let _blocker = rig.block(&recorded);
    for _ in 0..4 {
        reservation.stream().alloc::<u8>(8 * MIB).unwrap().record_use(&recorded).unwrap();
    }
    let others = exhaust(&pool);
    assert_eq!(others.iter().map(DeviceBuffer::len).sum::<usize>(), 24 * MIB);
    Stamped::new(reservation.stream(), 8 * MIB, 1).unwrap().verify();
    check(&pool);
}

#[test]
fn a_vector_is_charged_its_capacity() {
    let rig = Rig::new();
    let (_pool, reservation, _others) = under_pressure(&rig, 32 * MIB);
    let mut vec = DeviceVec::<u8>::new(reservation.stream());
    for len in [KIB, MIB, 3 * MIB, 8 * MIB] {
        vec.resize(len, 5).unwrap();
        assert_eq!(reservation.remaining(), 32 * MIB - vec.capacity());
    }
    assert_fails(vec.resize(33 * MIB, 6), ErrorKind::ReservationSpent);
    assert_all(&vec, 5);
    drop(vec);
    assert_eq!(reservation.remaining(), 32 * MIB);
}

#[test]
fn a_vector_can_grow_into_all_of_it_and_what_it_gives_up_stays_there() {
    let rig = Rig::new();
    let (pool, reservation, _others) = under_pressure(&rig, 32 * MIB);
    let stream = reservation.stream();
    for mut vec in [DeviceVec::new(stream), DeviceVec::with_max_capacity(stream, 99 * MIB).unwrap()]
    {
        vec.resize(2 * MIB, 5).unwrap();
        let address = vec.address();
        (3..=32).for_each(|mib| vec.resize(mib * MIB, 5).unwrap());
        assert_eq!((vec.address(), reservation.remaining()), (address, 0));
        assert_fails(vec.push(5), ErrorKind::ReservationSpent);
        vec.truncate(8 * MIB);
        vec.shrink_to_fit().unwrap();
        let mut fork = vec.fork().unwrap();
        assert_eq!(reservation.remaining(), 24 * MIB);
        fork.set(0, 6).unwrap();
        assert_fails(pool.stream().alloc::<u8>(1), ErrorKind::Limit);
        Stamped::new(stream, 22 * MIB, 1).unwrap().verify();
        assert_all(&vec, 5);
        drop((vec, fork));
        assert_eq!((pool.trim().unwrap(), reservation.remaining()), (0, 32 * MIB));
        assert_eq!(pool.stats().reserved, 32 * MIB);
        check(&pool);
    }
}

#[test]
fn vectors_of_a_known_size_are_charged_no_whole_granules() {
    let rig = Rig::new();
    let (_pool, reservation, _others) = under_pressure(&rig, 6 * MIB);
    let new = |()| DeviceVec::<u8>::with_capacity(reservation.stream(), 3 * MIB).unwrap();
    let both = [(); 2].map(new);
    assert_eq!(reservation.remaining(), 0);
    drop(both);
    let mut grown = DeviceVec::<u8>::with_capacity(reservation.stream(), MIB).unwrap();
    grown.reserve_exact(5 * MIB / 2).unwrap();
    assert_eq!(reservation.remaining(), 7 * MIB / 2);
}

#[test]
fn an_arena_is_charged_for_every_stream_and_can_spend_it_all() {
    let rig = Rig::new();
    let (pool, reservation, _others) = under_pressure(&rig, 10 * MIB);
    let (arena, other) = (Arena::new(reservation.stream()), pool.create_stream().unwrap());
    arena.alloc_on::<u8>(&other, 3 * MIB).unwrap();
    assert_eq!(reservation.remaining(), 7 * MIB);
    assert_eq!((0..).take_while(|_| arena.alloc::<u8>(4 * KIB).is_ok()).count(), 7 * 256);
    assert_fails(arena.alloc::<u8>(1), ErrorKind::ReservationSpent);
    drop(arena);
    assert_eq!(reservation.remaining(), 10 * MIB);
}

#[test]
fn another_stream_gets_an_arenas_segment_after_the_work_that_freed_it() {
    let (rig, pool) = Rig::with_pool();
    let (reservation, other) = (pool.stream().reserve(MIB).unwrap(), pool.create_stream().unwrap());
    let _blocker = rig.block(pool.stream());
    reservation.stream().alloc::<u8>(MIB).unwrap().fill(0xAA).unwrap();
    let arena = Arena::new(reservation.stream());
    let mut slice = arena.alloc_on::<u8>(&other, MIB).unwrap();
    slice.fill(0xBB).unwrap();
    pool.stream().synchronize().unwrap();
    assert_all(&slice, 0xBB);
}

#[test]
fn what_is_unused_returns_to_the_pool_and_blocks_outlive_it() {
    let (_rig, pool) = Rig::with_limit(64 * MIB);
    let reservation = pool.stream().reserve(64 * MIB).unwrap();
    let survivor = Stamped::new(reservation.stream(), 32 * MIB, 1).unwrap();
    drop(reservation);
    assert_eq!(pool.stats().reserved, 0);
    let rest = Stamped::new(pool.stream(), 32 * MIB, 2).unwrap();
    survivor.verify();
    drop((survivor, rest));
    pool.stream().alloc::<u8>(64 * MIB).unwrap();
    check(&pool);
}

#[test]
fn a_reservation_refuses_a_dedicated_block() {
    let rig = Rig::new();
    let reservation = rig.pool().stream().reserve(8 * MIB).unwrap();
    let error = reservation.stream().alloc_dedicated::<u8>(MIB).unwrap_err();
    assert_eq!((error.kind(), reservation.remaining()), (ErrorKind::Unsupported, 8 * MIB));
}

#[test]
fn any_arena_charges_the_reservation_whose_stream_it_is_given() {
    let (_rig, pool) = Rig::with_pool();
    let other = pool.create_stream().unwrap();
    for stream in [pool.stream(), &other] {
        let (arena, reservation) = (Arena::new(pool.stream()), stream.reserve(8 * MIB).unwrap());
        arena.alloc_on::<u8>(stream, 4 * MIB).unwrap();
        assert_eq!(reservation.remaining(), 8 * MIB);
        arena.alloc_on::<u8>(reservation.stream(), 6 * MIB).unwrap();
        assert_eq!(reservation.remaining(), 2 * MIB);
        assert_fails(
            arena.alloc_on::<u8>(reservation.stream(), 3 * MIB),
            ErrorKind::ReservationSpent,
        );
    }
}

#[test]
fn a_reservation_refuses_a_block_that_a_graph_would_keep() {
    let (_rig, pool) = Rig::with_pool();
    let (reservation, memory) = (pool.stream().reserve(8 * MIB).unwrap(), pool.graph_memory());
    let scope = memory.scope(pool.stream()).unwrap();
    assert_fails(reservation.stream().alloc::<u8>(MIB), ErrorKind::Capturing);
    drop(scope);
    reservation.stream().alloc::<u8>(8 * MIB).unwrap();
}
