//! A pool's live bytes and their peak, with no counter that threads share.
//!
//! Each ledger has an *account* with a *cap*, and the caps add up to the peak. An allocation that
//! stays under its cap cannot have made a new peak. One that passes it takes the cap that other
//! accounts are not using, and raises the peak only by what it still lacks. So the peak is exact
//! while threads take turns.
//!
//! Threads that run at once would pass cap back and forth for ever. So a thread that meets another
//! takes nothing from it, and raises the peak instead. No cap exceeds its own account's peak.

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;
use vmpool_lock::shard::SHARDS;
use vmpool_lock::sync::Unpoisoned;

#[derive(Default)]
pub(crate) struct Usage {
    accounts: [CachePadded<Account>; SHARDS],
    /// The account of all vectors, which are in no ledger.
    vectors: Account,
    /// Held to write that account.
    counting_vectors: Mutex<()>,
    peak: AtomicUsize,
    /// Held to lower any cap.
    taking: Mutex<()>,
}

/// The counts are written only from inside the account's ledger, so with no locked instruction.
#[derive(Default)]
struct Account {
    allocations: AtomicUsize,
    frees: AtomicUsize,
    bytes: AtomicUsize,
    cap: AtomicUsize,
    /// The most that `bytes` has been.
    own_peak: AtomicUsize,
}

impl Account {
    #[inline(always)]
    fn remove(&self, size: usize) {
        self.bytes.store(self.bytes.load(Relaxed) - size, Relaxed);
        self.frees.store(self.frees.load(Relaxed) + 1, Relaxed);
    }
}

impl Usage {
    /// Call from inside the ledger `shard`.
    #[inline(always)]
    pub(crate) fn add(&self, shard: usize, size: usize) {
        self.add_to(&self.accounts[shard % SHARDS], size);
    }

    #[inline(always)]
    fn add_to(&self, account: &Account, size: usize) {
        let bytes = account.bytes.load(Relaxed) + size;
        account.bytes.store(bytes, Relaxed);
        account.allocations.store(account.allocations.load(Relaxed) + 1, Relaxed);
        if bytes > account.cap.load(Relaxed) {
            self.raise_cap(account, bytes);
        }
    }

    /// Call from inside the ledger `shard`, to which the block was added.
    #[inline(always)]
    pub(crate) fn remove(&self, shard: usize, size: usize) {
        self.accounts[shard % SHARDS].remove(size);
    }

    /// Notes a vector's old and new capacity, each `None` if it does not exist then.
    pub(crate) fn change_vector(&self, old: Option<usize>, new: Option<usize>) {
        let _counting = self.counting_vectors.lock().unpoisoned();
        old.into_iter().for_each(|size| self.vectors.remove(size));
        new.into_iter().for_each(|size| self.add_to(&self.vectors, size));
    }

    fn all(&self) -> [&Account; SHARDS + 1] {
        std::array::from_fn(|index| self.accounts.get(index).map_or(&self.vectors, |it| it))
    }

    pub(crate) fn bytes(&self) -> usize {
        self.all().iter().map(|account| account.bytes.load(Relaxed)).sum()
    }

    pub(crate) fn blocks(&self) -> usize {
        let live =
            |it: &&Account| it.allocations.load(Relaxed).saturating_sub(it.frees.load(Relaxed));
        self.all().iter().map(live).sum()
    }

    /// All that there have ever been.
    pub(crate) fn allocations(&self) -> usize {
        self.all().iter().map(|account| account.allocations.load(Relaxed)).sum()
    }

    pub(crate) fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }

    pub(crate) fn reset_peak(&self) {
        let _taking = self.taking.lock().unpoisoned();
        let change = self.all().iter().fold(0_usize, |change, account| {
            let bytes = account.bytes.load(Relaxed);
            account.own_peak.store(bytes, Relaxed);
            change.wrapping_add(bytes).wrapping_sub(account.cap.swap(bytes, Relaxed))
        });
        self.peak.fetch_add(change, Relaxed);
    }

    #[cold]
    fn raise_cap(&self, account: &Account, bytes: usize) {
        let own_peak = account.own_peak.load(Relaxed).max(bytes);
        account.own_peak.store(own_peak, Relaxed);
        let taking = self.taking.try_lock();
        let cap = account.cap.load(Relaxed);
        // All that it has ever needed, so that it comes here once a turn and not for each block.
        let taken = if taking.is_ok() { self.take_unused(own_peak.saturating_sub(cap)) } else { 0 };
        let lacking = bytes.saturating_sub(cap + taken);
        self.peak.fetch_add(lacking, Relaxed);
        account.cap.fetch_add(taken + lacking, Relaxed);
    }

    /// Lowers the caps of accounts that stand still by up to `wanted`, and returns by how much.
    fn take_unused(&self, wanted: usize) -> usize {
        let before = self.all().map(|account| account.bytes.load(Relaxed));
        let mut taken = 0;
        for (account, bytes) in self.all().iter().zip(before) {
            let share = account.cap.load(Relaxed).saturating_sub(bytes).min(wanted - taken);
            if share > 0 && account.bytes.load(Relaxed) == bytes {
                account.cap.fetch_sub(share, Relaxed);
                taken += share;
            }
        }
        taken
    }
}
