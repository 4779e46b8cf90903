//! The exported functions on streams that come and go. C has no way to make or hold back a stream
//! of the host card, so these tests are not in `tests/`. That card refuses a destroyed handle, and
//! uses its value again.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::thread;

use vmpool::testing::{HostCard, Probe, check_invariants};
use vmpool::{Pool, Stream};

use crate::streams::MAX_RESTING;
use crate::vmpool_status::*;
use crate::*;

mod detached;
mod vectors;

const MIB: usize = 1 << 20;
const LIMIT: usize = 64 * MIB;

type Block = *mut c_void;

struct Rig {
    handle: vmpool_pool,
    card: HostCard,
    /// Stands for the program, which makes and destroys its own streams.
    program: Pool,
}

fn stored<T>(
    call: impl FnOnce(Option<&mut MaybeUninit<*mut T>>) -> vmpool_status,
) -> Result<*mut T, vmpool_status> {
    let mut slot = MaybeUninit::uninit();
    match call(Some(&mut slot)) {
        // SAFETY: a call that succeeds has stored its result.
        VMPOOL_OK => Ok(unsafe { slot.assume_init() }),
        status => Err(status),
    }
}

fn free(block: Block) {
    assert_eq!(vmpool_free(block), VMPOOL_OK);
}

impl Rig {
    fn new() -> Self {
        let card = HostCard::new(1024 * MIB);
        let pool = Pool::builder().host(card.clone()).limit(LIMIT).max_chunk(2 * MIB).build();
        let handle = vmpool_pool::around(pool.unwrap());
        Self { handle, program: Pool::builder().host(card.clone()).build().unwrap(), card }
    }

    fn pool(&self) -> &Pool {
        self.handle.open().unwrap()
    }

    fn stream(&self) -> Stream {
        self.program.create_stream().unwrap()
    }

    /// Destroys the driver's stream at once, as a program would, and lets its work run on.
    fn destroy(&self, stream: Stream) {
        let raw = stream.as_raw();
        drop(stream);
        // SAFETY: the host card refuses a handle that it does not know.
        assert!(unsafe { self.program.adopt_stream(raw) }.is_err(), "the stream still exists");
    }

    fn alloc(&self, size: usize, stream: &Stream) -> Result<Block, vmpool_status> {
        // SAFETY: the tests keep a stream until its blocks are freed.
        stored(|it| unsafe { vmpool_alloc(Some(&self.handle), size, stream.as_raw(), it) })
    }

    fn try_alloc(&self, size: usize, stream: &Stream) -> Result<Block, vmpool_status> {
        // SAFETY: as above.
        stored(|it| unsafe { vmpool_try_alloc(Some(&self.handle), size, stream.as_raw(), it) })
    }

    fn cycle(&self, size: usize, stream: &Stream) -> Block {
        let block = self.alloc(size, stream).unwrap();
        free(block);
        block
    }

    fn retain(&self, stream: &Stream) {
        // SAFETY: the tests release a stream before they destroy it.
        assert_eq!(unsafe { vmpool_retain_stream(Some(&self.handle), stream.as_raw()) }, VMPOOL_OK);
    }

    /// Driver calls, capture checks aside.
    fn calls_of(&self, step: impl FnOnce()) -> u64 {
        let before = self.pool().stats().driver_calls;
        step();
        self.pool().stats().driver_calls - before
    }

    /// Nothing is lost, and no call has been made on a dead handle.
    fn assert_empties(&self) {
        assert_eq!(vmpool_trim(Some(&self.handle)), VMPOOL_OK);
        assert_eq!(self.pool().stats().held, 0);
        assert_eq!(self.pool().take_error().map(|error| error.to_string()), None);
        assert_eq!(check_invariants(self.pool()), Ok(()));
    }
}

#[test]
fn a_rest_keeps_the_cache_and_costs_one_record_and_one_look_at_the_id() {
    let rig = Rig::new();
    let stream = rig.stream();
    for size in [1000, 3 * MIB] {
        let first = rig.cycle(size, &stream);
        assert_eq!(rig.calls_of(|| assert_eq!(rig.cycle(size, &stream), first)), 2);
    }
}

#[test]
fn a_live_block_or_retaining_saves_those_calls() {
    let rig = Rig::new();
    let stream = rig.stream();
    let live = rig.alloc(1000, &stream).unwrap();
    assert_eq!(rig.calls_of(|| _ = rig.cycle(1000, &stream)), 0);
    rig.retain(&stream);
    assert_eq!(rig.calls_of(|| free(live)), 0);
    assert_eq!(rig.calls_of(|| _ = rig.cycle(1000, &stream)), 0);
}

#[test]
fn a_released_stream_is_forgotten_by_every_thread_that_used_it() {
    let rig = Rig::new();
    let stream = rig.stream();
    rig.retain(&stream);
    rig.cycle(1000, &stream);
    thread::scope(|scope| _ = scope.spawn(|| _ = rig.cycle(3 * MIB, &stream)));
    assert_eq!(vmpool_release_stream(Some(&rig.handle), stream.as_raw()), VMPOOL_OK);
    rig.destroy(stream);
    rig.assert_empties();
}

#[test]
fn a_handle_that_has_gone_to_another_stream_does_not_get_busy_memory() {
    for size in [1000, 3 * MIB] {
        let rig = Rig::new();
        let old = rig.stream();
        let (raw, gate) = (old.as_raw(), rig.card.block(&old).unwrap());
        let busy = rig.cycle(size, &old);
        rig.destroy(old);
        let new = rig.stream();
        assert_eq!(new.as_raw(), raw);
        assert_ne!(rig.cycle(size, &new), busy);
        assert!(gate.is_closed());
        rig.assert_empties();
    }
}

#[test]
fn all_memory_of_a_resting_stream_goes_to_another_behind_its_last_work() {
    for size in [128 << 10, 4 * MIB] {
        let rig = Rig::new();
        let (first, second, bystander) = (rig.stream(), rig.stream(), rig.stream());
        // The fence of an earlier rest, which has passed, must not answer for the later work.
        rig.cycle(size, &first);
        let blocks: Vec<_> = (0..LIMIT / size).map(|_| rig.alloc(size, &first).unwrap()).collect();
        let (work, other_work) = (rig.card.block(&first), rig.card.block(&bystander));
        blocks.into_iter().for_each(free);
        rig.destroy(first);

        let all = rig.alloc(LIMIT, &second).unwrap();
        second.synchronize().unwrap();
        assert!(!work.unwrap().is_closed(), "the second stream's work ran before the first's");
        assert!(other_work.unwrap().is_closed(), "the whole context was waited for");
        free(all);
        rig.assert_empties();
    }
}

#[test]
fn a_fence_that_passed_during_a_rest_does_not_cover_later_frees() {
    let rig = Rig::new();
    let (stream, bystander) = (rig.stream(), rig.stream());
    rig.cycle(3 * MIB, &stream);
    rig.assert_empties();
    let (work, other_work) = (rig.card.block(&stream), rig.card.block(&bystander));
    rig.cycle(3 * MIB, &stream);
    rig.assert_empties();
    assert_eq!((work.unwrap().is_closed(), other_work.unwrap().is_closed()), (false, true));
}

#[test]
fn a_block_waits_for_a_recorded_stream_though_both_streams_are_gone() {
    let rig = Rig::new();
    let (own, user, second) = (rig.stream(), rig.stream(), rig.stream());
    let block = rig.alloc(LIMIT, &own).unwrap();
    // SAFETY: the stream outlives the block.
    assert_eq!(unsafe { vmpool_record_use(block, user.as_raw()) }, VMPOOL_OK);
    let work = rig.card.block(&user).unwrap();
    free(block);
    [own, user].into_iter().for_each(|stream| rig.destroy(stream));
    assert_eq!(rig.try_alloc(LIMIT, &second), Err(VMPOOL_OUT_OF_MEMORY));
    assert!(work.is_closed());
    rig.cycle(LIMIT, &second);
    assert!(!work.is_closed());
    rig.assert_empties();
}

#[test]
fn a_rest_and_its_end_do_no_harm_to_a_capture() {
    let rig = Rig::new();
    let stream = rig.stream();
    let block = rig.alloc(3 * MIB, &stream).unwrap();
    let work = rig.card.block(&stream).unwrap();
    rig.card.begin_capture(&stream).unwrap();
    free(block);
    assert_eq!(rig.alloc(1000, &stream), Err(VMPOOL_CAPTURING));
    rig.card.end_capture(&stream).unwrap();
    rig.destroy(stream);
    rig.assert_empties();
    assert!(!work.is_closed());
}

#[test]
fn a_graph_memory_keeps_its_streams_from_resting() {
    let rig = Rig::new();
    let stream = rig.stream();
    let memory = vmpool_graph_memory::new(&rig.handle).unwrap();
    // SAFETY: the stream outlives the memory and the scope.
    let scope = unsafe { memory.scope(stream.as_raw()) }.unwrap();
    rig.card.begin_capture(&stream).unwrap();
    assert_eq!(rig.cycle(3 * MIB, &stream), rig.cycle(3 * MIB, &stream));
    rig.card.end_capture(&stream).unwrap();
    drop(scope);
    let replay = rig.card.block(&stream).unwrap();
    drop(memory);
    rig.destroy(stream);
    rig.assert_empties();
    assert!(!replay.is_closed());
}

#[test]
fn resting_streams_do_not_pile_up() {
    let rig = Rig::new();
    let streams: Vec<_> = (0..5 * MAX_RESTING).map(|_| rig.stream()).collect();
    for stream in &streams {
        rig.cycle(1000, stream);
        // The handle has one count, and each known stream another.
        assert!(Arc::strong_count(&rig.handle.0) <= 1 + MAX_RESTING);
    }
    drop(streams);
    rig.assert_empties();
}

#[test]
fn a_destroyed_pool_ends_with_its_last_block() {
    let rig = Rig::new();
    let [resting, retained, busy, user] = [(); 4].map(|()| rig.stream());
    rig.retain(&retained);
    rig.retain(&busy);
    for stream in [&resting, &retained] {
        rig.cycle(1000, stream);
    }
    let block = rig.alloc(3 * MIB, &busy).unwrap();
    vmpool_destroy(Some(Box::new(rig.handle)));
    drop((resting, retained));
    for user in [user.as_raw(), std::ptr::null_mut()] {
        // SAFETY: the streams outlive the block.
        assert_eq!(unsafe { vmpool_record_use(block, user) }, VMPOOL_OK);
    }
    assert!(rig.card.in_use() > 0);
    free(block);
    assert_eq!(rig.card.in_use(), 0);
}

#[test]
fn threads_that_make_share_and_destroy_streams_never_touch_a_dead_one() {
    let rig = Rig::new();
    let shared = rig.stream();
    let work = || {
        for round in 0..300 {
            let own = rig.stream();
            let size = [1000, 100_000, 6 * MIB][round % 3];
            let blocks = [&own, &shared].map(|stream| rig.alloc(size, stream).unwrap());
            // SAFETY: the stream outlives the block.
            assert_eq!(unsafe { vmpool_record_use(blocks[0], shared.as_raw()) }, VMPOOL_OK);
            blocks.into_iter().for_each(free);
            drop(own);
            if round % 16 == 0 {
                assert_eq!(vmpool_trim(Some(&rig.handle)), VMPOOL_OK);
            }
        }
    };
    thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(work)));
    rig.assert_empties();
}

#[test]
fn a_rest_whose_driver_calls_fail_still_keeps_memory_from_early_reuse() {
    for nth in 0..8 {
        let (rig, probe) = (Rig::new(), Probe::new());
        let pool = Pool::builder().host(rig.card.clone()).probe(probe.clone()).build().unwrap();
        let stream = rig.stream();
        // SAFETY: the stream lives until the rest.
        let adopted = unsafe { pool.adopt_stream(stream.as_raw()) }.unwrap();
        drop(adopted.alloc::<u8>(3 * MIB).unwrap());
        let work = rig.card.block(&stream).unwrap();
        probe.fail_nth(nth);
        // SAFETY: it has no block, and is only dropped from now on.
        unsafe { adopted.rest() };
        rig.destroy(stream);
        pool.trim().or_else(|_| pool.trim()).unwrap();
        assert_eq!(probe.failures(), 1);
        assert_eq!((work.is_closed(), pool.stats().held), (false, 0));
        drop((adopted, pool));
        assert_eq!(probe.open_handles(), 0);
    }
}

#[test]
fn the_stream_of_a_freed_block_may_go_while_an_importer_has_the_block() {
    let (rig, other) = (Rig::new(), Rig::new());
    for size in [1024, 3 * MIB] {
        let (stream, mut ticket) = (rig.stream(), MaybeUninit::uninit());
        let block = rig.alloc(size, &stream).unwrap();
        assert_eq!(vmpool_export_with_neighbours(block, Some(&mut ticket)), VMPOOL_OK);
        // SAFETY: the ticket was stored, nothing touches the memory, and a handle is a box.
        let import = || unsafe {
            let (ticket, address) = (ticket.assume_init_ref(), &mut MaybeUninit::uninit());
            stored(|it| vmpool_import(Some(&other.handle), Some(ticket), it, Some(address), None))
                .map(|handle| Box::from_raw(handle))
        };
        let imported = import().unwrap();
        let gate = rig.card.block(&stream).unwrap();
        free(block);
        rig.destroy(stream);
        assert!(gate.is_closed(), "the free does not wait");
        assert_eq!(rig.pool().stats().waiting, size);

        vmpool_import_close(Some(imported));
        // The exporter hears of things in order, so by this refusal it has heard of the close.
        assert_eq!(import().err(), Some(VMPOOL_FAILED));
        rig.pool().trim().unwrap();
        assert_eq!(rig.pool().stats().held, 0);
        assert!(!gate.is_closed(), "the memory went only after the stream's work");
        rig.assert_empties();
    }
}
