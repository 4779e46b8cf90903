//! What keeps each stream of a pool's blocks alive.
//!
//! A stream must outlive its blocks in the C interface, and need not in CUDA. So one that the
//! program destroys early is kept until its last block is freed.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Mutex, MutexGuard};

use crossbeam_utils::CachePadded;
use vmpool_lock::sync::Unpoisoned;

use crate::driver::Stream;

/// A stream has a use for each of its blocks, and one more until the program destroys it. They are
/// spread over many locks, so that threads with a stream each seldom meet.
#[derive(Default)]
pub struct StreamUses([CachePadded<Mutex<BTreeMap<Stream, usize>>>; 32]);

impl StreamUses {
    pub fn knows(&self, stream: Stream) -> bool {
        self.around(stream).contains_key(&stream)
    }

    /// Counts a block, and says whether its stream is new.
    pub fn add(&self, stream: Stream) -> bool {
        let mut all = self.around(stream);
        let is_new = !all.contains_key(&stream);
        *all.entry(stream).or_insert(1) += 1;
        is_new
    }

    /// Ends a use, and says whether the driver may now destroy the stream.
    pub fn remove(&self, stream: Stream) -> bool {
        let mut all = self.around(stream);
        let Entry::Occupied(mut uses) = all.entry(stream) else { return true };
        *uses.get_mut() -= 1;
        let is_last = *uses.get() == 0;
        if is_last {
            uses.remove();
        }
        is_last
    }

    fn around(&self, stream: Stream) -> MutexGuard<'_, BTreeMap<Stream, usize>> {
        self.0[stream.place(self.0.len())].lock().unpoisoned()
    }
}
