//! The table from address to block, with a shard for each thread.
//!
//! A block is entered in the shard of the thread that adds it. That thread can get in with plain
//! loads and stores, and any thread through a mutex. Locking another thread's shard makes that
//! thread use the mutex too for a while, so a search tries the likely shards first.

use std::ops::DerefMut;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use vmpool_lock::Sharded;
use vmpool_lock::shard::{self, SHARDS};

use super::entries::{Entries, Entry, hash};

/// Addresses that are this close share a hint.
const HINT_SPAN: usize = 64 << 10;
const HINTS: usize = 4096;

/// Keeps a `T` for each block and an `L` for each shard. One table can serve all pools, whose
/// addresses never overlap. Its entries are never given back, so it should be a static.
pub struct Table<T: 'static, L = ()> {
    shards: Sharded<Shard<T, L>>,
    /// By the hash of an address, the shard in which a long search for it last ended.
    hints: [AtomicU8; HINTS],
}

/// The part of a table that one lock covers.
#[derive(Default)]
pub struct Shard<T: 'static, L> {
    /// Its blocks.
    pub entries: Entries<T>,
    /// Whatever else the table's user wants under that lock, such as counts of these blocks.
    pub local: L,
}

/// A thread's way into its own shard with no lock.
pub type OwnShard<'a, T, L> = vmpool_lock::OwnShard<'a, Shard<T, L>>;

impl<T: Default, L: Default> Table<T, L> {
    /// A table with no blocks.
    pub const fn empty() -> Self {
        Self { shards: Sharded::new(), hints: [const { AtomicU8::new(0) }; HINTS] }
    }

    /// `None` unless this thread owns a shard and that has been locked before.
    #[inline(always)]
    pub fn own(&self) -> Option<OwnShard<'_, T, L>> {
        self.shards.own()
    }

    /// Locks the shard that an entry [belongs to](Entry::shard).
    pub fn lock(&self, shard: usize) -> impl DerefMut<Target = Shard<T, L>> {
        self.shards.lock(shard)
    }

    /// Locks the shard that this thread adds to, and makes sure that it has a spare entry.
    pub fn lock_to_insert(&self) -> impl DerefMut<Target = Shard<T, L>> {
        shard::settle();
        let mut locked = self.lock(shard::usual());
        locked.entries.ensure_spare(shard::usual());
        locked
    }

    /// Locks each shard that is in use. Drop one before asking for the next.
    pub fn lock_each(&self) -> impl Iterator<Item = impl DerefMut<Target = Shard<T, L>>> {
        (0..SHARDS).filter(|&shard| self.shards.is_used(shard)).map(|shard| self.lock(shard))
    }

    /// Adds a block under the lock.
    pub fn insert(&self, address: usize, size: usize, value: T) {
        let entries = &mut self.lock_to_insert().entries;
        let entry: &mut Entry<T> = entries.take_spare().expect("it was locked for this");
        (entry.address, entry.size, entry.value) = (address, size, value);
        entries.insert(entry);
    }

    /// Removes the block at `address`, if there is one and `is_wanted` agrees.
    pub fn remove_if(&self, address: usize, is_wanted: impl Fn(&T) -> bool) -> Option<T> {
        self.search(address, |Shard { entries, .. }| {
            let entry = entries.remove_if(address, &is_wanted)?;
            let value = std::mem::take(&mut entry.value);
            entries.put_spare(entry);
            Some(value)
        })
    }

    /// Locks each shard in turn, until `look` finds in one what it wants of `address`. The order is
    /// this thread's shard, the hinted one, and then the rest.
    pub fn search<R>(
        &self,
        address: usize,
        mut look: impl FnMut(&mut Shard<T, L>) -> Option<R>,
    ) -> Option<R> {
        self.look_in(shard::usual(), &mut look).or_else(|| self.search_others(address, look))
    }

    /// As [`search`](Self::search), but with no lock on this thread's shard if it can do without.
    ///
    /// # Safety
    /// `look` does not use the table. It should not block either, since others spin meanwhile.
    #[inline]
    pub unsafe fn search_quickly<R>(
        &self,
        address: usize,
        mut look: impl FnMut(&mut Shard<T, L>) -> Option<R>,
    ) -> Option<R> {
        // SAFETY: the caller's promise.
        unsafe { self.look_in_usual(&mut look) }.or_else(|| self.search_others(address, look))
    }

    /// Shows `look` the shard that this thread adds to, with no lock if it can do without.
    ///
    /// # Safety
    /// As for [`search_quickly`](Self::search_quickly).
    #[inline]
    pub unsafe fn look_in_usual<R>(
        &self,
        look: impl FnOnce(&mut Shard<T, L>) -> Option<R>,
    ) -> Option<R> {
        let own = self.own();
        // SAFETY: `look` is all that runs inside, and it does not enter again.
        match own.as_ref().and_then(|own| unsafe { own.enter() }) {
            Some(mut shard) => look(&mut shard),
            None => self.look_in(shard::usual(), look),
        }
    }

    #[inline(never)]
    fn search_others<R>(
        &self,
        address: usize,
        mut look: impl FnMut(&mut Shard<T, L>) -> Option<R>,
    ) -> Option<R> {
        let hint = &self.hints[hash(address / HINT_SPAN, HINTS)];
        let (usual, hinted) = (shard::usual(), usize::from(hint.load(Relaxed)));
        (hinted != usual).then(|| self.look_in(hinted, &mut look)).flatten().or_else(|| {
            (0..SHARDS).filter(|&shard| shard != usual && shard != hinted).find_map(|shard| {
                self.look_in(shard, &mut look).inspect(|_| hint.store(shard as u8, Relaxed))
            })
        })
    }

    fn look_in<R>(
        &self,
        shard: usize,
        look: impl FnOnce(&mut Shard<T, L>) -> Option<R>,
    ) -> Option<R> {
        self.shards.is_used(shard).then(|| look(&mut self.lock(shard)))?
    }
}
