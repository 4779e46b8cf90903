//! How many of a shard's blocks are on each stream.
//!
//! A [`StreamRef`] for each block would cost locked instructions. So a shard counts its blocks with
//! a plain number, and has one reference for them all. It keeps that with no block left only if the
//! stream is retained.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use crate::streams::{Adopted, StreamRef, Streams};

/// A pool and a stream's handle. Both values are used again, but not while a reference lasts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key(usize, usize);

impl Key {
    #[inline(always)]
    pub fn new(streams: &Arc<Streams>, handle: usize) -> Self {
        Self(Arc::as_ptr(streams).addr(), handle)
    }

    pub fn of(stream: &StreamRef) -> Self {
        Self::new(stream.streams(), stream.handle())
    }
}

#[repr(align(64))] // So that the counts of two threads share no cache line.
pub(super) struct StreamCount {
    key: Key,
    /// Those being allocated or freed included.
    pub blocks: usize,
    pub stream: Option<StreamRef>,
    /// Gives the next reference without the lock on all of the pool's streams.
    pub last_used: Weak<Adopted>,
}

impl StreamCount {
    /// Gives up the reference, if nothing needs it any more.
    #[inline(always)]
    pub fn take_needless_stream(&mut self) -> Option<StreamRef> {
        if self.blocks > 0 { None } else { self.stream.take_if(|stream| !stream.is_retained()) }
    }
}

#[derive(Default)]
pub(super) struct StreamCounts {
    /// A block keeps the index of its stream's.
    pub all: Vec<StreamCount>,
    indices: FxHashMap<Key, usize>,
    /// The one that was found last, and so is tried first.
    last: usize,
}

impl StreamCounts {
    #[inline(always)]
    pub fn find(&mut self, key: Key) -> Option<(usize, &mut StreamCount)> {
        if self.all.get(self.last).is_some_and(|count| count.key == key) {
            return Some((self.last, &mut self.all[self.last]));
        }
        self.look_up(key)
    }

    #[cold]
    #[inline(never)]
    fn look_up(&mut self, key: Key) -> Option<(usize, &mut StreamCount)> {
        self.last = *self.indices.get(&key)?;
        Some((self.last, &mut self.all[self.last]))
    }

    /// The count for `stream`, which has that as its `last_used` from now on.
    pub fn remember(&mut self, stream: &StreamRef) -> &mut StreamCount {
        let key = Key::of(stream);
        let index = self.find(key).map(|(index, _)| index).unwrap_or_else(|| self.add(key));
        let count = &mut self.all[index];
        if !stream.refers_to(&count.last_used) {
            count.last_used = stream.downgrade();
        }
        count
    }

    /// Makes the counts of a pool's streams serve only the blocks that they have already. Gives the
    /// references that nothing needs any more.
    pub fn forget(&mut self, streams: &Arc<Streams>) -> Vec<StreamRef> {
        let pool = Arc::as_ptr(streams).addr();
        self.indices.retain(|key, _| key.0 != pool);
        let counts = self.all.iter_mut().filter(|count| count.key.0 == pool);
        // No pool has that address.
        let forget = |count: &mut StreamCount| {
            count.key.0 = 0;
            count.take_needless_stream()
        };
        counts.filter_map(forget).collect()
    }

    /// Takes the place of a count whose stream is gone, if there is one.
    fn add(&mut self, key: Key) -> usize {
        let count = StreamCount { key, blocks: 0, stream: None, last_used: Weak::new() };
        let vacant = self.all.iter().position(|count| count.last_used.strong_count() == 0);
        let index = vacant.unwrap_or(self.all.len());
        match self.all.get_mut(index) {
            Some(old) => _ = self.indices.remove(&std::mem::replace(old, count).key),
            None => self.all.push(count),
        }
        self.indices.insert(key, index);
        index
    }
}
