//! Each tag sleeps and wakes by itself, and all of them share the pool's free memory.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use vmpool::testing::HostCard;
use vmpool::{Arena, DeviceVec, ErrorKind, Pool, Sleep, Stream, Tag, TagStats};

use crate::common::*;

fn tagged(pool: &Pool, name: &str) -> (Tag, Stream) {
    let tag = pool.tag(name).unwrap();
    let stream = tag.stream(pool.stream()).unwrap();
    (tag, stream)
}

fn stats_of(pool: &Pool, name: &str) -> TagStats {
    pool.tags().into_iter().find(|it| it.name == name).unwrap()
}

fn blocks_of_every_kind(stream: &Stream, seed: usize) -> Vec<Stamped> {
    let sizes = [100, 5 * KIB, 300 * KIB, 3 * MIB + 7, 41 * MIB];
    sizes.map(|size| Stamped::new(stream, size, seed + size).unwrap()).into()
}

#[test]
fn a_tag_sleeps_and_wakes_while_the_rest_goes_on() {
    let (rig, pool) = Rig::with_pool();
    let [(a, on_a), (_, on_b)] = ["a", "b"].map(|name| tagged(&pool, name));
    let [of_a, of_b, plain] = [&on_a, &on_b, pool.stream()].map(|it| blocks_of_every_kind(it, 1));
    let mut vec = DeviceVec::new(&on_a);
    let _blocker = rig.block(pool.stream());
    vec.resize(5 * MIB, 7_u8).unwrap();
    let (live, address) = (stats_of(&pool, "a").live, vec.address());

    put_tag_to_sleep(&a, Sleep::KeepContents).unwrap();
    let asleep = stats_of(&pool, "a");
    assert!(a.is_asleep() && asleep.is_asleep && !pool.is_asleep());
    assert!(asleep.live == live && (live..live + 3 * GRANULE).contains(&asleep.asleep), "{asleep}");
    assert_eq!((pool.stats().asleep, asleep.backup), (asleep.asleep, asleep.asleep));
    check(&pool);
    for stream in [&on_b, pool.stream()] {
        blocks_of_every_kind(stream, 2).iter().for_each(Stamped::verify);
    }
    of_b.iter().chain(&plain).for_each(Stamped::verify);
    pool.trim().unwrap();

    a.wake().and_then(|()| a.wake()).unwrap();
    of_a.iter().chain(&of_b).chain(&plain).for_each(Stamped::verify);
    vec.resize(9 * MIB, 7).unwrap();
    assert_all(&vec, 7);
    assert_eq!((vec.address(), pool.stats().asleep, stats_of(&pool, "a").backup), (address, 0, 0));
    check(&pool);
}

#[test]
fn every_use_of_sleeping_memory_names_its_tag() {
    let (_rig, pool) = Rig::with_pool();
    let (tag, stream) = tagged(&pool, "weights");
    let (mut buffer, mut plain) =
        (stream.alloc_zeros::<u8>(KIB).unwrap(), pool.stream().alloc(KIB).unwrap());
    let mut vec = DeviceVec::<u8>::with_capacity(&stream, 4 * MIB).unwrap();
    let (arena, other) = (Arena::new(&stream), pool.create_stream().unwrap());
    let mut slice = arena.alloc_on::<u8>(&other, KIB).unwrap();
    let memory = pool.graph_memory();
    let in_graph = memory.alloc::<u8>(&stream, MIB).unwrap();
    let reservation = stream.reserve(MIB).unwrap();
    let ticket = buffer.export_with_neighbours().unwrap();
    put_tag_to_sleep(&tag, Sleep::KeepContents).unwrap();
    for outcome in [
        stream.alloc::<u8>(KIB).map(drop),
        stream.alloc::<u8>(8 * MIB).map(drop),
        reservation.stream().alloc::<u8>(KIB).map(drop),
        memory.alloc::<u8>(&stream, KIB).map(drop),
        buffer.fill(1),
        buffer.record_use(&other),
        buffer.export_with_neighbours().map(drop),
        plain.copy_from(&buffer),
        vec.push(1),
        vec.reserve(64 * MIB),
        vec.shrink_to_fit(),
        slice.fill(1),
        in_graph.to_vec().map(drop),
    ] {
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Asleep);
        assert_eq!(error.to_string(), "the tag \"weights\" is asleep: wake it first");
    }
    // SAFETY: nothing works on the block.
    let import = || unsafe { pool.stream().import::<u8>(&ticket) };
    assert_fails(import(), ErrorKind::Asleep);
    tag.wake().unwrap();
    assert_eq!(import().unwrap().get(0).unwrap(), 0);
}

#[test]
fn only_an_importer_of_its_own_memory_keeps_a_tag_awake() {
    let (_rig, pool) = Rig::with_pool();
    let [(a, on_a), (b, on_b)] = ["a", "b"].map(|name| tagged(&pool, name));
    let [sent, _kept] = [on_a, on_b].map(|it| it.alloc::<u8>(3 * MIB).unwrap());
    // SAFETY: nothing works on the block.
    let import = unsafe { pool.stream().import::<u8>(&sent.export_with_neighbours().unwrap()) };
    assert_fails(put_tag_to_sleep(&a, Sleep::KeepContents), ErrorKind::Exported);
    assert_eq!(put_tag_to_sleep(&b, Sleep::KeepContents).unwrap(), 4 * MIB);
    drop(import.unwrap());
    assert_eq!(put_tag_to_sleep(&a, Sleep::KeepContents).unwrap(), 4 * MIB);
}

#[test]
fn a_graph_replays_after_its_tag_has_slept() {
    let (rig, pool) = Rig::with_pool();
    let (tag, stream) = tagged(&pool, "graph");
    let (memory, input) = (pool.graph_memory(), pool.stream().alloc_from(&[3_u8; 64]).unwrap());
    let (scope, mut output) = (memory.scope(pool.stream()).unwrap(), None);
    let graph = rig.capture(pool.stream(), || {
        let mut temporary = stream.alloc::<u8>(20 * MIB).unwrap();
        temporary.slice_mut(20 * MIB - 64..).unwrap().copy_from(&input).unwrap();
        let result = output.insert(pool.stream().alloc::<u8>(64).unwrap());
        result.copy_from(temporary.slice(20 * MIB - 64..).unwrap()).unwrap();
    });
    drop(scope);
    assert_eq!(put_tag_to_sleep(&tag, Sleep::DiscardContents).unwrap(), 20 * MIB);
    let _other = pool.stream().alloc::<u8>(20 * MIB).unwrap();
    tag.wake().unwrap();
    graph.launch(pool.stream());
    assert_all(&output.unwrap(), 3);
    check(&pool);
}

#[test]
fn tags_that_take_turns_strand_next_to_nothing() {
    for cached in [0, 2 * GIB] {
        let (_rig, pool) = Rig::with_pool();
        drop(pool.stream().alloc::<u8>(cached).unwrap());
        let [(a, on_a), (_, on_b)] = ["a", "b"].map(|name| tagged(&pool, name));
        let mut random = fastrand::Rng::with_seed(1);
        let turns = [&on_a, pool.stream(), &on_b].into_iter().cycle().take(600);
        let _blocks: Vec<_> =
            turns.map(|it| it.alloc::<u8>(random.usize(1..6 * MIB)).unwrap()).collect();
        assert!(pool.stats().held <= cached.max(pool.stats().live) * 101 / 100, "{}", pool.stats());
        pool.trim().unwrap();
        assert!(pool.stats().stranded <= pool.stats().live / 100, "{}", pool.stats());
        assert!(put_tag_to_sleep(&a, Sleep::DiscardContents).unwrap() >= stats_of(&pool, "a").live);
        check(&pool);
    }
}

#[test]
fn memory_goes_from_tag_to_tag_with_no_wait_and_no_growth() {
    let (rig, pool) = Rig::with_pool();
    let [(_, on_a), (_, on_b)] = ["a", "b"].map(|name| tagged(&pool, name));
    drop(on_a.alloc::<u8>(256 * MIB).unwrap());
    let blocker = rig.block(pool.stream());
    for stream in [&on_b, pool.stream(), &on_a, &on_b] {
        drop(stream.alloc::<u8>(256 * MIB).unwrap());
    }
    assert!(blocker.holds());
    assert_eq!(pool.stats().peak_held, 256 * MIB);
}

#[test]
fn the_promise_holds_across_tags() {
    let (_rig, pool) = Rig::with_limit(240 * MIB);
    let streams = [tagged(&pool, "a").1, tagged(&pool, "b").1, pool.create_stream().unwrap()];
    let blocks = streams.iter().cycle().take(60).map(|it| it.alloc::<u8>(4 * MIB).unwrap());
    let _kept = every_other(blocks);
    for stream in streams.iter().chain([&tagged(&pool, "c").1]) {
        Stamped::new(stream, 120 * MIB, 1).unwrap().verify();
        check(&pool);
    }
}

#[test]
fn a_wake_takes_the_cache_or_else_nothing() {
    let (_rig, pool) = Rig::with_limit(256 * MIB);
    let (tag, stream) = tagged(&pool, "weights");
    let weights = Stamped::new(&stream, 160 * MIB, 1).unwrap();
    put_tag_to_sleep(&tag, Sleep::KeepContents).unwrap();
    let [first, _second] = [160, 96].map(|mib| pool.stream().alloc::<u8>(mib * MIB).unwrap());
    assert_fails(tag.wake(), ErrorKind::Limit);
    assert!(tag.is_asleep() && pool.stats().asleep == 160 * MIB);
    drop(first);
    tag.wake().unwrap();
    weights.verify();
}

#[test]
fn a_callback_may_put_one_tag_to_sleep_so_that_another_wakes() {
    let (_rig, pool) = Rig::with_limit(64 * MIB);
    let [(a, on_a), (b, on_b)] = ["a", "b"].map(|name| tagged(&pool, name));
    let of_a = Stamped::new(&on_a, 48 * MIB, 1).unwrap();
    put_tag_to_sleep(&a, Sleep::KeepContents).unwrap();
    let _of_b = on_b.alloc::<u8>(48 * MIB).unwrap();
    let _hook = pool.on_out_of_memory(move |_| put_tag_to_sleep(&b, Sleep::KeepContents).is_ok());
    a.wake().unwrap();
    of_a.verify();
}

#[test]
fn what_is_freed_in_its_sleep_does_not_come_back() {
    let (_rig, pool) = Rig::with_pool();
    let (tag, stream) = tagged(&pool, "model");
    let kept = Stamped::new(&stream, 4 * MIB, 1).unwrap();
    let blocks = [(); 4].map(|()| stream.alloc::<u8>(96 * MIB).unwrap());
    let mut vec = DeviceVec::<u8>::with_capacity(&stream, 64 * MIB).unwrap();
    vec.set_len(64 * MIB).unwrap();
    let fork = vec.fork().unwrap();
    put_tag_to_sleep(&tag, Sleep::KeepContents).unwrap();
    drop((blocks, vec, fork));
    assert_eq!(pool.stats().asleep, 4 * MIB);
    assert!(stats_of(&pool, "model").backup <= 128 * MIB);
    check(&pool);
    let mut other = DeviceVec::new(pool.stream());
    other.resize(8 * MIB, 5_u8).unwrap();
    assert_all(&other, 5);
    tag.wake().unwrap();
    kept.verify();
    assert_eq!(pool.stats().held, 4 * MIB + other.capacity());
    check(&pool);
}

#[test]
fn one_tag_can_wake_from_a_sleep_of_the_whole_pool() {
    let (_rig, pool) = Rig::with_pool();
    let [(a, on_a), (b, on_b)] = ["a", "b"].map(|name| tagged(&pool, name));
    let [of_a, of_b, plain] = [&on_a, &on_b, pool.stream()].map(|it| blocks_of_every_kind(it, 1));
    put_to_sleep(&pool, Sleep::KeepContents).unwrap();
    assert!(a.is_asleep() && pool.stats().held == 0);
    a.wake().unwrap();
    assert!(b.is_asleep() && !pool.is_asleep());
    of_a.iter().chain(&plain).for_each(Stamped::verify);
    check(&pool);
    pool.wake().unwrap();
    of_b.iter().for_each(Stamped::verify);
}

#[test]
fn a_backup_stays_only_for_as_long_as_each_sleep_asks() {
    let (_rig, pool) = Rig::with_pool();
    let (tag, stream) = tagged(&pool, "model");
    let mut blocks = Vec::new();
    let rounds = [
        (Sleep::KeepContentsAndBackup, 10),
        (Sleep::KeepContentsAndBackup, 20),
        (Sleep::KeepContents, 0),
        (Sleep::KeepContentsAndBackup, 40),
    ];
    for (kind, backup) in rounds {
        blocks.push(Stamped::new(&stream, 10 * MIB, blocks.len()).unwrap());
        put_tag_to_sleep(&tag, kind).and_then(|_| tag.wake()).unwrap();
        blocks.iter().for_each(Stamped::verify);
        assert_eq!(stats_of(&pool, "model").backup, backup * MIB);
    }
    put_tag_to_sleep(&tag, Sleep::DiscardContents).unwrap();
    assert_eq!(stats_of(&pool, "model").backup, 0);
}

#[test]
fn a_host_with_too_little_memory_loses_nothing() {
    // More than any machine that runs this has. An imitation card costs only what is touched.
    let pool = Pool::builder().host(HostCard::new(4096 * GIB)).max_chunk(64 * GIB).build().unwrap();
    let (tag, stream) = tagged(&pool, "huge");
    let mut huge = stream.alloc::<u8>(4000 * GIB).unwrap();
    huge.set(GIB, 9).unwrap();
    let error = put_tag_to_sleep(&tag, Sleep::KeepContents).unwrap_err();
    assert!(error.to_string().starts_with("the host has too little memory"), "{error}");
    assert_eq!((tag.is_asleep(), huge.get(GIB).unwrap(), pool.tags()[0].backup), (false, 9, 0));
    assert_eq!(put_tag_to_sleep(&tag, Sleep::DiscardContents).unwrap(), 4000 * GIB);
}

#[test]
fn other_threads_work_and_free_while_a_tag_sleeps_and_wakes() {
    let (_rig, pool) = Rig::with_limit(GIB);
    let [(a, on_a), (b, _)] = ["a", "b"].map(|name| tagged(&pool, name));
    let kept = blocks_of_every_kind(&on_a, 1);
    let (is_over, (to_free, given)) =
        (AtomicBool::new(false), std::sync::mpsc::channel::<Vec<_>>());
    thread::scope(|scope| {
        for stream in [b.stream(&pool.create_stream().unwrap()).unwrap(), pool.stream().clone()] {
            let (pool, is_over) = (&pool, &is_over);
            scope.spawn(move || {
                while !is_over.load(Relaxed) {
                    blocks_of_every_kind(&stream, 2).iter().for_each(Stamped::verify);
                    pool.try_trim().unwrap();
                }
            });
        }
        scope.spawn(move || given.into_iter().flatten().for_each(|_| thread::yield_now()));
        for _ in 0..6 {
            to_free.send((0..8).map(|_| on_a.alloc::<u8>(5 * MIB).unwrap()).collect()).unwrap();
            put_tag_to_sleep(&a, Sleep::KeepContents).and_then(|_| a.wake()).unwrap();
        }
        drop(to_free);
        is_over.store(true, Relaxed);
    });
    kept.iter().for_each(Stamped::verify);
    check(&pool);
}

#[test]
fn a_pool_that_may_compact_does_so_while_a_tag_sleeps() {
    let rig = Rig::new();
    let pool = rig.compacting().limit(128 * MIB).build().unwrap();
    let [(a, on_a), (_, on_b)] = ["a", "b"].map(|name| tagged(&pool, name));
    let survivors = |stream: &Stream| {
        stream.alloc::<u8>(128 * MIB).unwrap();
        every_other((0..32).map(|seed| Stamped::new(stream, 4 * MIB, seed).unwrap()))
    };
    let of_a = survivors(&on_a);
    put_tag_to_sleep(&a, Sleep::KeepContents).unwrap();
    let of_b = survivors(&on_b);
    Stamped::new(pool.stream(), 64 * MIB, 1).unwrap().verify();
    of_b.into_iter().for_each(|it| it.verify());
    a.wake().unwrap();
    Stamped::new(pool.stream(), 64 * MIB, 1).unwrap().verify();
    of_a.iter().for_each(Stamped::verify);
    check(&pool);
}

#[test]
fn a_wake_keeps_the_promise_in_a_pool_that_may_compact() {
    let rig = Rig::new();
    let pool = rig.compacting().limit(64 * MIB).build().unwrap();
    let (tag, stream) = tagged(&pool, "a");
    drop(stream.alloc::<u8>(32 * MIB).unwrap());
    let block = Stamped::new(&stream, 2 * MIB, 1).unwrap();
    put_tag_to_sleep(&tag, Sleep::KeepContents).unwrap();
    let _rest = pool.stream().alloc::<u8>(62 * MIB).unwrap();
    tag.wake().unwrap();
    block.verify();
    check(&pool);
}

#[test]
fn a_reservation_keeps_a_vector_that_is_dropped_in_its_sleep() {
    let (_rig, pool) = Rig::with_limit(64 * MIB);
    let (tag, stream) = tagged(&pool, "a");
    let reservation = stream.reserve(32 * MIB).unwrap();
    let vec = DeviceVec::<u8>::with_capacity(reservation.stream(), 30 * MIB).unwrap();
    put_tag_to_sleep(&tag, Sleep::KeepContents).unwrap();
    drop(vec);
    tag.wake().unwrap();
    let _rest: Vec<_> = std::iter::from_fn(|| pool.stream().alloc::<u8>(GRANULE).ok()).collect();
    Stamped::new(reservation.stream(), 30 * MIB, 1).unwrap().verify();
}

#[test]
fn bad_names_and_other_pools_are_refused() {
    let (rig, pool) = Rig::with_pool();
    for name in ["", "a\nb", &"x".repeat(65)] {
        assert_fails(pool.tag(name), ErrorKind::InvalidRequest);
    }
    assert_fails(pool.tag("é").unwrap().stream(rig.pool().stream()), ErrorKind::InvalidRequest);
    assert_fails(rig.builder().fixed(8 * MIB).build().unwrap().tag("a"), ErrorKind::Unsupported);
    assert_eq!(pool.tags().len(), 1);
}
