//! Freed blocks that other streams may still be using.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::vectors::VectorId;
use crate::placement::{NodeId, Owner, StitchedId, Ticket};
use crate::small::{Class, Slot};
use crate::stream::Mark;

/// Where a block's memory came from. It is flat, so that it fits a register.
#[derive(Clone, Copy)]
pub(crate) enum Origin {
    /// It has none.
    Empty,
    Small(Slot, Class),
    /// A range on the list of the block's stream.
    Range(NodeId),
    Stitched(StitchedId),
    /// A stitched block that lies partly or wholly in host memory.
    Overflowed(StitchedId),
    /// A range that is a chunk of its own.
    Dedicated(NodeId),
    Vector(VectorId),
}

impl Origin {
    pub fn is_small(self) -> bool {
        matches!(self, Self::Small(..))
    }
}

impl From<Ticket> for Origin {
    fn from(ticket: Ticket) -> Self {
        match ticket {
            Ticket::Range(range) => Self::Range(range.node),
            Ticket::Stitched(block) => Self::Stitched(block),
        }
    }
}

pub(crate) struct DeferredFree {
    pub owner: Owner,
    pub origin: Origin,
    pub bytes: usize,
    /// The guests that it has yet to wait for.
    pub marks: Vec<Mark>,
}

/// Names a guest stream, for as long as a free waits for it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct QueueId(usize);

/// Each free waits in the queue of its last guest, oldest first. A stream's fences pass in order,
/// so only the front of a queue needs a look.
#[derive(Default)]
pub(crate) struct Deferred {
    queues: FxHashMap<QueueId, VecDeque<DeferredFree>>,
    /// The keys of `queues`, in the order of their next look.
    turns: VecDeque<QueueId>,
    /// The bytes of large blocks, and of small ones.
    bytes: [usize; 2],
    /// The same for the frees that wait for importers, and are in no queue yet.
    parked: [usize; 2],
}

impl DeferredFree {
    fn size(&self) -> usize {
        if let Origin::Small(_, class) = self.origin { class.size() } else { self.bytes }
    }
}

impl Deferred {
    /// In large blocks, and in small ones.
    pub fn bytes(&self) -> [usize; 2] {
        [0, 1].map(|kind| self.bytes[kind] + self.parked[kind])
    }

    pub(super) fn park(&mut self, free: &DeferredFree) {
        self.parked[usize::from(free.origin.is_small())] += free.size();
    }

    pub(super) fn unpark(&mut self, free: &DeferredFree) {
        self.parked[usize::from(free.origin.is_small())] -= free.size();
    }

    pub fn is_empty(&self) -> bool {
        self.queues.values().all(VecDeque::is_empty)
    }

    pub fn marks(&self) -> impl Iterator<Item = Mark> {
        self.queues.values().flatten().flat_map(|free| free.marks.iter().cloned())
    }

    pub fn origins(&self) -> impl Iterator<Item = Origin> {
        self.queues.values().flatten().map(|free| free.origin)
    }

    /// `free` has a mark.
    pub fn push(&mut self, free: DeferredFree) {
        let guest = QueueId(free.marks.last().map_or(0, |it| Arc::as_ptr(&it.timeline).addr()));
        self.bytes[usize::from(free.origin.is_small())] += free.size();
        let open = || {
            self.turns.push_back(guest);
            VecDeque::new()
        };
        self.queues.entry(guest).or_insert_with(open).push_back(free);
    }

    /// Up to `count` of the guests that frees wait for. The next call goes on to others.
    pub(super) fn some_queues(&mut self, count: usize) -> Vec<QueueId> {
        let mut found = Vec::new();
        while found.len() < count
            && let Some(guest) = self.turns.pop_front()
        {
            match self.queues[&guest].is_empty() {
                true => drop(self.queues.remove(&guest)),
                false => found.push(guest),
            }
        }
        self.turns.extend(&found);
        found
    }

    /// What the oldest and the newest free in a guest's queue wait for.
    pub(super) fn ends(&self, guest: QueueId) -> impl Iterator<Item = Mark> {
        let ends = self.queues.get(&guest).into_iter().flat_map(|it| [it.front(), it.back()]);
        ends.flatten().flat_map(|free| free.marks.iter().rev().cloned())
    }

    /// The next free in a guest's queue whose marks are all known to have passed.
    pub(super) fn pop_passed(&mut self, guest: QueueId) -> Option<DeferredFree> {
        loop {
            let queue = self.queues.get_mut(&guest)?;
            queue.front().filter(|it| it.marks.last().is_none_or(Mark::is_known_passed))?;
            let mut free = queue.pop_front()?;
            self.bytes[usize::from(free.origin.is_small())] -= free.size();
            while free.marks.pop_if(|mark| mark.is_known_passed()).is_some() {}
            if free.marks.is_empty() {
                return Some(free);
            }
            self.push(free);
        }
    }

    pub(super) fn take_all(&mut self) -> Vec<DeferredFree> {
        let emptied = Self { parked: self.parked, ..Self::default() };
        let Self { mut queues, turns, .. } = std::mem::replace(self, emptied);
        turns.iter().filter_map(|guest| queues.remove(guest)).flatten().collect()
    }
}
