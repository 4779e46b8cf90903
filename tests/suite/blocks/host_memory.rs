//! Pinned memory, managed memory and fixed pools.

use vmpool::testing::{HostCard, Probe};
use vmpool::{DeviceVec, ErrorKind, MemoryKind, Pool};

use crate::common::*;

const KINDS: [MemoryKind; 2] = [MemoryKind::Pinned, MemoryKind::Managed];

/// The limit keeps managed memory on a real card to a few MiB.
fn pool_of(rig: &Rig, kind: MemoryKind, limit: usize) -> Pool {
    rig.builder().memory(kind).limit(limit).build().unwrap()
}

#[test]
fn the_cpu_and_the_card_see_each_others_writes() {
    let rig = Rig::new();
    let card = rig.pool();
    for kind in KINDS {
        let pool = pool_of(&rig, kind, 8 * MIB);
        for len in [0, 1, 1000, 700_000] {
            let mut host = pool.alloc_host::<u32>(len).unwrap();
            host.as_mut_slice().unwrap().iter_mut().zip(0..).for_each(|(word, n)| *word = n);
            let mut device = card.stream().alloc::<u32>(len).unwrap();
            device.copy_from(&host.on(card.stream()).unwrap()).unwrap();
            host.on(pool.stream()).unwrap().fill(7).unwrap();
            assert!(host.as_slice().unwrap() == vec![7; len]);
            assert!(device.to_vec().unwrap().into_iter().eq(0..len as u32));
        }
        check(&pool);
    }
}

#[test]
fn every_alignment_up_to_2_mib_holds_among_single_bytes() {
    let rig = Rig::new();
    for kind in KINDS {
        let pool = pool_of(&rig, kind, 12 * MIB);
        let mut buffers = Vec::new();
        for align in (0..=21).flat_map(|bits| [1, 1 << bits]) {
            let mut buffer = pool.alloc_host_aligned::<u8>(1, align).unwrap();
            let (address, bytes) = (buffer.address(), buffer.as_mut_slice().unwrap());
            assert_eq!((address % align as u64, bytes.as_ptr() as u64), (0, address));
            bytes[0] = buffers.len() as u8;
            buffers.push(buffer);
        }
        assert!(buffers.iter().zip(0..).all(|(buffer, n)| buffer.as_slice().unwrap() == [n]));
        for align in [0, 3] {
            assert_fails(pool.alloc_host_aligned::<u8>(1, align), ErrorKind::InvalidRequest);
        }
    }
}

#[test]
fn the_cpu_reads_only_after_queued_work() {
    let rig = Rig::new();
    for kind in KINDS {
        let pool = pool_of(&rig, kind, 2 * MIB);
        let mut buffer = pool.alloc_host::<u8>(KIB).unwrap();
        let blocker = rig.block(pool.stream());
        buffer.as_mut_slice().unwrap().fill(1);
        buffer.on(pool.stream()).unwrap().fill(2).unwrap();
        assert!(blocker.holds());
        assert_eq!(buffer.as_slice().unwrap(), [2; KIB]);
    }
}

#[test]
fn a_buffer_dropped_under_a_queued_copy_is_not_overwritten_by_the_cpu() {
    let rig = Rig::new();
    let card = rig.pool();
    for kind in KINDS {
        // With room the CPU gets other memory at once. Without, it waits for the copy.
        for (bytes, limit) in [(KIB, 4 * MIB), (2 * MIB, 4 * MIB), (2 * MIB, 2 * MIB)] {
            let pool = pool_of(&rig, kind, limit);
            let mut copy = card.stream().alloc::<u8>(bytes).unwrap();
            let mut old = pool.alloc_host::<u8>(bytes).unwrap();
            old.as_mut_slice().unwrap().fill(0xAA);
            let blocker = rig.block(card.stream());
            copy.copy_from(&old.on(card.stream()).unwrap()).unwrap();
            drop(old);
            let mut new = pool.alloc_host::<u8>(bytes).unwrap();
            new.as_mut_slice().unwrap().fill(0xBB);
            // A real driver may wait for the card by itself when it allocates managed memory.
            if kind == MemoryKind::Pinned {
                assert_eq!(blocker.holds(), bytes < limit);
            }
            assert_all(&copy, 0xAA);
        }
    }
}

#[test]
fn memory_freed_on_a_stream_reaches_the_cpu_only_after_its_work() {
    let rig = Rig::new();
    for kind in KINDS {
        let pool = pool_of(&rig, kind, 2 * MIB);
        let mut old = pool.stream().alloc::<u8>(2 * MIB).unwrap();
        let _blocker = rig.block(pool.stream());
        old.fill(0xAA).unwrap();
        drop(old);
        let mut new = pool.alloc_host::<u8>(2 * MIB).unwrap();
        new.as_mut_slice().unwrap().fill(0xBB);
        pool.stream().synchronize().unwrap();
        assert!(new.as_slice().unwrap().iter().all(|&byte| byte == 0xBB));
    }
}

#[test]
fn a_pinned_vector_grows_in_place() {
    let rig = Rig::new();
    let pool = pool_of(&rig, MemoryKind::Pinned, 32 * MIB);
    let mut vec = DeviceVec::<u8>::with_max_capacity(pool.stream(), 1024 * MIB).unwrap();
    let address = vec.address();
    for len in [1, 3 * MIB + 1, 9 * MIB, 32 * MIB] {
        vec.resize(len, 3).unwrap();
        assert_eq!((vec.address(), pool.stats().held), (address, len.next_multiple_of(2 * MIB)));
    }
    assert_all(&vec, 3);
}

#[test]
fn scattered_pinned_memory_becomes_one_slice_for_the_cpu() {
    let rig = Rig::new();
    let pool = pool_of(&rig, MemoryKind::Pinned, 32 * MIB);
    let mut all: Vec<_> = (0..8).map(|_| pool.alloc_host::<u8>(4 * MIB).unwrap()).collect();
    all.iter_mut().for_each(|buffer| buffer.as_mut_slice().unwrap().fill(1));
    let kept = every_other(all);
    let mut large = pool.alloc_host::<u8>(16 * MIB).unwrap();
    large.as_mut_slice().unwrap().fill(2);
    assert_all(&large.on(pool.stream()).unwrap(), 2);
    assert!(kept.iter().all(|it| it.as_slice().unwrap().iter().all(|&byte| byte == 1)));
    drop((kept, large));
    assert_eq!(pool.trim().unwrap(), 32 * MIB);
}

#[test]
fn prefetching_keeps_the_contents_and_is_for_managed_memory_alone() {
    let rig = Rig::new();
    let pool = pool_of(&rig, MemoryKind::Managed, 4 * MIB);
    for len in [0, 3, 2 * MIB] {
        let mut buffer = pool.alloc_host::<u8>(len).unwrap();
        buffer.as_mut_slice().unwrap().fill(4);
        buffer.prefetch_to_device(pool.stream()).unwrap();
        assert_all(&buffer.on(pool.stream()).unwrap(), 4);
        buffer.prefetch_to_host(pool.stream()).unwrap();
        assert!(buffer.as_slice().unwrap() == vec![4; len]);
    }
    assert!(pool.trim().unwrap() > 0 && pool.stats().held == 0);

    let pinned = pool_of(&rig, MemoryKind::Pinned, 2 * MIB);
    let error = pinned.alloc_host::<u8>(1).unwrap().prefetch_to_device(pinned.stream());
    assert_fails(error, ErrorKind::Unsupported);
    assert_fails(rig.pool().alloc_host::<u8>(1), ErrorKind::Unsupported);
}

/// Always on the host backend: a real card that was granted such a slab could hang.
#[test]
fn a_managed_slab_larger_than_the_cards_free_memory_is_refused() {
    let card = HostCard::new(64 * MIB);
    let managed = || Pool::builder().host(card.clone()).memory(MemoryKind::Managed);
    let pool = managed().build().unwrap();
    let other = Pool::builder().host(card.clone()).premap(48 * MIB).build().unwrap();
    let error = pool.alloc_host::<u8>(18 * MIB).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::CardFull);
    // The host card would refuse too, but only the pool's own check knows this figure.
    assert!(error.to_string().contains("has 16.00 MiB left"), "{error}");
    assert_fails(managed().fixed(18 * MIB).build(), ErrorKind::CardFull);
    pool.alloc_host::<u8>(16 * MIB).unwrap();
    drop(other);
    pool.alloc_host::<u8>(18 * MIB).unwrap();
}

#[test]
fn a_fixed_pool_works_with_a_driver_that_refuses_every_call() {
    let rig = Rig::new();
    for kind in [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Managed] {
        let probe = Probe::new();
        let pool = rig.builder().memory(kind).fixed(8 * MIB).probe(probe.clone()).build().unwrap();
        probe.fail_from(0);
        let (mut live, mut random) = (Vec::new(), fastrand::Rng::with_seed(4));
        for _ in 0..20_000 {
            let (most, align) = (1 << random.u32(0..19), 1 << random.u32(0..12));
            live.push(pool.stream().alloc_aligned::<u8>(random.usize(1..=most), align).unwrap());
            if live.len() > 4 {
                live.swap_remove(random.usize(..live.len()));
            }
        }
        drop(live);
        assert_eq!(pool.stream().alloc::<u8>(8 * MIB).map(|it| it.len()).unwrap(), 8 * MIB);
        assert_eq!((probe.failures(), pool.stats().peak_held), (0, 8 * MIB));
        probe.heal();
    }
}

#[test]
fn a_fixed_pool_neither_remaps_nor_shrinks() {
    let (_rig, pool) = Rig::with(|builder| builder.fixed(32 * MIB));
    let kept = every_other((0..8).map(|seed| Stamped::new(pool.stream(), 4 * MIB, seed).unwrap()));
    assert_fails(pool.stream().alloc::<u8>(16 * MIB), ErrorKind::Limit);
    assert_fails(pool.stream().alloc_dedicated::<u8>(1), ErrorKind::Unsupported);
    kept.iter().for_each(Stamped::verify);
    drop(kept);
    assert_eq!((pool.trim().unwrap(), pool.stats().held), (0, 32 * MIB));

    let mut vec = DeviceVec::new(&pool.create_stream().unwrap());
    for len in [KIB, 3 * MIB, 9 * MIB] {
        vec.resize(len, 8).unwrap();
    }
    assert_all(&vec, 8);
    assert_eq!(pool.stats().peak_held, 32 * MIB);
    check(&pool);
}

#[test]
fn copies_fills_and_poison_cross_pinned_chunks() {
    let rig = Rig::new();
    let pool = rig.builder().memory(MemoryKind::Pinned).max_chunk(2 * MIB).debug(true);
    let (pool, len) = (pool.build().unwrap(), 5 * MIB / 4);
    let values: Vec<_> = (0..len as u32).collect();
    let (from, mut to) =
        (pool.stream().alloc_from(&values).unwrap(), pool.alloc_host(len).unwrap());
    to.on(pool.stream()).unwrap().copy_from(&from).unwrap();
    assert!(to.as_slice().unwrap() == values);
    to.on(pool.stream()).unwrap().slice_mut(1..).unwrap().fill(0x0102_0304).unwrap();
    assert!(to.as_slice().unwrap()[1..].iter().all(|&word| word == 0x0102_0304));
    drop((from, to));
    assert!(pool.take_error().is_none());
}

#[test]
fn a_managed_pool_releases_small_free_allocations_to_make_a_larger_one() {
    let (_rig, pool) = Rig::with(|builder| builder.memory(MemoryKind::Managed).limit(8 * MIB));
    drop([(); 2].map(|()| pool.stream().alloc::<u8>(MIB + MIB / 2).unwrap()));
    let _block = pool.stream().alloc::<u8>(6 * MIB).unwrap();
    assert_eq!(pool.stats().held, 6 * MIB);
}
