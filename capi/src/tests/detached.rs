//! Frees that name their stream, and streams that are destroyed before their blocks.

use std::ffi::CStr;
use std::ptr;

use vmpool::testing::Gate;

use super::*;

/// A small block and a large one.
const SIZES: [usize; 2] = [128 << 10, 4 * MIB];

fn free_async(block: Block, stream: &Stream) {
    // SAFETY: the stream is live.
    assert_eq!(unsafe { vmpool_free_async(block, stream.as_raw()) }, VMPOOL_OK);
}

fn set_tag(tag: Option<&CStr>) {
    // SAFETY: it is null or a C string.
    assert_eq!(unsafe { vmpool_set_tag(tag.map_or(ptr::null(), CStr::as_ptr)) }, VMPOOL_OK);
}

impl Rig {
    fn alloc_async_raw(&self, size: usize, raw: *mut c_void) -> Result<Block, vmpool_status> {
        // SAFETY: the stream is live, and the tests keep one that they retain.
        stored(|it| unsafe { vmpool_alloc_async(Some(&self.handle), size, 256, raw, it) })
    }

    fn alloc_async(&self, size: usize, stream: &Stream) -> Block {
        self.alloc_async_raw(size, stream.as_raw()).unwrap()
    }

    fn fill_async(&self, size: usize, stream: &Stream) -> Vec<Block> {
        (0..LIMIT / size).map(|_| self.alloc_async(size, stream)).collect()
    }

    /// A block on `next` must come behind `work`. The pool is then empty again.
    fn assert_reuses_behind(&self, work: &Gate, size: usize, next: &Stream) {
        let block = self.alloc_async(size, next);
        next.synchronize().unwrap();
        assert!(!work.is_closed(), "the memory was reused before the work of its free's stream");
        free_async(block, next);
        self.assert_empties();
    }

    /// Frees all of the pool on a new stream that is held back and then destroyed. Work on `next`
    /// must get that memory behind the stream's work, and behind no other.
    fn assert_frees_in_order(&self, blocks: Vec<Block>, next: &Stream) {
        let (last, bystander) = (self.stream(), self.stream());
        let [work, other_work] = [&last, &bystander].map(|it| self.card.block(it).unwrap());
        blocks.into_iter().for_each(|block| free_async(block, &last));
        assert!(work.is_closed(), "the free waited");
        self.destroy(last);

        let all = self.alloc_async(LIMIT, next);
        next.synchronize().unwrap();
        assert!(!work.is_closed(), "the memory was reused before the work of its free's stream");
        assert!(other_work.is_closed(), "the whole context was waited for");
        free_async(all, next);
        self.assert_empties();
    }
}

#[test]
fn a_block_outlives_its_stream_and_is_freed_on_one_that_never_allocated() {
    for size in SIZES {
        for tag in [None, Some(c"detached")] {
            let rig = Rig::new();
            // Later streams get the spares' handles, so that any use of the dead one fails.
            let (next, spares) = (rig.stream(), [rig.stream(), rig.stream()]);
            let first = rig.stream();
            set_tag(tag);
            let blocks = rig.fill_async(size, &first);
            set_tag(None);
            rig.destroy(first);
            drop(spares);
            assert_eq!(vmpool_trim(Some(&rig.handle)), VMPOOL_OK);
            rig.assert_frees_in_order(blocks, &next);
        }
    }
}

#[test]
fn a_free_on_the_handle_of_the_dead_stream_is_on_another_stream() {
    for size in SIZES {
        let rig = Rig::new();
        let (next, first) = (rig.stream(), rig.stream());
        let (raw, blocks) = (first.as_raw(), rig.fill_async(size, &first));
        rig.destroy(first);
        assert_eq!(rig.stream().as_raw(), raw);
        rig.assert_frees_in_order(blocks, &next);
    }
}

#[test]
fn a_new_stream_with_a_dead_ones_handle_gets_its_cache_only_behind_its_work() {
    for size in SIZES {
        let rig = Rig::new();
        let first = rig.stream();
        let (raw, blocks) = (first.as_raw(), rig.fill_async(size, &first));
        let work = rig.card.block(&first).unwrap();
        blocks.into_iter().for_each(|block| free_async(block, &first));
        rig.destroy(first);
        let second = rig.stream();
        assert_eq!(second.as_raw(), raw);
        rig.assert_reuses_behind(&work, size, &second);
    }
}

#[test]
fn a_block_from_a_resting_streams_cache_is_freed_behind_its_work() {
    for size in SIZES {
        let rig = Rig::new();
        let (own, next) = (rig.stream(), rig.stream());
        rig.fill_async(size, &own).into_iter().for_each(|block| free_async(block, &own));
        let block = rig.alloc_async(size, &own);
        // The rest's event is seen to pass while the block is in use.
        assert_eq!(vmpool_trim(Some(&rig.handle)), VMPOOL_OK);
        let work = rig.card.block(&own).unwrap();
        free_async(block, &own);
        rig.destroy(own);
        rig.assert_reuses_behind(&work, LIMIT, &next);
    }
}

#[test]
fn the_allocating_stream_waits_for_a_free_on_another() {
    for size in SIZES {
        for is_retained in [false, true] {
            let rig = Rig::new();
            let own = rig.stream();
            is_retained.then(|| rig.retain(&own));
            rig.assert_frees_in_order(rig.fill_async(size, &own), &own);
        }
    }
}

#[test]
fn an_ordinary_block_can_be_freed_on_another_stream() {
    let rig = Rig::new();
    let own = rig.stream();
    rig.assert_frees_in_order(vec![rig.alloc(LIMIT, &own).unwrap()], &own);
}

#[test]
fn a_free_on_the_blocks_own_stream_covers_the_work_since_the_allocation() {
    for size in SIZES {
        let rig = Rig::new();
        let (own, next) = (rig.stream(), rig.stream());
        let blocks = rig.fill_async(size, &own);
        assert_eq!(vmpool_trim(Some(&rig.handle)), VMPOOL_OK);
        let work = rig.card.block(&own).unwrap();
        blocks.into_iter().for_each(|block| free_async(block, &own));
        free_async(rig.alloc_async(size, &own), &own);
        assert!(work.is_closed(), "a stream reuses its own memory at once");
        rig.destroy(own);
        rig.assert_reuses_behind(&work, LIMIT, &next);
    }
}

#[test]
fn only_a_stream_that_may_go_costs_driver_calls() {
    let rig = Rig::new();
    let (retained, in_use, passing) = (rig.stream(), rig.stream(), rig.stream());
    rig.retain(&retained);
    let ordinary = rig.alloc(1000, &in_use).unwrap();
    let [legacy, per_thread] = [0, 2].map(ptr::without_provenance_mut);
    for (raw, calls) in [
        (legacy, 0),
        (per_thread, 0),
        (retained.as_raw(), 0),
        (in_use.as_raw(), 0),
        (passing.as_raw(), 3),
    ] {
        for size in SIZES {
            let cycle = || {
                let block = rig.alloc_async_raw(size, raw).unwrap();
                // SAFETY: the stream is live.
                assert_eq!(unsafe { vmpool_free_async(block, raw) }, VMPOOL_OK);
            };
            cycle();
            assert_eq!(rig.calls_of(cycle), calls, "{raw:?}");
        }
    }
    free(ordinary);
}

#[test]
fn a_block_outlasts_the_retirement_of_its_stream_and_the_pools_handle() {
    let rig = Rig::new();
    let streams: Vec<_> = (0..3 * MAX_RESTING).map(|_| rig.stream()).collect();
    let blocks: Vec<_> = streams.iter().map(|stream| rig.alloc_async(1000, stream)).collect();
    assert_eq!(rig.handle.stats().live_blocks, blocks.len());
    let last = rig.stream();
    drop(streams);
    vmpool_destroy(Some(Box::new(rig.handle)));
    blocks.into_iter().for_each(|block| free_async(block, &last));
    assert_eq!(rig.card.in_use(), 0);
}

#[test]
fn calls_that_need_the_blocks_stream_refuse_it_and_leave_it_live() {
    let rig = Rig::new();
    let (last, first) = (rig.stream(), rig.stream());
    let (dead, block) = (first.as_raw(), rig.alloc_async(4 * MIB, &first));
    rig.destroy(first);
    assert_eq!(vmpool_free(block), VMPOOL_INVALID_ARGUMENT);
    assert_eq!(vmpool_export(block, Some(&mut MaybeUninit::uninit())), VMPOOL_INVALID_ARGUMENT);
    // SAFETY: the host card refuses a handle that it does not know.
    assert_eq!(unsafe { vmpool_free_async(block, dead) }, VMPOOL_FAILED);
    free_async(block, &last);
    // SAFETY: the stream is live.
    assert_eq!(unsafe { vmpool_free_async(block, last.as_raw()) }, VMPOOL_UNKNOWN_POINTER);
    // The entry serves an ordinary block next.
    rig.cycle(4 * MIB, &last);
    rig.assert_empties();
}

#[test]
fn a_block_can_sleep_and_be_freed_asleep_with_its_stream_gone() {
    let rig = Rig::new();
    let (last, first) = (rig.stream(), rig.stream());
    let blocks = SIZES.map(|size| rig.alloc_async(size, &first));
    rig.destroy(first);
    // SAFETY: nothing works on the memory.
    assert_eq!(unsafe { vmpool_sleep(Some(&rig.handle), true) }, VMPOOL_OK);
    blocks.into_iter().for_each(|block| free_async(block, &last));
    assert_eq!(vmpool_wake(Some(&rig.handle)), VMPOOL_OK);
    rig.assert_empties();
}

#[test]
fn a_capture_needs_a_scope_and_then_reuses_its_memory() {
    let rig = Rig::new();
    let stream = rig.stream();
    rig.card.begin_capture(&stream).unwrap();
    for tag in [Some(c"detached"), None] {
        set_tag(tag);
        assert_eq!(rig.alloc_async_raw(MIB, stream.as_raw()), Err(VMPOOL_CAPTURING));
    }
    rig.card.end_capture(&stream).unwrap();

    let memory = vmpool_graph_memory::new(&rig.handle).unwrap();
    // SAFETY: the stream outlives the memory and the scope.
    let scope = unsafe { memory.scope(stream.as_raw()) }.unwrap();
    rig.card.begin_capture(&stream).unwrap();
    let first = rig.alloc_async(3 * MIB, &stream);
    free_async(first, &stream);
    assert_eq!(rig.cycle(3 * MIB, &stream), first);
    rig.card.end_capture(&stream).unwrap();
    drop((scope, memory));
    rig.assert_empties();
}

#[test]
fn a_tag_passes_over_the_streams_cache() {
    let rig = Rig::new();
    let stream = rig.stream();
    let cycle = || {
        let block = rig.alloc_async(1000, &stream);
        free_async(block, &stream);
        block
    };
    let cached = cycle();
    assert_eq!(cycle(), cached);
    set_tag(Some(c"uncached"));
    assert_ne!(cycle(), cached);
    set_tag(None);
}

#[test]
fn a_scope_passes_over_the_streams_cache() {
    let rig = Rig::new();
    let stream = rig.stream();
    let [older, cached] = [(); 2].map(|()| rig.alloc_async(LIMIT / 2, &stream));
    free_async(cached, &stream);
    let memory = vmpool_graph_memory::new(&rig.handle).unwrap();
    // SAFETY: the stream outlives the memory and the scope.
    let scope = unsafe { memory.scope(stream.as_raw()) }.unwrap();
    let block = rig.alloc_async(LIMIT / 2, &stream);
    drop(scope);
    [older, block].into_iter().for_each(|it| free_async(it, &stream));
    assert_eq!(rig.alloc_async_raw(LIMIT, stream.as_raw()), Err(VMPOOL_OUT_OF_MEMORY));
    drop(memory);
    free_async(rig.alloc_async(LIMIT, &stream), &stream);
    rig.assert_empties();
}

#[test]
fn threads_whose_streams_end_before_their_blocks_never_touch_a_dead_one() {
    let rig = Rig::new();
    let work = || {
        for round in 0..200 {
            let block = rig.alloc_async([1000, 100_000, 6 * MIB][round % 3], &rig.stream());
            if round % 16 == 0 {
                assert_eq!(vmpool_trim(Some(&rig.handle)), VMPOOL_OK);
            }
            free_async(block, &rig.stream());
        }
    };
    thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(work)));
    rig.assert_empties();
}

/// A dedicated block stays on the card while its tag sleeps, so it can have work.
#[test]
fn a_free_in_a_sleep_is_still_in_its_streams_order() {
    let rig = Rig::new();
    let (own, last, tag) = (rig.stream(), rig.stream(), c"dedicated");
    set_tag(Some(tag));
    // SAFETY: the stream is live.
    let block = stored(|it| unsafe {
        vmpool_alloc_dedicated(Some(&rig.handle), 4 * MIB, own.as_raw(), it)
    });
    set_tag(None);
    // SAFETY: it is a C string, and nothing works on the tag's memory.
    let status = unsafe { vmpool_sleep_tag(Some(&rig.handle), tag.as_ptr(), true, false) };
    assert_eq!(status, VMPOOL_OK);
    let work = rig.card.block(&last).unwrap();
    free_async(block.unwrap(), &last);
    assert_eq!(vmpool_trim(Some(&rig.handle)), VMPOOL_OK);
    assert_eq!((rig.pool().stats().held, work.is_closed()), (0, false));
}

#[test]
fn a_scope_keeps_the_older_blocks_that_are_freed_on_its_stream() {
    let cases = [
        (None, true, false),
        (None, true, true),
        (None, false, false),
        (Some(c"kept"), true, false),
        (Some(c"kept"), false, true),
    ];
    for ((tag, is_own, is_late), is_in_capture) in
        cases.into_iter().flat_map(|it| [(it, true), (it, false)])
    {
        let rig = Rig::new();
        let (stream, other) = (rig.stream(), rig.stream());
        set_tag(tag);
        let block = rig.alloc_async(LIMIT, if is_own { &stream } else { &other });
        set_tag(None);
        let memory = vmpool_graph_memory::new(&rig.handle).unwrap();
        // SAFETY: the stream outlives the memory.
        let open = || unsafe { memory.scope(stream.as_raw()) }.unwrap();
        let early = (!is_late).then(open);
        rig.card.begin_capture(&stream).unwrap();
        let scope = early.unwrap_or_else(open);
        is_in_capture.then(|| free_async(block, &stream));
        rig.card.end_capture(&stream).unwrap();
        (!is_in_capture).then(|| free_async(block, &stream));
        drop(scope);
        assert_eq!(rig.alloc_async_raw(LIMIT, other.as_raw()), Err(VMPOOL_OUT_OF_MEMORY));
        drop(memory);
        free_async(rig.alloc_async(LIMIT, &other), &other);
        rig.assert_empties();
    }
}

#[test]
fn a_late_scope_keeps_a_block_whose_retired_stream_another_thread_still_has() {
    let rig = Rig::new();
    let (stream, other) = (rig.stream(), rig.stream());
    let block = rig.alloc_async(LIMIT, &stream);
    // SAFETY: the stream is live.
    let retired = unsafe { rig.handle.0.acquire(stream.as_raw()) }.unwrap().downgrade().upgrade();
    let memory = vmpool_graph_memory::new(&rig.handle).unwrap();
    rig.card.begin_capture(&stream).unwrap();
    // SAFETY: the stream outlives the memory and the scope.
    let scope = unsafe { memory.scope(stream.as_raw()) }.unwrap();
    rig.card.end_capture(&stream).unwrap();
    free_async(block, &stream);
    drop((scope, retired));
    assert_eq!(rig.alloc_async_raw(LIMIT, other.as_raw()), Err(VMPOOL_OUT_OF_MEMORY));
}

#[test]
fn a_scope_refuses_a_block_that_would_keep_another_stream_in_use() {
    let rig = Rig::new();
    let (stream, other) = (rig.stream(), rig.stream());
    set_tag(Some(c"refused"));
    let block = rig.alloc(MIB, &other).unwrap();
    set_tag(None);
    let memory = vmpool_graph_memory::new(&rig.handle).unwrap();
    // SAFETY: the stream outlives the memory.
    let scope = unsafe { memory.scope(stream.as_raw()) }.unwrap();
    // SAFETY: the stream is live.
    assert_eq!(unsafe { vmpool_free_async(block, stream.as_raw()) }, VMPOOL_CAPTURING);
    drop((scope, memory));
    free_async(block, &stream);
    rig.assert_empties();
}

#[test]
fn calls_in_a_capture_with_no_scope_ruin_neither_that_capture_nor_a_later_one() {
    for (is_retained, status) in [(true, VMPOOL_OK), (false, VMPOOL_CAPTURING)] {
        let rig = Rig::new();
        let (stream, other) = (rig.stream(), rig.stream());
        is_retained.then(|| rig.retain(&stream));
        let block = rig.alloc_async(LIMIT, &stream);
        rig.card.begin_capture(&stream).unwrap();
        assert_eq!(rig.alloc_async_raw(MIB, stream.as_raw()), Err(VMPOOL_CAPTURING));
        // SAFETY: the stream is live.
        assert_eq!(unsafe { vmpool_free_async(block, stream.as_raw()) }, status);
        assert_eq!(rig.alloc_async_raw(LIMIT, other.as_raw()), Err(VMPOOL_OUT_OF_MEMORY));
        rig.card.end_capture(&stream).unwrap();
        (!is_retained).then(|| free_async(block, &stream));

        let memory = vmpool_graph_memory::new(&rig.handle).unwrap();
        // SAFETY: the stream outlives the memory.
        let _scope = unsafe { memory.scope(other.as_raw()) }.unwrap();
        rig.card.begin_capture(&other).unwrap();
        assert_eq!((vmpool_trim(Some(&rig.handle)), rig.pool().stats().held), (VMPOOL_OK, 0));
        rig.card.end_capture(&other).unwrap();
    }
}
