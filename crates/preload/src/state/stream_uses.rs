//! What keeps each stream of a pool's blocks alive.
//!
//! A stream must outlive its blocks in the C interface, and need not in CUDA. So one that the
//! program destroys early is kept until its last block is freed.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use crate::driver::Stream;

/// A stream has a use for each of its blocks, and one more until the program destroys it.
#[derive(Default)]
pub struct StreamUses(BTreeMap<Stream, usize>);

impl StreamUses {
    pub fn knows(&self, stream: Stream) -> bool {
        self.0.contains_key(&stream)
    }

    /// Counts a block, and says whether its stream is new.
    pub fn add(&mut self, stream: Stream) -> bool {
        let is_new = !self.knows(stream);
        *self.0.entry(stream).or_insert(1) += 1;
        is_new
    }

    /// Ends a use, and says whether the driver may now destroy the stream.
    pub fn remove(&mut self, stream: Stream) -> bool {
        let Entry::Occupied(mut uses) = self.0.entry(stream) else { return true };
        *uses.get_mut() -= 1;
        let is_last = *uses.get() == 0;
        if is_last {
            uses.remove();
        }
        is_last
    }
}
