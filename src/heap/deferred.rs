//! Freed blocks that other streams may still be using.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::feature::{FeatureId, Key};
use super::origin::Origin;
use crate::placement::Owner;
use crate::stream::Mark;

pub(crate) struct DeferredFree {
    pub owner: Owner,
    pub origin: Origin,
    pub bytes: usize,
    /// The points in other streams' work that it has yet to wait for.
    pub marks: Vec<Mark>,
}

/// Names the queue of the frees that wait for one stream.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct QueueId(usize);

/// Each free waits in the queue of the last stream in its `marks`, oldest first. A stream's fences
/// pass in order, so only the front of a queue needs a look.
#[derive(Default)]
pub(crate) struct Deferred {
    queues: FxHashMap<QueueId, VecDeque<DeferredFree>>,
    /// The keys of `queues`, in the order of their next look.
    turns: VecDeque<QueueId>,
    /// The bytes of large blocks, and of small ones.
    bytes: [usize; 2],
    /// The same for the frees that are parked until other processes have finished, and in no queue yet.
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

    /// The blocks that a feature made.
    pub fn keys(&self, feature: FeatureId) -> impl Iterator<Item = Key> {
        self.queues.values().flatten().filter_map(move |free| free.origin.key_in(feature))
    }

    /// Queues a free, which must have a mark.
    pub fn push(&mut self, free: DeferredFree) {
        let id = QueueId(free.marks.last().map_or(0, |it| Arc::as_ptr(&it.timeline).addr()));
        self.bytes[usize::from(free.origin.is_small())] += free.size();
        let open = || {
            self.turns.push_back(id);
            VecDeque::new()
        };
        self.queues.entry(id).or_insert_with(open).push_back(free);
    }

    /// Up to `count` of the queues that are not empty. The next call goes on to others.
    pub(super) fn some_queues(&mut self, count: usize) -> Vec<QueueId> {
        let mut found = Vec::new();
        while found.len() < count
            && let Some(id) = self.turns.pop_front()
        {
            match self.queues[&id].is_empty() {
                true => drop(self.queues.remove(&id)),
                false => found.push(id),
            }
        }
        self.turns.extend(&found);
        found
    }

    /// What the oldest and the newest free in a queue wait for.
    pub(super) fn ends(&self, id: QueueId) -> impl Iterator<Item = Mark> {
        let ends = self.queues.get(&id).into_iter().flat_map(|it| [it.front(), it.back()]);
        ends.flatten().flat_map(|free| free.marks.iter().rev().cloned())
    }

    /// The next free in a queue whose marks are all known to have passed.
    pub(super) fn pop_passed(&mut self, id: QueueId) -> Option<DeferredFree> {
        loop {
            let queue = self.queues.get_mut(&id)?;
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
        turns.iter().filter_map(|id| queues.remove(id)).flatten().collect()
    }
}
