//! One shard's entries by address: a hash table of chains.
//!
//! An entry never moves. It leaves the table as one pointer, so its value can be made or dropped in
//! place while the shard is unlocked. It is then used again, and lasts as long as the process.

use std::collections::BTreeSet;
use std::{iter, mem};

/// At least this many buckets for each entry, so that an entry is nearly always first in its chain.
const BUCKETS_PER_ENTRY: usize = 4;
const FIRST_BUCKETS: usize = 1024;

/// A block, and what the table's user keeps for it.
#[repr(align(64))] // So that the entries of two threads share no cache line.
pub struct Entry<T: 'static> {
    next: Chain<T>,
    /// Where the block starts. It must not change while the entry is in the table.
    pub address: usize,
    /// The block's size in bytes.
    pub size: usize,
    shard: usize,
    /// In a spare entry, it is what the last block left there, or else the default.
    pub value: T,
}

impl<T> Entry<T> {
    /// The shard that made it, and the only one that may have it.
    #[inline(always)]
    pub fn shard(&self) -> usize {
        self.shard
    }
}

type Chain<T> = Option<&'static mut Entry<T>>;

/// The entries of one shard.
pub struct Entries<T: 'static> {
    buckets: Box<[Chain<T>]>,
    spares: Chain<T>,
    /// How many entries were ever made.
    made: usize,
    /// The addresses in order, once [`containing`](Self::containing) has needed them. Few programs
    /// ask that, and the rest do not pay for it.
    ordered: Option<BTreeSet<usize>>,
}

/// Spreads keys over `0..places`. Addresses end in zeros, so it goes by the top bits of a product.
#[inline(always)]
pub(super) fn hash(key: usize, places: usize) -> usize {
    ((key.wrapping_mul(0x9E37_79B9_7F4A_7C15) as u128 * places as u128) >> usize::BITS) as usize
}

#[inline(always)]
fn push<T>(chain: &mut Chain<T>, entry: &'static mut Entry<T>) {
    entry.next = chain.take();
    *chain = Some(entry);
}

#[inline(always)]
fn pop<T>(chain: &mut Chain<T>) -> Chain<T> {
    let entry = chain.take()?;
    *chain = entry.next.take();
    Some(entry)
}

fn empty_buckets<T>(count: usize) -> Box<[Chain<T>]> {
    iter::repeat_with(|| None).take(count).collect()
}

impl<T> Default for Entries<T> {
    fn default() -> Self {
        Self { buckets: empty_buckets(FIRST_BUCKETS), spares: None, made: 0, ordered: None }
    }
}

impl<T> Entries<T> {
    /// An unused entry, for which the table has room.
    #[inline(always)]
    pub fn take_spare(&mut self) -> Option<&'static mut Entry<T>> {
        pop(&mut self.spares)
    }

    /// Takes back an entry that was removed, or never inserted.
    #[inline(always)]
    pub fn put_spare(&mut self, entry: &'static mut Entry<T>) {
        push(&mut self.spares, entry);
    }

    /// Adds an entry that was spare, once its fields are set.
    #[inline(always)]
    pub fn insert(&mut self, entry: &'static mut Entry<T>) {
        #[cold]
        #[inline(never)]
        fn add_to(ordered: &mut BTreeSet<usize>, address: usize) {
            ordered.insert(address);
        }
        let address = entry.address;
        push(self.bucket(address), entry);
        if let Some(ordered) = &mut self.ordered {
            add_to(ordered, address);
        }
    }

    /// Takes out the entry at `address`, if there is one and `is_wanted` agrees.
    #[inline(always)]
    pub fn remove_if(
        &mut self,
        address: usize,
        is_wanted: impl FnOnce(&T) -> bool,
    ) -> Option<&'static mut Entry<T>> {
        #[cold]
        #[inline(never)]
        fn remove_from(ordered: &mut BTreeSet<usize>, address: usize) {
            ordered.remove(&address);
        }
        let link = self.link_to(address)?;
        let entry = if is_wanted(&link.as_ref()?.value) { pop(link)? } else { return None };
        if let Some(ordered) = &mut self.ordered {
            remove_from(ordered, address);
        }
        Some(entry)
    }

    /// The entry of the block that starts at `address`.
    #[inline]
    pub fn get(&mut self, address: usize) -> Option<&mut Entry<T>> {
        self.link_to(address)?.as_deref_mut()
    }

    /// The entry of the block that `address` lies in. Entries must not overlap.
    pub fn containing(&mut self, address: usize) -> Option<&mut Entry<T>> {
        let is_start = self.get(address).is_some();
        let start = if is_start { address } else { self.last_start_before(address)? };
        self.get(start).filter(|entry| address - start < entry.size)
    }

    fn last_start_before(&mut self, address: usize) -> Option<usize> {
        if self.ordered.is_none() {
            self.ordered = Some(self.iter().map(|entry| entry.address).collect());
        }
        self.ordered.as_ref()?.range(..address).next_back().copied()
    }

    /// All that are in the table, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = &Entry<T>> {
        let chain = |first| iter::successors(first, |entry: &&Entry<T>| entry.next.as_deref());
        self.buckets.iter().map(Option::as_deref).flat_map(chain)
    }

    #[inline(always)]
    fn bucket(&mut self, address: usize) -> &mut Chain<T> {
        &mut self.buckets[hash(address, self.buckets.len())]
    }

    #[inline(always)]
    fn link_to(&mut self, address: usize) -> Option<&mut Chain<T>> {
        let mut link = self.bucket(address);
        while link.as_ref()?.address != address {
            link = &mut link.as_mut()?.next;
        }
        Some(link)
    }
}

impl<T: Default> Entries<T> {
    /// Makes an entry if none is spare. These are the entries of `shard`.
    pub(super) fn ensure_spare(&mut self, shard: usize) {
        if self.spares.is_some() {
            return;
        }
        self.made += 1;
        if self.made * BUCKETS_PER_ENTRY > self.buckets.len() {
            let larger = empty_buckets(2 * self.buckets.len());
            for mut chain in mem::replace(&mut self.buckets, larger) {
                while let Some(entry) = pop(&mut chain) {
                    push(self.bucket(entry.address), entry);
                }
            }
        }
        let entry = Entry { next: None, address: 0, size: 0, shard, value: T::default() };
        self.put_spare(Box::leak(Box::new(entry)));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// The table grows several times, and is first asked for an inner address half way.
    #[test]
    fn it_agrees_with_an_ordered_map() {
        const STEPS: usize = 20_000;
        let (mut entries, mut sizes) = (Entries::<()>::default(), BTreeMap::new());
        let mut random = fastrand::Rng::with_seed(1);
        for step in 0..STEPS {
            let address = 512 * random.usize(1..4000);
            assert!(entries.remove_if(address, |()| false).is_none());
            if let Some(entry) = entries.remove_if(address, |()| true) {
                assert_eq!(sizes.remove(&address), Some(entry.size));
                entries.put_spare(entry);
            } else {
                entries.ensure_spare(0);
                let entry = entries.take_spare().unwrap();
                (entry.address, entry.size) = (address, random.usize(1..=512));
                assert_eq!(sizes.insert(address, entry.size), None);
                entries.insert(entry);
            }
            if step > STEPS / 2 {
                let (start, offset) = (512 * random.usize(..4001), random.usize(..512));
                let expected = sizes.get(&start).is_some_and(|&size| offset < size);
                let found = entries.containing(start + offset).map(|entry| entry.address);
                assert_eq!(found, expected.then_some(start));
            }
        }
        assert_eq!(BTreeMap::from_iter(entries.iter().map(|it| (it.address, it.size))), sizes);
    }
}
