//! One list and its cache, over slabs of any length, with each step there to be called alone.

use std::ops::Range;
use std::sync::Arc;

use loom::sync::Mutex;

use super::memory::{BLOCK, Memory, Status};
use crate::small::{Cache, Class, Drain, ListId, Lists, Slot};

/// The addresses of a slab.
type Slab = Range<usize>;

pub struct Block {
    pub slot: Slot,
    pub address: usize,
}

/// The way that a free went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Freed {
    /// On the owner's stack.
    Kept,
    Pushed,
    Restocked,
}

struct Stock {
    cache: Cache<Slab>,
    /// Where the next slab goes. No address is used twice, so a stale one is always caught.
    next_base: usize,
}

pub struct Slabs {
    pub memory: Memory,
    lists: Arc<Lists>,
    list: ListId,
    slab_blocks: usize,
    stock: Mutex<Stock>,
}

impl Slabs {
    pub fn new(slab_blocks: usize) -> Self {
        let (lists, list) = (Arc::<Lists>::default(), ListId { shard: 0, class: Class::of(BLOCK) });
        let mut cache = Cache::new(Arc::clone(&lists));
        // loom cannot see a `OnceBox` publish the shard, so a first block makes it before any race.
        cache.add_slab(list.class, 0, 1, 0..BLOCK);
        let (slot, _) = cache.take(list, BLOCK, false).unwrap();
        cache.restock(slot);
        let stock = Mutex::new(Stock { cache, next_base: 0 });
        Self { memory: Memory::default(), lists, list, slab_blocks, stock }
    }

    /// The warm half of an allocation.
    pub fn pop(&self) -> Option<Block> {
        self.lists.pop(self.list, BLOCK).map(|found| self.claim(found))
    }

    /// The same for the thread that owns the shard.
    pub fn pop_own(&self) -> Option<Block> {
        self.lists.pop_own(self.list, BLOCK).map(|found| self.claim(found)).or_else(|| self.pop())
    }

    /// The cold half: takes a block from stock or from a new slab, and lists the rest.
    pub fn refill(&self) -> Block {
        let mut stock = self.stock.lock().unwrap();
        let found = loop {
            match stock.cache.take(self.list, BLOCK, true) {
                Some(found) => break found,
                None => self.add_slab(&mut stock),
            }
        };
        drop(stock);
        self.claim(found)
    }

    pub fn allocate(&self) -> Block {
        self.pop().unwrap_or_else(|| self.refill())
    }

    /// Pushes the block, or restocks it under the lock if the list is closed.
    pub fn free(&self, block: Block) -> Freed {
        self.memory.change(block.address, Status::InUse, Status::Free);
        self.give_back(block.slot)
    }

    /// The same for the thread that owns the shard.
    pub fn free_own(&self, block: Block) -> Freed {
        self.memory.change(block.address, Status::InUse, Status::Free);
        let is_kept = self.lists.target(self.list, block.slot, BLOCK).push_own();
        if is_kept { Freed::Kept } else { self.give_back(block.slot) }
    }

    /// Says how many slabs went back to the heap.
    pub fn drain(&self, level: Drain) -> usize {
        let mut returned = 0;
        self.stock.lock().unwrap().cache.drain(level, |slab| {
            self.change_slab(slab, Status::Free, Status::Unmapped);
            returned += 1;
        });
        returned
    }

    fn give_back(&self, slot: Slot) -> Freed {
        if self.lists.target(self.list, slot, BLOCK).push() {
            return Freed::Pushed;
        }
        if let Some(slab) = self.stock.lock().unwrap().cache.restock(slot) {
            self.change_slab(slab, Status::Free, Status::Unmapped);
        }
        Freed::Restocked
    }

    fn claim(&self, (slot, address): (Slot, usize)) -> Block {
        self.memory.change(address, Status::Free, Status::InUse);
        Block { slot, address }
    }

    fn add_slab(&self, stock: &mut Stock) {
        let slab = stock.next_base..stock.next_base + self.slab_blocks * BLOCK;
        stock.next_base = slab.end;
        self.change_slab(slab.clone(), Status::Unmapped, Status::Free);
        stock.cache.add_slab(self.list.class, slab.start, self.slab_blocks, slab);
    }

    fn change_slab(&self, slab: Slab, from: Status, to: Status) {
        slab.step_by(BLOCK).for_each(|address| self.memory.change(address, from, to));
    }
}
