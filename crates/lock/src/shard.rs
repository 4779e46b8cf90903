//! A small number for each thread: its shard of whatever is sharded, and its name at a biased lock.
//!
//! The first threads to allocate each own a shard until they end. The rest take turns at the same
//! shards, and use only what those share.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use crate::sync::has_heavy_fence;

/// How many threads can own a shard.
pub const SHARDS: usize = u32::BITS as usize;

/// A bit for each shard that has an owner.
static OWNED: AtomicU32 = AtomicU32::new(0);

thread_local! {
    // These two have no destructor, so they still work while other locals are being dropped.
    static OWN: Cell<usize> = const { Cell::new(SHARDS) };
    static USUAL: Cell<usize> = const { Cell::new(SHARDS) };
    static DEED: Deed = Deed::claim();
}

/// The shard that this thread owns, or else [`SHARDS`].
#[inline]
pub fn own() -> usize {
    OWN.get()
}

/// The shard that this thread allocates from, or [`SHARDS`] until it has [settled](settle).
#[inline]
pub fn usual() -> usize {
    USUAL.get()
}

/// Gives this thread a shard, unless it has one.
#[inline]
pub fn settle() {
    if usual() == SHARDS {
        choose();
    }
}

#[cold]
fn choose() {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let owned = DEED.try_with(|deed| deed.0).ok().flatten();
    USUAL.set(owned.unwrap_or_else(|| NEXT.fetch_add(1, Ordering::Relaxed) % SHARDS));
}

/// A thread's ownership of a shard, if it got one.
struct Deed(Option<usize>);

impl Deed {
    fn claim() -> Self {
        let take_lowest = |owned: u32| Some(owned | owned.checked_add(1)?);
        // Acquire: sees all that the shard's last owner did.
        let claim = || OWNED.fetch_update(Ordering::Acquire, Ordering::Relaxed, take_lowest).ok();
        let shard = has_heavy_fence().then(claim).flatten().map(|it| it.trailing_ones() as usize);
        OWN.set(shard.unwrap_or(SHARDS));
        Self(shard)
    }
}

impl Drop for Deed {
    fn drop(&mut self) {
        if let Some(shard) = self.0 {
            OWN.set(SHARDS);
            OWNED.fetch_and(!(1 << shard), Ordering::Release);
        }
    }
}

/// Held by the test that claims every shard, and by one that must own a shard.
#[cfg(test)]
pub(crate) static CLAIMING: std::sync::Mutex<()> = std::sync::Mutex::new(());

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    #[test]
    fn no_two_threads_own_one_shard_and_an_ended_thread_frees_its_own() {
        let _turn = CLAIMING.lock();
        let threads = SHARDS + 8;
        for _ in 0..2 {
            let all_there = Barrier::new(threads);
            let work = || (settle(), all_there.wait(), own()).2;
            let mut owned: Vec<_> = thread::scope(|scope| {
                let running: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
                running.into_iter().map(|thread| thread.join().unwrap()).collect()
            });
            owned.retain(|&shard| shard < SHARDS);
            owned.sort_unstable();
            assert!(owned.is_sorted_by(|a, b| a < b));
            assert_eq!(owned.is_empty(), !has_heavy_fence());
        }
    }
}
