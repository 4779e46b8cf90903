//! Stacks of free blocks that no thread ever waits for: a list for each size class in each shard.
//!
//! A list has two stacks. The *own* one is for the thread that owns the shard, which uses plain
//! loads and stores under a [`Bias`]. On the *shared* one, which is for any thread, a pop or
//! a push is one compare-and-swap.
//!
//! The links live in host memory that is never freed or moved while the lists exist, so a thread
//! that reads a stale link reads valid memory, and a count of changes in the head makes its swap
//! fail. The count has 32 bits: a thread would have to stand still between two instructions for an
//! exact multiple of 2^32 changes to one stack.

use std::sync::OnceLock;

use crossbeam_utils::CachePadded;
use once_cell::race::OnceBox;
use vmpool_lock::shard::SHARDS;

use super::size::{CLASSES, Class};
use super::usage::{Change, Usage};
use crate::exclusion::Bias;
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicU32, AtomicU64, heavy_fence};

/// Few, so that an idle class holds little and a survivor pins little.
pub const SLAB_BLOCKS: usize = 8;

/// Segment `n` of the table has `FIRST_SEGMENT << n` records.
const FIRST_SEGMENT: usize = 4;
/// More than are needed: with a power of two, an index takes no test.
const SEGMENTS: usize = 32;
pub(super) const MAX_SLABS: usize = 1 << 27;

/// In a head or a link: there is no block.
const EMPTY: u32 = u32::MAX - 1;
/// In a head: there is no block, and pushes are refused.
const CLOSED: u32 = u32::MAX;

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
    pub shard: usize,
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
    fn slot(self) -> Option<Slot> {
        (self.top() < EMPTY).then_some(Slot(self.top()))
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

struct Shard {
    own: [(AtomicU64, Bias); CLASSES],
    own_usage: Usage,
    shared: CachePadded<(Usage, [AtomicU64; CLASSES])>,
}

/// Every list starts closed.
#[derive(Default)]
pub struct Lists {
    /// Each is made for its first block, since most streams meet few threads.
    shards: [OnceBox<Shard>; SHARDS],
    table: [OnceLock<Box<[Record]>>; SEGMENTS],
}

#[inline]
fn locate(slab: usize) -> (usize, usize) {
    let position = slab + FIRST_SEGMENT;
    let segment = (position / FIRST_SEGMENT).ilog2() as usize;
    (segment, position - (FIRST_SEGMENT << segment))
}

impl Lists {
    /// As [`pop`](Self::pop), from the own stack. Only the shard's owner calls this.
    #[inline(always)]
    pub fn pop_own(&self, list: ListId, bytes: usize) -> Option<(Slot, usize)> {
        let shard = self.shards.get(list.shard)?.get()?;
        let (head, bias) = &shard.own[list.class.index()];
        let _inside = bias.enter()?;
        let seen = Head(head.load(Relaxed));
        let slot = seen.slot()?;
        let record = self.record(slot.slab());
        head.store(seen.with_top(record.links[slot.place()].load(Relaxed)), Relaxed);
        shard.own_usage.add_alone(Change::taken(list.class, bytes));
        Some((slot, record.address(slot, list.class)))
    }

    /// Takes a block for `bytes` from a shared stack, and gives its address.
    #[inline]
    pub fn pop(&self, list: ListId, bytes: usize) -> Option<(Slot, usize)> {
        let head = &self.shards[list.shard].get()?.shared.1[list.class.index()];
        loop {
            // Acquire: sees the link, the slab's address and all that the block's last user did.
            let seen = Head(head.load(Acquire));
            let slot = seen.slot()?;
            let next = self.link(slot).load(Relaxed);
            if head.compare_exchange_weak(seen.0, seen.with_top(next), Relaxed, Relaxed).is_ok() {
                return Some((slot, self.hand_out(list, slot, bytes)));
            }
        }
    }

    /// The words that the free of a block of `bytes` touches.
    #[inline]
    pub fn target(&self, list: ListId, slot: Slot, bytes: usize) -> Target<'_> {
        let (shard, class) = (self.shard(list), list.class.index());
        Target {
            bias: &shard.own[class].1,
            own: (&shard.own[class].0, &shard.own_usage),
            shared: (&shard.shared.1[class], &shard.shared.0),
            link: self.link(slot),
            slot,
            change: Change::freed(list.class, bytes),
        }
    }

    /// Stops counting a block that is freed by some other way than a push.
    pub fn discount(&self, list: ListId, bytes: usize) {
        self.shard(list).shared.0.add(Change::freed(list.class, bytes));
    }

    // The rest is for `Cache`, which makes these calls one at a time.

    /// Gives a slab its address. It has no block on any list.
    pub(super) fn install(&self, slab: usize, base: usize) {
        let (segment, index) = locate(slab);
        let fresh = || (0..FIRST_SEGMENT << segment).map(|_| Record::default()).collect();
        self.table[segment].get_or_init(fresh)[index].base.store(base as u64, Relaxed);
    }

    /// Makes the shard of `list`, unless it is there.
    pub(super) fn prepare(&self, list: ListId) {
        self.shards[list.shard].get_or_init(Shard::new);
    }

    /// Hands out a block that is on no list, and gives its address.
    #[inline]
    pub(super) fn hand_out(&self, list: ListId, slot: Slot, bytes: usize) -> usize {
        self.shard(list).shared.0.add(Change::taken(list.class, bytes));
        self.record(slot.slab()).address(slot, list.class)
    }

    /// Puts a block from stock on an open list.
    pub(super) fn stock(&self, list: ListId, slot: Slot) {
        let is_listed = Target { change: Change::NONE, ..self.target(list, slot, 0) }.push();
        debug_assert!(is_listed, "only a drain closes a list");
    }

    /// The bytes asked for in the blocks in use, and their classes' bytes.
    pub(super) fn usage(&self) -> [usize; 2] {
        let shards = self.shards.iter().filter_map(OnceBox::get);
        Usage::sum(shards.flat_map(|shard| [&shard.own_usage, &shard.shared.0]))
    }

    /// Lets a list take pushes, and says whether it was closed.
    pub(super) fn open(&self, list: ListId) -> bool {
        // Nobody else writes to a closed head.
        let is_closed = self.glance(list)[0].top() == CLOSED;
        for head in self.heads(list).into_iter().filter(|_| is_closed) {
            head.store(Head(head.load(Relaxed)).with_top(EMPTY), Relaxed);
        }
        is_closed
    }

    /// A value that differs whenever the list has been used since.
    pub(super) fn glance(&self, list: ListId) -> [Head; 2] {
        self.heads(list).map(|head| Head(head.load(Relaxed)))
    }

    /// Empties and closes `lists`, and passes on each block that was on one.
    pub(super) fn close(&self, lists: &[ListId], mut each: impl FnMut(Slot)) {
        lists.iter().for_each(|&list| self.bias(list).revoke());
        heavy_fence();
        for &list in lists {
            self.bias(list).wait_until_empty();
            self.heads(list).into_iter().flat_map(|head| self.take_all(head)).for_each(&mut each);
            self.bias(list).grant();
        }
    }

    /// Empties and closes a stack in one step, and yields the blocks that were on it.
    fn take_all(&self, head: &AtomicU64) -> impl Iterator<Item = Slot> {
        let closed = |seen| Some(Head(seen).with_top(CLOSED));
        // Acquire: as in `pop`, for every block on the stack.
        let (Ok(seen) | Err(seen)) = head.fetch_update(Acquire, Relaxed, closed);
        let below = |&slot: &Slot| Head(self.link(slot).load(Relaxed).into()).slot();
        std::iter::successors(Head(seen).slot(), below)
    }

    /// Of the own stack, and of the shared one.
    #[inline]
    fn heads(&self, list: ListId) -> [&AtomicU64; 2] {
        let (shard, class) = (self.shard(list), list.class.index());
        [&shard.own[class].0, &shard.shared.1[class]]
    }

    #[inline]
    fn bias(&self, list: ListId) -> &Bias {
        &self.shard(list).own[list.class.index()].1
    }

    #[inline]
    fn shard(&self, list: ListId) -> &Shard {
        self.shards[list.shard % SHARDS].get().expect("a shard is made before its first block")
    }

    #[inline]
    fn link(&self, slot: Slot) -> &AtomicU32 {
        &self.record(slot.slab()).links[slot.place()]
    }

    #[inline(always)]
    fn record(&self, slab: usize) -> &Record {
        let (segment, index) = locate(slab);
        &self.table[segment % SEGMENTS]
            .get()
            .expect("a slot exists only once its slab is installed")[index]
    }
}

impl Shard {
    fn new() -> Box<Self> {
        let closed = || AtomicU64::new(CLOSED.into());
        Box::new(Self {
            own: std::array::from_fn(|_| (closed(), Bias::default())),
            own_usage: Usage::default(),
            shared: (Usage::default(), std::array::from_fn(|_| closed())).into(),
        })
    }
}

impl Record {
    #[inline]
    fn address(&self, slot: Slot, class: Class) -> usize {
        self.base.load(Relaxed) as usize + slot.place() * class.size()
    }
}

/// A push that borrows only atomics. Once it succeeds, another thread may destroy the lists at any
/// moment, so no reference to anything else in them may be live across it.
pub struct Target<'a> {
    bias: &'a Bias,
    own: (&'a AtomicU64, &'a Usage),
    shared: (&'a AtomicU64, &'a Usage),
    link: &'a AtomicU32,
    slot: Slot,
    change: Change,
}

impl Target<'_> {
    /// As [`push`](Self::push), on the own stack. Only the shard's owner calls this.
    #[inline]
    #[must_use]
    pub fn push_own(self) -> bool {
        let (head, usage) = self.own;
        let Some(_inside) = self.bias.enter() else { return false };
        let seen = Head(head.load(Relaxed));
        let is_open = seen.top() != CLOSED;
        if is_open {
            self.link.store(seen.top(), Relaxed);
            head.store(seen.with_top(self.slot.0), Relaxed);
            usage.add_alone(self.change);
        }
        is_open
    }

    /// Puts the block on the shared stack. False if the list is closed.
    #[inline]
    #[must_use]
    pub fn push(self) -> bool {
        let (head, usage) = self.shared;
        usage.add(self.change);
        loop {
            let seen = Head(head.load(Relaxed));
            if seen.top() == CLOSED {
                usage.add(self.change.undone());
                return false;
            }
            self.link.store(seen.top(), Relaxed);
            let pushed = seen.with_top(self.slot.0);
            // Release: publishes what `pop` and `take_all` acquire.
            if head.compare_exchange_weak(seen.0, pushed, Release, Relaxed).is_ok() {
                return true;
            }
        }
    }
}
