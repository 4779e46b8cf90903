//! What other threads may do while a tag falls asleep or wakes.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::interleave;
use crate::Stream;
use crate::bytes::{GIB, MIB};
use crate::driver::host::HostCard;
use crate::driver::{Call, Probe};
use crate::error::Result;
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
