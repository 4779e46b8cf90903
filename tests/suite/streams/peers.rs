//! Several devices, which only the host backend can supply here.

use vmpool::testing::HostCard;
use vmpool::{DeviceVec, ErrorKind};

use crate::common::*;

#[test]
fn old_new_and_remapped_chunks_are_all_open_to_a_peer() {
    let card = HostCard::new(GIB);
    let (peer, pool) = (host_pool(card.add_peer(GIB).unwrap()), host_pool(card));
    let mut old = pool.stream().alloc::<u8>(2 * MIB).unwrap();
    assert_fails(old.on(peer.stream()), ErrorKind::InvalidRequest);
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
    sleep_and_wake(&pool, vmpool::Sleep::DiscardContents).unwrap();
    write_from_peer(2);
}

#[test]
fn memory_and_streams_of_different_machines_do_not_mix() {
    let [a, b] = [(); 2].map(|()| host_pool(HostCard::new(GIB)));
    let (mut here, there) =
        (a.stream().alloc::<u8>(1).unwrap(), b.stream().alloc::<u8>(1).unwrap());
    for error in
        [here.copy_from(&there), here.record_use(b.stream()), a.stream().wait_for(b.stream())]
    {
        assert_fails(error, ErrorKind::InvalidRequest);
    }
}
