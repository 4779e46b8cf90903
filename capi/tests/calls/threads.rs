//! Blocks and counts that pass between threads.

use std::sync::{Barrier, mpsc};

use super::*;

/// More calls than it takes for a thread to stop locking its shard of the table.
const STREAK: usize = 2000;

fn take(pool: &vmpool_pool, size: usize) -> usize {
    alloc(pool, size).unwrap().expose_provenance()
}

fn free(address: usize) -> vmpool_status {
    vmpool_free(std::ptr::with_exposed_provenance_mut(address))
}

fn live(pool: &vmpool_pool) -> (usize, usize) {
    (stats(pool).live_blocks, stats(pool).live_bytes)
}

#[test]
fn a_block_is_found_and_freed_while_its_thread_is_busy() {
    let pool = create(options()).unwrap();
    let (send, receive) = mpsc::sync_channel(4);
    thread::scope(|scope| {
        scope.spawn(|| {
            for size in 1..=50 {
                (0..STREAK).for_each(|_| assert_eq!(free(take(&pool, 300)), VMPOOL_OK));
                send.send((take(&pool, size), size)).unwrap();
            }
            drop(send);
        });
        for (address, size) in receive {
            let mut found = MaybeUninit::new(0);
            let block = std::ptr::with_exposed_provenance_mut(address);
            assert_eq!(vmpool_block_size(block, Some(&mut found)), VMPOOL_OK);
            // SAFETY: it started out initialised.
            assert_eq!((unsafe { found.assume_init() }, free(address)), (size, VMPOOL_OK));
        }
    });
    assert_eq!(live(&pool), (0, 0));
}

#[test]
fn of_threads_that_free_one_block_just_one_succeeds() {
    let pool = create(options()).unwrap();
    let blocks: Vec<_> = (0..4 * STREAK).map(|_| take(&pool, 256)).collect();
    let start = Barrier::new(3);
    let race = || {
        start.wait();
        blocks.iter().map(|&block| free(block)).collect::<Vec<_>>()
    };
    let outcomes = thread::scope(|scope| {
        let [first, second] = [scope.spawn(race), scope.spawn(race)];
        [race(), first.join().unwrap(), second.join().unwrap()]
    });
    for index in 0..blocks.len() {
        let mut statuses = outcomes.each_ref().map(|outcome| outcome[index]);
        statuses.sort_by_key(|&status| status as i32);
        assert_eq!(statuses, [VMPOOL_OK, VMPOOL_UNKNOWN_POINTER, VMPOOL_UNKNOWN_POINTER]);
    }
    assert_eq!(live(&pool), (0, 0));
}

#[test]
fn more_threads_than_shards_leave_blocks_that_outlive_them() {
    const THREADS: usize = 48;
    let pool = create(options()).unwrap();
    let all_there = Barrier::new(THREADS);
    let work = || {
        let kept = take(&pool, 1000);
        all_there.wait();
        (0..STREAK).for_each(|_| assert_eq!(free(take(&pool, 300)), VMPOOL_OK));
        kept
    };
    let mut kept = Vec::new();
    for generation in 1..=2 {
        thread::scope(|scope| {
            let running: Vec<_> = (0..THREADS).map(|_| scope.spawn(work)).collect();
            kept.extend(running.into_iter().map(|thread| thread.join().unwrap()));
        });
        assert_eq!(live(&pool), (generation * THREADS, generation * THREADS * 1000));
    }
    let peak = stats(&pool).peak_live_bytes;
    assert!((2 * THREADS * 1000..=2 * THREADS * 1300).contains(&peak), "{peak}");
    kept.into_iter().for_each(|block| assert_eq!(free(block), VMPOOL_OK));
    assert_eq!(live(&pool), (0, 0));
}

#[test]
fn the_peak_is_exact_while_threads_take_turns() {
    /// The live blocks with their sizes, and the most that those have added up to.
    #[derive(Default)]
    struct Model {
        blocks: Vec<(usize, usize)>,
        peak: usize,
    }
    let pool = create(options()).unwrap();
    let step = |model: &mut Model, number: usize| {
        let random = number.wrapping_mul(number).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40;
        if random % 40 < model.blocks.len() {
            let (block, _) = model.blocks.swap_remove(random / 40 % model.blocks.len());
            assert_eq!(free(block), VMPOOL_OK);
        } else {
            let size = 1 + random % 500_000;
            model.blocks.push((take(&pool, size), size));
        }
        let bytes = model.blocks.iter().map(|(_, size)| size).sum();
        if number % 500 == 499 {
            assert_eq!(vmpool_reset_peaks(Some(&pool)), VMPOOL_OK);
            model.peak = 0;
        }
        model.peak = model.peak.max(bytes);
        assert_eq!((stats(&pool).live_bytes, stats(&pool).peak_live_bytes), (bytes, model.peak));
    };
    let (turns, senders): (Vec<_>, Vec<_>) =
        (0..3).map(|_| mpsc::channel::<(Model, usize)>()).map(|(to, from)| (from, to)).unzip();
    senders[0].send((Model::default(), 0)).unwrap();
    let mut senders = senders;
    senders.rotate_left(1);
    thread::scope(|scope| {
        for (turns, next) in turns.into_iter().zip(senders) {
            scope.spawn(move || {
                for (mut model, done) in turns.iter().take(100) {
                    (done..done + 17).for_each(|number| step(&mut model, number));
                    // After the last turn nobody listens.
                    _ = next.send((model, done + 17));
                }
            });
        }
    });
}
