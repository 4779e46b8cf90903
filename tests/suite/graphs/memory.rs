//! Captured graphs keep their memory, and no capture is ever ruined.

use vmpool::{DeviceVec, ErrorKind, Stream};

use crate::common::*;

#[test]
fn a_replay_does_not_write_over_later_allocations() {
    let rig = Rig::new();
    for size in [KIB, MIB, 40 * MIB] {
        let pool = rig.pool();
        let (stream, memory) = (pool.stream(), pool.graph_memory());
        let mut older = Some(stream.alloc::<u8>(size).unwrap());
        let scope = memory.scope(stream).unwrap();
        let graph = rig.capture(stream, || {
            stream.alloc::<u8>(size).unwrap().fill(0xAA).unwrap();
            older.take().unwrap().fill(0xAA).unwrap();
        });
        drop(scope);
        let mut later = [(); 20].map(|()| stream.alloc::<u8>(size.min(4 * MIB)).unwrap());
        later.iter_mut().for_each(|buffer| buffer.fill(0xBB).unwrap());
        graph.launch(stream);
        later.iter().for_each(|buffer| assert_all(buffer, 0xBB));
    }
}

#[test]
fn a_graphs_memory_stays_until_its_owner_is_dropped() {
    let (rig, pool) = Rig::with_limit(256 * MIB);
    let (stream, memory) = (pool.stream(), pool.graph_memory());
    let mut result = stream.alloc::<u8>(KIB).unwrap();
    let graph = rig.capture(stream, || {
        let _scope = memory.scope(stream).unwrap();
        let alloc = |mib| stream.alloc::<u8>(mib * MIB).unwrap();
        let (a, _wall, b) = (alloc(32), alloc(2), alloc(32));
        drop((a, b));
        let mut stitched = alloc(64);
        stitched.fill(0xAA).unwrap();
        result.copy_from(stitched.slice(64 * MIB - KIB..).unwrap()).unwrap();
    });
    pool.trim().unwrap();
    compact(&pool).unwrap();
    assert!(pool.stats().reserved >= 66 * MIB);
    assert_fails(stream.alloc::<u8>(200 * MIB), ErrorKind::Limit);
    let rest = Stamped::new(stream, 150 * MIB, 1).unwrap();
    let _blocker = rig.block(stream);
    graph.launch(stream);

    drop(memory);
    assert!(pool.trim().unwrap() >= 64 * MIB);
    assert_all(&result, 0xAA);
    rest.verify();
}

#[test]
fn a_warm_up_and_its_capture_share_memory_that_nobody_else_gets() {
    let rig = Rig::new();
    for size in [KIB, 40 * MIB] {
        let pool = rig.pool();
        let (stream, memory) = (pool.stream(), pool.graph_memory());
        let warm_up = memory.alloc::<u8>(stream, size).unwrap();
        let address = warm_up.address();
        assert_eq!((address % 512, warm_up.stream()), (0, stream));
        Stamped::over(warm_up, 1).unwrap().verify();
        let other = Stamped::new(stream, size, 2).unwrap();
        let graph = rig.capture(stream, || {
            assert_fails(memory.alloc::<u8>(stream, size), ErrorKind::Capturing);
            let _scope = memory.scope(stream).unwrap();
            let mut captured = stream.alloc_aligned::<u8>(size, 512).unwrap();
            assert_eq!(captured.address(), address);
            captured.fill(0xAA).unwrap();
        });
        graph.launch(stream);
        other.verify();
        let foreign = memory.alloc::<u8>(rig.pool().stream(), size);
        assert_fails(foreign, ErrorKind::InvalidRequest);
    }
}

#[test]
fn an_unannounced_capture_gets_errors_and_stays_valid() {
    let (rig, pool) = Rig::with_pool();
    let stream = pool.stream();
    let mut buffer = stream.alloc_zeros::<u8>(KIB).unwrap();
    let mut vec = DeviceVec::<u8>::with_max_capacity(stream, GIB).unwrap();
    let reservation = stream.reserve(MIB).unwrap();
    drop([KIB, MIB].map(|size| stream.alloc::<u8>(size)));
    let graph = rig.capture(stream, || {
        let errors = [
            stream.alloc::<u8>(KIB).map(drop),
            stream.alloc::<u8>(MIB).map(drop),
            reservation.stream().alloc::<u8>(1).map(drop),
            vec.reserve(MIB),
            buffer.upload(&[0; KIB]),
            buffer.to_vec().map(drop),
            stream.synchronize(),
            compact(&pool).map(drop),
        ];
        errors.into_iter().for_each(|error| assert_fails(error, ErrorKind::Capturing));
        pool.trim().unwrap();
        buffer.fill(5).unwrap();
    });
    assert_all(&buffer, 0);
    graph.launch(stream);
    assert_all(&buffer, 5);
}

#[test]
fn a_stream_can_be_adopted_in_the_middle_of_its_capture() {
    let rig = Rig::new();
    let (pool, maker) = (rig.pool(), rig.pool());
    let (memory, mut output) = (pool.graph_memory(), None);
    let graph = rig.capture(maker.stream(), || {
        // SAFETY: `maker` is dropped last.
        let stream = unsafe { pool.adopt_stream(maker.stream().as_raw()) }.unwrap();
        let _scope = memory.scope(&stream).unwrap();
        assert_fails(memory.scope(&stream), ErrorKind::Capturing);
        output.insert(stream.alloc::<u8>(MIB).unwrap()).fill(3).unwrap();
    });
    graph.launch(maker.stream());
    drop(memory);
    pool.trim().unwrap();
    assert_all(&output.take().unwrap(), 3);
    drop(pool);
}

#[test]
fn a_graph_keeps_vectors_made_in_its_scope_and_other_graphs_blocks_dropped_there() {
    let (rig, pool) = Rig::with_pool();
    let (stream, first, second) = (pool.stream(), pool.graph_memory(), pool.graph_memory());
    let mut output = first.scope(stream).and_then(|_scope| stream.alloc::<u8>(4 * MIB)).ok();
    let mut vec = DeviceVec::new(stream);
    let graph = rig.capture(stream, || {
        let _scope = second.scope(stream).unwrap();
        output.take().unwrap().fill(0xAA).unwrap();
        vec.resize(4 * MIB, 0xAA_u8).unwrap();
    });
    drop((vec, first));
    let mut later = DeviceVec::new(stream);
    later.resize(8 * MIB, 0xBB_u8).unwrap();
    pool.trim().unwrap();
    graph.launch(stream);
    assert_all(&later, 0xBB);
}

#[test]
fn two_captures_can_read_one_buffer_and_outlive_a_reservation() {
    let (rig, pool) = Rig::with_pool();
    let weights = pool.stream().alloc_from(&[4_u8; 8]).unwrap();
    pool.stream().synchronize().unwrap();
    // SAFETY: the default stream is always valid.
    let adopted = unsafe { pool.adopt_stream(std::ptr::null_mut()) }.unwrap();
    let streams = new_streams::<2>(&pool);
    let [mut a, mut b] = streams.each_ref().map(|stream| stream.alloc::<u8>(8).unwrap());
    let reservations = [&streams[0], &adopted].map(|stream| stream.reserve(4 * MIB).unwrap());
    let outer = rig.capture(&streams[0], || {
        a.copy_from(&weights).unwrap();
        drop(reservations);
        pool.trim().unwrap();
        if !on_gpu() {
            // The rig instantiates a graph at once, which a GPU forbids during another capture.
            rig.capture(&streams[1], || b.copy_from(&weights).unwrap());
        }
    });
    outer.launch(&streams[0]);
    assert_all(&a, 4);
    assert!(pool.trim().is_ok() && pool.stats().held == 2 * MIB);
}

#[test]
fn a_trim_after_a_refused_allocation_leaves_the_capture_valid() {
    let rig = Rig::new();
    let (pool, owner) = (rig.pool(), rig.pool());
    rig.capture(owner.stream(), || {
        // SAFETY: the stream outlives the pool.
        let adopted = unsafe { pool.adopt_stream(owner.stream().as_raw()) }.unwrap();
        assert_fails(adopted.alloc::<u8>(MIB), ErrorKind::Capturing);
        drop(adopted);
        pool.trim().unwrap();
    });
}

#[test]
fn a_push_in_a_capture_is_written_by_the_graph_and_an_older_vector_does_not_move() {
    let (rig, pool) = Rig::with_pool();
    let (stream, memory) = (pool.stream(), pool.graph_memory());
    let mut vec = vmpool::DeviceVec::from_slice(stream, &[[1_u16, 2, 3]]).unwrap();
    let mut wide = vmpool::DeviceVec::<u64>::with_capacity(stream, 5).unwrap();
    let scope = memory.scope(stream).unwrap();
    let graph = rig.capture(stream, || {
        vec.push([4, 5, 600]).unwrap();
        wide.resize(5, 1 << 40 | 7).unwrap();
        assert_fails(vec.reserve(10_000), ErrorKind::Capturing);
    });
    drop(scope);
    vec.set(0, [7, 8, 9]).unwrap();
    graph.launch(stream);
    assert_eq!(vec.to_vec().unwrap(), [[7, 8, 9], [4, 5, 600]]);
    assert_eq!(wide.to_vec().unwrap(), [1 << 40 | 7; 5]);
}

/// What the pool holds once eight streams with scopes of one memory have each taken and dropped
/// 256 MiB, after `order` has been given the last of them and the next.
fn held_by_eight_scopes(order: impl Fn(&Stream, &Stream)) -> usize {
    let (_rig, pool) = Rig::with_pool();
    let (streams, memory) = (new_streams::<9>(&pool), pool.graph_memory());
    let _scopes = streams.each_ref().map(|stream| memory.scope(stream).unwrap());
    for pair in streams.windows(2) {
        order(&pair[0], &pair[1]);
        pair[1].alloc::<u8>(256 * MIB).unwrap();
    }
    check(&pool);
    pool.stats().held / MIB
}

#[test]
fn streams_of_one_memory_share_it_only_in_an_order_that_every_replay_keeps() {
    assert_eq!(held_by_eight_scopes(|last, next| next.wait_for(last).unwrap()), 256);
    assert_eq!(held_by_eight_scopes(|_, _| ()), 2048);
    assert_eq!(held_by_eight_scopes(|last, next| last.wait_for(next).unwrap()), 2048);
    // A graph may have been captured there, and its replays would not keep this wait.
    let outside_a_capture = |last: &Stream, next: &Stream| {
        last.as_raw();
        next.wait_for(last).unwrap();
    };
    assert_eq!(held_by_eight_scopes(outside_a_capture), 2048);
}

#[test]
fn a_stream_takes_only_what_it_needs_of_what_was_freed_before_its_wait() {
    let (_rig, pool) = Rig::with_pool();
    let ([first, middle, last], memory) = (new_streams(&pool), pool.graph_memory());
    let _scopes = [&first, &middle, &last].map(|stream| memory.scope(stream).unwrap());
    let [early, _wall, late] = [(); 3].map(|()| first.alloc::<u8>(64 * MIB).unwrap());
    let early_address = early.address();
    drop(early);
    middle.wait_for(&first).and_then(|()| last.wait_for(&middle)).unwrap();
    drop(late);
    let small = last.alloc::<u8>(8 * MIB).unwrap();
    assert_eq!((small.address(), pool.stats().held), (early_address, 192 * MIB));
    let _rest = middle.alloc::<u8>(56 * MIB).unwrap();
    let _more = last.alloc::<u8>(64 * MIB).unwrap();
    assert_eq!(pool.stats().held, 256 * MIB);
}

#[test]
#[ignore = "needs a GPU: the host backend has no captures with branches"]
fn a_capture_with_a_branch_reuses_memory_across_its_waits() {
    let rig = Rig::cuda();
    let pool = rig.pool();
    let (streams, memory) = (new_streams::<8>(&pool), pool.graph_memory());
    let mut results = streams.each_ref().map(|it| it.alloc_zeros::<u8>(KIB).unwrap());
    streams.iter().for_each(|stream| stream.synchronize().unwrap());
    let scopes = streams.each_ref().map(|stream| memory.scope(stream).unwrap());
    let graph = rig.capture(&streams[0], || {
        for (index, stream) in streams.iter().enumerate().skip(1) {
            stream.wait_for(&streams[index - 1]).unwrap();
            let mut scratch = stream.alloc::<u8>(256 * MIB).unwrap();
            scratch.fill(index as u8).unwrap();
            results[index].copy_from(scratch.slice(255 * MIB..255 * MIB + KIB).unwrap()).unwrap();
        }
        streams[0].wait_for(&streams[7]).unwrap();
    });
    drop(scopes);
    (0..3).for_each(|_| graph.launch(&streams[0]));
    streams[0].synchronize().unwrap();
    results.iter().zip(0..).for_each(|(result, value)| assert_all(result, value));
    assert!(pool.stats().held < 512 * MIB, "{}", pool.stats());
}
