//! What other threads may do while one has let the lock go, shown by acting between its calls.

mod sleep;

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::handle::Pool;
use crate::bytes::{GIB, MIB};
use crate::driver::host::HostCard;
use crate::driver::{BEFORE_CALL, Call, Code, MemoryKind};
use crate::error::ErrorKind;
use crate::relocate::Sleep;
use crate::vec::DeviceVec;

/// Runs `step`, and `meanwhile` just before its `n`th `call`, counted from 0.
fn interleave<T, U: 'static>(
    step: impl FnOnce() -> T,
    (call, n): (Call, usize),
    meanwhile: impl Fn() -> U + 'static,
) -> (T, U) {
    let ((sender, outcome), seen) = (mpsc::channel(), Cell::new(0));
    BEFORE_CALL.set(Some(Box::new(move |next| {
        if next == call && seen.replace(seen.get() + 1) == n {
            sender.send(meanwhile()).unwrap();
        }
    })));
    let first = step();
    drop(BEFORE_CALL.take());
    (first, outcome.try_recv().unwrap())
}

#[test]
fn other_streams_go_on_during_every_wait_and_every_mapping_call() {
    let card = HostCard::new(GIB);
    let pool = Pool::builder().host(card.clone()).limit(200 * MIB).build().unwrap();
    let (stream, user) = (pool.stream(), pool.create_stream().unwrap());
    // A reservation keeps its memory, so its blocks are always warm.
    let other = pool.create_stream().unwrap().reserve(2 * MIB).unwrap();
    let (other_stream, waits) = (other.stream().clone(), Rc::new(Cell::new(0)));
    let seen = Rc::clone(&waits);
    BEFORE_CALL.set(Some(Box::new(move |call| {
        use Call::*;
        if matches!(call, Create | Map | SetAccess | Unmap | Release | SynchronizeEvent) {
            seen.set(seen.get() + usize::from(call == SynchronizeEvent));
            let (other, (done, outcome)) = (other_stream.clone(), mpsc::channel());
            thread::spawn(move || done.send(other.alloc::<u8>(MIB / 2).is_ok()));
            let outcome = outcome.recv_timeout(Duration::from_secs(20));
            assert_eq!(outcome, Ok(true), "the heap is locked during {}", call.name());
        }
    })));

    let alloc = |mib: usize| stream.alloc::<u8>(mib * MIB).unwrap();
    let (a, _wall, b) = (alloc(64), alloc(64), alloc(64));
    let _gate = card.block(stream).unwrap();
    drop((a, b));
    drop(alloc(128));
    let lent = alloc(21);
    let _gate = card.block(&user).unwrap();
    lent.record_use(&user).unwrap();
    drop(lent);
    drop(DeviceVec::<u8>::with_capacity(stream, 100 * MIB).unwrap());
    pool.trim().unwrap();

    drop(BEFORE_CALL.take());
    assert!(waits.get() >= 2, "a shortage and a trim each waited");
}

#[test]
fn a_panic_in_the_middle_of_a_growth_leaves_no_other_thread_waiting() {
    let pool = Pool::builder().host(HostCard::new(GIB)).limit(64 * MIB).build().unwrap();
    let mut vec = DeviceVec::<u8>::with_capacity(pool.stream(), 8 * MIB).unwrap();
    BEFORE_CALL.set(Some(Box::new(|call| assert!(call != Call::Create, "on purpose"))));
    catch_unwind(AssertUnwindSafe(|| vec.reserve(16 * MIB))).unwrap_err();
    drop(BEFORE_CALL.take());
    let (done, outcome) = mpsc::channel();
    thread::spawn(move || {
        let _kept = pool.stream().alloc::<u8>(40 * MIB).unwrap();
        // A refusal first waits for all jobs, and a growth for its vector.
        let refusal = pool.stream().alloc_dedicated::<u8>(17 * MIB).unwrap_err().kind();
        done.send((refusal, vec.reserve(12 * MIB).is_ok()))
    });
    assert_eq!(outcome.recv_timeout(Duration::from_secs(20)), Ok((ErrorKind::Limit, true)));
}

#[test]
fn warm_large_blocks_do_without_the_heaps_lock() {
    for is_trimmed in [false, true] {
        let pool = Pool::builder().host(HostCard::new(GIB)).build().unwrap();
        let stream = pool.create_stream().unwrap();
        if is_trimmed {
            pool.trim().unwrap();
        }
        let round = move || {
            let alloc = |len| stream.alloc::<u8>(len).unwrap();
            drop([9 * MIB, 41 * MIB].map(alloc));
            // After a trim, some of these keep out of the large chunks that those have made.
            drop([MIB / 2, 8 * MIB, MIB / 2, 3 * MIB].map(alloc));
        };
        round();
        let _locked = pool.shared().heap.lock_for(pool.stream().state().owner);
        let (done, outcome) = mpsc::channel();
        thread::spawn(move || {
            (0..2000).for_each(|_| round());
            done.send(())
        });
        assert_eq!(outcome.recv_timeout(Duration::from_secs(20)), Ok(()));
    }
}

#[test]
fn managed_addresses_can_come_back_in_the_middle_of_a_trim() {
    let builder = Pool::builder().host(HostCard::new(GIB)).memory(MemoryKind::Managed);
    let pool = builder.build().unwrap();
    let other = pool.create_stream().unwrap();
    drop([(); 4].map(|()| pool.stream().alloc::<u8>(32 * MIB).unwrap()));
    let alloc = move || other.alloc::<u8>(32 * MIB).unwrap();
    let (_, mut block) = interleave(|| pool.trim().unwrap(), (Call::FreeManaged, 3), alloc);
    block.set(0, 1).unwrap();
    assert_eq!((block.get(0).unwrap(), pool.stats().held), (1, 32 * MIB));
}

#[test]
fn a_chunk_is_broken_whatever_room_other_threads_have_claimed() {
    let pool = Pool::builder().host(HostCard::new(GIB)).limit(128 * MIB).build().unwrap();
    let (stream, other) = (pool.stream().clone(), pool.create_stream().unwrap());
    let kept = stream.alloc::<u8>(32 * MIB).unwrap();
    let _rest = stream.alloc::<u8>(32 * MIB).unwrap();
    let kept = Cell::new(Some(kept));
    let cut = move || (drop(kept.take()), stream.try_alloc::<u8>(5 * MIB)).1;
    let (large, small) = interleave(|| other.alloc::<u8>(64 * MIB), (Call::SetAccess, 0), cut);
    assert!(large.is_ok() && small.is_ok());
    assert_eq!(pool.stats().peak_held, 128 * MIB);
}

#[test]
fn a_pool_that_falls_asleep_while_a_request_compacts_refuses_it() {
    let builder = Pool::builder().host(HostCard::new(GIB)).limit(96 * MIB);
    // SAFETY: no work is queued.
    let pool = unsafe { builder.compact_before_out_of_memory() }.premap(96 * MIB).build().unwrap();
    let [_a, b, _c, d] = [(); 4].map(|()| pool.stream().alloc::<u8>(24 * MIB).unwrap());
    drop((b, d));
    let sleeper = pool.clone();
    // SAFETY: as above.
    let sleep = move || unsafe { sleeper.sleep(Sleep::KeepContents) }.unwrap();
    let (block, _) =
        interleave(|| pool.stream().alloc::<u8>(48 * MIB), (Call::Synchronize, 0), sleep);
    assert_eq!(block.unwrap_err().kind(), ErrorKind::Asleep);
    pool.wake().unwrap();
}

#[test]
fn a_compaction_that_succeeds_never_shows_as_sleep() {
    let builder = Pool::builder().host(HostCard::new(GIB));
    // SAFETY: no work is queued.
    let pool = unsafe { builder.compact_before_out_of_memory() }.premap(32 * MIB).build().unwrap();
    let block = Rc::new(pool.stream().alloc::<u8>(8 * MIB).unwrap());
    let (shared, other) = (Rc::clone(&block), pool.create_stream().unwrap());
    let record = move || shared.record_use(&other);
    // SAFETY: as above.
    let (released, recorded) = interleave(|| unsafe { pool.compact() }, (Call::Unmap, 1), record);
    assert_eq!((released.unwrap(), recorded.is_ok()), (24 * MIB, true));
}

#[test]
fn a_vector_that_shrinks_as_the_pool_falls_asleep_keeps_whole_chunks() {
    let pool = Pool::builder().host(HostCard::new(GIB)).build().unwrap();
    pool.stream().as_raw();
    let mut vec = DeviceVec::<u8>::with_capacity(pool.stream(), 64 * MIB).unwrap();
    vec.set_len(5 * MIB + 3).unwrap();
    let sleeper = pool.clone();
    // SAFETY: no work is queued.
    let sleep = move || unsafe { sleeper.sleep(Sleep::KeepContents) }.unwrap();
    interleave(|| vec.shrink_to_fit().unwrap(), (Call::IsCapturing, 0), sleep);
    pool.wake().unwrap();
    assert_eq!(vec.capacity(), 64 * MIB);
}

#[test]
fn no_scope_opens_while_an_ended_import_waits_for_the_context() {
    let pool = Pool::builder().host(HostCard::new(GIB)).build().unwrap();
    let buffer = pool.stream().alloc_dedicated::<u8>(MIB).unwrap();
    // SAFETY: nothing works on the block.
    let import = unsafe { pool.stream().import::<u8>(&buffer.export().unwrap()) }.unwrap();
    let ((), (was_open, opener)) = interleave(
        || drop(import),
        (Call::Synchronize, 0),
        move || {
            let (memory, stream) = (pool.graph_memory(), pool.stream().clone());
            let opener = thread::spawn(move || memory.scope(&stream).is_ok());
            // A thread that is blocked gives no sign, so this leaves it time to get past the lock.
            thread::sleep(Duration::from_millis(100));
            // The stream's own blocks come and go meanwhile.
            pool.stream().alloc::<u8>(MIB).unwrap();
            (opener.is_finished(), opener)
        },
    );
    assert!(!was_open);
    assert!(opener.join().unwrap());
}

#[test]
fn a_driver_or_a_host_that_has_no_overflow_gives_a_clear_error() {
    let card = HostCard::new(64 * MIB);
    let build = || Pool::builder().host(card.clone()).overflow(GIB).build();
    card.0.lock().overflow = Err(Code::INVALID_VALUE);
    let error = build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("lacks overflow to host memory"), "{error}");

    card.0.lock().overflow = Ok(8 * MIB);
    let pool = build().unwrap();
    let error = pool.stream().alloc::<u8>(74 * MIB).unwrap_err();
    assert_eq!((error.kind(), card.in_use()), (ErrorKind::CardFull, 0));
    assert!(error.to_string().contains("the host has no memory to overflow to"), "{error}");
    pool.stream().alloc::<u8>(72 * MIB).unwrap();
}

#[test]
fn the_host_gives_more_if_the_card_refuses_what_it_called_free() {
    let card = HostCard::new(256 * MIB);
    let pool = Pool::builder().host(card.clone()).overflow(GIB).build().unwrap();
    let other = Pool::builder().host(card).build().unwrap();
    // More than the pool leaves to libraries.
    let steal = move || other.stream().alloc::<u8>(34 * MIB).unwrap();
    let (block, _stolen) =
        interleave(|| pool.stream().alloc::<u8>(300 * MIB), (Call::Create, 0), steal);
    assert_eq!(block.unwrap().len(), pool.stats().held + pool.stats().peak_overflow);
    assert_eq!(pool.stats().held, 126 * MIB);
}

#[test]
fn threads_that_overflow_at_once_keep_within_the_bound() {
    let builder = Pool::builder().host(HostCard::new(GIB)).limit(2 * MIB).overflow(6 * MIB);
    let pool = builder.build().unwrap();
    let _full = pool.stream().alloc::<u8>(2 * MIB).unwrap();
    let other = pool.create_stream().unwrap();
    let rival = move || {
        let (other, (done, outcome)) = (other.clone(), mpsc::channel());
        let thread = thread::spawn(move || (other.alloc::<u8>(4 * MIB), done.send(())).0);
        // It waits for this thread's call before it gives up, and so must not be joined here.
        _ = outcome.recv_timeout(Duration::from_millis(50));
        thread
    };
    let (first, second) =
        interleave(|| pool.stream().alloc::<u8>(4 * MIB), (Call::Create, 0), rival);
    assert_eq!(second.join().unwrap().unwrap_err().kind(), ErrorKind::Limit);
    assert_eq!((first.unwrap().len(), pool.stats().peak_overflow), (4 * MIB, 4 * MIB));
}
