//! Any thread can allocate, free and drain, and none holds the others up.

use std::collections::HashSet;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;

use vmpool::{
    Arena, DeviceBuffer, DeviceSlice, DeviceSliceMut, DeviceVec, HostBuffer, Pool, Stream,
};

use crate::common::*;

/// This compiles only if any thread may have these types.
const _: () = {
    const fn is_send_and_sync<T: Send + Sync>() {}
    is_send_and_sync::<(Pool, Stream, Arena, vmpool::Reservation, vmpool::plan::Placed)>();
    is_send_and_sync::<(DeviceBuffer<u8>, DeviceVec<u8>, HostBuffer<u8>)>();
    is_send_and_sync::<(DeviceSlice<u8>, DeviceSliceMut<u8>)>();
    is_send_and_sync::<(vmpool::GraphMemory, vmpool::CaptureScope, vmpool::Card, vmpool::Error)>();
};

#[test]
fn blocks_freed_by_another_thread_are_reused_and_never_stranded() {
    let (_rig, pool) = Rig::with_limit(64 * MIB);
    let (sender, receiver) = mpsc::sync_channel(16);
    let parked = Barrier::new(3);
    thread::scope(|scope| {
        let (pool, parked) = (&pool, &parked);
        let park = move || (parked.wait(), parked.wait());
        scope.spawn(move || {
            let batch = || {
                (0..100).map(|_| pool.stream().alloc::<u8>(4 * KIB).unwrap()).collect::<Vec<_>>()
            };
            (0..10_000).for_each(|_| sender.send(batch()).unwrap());
            drop(sender);
            park()
        });
        scope.spawn(move || {
            receiver.into_iter().for_each(drop);
            park()
        });
        parked.wait();
        let (peak, whole) = (pool.stats().peak_held, pool.stream().alloc::<u8>(64 * MIB));
        parked.wait();
        assert!(peak <= 16 * MIB && whole.is_ok(), "{peak}, {whole:?}");
    });
}

#[test]
fn threads_that_use_every_size_once_on_one_stream_hold_under_six_mib_each() {
    const THREADS: usize = 128;
    // One after another, in groups that each hold their blocks at once, and all at once.
    for together in [1, 3, 33, THREADS] {
        let (_rig, pool) = Rig::with_pool();
        let (done, idle) = (mpsc::channel(), Barrier::new(THREADS));
        thread::scope(|scope| {
            for first in (0..THREADS).step_by(together) {
                let size = together.min(THREADS - first);
                let in_step = Arc::new(Barrier::new(size));
                for in_step in vec![in_step; size] {
                    let (stream, done, idle) = (pool.stream(), &done.0, &idle);
                    scope.spawn(move || {
                        for bytes in one_size_of_each_class() {
                            let _block = stream.alloc::<u8>(bytes).unwrap();
                            in_step.wait();
                        }
                        done.send(()).unwrap();
                        idle.wait();
                    });
                }
                done.1.iter().take(size).for_each(drop);
            }
        });
        let stats = pool.stats();
        assert!(stats.peak_held < THREADS * 6 * MIB, "{together} together: {stats}");
    }
}

/// Multiples of 256 bytes up to 2 KiB, and then eight steps to each doubling.
fn one_size_of_each_class() -> impl Iterator<Item = usize> {
    let doubling = |shift| (9..=16_usize).map(move |steps| (steps * 256) << shift);
    (1..=8).map(|steps| steps * 256).chain((0..7).flat_map(doubling))
}

#[test]
fn warm_lists_survive_another_threads_large_allocation() {
    let (_rig, pool) = Rig::with_pool();
    let warm = pool.stream().alloc::<u8>(KIB).unwrap().address();
    let _large = on_new_thread(|| pool.stream().alloc::<u8>(4 * GIB).unwrap());
    assert_eq!(pool.stream().alloc::<u8>(KIB).unwrap().address(), warm);
}

#[test]
fn each_step_works_on_a_new_thread_and_leaves_its_context_alone() {
    fn elsewhere<T: Send>(has_context: bool, step: impl FnOnce() -> T + Send) -> T {
        let current = || {
            on_gpu()
                .then(|| crate::cu!(cuCtxGetCurrent(context) => context) as vmpool_sys::CUcontext)
        };
        let checked = || {
            let own = (on_gpu() && has_context)
                .then(|| crate::cu!(cuCtxCreate(context, 0, 0) => context));
            let (before, value) = (current(), step());
            assert_eq!(current(), before);
            own.into_iter().for_each(|context| crate::cu!(cuCtxDestroy(context)));
            value
        };
        on_new_thread(checked)
    }
    let rig = Rig::new();
    for has_context in [false, true] {
        let pool = elsewhere(has_context, || rig.pool());
        let mut vec =
            elsewhere(has_context, || DeviceVec::from_slice(pool.stream(), &[1_u8]).unwrap());
        elsewhere(has_context, || vec.resize(8 * MIB, 1).map(|()| assert_all(&vec, 1))).unwrap();
        elsewhere(has_context, || drop(vec));
        assert!(elsewhere(has_context, || pool.trim().unwrap()) >= 8 * MIB);
        elsewhere(has_context, || drop(pool));
    }
}

/// Each thread allocates alone for long enough that the stream's lock is biased to it. The next one
/// then joins in, and so takes the lock over while it is in use.
#[test]
fn threads_that_take_long_turns_at_large_blocks_never_share_one() {
    const ALONE: usize = 2500;
    const OVERLAP: usize = 700;
    let (_rig, pool) = Rig::with_pool();
    let taken = Mutex::new(HashSet::new());
    let round = || {
        let block = pool.stream().alloc::<u8>(MIB).unwrap();
        assert!(taken.lock().unwrap().insert(block.address()));
        assert!(taken.lock().unwrap().remove(&block.address()));
    };
    let take_turns = |my_turn: Receiver<()>, next: &Sender<()>| {
        for () in my_turn.iter().take(30) {
            (0..ALONE).for_each(|_| round());
            _ = next.send(());
            (0..OVERLAP).for_each(|_| round());
        }
    };
    let (mut wakers, turns): (Vec<_>, Vec<_>) = (0..3).map(|_| mpsc::channel()).unzip();
    wakers[0].send(()).unwrap();
    wakers.rotate_left(1);
    thread::scope(|scope| {
        for (my_turn, next) in turns.into_iter().zip(wakers) {
            scope.spawn(move || take_turns(my_turn, &next));
        }
    });
    assert_eq!(pool.stats().live, 0);
    check(&pool);
}
