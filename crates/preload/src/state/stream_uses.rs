//! How many of a pool's blocks are on each stream.
//!
//! A stream must outlive its blocks in the C interface, and need not in CUDA. So one that the
//! program destroys early is kept until its last block is freed.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use crate::driver::Stream;

#[derive(Default)]
pub struct StreamUses(BTreeMap<Stream, StreamUse>);

#[derive(Default)]
struct StreamUse {
    blocks: usize,
    /// The program has destroyed it, and the driver has yet to be told.
    is_destroyed: bool,
}

/// When the driver may destroy a stream that the program has finished with.
#[derive(PartialEq)]
pub enum Destroy {
    Now,
    WithItsLastBlock,
}

impl StreamUses {
    pub fn knows(&self, stream: Stream) -> bool {
        self.0.contains_key(&stream)
    }

    pub fn has_blocks(&self) -> bool {
        self.0.values().any(|stream| stream.blocks > 0)
    }

    /// Says whether the stream is new.
    pub fn note_allocated(&mut self, stream: Stream) -> bool {
        let is_new = !self.knows(stream);
        self.0.entry(stream).or_default().blocks += 1;
        is_new
    }

    /// Says whether `stream` was only waiting for this block, and must now be destroyed.
    pub fn note_freed(&mut self, stream: Stream) -> bool {
        let Entry::Occupied(mut entry) = self.0.entry(stream) else { return false };
        entry.get_mut().blocks -= 1;
        let is_due = entry.get().blocks == 0 && entry.get().is_destroyed;
        if is_due {
            entry.remove();
        }
        is_due
    }

    pub fn note_destroyed(&mut self, stream: Stream) -> Destroy {
        let Entry::Occupied(mut entry) = self.0.entry(stream) else { return Destroy::Now };
        if entry.get().blocks == 0 {
            entry.remove();
            return Destroy::Now;
        }
        entry.get_mut().is_destroyed = true;
        Destroy::WithItsLastBlock
    }
}
