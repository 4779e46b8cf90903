//! What a program may ask of a pool's blocks that the C interface cannot tell: which block an
//! address lies in, how it was allocated, and whether a stream still has any.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use vmpool_sys::CUdeviceptr;

use crate::driver::{Device, Stream};
use crate::mempool::MemPool;

#[derive(Clone)]
pub struct Block {
    pub start: CUdeviceptr,
    pub len: usize,
    /// No other block of the process has had it.
    pub id: u64,
    pub device: Device,
    /// The program's stream, or the pool's own for a plain block.
    pub stream: Stream,
    /// Where a stream-ordered block was asked for. `None` for a plain one.
    pub mempool: Option<Arc<MemPool>>,
}

#[derive(Default)]
struct StreamUse {
    blocks: usize,
    /// The program has destroyed it, and the driver has yet to be told.
    is_destroyed: bool,
}

#[derive(Default)]
pub struct Books {
    blocks: BTreeMap<CUdeviceptr, Block>,
    streams: BTreeMap<Stream, StreamUse>,
}

/// What is to become of a stream that the program destroys.
#[derive(PartialEq)]
pub enum Fate {
    GoesNow,
    GoesWithItsLastBlock,
}

impl Books {
    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.blocks.values()
    }

    pub fn around(&self, address: CUdeviceptr) -> Option<&Block> {
        let (_, block) = self.blocks.range(..=address).next_back()?;
        (address - block.start < block.len as u64).then_some(block)
    }

    pub fn knows(&self, stream: Stream) -> bool {
        self.streams.contains_key(&stream)
    }

    /// Says whether the block's stream is new.
    pub fn insert(&mut self, block: Block) -> bool {
        let is_new = !self.knows(block.stream);
        self.streams.entry(block.stream).or_default().blocks += 1;
        block.mempool.iter().for_each(|mempool| mempool.add(block.len));
        self.blocks.insert(block.start, block);
        is_new
    }

    /// Its stream counts it until [`note_freed`](Self::note_freed).
    pub fn remove(&mut self, start: CUdeviceptr) -> Option<Block> {
        let block = self.blocks.remove(&start)?;
        block.mempool.iter().for_each(|mempool| mempool.remove(block.len));
        Some(block)
    }

    /// Says whether `stream` was only waiting for this block, and must now be destroyed.
    pub fn note_freed(&mut self, stream: Stream) -> bool {
        let Entry::Occupied(mut entry) = self.streams.entry(stream) else { return false };
        entry.get_mut().blocks -= 1;
        let is_due = entry.get().blocks == 0 && entry.get().is_destroyed;
        if is_due {
            entry.remove();
        }
        is_due
    }

    pub fn note_destroyed(&mut self, stream: Stream) -> Fate {
        let Entry::Occupied(mut entry) = self.streams.entry(stream) else { return Fate::GoesNow };
        if entry.get().blocks == 0 {
            entry.remove();
            return Fate::GoesNow;
        }
        entry.get_mut().is_destroyed = true;
        Fate::GoesWithItsLastBlock
    }
}
