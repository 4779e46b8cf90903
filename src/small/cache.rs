//! One stream's slabs: refills the lists from them, drains the lists back, and gives up empty ones.

use std::ops::Range;
use std::sync::Arc;

use slab::Slab as Store;

use super::lists::{Head, ListId, Lists, MAX_SLABS, SLAB_BLOCKS, Slot};
use super::size::{CLASSES, Class};
use crate::tuning::{CLASS_ALLOWANCE, FIRST_SLAB};

/// Which lists to drain. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Drain {
    /// Those of a class that is past its allowance.
    Bloated,
    /// Those that nobody has used since the last drain of this level.
    Idle,
    All,
}

/// Where the bytes of slabs are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub live: usize,
    pub rounding: usize,
    /// On a list, or freed and waiting for another stream.
    pub free: usize,
    /// In stock, which only a slab with a block out has.
    pub stranded: usize,
}

/// `M` is the heap's name for a slab's memory.
struct Slab<M> {
    memory: M,
    class: Class,
    /// A bit for each block that the slab has, and for each that is neither listed nor in use.
    blocks: u8,
    stocked: u8,
    /// Its place in `Shelf::stocked`, while it has stock.
    position: u32,
}

#[derive(Default)]
struct Shelf {
    /// The slabs that have stock.
    stocked: Vec<u32>,
    bytes: usize,
    /// The shard of each open list, and the bytes that it has taken from stock since it was opened.
    takers: Vec<(usize, usize)>,
    /// A slab may have stock at one of its ends.
    is_untrimmed: bool,
}

impl Shelf {
    /// The bytes that a shard's list has shown a need for. With no other list open, that is all.
    fn demand_of(&self, shard: usize) -> usize {
        if self.takers.iter().all(|taker| taker.0 == shard) {
            return self.bytes;
        }
        self.takers.iter().find(|taker| taker.0 == shard).map_or(0, |taker| taker.1)
    }

    fn note_taken(&mut self, shard: usize, bytes: usize) {
        match self.takers.iter_mut().find(|taker| taker.0 == shard) {
            Some(taker) => taker.1 += bytes,
            None => self.takers.push((shard, bytes)),
        }
    }
}

pub struct Cache<M> {
    lists: Arc<Lists>,
    slabs: Store<Slab<M>>,
    /// One for each class.
    shelves: Box<[Shelf]>,
    /// The open lists, each as the last drain saw it.
    open: Vec<(ListId, Option<[Head; 2]>)>,
    /// Blocks that are on a list or in use.
    out: usize,
    /// The bytes of all slabs, and of their stock.
    bytes: usize,
    stock: usize,
    /// Some shelf is untrimmed.
    is_untrimmed: bool,
}

fn places(mask: u8) -> impl DoubleEndedIterator<Item = usize> {
    (0..SLAB_BLOCKS).filter(move |place| mask >> place & 1 == 1)
}

impl<M> Cache<M> {
    pub fn new(lists: Arc<Lists>) -> Self {
        let shelves = (0..CLASSES).map(|_| Shelf::default()).collect();
        let (slabs, open, out, bytes, stock, is_untrimmed) = Default::default();
        Self { lists, slabs, shelves, open, out, bytes, stock, is_untrimmed }
    }

    /// Blocks that are on a list or in use. With every list closed, just those in use.
    pub fn blocks_out(&self) -> usize {
        self.out
    }

    /// Whether a [drain](Self::drain) could find anything.
    pub fn has_open_list(&self) -> bool {
        !self.open.is_empty()
    }

    /// Whether [`trim_slabs`](Self::trim_slabs) could find anything.
    pub fn is_untrimmed(&self) -> bool {
        self.is_untrimmed
    }

    /// How many blocks a new slab for `list` should have. A thread that uses a class once holds
    /// little, however much other threads have.
    pub fn next_slab(&self, list: ListId) -> usize {
        let demand = self.shelves[list.class.index()].demand_of(list.shard);
        let blocks = demand.max(FIRST_SLAB) / list.class.size();
        // A power of two, so that slabs of the smallest classes are multiples of 512 bytes too.
        1 << blocks.clamp(1, SLAB_BLOCKS).ilog2()
    }

    pub fn can_add_slab(&self) -> bool {
        self.slabs.len() < MAX_SLABS
    }

    /// Stocks from 1 to [`SLAB_BLOCKS`] blocks that start at `base`.
    pub fn add_slab(&mut self, class: Class, base: usize, blocks: usize, memory: M) {
        let shelf = &mut self.shelves[class.index()];
        let (mask, position) = (u8::MAX >> (SLAB_BLOCKS - blocks), shelf.stocked.len() as u32);
        let slab = self.slabs.insert(Slab { memory, class, blocks: mask, stocked: mask, position });
        shelf.stocked.push(slab as u32);
        shelf.bytes += blocks * class.size();
        self.bytes += blocks * class.size();
        self.stock += blocks * class.size();
        self.lists.install(slab, base);
    }

    /// Hands out a block from stock, with its address. If `refill` is set, opens the list and
    /// puts the rest of that slab's stock on it.
    pub fn take(&mut self, list: ListId, bytes: usize, refill: bool) -> Option<(Slot, usize)> {
        let shelf = &mut self.shelves[list.class.index()];
        let number = *shelf.stocked.last()? as usize;
        let slab = &mut self.slabs[number];
        let first = places(slab.stocked).next()?;
        slab.stocked &= !(1 << first);
        self.lists.prepare(list);
        let mut taken = 1;
        if refill {
            if self.lists.open(list) {
                self.open.push((list, None));
            }
            for place in places(std::mem::take(&mut slab.stocked)).rev() {
                self.lists.stock(list, Slot::new(number, place));
                taken += 1;
            }
            shelf.note_taken(list.shard, taken * list.class.size());
        }
        if slab.stocked == 0 {
            shelf.stocked.pop();
        }
        (shelf.is_untrimmed, self.is_untrimmed) = (true, true);
        self.out += taken;
        self.stock -= taken * list.class.size();
        let slot = Slot::new(number, first);
        Some((slot, self.lists.hand_out(list, slot, bytes)))
    }

    /// Takes back a block that is on no list. Returns its slab's memory if that empties it.
    pub fn restock(&mut self, slot: Slot) -> Option<M> {
        let slab = &mut self.slabs[slot.slab()];
        let shelf = &mut self.shelves[slab.class.index()];
        if slab.stocked == 0 {
            slab.position = shelf.stocked.len() as u32;
            shelf.stocked.push(slot.slab() as u32);
        }
        slab.stocked |= 1 << slot.place();
        (shelf.is_untrimmed, self.is_untrimmed) = (true, true);
        self.out -= 1;
        self.stock += slab.class.size();
        if slab.stocked != slab.blocks {
            return None;
        }
        let slab = self.slabs.remove(slot.slab());
        let gone = slab.blocks.count_ones() as usize * slab.class.size();
        shelf.bytes -= gone;
        self.bytes -= gone;
        self.stock -= gone;
        shelf.stocked.swap_remove(slab.position as usize);
        if let Some(&moved) = shelf.stocked.get(slab.position as usize) {
            self.slabs[moved as usize].position = slab.position;
        }
        Some(slab.memory)
    }

    /// Closes lists, restocks their blocks, and passes on the memory of each slab that empties.
    pub fn drain(&mut self, level: Drain, mut give_up: impl FnMut(M)) {
        let (lists, sweeps) = (Arc::clone(&self.lists), level >= Drain::Idle);
        let is_due = |(list, last_seen): &mut (ListId, _)| {
            let shelf = &self.shelves[list.class.index()];
            let seen = Some(lists.glance(*list));
            let is_idle = sweeps && std::mem::replace(last_seen, seen) == seen;
            level == Drain::All || is_idle || shelf.bytes > shelf.takers.len() * CLASS_ALLOWANCE
        };
        let due: Vec<_> = self.open.extract_if(.., is_due).map(|(list, _)| list).collect();
        for list in &due {
            self.shelves[list.class.index()].takers.retain(|taker| taker.0 != list.shard);
        }
        if !due.is_empty() {
            lists.close(&due, |slot| self.restock(slot).into_iter().for_each(&mut give_up));
        }
    }

    /// Takes the free blocks off both ends of every slab. `shrink` gets a slab's memory and the
    /// offsets from its present start that stay, and returns the memory's new name.
    pub fn trim_slabs(&mut self, mut shrink: impl FnMut(&M, Range<usize>) -> M) {
        self.is_untrimmed = false;
        for shelf in self.shelves.iter_mut().filter(|shelf| shelf.is_untrimmed) {
            shelf.is_untrimmed = false;
            shelf.stocked.retain(|&number| {
                let slab = &mut self.slabs[number as usize];
                let (out, size) = (slab.blocks & !slab.stocked, slab.class.size());
                // A slab with no block out has only just been added.
                if out != 0 {
                    let (first, end) = (out.trailing_zeros(), u8::BITS - out.leading_zeros());
                    let kept = (u8::MAX << first) & (u8::MAX >> (u8::BITS - end));
                    let offset =
                        |place: u32| (place - slab.blocks.trailing_zeros()) as usize * size;
                    slab.memory = shrink(&slab.memory, offset(first)..offset(end));
                    let gone = (slab.blocks & !kept).count_ones() as usize * size;
                    shelf.bytes -= gone;
                    self.bytes -= gone;
                    self.stock -= gone;
                    (slab.blocks, slab.stocked) = (kept, slab.stocked & kept);
                }
                slab.stocked != 0
            });
            for (position, &number) in shelf.stocked.iter().enumerate() {
                self.slabs[number as usize].position = position as u32;
            }
        }
    }

    /// Adds this cache's slabs to `tally`. Each byte counts once, even while the lists are in use.
    pub fn tally(&self, tally: &mut Tally) {
        let ([asked, in_use], out) = (self.lists.usage(), self.bytes - self.stock);
        let in_use = in_use.min(out);
        let live = asked.min(in_use);
        tally.live += live;
        tally.rounding += in_use - live;
        tally.free += out - in_use;
        tally.stranded += self.stock;
    }
}
