//! A pool's live bytes and their peak, with no counter that threads share.
//!
//! Each shard of the table of blocks has its own counters, with a *quota* of bytes, and the quotas
//! add up to the peak. An allocation that stays under its quota cannot have made a new peak. One
//! that passes it takes the quota that other shards are not using, and raises the peak only by what
//! it still lacks. So the peak is exact while threads take turns.
//!
//! Threads that run at once would pass quota back and forth for ever. So a thread takes none from a
//! shard whose bytes are changing, and raises the peak instead. No quota exceeds the peak of its
//! own shard.

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;
use vmpool_lock::shard::SHARDS;
use vmpool_lock::sync::Unpoisoned;

#[derive(Default)]
pub struct Usage {
    shards: [CachePadded<Counters>; SHARDS],
    /// For all vectors, which are not in the table.
    vectors: Counters,
    /// Held to write those counters.
    counting_vectors: Mutex<()>,
    peak: AtomicUsize,
    /// Held to lower any quota.
    taking: Mutex<()>,
}

/// They are written only from inside their shard, so with no locked instruction.
#[derive(Default)]
struct Counters {
    allocations: AtomicUsize,
    frees: AtomicUsize,
    bytes: AtomicUsize,
    quota: AtomicUsize,
    /// The most that `bytes` has been.
    own_peak: AtomicUsize,
}

impl Counters {
    #[inline(always)]
    fn remove(&self, size: usize) {
        self.bytes.store(self.bytes.load(Relaxed) - size, Relaxed);
        self.frees.store(self.frees.load(Relaxed) + 1, Relaxed);
    }
}

impl Usage {
    /// Call from inside `shard`.
    #[inline(always)]
    pub(crate) fn add(&self, shard: usize, size: usize) {
        self.add_to(&self.shards[shard % SHARDS], size);
    }

    #[inline(always)]
    fn add_to(&self, counters: &Counters, size: usize) {
        let bytes = counters.bytes.load(Relaxed) + size;
        counters.bytes.store(bytes, Relaxed);
        counters.allocations.store(counters.allocations.load(Relaxed) + 1, Relaxed);
        if bytes > counters.quota.load(Relaxed) {
            self.raise_quota(counters, bytes);
        }
    }

    /// Call from inside `shard`, to which the block was added.
    #[inline(always)]
    pub(crate) fn remove(&self, shard: usize, size: usize) {
        self.shards[shard % SHARDS].remove(size);
    }

    /// Notes a vector's old and new capacity, each `None` if it does not exist then.
    pub(crate) fn change_vector(&self, old: Option<usize>, new: Option<usize>) {
        let _counting = self.counting_vectors.lock().unpoisoned();
        old.into_iter().for_each(|size| self.vectors.remove(size));
        new.into_iter().for_each(|size| self.add_to(&self.vectors, size));
    }

    fn all(&self) -> [&Counters; SHARDS + 1] {
        std::array::from_fn(|index| self.shards.get(index).map_or(&self.vectors, |it| it))
    }

    pub(crate) fn bytes(&self) -> usize {
        self.all().iter().map(|counters| counters.bytes.load(Relaxed)).sum()
    }

    pub fn blocks(&self) -> usize {
        let live =
            |it: &&Counters| it.allocations.load(Relaxed).saturating_sub(it.frees.load(Relaxed));
        self.all().iter().map(live).sum()
    }

    /// All that there have ever been.
    pub fn allocations(&self) -> usize {
        self.all().iter().map(|counters| counters.allocations.load(Relaxed)).sum()
    }

    pub(crate) fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }

    pub(crate) fn reset_peak(&self) {
        let _taking = self.taking.lock().unpoisoned();
        let change = self.all().iter().fold(0_usize, |change, counters| {
            let bytes = counters.bytes.load(Relaxed);
            counters.own_peak.store(bytes, Relaxed);
            change.wrapping_add(bytes).wrapping_sub(counters.quota.swap(bytes, Relaxed))
        });
        self.peak.fetch_add(change, Relaxed);
    }

    #[cold]
    fn raise_quota(&self, counters: &Counters, bytes: usize) {
        let own_peak = counters.own_peak.load(Relaxed).max(bytes);
        counters.own_peak.store(own_peak, Relaxed);
        let taking = self.taking.try_lock();
        let quota = counters.quota.load(Relaxed);
        // All that it has ever needed, so that it comes here once a turn and not for each block.
        let taken =
            if taking.is_ok() { self.take_unused(own_peak.saturating_sub(quota)) } else { 0 };
        let lacking = bytes.saturating_sub(quota + taken);
        self.peak.fetch_add(lacking, Relaxed);
        counters.quota.fetch_add(taken + lacking, Relaxed);
    }

    /// Lowers the quotas of idle shards by up to `wanted` in all, and returns by how much.
    fn take_unused(&self, wanted: usize) -> usize {
        let before = self.all().map(|counters| counters.bytes.load(Relaxed));
        let mut taken = 0;
        for (counters, bytes) in self.all().iter().zip(before) {
            let share = counters.quota.load(Relaxed).saturating_sub(bytes).min(wanted - taken);
            if share > 0 && counters.bytes.load(Relaxed) == bytes {
                counters.quota.fetch_sub(share, Relaxed);
                taken += share;
            }
        }
        taken
    }
}
