//! Every driver call of every operation fails in turn. Nothing leaks, and nothing is lost.

use std::sync::Mutex;
use std::time::Duration;

use vmpool::plan::Lifetimes;
use vmpool::testing::{HostCard, Probe};
use vmpool::{Arena, DeviceVec, MemoryKind, Pool, PoolBuilder, Result, Sleep, Stream};

use crate::common::*;

/// A small pool near its limit, with live blocks, scattered holes and two streams.
struct World {
    blocks: Vec<Stamped>,
    vec: DeviceVec<u32>,
    other: Stream,
    pool: Pool,
}

const CONTENTS: std::ops::Range<u32> = 0..(MIB as u32) / 2;

impl World {
    fn new(builder: PoolBuilder, probe: &Probe) -> Self {
        let pool = builder.probe(probe.clone()).max_chunk(8 * MIB).build().unwrap();
        let other = pool.create_stream().unwrap();
        let mut vec = DeviceVec::new(pool.stream());
        vec.extend(CONTENTS).unwrap();
        pool.stream().alloc::<u8>(48 * MIB).unwrap();
        let sizes = [3, 9, 4, 10, 3, 9, 5].map(|mib| mib * MIB + 100).into_iter().chain([KIB; 2]);
        let block = |(n, size)| Stamped::new(pool.stream(), size, n).unwrap();
        let blocks = every_other(sizes.enumerate().map(block));
        other.alloc::<u8>(8 * MIB).unwrap();
        Self { blocks, vec, other, pool }
    }

    fn verify(&self) {
        self.blocks.iter().for_each(Stamped::verify);
        assert!(self.vec.to_vec().unwrap().into_iter().eq(CONTENTS));
        check(&self.pool);
    }
}

/// Fails the nth call of `operation` for each n, alone or with all that follow it.
fn sweep(limit: usize, operation: impl Fn(&mut World) -> Result<()>) {
    sweep_with(|rig| rig.builder().limit(limit), operation);
}

fn sweep_with(builder: impl Fn(&Rig) -> PoolBuilder, operation: impl Fn(&mut World) -> Result<()>) {
    let rig = Rig::new();
    for lasts in [false, true] {
        each_call(|probe, n| {
            let mut world = World::new(builder(&rig), probe);
            let books = |world: &World| {
                let stats = world.pool.stats();
                (world.vec.address(), stats.live, stats.rounding)
            };
            let before = books(&world);
            let fail = if lasts { Probe::fail_from } else { Probe::fail_nth };
            fail(probe, n);
            let outcome = operation(&mut world);
            probe.heal();
            world.pool.wake().unwrap();
            if let Err(error) = outcome {
                let code = error.driver_call().map(|(_, code)| code);
                assert_eq!(code, Some(999), "call {n}: {error}");
                assert_eq!(books(&world), before, "call {n}");
                world.verify();
                operation(&mut world).unwrap();
            }
            world.verify();
        });
    }
}

#[test]
fn growing_and_stitching() {
    for (limit, mib) in [(GIB, 78), (GIB, 26), (70 * MIB, 28)] {
        sweep(limit, |world| world.other.alloc::<u8>(mib * MIB).map(drop));
    }
    sweep(64 * MIB, |world| world.pool.create_stream()?.alloc::<u8>(KIB).map(drop));
    sweep(GIB, |world| world.other.alloc_dedicated::<u8>(9 * MIB).map(drop));
}

#[test]
fn splitting_a_chunk_at_the_end_of_a_block_after_a_trim() {
    let rig = Rig::new();
    each_call(|probe, n| {
        let pool = rig.probed(probe).limit(32 * MIB).build().unwrap();
        pool.trim().unwrap();
        pool.stream().alloc::<u8>(32 * MIB).unwrap();
        fails(probe, n, || pool.stream().alloc::<u8>(9 * MIB).map(drop));
        let blocks = [9, 22].map(|mib| Stamped::new(pool.stream(), mib * MIB, mib).unwrap());
        blocks.iter().for_each(Stamped::verify);
        check(&pool);
    });
}

#[test]
fn setting_memory_apart_for_blocks_that_keep_landing_between_huge_ones() {
    let rig = Rig::new();
    each_call(|probe, n| {
        let pool = rig.probed(probe).limit(72 * MIB).build().unwrap();
        let alloc = |mib: usize| pool.stream().alloc::<u8>(mib * MIB);
        alloc(72).unwrap();
        let (hole, kept) = (alloc(32).unwrap(), Stamped::new(pool.stream(), 2 * MIB, 1).unwrap());
        drop(hole);
        // After two stitches, the pool creates memory for such blocks at its far addresses.
        [40, 44].into_iter().for_each(|mib| _ = alloc(mib).unwrap());
        let lowest = pool.layout()[0].address;
        fails(probe, n, || alloc(48).map(drop));
        if probe.failures() == 0 {
            assert!(alloc(2).unwrap().address() > lowest + 72 * MIB as u64, "none is set apart");
        }
        Stamped::new(pool.stream(), 70 * MIB, 2).unwrap().verify();
        kept.verify();
        check(&pool);
    });
}

#[test]
fn vector_growth_within_and_past_its_addresses() {
    sweep(GIB, |world| world.vec.reserve(12 * MIB));
    sweep(68 * MIB, |world| world.vec.reserve(7 * MIB));
}

#[test]
fn a_vector_that_outgrows_its_addresses() {
    let rig = Rig::new();
    each_call(|probe, n| {
        let pool = rig.probed(probe).build().unwrap();
        let mut vec = DeviceVec::new(pool.stream());
        vec.extend(CONTENTS).unwrap();
        let address = vec.address();
        let has_failed = fails(probe, n, || vec.reserve(GIB / 4));
        assert_eq!(vec.address() == address, has_failed, "call {n}");
        assert!(vec.to_vec().unwrap().into_iter().eq(CONTENTS));
        vec.reserve(GIB / 4).unwrap();
        assert!(vec.to_vec().unwrap().into_iter().eq(CONTENTS));
    });
}

#[test]
fn a_vectors_whole_life() {
    sweep(GIB, |world| {
        let mut vec = DeviceVec::from_slice(&world.other, &[1_u8, 2, 3])?;
        vec.resize(5 * MIB, 4)?;
        vec.truncate(3);
        vec.shrink_to_fit()?;
        vec.insert(1, 9)?;
        assert_eq!((vec.remove(0)?, vec.to_vec()?), (1, vec![9, 2, 3]));
        drop(vec);
        world.pool.trim().map(drop)
    });
}

#[test]
fn forking_writing_and_shrinking() {
    sweep(GIB, |world| {
        let mut vec = DeviceVec::with_max_capacity(&world.other, 8 * MIB)?;
        vec.reserve(8 * MIB)?;
        vec.resize(2 * MIB + 1, 1_u8)?;
        let mut fork = vec.fork()?;
        vec.set(0, 2)?;
        vec.truncate(1);
        vec.shrink_to_fit()?;
        fork.push(3)?;
        assert_eq!((vec.get(0)?, fork.get(0)?, fork.pop()?), (2, 1, Some(3)));
        drop((vec, fork));
        world.pool.trim().map(drop)
    });
}

#[test]
fn a_failed_copy_leaves_both_forks_whole() {
    sweep(GIB, |world| {
        let _fork = world.vec.fork()?;
        world.vec.set(7, 7)
    });
}

#[test]
fn every_edit_leaves_a_vector_as_it_was() {
    type Edit = fn(&mut DeviceVec<u32>, &mut DeviceVec<u32>) -> Result<()>;
    let edits: [Edit; 11] = [
        |vec, _| vec.push(4),
        |vec, _| vec.pop().map(drop),
        |vec, _| vec.swap_remove(0).map(drop),
        |vec, _| vec.extend_from_slice(&[4; 4 * KIB]),
        |vec, _| vec.extend(CONTENTS),
        |vec, _| vec.resize(MIB, 4),
        |vec, _| vec.split_off(1).map(drop),
        |vec, _| vec.try_clone().map(drop),
        |vec, other| vec.extend_from_device(&*other),
        |vec, other| vec.append(other),
        |vec, other| DeviceVec::reserve_all([vec, other], MIB),
    ];
    let rig = Rig::new();
    for (index, edit) in edits.into_iter().enumerate() {
        each_call(|probe, n| {
            let pool = rig.probed(probe).build().unwrap();
            let [mut vec, mut other] = [pool.stream(), &pool.create_stream().unwrap()]
                .map(|stream| DeviceVec::from_slice(stream, &[1, 2, 3]).unwrap());
            if fails(probe, n, || edit(&mut vec, &mut other)) {
                let contents = [&vec, &other].map(|vec| vec.to_vec().unwrap());
                assert_eq!(contents, [[1, 2, 3]; 2], "edit {index}, call {n}");
                edit(&mut vec, &mut other).unwrap();
            }
            check(&pool);
        });
    }
}

#[test]
fn adopting_waiting_and_placing_a_plan() {
    let mut lifetimes = Lifetimes::new();
    lifetimes.add(0..1, 30 * MIB as u64, 4).unwrap();
    let plan = lifetimes.solve(Duration::MAX).unwrap();
    sweep(GIB, |world| {
        // SAFETY: the default stream is always valid.
        let adopted = unsafe { world.pool.adopt_stream(std::ptr::null_mut()) }?;
        adopted.wait_for(&world.other)?;
        let _placed = plan.place(&adopted)?;
        adopted.synchronize()
    });
}

#[test]
fn host_buffers() {
    let rig = Rig::new();
    for kind in [MemoryKind::Pinned, MemoryKind::Managed] {
        each_call(|probe, n| {
            let builder = rig.builder().memory(kind).limit(4 * MIB);
            let pool = builder.probe(probe.clone()).build().unwrap();
            let fill_and_read = || {
                let mut buffer = pool.alloc_host::<u8>(MIB)?;
                if kind == MemoryKind::Managed {
                    buffer.prefetch_to_device(pool.stream())?;
                    buffer.prefetch_to_host(pool.stream())?;
                }
                buffer.on(pool.stream())?.fill(7)?;
                assert_eq!(buffer.as_slice()?[MIB - 1], 7);
                Ok(())
            };
            if fails(probe, n, fill_and_read) {
                fill_and_read().unwrap();
            }
            check(&pool);
        });
    }
}

#[test]
fn allowing_a_peer() {
    each_call(|probe, n| {
        let card = HostCard::new(GIB);
        let peer = host_pool(card.add_peer(GIB).unwrap());
        let pool = Pool::builder().host(card).probe(probe.clone()).build().unwrap();
        let mut block = Stamped::new(pool.stream(), 80 * MIB, 1).unwrap();
        if fails(probe, n, || pool.allow_peer(peer.device())) {
            block.verify();
            assert!(block.buffer.record_use(peer.stream()).is_err(), "call {n}");
            pool.allow_peer(peer.device()).unwrap();
        }
        block.restamp(peer.stream(), 2).unwrap();
        block.verify();
    });
}

#[test]
fn using_and_dropping_a_block_on_another_stream() {
    sweep(GIB, |world| {
        let mut copy = world.other.alloc::<u32>(4)?;
        copy.copy_from(world.vec.slice(..4)?)?;
        copy.on(world.pool.stream())?.set(0, 7)?;
        copy.copy_within(..2, 1)?;
        assert_eq!(copy.as_slice_on(world.pool.stream())?.to_vec()?, [7, 7, 1, 3]);
        Ok(())
    });
}

#[test]
fn reservations_and_graph_scopes() {
    sweep(GIB, |world| {
        world.other.reserve(20 * MIB)?.stream().alloc::<u8>(3 * MIB)?;
        let _scope = world.pool.graph_memory().scope(&world.other)?;
        world.other.alloc::<u8>(40 * MIB).map(drop)
    });
}

#[test]
fn requests_that_need_a_callback() {
    let requests: [fn(&Stream) -> Result<()>; 4] = [
        |stream| stream.alloc::<u8>(7 * MIB).map(drop),
        |stream| DeviceVec::<u8>::new(stream).reserve(7 * MIB),
        |stream| Arena::new(stream).alloc::<u8>(7 * MIB).map(drop),
        |stream| stream.reserve_timeout(7 * MIB, Duration::MAX).map(drop),
    ];
    let rig = Rig::new();
    for request in requests {
        each_call(|probe, n| {
            let pool = rig.probed(probe).limit(12 * MIB).build().unwrap();
            let [a, kept, b] =
                [1, 2, 3].map(|it| Stamped::new(pool.stream(), 4 * MIB, it).unwrap());
            let (cache, other) = (Mutex::new(vec![a, b]), pool.create_stream().unwrap());
            let _hook = pool.on_out_of_memory(move |_| cache.lock().unwrap().pop().is_some());
            if fails(probe, n, || request(&other)) {
                request(&other).unwrap();
            }
            assert_eq!(pool.stats().live, 4 * MIB, "call {n}");
            kept.verify();
            check(&pool);
        });
    }
}

#[test]
fn overflowing() {
    let requests: [fn(&Stream, &Stream) -> Result<()>; 4] = [
        |stream, _| stream.alloc::<u8>(7 * MIB).map(drop),
        |stream, recorded| {
            let _rest = stream.alloc::<u8>(4 * MIB)?;
            let (mut short, _beside) = (stream.alloc::<u8>(KIB)?, stream.alloc::<u8>(KIB)?);
            short.on(recorded)?.fill(1)
        },
        |stream, _| Arena::new(stream).alloc::<u8>(5 * MIB).map(drop),
        |stream, _| {
            let mut vec = DeviceVec::<u8>::with_capacity(stream, 6 * MIB)?;
            vec.reserve_exact(8 * MIB)?;
            vec.shrink_to(6 * MIB)
        },
    ];
    let rig = Rig::new();
    let builder = |probe: &Probe| rig.probed(probe).limit(6 * MIB).overflow(GIB);
    each_call(|probe, n| _ = fails(probe, n, || builder(probe).build().map(drop)));
    for (request, lasts) in requests.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        each_call(|probe, n| {
            let pool = builder(probe).build().unwrap();
            let [hole, kept] = [1, 2].map(|it| Stamped::new(pool.stream(), 2 * MIB, it).unwrap());
            let other = pool.create_stream().unwrap();
            drop(hole);
            let request = || request(&other, pool.stream());
            let first_try = || {
                if lasts {
                    probe.fail_from(n);
                }
                request()
            };
            if fails(probe, n, first_try) {
                assert_eq!(pool.stats().live, 2 * MIB, "call {n}");
                check(&pool);
                request().unwrap();
            }
            pool.trim().unwrap();
            let stats = pool.stats();
            assert_eq!((stats.held, stats.overflow), (2 * MIB, 0), "call {n}");
            assert!(stats.peak_overflow > 0, "call {n}");
            kept.verify();
            check(&pool);
        });
    }
}

#[test]
fn exporting() {
    let rig = Rig::new();
    each_call(|probe, n| {
        let pool = rig.probed(probe).build().unwrap();
        let block = Stamped::over(pool.stream().alloc_dedicated(KIB).unwrap(), 1).unwrap();
        if fails(probe, n, || block.buffer.export().map(drop)) {
            sleep_and_wake(&pool, Sleep::KeepContents).expect("nothing is exported");
            block.buffer.export().unwrap();
        }
        block.verify();
    });
}

#[test]
fn exporting_a_former_vector() {
    sweep(GIB, |world| {
        let mut vec = DeviceVec::with_capacity(&world.other, 4 * MIB)?;
        vec.push(1_u8)?;
        vec.into_buffer()?.export().map(drop)
    });
}

#[test]
fn trimming() {
    sweep(GIB, |world| world.pool.trim().map(drop));
}

#[test]
fn compacting() {
    sweep_with(|rig| rig.compacting().limit(GIB), |world| compact(&world.pool).map(drop));
}

#[test]
fn sleeping_and_waking() {
    let rig = Rig::new();
    for contents in [Sleep::KeepContents, Sleep::DiscardContents] {
        each_call(|probe, n| {
            let pool = rig.probed(probe).build().unwrap();
            let blocks = [KIB, 2 * MIB].map(|size| Stamped::new(pool.stream(), size, 1).unwrap());
            fails(probe, n, || sleep_and_wake(&pool, contents));
            pool.wake().unwrap();
            for mut block in blocks {
                if matches!(contents, Sleep::DiscardContents) {
                    block.restamp(pool.stream(), 2).unwrap();
                }
                block.verify();
            }
        });
    }
}

#[test]
fn a_tag_that_fails_to_sleep_or_wake_loses_nothing_and_the_rest_works_on() {
    let rig = Rig::new();
    for fail in [Probe::fail_nth, Probe::fail_from] {
        each_call(|probe, n| {
            let pool = rig.probed(probe).build().unwrap();
            let tag = pool.tag("weights").unwrap();
            let tagged = tag.stream(pool.stream()).unwrap();
            let blocks = [KIB, 3 * MIB].map(|size| Stamped::new(&tagged, size, 1).unwrap());
            fail(probe, n);
            _ = put_tag_to_sleep(&tag, Sleep::KeepContents).and_then(|_| tag.wake());
            probe.heal();
            Stamped::new(pool.stream(), 5 * MIB, 2).unwrap().verify();
            check(&pool);
            tag.wake().unwrap();
            blocks.iter().for_each(Stamped::verify);
        });
    }
}

#[test]
fn making_and_dropping_a_pool_of_each_kind() {
    let rig = Rig::new();
    for kind in [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Managed] {
        each_call(|probe, n| {
            fails(probe, n, || {
                let pool = rig.builder().memory(kind).probe(probe.clone()).build()?;
                pool.stream().alloc_zeros::<u8>(MIB)?;
                pool.trim()?;
                pool.stream().alloc::<u8>(MIB).map(drop)
            });
        });
    }
}

#[test]
fn dropping_a_pool_while_the_driver_keeps_failing() {
    let rig = Rig::new();
    let exported = rig.pool().stream().alloc_dedicated::<u8>(MIB).unwrap();
    each_call(|probe, n| {
        let pool = rig.probed(probe).build().unwrap();
        // SAFETY: nothing works on the memory.
        let import = unsafe { pool.stream().import::<u8>(&exported.export().unwrap()) }.unwrap();
        let block = pool.stream().alloc_zeros::<u8>(MIB).unwrap();
        probe.fail_from(n);
        drop((import, block, pool));
        probe.heal();
        eventually(|| probe.open_handles() == 0);
    });
}

#[test]
fn a_failed_stitch_gives_back_the_memory_that_it_created() {
    let rig = Rig::new();
    each_call(|probe, n| {
        let pool = rig.probed(probe).build().unwrap();
        let hole = pool.stream().alloc::<u8>(64 * MIB).unwrap();
        let _wall = pool.stream().alloc::<u8>(2 * MIB).unwrap();
        drop(hole);
        let has_failed = fails(probe, n, || pool.stream().alloc::<u8>(128 * MIB).map(drop));
        assert_eq!(pool.stats().held / MIB, if has_failed { 66 } else { 130 }, "call {n}");
        check(&pool);
    });
}

#[test]
fn splitting_a_chunk_that_is_also_mapped_in_a_window() {
    let rig = Rig::new();
    each_call(|probe, n| {
        let pool = rig.probed(probe).limit(26 * MIB).build().unwrap();
        let alloc = |mib| pool.stream().alloc::<u8>(mib * MIB);
        let [a, wall, b] = [12, 2, 12].map(|mib| alloc(mib).unwrap());
        drop((a, b));
        drop(alloc(24).unwrap());
        fails(probe, n, || alloc(5).map(drop));
        check(&pool);
        Stamped::new(pool.stream(), 24 * MIB, 1).unwrap().verify();
        drop(wall);
    });
}

#[test]
fn a_move_in_several_steps_is_never_seen_half_done() {
    type Edit = (fn(&mut DeviceVec<u32>) -> Result<()>, fn(&mut Vec<u32>));
    const LEN: usize = 3 * MIB;
    let edits: [Edit; 4] = [
        (|vec| vec.copy_within(..LEN - 5, 5), |vec| vec.copy_within(..LEN - 5, 5)),
        (|vec| vec.slice_mut(..)?.copy_within(5.., 0), |vec| vec.copy_within(5.., 0)),
        (|vec| vec.insert(0, 7), |vec| vec.insert(0, 7)),
        (|vec| vec.remove(0).map(drop), |vec| _ = vec.remove(0)),
    ];
    let (rig, before) = (Rig::new(), Vec::from_iter(0..LEN as u32));
    for (index, (edit, expected)) in edits.into_iter().enumerate() {
        let (mut after, lost) = (before.clone(), std::cell::Cell::new(0));
        expected(&mut after);
        each_call(|probe, n| {
            let pool = rig.probed(probe).limit(18 * MIB).build().unwrap();
            let mut vec = DeviceVec::with_capacity(pool.stream(), LEN + 1).unwrap();
            vec.extend_from_slice(&before).unwrap();
            let has_failed = fails(probe, n, || edit(&mut vec));
            match vec.to_vec() {
                Ok(found) => assert!(found == *[&after, &before][usize::from(has_failed)]),
                Err(error) => {
                    assert!(has_failed && error.to_string().contains("partly moved"), "{error}");
                    assert!(vec.fork().is_err() && vec.try_clone().is_err() && vec.get(0).is_err());
                    lost.set(lost.get() + 1);
                }
            }
        });
        assert!(lost.get() > 0, "edit {index} took one step");
    }
}
