//! What an importer can reach beside the block that it was given.

use vmpool::{DeviceBuffer, DeviceVec, ErrorKind, Import, Pool};

use super::one_process::import;
use crate::common::*;
use crate::cu;

/// The rest of an import's last granule, as a kernel would read it.
fn beyond(rig: &Rig, imported: &Import<u8>) -> Vec<u8> {
    let (start, len) = (imported.address() + imported.len() as u64, imported.len());
    let mut bytes = vec![9; len.next_multiple_of(GRANULE) - len];
    if rig.host.is_some() {
        // SAFETY: a host card's mappings are the process's own, and nothing writes to this one.
        unsafe { bytes.as_mut_ptr().copy_from(start as *const u8, bytes.len()) };
    } else {
        let stream = imported.stream().as_raw();
        cu!(cuMemcpyDtoHAsync(bytes.as_mut_ptr().cast(), start, bytes.len(), stream));
        cu!(cuStreamSynchronize(stream));
    }
    bytes
}

#[track_caller]
fn assert_refused(buffer: &DeviceBuffer<u8>) {
    let error = buffer.export().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidRequest);
    assert!(error.to_string().contains("alloc_dedicated"), "{error}");
}

#[test]
fn a_block_that_shares_a_granule_is_exported_only_by_the_call_that_says_so() {
    let (rig, pool) = Rig::with_pool();
    let blocks = [(); 3].map(|()| pool.stream().alloc_from(&[7_u8; KIB]).unwrap());
    let middle = &blocks[1];
    pool.stream().synchronize().unwrap();
    assert_refused(middle);
    sleep_and_wake(&pool, vmpool::Sleep::KeepContents).expect("a refusal exports nothing");

    let imported = import(&pool, middle.export_with_neighbours().unwrap()).unwrap();
    assert_eq!(imported.address() as usize % GRANULE, middle.address() as usize % GRANULE);
    assert_refused(middle);
    drop(imported);
    for size in [300 * KIB, 3 * MIB, 4 * MIB - 1] {
        assert_refused(&rig.pool().stream().alloc(size).unwrap());
    }
}

#[test]
fn whole_granules_are_refused_only_where_they_share_a_chunk() {
    let rig = Rig::new();
    let pool = rig.pool();
    let [block, _wall] = stitched(&pool);
    for block in [block, pool.stream().alloc(4 * MIB).unwrap()] {
        assert_eq!(import(&pool, block.export().unwrap()).unwrap().len(), block.len());
    }
    let pool = rig.compacting().build().unwrap();
    pool.stream().alloc::<u8>(32 * MIB).unwrap();
    [(); 2].map(|()| pool.stream().alloc(4 * MIB).unwrap()).iter().for_each(assert_refused);
}

#[test]
fn a_dedicated_block_has_zeros_after_it_and_its_export_waits_for_no_stream() {
    let (rig, pool) = Rig::with_pool();
    let other = rig.pool();
    let buffer = pool.stream().alloc_dedicated::<u8>(KIB).unwrap();
    // As if the driver had given a chunk with old contents.
    let slack = buffer.address() + KIB as u64;
    if rig.host.is_some() {
        // SAFETY: the block's granule is mapped in this process, and nothing else uses it.
        unsafe { (slack as *mut u8).write_bytes(7, GRANULE - KIB) };
    } else {
        cu!(cuMemsetD8Async(slack, 7, GRANULE - KIB, pool.stream().as_raw()));
        pool.stream().synchronize().unwrap();
    }
    let blocker = rig.block(pool.stream());
    let ticket = buffer.export().unwrap();
    assert!(blocker.holds());
    assert!(beyond(&rig, &import(&other, ticket).unwrap()).iter().all(|&byte| byte == 0));
    assert_eq!(calls_of(&pool, || assert_eq!(buffer.export().unwrap(), ticket)), 0);
}

#[test]
fn what_a_vector_has_dropped_or_is_about_to_write_there_is_not_shown() {
    let (rig, pool) = Rig::with_pool();
    let (other, recorded) = (rig.pool(), pool.create_stream().unwrap());
    let dedicated = DeviceVec::from(pool.stream().alloc_dedicated(4 * MIB).unwrap());
    for mut vec in [DeviceVec::with_capacity(pool.stream(), 4 * MIB).unwrap(), dedicated] {
        vec.resize(4 * MIB, 6_u8).unwrap();
        let blocker = rig.block(&recorded);
        vec.on(&recorded).unwrap().fill(7).unwrap();
        vec.truncate(3 * MIB);
        let buffer = vec.into_buffer().unwrap();
        let imported = import(&other, buffer.export().unwrap()).unwrap();
        drop(blocker);
        recorded.synchronize().unwrap();
        assert_all(&imported, 7);
        assert!(beyond(&rig, &imported).iter().all(|&byte| byte == 0));
    }
}

#[test]
fn an_export_and_the_end_of_its_import_cost_the_same_beside_ten_times_as_many() {
    let rig = Rig::new();
    let cost = |count| {
        let (pool, other) = (rig.pool(), rig.pool());
        let pass = |pool: &Pool| {
            let buffer = pool.stream().alloc_dedicated::<u8>(KIB).unwrap();
            (import(&other, buffer.export().unwrap()).unwrap(), buffer)
        };
        let _kept = Vec::from_iter((0..count).map(|_| pass(&pool)));
        let mut own = 0;
        let theirs = calls_of(&other, || own = calls_of(&pool, || drop(pass(&pool))));
        (own, theirs)
    };
    assert_eq!(cost(10), cost(100));
}
