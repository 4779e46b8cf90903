//! Other ways to hold memory: in parts, on several streams, by address, and through a stream alone.

use vmpool::testing::Probe;
use vmpool::{DeviceBuffer, DeviceVec, ErrorKind, MemoryKind, Result};

use crate::common::*;

#[track_caller]
fn assert_refused<T>(outcome: Result<T>) {
    assert_fails(outcome, ErrorKind::InvalidRequest);
}

#[test]
fn parts_are_those_of_a_slice() {
    let (rig, values) = (Rig::new(), [1_u16, 2, 3, 4, 5]);
    let mut buffer = rig.pool().stream().alloc_from(&values).unwrap();
    for index in 0..=5 {
        let (front, back) = buffer.split_at(index).unwrap();
        assert_eq!((&*front.to_vec().unwrap(), &*back.to_vec().unwrap()), values.split_at(index));
    }
    for size in [1, 2, 5, usize::MAX] {
        assert!(
            buffer.chunks(size).unwrap().map(|it| it.to_vec().unwrap()).eq(values.chunks(size))
        );
    }
    for (index, mut chunk) in buffer.chunks_mut(2).unwrap().rev().enumerate() {
        chunk.fill(index as u16).unwrap();
    }
    buffer.split_at_mut(1).unwrap().1.set(0, 9).unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [2, 9, 1, 1, 0]);
    assert_eq!(buffer.slice(..0).unwrap().chunks(1).unwrap().len(), 0);
    assert_refused(buffer.split_at(6));
    assert_refused(buffer.split_at_mut(6));
    assert_refused(buffer.chunks(0));
    assert_refused(buffer.chunks_mut(0));
}

#[test]
fn a_vectors_parts_end_at_its_length() {
    let rig = Rig::new();
    let mut vec = DeviceVec::from_slice(rig.pool().stream(), &[1_u8, 2, 3]).unwrap();
    vec.reserve(9).unwrap();
    vec.copy_within(1.., 0).unwrap();
    vec.chunks_mut(2).unwrap().next_back().unwrap().fill(7).unwrap();
    assert_eq!(vec.split_at(1).unwrap().1.to_vec().unwrap(), [3, 7]);
    assert_refused(vec.copy_within(..2, 2));
}

#[test]
fn copying_within_is_as_for_a_slice_at_any_overlap() {
    let rig = Rig::new();
    let (pool, len) = (rig.pool(), 3 * MIB);
    let mut values: Vec<_> = (0..len as u32).collect();
    let mut buffer = pool.stream().alloc_from(&values).unwrap();
    let overlapping = [1, MIB + 1].into_iter().flat_map(|by| [(by..len, 0), (0..len - by, by)]);
    for (from, to) in overlapping.chain([(0..5, 5), (2..9, 4), (3..9, 3), (7..7, len)]) {
        buffer.copy_within(from.clone(), to).unwrap();
        values.copy_within(from.clone(), to);
        assert!(buffer.to_vec().unwrap() == values, "{from:?} to {to}");
    }
    for (from, to) in [(0..len + 1, 0), (0..2, len - 1), (0..1, usize::MAX)] {
        assert_refused(buffer.copy_within(from, to));
    }
    assert_eq!(pool.stats().live, 4 * len);
}

#[test]
fn readers_on_several_streams_come_after_one_write_and_before_the_next() {
    let (_rig, pool) = Rig::with_pool();
    let readers = new_streams::<2>(&pool);
    let mut copies = readers.each_ref().map(|it| it.alloc_zeros::<u8>(MIB).unwrap());
    let mut shared = pool.stream().alloc::<u8>(MIB).unwrap();
    shared.fill(1).unwrap();
    let views = readers.each_ref().map(|it| shared.as_slice_on(it).unwrap());
    assert_eq!(views.map(|view| view.stream()), readers.each_ref());
    copies.iter_mut().zip(views).for_each(|(copy, view)| copy.copy_from(view).unwrap());
    shared.fill(2).unwrap();
    assert_all(&shared, 2);
    copies.iter().for_each(|copy| assert_all(copy, 1));
}

#[test]
fn a_reader_delays_reuse_even_across_a_raw_address() {
    let (rig, pool) = Rig::with_limit(2 * MIB);
    let (buffer, reader) =
        (pool.stream().alloc::<u8>(2 * MIB).unwrap(), pool.create_stream().unwrap());
    buffer.as_slice_on(&reader).unwrap();
    let _busy = rig.block(&reader);
    // SAFETY: the address has no other owner.
    drop(unsafe { DeviceBuffer::<u8>::from_raw(&pool, buffer.into_raw(), 0) }.unwrap());
    assert_eq!(pool.stats().waiting, 2 * MIB);
}

#[test]
fn a_raw_buffer_stays_live_and_comes_back_once() {
    let (rig, probe) = (Rig::new(), Probe::new());
    let pool = rig.probed(&probe).build().unwrap();
    // SAFETY: no address has another owner.
    let take = |pool, address, len| unsafe { DeviceBuffer::<u16>::from_raw(pool, address, len) };
    let address = pool.create_stream().unwrap().alloc_from(&[1_u8; 6]).unwrap().into_raw();
    assert_eq!(pool.stats().live, 6);
    let other = rig.pool();
    for (pool, address, len) in
        [(&pool, address, 4), (&pool, address + 2, 1), (&pool, 0, 1), (&other, address, 3)]
    {
        assert_refused(take(pool, address, len));
    }
    assert_eq!(take(&pool, address, 3).unwrap().to_vec().unwrap(), [0x101; 3]);
    assert_refused(take(&pool, address, 3));
    let empty = pool.stream().alloc::<u16>(0).unwrap().into_raw();
    assert!(take(&pool, empty, 0).unwrap().is_empty());
    drop(pool);
    assert_eq!(probe.open_handles(), 0);
}

#[test]
fn a_stream_leads_to_its_pool_after_every_handle_is_gone() {
    let (rig, probe) = (Rig::new(), Probe::new());
    let pool = rig.builder().memory(MemoryKind::Pinned).probe(probe.clone()).build().unwrap();
    let reservation = pool.create_stream().unwrap().reserve(2 * MIB).unwrap();
    assert_eq!(reservation.stream().pool().unwrap().stream(), pool.stream());
    drop(pool);
    for value in 0..3 {
        let pool = reservation.stream().pool().unwrap();
        let mut buffer = pool.alloc_host::<u8>(MIB).unwrap();
        buffer.on(pool.stream()).unwrap().fill(value).unwrap();
        assert_eq!(buffer.as_slice().unwrap()[MIB - 1], value);
        assert_eq!((pool.stats().live, pool.stats().reserved), (MIB, 2 * MIB));
        check(&pool);
    }
    drop(reservation);
    assert_eq!(probe.open_handles(), 0);
}
