//! Freed blocks that other streams may still be using.

use std::collections::VecDeque;

use super::vectors::VectorId;
use crate::classes::Slot;
use crate::placement::{Owner, RangeId, StitchedId, Ticket};
use crate::streams::Mark;

/// Where a block's memory came from. It is flat, so that it fits two registers.
#[derive(Clone, Copy)]
pub(crate) enum Origin {
    /// It has none.
    Empty,
    Small(Slot),
    Range(RangeId),
    Stitched(StitchedId),
    /// A range that is a chunk of its own.
    Dedicated(RangeId),
    Vector(VectorId),
}

impl Origin {
    pub fn is_small(self) -> bool {
        matches!(self, Self::Small(_))
    }

    /// What frees a plain large block.
    #[inline]
    pub fn ticket(self) -> Option<Ticket> {
        match self {
            Self::Range(range) => Some(Ticket::Range(range)),
            Self::Stitched(block) => Some(Ticket::Stitched(block)),
            _ => None,
        }
    }
}

impl From<Ticket> for Origin {
    fn from(ticket: Ticket) -> Self {
        match ticket {
            Ticket::Range(range) => Self::Range(range),
            Ticket::Stitched(block) => Self::Stitched(block),
        }
    }
}

pub(crate) struct DeferredFree {
    pub owner: Owner,
    pub origin: Origin,
    /// 0 for a small block, which its slab counts.
    pub bytes: usize,
    pub marks: Vec<Mark>,
}

/// Oldest first.
#[derive(Default)]
pub(crate) struct Deferred {
    queue: VecDeque<DeferredFree>,
    bytes: usize,
}

impl Deferred {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn marks(&self) -> impl Iterator<Item = Mark> {
        self.queue.iter().flat_map(|free| free.marks.iter().cloned())
    }

    pub fn oldest(&self) -> Option<&DeferredFree> {
        self.queue.front()
    }

    pub fn push(&mut self, free: DeferredFree) {
        self.bytes += free.bytes;
        self.queue.push_back(free);
    }

    pub fn pop(&mut self) -> Option<DeferredFree> {
        self.queue.pop_front().inspect(|free| self.bytes -= free.bytes)
    }
}
