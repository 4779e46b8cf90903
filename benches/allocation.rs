//! Criterion benchmarks of allocation, on the GPU if there is one and else on the host backend.
//!
//! The warm paths make no driver call, so their times mean the same on either. Remapping and
//! growth on the host backend time the kernel's `mmap`, and say nothing of a GPU.

#![allow(missing_docs, reason = "criterion_group! makes a public function")]

use std::hint::black_box;
use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use fastrand::Rng;
use vmpool::testing::HostCard;
use vmpool::{DeviceBuffer, DeviceVec, Pool, PoolBuilder, Stream};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

/// Blocks in one round of allocating them all and freeing them in another order.
const ROUND: usize = 64;

fn builder() -> (&'static str, PoolBuilder) {
    match Pool::new(0) {
        Ok(_) => ("cuda", Pool::builder()),
        Err(_) => ("host", Pool::builder().host(HostCard::new(80 * GIB))),
    }
}

fn pool() -> Pool {
    builder().1.build().unwrap()
}

fn name(group: &str) -> String {
    format!("{}/{group}", builder().0)
}

/// Sizes spread evenly over the ten doublings from `least`.
fn sizes(least: usize) -> [usize; ROUND] {
    let mut rng = Rng::with_seed(1);
    std::array::from_fn(|_| (least as f64 * (rng.f64() * 10.0).exp2()) as usize)
}

fn rounds(stream: &Stream, sizes: &[usize; ROUND], count: u64) {
    let mut blocks: [Option<DeviceBuffer<u8>>; ROUND] = [const { None }; ROUND];
    for _ in 0..count {
        for (block, &size) in blocks.iter_mut().zip(sizes) {
            *block = Some(stream.alloc(size).unwrap());
        }
        (0..ROUND).for_each(|n| black_box(&mut blocks)[n * 37 % ROUND] = None);
    }
}

/// The longest time that any of the threads takes, once all are warm.
fn on_threads(streams: &[Stream], least: usize, count: u64) -> Duration {
    let (start, sizes) = (&Barrier::new(streams.len()), &sizes(least));
    let timed = move |stream| {
        rounds(stream, sizes, 50);
        start.wait();
        let began = Instant::now();
        rounds(stream, sizes, count);
        began.elapsed()
    };
    thread::scope(|scope| {
        let threads: Vec<_> =
            streams.iter().map(|stream| scope.spawn(move || timed(stream))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).max().unwrap()
    })
}

fn producer_and_consumer(stream: &Stream, count: u64) {
    let (sender, receiver) = mpsc::sync_channel(16);
    thread::scope(|scope| {
        scope.spawn(move || receiver.into_iter().for_each(drop));
        let sizes = sizes(256);
        let batch = || sizes.map(|size| stream.alloc::<u8>(size).unwrap());
        (0..count).for_each(|_| sender.send(batch()).unwrap());
        drop(sender);
    });
}

fn small_blocks(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group(name("small"));
    group.throughput(Throughput::Elements(ROUND as u64));
    for threads in [1, 2, 4, 8, 16] {
        let pool = pool();
        let own: Vec<_> = (0..threads).map(|_| pool.create_stream().unwrap()).collect();
        for (case, streams) in
            [("stream each", &own), ("one stream", &vec![pool.stream().clone(); threads])]
        {
            let id = BenchmarkId::new(case, threads);
            group.bench_function(id, |bencher| {
                bencher.iter_custom(|count| on_threads(streams, 256, count))
            });
        }
        if threads > 1 {
            let pairs = |count| {
                let began = Instant::now();
                thread::scope(|scope| {
                    for stream in &own[..threads / 2] {
                        scope.spawn(move || producer_and_consumer(stream, count));
                    }
                });
                began.elapsed()
            };
            let id = BenchmarkId::new("producer and consumer", threads);
            group.bench_function(id, |bencher| bencher.iter_custom(pairs));
        }
    }
}

fn large_blocks(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group(name("large"));
    group.throughput(Throughput::Elements(ROUND as u64));
    for threads in [1, 2, 4] {
        let pool = pool();
        let streams: Vec<_> = (0..threads).map(|_| pool.create_stream().unwrap()).collect();
        group.bench_function(BenchmarkId::new("stream each", threads), |bencher| {
            bencher.iter_custom(|count| on_threads(&streams, 300 * KIB, count))
        });
    }
}

fn remapping(criterion: &mut Criterion) {
    let pool = pool();
    let alloc = |bytes| pool.stream().alloc::<u8>(bytes).unwrap();
    let scatter = || (0..64).map(|_| alloc(32 * MIB)).collect::<Vec<_>>().into_iter().step_by(2);
    let mut group = criterion.benchmark_group(name("remap 1 GiB from 32 holes"));
    group.bench_function("new window", |bencher| {
        let setup = || pool.trim().map(|_| scatter().collect::<Vec<_>>()).unwrap();
        bencher.iter_batched(setup, |kept| (alloc(GIB), kept), criterion::BatchSize::PerIteration);
    });
    let _kept: Vec<_> = scatter().collect();
    group.bench_function("cached window", |bencher| bencher.iter(|| alloc(GIB)));
}

fn vector_growth(criterion: &mut Criterion) {
    let grow = |pool: &Pool| {
        let mut vec = DeviceVec::<u8>::new(pool.stream());
        (1..=64).for_each(|step| vec.reserve(step * 64 * MIB).unwrap());
        vec
    };
    let mut group = criterion.benchmark_group(name("vector to 4 GiB"));
    group.bench_function("new pool", |bencher| {
        bencher.iter_batched_ref(pool, |pool| grow(pool), criterion::BatchSize::PerIteration);
    });
    let pool = pool();
    group.bench_function("again", |bencher| bencher.iter(|| grow(&pool)));
}

/// How the time for an operation depends on the number of live blocks, with holes between them.
fn scaling(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group(name("live blocks"));
    for live in [10_000, 1_000_000] {
        let pool = builder().1.max_chunk(2 * MIB).build().unwrap();
        let (stream, mut rng) = (pool.stream(), Rng::with_seed(2));
        // An alignment past 256 bytes sends even a short block to the heap.
        let alloc = |rng: &mut Rng| {
            stream.alloc_aligned::<u8>(rng.usize(1..4 * KIB), 256 << rng.u8(..2)).unwrap()
        };
        let all: Vec<_> = (0..2 * live).map(|_| alloc(&mut rng)).collect();
        let _kept: Vec<_> = all.into_iter().step_by(2).collect();
        stream.alloc::<u8>(300 * MIB * 8).unwrap();
        for (case, sizes) in [("small hit", sizes(256)), ("large hit", sizes(300 * KIB))] {
            let id = BenchmarkId::new(case, live);
            group.bench_function(id, |bencher| bencher.iter(|| rounds(stream, &sizes, 1)));
        }
        group.bench_function(BenchmarkId::new("stats", live), |bencher| {
            bencher.iter(|| pool.stats())
        });
        let too_much = pool.stats().limit - pool.stats().live - MIB;
        group.bench_function(BenchmarkId::new("failure", live), |bencher| {
            bencher.iter(|| stream.alloc::<u8>(too_much).unwrap_err())
        });
        let misses = |count| {
            let miss = || {
                pool.trim().unwrap();
                let began = Instant::now();
                let _blocks = [(); 32].map(|()| stream.alloc::<u8>(4 * MIB).unwrap());
                began.elapsed()
            };
            (0..count).map(|_| miss()).sum()
        };
        group.bench_function(BenchmarkId::new("32 misses", live), |bencher| {
            bencher.iter_custom(misses)
        });
    }
}

/// How the time to fill the holes of a checkerboard with stitched blocks depends on their number.
fn checkerboards(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group(name("stitch a checkerboard"));
    for count in [400, 4000] {
        let pass = |pool: &mut Pool| {
            let alloc = |mib: usize| pool.stream().alloc::<u8>(mib * MIB).unwrap();
            let blocks: Vec<_> = (0..count).map(|_| alloc(4)).collect();
            let _kept: Vec<_> = blocks.into_iter().step_by(2).collect();
            drop((0..count / 8).map(|_| alloc(16)).collect::<Vec<_>>());
        };
        group.bench_function(BenchmarkId::new("new pool", count), |bencher| {
            bencher.iter_batched_ref(pool, pass, criterion::BatchSize::PerIteration);
        });
        let mut pool = pool();
        group.bench_function(BenchmarkId::new("again", count), |it| it.iter(|| pass(&mut pool)));
    }
}

/// How the time for a miss depends on the number of streams, and of frees that wait for
/// another stream.
fn crowds(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("host/32 misses");
    for count in [100, 10_000] {
        for case in ["streams", "waiting frees"] {
            let card = HostCard::new(80 * GIB);
            let pool = Pool::builder().host(card.clone()).build().unwrap();
            let (stream, other) = (pool.stream(), pool.create_stream().unwrap());
            let (_gate, mut kept) = (card.block(&other).unwrap(), Vec::new());
            for _ in 0..count {
                match case {
                    "streams" => kept.push(pool.create_stream().unwrap().alloc::<u8>(MIB).unwrap()),
                    _ => stream.alloc::<u8>(MIB).unwrap().record_use(&other).unwrap(),
                }
            }
            // Each takes new memory, and gives it back to the driver.
            let misses = || [(); 32].map(|()| stream.alloc_dedicated::<u8>(2 * MIB).unwrap());
            group.bench_function(BenchmarkId::new(case, count), |bencher| bencher.iter(misses));
        }
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(300))
        .nresamples(2000);
    targets = small_blocks, large_blocks, remapping, vector_growth, scaling, checkerboards, crowds
}
criterion_main!(benches);
