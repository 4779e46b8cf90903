//! Blocks between two real processes. The first exports, and the second imports.

use std::fs;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use vmpool::testing::Probe;
use vmpool::{DeviceBuffer, ErrorKind, ExtentKind, Pool};

use super::one_process::{empties, import, offer};
use crate::common::processes::{Link, die, in_two_processes};
use crate::common::*;

/// Bytes that differ at every offset which a wrong mapping could have.
fn pattern(len: usize, seed: usize) -> Vec<u8> {
    let words: Vec<_> = (0..len.div_ceil(4)).map(|at| (at + (seed << 28)) as u32).collect();
    bytemuck::cast_slice(&words)[..len].to_vec()
}

const SIZES: [usize; 6] = [41 * MIB, 1000, 5 * MIB + 3, 3 * MIB, KIB, 3 * MIB];

/// A stitched, a small, a large and a dedicated block, and two in a graph memory.
fn every_kind(pool: &Pool, graph: &vmpool::GraphMemory) -> Vec<DeviceBuffer<u8>> {
    let (stream, alloc) = (pool.stream(), |size| pool.stream().alloc::<u8>(size).unwrap());
    let apart = every_other((0..48).map(|_| alloc(2 * MIB)));
    let mut blocks = vec![alloc(SIZES[0])];
    let is_in_primary_mapping =
        |it: &vmpool::Extent| it.kind == ExtentKind::Block && it.len >= SIZES[0];
    assert!(!pool.layout().iter().any(is_in_primary_mapping), "it is stitched");
    drop(apart);
    let _neighbours = [alloc(1000), alloc(MIB + 512)];
    blocks.extend([alloc(SIZES[1]), alloc(SIZES[2]), stream.alloc_dedicated(SIZES[3]).unwrap()]);
    let _scope = graph.scope(stream).unwrap();
    blocks.extend([alloc(SIZES[4]), alloc(SIZES[5])]);
    blocks
}

#[test]
fn every_kind_of_block_is_shared_in_place() {
    let exporter = |rig: Rig, link: Link| {
        let pool = rig.builder().limit(96 * MIB).max_chunk(2 * MIB).build().unwrap();
        let graph = pool.graph_memory();
        let mut blocks = every_kind(&pool, &graph);
        let before = pool.stats();
        for (seed, block) in blocks.iter_mut().enumerate() {
            block.upload(&pattern(block.len(), seed)).unwrap();
            pool.stream().synchronize().unwrap();
            link.send(block.export_with_neighbours().unwrap());
        }
        link.meet();
        for (seed, block) in blocks.iter().enumerate() {
            assert!(block.to_vec().unwrap() == pattern(block.len(), seed + 8), "block {seed}");
        }
        assert_eq!((pool.stats().live, pool.stats().held), (before.live, before.held));

        drop((blocks, graph));
        pool.trim().unwrap();
        let rest = std::iter::from_fn(|| pool.stream().alloc_zeros::<u8>(MIB).ok());
        drop(rest.collect::<Vec<_>>());
        pool.stream().synchronize().unwrap();
        check(&pool);
        link.meet();
        link.meet();
        empties(&pool);
        link.meet();
    };
    in_two_processes(exporter, |rig, link| {
        let pool = rig.limited(2 * MIB);
        let mut imports = SIZES.map(|_| import(&pool, link.receive()).unwrap());
        for (seed, block) in imports.iter_mut().enumerate() {
            assert!(block.to_vec().unwrap() == pattern(SIZES[seed], seed), "block {seed}");
            block.upload(&pattern(SIZES[seed], seed + 8)).unwrap();
        }
        pool.stream().synchronize().unwrap();
        link.meet();
        link.meet();
        for (seed, block) in imports.iter().enumerate() {
            assert!(block.to_vec().unwrap() == pattern(SIZES[seed], seed + 8), "block {seed}");
        }
        assert_eq!(pool.stats().peak_held, 0);
        drop(imports);
        link.meet();
        link.meet();
    });
}

/// Forks a child that has this process's descriptors, runs `then`, and lingers for as long as the
/// link's other end lives.
fn fork_a_lingering_child(then: impl FnOnce() -> bool) {
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    // SAFETY: the child touches only the pool, the heap and descriptors, and then exits.
    if unsafe { libc::fork() } == 0 {
        _ = std::io::Write::write(&mut writer, &[then().into()]);
        let mut link = libc::pollfd { fd: 0, events: libc::POLLRDHUP, revents: 0 };
        // SAFETY: the pointer is to one entry, and the exit runs none of the parent's handlers.
        unsafe { libc::_exit(libc::poll(&mut link, 1, 60_000)) }
    }
    let mut verdict = [0];
    drop(writer);
    std::io::Read::read_exact(&mut reader, &mut verdict).unwrap();
    assert_eq!(verdict, [1]);
}

fn is_forked<T>(outcome: vmpool::Result<T>) -> bool {
    outcome.is_err_and(|error| error.kind() == ErrorKind::Forked)
}

#[test]
fn a_killed_exporter_is_gone_though_its_forked_child_lives() {
    let exporter = |rig: Rig, link: Link| {
        let mut held = Some(rig.pool().stream().alloc(8 * MIB).unwrap());
        let ticket = offer(held.as_mut().unwrap(), 6);
        fork_a_lingering_child(|| is_forked(held.take().unwrap().export_with_neighbours()));
        link.send(ticket);
        link.meet();
        die();
    };
    in_two_processes(exporter, |rig, link| {
        let (pool, ticket) = (rig.pool(), link.receive());
        let mut imported = import(&pool, ticket).unwrap();
        link.meet();
        let is_gone = || import(&pool, ticket).is_err_and(|it| it.kind() == ErrorKind::Gone);
        eventually(is_gone);
        assert_all(&imported, 6);
        imported.fill(7).unwrap();
        assert_all(&imported, 7);
        drop(imported);
        assert!(is_gone() && pool.take_error().is_none());
    });
}

#[test]
fn an_import_outlives_an_exporter_that_exits() {
    outlive_the_exporter(|| std::process::exit(0));
}

#[test]
fn an_import_outlives_a_killed_exporter() {
    outlive_the_exporter(die);
}

fn outlive_the_exporter(end: fn()) {
    let exporter = |rig: Rig, link: Link| {
        let mut buffer = rig.pool().stream().alloc(8 * MIB).unwrap();
        link.send(offer(&mut buffer, 6));
        link.meet();
        // The card gets this back when the driver has cleared up after the process.
        let _ballast = buffer.stream().alloc::<u8>(4 * GIB).unwrap();
        link.meet();
        end();
    };
    in_two_processes(exporter, |rig, link| {
        let (pool, ticket) = (rig.pool(), link.receive());
        let imported = import(&pool, ticket).unwrap();
        let free = rig.free();
        link.meet();
        link.meet();
        // The exporter has requests to answer as it ends.
        let error = std::iter::repeat_with(|| import(&pool, ticket)).find_map(Result::err);
        assert_eq!(error.unwrap().kind(), ErrorKind::Gone);
        link.outlive();
        eventually(|| rig.free() + GIB > free);
        assert_all(&imported, 6);
    });
}

#[test]
fn a_killed_importer_gives_everything_back_though_its_forked_child_lives() {
    let exporter = |rig: Rig, link: Link| {
        let pool = rig.pool();
        let [mut freed, mut kept] = [(); 2].map(|()| pool.stream().alloc(8 * MIB).unwrap());
        link.send(offer(&mut freed, 1));
        link.send(offer(&mut kept, 2));
        link.meet();
        drop(freed);
        assert_eq!(pool.stats().waiting, 8 * MIB);
        let start = Instant::now();
        link.meet();
        eventually(|| pool.stats().waiting == 0);
        assert!(start.elapsed() >= Duration::from_secs(2), "its kernels get time to stop");
        assert_all(&kept, 2);
        drop(kept);
        empties(&pool);
    };
    in_two_processes(exporter, |rig, link| {
        let (pool, tickets) = (rig.pool(), [link.receive(), link.receive()]);
        let mut imports = Some(tickets.map(|ticket| import(&pool, ticket).unwrap()));
        fork_a_lingering_child(|| {
            is_forked(imports.take().unwrap()[0].get(0)) && is_forked(import(&pool, tickets[0]))
        });
        assert_all(&imports.as_ref().unwrap()[0], 1);
        link.meet();
        link.meet();
        die();
    });
}

/// As a process does that is slow to die.
#[test]
fn an_importer_that_hangs_up_keeps_memory_from_reuse_until_its_process_has_ended() {
    let exporter = |rig: Rig, link: Link| {
        let pool = rig.pool();
        let ordinary = pool.stream().alloc::<u8>(8 * MIB).unwrap();
        let dedicated = pool.stream().alloc_dedicated::<u8>(2 * MIB).unwrap();
        link.send(ordinary.export_with_neighbours().unwrap());
        link.send(dedicated.export().unwrap());
        link.meet();
        drop((ordinary, dedicated));
        link.meet();
        // The driver keeps a released chunk for as long as the importer has it.
        eventually(|| pool.trim().is_ok_and(|_| pool.stats().held == 8 * MIB));
        let start = Instant::now();
        eventually(|| {
            assert_eq!(pool.stats().waiting, 8 * MIB);
            start.elapsed() > Duration::from_secs(3)
        });
        link.meet();
        empties(&pool);
    };
    in_two_processes(exporter, |rig, link| {
        let pool = rig.pool();
        let _imports = [(); 2].map(|()| import(&pool, link.receive()).unwrap());
        link.meet();
        link.meet();
        let is_to_exporter = |&fd: &i32| {
            // SAFETY: the descriptor is only asked for its peer's name, and is never closed.
            let socket = ManuallyDrop::new(unsafe { UnixStream::from_raw_fd(fd) });
            let peer = socket.peer_addr();
            peer.is_ok_and(|it| it.as_abstract_name().is_some_and(|it| it.starts_with(b"vmpool-")))
        };
        // SAFETY: it takes no pointer, and leaves the descriptor open.
        unsafe { libc::shutdown((0..1024).find(is_to_exporter).unwrap(), libc::SHUT_RDWR) };
        link.meet();
        die();
    });
}

#[test]
fn a_stopped_exporter_is_an_error_that_ends_no_other_import() {
    const MANY: usize = 600;
    let exporter = |rig: Rig, link: Link| {
        let pool = rig.pool();
        let [mut early, mut late] = [4, 6].map(|mib| pool.stream().alloc(mib * MIB).unwrap());
        link.send(offer(&mut early, 1));
        link.send(offer(&mut late, 2));
        link.send_bytes(&std::process::id().to_ne_bytes());
        link.meet();
        drop((early, late));
        eventually(|| pool.stats().waiting == 4 * MIB);
        link.meet();
        empties(&pool);
    };
    in_two_processes(exporter, |rig, link| {
        let (pool, early, late) = (rig.pool(), link.receive(), link.receive());
        let exporter = i32::from_ne_bytes(link.receive_bytes());
        // SAFETY: it takes no pointer.
        let signal = |signal| assert_eq!(unsafe { libc::kill(exporter, signal) }, 0);
        let is_stopped = |task: std::io::Result<fs::DirEntry>| {
            fs::read_to_string(task.unwrap().path().join("stat")).unwrap().contains(") T ")
        };
        let kept = import(&pool, early).unwrap();
        // So many that the messages which end them will not fit in the socket.
        let many: Vec<_> = (0..MANY).map(|_| import(&pool, late).unwrap()).collect();
        signal(libc::SIGSTOP);
        eventually(|| fs::read_dir(format!("/proc/{exporter}/task")).unwrap().all(is_stopped));
        let (outcome, start) = (import(&pool, early), Instant::now());
        drop(many);
        let took = start.elapsed();
        signal(libc::SIGCONT);

        let error = outcome.unwrap_err();
        assert!(error.kind() == ErrorKind::Io && error.to_string().contains("did not answer"));
        assert!(took < Duration::from_secs(20), "{took:?}");
        eventually(|| import(&pool, late).map(|it| assert_all(&it, 2)).is_ok());
        link.meet();
        link.meet();
        assert_all(&kept, 1);
    });
}

fn limit_descriptors(count: usize) {
    let limit = libc::rlimit { rlim_cur: count as u64, rlim_max: 1024 };
    // SAFETY: the pointer is to a limit, which holds for this process alone.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
}

#[test]
fn thousands_of_blocks_and_chunks_take_few_descriptors() {
    const COUNT: u32 = 3000;
    let exporter = |rig: Rig, link: Link| {
        limit_descriptors(1024);
        let pool = rig.builder().max_chunk(2 * MIB).build().unwrap();
        let mut wide = pool.stream().alloc::<u8>(3 * GIB).unwrap();
        wide.set(3 * GIB - 1, 9).unwrap();
        let small: Vec<_> = (0..COUNT).map(|n| pool.stream().alloc_from(&[n]).unwrap()).collect();
        pool.stream().synchronize().unwrap();
        link.send(wide.export_with_neighbours().unwrap());
        small.iter().for_each(|block| link.send(block.export_with_neighbours().unwrap()));
        link.meet();
        drop((wide, small));
        link.meet();
        empties(&pool);
    };
    in_two_processes(exporter, |rig, link| {
        limit_descriptors(1024);
        let pool = rig.pool();
        let wide = import(&pool, link.receive()).unwrap();
        let small: Vec<_> = (0..COUNT).map(|_| import(&pool, link.receive()).unwrap()).collect();
        link.meet();
        assert_eq!(wide.get(3 * GIB - 1).unwrap(), 9);
        (0..COUNT).zip(small).for_each(|(n, it)| assert_eq!(it.to_vec().unwrap(), n.to_ne_bytes()));
        link.meet();
    });
}

#[test]
fn the_exporter_keeps_one_chunk_open_and_only_while_its_import_lasts() {
    let exporter = |rig: Rig, link: Link| {
        let (pool, probe) = (rig.pool(), Probe::new());
        let blocks = [(); 3].map(|()| pool.stream().alloc_dedicated::<u8>(MIB).unwrap());
        blocks.iter().for_each(|block| link.send(block.export().unwrap()));
        let descriptors = [(); 2].map(|()| {
            link.meet();
            let count = usage(&rig, &probe).0[0];
            link.meet();
            count
        });
        assert_eq!(descriptors[0], descriptors[1] + 1);
    };
    in_two_processes(exporter, |rig, link| {
        let pool = rig.pool();
        let mut imports = [(); 3].map(|()| Some(import(&pool, link.receive()).unwrap()));
        // An older import ends first, and then the newest. The first keeps the connection open.
        for ending in [1, 2] {
            imports[ending] = None;
            link.meet();
            link.meet();
        }
    });
}

#[test]
fn an_importer_with_no_descriptor_to_spare_gets_an_error() {
    let exporter = |rig: Rig, link: Link| {
        let pool = rig.pool();
        let mut buffer = pool.stream().alloc(MIB).unwrap();
        link.send(offer(&mut buffer, 1));
        link.meet();
        drop(buffer);
        empties(&pool);
    };
    in_two_processes(exporter, |rig, link| {
        let (pool, ticket) = (rig.pool(), link.receive());
        let import_with_none = || {
            limit_descriptors(1);
            let outcome = import(&pool, ticket);
            limit_descriptors(1024);
            outcome.unwrap_err().to_string().to_lowercase()
        };
        assert!(import_with_none().contains("too many open files"));
        let imported = import(&pool, ticket).unwrap();
        assert!(import_with_none().contains("too many open files"));
        assert_all(&imported, 1);
        link.meet();
    });
}

/// What this process has: descriptors, threads and driver handles, and then bytes of addresses and
/// of the card.
fn usage(rig: &Rig, probe: &Probe) -> ([usize; 3], [usize; 2]) {
    let count = |folder| fs::read_dir(folder).unwrap().count();
    let pages = fs::read_to_string("/proc/self/statm").unwrap();
    let pages: usize = pages.split(' ').next().unwrap().parse().unwrap();
    let counts = [count("/proc/self/fd"), count("/proc/self/task"), probe.open_handles() as usize];
    (counts, [pages * 4 * KIB, (1 << 50) - rig.free()])
}

/// Makes a hundred passes to warm up, and then ten thousand that must leave nothing behind.
fn pass_many_times(rig: Rig, link: Link, pass: impl Fn(&Pool, &Link, usize)) {
    let probe = Probe::new();
    let pool = rig.builder().probe(probe.clone()).build().unwrap();
    let run = |count| {
        (0..count).for_each(|n| pass(&pool, &link, n));
        link.meet();
        empties(&pool);
        link.meet();
    };
    run(100);
    let (counts, bytes) = usage(&rig, &probe);
    link.meet();
    run(10_000);
    eventually(|| usage(&rig, &probe).0[..2].iter().zip(counts).all(|(now, then)| *now <= then));
    let (counts_now, bytes_now) = usage(&rig, &probe);
    // The pool keeps a few spare events.
    assert!(counts_now[2] <= counts[2] + 8, "{counts:?} became {counts_now:?}");
    let is_steady = bytes_now.iter().zip(bytes).all(|(now, then)| *now <= then + 256 * MIB);
    assert!(is_steady, "{bytes:?} became {bytes_now:?}");
    link.meet();
}

#[test]
fn ten_thousand_passes_leak_nothing() {
    let send = |pool: &Pool, link: &Link, n: usize| {
        let mut buffer = match n % 10 {
            0 => pool.stream().alloc_dedicated(MIB),
            1..5 => pool.stream().alloc(3 * MIB),
            _ => pool.stream().alloc(KIB),
        }
        .unwrap();
        buffer.set(KIB - 1, n as u8).and_then(|()| pool.stream().synchronize()).unwrap();
        link.send(buffer.export_with_neighbours().unwrap());
        link.meet();
    };
    let receive = |pool: &Pool, link: &Link, n: usize| {
        let imported = import(pool, link.receive()).unwrap();
        link.meet();
        assert_eq!(imported.get(KIB - 1).unwrap(), n as u8);
    };
    in_two_processes(
        |rig, link| pass_many_times(rig, link, send),
        |rig, link| pass_many_times(rig, link, receive),
    );
}
