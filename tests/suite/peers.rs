//! Several devices, which only the host backend can supply here.

use vmpool::testing::HostCard;
use vmpool::{DeviceVec, ErrorKind, Pool};

use crate::common::*;
use crate::queued_work::stitched;

#[test]
fn old_new_and_remapped_chunks_are_all_open_to_a_peer() {
    let card = HostCard::new(GIB);
    let on = |card: HostCard| Pool::builder().host(card).build().unwrap();
    let (peer, pool) = (on(card.add_peer(GIB).unwrap()), on(card));
    let mut old = pool.stream().alloc::<u8>(2 * MIB).unwrap();
    assert_eq!(old.on(peer.stream()).unwrap_err().kind(), ErrorKind::InvalidRequest);
    assert!(pool.allow_peer(2).is_err());

    pool.allow_peer(peer.device()).unwrap();
    let [mut remapped, mut new] = stitched(&pool);
    let mut vec = DeviceVec::new(pool.stream());
    vec.resize(4 * MIB, 0).unwrap();
    let mut write_from_peer = |value| {
        for mut memory in
            [old.as_mut_slice(), new.as_mut_slice(), remapped.as_mut_slice(), vec.as_mut_slice()]
        {
            let last = memory.len() - 1;
            memory.on(peer.stream()).unwrap().set(last, value).unwrap();
            assert_eq!(memory.get(last).unwrap(), value);
        }
    };
    write_from_peer(1);
    // SAFETY: one thread uses the pools, and all their work is done.
    unsafe { pool.sleep(vmpool::Sleep::DiscardContents) }.and_then(|_| pool.wake()).unwrap();
    write_from_peer(2);
}

#[test]
fn memory_and_streams_of_different_machines_do_not_mix() {
    let [a, b] = [(); 2].map(|()| Pool::builder().host(HostCard::new(GIB)).build().unwrap());
    let (mut here, there) =
        (a.stream().alloc::<u8>(1).unwrap(), b.stream().alloc::<u8>(1).unwrap());
    for error in
        [here.copy_from(&there), here.record_use(b.stream()), a.stream().wait_for(b.stream())]
    {
        assert_eq!(error.unwrap_err().kind(), ErrorKind::InvalidRequest);
    }
}
