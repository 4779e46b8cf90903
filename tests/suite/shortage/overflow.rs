//! Host memory makes up for what the card lacks: last, within its bound, and only until it is free.

use std::sync::{Arc, Mutex};
use std::thread;

use vmpool::testing::HostCard;
use vmpool::{
    Arena, DeviceBuffer, DeviceVec, Error, ErrorKind, MemoryKind, Pool, PoolBuilder, Sleep,
};

use crate::common::*;

const LIMIT: usize = 32 * MIB;
const BOUND: usize = 64 * MIB;

fn builder(rig: &Rig) -> PoolBuilder {
    rig.builder().limit(LIMIT).overflow(BOUND)
}

/// A pool at its limit, and the block that fills it.
fn full(rig: &Rig) -> (Pool, DeviceBuffer<u8>) {
    let pool = builder(rig).build().unwrap();
    let filler = pool.stream().alloc(LIMIT).unwrap();
    (pool, filler)
}

fn held_and_overflow(pool: &Pool) -> (usize, usize) {
    check(pool);
    (pool.stats().held, pool.stats().overflow)
}

#[track_caller]
fn assert_says(error: &Error, kind: ErrorKind, text: &str) {
    assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
}

#[test]
fn a_block_takes_every_free_granule_and_the_room_before_any_host_memory() {
    let rig = Rig::new();
    let pool = builder(&rig).build().unwrap();
    let other = pool.create_stream().unwrap();
    let blocks: Vec<_> = (0..6).map(|n| Stamped::new(&other, 4 * MIB, n).unwrap()).collect();
    let _busy = rig.block(&other);
    let kept = every_other(blocks);
    let mut long = pool.stream().alloc::<u8>(25 * MIB).unwrap();
    assert_eq!(held_and_overflow(&pool), (LIMIT, 6 * MIB));
    long.fill(7).unwrap();
    assert_all(&long, 7);
    kept.iter().for_each(Stamped::verify);

    let stats = pool.stats();
    assert_eq!((stats.live, stats.rounding), (37 * MIB, MIB));
    assert!(stats.to_string().starts_with("32.00 MiB held and 6.00 MiB of overflow: "), "{stats}");
    let report = pool.report().unwrap();
    assert_eq!(report.overflow, 6 * MIB as i64);
    assert_eq!(report.parts().map(|(_, bytes)| bytes).sum::<i64>(), report.in_use);
    assert!(report.to_string().contains("overflow    -6.00 MiB"), "{report}");

    drop(long);
    pool.stream().synchronize().unwrap();
    assert_eq!((held_and_overflow(&pool), pool.stats().peak_overflow), ((LIMIT, 0), 6 * MIB));
    assert_eq!((pool.report().unwrap() - report).overflow, -6 * MIB as i64);
    assert!(pool.report().unwrap().parts().all(|(name, _)| name != "overflow"));
    pool.reset_peak();
    assert_eq!(pool.stats().peak_overflow, 0);
}

#[test]
fn a_full_card_overflows_as_a_limit_does() {
    let rig = Rig::new();
    let hog = rig.pool();
    let _most = hog.stream().alloc::<u8>(rig.free() - 128 * MIB).unwrap();
    let pool = rig.builder().overflow(GIB).build().unwrap();
    let long = Stamped::new(pool.stream(), 200 * MIB, 1).unwrap();
    let (held, overflow) = held_and_overflow(&pool);
    assert!(held > 0 && overflow > 0 && held + overflow == 200 * MIB, "{}", pool.stats());
    long.verify();
    let error = pool.stream().alloc::<u8>(2 * GIB).unwrap_err();
    assert_says(&error, ErrorKind::CardFull, "left of 1.00 GiB");
}

#[test]
fn short_blocks_share_granules_and_come_from_the_card_again_once_it_has_room() {
    let rig = Rig::new();
    let (pool, filler) = full(&rig);
    let streams = [pool.stream().clone(), pool.create_stream().unwrap()];
    let sizes = [1, 700, 40 * KIB, 300 * KIB].into_iter().cycle().take(40);
    let make = |(n, size)| Stamped::new(&streams[n % 2], size, n).unwrap();
    let mut blocks: Vec<_> = sizes.enumerate().map(make).collect();
    assert_eq!(held_and_overflow(&pool), (LIMIT, 4 * MIB));
    blocks.iter().for_each(Stamped::verify);
    for align in [512, 4 * KIB, 8 * MIB] {
        let aligned = pool.stream().alloc_aligned::<u8>(1, align).unwrap();
        assert_eq!(aligned.address() % align as u64, 0);
    }

    let on_host: Vec<_> = blocks.iter().map(|block| block.buffer.address()).collect();
    blocks.truncate(1);
    drop(filler);
    let again = [1, 700, 40 * KIB, 300 * KIB].map(|size| streams[1].alloc::<u8>(size).unwrap());
    assert!(again.iter().all(|block| !on_host.contains(&block.address())));
    blocks.pop().unwrap().verify();
    streams.iter().for_each(|stream| stream.synchronize().unwrap());
    assert_eq!(pool.stats().overflow, 0);
}

#[test]
fn overflow_outlasts_queued_work_and_then_goes_at_the_next_large_block() {
    let rig = Rig::new();
    for is_recorded in [false, true] {
        // With no large chunk to break, nothing else makes the host wait.
        let pool = builder(&rig).max_chunk(2 * MIB).build().unwrap();
        let busy = if is_recorded { pool.create_stream().unwrap() } else { pool.stream().clone() };
        let mut copy = busy.alloc::<u8>(2 * MIB).unwrap();
        let room = pool.stream().alloc::<u8>(4 * MIB).unwrap();
        let mut long = pool.stream().alloc::<u8>(LIMIT).unwrap();
        long.fill(5).unwrap();
        let blocker = rig.block(&busy);
        copy.copy_from(long.slice(LIMIT - 2 * MIB..).unwrap()).unwrap();
        drop((long, room));
        for _ in 0..3 {
            pool.stream().alloc::<u8>(2 * MIB).unwrap();
        }
        assert_eq!((held_and_overflow(&pool), blocker.holds()), ((LIMIT, 6 * MIB), true));
        drop(blocker);
        assert_all(&copy, 5);
        pool.stream().alloc::<u8>(2 * MIB).unwrap();
        assert_eq!(pool.stats().overflow, 0);

        let calls = pool.stats().driver_calls;
        pool.stream().alloc::<u8>(2 * MIB).unwrap();
        assert_eq!(pool.stats().driver_calls, calls, "the pool is warm again");
    }
}

#[test]
fn callbacks_come_first_and_their_own_requests_do_not_overflow() {
    let rig = Rig::new();
    let (pool, filler) = full(&rig);
    let (cache, seen) = (Mutex::new(Some(filler)), Arc::new(Mutex::new(Vec::new())));
    let (stream, log) = (pool.stream().clone(), Arc::clone(&seen));
    let _hook = pool.on_out_of_memory(move |shortage| {
        log.lock().unwrap().push((shortage.live, stream.alloc::<u8>(LIMIT + 1).is_ok()));
        cache.lock().unwrap().take().is_some()
    });
    let _long = pool.stream().alloc::<u8>(LIMIT + 2 * MIB).unwrap();
    assert_eq!(*seen.lock().unwrap(), [(LIMIT, false), (0, false)]);
    assert_eq!(pool.stats().peak_overflow, 2 * MIB);
}

#[test]
fn past_the_bound_a_request_fails_and_changes_nothing() {
    let rig = Rig::new();
    let (pool, _filler) = full(&rig);
    let alloc = |bytes| pool.stream().alloc::<u8>(bytes);
    let first = alloc(BOUND - 4 * MIB).unwrap();
    let error = alloc(4 * MIB + 1).unwrap_err();
    assert_says(&error, ErrorKind::Limit, "overflow to host memory has 4.00 MiB left of 64.00 MiB");
    assert_says(&alloc(LIMIT + BOUND).unwrap_err(), ErrorKind::Limit, "Free some blocks");
    for bytes in [LIMIT + BOUND + 1, isize::MAX as usize] {
        assert_says(&alloc(bytes).unwrap_err(), ErrorKind::Limit, "It can never fit");
    }
    assert_eq!(held_and_overflow(&pool), (LIMIT, BOUND - 4 * MIB));
    // What is freed counts for the next request, however far behind the GPU is.
    let _busy = rig.block(pool.stream());
    drop(first);
    let _all = alloc(BOUND).unwrap();
    assert_says(&alloc(1).unwrap_err(), ErrorKind::Limit, "has 0 B left");
}

#[test]
fn requests_that_never_overflow_say_so() {
    let rig = Rig::new();
    let (pool, _filler) = full(&rig);
    let (stream, graph) = (pool.stream(), pool.graph_memory());
    let in_scope = graph.scope(stream).and_then(|_scope| stream.alloc::<u8>(KIB));
    for (error, request) in [
        (in_scope.unwrap_err(), "a graph's memory"),
        (graph.alloc::<u8>(stream, MIB).unwrap_err(), "a graph's memory"),
        (stream.reserve(MIB).unwrap_err(), "a reservation"),
        (stream.alloc_dedicated::<u8>(MIB).unwrap_err(), "a dedicated block"),
        (stream.try_alloc::<u8>(MIB).unwrap_err(), "a request that may not wait"),
    ] {
        assert_says(&error, ErrorKind::Limit, &format!("; {request} does not overflow"));
    }
    assert_eq!(pool.stats().peak_overflow, 0);
}

#[test]
fn only_a_pool_that_maps_device_memory_can_overflow() {
    let rig = Rig::new();
    for builder in [
        builder(&rig).fixed(LIMIT),
        builder(&rig).memory(MemoryKind::Pinned),
        builder(&rig).memory(MemoryKind::Managed),
    ] {
        assert_says(&builder.build().unwrap_err(), ErrorKind::Unsupported, "can overflow");
    }
    let error = builder(&rig).overflow(MIB).build().unwrap_err();
    assert_says(&error, ErrorKind::InvalidRequest, "less than a granule");
    let boundless = builder(&rig).overflow(usize::MAX).build().unwrap();
    boundless.stream().alloc::<u8>(LIMIT + 1).unwrap();
    assert!(boundless.stream().alloc::<u8>(isize::MAX as usize).unwrap_err().is_out_of_memory());
}

#[test]
fn a_graph_keeps_an_older_block_that_has_overflowed() {
    let rig = Rig::new();
    let pool = builder(&rig).build().unwrap();
    let (stream, memory) = (pool.stream(), pool.graph_memory());
    let mut output = stream.alloc_zeros::<u8>(LIMIT).unwrap();
    let input = stream.alloc_from(&[9_u8; KIB]).unwrap();
    let scope = memory.scope(stream).unwrap();
    let graph = rig.capture(stream, || {
        output.slice_mut(..KIB).unwrap().copy_from(&input).unwrap();
        drop(input);
    });
    drop(scope);
    pool.trim().unwrap();
    graph.launch(stream);
    assert_all(output.slice(..KIB).unwrap(), 9);
    drop((graph, memory));
    stream.synchronize().unwrap();
    assert_eq!(held_and_overflow(&pool), (LIMIT, 0));
}

#[test]
fn a_vector_grows_into_overflow_in_place_and_gives_it_up_as_it_shrinks() {
    let rig = Rig::new();
    let pool = builder(&rig).build().unwrap();
    let mut vec = DeviceVec::with_max_capacity(pool.stream(), GIB).unwrap();
    let address = vec.address();
    for mib in [20, 34, 36, 40] {
        vec.resize(mib * MIB, 1_u8).unwrap();
    }
    assert_eq!((held_and_overflow(&pool), vec.address()), ((LIMIT, 8 * MIB), address));
    vec.fill(2).unwrap();
    assert_says(&vec.reserve(BOUND).unwrap_err(), ErrorKind::Limit, "has 56.00 MiB left");

    let blocker = rig.block(pool.stream());
    vec.fill(3).unwrap();
    vec.truncate(34 * MIB);
    vec.shrink_to_fit().unwrap();
    assert!(pool.stream().try_alloc::<u8>(MIB).is_err());
    assert_eq!((held_and_overflow(&pool), blocker.holds()), ((LIMIT, 8 * MIB), true));
    drop(blocker);
    pool.stream().synchronize().unwrap();
    assert_eq!(held_and_overflow(&pool), (LIMIT, 2 * MIB));
    assert_all(&vec, 3);

    drop(vec);
    let _next = DeviceVec::<u8>::with_capacity(pool.stream(), LIMIT).unwrap();
    pool.stream().synchronize().unwrap();
    assert_eq!(held_and_overflow(&pool), (LIMIT, 0));
}

#[test]
fn vectors_overflow_together() {
    let rig = Rig::new();
    let pool = builder(&rig).build().unwrap();
    let mut vecs = [(); 2].map(|()| DeviceVec::<u8>::new(pool.stream()));
    DeviceVec::reserve_all(&mut vecs, 20 * MIB).unwrap();
    assert_eq!(held_and_overflow(&pool), (LIMIT, 8 * MIB));
}

#[test]
fn mapping_ahead_keeps_no_overflow_that_a_vector_has_given_up() {
    let rig = Rig::new();
    let pool = builder(&rig).build().unwrap();
    let mut vec = DeviceVec::with_max_capacity(pool.stream(), GIB).unwrap();
    vec.resize(LIMIT + 8 * MIB, 1_u8).unwrap();
    let blocker = rig.block(pool.stream());
    vec.truncate(LIMIT);
    vec.shrink_to_fit().unwrap();
    vec.map_ahead(16 * MIB);
    vec.reserve(0).unwrap();
    drop(blocker);
    pool.stream().synchronize().unwrap();
    assert_eq!(held_and_overflow(&pool), (LIMIT, 0));
}

#[test]
fn a_shrink_moves_nothing_off_the_card() {
    let rig = Rig::new();
    let (pool, filler) = full(&rig);
    let mut vec = DeviceVec::from(filler);
    vec.truncate(4 * MIB);
    assert_fails(vec.shrink_to_fit(), ErrorKind::Limit);
    assert_eq!(held_and_overflow(&pool), (LIMIT, 0));
}

#[test]
fn a_small_vector_on_a_full_card_still_grows_by_doubling() {
    let rig = Rig::new();
    let (pool, _filler) = full(&rig);
    let (mut vec, mut moves) = (DeviceVec::new(pool.stream()), 0);
    for n in 0..1000_u32 {
        let before = vec.address();
        vec.push(n).unwrap();
        moves += usize::from(vec.address() != before);
    }
    assert!(moves < 10 && vec.to_vec().unwrap().into_iter().eq(0..1000), "{moves} moves");
}

#[test]
fn forks_share_overflow_and_it_goes_with_the_last_of_them() {
    let rig = Rig::new();
    for first_to_go in [0, 1] {
        let (pool, filler) = full(&rig);
        let mut vec = DeviceVec::new(pool.stream());
        for mib in [2, 4] {
            vec.resize(mib * MIB, 1_u8).unwrap();
        }
        let mut forks = vec![vec.fork().unwrap(), vec];
        assert_eq!(held_and_overflow(&pool), (LIMIT, 4 * MIB));
        forks[first_to_go].set(0, 2).unwrap();
        pool.stream().synchronize().unwrap();
        assert_eq!(held_and_overflow(&pool), (LIMIT, 6 * MIB));
        drop((filler, forks.remove(first_to_go)));
        forks[0].resize(6 * MIB, 1).unwrap();
        pool.stream().synchronize().unwrap();
        assert_eq!(pool.stats().overflow, 4 * MIB);
        assert_all(&forks[0], 1);
        drop(forks);
        pool.stream().synchronize().unwrap();
        assert_eq!(held_and_overflow(&pool), (LIMIT, 0));
    }
}

#[test]
fn an_arena_gives_overflow_up_at_its_reset() {
    let rig = Rig::new();
    let (pool, filler) = full(&rig);
    let mut arena = Arena::new(pool.stream());
    for len in [100, 5 * MIB, 100] {
        let mut slice = arena.alloc::<u8>(len).unwrap();
        slice.fill(3).unwrap();
        assert_all(&slice, 3);
    }
    assert_eq!(held_and_overflow(&pool), (LIMIT, 8 * MIB));
    drop(filler);
    arena.reset().unwrap();
    arena.alloc::<u8>(5 * MIB).unwrap();
    pool.stream().synchronize().unwrap();
    assert_eq!(pool.stats().overflow, 0);
}

#[test]
fn sleep_and_compaction_leave_overflow_where_it_is() {
    let rig = Rig::new();
    let pool = rig.compacting().limit(LIMIT).overflow(BOUND).build().unwrap();
    pool.stream().alloc::<u8>(LIMIT).unwrap();
    let survivor = Stamped::new(pool.stream(), 4 * MIB, 1).unwrap();
    let [long, short] =
        [LIMIT + 2 * MIB, 100].map(|it| Stamped::new(pool.stream(), it, 2).unwrap());
    assert_eq!(held_and_overflow(&pool), (LIMIT, 8 * MIB), "compaction comes first");
    compact(&pool).and(put_to_sleep(&pool, Sleep::KeepContents)).unwrap();
    assert_eq!(held_and_overflow(&pool), (0, 8 * MIB));
    drop(short);
    assert_fails(pool.stream().alloc::<u8>(100), ErrorKind::Asleep);
    pool.wake().unwrap();
    pool.trim().unwrap();
    assert_eq!(held_and_overflow(&pool), (LIMIT, 6 * MIB));
    [survivor, long].iter().for_each(Stamped::verify);
}

#[test]
fn what_has_overflowed_cannot_be_exported() {
    let rig = Rig::new();
    let pool = builder(&rig).build().unwrap();
    for bytes in [LIMIT + 1, 100] {
        let _filler = (bytes < LIMIT).then(|| pool.stream().alloc::<u8>(LIMIT).unwrap());
        let error = pool.stream().alloc::<u8>(bytes).unwrap().export().unwrap_err();
        assert_says(&error, ErrorKind::Unsupported, "overflowed to host memory");
    }
    compact(&pool).expect("no export has begun");
}

/// Keeps about one and a half times the limit live, on streams that are often held back.
fn churn(host: &Option<HostCard>, pool: &Pool, seed: u64, is_alone: bool) {
    let mut random = fastrand::Rng::with_seed(seed);
    let streams = new_streams::<2>(pool);
    let (mut blocks, mut _gate) = (Vec::<Stamped>::new(), None);
    let new_vec = |stream: &_| DeviceVec::from_slice(stream, &[seed as u8]).unwrap();
    let mut vecs = streams.each_ref().map(new_vec);
    for n in 0..300 {
        let stream = &streams[random.usize(0..2)];
        match random.usize(0..12) {
            0 => _gate = host.as_ref().map(|card| card.block(stream).unwrap()),
            1 if n % 4 == 0 => _ = pool.trim().unwrap(),
            2 => blocks.iter_mut().rev().take(1).for_each(|it| it.restamp(stream, n).unwrap()),
            3 => {
                let (vec, len) = (&mut vecs[random.usize(0..2)], random.usize(0..10 * MIB));
                vec.reserve_exact(len).and_then(|()| vec.shrink_to(len)).unwrap();
                assert_eq!(vec.get(0).unwrap(), seed as u8);
            }
            4 if n % 2 == 0 => vecs[random.usize(0..2)] = new_vec(stream),
            _ if blocks.len() >= 24 => blocks.swap_remove(random.usize(0..24)).verify(),
            _ => {
                let most = [KIB, MIB, 12 * MIB][n % 3];
                blocks.push(Stamped::new(stream, random.usize(1..most), n).unwrap());
            }
        }
        if is_alone {
            check(pool);
        }
    }
    blocks.iter().for_each(Stamped::verify);
}

#[test]
fn random_blocks_and_vectors_keep_their_contents_and_leave_nothing_behind() {
    let rig = Rig::new();
    for threads in [1, 3] {
        let pool = builder(&rig).overflow(GIB).build().unwrap();
        let (host, pool) = (&rig.host, &pool);
        thread::scope(|scope| {
            (0..threads)
                .for_each(|seed| _ = scope.spawn(move || churn(host, pool, seed, threads == 1)));
        });
        pool.trim().unwrap();
        assert!(pool.stats().peak_overflow > 0 && pool.take_error().is_none());
        assert_eq!((held_and_overflow(pool), pool.stats().live), ((0, 0), 0));
    }
}
