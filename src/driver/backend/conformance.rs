//! The driver's rules, as both backends must follow them. `VMPOOL_BACKEND=cuda` picks the GPU.

// Each test owns every handle and range that it passes, and misuses them only in ways that the
// driver is known to refuse.
#![allow(clippy::undocumented_unsafe_blocks)]

use super::cuda::{Context, Cuda};
use super::host::HostCard;
use super::{Address, Backend, ChunkHandle, Code, MemoryKind, Pattern, Purpose};
use crate::bytes::GIB;

const INVALID: Result<(), Code> = Err(Code::INVALID_VALUE);

pub(crate) fn backend() -> Box<dyn Backend> {
    match std::env::var("VMPOOL_BACKEND").as_deref() {
        Ok("cuda") => {
            Box::new(Cuda::new(Context::primary(0).unwrap(), MemoryKind::Device).unwrap())
        }
        _ => Box::new(HostCard::new(GIB).backend(MemoryKind::Device)),
    }
}

/// Runs `test` with 16 granules of addresses and two chunks of two granules, and cleans up.
fn with_memory(test: impl FnOnce(&dyn Backend, Address, usize, [ChunkHandle; 2])) {
    let backend = backend();
    let granule = backend.granule();
    let base = backend.reserve(16 * granule, 0).unwrap();
    let chunks = [(); 2].map(|()| backend.create(2 * granule, Purpose::General).unwrap());
    test(&*backend, base, granule, chunks);
    unsafe {
        backend.unreserve(base, 16 * granule).unwrap();
        chunks.into_iter().for_each(|chunk| backend.release(chunk).unwrap());
    }
}

#[test]
fn a_chunk_maps_whole_and_only_on_vacant_addresses() {
    with_memory(|backend, base, granule, [a, b]| unsafe {
        assert_eq!(backend.map(base, granule, a), Err(Code::NOT_SUPPORTED));
        backend.map(base, 2 * granule, a).unwrap();
        assert_eq!(backend.map(base + granule, 2 * granule, b), INVALID);
        assert_eq!(backend.unreserve(base, 16 * granule), INVALID);
        backend.unmap(base, 2 * granule).unwrap();
    });
}

#[test]
fn access_and_unmapping_take_whole_mappings() {
    with_memory(|backend, base, granule, [a, b]| unsafe {
        backend.map(base, 2 * granule, a).unwrap();
        backend.map(base + 2 * granule, 2 * granule, b).unwrap();
        assert_eq!(backend.set_access(base, granule, &[]), INVALID);
        assert_eq!(backend.set_access(base, 6 * granule, &[]), INVALID);
        assert_eq!(backend.unmap(base, granule), INVALID);
        backend.set_access(base, 4 * granule, &[]).unwrap();
        backend.unmap(base, 6 * granule).unwrap();
        backend.unmap(base, 2 * granule).unwrap();
    });
}

#[test]
fn two_mappings_of_a_chunk_share_their_bytes() {
    with_memory(|backend, base, granule, [a, _]| unsafe {
        let (stream, mut seen) = (backend.create_stream().unwrap(), [0; 8]);
        backend.map(base, 2 * granule, a).unwrap();
        backend.map(base + 2 * granule, 2 * granule, a).unwrap();
        backend.set_access(base, 4 * granule, &[]).unwrap();
        backend.fill(base, 4, Pattern::U16(0x0102), stream).unwrap();
        backend.upload(base + 4, &[5, 6], stream).unwrap();
        backend.copy(base + 6, base + 4, 2, stream).unwrap();
        backend.download(&mut seen, base + 2 * granule, stream).unwrap();
        assert_eq!(seen, [2, 1, 2, 1, 5, 6, 5, 6]);
        backend.unmap(base, 4 * granule).unwrap();
        backend.destroy_stream(stream).unwrap();
    });
}

#[test]
fn one_range_can_run_from_the_card_into_host_memory() {
    with_memory(|backend, base, granule, [a, _]| unsafe {
        let (stream, mut seen) = (backend.create_stream().unwrap(), [0; 4]);
        let (host, edge) =
            (backend.create(granule, Purpose::Overflow).unwrap(), base + 2 * granule);
        backend.map(base, 2 * granule, a).unwrap();
        backend.map(edge, granule, host).unwrap();
        backend.set_access(base, 3 * granule, &[]).unwrap();
        backend.fill(base, 3 * granule, Pattern::U8(1), stream).unwrap();
        backend.upload(edge - 1, &[2, 3], stream).unwrap();
        backend.download(&mut seen, edge - 2, stream).unwrap();
        assert_eq!(seen, [1, 2, 3, 1]);
        backend.unmap(base, 3 * granule).unwrap();
        backend.release(host).unwrap();
        backend.destroy_stream(stream).unwrap();
    });
}

#[test]
fn creation_is_in_granules_and_within_the_card() {
    let backend = backend();
    let too_much = backend.memory_info().unwrap().total.next_multiple_of(backend.granule()) + GIB;
    assert_eq!(backend.create(4096, Purpose::General).map(drop), INVALID);
    assert_eq!(backend.create(too_much, Purpose::General), Err(Code::OUT_OF_MEMORY));
}

#[test]
fn reservations_keep_their_alignment() {
    let backend = backend();
    let base = backend.reserve(backend.granule(), GIB).unwrap();
    assert_eq!(base % GIB, 0);
    unsafe { backend.unreserve(base, backend.granule()) }.unwrap();
}

#[test]
fn a_streams_id_is_never_used_again_and_its_events_outlive_it() {
    let backend = backend();
    let event = backend.create_event().unwrap();
    let [first, second] = [(); 2].map(|()| unsafe {
        let stream = backend.create_stream().unwrap();
        let id = backend.stream_id(stream).unwrap();
        assert_eq!(backend.has_id(stream, id), Ok(true));
        assert_eq!(backend.has_id(stream, super::StreamId(id.0 + 1)), Ok(false));
        backend.record(event, stream).unwrap();
        backend.destroy_stream(stream).unwrap();
        backend.synchronize_event(event).unwrap();
        assert_eq!(backend.has_passed(event), Ok(true));
        id
    });
    assert_ne!(first, second);
    unsafe { backend.destroy_event(event) }.unwrap();
}
