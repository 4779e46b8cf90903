//! Vectors run out of memory before they run out of addresses. Only the host backend can say how
//! many of those there are.

use vmpool::testing::{HostCard, Probe};
use vmpool::{DeviceVec, ErrorKind, Pool, Result};

use crate::common::*;

const TIB: usize = 1 << 40;

/// A pool with few chunks, since a process may have only so many mappings.
fn pool_on(card: &HostCard, probe: &Probe) -> Pool {
    Pool::builder().host(card.clone()).max_chunk(4 * GIB).probe(probe.clone()).build().unwrap()
}

fn unwritten(pool: &Pool, len: usize) -> Result<DeviceVec<u8>> {
    let mut vec = DeviceVec::with_capacity(pool.stream(), len)?;
    vec.set_len(len).map(|()| vec)
}

#[test]
fn vectors_that_have_shrunk_give_their_addresses_to_others() {
    for len in [512 * MIB, 16 * GIB] {
        // Each keeps a granule, and its first range has addresses for the whole card.
        let card = HostCard::new(len + 4 * GIB).with_address_space(9 * TIB);
        let pool = pool_on(&card, &Probe::new());
        let mut kept = Vec::new();
        let error = loop {
            let mut vec = match unwritten(&pool, len) {
                Ok(vec) => vec,
                Err(error) => break error,
            };
            let address = vec.address();
            vec.truncate(0);
            vec.shrink_to_fit().and_then(|()| vec.push(kept.len() as u8)).unwrap();
            assert_eq!(vec.address(), address);
            kept.push(vec);
        };
        assert_eq!((error.kind(), kept.len()), (ErrorKind::CardFull, 2049));
        kept.iter().zip(0..).for_each(|(vec, n)| assert_eq!(vec.get(0).unwrap(), n as u8));
        // They can still grow, and move to do so.
        kept.truncate(1500);
        kept[1499].reserve(GIB).unwrap();
        assert_eq!(kept[1499].get(0).unwrap(), 1499_usize as u8);
        check(&pool);
    }
}

#[test]
fn forks_take_few_more_addresses_than_they_map() {
    let card = HostCard::new(80 * GIB).with_address_space(14 * TIB);
    let pool = pool_on(&card, &Probe::new());
    let mut parent = unwritten(&pool, 512 * MIB).unwrap();
    let mut fixed = DeviceVec::<u8>::with_max_capacity(pool.stream(), 8 * GIB).unwrap();
    let address = fixed.address();
    let mut forks: Vec<_> = (0..10_000).map(|_| parent.fork().unwrap()).collect();
    forks[9999].reserve(GIB).unwrap();
    fixed.reserve(GIB).and_then(|()| fixed.shrink_to_fit()).unwrap();
    pool.trim().and_then(|_| fixed.reserve(8 * GIB)).unwrap();
    assert_eq!(fixed.address(), address);
}

#[test]
fn a_fork_takes_over_the_one_just_dropped_with_no_wait_and_no_mapping() {
    let (card, probe) = (HostCard::new(80 * GIB), Probe::new());
    let pool = pool_on(&card, &probe);
    let mut parent = unwritten(&pool, 512 * MIB).unwrap();
    parent.extend_from_slice(&[1, 2]).unwrap();
    let gate = card.block(pool.stream()).unwrap();
    parent.fork().unwrap().push(3).unwrap();
    let calls = calls_of(&pool, || (0..2000).for_each(|_| parent.fork().unwrap().push(3).unwrap()));
    assert_eq!((calls, gate.is_closed()), (0, true));
    let mut fork = parent.fork().unwrap();
    fork.set(0, 9).and_then(|()| fork.push(4)).unwrap();
    assert_eq!(fork.slice(512 * MIB..).unwrap().to_vec().unwrap(), [1, 2, 4]);
    assert_ne!(parent.get(0).unwrap(), 9);
    check(&pool);
}

#[test]
fn a_dropped_fork_that_has_lost_a_chunk_is_not_taken_over() {
    for (kept, lost) in [(8 * MIB, 32 * MIB), (4 * MIB, 8 * MIB), (64 * MIB, 16 * MIB)] {
        let pool = pool_on(&HostCard::new(80 * GIB), &Probe::new());
        let mut parent = unwritten(&pool, kept).unwrap();
        parent.reserve_exact(lost).and_then(|()| parent.set_len(kept + lost)).unwrap();
        parent.fork().unwrap().push(1).unwrap();
        parent.truncate(kept);
        parent.shrink_to_fit().and_then(|()| pool.stream().synchronize()).unwrap();
        // This splits the chunk that the shrink has freed, which unmaps it from the dropped fork.
        parent.push(2).unwrap();
        let mut fork = parent.fork().unwrap();
        fork.push(3).unwrap();
        assert_eq!(fork.slice(kept..).unwrap().to_vec().unwrap(), [2, 3]);
        check(&pool);
    }
}

#[test]
fn forks_that_are_dropped_ahead_of_their_stream_do_not_pile_up() {
    let (card, probe) = (HostCard::new(80 * GIB), Probe::new());
    let pool = pool_on(&card, &probe);
    // Neither can take over the other's.
    let mut parents = [(); 2].map(|()| unwritten(&pool, 512 * MIB).unwrap());
    let mut most = 0;
    for turn in 0..3000 {
        std::mem::forget(card.block(pool.stream()).unwrap());
        parents[turn % 2].fork().unwrap();
        most = most.max(probe.open_handles());
    }
    assert!(most < 4000, "{most} ranges, mappings and events");
}
