//! Forks share memory, and never see each other's writes.

use vmpool::{DeviceVec, ErrorKind, Pool, Result, Sleep};

use crate::common::*;

/// `len` bytes of 1, in a vector that has room for `capacity`.
fn ones(pool: &Pool, len: usize, capacity: usize) -> DeviceVec<u8> {
    let mut vec = DeviceVec::with_max_capacity(pool.stream(), GIB).unwrap();
    vec.reserve_exact(capacity).and_then(|()| vec.resize(len, 1)).unwrap();
    vec
}

#[test]
fn eight_forks_hold_one_prefix_and_their_own_tails() {
    let rig = Rig::new();
    // The prefix ends with a chunk, or far inside one.
    for capacity in [65 * MIB, 100 * MIB] {
        let pool = rig.pool();
        let mut prefix = ones(&pool, 64 * MIB + 5, capacity);
        let mut forks = [(); 8].map(|()| prefix.fork().unwrap());
        forks.iter_mut().zip(2..).for_each(|(fork, value)| fork.push(value).unwrap());
        drop(prefix);
        pool.trim().unwrap();
        assert_eq!((pool.stats().held, pool.stats().live), (80 * MIB, 80 * MIB));
        for (fork, value) in forks.into_iter().zip(2..) {
            let shared = if value == 9 { 0 } else { 64 * MIB };
            assert_eq!((fork.shared_bytes(), fork.held_bytes()), (shared, 66 * MIB - shared));
            assert_eq!(fork.slice(64 * MIB + 3..).unwrap().to_vec().unwrap(), [1, 1, value]);
            assert_all(fork.slice(63 * MIB..64 * MIB).unwrap(), 1);
            check(&pool);
        }
        assert_eq!(pool.stats().live, 0);
    }
}

#[test]
fn no_safe_write_reaches_the_other_vector() {
    type Write = fn(&mut DeviceVec<u8>) -> Result<()>;
    let writes: [Write; 17] = [
        |vec| vec.set(3, 2),
        |vec| vec.fill(2),
        |vec| vec.upload(&vec![2; vec.len()]),
        |vec| vec.copy_from(&vec.stream().alloc_zeros(vec.len())?),
        |vec| vec.as_mut_slice().fill(2),
        |vec| vec.slice_mut(MIB..3 * MIB)?.fill(2),
        |vec| vec.on(&vec.stream().clone())?.fill(2),
        |vec| vec.split_at_mut(3)?.0.fill(2),
        |vec| vec.chunks_mut(MIB)?.try_for_each(|mut chunk| chunk.set(0, 2)),
        |vec| vec.copy_within(..9, 3 * MIB),
        |vec| vec.insert(3, 2),
        |vec| vec.remove(3).map(drop),
        |vec| vec.swap_remove(3).map(drop),
        |vec| vec.set_len(3).and_then(|()| vec.push(2)),
        |vec| vec.set_len(3).and_then(|()| vec.extend(0..9)),
        |vec| vec.set_len(3).and_then(|()| vec.spare_capacity_mut().fill(2)),
        |vec| std::mem::replace(vec, DeviceVec::new(vec.stream())).into_buffer()?.fill(2),
    ];
    let rig = Rig::new();
    // The debug mode writes too, to what is freed.
    let pool = rig.builder().debug(true).max_chunk(2 * MIB).build().unwrap();
    let contents: Vec<_> = (0..4 * MIB + 9).map(|at| (at % 251) as u8).collect();
    for (index, write) in writes.into_iter().enumerate() {
        let mut writer = DeviceVec::from_slice(pool.stream(), &contents).unwrap();
        let (mut alone, mut other) = (writer.try_clone().unwrap(), writer.fork().unwrap());
        if index % 2 == 0 {
            std::mem::swap(&mut writer, &mut other);
        }
        write(&mut writer).and_then(|()| write(&mut alone)).unwrap();
        assert!(writer.to_vec().unwrap() == alone.to_vec().unwrap(), "write {index}");
        drop(writer);
        assert!(other.to_vec().unwrap() == contents, "write {index}");
        check(&pool);
    }
}

#[test]
fn a_write_copies_only_its_chunk_and_keeps_the_address() {
    let (rig, pool) = Rig::with(|builder| builder.max_chunk(2 * MIB));
    let mut vec = ones(&pool, 8 * MIB, 0);
    let blocker = rig.block(pool.stream());
    let mut fork = vec.fork().unwrap();
    fork.push(2).and_then(|()| vec.push(3)).unwrap();
    assert!(blocker.holds(), "neither forking nor appending waits");
    drop(blocker);
    let address = fork.address();
    fork.set(5 * MIB, 4).unwrap();
    assert_eq!((fork.address(), fork.shared_bytes()), (address, 6 * MIB));
    assert_eq!((vec.get(5 * MIB).unwrap(), fork.get(5 * MIB).unwrap()), (1, 4));
    assert_eq!(pool.stats().live, 14 * MIB);
    drop(vec);
    assert_eq!(calls_of(&pool, || fork.fill(5).unwrap()), 0, "the last one left copies nothing");
}

#[test]
fn a_write_with_no_room_for_its_copy_fails_and_changes_nothing() {
    let (_rig, pool) = Rig::with_limit(12 * MIB);
    let mut vec = ones(&pool, 8 * MIB, 0);
    let mut fork = vec.fork().unwrap();
    assert_eq!(fork.as_mut_slice().address(), 0);
    for outcome in [fork.set(0, 2), fork.as_mut_slice().fill(2), fork.as_mut_slice().set(9, 2)] {
        assert_fails(outcome, ErrorKind::Limit);
    }
    [&vec, &fork].into_iter().for_each(|vec| assert_all(vec, 1));
    Stamped::new(pool.stream(), 4 * MIB, 1).unwrap().verify();
}

#[test]
fn a_stream_that_is_reading_a_dropped_fork_still_sees_its_old_contents() {
    let (rig, pool) = Rig::with_pool();
    let recorded = pool.create_stream().unwrap();
    let mut vec = ones(&pool, 4 * MIB, 0);
    let (fork, mut witness) = (vec.fork().unwrap(), recorded.alloc::<u8>(4 * MIB).unwrap());
    let blocker = rig.block(&recorded);
    witness.copy_from(&fork).unwrap();
    drop(fork);
    vec.fill(2).unwrap();
    assert_all(&vec, 2);
    drop(blocker);
    assert_all(&witness, 1);
}

#[test]
fn forks_still_share_after_a_sleep_or_a_move() {
    let (_rig, pool) = Rig::with_pool();
    let mut vec = DeviceVec::new(pool.stream());
    vec.resize(2 * MIB, 1_u8).unwrap();
    let mut fork = vec.fork().unwrap();
    sleep_and_wake(&pool, Sleep::KeepContents).unwrap();
    assert_eq!(pool.stats().held, 2 * MIB);
    vec.reserve(GIB).unwrap();
    assert_eq!(vec.shared_bytes(), 2 * MIB);
    fork.fill(2).unwrap();
    assert_all(&vec, 1);
    assert_all(&fork, 2);
    check(&pool);
}

#[test]
fn a_shortened_fork_lets_go_of_the_rest() {
    let (_rig, pool) = Rig::with_pool();
    let mut vec = ones(&pool, 16 * MIB, 0);
    let mut fork = vec.fork().unwrap();
    fork.truncate(KIB);
    pool.stream().synchronize().and_then(|()| fork.shrink_to_fit()).unwrap();
    assert_eq!((fork.capacity(), vec.shared_bytes()), (2 * MIB, 0));
    assert_all(&fork, 1);
    check(&pool);
}

#[test]
fn a_capture_may_append_to_a_fork_but_not_copy_for_it() {
    let (rig, pool) = Rig::with_pool();
    let mut vec = ones(&pool, 2 * MIB + 1, 0);
    let mut fork = vec.fork().unwrap();
    let graph = rig.capture(pool.stream(), || {
        assert_fails(vec.fork(), ErrorKind::Capturing);
        assert_fails(fork.set(0, 2), ErrorKind::Capturing);
        fork.push(1).unwrap();
    });
    graph.launch(pool.stream());
    assert_all(&fork, 1);
}

#[test]
fn a_forks_spare_capacity_follows_its_tail_and_not_the_prefix() {
    let (_rig, pool) = Rig::with_pool();
    let mut prefix = DeviceVec::<u8>::with_capacity(pool.stream(), 256 * MIB).unwrap();
    prefix.set_len(256 * MIB).unwrap();
    let mut fork = prefix.fork().unwrap();
    fork.push(1).unwrap();
    assert_eq!(pool.stats().held, 258 * MIB);
}
