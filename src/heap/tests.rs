//! The lock is free whenever the driver is slow.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crate::backend::Call;
use crate::bytes::{GIB, MIB};
use crate::memory::BEFORE_CALL;
use crate::testing::HostCard;
use crate::{DeviceVec, Pool};

#[test]
fn other_streams_go_on_during_every_wait_and_every_mapping_call() {
    let card = HostCard::new(GIB);
    let pool = Pool::builder().host(card.clone()).limit(200 * MIB).build().unwrap();
    let (stream, guest) = (pool.stream(), pool.create_stream().unwrap());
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
    let _gate = card.block(&guest).unwrap();
    lent.record_use(&guest).unwrap();
    drop(lent);
    drop(DeviceVec::<u8>::with_capacity(stream, 100 * MIB).unwrap());
    pool.trim().unwrap();

    BEFORE_CALL.set(None);
    assert!(waits.get() >= 2, "a shortage and a trim each waited");
}
