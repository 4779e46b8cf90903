//! How streams reuse each other's memory, and what that costs in memory and in driver calls.

use std::thread;

use vmpool::testing::Probe;
use vmpool::{Pool, Stream};

use crate::common::*;

#[test]
fn streams_that_take_turns_share_their_memory() {
    let (_rig, pool) = Rig::with_pool();
    for stream in new_streams::<4>(&pool).iter().cycle().take(12) {
        drop([(); 32].map(|()| stream.alloc::<u8>(8 * MIB).unwrap()));
        stream.synchronize().unwrap();
    }
    assert!(pool.stats().peak_held < 2 * 256 * MIB);
}

#[test]
fn threads_that_take_turns_share_their_memory() {
    let (_rig, pool) = Rig::with_pool();
    for stream in new_streams::<4>(&pool).iter().cycle().take(40) {
        on_new_thread(|| drop([(); 8].map(|()| stream.alloc::<u8>(128 * MIB).unwrap())));
        stream.synchronize().unwrap();
    }
    assert_eq!(pool.stats().peak_held, GIB);
}

/// Two streams on other threads, whose steps overlap: the first comes back while the second has the
/// memory that it took from it. Returns them, each with 512 MiB free.
fn overlapping_steps(pool: &Pool) -> [Stream; 2] {
    let streams = new_streams::<2>(pool);
    let alloc = |stream: &Stream| stream.alloc::<u8>(512 * MIB).unwrap();
    on_new_thread(|| drop(alloc(&streams[0])));
    streams[0].synchronize().unwrap();
    let taken = on_new_thread(|| alloc(&streams[1]));
    on_new_thread(|| drop((alloc(&streams[0]), taken)));
    on_new_thread(|| drop(streams.each_ref().map(alloc)));
    streams.iter().for_each(|stream| stream.synchronize().unwrap());
    streams
}

#[test]
fn threads_that_work_side_by_side_keep_their_memory_until_they_fall_idle() {
    let (_rig, pool) = Rig::with_pool();
    let _streams = overlapping_steps(&pool);
    assert_eq!(pool.stats().held, GIB);
    let _first = pool.stream().alloc::<u8>(512 * MIB).unwrap();
    assert_eq!(pool.stats().held, 1536 * MIB, "they may be about to need it");
    let _second = pool.stream().alloc::<u8>(GIB).unwrap();
    assert_eq!(pool.stats().held, 1536 * MIB, "the pool has grown, and they have not allocated");
}

#[test]
fn streams_that_take_many_turns_in_a_small_pool_stop_paying_a_fence_for_each() {
    let (_rig, pool) = Rig::with_pool();
    let streams = new_streams::<2>(&pool);
    let turn = |stream: &Stream| stream.alloc::<u8>(16 * MIB).unwrap().address();
    let addresses: Vec<_> = streams.iter().cycle().take(400).map(turn).collect();
    assert!(addresses[300..].chunks(2).all(|pair| pair[0] != pair[1]));
    assert_eq!(pool.stats().held, 32 * MIB);
}

#[test]
fn busy_streams_each_hold_their_own_peak_and_settle() {
    let (rig, pool) = Rig::with(|builder| builder.max_chunk(2 * MIB));
    let streams = new_streams::<4>(&pool);
    let pass = || {
        let _blockers: Vec<_> = streams.iter().map(|stream| rig.block(stream)).collect();
        for mib in [6, 14, 10, 22] {
            for stream in &streams {
                let [a, _kept, b] = [(); 3].map(|()| stream.alloc::<u8>(mib * MIB).unwrap());
                drop((a, b));
                stream.alloc::<u8>(2 * mib * MIB).unwrap();
            }
        }
    };
    pass();
    assert_eq!(calls_of(&pool, pass), 0);
    assert_eq!(pool.stats().peak_held, 4 * 3 * 22 * MIB);
    check(&pool);
}

#[test]
fn busy_streams_of_one_thread_keep_their_memory_while_large_blocks_grow_the_pool() {
    let (rig, pool) = Rig::with_pool();
    let [first, second, third] = &new_streams::<3>(&pool);
    let alloc = |stream: &Stream, len| stream.alloc::<u8>(len).unwrap();
    let _weights = [first, second].map(|stream| alloc(stream, 2 * MIB));
    let blockers = [first, second].map(|stream| rig.block(stream));
    for (stream, mib) in [(first, 256), (second, 256), (first, 512), (second, 512)] {
        alloc(stream, mib * MIB);
    }
    drop(blockers);
    [first, second].iter().for_each(|stream| stream.synchronize().unwrap());
    let _large = [(); 2].map(|()| alloc(third, 256 * MIB));
    let again = || drop([first, second].map(|stream| alloc(stream, 512 * MIB)));
    assert_eq!(calls_of(&pool, again), 0);
}

#[test]
fn a_stream_at_work_beside_busy_ones_keeps_its_memory_while_it_has_no_block() {
    let (rig, pool) = Rig::with_pool();
    let [first, second, third] = &new_streams::<3>(&pool);
    let alloc = |stream: &Stream, mib| stream.alloc::<u8>(mib * MIB).unwrap();
    let _blockers = [first, second].map(|stream| rig.block(stream));
    for (stream, mib) in [(first, 256), (second, 256), (first, 512), (second, 512)] {
        alloc(stream, mib);
    }
    let in_use = alloc(third, 2);
    alloc(third, 64);
    alloc(first, 576);
    alloc(third, 128);
    drop(in_use);
    third.synchronize().unwrap();
    let _later = [512, 128, 128, 128].map(|mib| alloc(second, mib));
    let held = pool.stats().held;
    alloc(third, 128);
    assert_eq!(pool.stats().held, held);
}

#[test]
fn streams_that_take_turns_share_again_once_the_competing_ones_have_stopped() {
    for has_threads in [false, true] {
        let (rig, pool) = Rig::with_pool();
        let (rivals, streams) = (new_streams::<2>(&pool), new_streams::<8>(&pool));
        let alloc = |stream: &Stream, mib| stream.alloc::<u8>(mib * MIB).unwrap();
        let _in_use = streams.each_ref().map(|stream| alloc(stream, 2));
        let blockers = rivals.each_ref().map(|stream| rig.block(stream));
        for (rival, mib) in [(0, 32), (1, 32), (0, 64), (1, 64)] {
            alloc(&rivals[rival], mib);
        }
        drop(blockers);
        rivals.iter().for_each(|stream| stream.synchronize().unwrap());
        for mib in (8..256).step_by(16) {
            for stream in &streams {
                let turn = || drop(alloc(stream, mib));
                if has_threads {
                    on_new_thread(turn)
                } else {
                    turn()
                }
                stream.synchronize().unwrap();
            }
        }
        let peak = pool.stats().peak_held;
        assert!(peak < 2 * 256 * MIB, "{} MiB, with threads: {has_threads}", peak / MIB);
    }
}

#[test]
fn a_side_stream_leaves_the_main_one_its_memory() {
    let (_rig, pool) = Rig::with_pool();
    let (main, side) = (pool.stream(), pool.create_stream().unwrap());
    let _weights = main.alloc::<u8>(256 * MIB).unwrap();
    let step = || {
        main.alloc::<u8>(256 * MIB).unwrap();
        main.synchronize().unwrap();
        side.alloc::<u8>(10 * MIB).unwrap();
        side.synchronize().unwrap();
    };
    step();
    assert_eq!(calls_of(&pool, step), 2, "only the two waits");
    assert_eq!(pool.stats().peak_held, 522 * MIB);
}

#[test]
fn memory_that_streams_keep_for_themselves_still_serves_a_shortage() {
    let (_rig, pool) = Rig::with_limit(522 * MIB);
    let (main, side) = (pool.stream(), pool.create_stream().unwrap());
    let _weights = main.alloc::<u8>(256 * MIB).unwrap();
    main.alloc::<u8>(256 * MIB).unwrap();
    side.alloc::<u8>(10 * MIB).unwrap();
    Stamped::new(main, 266 * MIB, 1).unwrap().verify();
    Stamped::new(&side, 266 * MIB, 2).unwrap().verify();
    check(&pool);
}

#[test]
fn a_miss_asks_no_more_of_many_streams_than_of_a_few_hundred() {
    let [few, many] = [300, 1500].map(|count| {
        let (_rig, pool) = Rig::with_pool();
        let streams: Vec<_> = (0..count).map(|_| pool.create_stream().unwrap()).collect();
        let blocks: Vec<_> = streams.iter().map(|it| it.alloc::<u8>(MIB / 2).unwrap()).collect();
        drop(blocks);
        calls_of(&pool, || drop(pool.stream().alloc::<u8>(256 * MIB).unwrap()))
    });
    assert!(many < 2 * few, "{many} calls, against {few}");
}

#[test]
fn frees_that_wait_for_one_recorded_stream_do_not_hold_up_those_of_another() {
    let (rig, pool) = Rig::with_pool();
    let [slow, quick] = new_streams(&pool);
    let lend =
        |bytes, recorded: &Stream| pool.stream().alloc::<u8>(bytes).unwrap().record_use(recorded);
    let blocker = rig.block(&slow);
    (0..200).for_each(|_| lend(MIB / 2, &slow).unwrap());
    lend(64 * MIB, &quick).unwrap();
    quick.synchronize().unwrap();
    let held = pool.stats().held;
    let _block = pool.stream().alloc::<u8>(64 * MIB).unwrap();
    assert!(blocker.holds());
    assert_eq!((pool.stats().held, pool.stats().waiting), (held, 100 * MIB));
}

#[test]
fn idle_threads_hold_little_and_give_it_up_to_others() {
    let (_rig, pool) = Rig::with_pool();
    let streams = new_streams::<48>(&pool);
    let use_every_class = |stream: &Stream| {
        (1..=1024).for_each(|steps| drop(stream.alloc::<u8>(steps * 256).unwrap()));
    };
    thread::scope(|scope| streams.iter().for_each(|it| drop(scope.spawn(|| use_every_class(it)))));
    let held = pool.stats().held;
    assert!(held < streams.len() * 6 * MIB, "{}", pool.stats());

    // A thread's cache counts as idle once others have made some slabs without its being used.
    let _blocks = [(); 1280].map(|()| pool.stream().alloc::<u8>(256 * KIB).unwrap());
    // The holes between the slabs depend on how the threads took turns, so `held` is no measure.
    assert!(pool.stats().cached <= 8 * MIB, "{}", pool.stats());
}

#[test]
fn streams_that_use_small_blocks_in_rotation_do_not_each_keep_a_cache() {
    let (_rig, pool) = Rig::with_pool();
    for stream in new_streams::<200>(&pool).iter().cycle().take(1000) {
        drop([(); 16].map(|()| stream.alloc::<u8>(256 * KIB).unwrap()));
        stream.synchronize().unwrap();
    }
    assert!(pool.stats().peak_held < 200 * 4 * MIB / 8, "{}", pool.stats());
}

#[test]
fn a_stream_that_competed_before_a_trim_gives_its_memory_up_after_it() {
    let (_rig, pool) = Rig::with_pool();
    let [competed, _other] = overlapping_steps(&pool);
    let kept = competed.alloc::<u8>(512 * MIB).unwrap();
    pool.trim().unwrap();
    drop(kept);
    competed.synchronize().unwrap();
    let _block = on_new_thread(|| pool.stream().alloc::<u8>(512 * MIB).unwrap());
    assert_eq!(pool.stats().held, 512 * MIB);
}

#[test]
fn a_block_whose_two_recorded_streams_have_finished_is_reused_before_the_pool_grows() {
    let (rig, pool) = Rig::with_pool();
    let recorded = new_streams::<2>(&pool);
    let blockers = recorded.each_ref().map(|recorded| rig.block(recorded));
    let block = pool.stream().alloc::<u8>(64 * MIB).unwrap();
    recorded.iter().for_each(|recorded| block.record_use(recorded).unwrap());
    drop(block);
    drop(blockers);
    recorded.iter().for_each(|recorded| recorded.synchronize().unwrap());
    let _again = pool.stream().alloc::<u8>(64 * MIB).unwrap();
    assert_eq!(pool.stats().held / MIB, 64);
}

#[test]
fn a_reservation_draws_on_what_its_own_stream_has_freed() {
    let (_rig, pool) = Rig::with_pool();
    let _weights = pool.stream().alloc::<u8>(256 * MIB).unwrap();
    drop(pool.stream().alloc::<u8>(256 * MIB).unwrap());
    pool.stream().synchronize().unwrap();
    let _reservation = pool.stream().reserve(64 * MIB).unwrap();
    assert_eq!(pool.stats().held / MIB, 512);
}

#[test]
fn streams_that_take_turns_share_their_memory_beside_many_reservations() {
    let grown = [0, 256].map(|count| {
        let (_rig, pool) = Rig::with_pool();
        let _reserved: Vec<_> =
            (0..count).map(|_| pool.stream().reserve(2 * MIB).unwrap()).collect();
        let before = pool.stats().held;
        let streams = new_streams::<8>(&pool);
        for stream in &streams {
            drop(stream.alloc::<u8>(256 * MIB).unwrap());
            stream.synchronize().unwrap();
        }
        (pool.stats().held - before) / MIB
    });
    assert_eq!(grown, [256, 256]);
}

#[test]
fn a_block_forgets_the_streams_that_have_ended() {
    let rig = Rig::new();
    let [few, many] = [50, 500].map(|count| {
        let probe = Probe::new();
        let pool = rig.probed(&probe).build().unwrap();
        let mut block = pool.stream().alloc::<u8>(KIB).unwrap();
        for value in 0..count {
            let stream = pool.create_stream().unwrap();
            block.on(&stream).unwrap().fill(value as u8).unwrap();
            stream.synchronize().unwrap();
        }
        (calls_of(&pool, || block.fill(1).unwrap()), probe.open_handles())
    });
    assert!(many.0 <= few.0 + 4 && many.1 <= few.1 + 4, "{many:?} against {few:?}");
}

#[test]
fn a_block_still_waits_for_an_ended_stream_whose_work_is_queued() {
    let (rig, pool) = Rig::with_pool();
    let mut block = pool.stream().alloc_zeros::<u8>(KIB).unwrap();
    let slow = pool.create_stream().unwrap();
    let _blocker = rig.block(&slow);
    block.on(&slow).unwrap().fill(1).unwrap();
    drop(slow);
    (0..20).for_each(|_| block.record_use(&pool.create_stream().unwrap()).unwrap());
    assert_all(&block, 1);
}
