//! Threads that map and unmap the same chunks. `VMPOOL_BACKEND=cuda` picks the GPU.

use std::cell::Cell;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use super::BEFORE_CALL;
use super::backend::conformance::backend;
use super::backend::{Call, Purpose};
use super::device::Device;
use super::mapping::Mapping;
use super::owned::Chunk;
use super::probe::Probe;
use super::table::{PageTable, Source};
use crate::error::Result;

fn device_with_chunks(probe: Option<Probe>) -> (Arc<Device>, [Arc<Chunk>; 2]) {
    let device = Arc::new(Device::new(backend(), probe));
    let create = |()| Chunk::create(&device, device.backend().granule(), Purpose::General).unwrap();
    let chunks = [(); 2].map(create);
    (device, chunks)
}

/// Shows each row of chunks side by side at new addresses, all in one batch.
fn map(device: &Arc<Device>, rows: &[&[&Arc<Chunk>]]) -> Result<Vec<Mapping>> {
    let (mut pages, granule) = (PageTable::new(device), device.backend().granule());
    let mut items = Vec::new();
    for row in rows {
        let places = pages.reserve(row.len() * granule, granule)?.tiles(granule);
        items.extend(places.zip(row.iter().map(|&chunk| Source::Existing(Arc::clone(chunk)))));
    }
    pages.batch(items).run()
}

#[test]
fn only_an_unmap_of_the_same_chunk_waits_until_a_new_mapping_has_access() {
    let (device, [other, chunk]) = device_with_chunks(None);
    let old_mappings = map(&device, &[&[&other, &chunk]]).unwrap();
    let ((start, started), (report, unmapped)) = (mpsc::channel(), mpsc::channel());
    let unmapper = thread::spawn(move || {
        started.recv().unwrap();
        for mapping in old_mappings {
            drop(mapping);
            _ = report.send(());
        }
    });
    let (tell, told) = mpsc::channel();
    BEFORE_CALL.set(Some(Box::new(move |call| {
        let look = |ms| {
            tell.send(unmapped.recv_timeout(Duration::from_millis(ms)).is_ok()).unwrap();
        };
        if call == Call::Map {
            start.send(()).unwrap();
            look(20_000);
        }
        if matches!(call, Call::Map | Call::SetAccess) {
            look(100);
        }
    })));
    let _second = map(&device, &[&[&chunk]]).unwrap();
    drop(BEFORE_CALL.take());
    unmapper.join().unwrap();

    // This is what the real driver can refuse if the unmap did not wait.
    let _third = map(&device, &[&[&chunk]]).unwrap();
    assert_eq!(told.try_iter().collect::<Vec<_>>(), [true, false, false]);
}

#[test]
fn a_batch_stops_once_an_unmap_is_owed() {
    let probe = Probe::new();
    let (device, [other, chunk]) = device_with_chunks(Some(probe.clone()));
    let old_mapping = Cell::new(map(&device, &[&[&chunk]]).ok());
    BEFORE_CALL.set(Some(Box::new(move |call| {
        if let Some(mapping) = (call == Call::SetAccess).then(|| old_mapping.take()).flatten() {
            probe.fail_nth(0);
            drop(mapping);
        }
    })));
    let outcome = map(&device, &[&[&other], &[&chunk]]);
    drop(BEFORE_CALL.take());
    assert!(outcome.is_err());
    assert!(map(&device, &[&[&other], &[&chunk]]).is_ok());
}

#[test]
fn threads_map_the_same_chunks_in_any_order_and_twice_over() {
    let (device, [a, b]) = device_with_chunks(None);
    let (running, ended) = mpsc::channel::<()>();
    let threads =
        [(a.clone(), b.clone(), running.clone()), (b, a, running)].map(|(a, b, running)| {
            let device = Arc::clone(&device);
            thread::spawn(move || {
                let _running = running;
                (0..1000).try_for_each(|_| map(&device, &[&[&a, &b, &a]]).map(drop))
            })
        });
    let end = ended.recv_timeout(Duration::from_secs(60));
    assert_eq!(end, Err(mpsc::RecvTimeoutError::Disconnected), "they wait for each other");
    threads.into_iter().for_each(|thread| thread.join().unwrap().unwrap());
}
