//! A set of streams that are visited a few at a time, so that no step has to look at all of them.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};

use crate::placement::Owner;

#[derive(Default)]
pub(crate) struct RoundRobin {
    members: BTreeSet<Owner>,
    /// Where [`some`](Self::some) stopped, if it left any out.
    last: Option<Owner>,
}

impl RoundRobin {
    pub fn add(&mut self, owner: Owner) {
        self.members.insert(owner);
    }

    pub fn remove(&mut self, owner: Owner) {
        self.members.remove(&owner);
    }

    pub fn iter(&self) -> impl Iterator<Item = Owner> {
        self.members.iter().copied()
    }

    /// Up to `count` members. The next call goes on to others.
    pub fn some(&mut self, count: usize) -> Vec<Owner> {
        let later = self.members.range((self.last.map_or(Unbounded, Excluded), Unbounded));
        let turn = later.chain(&self.members).take(count.min(self.members.len()));
        let turn: Vec<_> = turn.copied().collect();
        self.last = turn.last().copied().filter(|_| count < self.members.len());
        turn
    }
}
