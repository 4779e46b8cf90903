//! What a warm allocation must not do, seen through a global allocator that can watch and stall.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Barrier;

use common::*;
use vmpool::testing::Probe;

thread_local! {
    static CALLS: Cell<usize> = const { Cell::new(0) };
    static BYTES: Cell<isize> = const { Cell::new(0) };
    /// If set, this thread meets another twice at each of its host allocations.
    static STALL: Cell<Option<&'static Barrier>> = const { Cell::new(None) };
}

struct Watcher;

// SAFETY: it forwards to the system's allocator.
unsafe impl GlobalAlloc for Watcher {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        BYTES.set(BYTES.get() + layout.size() as isize);
        if let Some(barrier) = STALL.take() {
            barrier.wait();
            barrier.wait();
            STALL.set(Some(barrier));
        }
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        BYTES.set(BYTES.get() - layout.size() as isize);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static WATCHER: Watcher = Watcher;

#[test]
fn a_warm_allocation_makes_no_driver_call_and_no_host_allocation() {
    let (rig, probe) = (Rig::new(), Probe::new());
    let pool = rig.probed(&probe).build().unwrap();
    let round = || {
        [1, 700, 4 * KIB, 256 * KIB, MIB, 50 * MIB].map(|size| {
            [256, 512].map(|align| pool.stream().alloc_aligned::<u8>(size, align).unwrap())
        })
    };
    (0..2).for_each(|_| drop(round()));
    let before = (probe.calls(), CALLS.get());
    (0..100).for_each(|_| drop(round()));
    assert_eq!((probe.calls(), CALLS.get()), before);
}

#[test]
fn small_blocks_flow_while_another_thread_is_frozen_inside_the_pool() {
    static MEETING: Barrier = Barrier::new(2);
    let (_rig, pool) = Rig::with_pool();
    pool.stream().alloc::<u8>(KIB).unwrap();
    let done = std::sync::atomic::AtomicBool::new(false);
    let mut freezes = 0;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            STALL.set(Some(&MEETING));
            let large = pool.stream().alloc::<u8>(4 * GIB);
            STALL.set(None);
            done.store(large.is_ok(), std::sync::atomic::Ordering::SeqCst);
            MEETING.wait();
        });
        // The other thread stands still at each host allocation, all under the pool's lock.
        while (MEETING.wait(), !done.load(std::sync::atomic::Ordering::SeqCst)).1 {
            pool.stream().alloc::<u8>(KIB).unwrap();
            freezes += 1;
            MEETING.wait();
        }
    });
    assert!(freezes > 32);
}

#[test]
fn a_small_block_costs_at_most_64_bytes_of_host_memory() {
    let rig = Rig::new();
    // Just past a doubling of the tables, where the most is spare.
    for (size, count) in [(256, 66_000), (64 * KIB, 66_000), (256 * KIB, 17_000)] {
        let pool = rig.pool();
        let mut blocks = Vec::with_capacity(count);
        let before = BYTES.get();
        blocks.extend((0..count).map(|_| pool.stream().alloc::<u8>(size).unwrap()));
        let each = (BYTES.get() - before) as usize / count;
        println!("{each} bytes for each of {size}");
        assert!(each <= 64, "{each} bytes for each of {size}");
    }
}
