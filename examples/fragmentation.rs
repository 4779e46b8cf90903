//! Half of a pool is free, in scattered pieces. A fixed pool cannot make one block of them; a pool
//! that remaps can, with no more memory and no copy.
//!
//! It runs with or without a GPU: `cargo run --example fragmentation`.

mod common;

use vmpool::{ErrorKind, Pool};

const BLOCK: usize = 16 << 20;
const BLOCKS: usize = 32;
const SIZE: usize = BLOCKS * BLOCK;

fn main() -> common::Result {
    let builder = common::any_card();

    let refusal = checkerboard(&builder().fixed(SIZE).build()?).expect_err("no range is that long");
    assert_eq!(refusal.kind(), ErrorKind::Limit);
    println!("A fixed pool fails: {refusal}");

    let pool = builder().limit(SIZE).build()?;
    checkerboard(&pool)?;
    assert_eq!(pool.stats().peak_held, SIZE);
    println!("A remapping pool gives one block of {} MiB within {} MiB", SIZE >> 21, SIZE >> 20);
    Ok(())
}

/// Fills the pool, frees every other block, and asks for all that was freed at once.
fn checkerboard(pool: &Pool) -> vmpool::Result<()> {
    let mut blocks = Vec::new();
    for index in 0..BLOCKS as u8 {
        let mut block = pool.stream().alloc(BLOCK)?;
        block.fill(index)?;
        blocks.push((index, block));
    }
    blocks.retain(|(index, _)| index % 2 == 0);

    let mut large = pool.stream().alloc(SIZE / 2)?;
    large.fill(u8::MAX)?;

    for (value, block) in blocks.into_iter().chain([(u8::MAX, large)]) {
        assert!(block.to_vec()?.iter().all(|&byte| byte == value), "block {value} was overwritten");
    }
    Ok(())
}
