//! What an export does to its pool, and an import to its own. One process plays both parts.

use vmpool::testing::{HostCard, Probe};
use vmpool::{DeviceBuffer, ErrorKind, Import, MemoryKind, Pool, Sleep, Ticket};

use crate::common::*;

pub fn import(pool: &Pool, ticket: Ticket) -> vmpool::Result<Import<u8>> {
    // SAFETY: in these tests each side synchronizes before the other goes on.
    unsafe { pool.stream().import(&ticket) }
}

/// Fills a buffer, waits for that, and exports it.
pub fn offer(buffer: &mut DeviceBuffer<u8>, value: u8) -> Ticket {
    buffer.fill(value).and_then(|()| buffer.stream().synchronize()).unwrap();
    buffer.export_with_neighbours().unwrap()
}

/// Waits until the pool has had all its memory back from importers, and can give it up.
#[track_caller]
pub fn empties(pool: &Pool) {
    eventually(|| pool.trim().is_ok_and(|_| pool.stats().held == 0));
    check(pool);
}

#[test]
fn a_ticket_names_one_block_for_its_life() {
    let (_rig, pool) = Rig::with_pool();
    for size in [KIB, 4 * MIB] {
        let first = pool.stream().alloc::<u8>(size).unwrap();
        let (ticket, address) = (first.export_with_neighbours().unwrap(), first.address());
        assert_eq!(first.export_with_neighbours().unwrap(), ticket);
        assert_eq!(Ticket::from_bytes(&ticket.to_bytes()).unwrap(), ticket);
        assert_eq!(ticket.to_bytes()[40..], [0; 24]);
        drop(first);
        let second = pool.stream().alloc::<u8>(size).unwrap();
        assert_eq!(second.address(), address, "with no importer the free is at once");
        assert_ne!(second.export_with_neighbours().unwrap(), ticket);
        assert_fails(import(&pool, ticket), ErrorKind::Gone);
    }
    empties(&pool);
}

#[test]
fn a_damaged_ticket_is_an_error() {
    let (_rig, pool) = Rig::with_pool();
    let buffer = pool.stream().alloc::<u8>(KIB).unwrap();
    for place in 0..64 {
        let mut bytes = buffer.export_with_neighbours().unwrap().to_bytes();
        bytes[place] ^= 0x40;
        let error = Ticket::from_bytes(&bytes).and_then(|it| import(&pool, it)).unwrap_err();
        let is_name = (8..40).contains(&place);
        let kind = if is_name { ErrorKind::Gone } else { ErrorKind::InvalidRequest };
        assert_eq!(error.kind(), kind, "byte {place}: {error}");
    }
}

#[test]
fn what_cannot_be_shared_is_refused() {
    let (rig, pool) = Rig::with_pool();
    let export =
        |pool: &Pool, size| pool.stream().alloc::<u8>(size).unwrap().export_with_neighbours();
    assert_fails(export(&pool, 0), ErrorKind::InvalidRequest);

    let odd = pool.stream().alloc::<u8>(1002).unwrap();
    let ticket = odd.export_with_neighbours().unwrap();
    // SAFETY: nothing touches the memory.
    unsafe {
        assert_eq!(pool.stream().import::<u16>(&ticket).unwrap().len(), 501);
        assert_fails(pool.stream().import::<u32>(&ticket), ErrorKind::InvalidRequest);
    }
    for kind in [MemoryKind::Pinned, MemoryKind::Managed] {
        let other = rig.builder().memory(kind).build().unwrap();
        assert_fails(export(&other, KIB), ErrorKind::Unsupported);
        assert_fails(import(&other, ticket), ErrorKind::Unsupported);
    }
    if on_gpu() {
        let host = host_pool(HostCard::new(GIB));
        assert_fails(import(&host, ticket), ErrorKind::InvalidRequest);
    }
    drop(odd);
    empties(&pool);
}

#[test]
fn a_freed_block_waits_untouched_for_its_last_importer() {
    let rig = Rig::new();
    for (size, is_debugging) in [(KIB, false), (KIB, true), (8 * MIB, false), (8 * MIB, true)] {
        let (pool, other) = (rig.builder().debug(is_debugging).build().unwrap(), rig.pool());
        let stream = pool.create_stream().unwrap();
        let mut buffer = stream.alloc(size).unwrap();
        let ticket = offer(&mut buffer, 7);
        let [first, last] = [(); 2].map(|()| import(&other, ticket).unwrap());
        drop((buffer, first));
        assert_fails(import(&other, ticket), ErrorKind::Gone);
        assert_eq!((pool.stats().live, pool.stats().waiting), (0, size));

        drop([(); 16].map(|()| stream.alloc_zeros::<u8>(size).unwrap()));
        stream.synchronize().unwrap();
        drop(stream);
        pool.trim().unwrap();
        check(&pool);
        assert_all(&last, 7);
        assert_eq!(other.stats().peak_held, 0);
        drop(last);
        empties(&pool);
    }
}

#[test]
fn memory_that_importers_give_back_still_waits_for_the_exporters_work() {
    // Two machines, so that the importer's drop waits for none of that work.
    let [card, other] = [(); 2].map(|()| HostCard::new(8 * MIB));
    let [pool, other] = [card.clone(), other].map(host_pool);
    for is_recorded in [false, true] {
        let [owner, recorded, next] = new_streams(&pool);
        let mut buffer = owner.alloc(8 * MIB).unwrap();
        let imported = import(&other, offer(&mut buffer, 1)).unwrap();
        let writer = if is_recorded { &recorded } else { &owner };
        let gate = card.block(writer).unwrap();
        buffer.on(writer).unwrap().fill(2).unwrap();
        drop((buffer, imported));
        assert!(gate.is_closed(), "the free does not wait");
        let mut reused = None;
        eventually(|| next.alloc_zeros::<u8>(8 * MIB).map(|it| reused = Some(it)).is_ok());
        next.synchronize().unwrap();
        drop(gate);
        writer.synchronize().unwrap();
        assert_all(&reused.unwrap(), 0);
    }
}

#[test]
fn a_pool_lasts_until_its_last_importer_is_done() {
    let rig = Rig::new();
    let (probe, other) = (Probe::new(), rig.pool());
    let pool = rig.probed(&probe).build().unwrap();
    let mut buffer = pool.stream().alloc(MIB).unwrap();
    let imported = import(&other, offer(&mut buffer, 3)).unwrap();
    drop((buffer, pool, other));
    assert_all(&imported, 3);
    drop(imported);
    eventually(|| probe.open_handles() == 0);
}

#[test]
fn compaction_and_sleep_wait_until_nothing_is_imported() {
    let rig = Rig::new();
    let (pool, other) = (rig.compacting().limit(32 * MIB).build().unwrap(), rig.pool());
    pool.stream().alloc::<u8>(32 * MIB).unwrap();
    let [mut shared, hole, kept, end] =
        [(); 4].map(|()| pool.stream().alloc::<u8>(8 * MIB).unwrap());
    drop((hole, end));
    let assert_refused = || {
        for outcome in [compact(&pool), put_to_sleep(&pool, Sleep::KeepContents)] {
            assert_fails(outcome, ErrorKind::Exported);
        }
        assert_fails(pool.stream().alloc::<u8>(16 * MIB), ErrorKind::Limit);
    };
    let ticket = offer(&mut shared, 5);
    let [first, imported] = [(); 2].map(|()| import(&other, ticket).unwrap());
    assert_refused();
    drop(first);
    assert_refused();
    drop(shared);
    assert_refused();
    assert_all(&imported, 5);

    drop(imported);
    eventually(|| pool.stream().alloc::<u8>(24 * MIB).is_ok());
    put_to_sleep(&pool, Sleep::KeepContents).unwrap();
    assert_fails(kept.export_with_neighbours(), ErrorKind::Asleep);
}

#[test]
fn a_ticket_outlasts_a_sleep() {
    let rig = Rig::new();
    let (pool, other) = (rig.pool(), rig.pool());
    for size in [KIB, 5 * MIB] {
        let mut buffer = pool.stream().alloc(size).unwrap();
        let ticket = offer(&mut buffer, 1);
        for value in 1..=2 {
            put_to_sleep(&pool, Sleep::KeepContents).unwrap();
            assert_eq!(pool.stats().held, 0);
            assert_fails(import(&other, ticket), ErrorKind::Asleep);
            pool.wake().unwrap();
            let imported = import(&other, ticket).unwrap();
            assert_all(&imported, value);
            assert_eq!(offer(&mut buffer, value + 1), ticket);
            assert_all(&imported, value + 1);
        }
        put_to_sleep(&pool, Sleep::DiscardContents).unwrap();
        drop(buffer);
        assert_fails(import(&other, ticket), ErrorKind::Gone);
        pool.wake().unwrap();
    }
    empties(&pool);
}

#[test]
fn a_ticket_outlasts_a_compaction() {
    let rig = Rig::new();
    let (pool, other) = (rig.compacting().limit(32 * MIB).build().unwrap(), rig.pool());
    pool.stream().alloc::<u8>(32 * MIB).unwrap();
    let mut buffer = pool.stream().alloc(8 * MIB).unwrap();
    let ticket = offer(&mut buffer, 5);
    drop(import(&other, ticket).unwrap());
    assert_eq!(compact(&pool).unwrap(), 24 * MIB);
    let imported = import(&other, ticket).unwrap();
    assert_all(&imported, 5);
    offer(&mut buffer, 6);
    assert_all(&imported, 6);
}

#[test]
fn an_import_outwaits_its_queued_work_on_any_stream() {
    let rig = Rig::new();
    let (pool, other) = (rig.pool(), rig.pool());
    let mut buffer = pool.stream().alloc(MIB).unwrap();
    let mut imported = import(&other, offer(&mut buffer, 1)).unwrap();
    let blocker = rig.block(other.stream());
    imported.fill(2).unwrap();
    let stranger = rig.block(pool.stream());
    drop(imported);
    assert!(!blocker.holds() && !stranger.holds());
    assert_all(&buffer, 2);
}

#[test]
fn an_import_that_ends_in_a_capture_leaves_it_whole() {
    let rig = Rig::new();
    let (pool, other) = (rig.pool(), rig.pool());
    let mut buffer = pool.stream().alloc(4 * MIB).unwrap();
    let imported = import(&other, offer(&mut buffer, 1)).unwrap();
    let mut own = other.stream().alloc::<u8>(KIB).unwrap();
    drop(buffer);
    let graph = rig.capture(other.stream(), || own.fill(9).map(|()| drop(imported)).unwrap());
    graph.launch(other.stream());
    assert_all(&own, 9);
    assert_eq!(pool.stats().waiting, 4 * MIB);
    other.trim().unwrap();
    empties(&pool);
}

#[test]
fn a_driver_fault_on_either_side_leaks_nothing() {
    let rig = Rig::new();
    let probes = [Probe::new(), Probe::new()];
    let [pool, other] = probes
        .each_ref()
        .map(|probe| rig.builder().max_chunk(2 * MIB).probe(probe.clone()).build().unwrap());
    let mut buffer = pool.stream().alloc(36 * MIB).unwrap();
    let ticket = offer(&mut buffer, 4);
    let (open, mut failed) = (probes[1].open_handles(), Vec::new());
    for probe in &probes {
        for fail in [Probe::fail_nth, Probe::fail_from] {
            for n in 0.. {
                let failures = probe.failures();
                fail(probe, n);
                let error = import(&other, ticket).err().or_else(|| other.take_error());
                probe.heal();
                other.trim().unwrap();
                other.take_error();
                assert_eq!(probes[1].open_handles(), open, "call {n}");
                assert_eq!(error.is_some(), probe.failures() > failures, "call {n}");
                let Some(error) = error else { break };
                let (function, code) = error.driver_call().unwrap();
                assert_eq!(code, 999);
                failed.push(function);
            }
        }
    }
    failed.sort_unstable();
    failed.dedup();
    let calls = "cuCtxSynchronize cuMemAddressFree cuMemAddressReserve \
                 cuMemExportToShareableHandle cuMemImportFromShareableHandle cuMemMap \
                 cuMemRelease cuMemSetAccess cuMemUnmap";
    assert_eq!(failed.join(" "), calls);
    assert_all(&import(&other, ticket).unwrap(), 4);
    drop(buffer);
    empties(&pool);
}

#[test]
fn threads_export_import_and_free_at_once() {
    let rig = Rig::new();
    let (pool, other) = (rig.pool(), rig.pool());
    let pass = |value: u8| {
        let stream = pool.create_stream().unwrap();
        for size in [KIB, 300 * KIB, 3 * MIB].repeat(30) {
            let mut buffer = stream.alloc(size).unwrap();
            let imported = import(&other, offer(&mut buffer, value)).unwrap();
            drop(buffer);
            assert_eq!([0, size - 1].map(|at| imported.get(at).unwrap()), [value; 2]);
        }
    };
    std::thread::scope(|scope| (1..=4).for_each(|value| _ = scope.spawn(move || pass(value))));
    empties(&pool);
}

#[test]
fn old_and_new_imports_are_open_to_a_peer() {
    let card = HostCard::new(GIB);
    let peer_card = card.add_peer(GIB).unwrap();
    let (peer, pool) = (host_pool(peer_card.clone()), host_pool(card));
    let mut buffer = pool.stream().alloc(MIB).unwrap();
    let ticket = offer(&mut buffer, 0);
    let old = import(&pool, ticket).unwrap();
    pool.allow_peer(peer.device()).unwrap();
    for (mut imported, value) in [(old, 1), (import(&pool, ticket).unwrap(), 2)] {
        let _gate = peer_card.block(peer.stream()).unwrap();
        imported.on(peer.stream()).unwrap().fill(value).unwrap();
        drop(imported);
        assert_all(&buffer, value);
    }
}

#[test]
fn a_buffer_that_was_a_vector_offers_its_elements_and_keeps_their_chunks() {
    let rig = Rig::new();
    let (pool, theirs) = (rig.pool(), rig.pool());
    let mut vec = vmpool::DeviceVec::new(pool.stream());
    vec.resize(3 * MIB, 0).unwrap();
    let mut buffer = vec.into_buffer().unwrap();
    let imported = import(&theirs, offer(&mut buffer, 7)).unwrap();
    let mut vec = vmpool::DeviceVec::from(buffer);
    vec.clear();
    vec.shrink_to_fit().unwrap();
    pool.stream().alloc_zeros::<u8>(4 * MIB).and_then(|_| pool.stream().synchronize()).unwrap();
    assert!(imported.to_vec().unwrap() == vec![7; 3 * MIB]);
    drop((imported, vec));
    empties(&pool);
}
