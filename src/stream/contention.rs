//! Tells a stream that works beside others from one that has had its turn.
//!
//! Streams that take turns can share memory. Streams that work side by side would pass it back and
//! forth for ever, at the price of a fence and often a new window each time.

use std::time::{Duration, Instant};

use vmpool_lock::Thread;

/// A stream that allocates this soon after another wanted its memory was not done with it.
const SOON: Duration = Duration::from_millis(10);

/// A stream that has allocated nothing for this long is idle.
const IDLE: Duration = Duration::from_secs(1);

/// A stream that has needed others' memory this often will go on needing it.
const OFTEN: u8 = 64;

#[derive(Default)]
pub(crate) struct Contention {
    /// The thread that last came to the heap for it.
    thread: Option<Thread>,
    last_block: Option<Instant>,
    wanted: Option<Instant>,
    is_competing: bool,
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

    /// The stream has allocated since the last call.
    pub fn note_blocks(&mut self) {
        let now = Instant::now();
        let came_back = self.wanted.take().is_some_and(|wanted| now - wanted < SOON);
        self.is_competing = came_back || self.is_competing();
        self.last_block = Some(now);
    }

    /// Another stream has found its free memory busy, or another thread has taken it.
    pub fn note_wanted(&mut self) {
        self.wanted = Some(Instant::now());
    }

    /// A miss of this stream has looked at another's fence.
    pub fn note_taking(&mut self) {
        self.takings = self.takings.saturating_add(1);
    }

    pub fn takes_often(&self) -> bool {
        self.takings >= OFTEN
    }

    pub fn is_active(&self) -> bool {
        self.last_block.is_some_and(|last| last.elapsed() < IDLE)
    }

    pub fn is_competing(&self) -> bool {
        self.is_competing && self.is_active()
    }
}
