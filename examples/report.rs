//! Why the card says that more is in use than a program has allocated.
//!
//! `cargo run --example report`.

mod common;

const MIB: usize = 1 << 20;

fn main() -> vmpool::Result<()> {
    let pools = common::any_card();
    let pool = pools().build()?;
    let _weights = pool.stream().alloc::<u8>(300 * MIB + 1)?;
    drop(pool.stream().alloc::<u8>(512 * MIB)?);
    // A second pool stands in for a library with an allocator of its own.
    let _library = pools().premap(128 * MIB).build()?;

    let report = pool.report()?;
    println!("\n{report}");
    assert_eq!(report.parts().map(|(_, bytes)| bytes).sum::<i64>(), report.in_use);
    assert_eq!(report.live, 300 * MIB as i64 + 1);

    let trimmed = pool.trim()?;
    let change = pool.report()? - report;
    println!("\nafter a trim:\n{change}");
    assert_eq!((change.live, change.cached), (0, -(trimmed as i64)));
    Ok(())
}
