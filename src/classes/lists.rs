//! Lock-free stacks of free blocks: one for each size class in each shard.
//!
//! A pop or a push is one compare-and-swap. The links live in host memory that is never freed or
//! moved while the lists exist, so a thread that reads a stale link reads valid memory, and a
//! count of changes in the head makes its swap fail. The count has 32 bits: a thread would have to
//! stand still between two instructions for an exact multiple of 2^32 changes to one list.

use std::sync::OnceLock;

use crossbeam_utils::CachePadded;

use super::size::{CLASSES, Class};
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicU32, AtomicU64};

/// Few, so that an idle class holds little and a survivor pins little.
pub const SLAB_BLOCKS: usize = 8;

/// Segment `n` of the table has `FIRST_SEGMENT << n` records.
const FIRST_SEGMENT: usize = 4;
const SEGMENTS: usize = 25;
pub(super) const MAX_SLABS: usize = FIRST_SEGMENT * ((1 << SEGMENTS) - 1);

/// In a link: the block is in use, and the other bits are the bytes asked for.
const IN_USE: u32 = 1 << 31;
/// In a head or a link: there is no block.
const EMPTY: u32 = IN_USE - 2;
/// In a head: there is no block, and pushes are refused.
const CLOSED: u32 = IN_USE - 1;

/// One block: its slab's number times [`SLAB_BLOCKS`], plus its place in the slab.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(u32);

impl Slot {
    pub(super) fn new(slab: usize, place: usize) -> Self {
        Self((slab * SLAB_BLOCKS + place) as u32)
    }

    #[inline]
    pub(super) fn slab(self) -> usize {
        self.0 as usize / SLAB_BLOCKS
    }

    #[inline]
    pub(super) fn place(self) -> usize {
        self.0 as usize % SLAB_BLOCKS
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListId {
    /// Threads that share a stream spread over shards, so that they do not share a cache line.
    pub shard: u8,
    pub class: Class,
}

/// The top of a stack in the low half, and a count of changes in the high half.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Head(u64);

impl Head {
    #[inline]
    fn top(self) -> u32 {
        self.0 as u32
    }

    #[inline]
    fn with_top(self, top: u32) -> u64 {
        (self.0 | u64::from(u32::MAX)).wrapping_add(1) | u64::from(top)
    }
}

/// What the lock-free paths need to know of a slab, in one cache line.
#[derive(Default)]
#[repr(align(64))]
struct Record {
    base: AtomicU64,
    links: [AtomicU32; SLAB_BLOCKS],
}

pub struct Lists {
    heads: Box<[CachePadded<[AtomicU64; CLASSES]>]>,
    table: [OnceLock<Box<[Record]>>; SEGMENTS],
}

#[inline]
fn locate(slab: usize) -> (usize, usize) {
    let position = slab + FIRST_SEGMENT;
    let segment = (position / FIRST_SEGMENT).ilog2() as usize;
    (segment, position - (FIRST_SEGMENT << segment))
}

impl Lists {
    /// Every list starts closed.
    pub fn new(shards: usize) -> Self {
        let shard = |_| CachePadded::new(std::array::from_fn(|_| AtomicU64::new(CLOSED.into())));
        Self { heads: (0..shards).map(shard).collect(), table: Default::default() }
    }

    /// Takes a block for `bytes` from a list, and gives its address.
    #[inline]
    pub fn pop(&self, list: ListId, bytes: usize) -> Option<(Slot, usize)> {
        let head = self.head(list);
        loop {
            // Acquire: sees the link, the slab's address and all that the block's last user did.
            let seen = Head(head.load(Acquire));
            if seen.top() >= EMPTY {
                return None;
            }
            let slot = Slot(seen.top());
            let record = self.record(slot.slab());
            let next = record.links[slot.place()].load(Relaxed);
            if head.compare_exchange_weak(seen.0, seen.with_top(next), Relaxed, Relaxed).is_ok() {
                return Some((slot, record.hand_out(slot, list.class, bytes)));
            }
        }
    }

    /// The two words that a push of `slot` touches.
    #[inline]
    pub fn target(&self, list: ListId, slot: Slot) -> Target<'_> {
        Target { head: self.head(list), link: self.link(slot), slot }
    }

    /// Marks a block as neither free nor anyone's, while it waits for a fence.
    pub fn park(&self, slot: Slot) {
        self.link(slot).store(IN_USE, Relaxed);
    }

    // The rest is for `Cache`, which makes these calls one at a time.

    /// Gives a slab its address. It has no block on any list.
    pub(super) fn install(&self, slab: usize, base: usize) {
        let (segment, index) = locate(slab);
        let fresh = || (0..FIRST_SEGMENT << segment).map(|_| Record::default()).collect();
        self.table[segment].get_or_init(fresh)[index].base.store(base as u64, Relaxed);
    }

    /// Hands out a block that is on no list, and gives its address.
    pub(super) fn hand_out(&self, slot: Slot, class: Class, bytes: usize) -> usize {
        self.record(slot.slab()).hand_out(slot, class, bytes)
    }

    /// The bytes asked for in a block that is in use: 0 if it is parked.
    pub(super) fn bytes_in_use(&self, slot: Slot) -> Option<usize> {
        let link = self.link(slot).load(Relaxed);
        (link & IN_USE != 0).then_some((link & !IN_USE) as usize)
    }

    /// Lets a list take pushes, and says whether it was closed.
    pub(super) fn open(&self, list: ListId) -> bool {
        let seen = self.glance(list);
        let reopen =
            || self.head(list).compare_exchange(seen.0, seen.with_top(EMPTY), Relaxed, Relaxed);
        seen.top() == CLOSED && reopen().is_ok()
    }

    /// A value that differs whenever the list has been used since.
    pub(super) fn glance(&self, list: ListId) -> Head {
        Head(self.head(list).load(Relaxed))
    }

    /// Empties and closes a list in one step, and yields the blocks that were on it.
    pub(super) fn close(&self, list: ListId) -> impl Iterator<Item = Slot> {
        let closed = |seen| Some(Head(seen).with_top(CLOSED));
        // Acquire: as in `pop`, for every block on the list.
        let (Ok(seen) | Err(seen)) = self.head(list).fetch_update(Acquire, Relaxed, closed);
        let listed = |top: u32| (top < EMPTY).then_some(Slot(top));
        std::iter::successors(listed(Head(seen).top()), move |&slot| {
            listed(self.link(slot).load(Relaxed))
        })
    }

    #[inline]
    fn head(&self, list: ListId) -> &AtomicU64 {
        &self.heads[usize::from(list.shard)][list.class.index() % CLASSES]
    }

    #[inline]
    fn link(&self, slot: Slot) -> &AtomicU32 {
        &self.record(slot.slab()).links[slot.place()]
    }

    #[inline]
    fn record(&self, slab: usize) -> &Record {
        let (segment, index) = locate(slab);
        &self.table[segment].get().expect("a slot exists only once its slab is installed")[index]
    }
}

impl Record {
    #[inline]
    fn hand_out(&self, slot: Slot, class: Class, bytes: usize) -> usize {
        self.links[slot.place()].store(IN_USE | bytes as u32, Relaxed);
        self.base.load(Relaxed) as usize + slot.place() * class.size()
    }
}

/// A push that borrows only atomics. Once it succeeds, another thread may destroy the lists at any
/// moment, so no reference to anything else in them may be live across it.
pub struct Target<'a> {
    head: &'a AtomicU64,
    link: &'a AtomicU32,
    slot: Slot,
}

impl Target<'_> {
    /// Puts the block on the list. False if the list is closed.
    #[inline]
    #[must_use]
    pub fn push(self) -> bool {
        loop {
            let seen = Head(self.head.load(Relaxed));
            if seen.top() == CLOSED {
                return false;
            }
            self.link.store(seen.top(), Relaxed);
            let pushed = seen.with_top(self.slot.0);
            // Release: publishes what `pop` and `close` acquire.
            if self.head.compare_exchange_weak(seen.0, pushed, Release, Relaxed).is_ok() {
                return true;
            }
        }
    }
}
