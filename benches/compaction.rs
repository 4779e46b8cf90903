//! Times compaction of 8 GiB under a checkerboard of 20 MiB blocks. It needs a GPU.

use std::time::Instant;

use vmpool::{Pool, Result};

const MIB: usize = 1 << 20;
const TOTAL: usize = 8192 * MIB;
const BLOCK: usize = 20 * MIB;

fn main() -> Result<()> {
    if let Err(why) = Pool::new(0) {
        println!("compaction is not timed without a GPU: {why}");
        return Ok(());
    }
    for _ in 0..3 {
        // SAFETY: this thread alone uses the pool, and captures nothing.
        let pool =
            unsafe { Pool::builder().compact_before_out_of_memory() }.premap(TOTAL).build()?;
        let mut blocks = Vec::new();
        for n in 0..TOTAL / BLOCK {
            blocks.push(pool.stream().alloc::<u8>(BLOCK)?);
            blocks[n].fill(n as u8)?;
        }
        let kept: Vec<_> = blocks.into_iter().enumerate().step_by(2).collect();
        pool.stream().synchronize()?;

        let began = Instant::now();
        // SAFETY: as above.
        let released = unsafe { pool.compact() }?;
        let elapsed = began.elapsed();
        for (n, block) in &kept {
            assert_eq!([block.get(0)?, block.get(BLOCK - 1)?], [*n as u8; 2]);
        }
        println!("gave back {} MiB in {elapsed:.1?}; {}", released / MIB, pool.stats());
    }
    Ok(())
}
