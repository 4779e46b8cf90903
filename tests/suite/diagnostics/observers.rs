//! The debug mode and the trace recorder.

use std::path::PathBuf;
use std::{env, fs, process, thread};

use vmpool::testing::Probe;
use vmpool::{Arena, DeviceVec, ErrorKind, Pool, PoolBuilder};

use crate::common::*;

#[test]
fn the_debug_mode_poisons_freed_memory() {
    let (_rig, pool) = Rig::with(|builder| builder.debug(true));
    for size in [KIB, MIB] {
        let address = pool.stream().alloc_zeros::<u8>(size).unwrap().address();
        let again = pool.stream().alloc::<u8>(size).unwrap();
        assert_eq!(again.address(), address);
        assert_all(&again, 0xFF);
    }
}

#[test]
fn the_debug_mode_lists_leaks_with_their_source_lines() {
    let rig = Rig::new();
    assert!(rig.pool().live_blocks().is_none());
    let pool = rig.builder().debug(true).build().unwrap();
    pool.stream().alloc::<u8>(5).unwrap();
    let (_leak, line) = (pool.stream().alloc_zeros::<u32>(7).unwrap(), line!());
    let [leak] = &pool.live_blocks().unwrap()[..] else { panic!("one block is live") };
    assert_eq!((leak.len, leak.location.file(), leak.location.line()), (28, file!(), line));
}

/// A file that no other test or process uses.
fn trace_path() -> PathBuf {
    let name = format!("vmpool-{}-{:?}.trace", process::id(), thread::current().id());
    env::temp_dir().join(name)
}

/// The operations that a pool records of `work`, joined by commas.
fn trace_of(builder: PoolBuilder, work: impl FnOnce(&Pool)) -> String {
    let path = trace_path();
    work(&builder.record_trace(&path).build().unwrap());
    let trace = fs::read_to_string(&path).unwrap();
    fs::remove_file(path).unwrap();
    trace.lines().skip(1).collect::<Vec<_>>().join(", ")
}

#[test]
fn a_pool_records_its_own_trace() {
    let rig = Rig::new();
    let path = trace_path();
    let pool = rig.builder().record_trace(&path).build().unwrap();
    let first = pool.stream().alloc::<u32>(3).unwrap();
    let _second = pool.create_stream().unwrap().alloc::<u8>(MIB).unwrap();
    drop(first);
    pool.flush_trace().unwrap();
    let trace = fs::read_to_string(&path).unwrap();
    fs::remove_file(path).unwrap();
    assert_eq!(trace, "# vmpool trace 3\na 0 12 3\na 1 1048576 4\nf 0\n");

    for unwritable in ["/no/such/folder/x.trace", "/dev/full"] {
        assert_fails(rig.builder().record_trace(unwritable).build(), ErrorKind::Io);
    }
}

#[test]
fn a_trace_has_each_recorded_stream_of_a_block_once() {
    let trace = trace_of(Rig::new().builder(), |pool| {
        let [named, lent, copier] = new_streams(pool);
        let mut block = pool.stream().alloc::<u8>(KIB).unwrap();
        block.record_use(pool.stream()).unwrap();
        block.slice(9..).unwrap().record_use(&named).unwrap();
        block.record_use(&named).unwrap();
        block.on(&lent).unwrap();
        copier.alloc::<u8>(KIB).unwrap().copy_from(&block).unwrap();
    });
    assert_eq!(trace, "a 0 1024 3, u 0 4, u 0 5, a 1 1024 6, u 0 6, f 1, f 0");
}

#[test]
fn a_trace_has_the_trims_that_were_asked_for_and_no_others() {
    let trace = trace_of(Rig::new().builder().limit(8 * MIB), |pool| {
        pool.trim().unwrap();
        pool.stream().alloc::<u8>(8 * MIB).unwrap();
        pool.stream().alloc::<u8>(9 * MIB).unwrap_err();
        pool.set_limit(2 * MIB).unwrap();
        pool.try_trim().unwrap();
    });
    assert_eq!(trace, "t, a 0 8388608 3, f 0, t");
}

#[test]
fn a_recorded_stream_of_another_pool_is_not_taken_for_a_stream_of_this_one() {
    let rig = Rig::new();
    let trace = trace_of(rig.builder(), |pool| {
        pool.stream().alloc::<u8>(KIB).unwrap().record_use(rig.pool().stream()).unwrap();
    });
    assert_eq!(trace, format!("a 0 1024 3, u 0 {}, f 0", (1u64 << 32) + 3));
}

#[test]
fn a_stream_recorded_on_an_arenas_slice_is_recorded_on_every_segment() {
    let trace = trace_of(Rig::new().builder(), |pool| {
        let (arena, recorded) = (Arena::new(pool.stream()), pool.create_stream().unwrap());
        arena.alloc::<u8>(MIB).unwrap();
        arena.alloc::<u8>(MIB).unwrap().record_use(&recorded).unwrap();
    });
    assert_eq!(trace, "a 0 1048576 3, a 1 1048576 3, u 1 4, u 0 4, f 0, f 1");
}

#[test]
fn a_vector_keeps_its_recorded_streams_in_the_trace_when_it_grows() {
    let trace = trace_of(Rig::new().builder(), |pool| {
        let mut vector = DeviceVec::<u8>::with_capacity(pool.stream(), 2 * MIB).unwrap();
        vector.record_use(&pool.create_stream().unwrap()).unwrap();
        vector.reserve(4 * MIB).unwrap();
    });
    assert_eq!(trace, "a 0 2097152 3, u 0 4, f 0, a 1 4194304 3, u 1 4, f 1");
}

/// What the file holds while the pool lives is what a signal or `_exit` would leave.
#[test]
fn a_trace_is_whole_after_every_operation_with_no_flush() {
    let rig = Rig::new();
    let path = trace_path();
    let pool = rig.builder().record_trace(&path).build().unwrap();
    let last_line = || {
        let trace = fs::read_to_string(&path).unwrap();
        trace.split_inclusive('\n').next_back().unwrap().to_owned()
    };
    for id in 0..100 {
        let block = pool.stream().alloc::<u8>(KIB).unwrap();
        let line = last_line();
        assert!(line.starts_with(&format!("a {id} 1024 ")) && line.ends_with('\n'), "{line:?}");
        drop(block);
        assert_eq!(last_line(), format!("f {id}\n"));
    }
    fs::remove_file(&path).unwrap();
}

#[test]
fn poison_that_fails_midway_never_lands_on_the_next_owner() {
    let rig = Rig::new();
    for nth in 1..=6 {
        let probe = Probe::new();
        let builder = rig.builder().memory(vmpool::MemoryKind::Pinned).limit(4 * MIB);
        let pool = builder.debug(true).probe(probe.clone()).build().unwrap();
        let first = pool.alloc_host::<u8>(4 * MIB).unwrap();
        let blocker = rig.block(pool.stream());
        probe.fail_from(nth);
        drop(first);
        probe.heal();
        let mut second = pool.alloc_host::<u8>(4 * MIB).unwrap();
        second.as_mut_slice().unwrap().fill(7);
        drop(blocker);
        pool.stream().synchronize().unwrap();
        assert!(second.as_slice().unwrap().iter().all(|&byte| byte == 7), "call {nth}");
    }
}
