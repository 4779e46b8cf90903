//! Copies, fills, views and alignment.

use std::fmt::Debug;

use vmpool::testing::Probe;
use vmpool::{ErrorKind, Pod, Stream};

use crate::common::*;

#[test]
fn copies_and_fills_are_exact_across_chunk_boundaries() {
    let (_rig, pool) = Rig::with_pool();
    let [mut in_window, mut in_primary_mapping] = stitched(&pool);
    for (buffer, edge) in [(&mut in_window, 64 * MIB), (&mut in_primary_mapping, 32 * MIB)] {
        for over in [1, 128] {
            let pattern: Vec<_> = (0..2 * over).map(|n| (n % 200) as u8 + 1).collect();
            let framed = |middle: &[u8]| [&[0], middle, &[0]].concat();
            let (inner, outer) = (edge - over..edge + over, edge - over - 1..edge + over + 1);
            buffer.slice_mut(outer.clone()).unwrap().fill(0).unwrap();
            buffer.slice_mut(inner.clone()).unwrap().fill(9).unwrap();
            assert_eq!(
                buffer.slice(outer.clone()).unwrap().to_vec().unwrap(),
                framed(&vec![9; 2 * over])
            );
            let source = pool.stream().alloc_from(&pattern).unwrap();
            buffer.slice_mut(inner).unwrap().copy_from(&source).unwrap();
            assert_eq!(buffer.slice(outer).unwrap().to_vec().unwrap(), framed(&pattern));
        }
    }
}

#[test]
fn any_value_fills_at_any_offset() {
    fn try_fill<T: Pod + PartialEq + Debug>(stream: &Stream, value: T) {
        for len in [1, 7, 40_001] {
            let mut buffer = stream.alloc_zeros::<T>(len + 2).unwrap();
            buffer.slice_mut(1..=len).unwrap().fill(value).unwrap();
            let expected = [&[T::zeroed()], &vec![value; len][..], &[T::zeroed()]].concat();
            assert!(buffer.to_vec().unwrap() == expected, "{len} of {value:?}");
        }
    }
    let (_rig, pool) = Rig::with_pool();
    try_fill(pool.stream(), 0x0102_u16);
    try_fill(pool.stream(), 1.5_f32);
    try_fill(pool.stream(), 0x0102_0304_0102_0304_u64);
    try_fill(pool.stream(), std::f64::consts::PI);
    try_fill(pool.stream(), [1_u8, 2, 3]);
    try_fill(pool.stream(), [0x0102_u16; 3]);
    try_fill(pool.stream(), ());
}

#[test]
fn every_alignment_holds_among_one_byte_blocks() {
    let (_rig, pool) = Rig::with_pool();
    let mut kept = Vec::new();
    for align in (0..=26).map(|bits| 1 << bits) {
        for len in [1, 3 * MIB + 1] {
            let buffer = pool.stream().alloc_aligned::<u8>(len, align).unwrap();
            assert_eq!(buffer.address() % align.max(256) as u64, 0);
            kept.push(Stamped::over(buffer, kept.len()).unwrap());
            kept.push(Stamped::new(pool.stream(), 1, kept.len()).unwrap());
        }
    }
    kept.iter().for_each(Stamped::verify);
    check(&pool);
}

#[test]
fn an_empty_buffer_holds_nothing() {
    let (_rig, pool) = Rig::with_pool();
    let (mut empty, units) =
        (pool.stream().alloc::<f32>(0).unwrap(), pool.stream().alloc::<()>(5).unwrap());
    empty.fill(1.0).unwrap();
    assert_eq!((empty.to_vec().unwrap().len(), units.to_vec().unwrap().len()), (0, 5));
    assert_eq!(pool.stats().held, 0);
}

#[test]
#[allow(clippy::reversed_empty_ranges)]
fn bad_ranges_and_lengths_are_errors_that_change_nothing() {
    let (_rig, pool) = Rig::with_pool();
    let mut buffer = pool.stream().alloc_from(&[1_u8, 2, 3]).unwrap();
    let longer = pool.stream().alloc::<u8>(4).unwrap();
    let errors = [
        buffer.slice(..4).map(drop),
        buffer.slice(2..1).map(drop),
        buffer.get(usize::MAX).map(drop),
        buffer.set(3, 0),
        buffer.upload(&[0; 2]),
        buffer.download(&mut [0; 4]),
        buffer.copy_from(&longer),
        buffer.as_slice().cast::<u16>().map(drop),
        buffer.slice(1..).unwrap().cast::<u16>().map(drop),
        buffer.as_mut_slice().split_at(4).map(drop),
    ];
    errors.into_iter().for_each(|error| assert_fails(error, ErrorKind::InvalidRequest));
    assert_eq!(buffer.try_clone().unwrap().to_vec().unwrap(), [1, 2, 3]);
}

#[test]
fn work_on_one_buffer_stays_in_order_across_streams() {
    let (rig, pool) = Rig::with_pool();
    let (b, c) = (pool.create_stream().unwrap(), pool.create_stream().unwrap());
    let mut buffer = pool.stream().alloc::<u8>(3).unwrap();
    let _blockers = [rig.block(pool.stream()), rig.block(&b)];
    buffer.fill(1).unwrap();
    buffer.on(&b).unwrap().slice_mut(1..).unwrap().fill(2).unwrap();
    buffer.on(&c).unwrap().set(2, 3).unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [1, 2, 3]);
}

#[test]
fn buffers_outlive_their_pool_and_stream_handles() {
    let (rig, probe) = (Rig::new(), Probe::new());
    let pool = rig.probed(&probe).build().unwrap();
    let stream = pool.create_stream().unwrap();
    let blocks = [KIB, KIB, 8 * MIB].map(|size| Stamped::new(&stream, size, size).unwrap());
    drop((pool, stream));
    // A handle taken from a buffer opens the stream again.
    let late = Stamped::new(&blocks[0].buffer.stream().clone(), KIB, 3).unwrap();
    let later = Stamped::new(late.buffer.stream(), KIB, 4).unwrap();
    blocks.iter().chain([&late, &later]).for_each(Stamped::verify);
    drop((blocks, late, later));
    assert_eq!(probe.open_handles(), 0);
}

#[test]
fn a_dedicated_block_is_one_chunk_that_goes_back_after_its_free() {
    let (rig, probe) = (Rig::new(), Probe::new());
    let pool = rig.probed(&probe).build().unwrap();
    let _first = pool.stream().alloc::<u8>(1).unwrap();
    let before = probe.open_handles();
    let block = Stamped::over(pool.stream().alloc_dedicated(GIB + 1).unwrap(), 1).unwrap();
    assert_eq!(probe.open_handles() - before, 2, "one chunk and one mapping");
    compact(&pool).unwrap();
    block.verify();
    drop(block);
    assert_eq!(pool.trim().unwrap(), GIB + 2 * MIB);
}

#[test]
fn adopting_a_stream_twice_gives_the_same_stream() {
    let (_rig, pool) = Rig::with_pool();
    // SAFETY: the default streams are always valid, and the pool's own outlives the result.
    let adopt = |raw: usize| unsafe { pool.adopt_stream(raw as _) };
    assert_eq!(adopt(0).unwrap(), adopt(1).unwrap());
    assert_eq!(&adopt(pool.stream().as_raw() as usize).unwrap(), pool.stream());
    assert_ne!(adopt(2).unwrap(), adopt(0).unwrap());
    assert_eq!(adopt(0).unwrap().alloc_from(&[7_u8]).unwrap().to_vec().unwrap(), [7]);
}

#[test]
fn blocks_of_every_class_can_be_aligned_to_512_beside_others_that_are_not() {
    let (_rig, pool) = Rig::with_pool();
    let odd = pool.stream().reserve(MIB + 256).unwrap();
    let mut blocks = vec![odd.stream().alloc::<u8>(256).unwrap()];
    drop(odd);
    for bytes in (1..300 * KIB).step_by(251) {
        blocks.push(pool.stream().alloc(bytes).unwrap());
        let wide = pool.stream().alloc_aligned::<u8>(bytes, 512).unwrap();
        assert_eq!(wide.address() % 512, 0, "{bytes}");
        blocks.extend((bytes % 3 == 0).then_some(wide));
    }
    assert_eq!(pool.stats().live, blocks.iter().map(|block| block.len()).sum::<usize>());
    check(&pool);
}
