//! Every driver call of every operation fails in turn. Nothing leaks, and nothing is lost.

use vmpool::testing::Probe;
use vmpool::{DeviceVec, MemoryKind, Pool, Result, Sleep, Stream};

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
    fn new(rig: &Rig, probe: &Probe, limit: usize) -> Self {
        let pool =
            rig.builder().probe(probe.clone()).limit(limit).max_chunk(8 * MIB).build().unwrap();
        let other = pool.create_stream().unwrap();
        let mut vec = DeviceVec::new(pool.stream());
        vec.extend(CONTENTS).unwrap();
        pool.stream().alloc::<u8>(48 * MIB).unwrap();
        let sizes = [3, 9, 4, 10, 3, 9, 5].map(|mib| mib * MIB + 100).into_iter().chain([KIB; 2]);
        let blocks =
            sizes.enumerate().map(|(n, size)| Stamped::new(pool.stream(), size, n).unwrap());
        let blocks = blocks.collect::<Vec<_>>().into_iter().step_by(2).collect();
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
    let rig = Rig::new();
    for lasts in [false, true] {
        for n in 0.. {
            let probe = Probe::new();
            let mut world = World::new(&rig, &probe, limit);
            let books = |world: &World| {
                let stats = world.pool.stats();
                (world.vec.address(), stats.live, stats.rounding)
            };
            let before = books(&world);
            if lasts {
                probe.fail_from(n)
            } else {
                probe.fail_nth(n)
            }
            let outcome = operation(&mut world);
            probe.heal();
            world.pool.wake().unwrap();
            if let Err(error) = outcome {
                assert_eq!(
                    error.driver_call().map(|(_, code)| code),
                    Some(999),
                    "call {n}: {error}"
                );
                assert_eq!(books(&world), before, "call {n}");
                world.verify();
                operation(&mut world).unwrap();
            }
            world.verify();
            drop(world);
            assert_eq!(probe.open_handles(), 0, "call {n}");
            if probe.failures() == 0 {
                assert!(n > 0, "the operation made no call");
                break;
            }
        }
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
fn vector_growth_within_and_past_its_addresses() {
    sweep(GIB, |world| world.vec.reserve(12 * MIB));
    sweep(68 * MIB, |world| world.vec.reserve(7 * MIB));
}

#[test]
fn a_vector_that_outgrows_its_addresses() {
    let rig = Rig::new();
    for n in 0.. {
        let probe = Probe::new();
        let pool = rig.builder().probe(probe.clone()).build().unwrap();
        let mut vec = DeviceVec::new(pool.stream());
        vec.extend(CONTENTS).unwrap();
        let address = vec.address();
        probe.fail_nth(n);
        let outcome = vec.reserve(GIB / 4);
        probe.heal();
        assert_eq!(vec.address() == address, outcome.is_err(), "call {n}");
        assert!(vec.to_vec().unwrap().into_iter().eq(CONTENTS));
        vec.reserve(GIB / 4).unwrap();
        assert!(vec.to_vec().unwrap().into_iter().eq(CONTENTS));
        drop((vec, pool));
        assert_eq!(probe.open_handles(), 0, "call {n}");
        if outcome.is_ok() {
            break;
        }
    }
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
fn guests_copies_and_drops() {
    sweep(GIB, |world| {
        let mut copy = world.other.alloc::<u32>(4)?;
        copy.copy_from(world.vec.slice(..4)?)?;
        copy.on(world.pool.stream())?.set(0, 7)?;
        assert_eq!(copy.to_vec()?, [7, 1, 2, 3]);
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
fn trimming() {
    sweep(GIB, |world| world.pool.trim().map(drop));
}

#[test]
fn compacting() {
    // SAFETY: one thread uses the pool.
    sweep(GIB, |world| unsafe { world.pool.compact() }.map(drop));
}

#[test]
fn sleeping_and_waking() {
    let rig = Rig::new();
    for n in 0.. {
        let probe = Probe::new();
        let pool = rig.builder().probe(probe.clone()).build().unwrap();
        let blocks = [KIB, 2 * MIB].map(|size| Stamped::new(pool.stream(), size, size).unwrap());
        probe.fail_nth(n);
        // SAFETY: one thread uses the pool, and runs nothing while it sleeps.
        let outcome = unsafe { pool.sleep(Sleep::KeepContents) }.and_then(|_| pool.wake());
        probe.heal();
        assert!(outcome.is_ok() || outcome.is_err_and(|error| error.driver_call().is_some()));
        pool.wake().unwrap();
        blocks.iter().for_each(Stamped::verify);
        drop((blocks, pool));
        assert_eq!(probe.open_handles(), 0, "call {n}");
        if probe.failures() == 0 {
            break;
        }
    }
}

#[test]
fn making_and_dropping_a_pool_of_each_kind() {
    let rig = Rig::new();
    for kind in [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Managed] {
        for n in 0.. {
            let probe = Probe::new();
            probe.fail_nth(n);
            let outcome =
                rig.builder().memory(kind).probe(probe.clone()).build().and_then(|pool| {
                    pool.stream().alloc_zeros::<u8>(MIB)?;
                    pool.trim()?;
                    pool.stream().alloc::<u8>(MIB)
                });
            if let Err(error) = outcome.map(drop) {
                assert!(
                    error.to_string().ends_with(" failed: CUDA_ERROR_UNKNOWN (999)"),
                    "{error}"
                );
            }
            assert_eq!(probe.open_handles(), 0, "{kind:?}, call {n}");
            if probe.failures() == 0 {
                break;
            }
        }
    }
}

#[test]
fn a_failed_stitch_gives_back_the_memory_that_it_created() {
    let rig = Rig::new();
    for n in 0.. {
        let probe = Probe::new();
        let pool = rig.builder().probe(probe.clone()).build().unwrap();
        let hole = pool.stream().alloc::<u8>(64 * MIB).unwrap();
        let _wall = pool.stream().alloc::<u8>(2 * MIB).unwrap();
        drop(hole);
        probe.fail_nth(n);
        if pool.stream().alloc::<u8>(128 * MIB).is_ok() {
            probe.heal();
            assert_eq!(pool.stats().held, 130 * MIB);
            break;
        }
        assert_eq!(pool.stats().held, 66 * MIB, "call {n}");
        check(&pool);
    }
}

#[test]
fn recutting() {
    let rig = Rig::new();
    for n in 0.. {
        let probe = Probe::new();
        let pool =
            rig.builder().probe(probe.clone()).limit(32 * MIB).premap(32 * MIB).build().unwrap();
        probe.fail_nth(n);
        let outcome = pool.stream().alloc::<u8>(5 * MIB).map(drop);
        probe.heal();
        assert_eq!(outcome.is_err(), probe.failures() > 0, "call {n}");
        Stamped::new(pool.stream(), 32 * MIB, 1).unwrap().verify();
        check(&pool);
        drop(pool);
        assert_eq!(probe.open_handles(), 0, "call {n}");
        if outcome.is_ok() {
            assert!(n > 6, "one chunk became three");
            break;
        }
    }
}
