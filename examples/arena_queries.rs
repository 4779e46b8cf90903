//! A query engine admits a query with a reservation, and gives its workers one arena.
//!
//! `cargo run --example arena_queries`. Fills stand in for the operators' kernels, which would take
//! each slice's `address()`.

mod common;

use std::thread;

use vmpool::{Arena, ErrorKind, Stream};

const MIB: usize = 1 << 20;

fn main() -> vmpool::Result<()> {
    let pool = common::any_card()().limit(256 * MIB).build()?;
    let admitted = pool.stream().reserve(160 * MIB)?;
    let refusal = pool.stream().reserve(160 * MIB).expect_err("only one such query fits");
    println!("a second query has to wait: {refusal}");
    assert_eq!(refusal.kind(), ErrorKind::Limit);

    // Whatever the rest of the program takes, the admitted query still has its share.
    let _everything_else = pool.stream().alloc::<u8>(96 * MIB)?;
    let _hash_table = admitted.stream().alloc_zeros::<u8>(128 * MIB)?;

    let streams = [pool.create_stream()?, pool.create_stream()?];
    let mut arena = Arena::new(admitted.stream());
    let mut calls = Vec::new();
    for batch in 0..3 {
        thread::scope(|scope| {
            let workers = streams.each_ref().map(|on| scope.spawn(|| operators(&arena, on, batch)));
            workers.into_iter().try_for_each(|worker| worker.join().expect("a worker panicked"))
        })?;
        arena.reset()?;
        calls.push(pool.stats().driver_calls);
        let (has, left) = (arena.capacity() / MIB, admitted.remaining() / MIB);
        println!("batch {batch}: the arena has {has} MiB, and the reservation {left} MiB more");
    }
    assert_eq!(calls[0], calls[2], "only the first batch needs the driver for memory");
    Ok(())
}

/// Many small intermediate results, none of which is freed by itself.
fn operators(arena: &Arena, stream: &Stream, batch: u32) -> vmpool::Result<()> {
    let mut results = Vec::new();
    for step in 0..500 {
        let mut rows = arena.alloc_on::<u32>(stream, 1000 + step as usize)?;
        rows.fill(batch + step)?;
        results.push(rows);
    }
    for (rows, step) in results.iter().zip(0..) {
        assert_eq!(rows.get(rows.len() - 1)?, batch + step);
    }
    Ok(())
}
