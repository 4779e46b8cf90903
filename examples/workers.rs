//! Worker threads share one pool, each on a stream of its own, and send their results to another.
//!
//! It runs with or without a GPU: `cargo run --example workers`.

mod common;

use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;

use vmpool::{DeviceBuffer, Pool};

const WORKERS: u32 = 4;
const JOBS: u32 = 200;
const LIMIT: usize = 64 << 20;

fn main() -> common::Result {
    let pool = common::any_card()().limit(LIMIT).build()?;
    let (results, inbox) = sync_channel(WORKERS as usize);

    let (mut jobs, mut bytes) = (0, 0);
    thread::scope(|scope| {
        let spawn = |worker| {
            let (pool, results) = (pool.clone(), results.clone());
            scope.spawn(move || work(&pool, worker, &results))
        };
        let workers: Vec<_> = (0..WORKERS).map(spawn).collect();
        drop(results);
        for (job, result) in inbox {
            let values = result.to_vec()?;
            assert!(values.iter().all(|&value| value == job), "job {job} was overwritten");
            (jobs, bytes) = (jobs + 1, bytes + size_of_val(&*values));
            // Dropped on this thread, and freed in the order of the worker's stream.
        }
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker panicked"))
    })?;

    let stats = pool.stats();
    assert_eq!((jobs, stats.live), (WORKERS * JOBS, 0));
    assert!(bytes > 4 * LIMIT && stats.peak_held <= LIMIT);
    let (total, peak) = (bytes >> 20, stats.peak_held >> 20);
    println!(
        "{WORKERS} workers passed on {total} MiB in {jobs} jobs, with at most {peak} MiB held"
    );
    Ok(())
}

fn work(
    pool: &Pool,
    worker: u32,
    results: &SyncSender<(u32, DeviceBuffer<u32>)>,
) -> vmpool::Result<()> {
    let stream = pool.create_stream()?;
    for job in worker * JOBS..(worker + 1) * JOBS {
        // From 1 KiB to 2 MiB.
        let mut scratch = stream.alloc(256 << (job % 12))?;
        scratch.fill(job)?;
        // The scratch goes with the copy still queued: its next user is ordered after that.
        if results.send((job, scratch.try_clone()?)).is_err() {
            break;
        }
    }
    Ok(())
}
