//! How long an arena takes to allocate, and the slowest allocations and frees of a fixed pool.
//!
//! `cargo bench --bench latency`, with `VMPOOL_BACKEND=cuda` for a GPU.

#[path = "../tests/common/mod.rs"]
mod common;

use std::hint::black_box;
use std::time::Instant;

use common::{KIB, MIB, Rig, on_gpu};
use vmpool::{Arena, MemoryKind, Pool};

const ARENA_TARGET_NS: f64 = 10.0;
const SAMPLES: usize = 1_000_000;

fn main() {
    let rig = Rig::new();
    println!("backend: {}", if on_gpu() { "cuda" } else { "host, whose times are not a GPU's" });
    arena(&rig.pool());

    println!("\n{:<44}{:>8}{:>8}{:>8}{:>10}", "fixed pool, ns", "p50", "p99", "p99.99", "max");
    print_row("the clock alone", (0..SAMPLES).map(|_| timed(|| ()).1).collect());
    let fixed = |kind, bytes| rig.builder().memory(kind).fixed(bytes).build().unwrap();
    let pool = fixed(MemoryKind::Device, 2048 * MIB);
    churn("device, 256 B to 16 MiB", &pool, 16 * MIB, |bytes| pool.stream().alloc::<u8>(bytes));
    let pool = fixed(MemoryKind::Pinned, 256 * MIB);
    churn("pinned, 256 B to 1 MiB", &pool, MIB, |bytes| pool.alloc_host::<u8>(bytes));
}

/// Sizes spread evenly over the powers of two from 256 to `most`.
fn sizes(most: usize) -> impl Iterator<Item = usize> {
    let mut random = fastrand::Rng::with_seed(1);
    std::iter::repeat_with(move || {
        let least = 1 << random.u32(8..most.ilog2());
        random.usize(least..=2 * least)
    })
}

/// The median round of 10,000 allocations and their reset, on one thread.
fn arena(pool: &Pool) {
    let sizes: Vec<_> = sizes(16 * KIB).take(10_000).collect();
    let (mut arena, other) = (Arena::new(pool.stream()), pool.create_stream().unwrap());
    let mut measure = |name: &str, allocate_all: &dyn Fn(&Arena)| {
        let mut round = || {
            let ((), ns) = timed(|| {
                allocate_all(&arena);
                arena.reset().unwrap();
            });
            ns
        };
        round();
        let calls = pool.stats().driver_calls;
        let mut rounds: Vec<_> = (0..1001).map(|_| round()).collect();
        rounds.sort_unstable();
        let ns = rounds[rounds.len() / 2] as f64 / sizes.len() as f64;
        let (ratio, calls) = (ns / ARENA_TARGET_NS, pool.stats().driver_calls - calls);
        println!("{name:<18}{ns:5.1} ns, {ratio:.2} of the target, {calls} driver calls");
    };
    measure("Arena::alloc", &|arena| {
        sizes.iter().for_each(|&len| _ = black_box(arena.alloc::<u8>(len).unwrap()));
    });
    measure("Arena::alloc_on", &|arena| {
        sizes.iter().for_each(|&len| _ = black_box(arena.alloc_on::<u8>(&other, len).unwrap()));
    });

    // Only the first thread to allocate gets by without an atomic exchange.
    arena.reset().unwrap();
    let mut rounds: Vec<_> = (0..201).map(|_| as_second_thread(&mut arena, &sizes)).collect();
    rounds.sort_unstable();
    let ns = rounds[rounds.len() / 2] as f64 / sizes.len() as f64;
    println!("{:<18}{ns:5.1} ns", "a second thread");
}

fn as_second_thread(arena: &mut Arena, sizes: &[usize]) -> u64 {
    std::thread::scope(|scope| _ = scope.spawn(|| arena.alloc::<u8>(1).map(drop).unwrap()));
    let all = || sizes.iter().for_each(|&len| _ = black_box(arena.alloc::<u8>(len).unwrap()));
    let ns = timed(all).1;
    arena.reset().unwrap();
    ns
}

/// Times every call from the pool's first on, with 256 blocks live and a random one freed each time.
fn churn<B>(name: &str, pool: &Pool, most: usize, allocate: impl Fn(usize) -> vmpool::Result<B>) {
    let (mut allocations, mut frees) = (Vec::with_capacity(SAMPLES), Vec::with_capacity(SAMPLES));
    let (mut live, mut random) = (Vec::new(), fastrand::Rng::with_seed(2));
    let calls = pool.stats().driver_calls;
    for bytes in sizes(most).take(SAMPLES) {
        let (block, ns) = timed(|| allocate(bytes).unwrap());
        allocations.push(ns);
        live.push(block);
        if live.len() > 256 {
            let block = live.swap_remove(random.usize(..live.len()));
            frees.push(timed(|| drop(block)).1);
        }
    }
    print_row(&format!("{name}: allocate"), allocations);
    print_row(&format!("{name}: free"), frees);
    println!("{name}: {} driver calls", pool.stats().driver_calls - calls);
}

fn timed<T>(work: impl FnOnce() -> T) -> (T, u64) {
    let start = Instant::now();
    let result = black_box(work());
    (result, start.elapsed().as_nanos() as u64)
}

fn print_row(name: &str, mut ns: Vec<u64>) {
    ns.sort_unstable();
    let [p50, p99, tail, max] =
        [0.5, 0.99, 0.9999, 1.0].map(|share| ns[((ns.len() - 1) as f64 * share).ceil() as usize]);
    println!("{name:<44}{p50:>8}{p99:>8}{tail:>8}{max:>10}");
}
