//! What other threads may do while a tag falls asleep or wakes.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::mpsc::channel;
use std::thread::{self, JoinHandle};

use super::interleave;
use crate::Stream;
use crate::bytes::{GIB, MIB};
use crate::driver::host::HostCard;
use crate::driver::{BEFORE_CALL, Call, Probe};
use crate::error::{ErrorKind, Result};
use crate::heap::BEFORE_PAUSE;
use crate::pool::{Pool, PoolBuilder, Tag};
use crate::relocate::Sleep;
use crate::vec::DeviceVec;

fn sleep(tag: &Tag) -> Result<usize> {
    // SAFETY: no test queues work on a tag's memory from here until it wakes.
    unsafe { tag.sleep(Sleep::KeepContents) }
}

/// A pool, a tag, a new stream, and that stream under the tag.
fn with_tag(builder: PoolBuilder) -> (Pool, Tag, Stream, Stream) {
    let pool = builder.build().unwrap();
    let (tag, base) = (pool.tag("a").unwrap(), pool.create_stream().unwrap());
    let tagged = tag.stream(&base).unwrap();
    (pool, tag, base, tagged)
}

/// Puts the tag to sleep, and runs `meanwhile` during the trim that comes first.
fn as_a_sleep_begins<T: 'static>(pool: &Pool, tag: &Tag, meanwhile: impl Fn() -> T + 'static) -> T {
    drop(pool.stream().alloc::<u8>(32 * MIB).unwrap());
    let (slept, outcome) = interleave(|| sleep(tag), (Call::Release, 0), meanwhile);
    slept.unwrap();
    outcome
}

#[test]
fn a_sleep_waits_for_work_on_memory_that_its_tag_has_only_just_taken() {
    let card = HostCard::new(GIB);
    let (pool, tag, base, tagged) = with_tag(Pool::builder().host(card.clone()));
    let plain = Cell::new(Some(base.alloc::<u8>(32 * MIB).unwrap()));
    let (gate, _block) = as_a_sleep_begins(&pool, &tag, move || {
        let (gate, mut plain) = (card.block(&tagged).unwrap(), plain.take().unwrap());
        plain.fill(1).unwrap();
        let address = plain.address();
        drop(plain);
        let block = tagged.alloc::<u8>(32 * MIB).unwrap();
        assert_eq!(block.address(), address);
        (gate, block)
    });
    assert!(!gate.is_closed());
    base.synchronize().unwrap();
}

#[test]
fn a_sleep_waits_for_the_poison_of_a_block_that_has_only_just_been_dropped() {
    let card = HostCard::new(GIB);
    let (pool, tag, base, tagged) = with_tag(Pool::builder().host(card.clone()).debug(true));
    let block = Cell::new(Some(tagged.alloc::<u8>(32 * MIB).unwrap()));
    let drop_it = move || (card.block(&tagged).unwrap(), drop(block.take())).0;
    assert!(!as_a_sleep_begins(&pool, &tag, drop_it).is_closed());
    base.synchronize().unwrap();
}

#[test]
fn a_sleep_that_fails_keeps_within_the_limit() {
    let (probe, builder) = (Probe::new(), Pool::builder().host(HostCard::new(GIB)));
    let (pool, tag, base, tagged) = with_tag(builder.limit(384 * MIB).probe(probe.clone()));
    let block = tagged.alloc_zeros::<u8>(384 * MIB).unwrap();
    let meanwhile = move || (base.alloc::<u8>(128 * MIB).unwrap(), probe.fail_nth(1)).0;
    let (slept, taken) = interleave(|| sleep(&tag), (Call::Download, 8), meanwhile);
    assert!(slept.is_err() && tag.is_asleep() && pool.stats().peak_held <= 384 * MIB);
    drop(taken);
    tag.wake().unwrap();
    assert_eq!(block.get(0).unwrap(), 0);
}

#[test]
fn a_tags_sleep_does_not_end_the_sleep_that_a_failure_has_caused() {
    let falls_asleep = |&n: &u64| {
        let (probe, builder) = (Probe::new(), Pool::builder().host(HostCard::new(GIB)));
        let (pool, tag, base, tagged) = with_tag(builder.probe(probe.clone()));
        let (_block, mut vec) = (tagged.alloc::<u8>(MIB).unwrap(), DeviceVec::new(&base));
        vec.resize(2 * MIB, 7_u8).unwrap();
        let (_fork, vec) = (vec.fork().unwrap(), Rc::new(RefCell::new(vec)));
        let (same, its_pool) = (Rc::clone(&vec), pool.clone());
        let write = move || {
            probe.fail_from(n);
            _ = same.borrow_mut().set(0, 1);
            probe.heal();
            _ = its_pool.shared().device.retry_owed();
            its_pool.is_asleep()
        };
        let (_, fell_asleep) = interleave(|| sleep(&tag), (Call::Download, 0), write);
        pool.wake().unwrap();
        assert_eq!(vec.borrow().get(1).unwrap(), 7);
        fell_asleep
    };
    assert!((0..40).filter(falls_asleep).count() > 0);
}

#[test]
fn a_tag_sleeps_and_wakes_in_the_middle_of_another_threads_job() {
    let (_pool, tag, base, tagged) = with_tag(Pool::builder().host(HostCard::new(GIB)));
    let block = tagged.alloc_from(&[7_u8]).unwrap();
    let meanwhile = move || {
        std::thread::scope(|scope| {
            scope.spawn(|| sleep(&tag).and_then(|released| tag.wake().map(|()| released))).join()
        })
    };
    let (other, released) = interleave(|| base.alloc::<u8>(8 * MIB), (Call::Create, 0), meanwhile);
    assert_eq!((other.unwrap().len(), released.unwrap().unwrap()), (8 * MIB, 2 * MIB));
    assert_eq!(block.get(0).unwrap(), 7);
}

/// Starts `step` on another thread, and returns once it has ended or has begun to wait for jobs.
fn run_until_it_waits<T: Send + 'static>(
    step: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    let (waits, is_waiting) = channel();
    let thread = thread::spawn(move || {
        BEFORE_PAUSE.set(Some(waits));
        step()
    });
    _ = is_waiting.recv();
    thread
}

#[test]
fn a_sleep_waits_for_an_exports_fill() {
    let (_pool, tag, _base, tagged) = with_tag(Pool::builder().host(HostCard::new(GIB)));
    let mut vec = DeviceVec::new(&tagged);
    vec.resize(3 * MIB, 7_u8).unwrap();
    let block = vec.into_buffer().unwrap();
    let meanwhile = move || {
        let tag = tag.clone();
        run_until_it_waits(move || sleep(&tag))
    };
    let (ticket, sleeper) = interleave(|| block.export(), (Call::Fill, 0), meanwhile);
    sleeper.join().unwrap().unwrap();
    assert!(ticket.err().is_none_or(|error| error.kind() == ErrorKind::Asleep));
    tagged.synchronize().unwrap();
}

#[test]
fn a_wake_waits_for_a_write_whose_failure_leaves_more_to_bring_back() {
    let mut tried = 0;
    for n in 0..40 {
        let (probe, builder) = (Probe::new(), Pool::builder().host(HostCard::new(GIB)));
        let pool = builder.probe(probe.clone()).build().unwrap();
        let [(mut first, _a), (mut second, _b)] = [(); 2].map(|()| {
            let mut vec = DeviceVec::new(&pool.create_stream().unwrap());
            vec.resize(2 * MIB, 7_u8).unwrap();
            let fork = vec.fork().unwrap();
            (vec, fork)
        });
        let ((stopped, has_stopped), (go, may_go)) = (channel(), channel::<()>());
        // It stops between the unmap and the map of its write.
        let writer = thread::spawn(move || {
            let stage = Cell::new(0);
            BEFORE_CALL.set(Some(Box::new(move |call| match (stage.get(), call) {
                (0, Call::Unmap) => stage.set(1),
                (1, Call::Map) => _ = (stage.set(2), stopped.send(()), may_go.recv()),
                _ => {}
            })));
            _ = second.set(0, 1);
            drop(BEFORE_CALL.take());
            second
        });
        has_stopped.recv().unwrap();
        probe.fail_from(n);
        _ = first.set(0, 1);
        probe.heal();
        _ = pool.shared().device.retry_owed();
        tried += usize::from(pool.is_asleep());
        let (waking, is_asleep) = (pool.clone(), pool.is_asleep());
        let waker = run_until_it_waits(move || waking.wake());
        assert_eq!(pool.is_asleep(), is_asleep, "the wake did not wait for the write");
        probe.fail_from(0);
        go.send(()).unwrap();
        let second = writer.join().unwrap();
        probe.heal();
        _ = waker.join().unwrap();
        pool.wake().unwrap();
        assert_eq!(second.get(1).unwrap(), 7);
    }
    assert!(tried > 0);
}
