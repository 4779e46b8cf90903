//! Tells a stream that works beside others from one that has had its turn.
//!
//! Streams that take turns can share memory. Streams that work side by side would pass it back and
//! forth for ever, at the price of a fence and often a new window each time.
//!
//! Time here is the growth of the pool and not a clock, so a program's speed does not change where
//! its blocks go.

use vmpool_lock::Thread;

use crate::tuning::{FREQUENT_TAKER, IDLE_GROWTH_SHARE, MIN_IDLE_GROWTH, RIVAL_GROWTH_SHARE};

#[derive(Default)]
pub(crate) struct Contention {
    /// The thread that last came to the heap for the stream.
    thread: Option<Thread>,
    /// What the pool held when the stream last allocated.
    held_at_last_block: Option<usize>,
    /// The free bytes that other streams have wanted from it since its last miss.
    wanted: usize,
    /// A stream on its thread has found its free memory busy since its last miss.
    was_busy: bool,
    is_competing: bool,
    /// A stream on its thread has spared it, while some compete, since its last miss.
    was_spared: bool,
    /// It has missed after that. It is spared as a competitor is, but does not count as one: streams
    /// that take turns would otherwise keep each other competing for ever.
    is_bystander: bool,
    /// How many of its misses have looked at another stream's fence.
    takings: u8,
    /// At its last miss, it left other streams their free memory.
    pub keeps_apart: bool,
}

impl Contention {
    pub fn note_thread(&mut self) {
        self.thread = Some(Thread::current());
    }

    pub fn is_on_this_thread(&self) -> bool {
        self.thread == Some(Thread::current())
    }

    /// The stream has allocated since the last call, and the pool holds `held`.
    pub fn note_blocks(&mut self, held: usize) {
        self.held_at_last_block = Some(held);
    }

    /// Another stream has found `bytes` of its free memory busy, or another thread has taken them.
    pub fn note_wanted(&mut self, bytes: usize) {
        self.wanted = self.wanted.max(bytes);
        self.was_busy |= self.is_on_this_thread();
    }

    pub fn note_spared(&mut self) {
        self.was_spared |= self.is_on_this_thread();
    }

    /// The stream has missed, and found `available` bytes that others have finished with. If that is
    /// much less than they wanted from it, they are still at work. So are those on its own thread, if
    /// they wanted any: their work and its own are then queued side by side.
    pub fn note_miss(&mut self, held: usize, available: usize) {
        let wanted = std::mem::take(&mut self.wanted);
        let was_busy = std::mem::take(&mut self.was_busy);
        self.is_competing = self.is_competing(held) || was_busy || available < wanted / 2;
        self.is_bystander =
            std::mem::take(&mut self.was_spared) || self.is_bystander && self.is_active(held);
        self.note_blocks(held);
    }

    pub fn note_taking(&mut self) {
        self.takings = self.takings.saturating_add(1);
    }

    pub fn takes_often(&self) -> bool {
        self.takings >= FREQUENT_TAKER
    }

    /// Whether it has allocated since the pool last had a size far from `held`.
    pub fn is_active(&self, held: usize) -> bool {
        let is_near_rival = (self.is_competing || self.is_bystander) && self.is_on_this_thread();
        let share = if is_near_rival { RIVAL_GROWTH_SHARE } else { IDLE_GROWTH_SHARE };
        let growth = (held / share).max(MIN_IDLE_GROWTH);
        self.held_at_last_block.is_some_and(|then| held.abs_diff(then) <= growth)
    }

    pub fn is_competing(&self, held: usize) -> bool {
        self.is_competing && self.is_active(held)
    }

    /// Whether it competes, or works beside streams that do.
    pub fn is_involved(&self, held: usize) -> bool {
        (self.is_competing || self.is_bystander) && self.is_active(held)
    }
}
