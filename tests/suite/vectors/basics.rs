//! `DeviceVec` against `Vec`, and what it promises beyond that.

use std::fmt::Debug;

use proptest::prelude::*;
use vmpool::testing::Probe;
use vmpool::{DeviceVec, ErrorKind, Pod, Pool};

use crate::common::*;

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C, align(1024))]
struct Wide([u8; 1024]);

// SAFETY: it is 1024 plain bytes with no padding.
unsafe impl bytemuck::Zeroable for Wide {}
// SAFETY: as above.
unsafe impl Pod for Wide {}

/// Applies operation `which` to both vectors. `at` may be out of range; `count` is scaled to the type.
fn step<T: Pod + PartialEq + Debug>(
    (ours, model): (&mut DeviceVec<T>, &mut Vec<T>),
    (which, at, count): (u8, usize, usize),
    make: fn(usize) -> T,
) -> vmpool::Result<()> {
    let at = at * (model.len() + 1) / 90;
    let count = if count % 3 == 0 { count * 2 * KIB / size_of::<T>().max(1) } else { count % 9 };
    let (value, values) = (make(at + count), || (at..at + count).map(make));
    let (len, stream) = (model.len(), ours.stream().clone());
    match which {
        0 => ours.push(value).map(|()| model.push(value)),
        1 => ours.pop().map(|popped| assert_eq!(popped, model.pop())),
        2 if at > len => {
            assert!(ours.insert(at, value).is_err() && ours.split_off(at).is_err());
            Ok(())
        }
        2 => ours.insert(at, value).map(|()| model.insert(at, value)),
        3..=5 if at >= len => {
            assert!(
                ours.remove(at).is_err()
                    && ours.swap_remove(at).is_err()
                    && ours.set(at, value).is_err()
            );
            Ok(())
        }
        3 => ours.remove(at).map(|removed| assert_eq!(removed, model.remove(at))),
        4 => ours.swap_remove(at).map(|removed| assert_eq!(removed, model.swap_remove(at))),
        5 => ours.set(at, value).map(|()| model[at] = value),
        6 => ours.extend(values()).map(|()| model.extend(values())),
        7 => ours.extend(values().filter(|_| true)).map(|()| model.extend(values())),
        8 => ours.resize(count, value).map(|()| model.resize(count, value)),
        9 => {
            ours.truncate(at);
            model.truncate(at);
            Ok(())
        }
        10 => ours.shrink_to_fit(),
        11 => ours.reserve(count).map(|()| assert!(ours.capacity() >= len + count)),
        12 => {
            let mut tail = ours.split_off(at.min(len))?;
            ours.push(value)?;
            model.insert(at.min(len), value);
            ours.append(&mut tail).map(|()| assert!(tail.is_empty()))
        }
        13 => {
            let more: Vec<_> = values().collect();
            ours.extend_from_device(&stream.alloc_from(&more)?).map(|()| model.extend(more))
        }
        14 => {
            ours.reserve(count)?;
            ours.spare_capacity_mut().slice_mut(..count)?.fill(value)?;
            ours.set_len(len + count).map(|()| model.resize(len + count, value))
        }
        _ => ours.try_clone().map(|copy| *ours = copy),
    }
}

fn behaves_like_vec<T: Pod + PartialEq + Debug>(pool: &Pool, make: fn(usize) -> T) {
    let steps = prop::collection::vec((0..16_u8, 0..100_usize, 0..1500_usize), 1..30);
    let outcome = runner(8).run(&(any::<bool>(), steps), |(has_max_capacity, steps)| {
        let mut ours = match has_max_capacity {
            true => DeviceVec::with_max_capacity(pool.stream(), 64 * MIB / size_of::<T>().max(1))?,
            false => DeviceVec::new(pool.stream()),
        };
        let mut model = Vec::new();
        for operation in steps {
            let address = ours.address();
            step((&mut ours, &mut model), operation, make)?;
            prop_assert!(ours.to_vec()? == model);
            prop_assert!(ours.address() == address || !has_max_capacity || operation.0 == 15);
            prop_assert_eq!(ours.address() % align_of::<T>() as u64, 0);
            check(pool);
        }
        Ok(())
    });
    outcome.unwrap();
    assert_eq!(pool.stats().live, 0);
}

#[test]
fn any_pod_type_behaves_as_in_a_vec() {
    let (rig, pool) = Rig::with_pool();
    behaves_like_vec(&pool, |n| n as u32);
    behaves_like_vec(&pool, |n| [n as u8, (n >> 8) as u8, 3]);
    behaves_like_vec(&pool, |n| Wide([n as u8; 1024]));
    behaves_like_vec(&pool, |_| ());
    behaves_like_vec(&rig.builder().fixed(256 * MIB).build().unwrap(), |n| n as u64);
}

#[test]
fn insert_and_remove_work_with_almost_no_room_for_scratch() {
    let (_rig, pool) = Rig::with_limit(10 * MIB);
    let mut model: Vec<_> = (0..2 * MIB as u32 - 1).collect();
    let mut vec = DeviceVec::from_slice(pool.stream(), &model).unwrap();
    vec.insert(5, 77).unwrap();
    model.insert(5, 77);
    assert_eq!(vec.remove(2).unwrap(), model.remove(2));
    assert!(vec.to_vec().unwrap() == model);
}

#[test]
fn held_follows_the_length() {
    let rig = Rig::new();
    // What is mapped ahead counts as held, and is one more step of growth.
    for growths in [1, 2] {
        let pool = rig.pool();
        let mut vec = DeviceVec::<u8>::new(pool.stream());
        if growths == 1 {
            vec.map_ahead(0);
        }
        vec.reserve(2 * MIB).unwrap();
        while vec.len() < 2 * GIB {
            let more = MIB + vec.len() / 300;
            vec.reserve(more).and_then(|()| vec.set_len(vec.len() + more)).unwrap();
            let (slack, len) = (pool.stats().held - vec.len(), vec.len());
            assert!(slack <= growths * (len * 3 / 100).max(pool.granule()), "{slack} over {len}");
        }
    }
}

#[test]
fn a_dropped_vectors_memory_serves_the_next_with_no_driver_call() {
    let (_rig, pool) = Rig::with_pool();
    let grow = || {
        let mut vec = DeviceVec::<u8>::new(pool.stream());
        (1..=16).for_each(|n| vec.reserve(n * 64 * MIB).unwrap());
        pool.stats()
    };
    assert_eq!(grow(), grow());
    Stamped::new(pool.stream(), GIB, 1).unwrap().verify();
    assert_eq!(grow().peak_held, GIB, "and blocks and vectors take turns at it");
}

#[test]
fn a_thousand_vectors_leave_nothing_behind() {
    let (rig, probe) = (Rig::new(), Probe::new());
    let pool = rig.probed(&probe).build().unwrap();
    let cycle = || {
        let mut vec = DeviceVec::<u8>::new(pool.stream());
        [2 * MIB, 3 * MIB + 1, 9 * MIB].into_iter().for_each(|len| vec.reserve(len).unwrap());
    };
    (0..1000).for_each(|_| cycle());
    assert_eq!(pool.trim().unwrap(), 10 * MIB);
    assert_eq!(probe.open_handles(), 2, "the stream and one spare event");
}

#[test]
fn vectors_grow_together_or_not_at_all() {
    let (rig, pool) = Rig::with_limit(64 * MIB);
    let mut layers: Vec<_> =
        (0..8_u8).map(|n| DeviceVec::from_slice(pool.stream(), &[n; 9]).unwrap()).collect();
    let shapes = |layers: &[DeviceVec<u8>]| {
        layers.iter().map(|it| (it.address(), it.capacity())).collect::<Vec<_>>()
    };
    for fits in [3 * MIB, 5 * MIB] {
        let before = (shapes(&layers), pool.stats().live);
        assert_fails(DeviceVec::reserve_all(&mut layers, 9 * MIB), ErrorKind::Limit);
        assert_eq!((shapes(&layers), pool.stats().live), before);
        let _blocker = rig.block(pool.stream());
        DeviceVec::reserve_all(&mut layers, fits).unwrap();
        assert!(layers.iter().all(|layer| layer.capacity() > fits));
    }
    layers.iter().zip(0..).for_each(|(layer, n)| assert_all(layer, n));
}

#[test]
fn a_refused_growth_changes_nothing() {
    let (_rig, pool) = Rig::with_limit(8 * MIB);
    let mut vec = DeviceVec::with_max_capacity(pool.stream(), 4 * MIB).unwrap();
    vec.extend_from_slice(&[1_u32, 2]).unwrap();
    let address = vec.address();
    let errors = [
        (vec.reserve(usize::MAX), ErrorKind::InvalidRequest),
        (vec.resize(4 * MIB + 1, 0), ErrorKind::InvalidRequest),
        (vec.extend(std::iter::repeat(0)), ErrorKind::InvalidRequest),
        (vec.set_len(MIB), ErrorKind::InvalidRequest),
        (vec.resize(3 * MIB, 0), ErrorKind::Limit),
    ];
    errors.into_iter().for_each(|(error, kind)| assert_fails(error, kind));
    assert_eq!((vec.address(), vec.to_vec().unwrap()), (address, vec![1, 2]));
}

#[test]
fn a_vector_becomes_a_buffer_and_back_where_it_is() {
    let (_rig, pool) = Rig::with_pool();
    for len in [0, KIB, 3 * MIB] {
        let buffer = pool.stream().alloc_zeros::<u8>(len).unwrap();
        let address = buffer.address();
        let mut vec = DeviceVec::from(buffer);
        assert_eq!((vec.address(), vec.len(), vec.held_bytes()), (address, len, len));
        vec.push(0).unwrap();
        let before = (vec.address(), vec.capacity());
        let buffer = vec.into_buffer().unwrap();
        assert_eq!((buffer.address(), buffer.len()), (before.0, len + 1));
        let vec = DeviceVec::from(buffer);
        assert_eq!((vec.address(), vec.capacity()), before);
        assert_all(&vec, 0);
        check(&pool);
    }
    assert_eq!(pool.stats().live, 0);
}

#[test]
fn a_vector_that_has_just_passed_a_mebibyte_leaves_the_pool_small() {
    for step in [100_000, 30_000, 250_000, 500_000] {
        let (_rig, pool) = Rig::with_pool();
        let mut vec = DeviceVec::new(pool.stream());
        while vec.len() < MIB {
            vec.resize(vec.len() + step, 1_u8).unwrap();
        }
        assert!(pool.stats().held <= 4 * MIB, "steps of {step}: {}", pool.stats());
    }
}
