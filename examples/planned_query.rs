//! A query whose intermediate results share one allocation, sized before anything runs.
//!
//! `cargo run --example planned_query` needs a GPU; add `-- --host` to run without one. Copies
//! stand in for the operators' kernels, which would take each view's `address()`.

use std::time::Duration;

use vmpool::plan::Lifetimes;
use vmpool::{Pool, testing::HostCard};

const ROWS: usize = 1 << 20;
const KEPT: usize = ROWS / 4;

fn main() -> vmpool::Result<()> {
    let bytes = |rows: usize| (rows * size_of::<u32>()) as u64;
    let mut query = Lifetimes::new();
    let scanned = query.add(0..2, bytes(ROWS), 256)?;
    let filtered = query.add(1..3, bytes(KEPT), 256)?;
    let joined = query.add(2..4, bytes(ROWS), 256)?;
    let plan = query.solve(Duration::from_secs(1))?;
    println!("{} bytes of buffers fit in {}", bytes(2 * ROWS + KEPT), plan.peak_bytes());
    assert_eq!(plan.peak_bytes(), bytes(ROWS + KEPT));

    let pool = match std::env::args().any(|arg| arg == "--host") {
        true => Pool::builder().host(HostCard::new(1 << 30)).build()?,
        false => Pool::new(0)?,
    };
    let mut placed = plan.place(pool.stream())?;

    // Step 0: scan a column.
    let column: Vec<u32> = (0..ROWS as u32).collect();
    placed.views().take(scanned)?.upload(&column)?;

    // Step 1: keep its last quarter.
    let mut step = placed.views();
    let (input, mut output) = (step.take::<u32>(scanned)?, step.take::<u32>(filtered)?);
    output.copy_from(input.slice(ROWS - KEPT..)?)?;
    let too_early = step.take::<u32>(joined).expect_err("the join reuses the scan's bytes");
    println!("refused: {too_early}");

    // Step 2: join each kept row with four others.
    let mut step = placed.views();
    let (input, mut output) = (step.take::<u32>(filtered)?, step.take::<u32>(joined)?);
    for start in (0..ROWS).step_by(KEPT) {
        output.slice_mut(start..start + KEPT)?.copy_from(&input)?;
    }

    // Step 3: read the result.
    let result = placed.views().take::<u32>(joined)?.to_vec()?;
    assert!(result == column[ROWS - KEPT..].repeat(4), "the result is wrong");
    assert_eq!(pool.stats().live as u64, plan.peak_bytes());
    println!("{} rows are right", result.len());
    Ok(())
}
