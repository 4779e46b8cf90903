//! One thread captures while others use the pool.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use vmpool::{CaptureScope, ErrorKind, Pool, Stream};

use crate::common::*;

/// A scope for a capture that races with other threads. The real driver can crash without one.
fn announce(pool: &Pool, stream: &Stream, on_host_too: bool) -> Option<CaptureScope> {
    (on_host_too || on_gpu()).then(|| pool.graph_memory().scope(stream).unwrap())
}

#[test]
fn another_threads_capture_survives_allocation_and_trimming() {
    let (rig, pool) = Rig::with_limit(128 * MIB);
    let capturing = pool.create_stream().unwrap();
    let mut target = capturing.alloc::<u8>(KIB).unwrap();
    std::thread::scope(|scope| {
        let other = scope.spawn(|| {
            for round in 0..200 {
                let stream = pool.create_stream().unwrap();
                Stamped::new(&stream, (round % 50 + 1) * MIB, round).unwrap().verify();
                pool.trim().unwrap();
            }
        });
        for value in (0..=u8::MAX).cycle() {
            // A pending free, for which the other thread would like a fence on this stream.
            capturing.alloc::<u8>(4 * MIB).unwrap();
            let scope = announce(&pool, &capturing, value % 2 == 0);
            let graph = rig.capture(&capturing, || {
                target.fill(value).unwrap();
                std::thread::yield_now();
            });
            drop(scope);
            graph.launch(&capturing);
            assert_all(&target, value);
            if other.is_finished() {
                break;
            }
        }
    });
}

#[test]
fn work_on_a_buffer_stays_out_of_the_captures_of_a_stream_that_once_used_it() {
    let (rig, pool) = Rig::with_pool();
    let recorded = pool.create_stream().unwrap();
    let mut buffer = pool.stream().alloc::<u8>(KIB).unwrap();
    buffer.on(&recorded).unwrap().fill(1).unwrap();
    recorded.synchronize().unwrap();
    // Once the stream's handle has been given out, the pool checks it for captures.
    recorded.as_raw();
    std::thread::scope(|scope| {
        let filler = scope.spawn(|| (0..50_000).for_each(|_| buffer.fill(2).unwrap()));
        for round in (0..).take_while(|_| !filler.is_finished()) {
            let _scope = announce(&pool, &recorded, round % 2 == 0);
            rig.capture(&recorded, || ());
        }
    });
    assert_all(&buffer, 2);
}

#[test]
fn other_threads_queue_nothing_on_a_stream_that_has_a_scope() {
    let (_rig, pool) = Rig::with_pool();
    let recorded = pool.create_stream().unwrap();
    let buffer = pool.stream().alloc::<u8>(8 * MIB).unwrap();
    buffer.record_use(&recorded).unwrap();
    let scope = announce(&pool, &recorded, true);
    let free_and_trim = || {
        drop(buffer);
        pool.trim().unwrap()
    };
    assert_eq!(on_new_thread(free_and_trim), 0);
    drop(scope);
    assert_eq!(pool.trim().unwrap(), 8 * MIB);
}

#[test]
fn another_thread_waits_for_work_before_a_scope_and_gets_an_error_for_work_in_it() {
    let (rig, pool) = Rig::with_pool();
    let recorded = pool.create_stream().unwrap();
    let mut buffer = pool.stream().alloc_zeros::<u8>(KIB).unwrap();
    let _blocker = rig.block(&recorded);
    buffer.on(&recorded).unwrap().fill(1).unwrap();
    let _scope = announce(&pool, &recorded, true);
    on_new_thread(|| assert_all(&buffer, 1));

    buffer.on(&recorded).unwrap().fill(2).unwrap();
    assert_fails(on_new_thread(|| buffer.get(0)), ErrorKind::Capturing);
}

/// The events that fork and join a capture must not go to a thread that records them as it ends.
#[test]
#[ignore = "needs a GPU: the host backend has no captures with branches"]
fn a_capture_with_a_branch_ends_while_another_thread_records_fences() {
    let rig = Rig::cuda();
    let pool = rig.pool();
    let [trunk, branch, ping, pong] = new_streams(&pool);
    let mut target = branch.alloc::<u8>(KIB).unwrap();
    std::thread::scope(|threads| {
        let other = threads.spawn(|| (0..300_000).for_each(|_| ping.wait_for(&pong).unwrap()));
        for value in (0..=u8::MAX).cycle().take_while(|_| !other.is_finished()) {
            let scopes = [&trunk, &branch].map(|stream| announce(&pool, stream, true));
            let graph = rig.capture(&trunk, || {
                branch.wait_for(&trunk).unwrap();
                target.fill(value).unwrap();
                trunk.wait_for(&branch).unwrap();
            });
            drop(scopes);
            graph.launch(&branch);
            assert_all(&target, value);
        }
    });
}

#[test]
fn a_copy_during_a_capture_follows_that_streams_earlier_write() {
    let (rig, pool) = Rig::with_pool();
    let capturing = pool.create_stream().unwrap();
    for owner in [pool.stream(), &capturing] {
        for is_other_thread in [false, true] {
            let [mut buffer, mut captured, mut copy] =
                [owner, &capturing, pool.stream()].map(|on| on.alloc_zeros::<u8>(KIB).unwrap());
            let _blocker = rig.block(&capturing);
            buffer.on(&capturing).unwrap().fill(1).unwrap();
            let _scope = announce(&pool, &capturing, true);
            rig.capture(&capturing, || {
                captured.copy_from(&buffer).unwrap();
                let mut read = || copy.copy_from(&buffer).unwrap();
                if is_other_thread { on_new_thread(read) } else { read() }
            });
            assert_all(&copy, 1);
        }
    }
}

#[test]
fn a_scope_that_opens_never_fails_a_reader_of_earlier_work() {
    let (_rig, pool) = Rig::with_pool();
    let (recorded, memory) = (pool.create_stream().unwrap(), pool.graph_memory());
    let mut buffer = pool.stream().alloc::<u8>(KIB).unwrap();
    for _ in 0..300 {
        buffer.on(&recorded).unwrap().fill(1).unwrap();
        let (is_reading, is_open) = (AtomicBool::new(false), AtomicBool::new(false));
        std::thread::scope(|threads| {
            let reader = threads.spawn(|| {
                while !is_open.load(SeqCst) {
                    is_reading.store(true, SeqCst);
                    assert_eq!(buffer.get(0).unwrap(), 1);
                }
            });
            while !is_reading.load(SeqCst) {
                std::thread::yield_now();
            }
            let scope = memory.scope(&recorded);
            is_open.store(true, SeqCst);
            reader.join().unwrap();
            drop(scope.unwrap());
        });
    }
}

#[test]
fn another_threads_poison_queues_no_wait_on_a_stream_that_has_a_scope() {
    let (rig, pool) = Rig::with(|builder| builder.debug(true));
    let [owner, recorded] = new_streams(&pool);
    let _scope = announce(&pool, &owner, true);
    let buffer = owner.alloc::<u8>(MIB).unwrap();
    let blocker = rig.block(&recorded);
    buffer.record_use(&recorded).unwrap();
    on_new_thread(|| drop(buffer));
    owner.synchronize().unwrap();
    assert!(blocker.holds());
}

#[test]
fn the_thread_that_opened_a_scope_records_no_fence_for_a_trim() {
    let (_rig, pool) = Rig::with_pool();
    let recorded = pool.create_stream().unwrap();
    let buffer = pool.stream().alloc::<u8>(8 * MIB).unwrap();
    buffer.record_use(&recorded).unwrap();
    // It may have gone to a thread that is about to begin the capture.
    let scope = announce(&pool, &recorded, true);
    drop(buffer);
    assert_eq!(pool.trim().unwrap(), 0);
    on_new_thread(|| drop(scope));
    assert_eq!(pool.trim().unwrap(), 8 * MIB);
}
