//! Work on memory that a stream in a capture has used.

use vmpool::ErrorKind;

use crate::common::*;

#[test]
fn a_copy_does_not_overtake_a_write_between_the_scope_and_the_capture() {
    let (rig, pool) = Rig::with_pool();
    let owner = pool.create_stream().unwrap();
    let [mut buffer, mut copy] = [&owner, pool.stream()].map(|on| on.alloc_zeros(KIB).unwrap());
    let scope = pool.graph_memory().scope(&owner).unwrap();
    let blocker = rig.block(&owner);
    buffer.fill(1_u8).unwrap();
    rig.capture(&owner, || {
        assert_fails(copy.copy_from(&buffer), ErrorKind::Capturing);
    });
    drop((scope, blocker));
}

#[test]
fn a_buffer_whose_stream_was_synchronized_can_be_copied_during_its_capture() {
    let (rig, pool) = Rig::with_pool();
    let owner = pool.create_stream().unwrap();
    let [mut buffer, mut copy] = [&owner, pool.stream()].map(|on| on.alloc_zeros(KIB).unwrap());
    buffer.fill(1_u8).unwrap();
    owner.synchronize().unwrap();
    rig.capture(&owner, || copy.copy_from(&buffer).unwrap());
    assert_all(&copy, 1);
}

#[test]
fn a_wait_that_was_queued_after_a_synchronize_is_not_overtaken_during_a_capture() {
    for is_the_pools_wait in [false, true] {
        let (rig, pool) = Rig::with_limit(8 * MIB);
        let [owner, busy] = new_streams(&pool);
        let mut copy = pool.stream().alloc::<u8>(4 * MIB).unwrap();
        let old = busy.alloc::<u8>(4 * MIB).unwrap();
        let _blocker = is_the_pools_wait.then(|| rig.block(&busy));
        drop(old);
        owner.synchronize().unwrap();
        let buffer = owner.alloc::<u8>(4 * MIB).unwrap();
        if !is_the_pools_wait {
            owner.wait_for(&busy).unwrap();
        }
        rig.capture(&owner, || {
            assert_fails(copy.copy_from(&buffer), ErrorKind::Capturing);
        });
    }
}

#[test]
fn a_buffer_can_be_written_during_the_capture_of_a_stream_whose_write_was_read_back() {
    let (rig, pool) = Rig::with_pool();
    let recorded = pool.create_stream().unwrap();
    let mut buffer = pool.stream().alloc::<u8>(KIB).unwrap();
    buffer.on(&recorded).unwrap().fill(1).unwrap();
    assert_all(&buffer, 1);
    rig.capture(&recorded, || buffer.fill(2).unwrap());
    assert_all(&buffer, 2);
}

#[test]
fn the_debug_mode_reports_nothing_for_a_drop_during_a_recorded_streams_capture() {
    let (rig, pool) = Rig::with(|builder| builder.debug(true));
    let recorded = pool.create_stream().unwrap();
    let mut buffer = pool.stream().alloc::<u8>(KIB).unwrap();
    buffer.on(&recorded).unwrap().fill(1).unwrap();
    rig.capture(&recorded, || drop(buffer));
    assert_eq!(pool.take_error().map(|error| error.to_string()), None);
}

#[test]
fn a_scope_can_have_the_small_blocks_that_its_stream_freed_before() {
    let (_rig, pool) = Rig::with_limit(8 * MIB);
    let stream = pool.create_stream().unwrap();
    drop(stream.alloc::<u8>(KIB).unwrap());
    stream.synchronize().unwrap();
    let _scope = pool.graph_memory().scope(&stream).unwrap();
    stream.alloc::<u8>(8 * MIB).unwrap();
}

#[test]
fn a_write_never_overtakes_earlier_work_on_a_stream_in_an_unannounced_capture() {
    let (rig, pool) = Rig::with_pool();
    let capturing = pool.create_stream().unwrap();
    for owner in [pool.stream(), &capturing] {
        let [mut buffer, mut copy] =
            [owner, pool.stream()].map(|on| on.alloc_zeros::<u8>(KIB).unwrap());
        let _blocker = rig.block(&capturing);
        buffer.on(&capturing).unwrap().fill(1).unwrap();
        rig.capture(&capturing, || {
            assert_fails(copy.copy_from(&buffer), ErrorKind::Capturing);
            if owner != &capturing {
                assert_fails(buffer.fill(2), ErrorKind::Capturing);
            }
        });
        buffer.fill(2).unwrap();
        assert_all(&buffer, 2);
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_wait_for_the_legacy_stream_spares_a_blocking_streams_capture() {
    let rig = Rig::cuda();
    let pool = rig.pool();
    let raw = crate::cu!(cuStreamCreate(stream, 0) => stream);
    // SAFETY: the one is destroyed last, and the other never.
    let [blocking, legacy] = [raw, std::ptr::null_mut()].map(|it| unsafe { pool.adopt_stream(it) });
    let (blocking, legacy) = (blocking.unwrap(), legacy.unwrap());
    rig.capture(&blocking, || {
        for waiter in [pool.stream(), &legacy] {
            assert_fails(waiter.wait_for(&legacy), ErrorKind::Capturing);
        }
    });
    drop(blocking);
    crate::cu!(cuStreamDestroy(raw));
}
