//! How much cache a pool has needed lately, by its peak in each of the sweeper's periods.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use vmpool_c::vmpool_pool;

/// A pool in use keeps this much beyond its recent peak, and an eighth of that peak. Blocks do not
/// pack exactly, and a loop should not have to map the difference again in each period.
const SLACK: usize = 64 << 20;

/// The figures of those that have ended.
#[derive(Default)]
pub struct Periods {
    allocations: AtomicUsize,
    peak_live: AtomicUsize,
    peak_held: AtomicUsize,
}

impl Periods {
    /// Starts the pool's peaks again, and gives the cache that the period has shown a need for.
    pub fn end_one(&self, pool: &vmpool_pool) -> usize {
        let (stats, allocations) = (pool.stats(), pool.usage.allocations());
        self.peak_live.fetch_max(stats.peak_live_bytes, Relaxed);
        self.peak_held.fetch_max(stats.peak_held_bytes, Relaxed);
        _ = pool.reset_peaks();
        let is_in_use = self.allocations.swap(allocations, Relaxed) != allocations;
        let slack = if is_in_use { SLACK + stats.peak_live_bytes / 8 } else { 0 };
        stats.peak_live_bytes - stats.live_bytes + slack
    }

    /// The most that has ever been live, and held.
    pub fn peaks(&self, pool: &vmpool_pool) -> [usize; 2] {
        let stats = pool.stats();
        [
            self.peak_live.load(Relaxed).max(stats.peak_live_bytes),
            self.peak_held.load(Relaxed).max(stats.peak_held_bytes),
        ]
    }
}
