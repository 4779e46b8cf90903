//! The per-thread default stream, whose one handle means another stream on each thread.

use vmpool::{ErrorKind, Pool, Stream};
use vmpool_sys::{CU_STREAM_LEGACY, CU_STREAM_PER_THREAD};

use crate::common::*;

fn own_stream(pool: &Pool) -> Stream {
    // SAFETY: a default stream is never destroyed.
    unsafe { pool.adopt_stream(CU_STREAM_PER_THREAD) }.unwrap()
}

#[test]
fn each_thread_has_a_stream_of_its_own() {
    let (_rig, pool) = Rig::with_pool();
    let ours = own_stream(&pool);
    assert_eq!(own_stream(&pool), ours);
    assert_ne!(on_new_thread(|| own_stream(&pool)), ours);
    assert_eq!(ours.as_raw(), CU_STREAM_PER_THREAD);
    assert_eq!(on_new_thread(|| ours.as_raw().addr()), CU_STREAM_LEGACY.addr());
}

#[test]
fn another_thread_gets_freed_memory_only_after_its_work() {
    let rig = Rig::new();
    for bytes in [KIB, 64 * MIB] {
        let pool = rig.limited(64 * MIB);
        let ours = own_stream(&pool);
        let mut first = ours.alloc::<u8>(bytes).unwrap();
        let blocker = rig.block(&ours);
        first.fill(1).unwrap();
        drop(first);
        let second = on_new_thread(|| {
            let mut second = own_stream(&pool).alloc::<u8>(64 * MIB).unwrap();
            second.fill(2).unwrap();
            second
        });
        drop(blocker);
        ours.synchronize().unwrap();
        assert_all(&second, 2);
    }
}

#[test]
fn a_buffer_that_moves_to_another_thread_keeps_its_order() {
    let (rig, pool) = Rig::with_pool();
    let ours = own_stream(&pool);
    let mut buffer = ours.alloc::<u8>(MIB).unwrap();
    let _blocker = rig.block(&ours);
    buffer.fill(1).unwrap();
    on_new_thread(|| buffer.slice_mut(KIB..).unwrap().fill(2).unwrap());
    assert_all(buffer.slice(..KIB).unwrap(), 1);
    assert_all(buffer.slice(KIB..).unwrap(), 2);
}

#[test]
fn the_work_of_a_thread_that_has_ended_is_still_waited_for() {
    let (rig, pool) = Rig::with_pool();
    let (buffer, blocker) = on_new_thread(|| {
        let theirs = own_stream(&pool);
        let mut buffer = theirs.alloc_zeros::<u8>(MIB).unwrap();
        let blocker = Box::leak(Box::new(rig.block(&theirs)));
        buffer.fill(1).unwrap();
        (buffer, blocker.holds())
    });
    assert!(blocker);
    assert_all(&buffer, 1);
    drop(buffer);
    assert_eq!(pool.trim().unwrap(), 2 * MIB);
}

/// That work would go to the legacy stream, and ruin the capture.
#[test]
fn a_capture_on_one_default_stream_refuses_work_on_another_threads() {
    let (rig, pool) = Rig::with_pool();
    let mut buffer = on_new_thread(|| own_stream(&pool).alloc_zeros::<u8>(KIB).unwrap());
    let ours = own_stream(&pool);
    let scope = pool.graph_memory().scope(&ours).unwrap();
    rig.capture(&ours, || {
        assert_fails(on_new_thread(|| buffer.fill(1)), ErrorKind::Capturing);
    });
    drop(scope);
    assert_all(&buffer, 0);
}
