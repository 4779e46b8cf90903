//! What the programs share. Each takes the largest batch as its argument, and prints the two lines
//! that compare.py reads.

use std::error::Error;
use std::time::Instant;

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The numbers in one row of a batch.
pub const WIDTH: usize = 1024;

/// Runs `step` on batches of many sizes, three times over, and prints the last sum of its results and
/// the shortest time.
pub fn measure(mut step: impl FnMut(usize) -> Result<f32>) -> Result<()> {
    let largest: usize = std::env::args().nth(1).ok_or("name the largest batch")?.parse()?;
    let (mut result, mut shortest) = (0.0, f64::INFINITY);
    for _ in 0..3 {
        let start = Instant::now();
        let batches = [5, 9, 3, 13, 7, 11, 16].map(|part| (largest * part).div_ceil(16));
        result = batches.into_iter().map(&mut step).sum::<Result<f32>>()?;
        shortest = shortest.min(start.elapsed().as_secs_f64());
    }
    println!("result {result}\nseconds {shortest:.6}");
    Ok(())
}
