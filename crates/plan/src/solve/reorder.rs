//! First fit in ever better orders.
//!
//! Some order makes first fit optimal. The first rounds try the orders that usually come close.
//! Each later round moves forward the buffers that ended above the goal in the round before, an
//! idea known as squeaky wheel optimisation.

use std::cmp::Reverse;

use fastrand::Rng;

use super::deadline::Deadline;
use super::item::{Item, peak};

/// Bytes that fill up as items are placed.
pub(super) trait FirstFit {
    /// Forgets every item.
    fn clear(&mut self);
    /// Puts `item` at the lowest offset that is free of the items it conflicts with.
    fn place(&mut self, item: &Item) -> u64;
}

/// How early an item goes, from its size and its length in sections.
type Priority = fn(u128, u128) -> (u128, u128);

/// The orders of the first rounds.
const OPENINGS: [Priority; 3] = [
    |size, length| (size, length),
    |size, length| (length, size),
    |size, length| (size * length, size),
];

/// How many rounds may stray from the best order before the next starts from it again.
const DETOUR_ROUNDS: usize = 30;
/// How many items may be placed with no gain before more rounds are unlikely to bring one.
const STALE_PLACEMENTS: usize = 2_000_000;

/// An order, and where first fit put the items.
#[derive(Clone, Default)]
struct Attempt {
    order: Vec<usize>,
    offsets: Vec<u64>,
    peak: u64,
}

pub(super) struct Reorder<F> {
    space: F,
    rounds: usize,
    last: Attempt,
    best: Attempt,
    rounds_since_best: usize,
    rounds_since_gain: usize,
    rng: Rng,
}

impl<F: FirstFit> Reorder<F> {
    pub fn new(space: F) -> Self {
        let (last, best) = Default::default();
        let rng = Rng::with_seed(0);
        Self { space, rounds: 0, last, best, rounds_since_best: 0, rounds_since_gain: 0, rng }
    }

    pub fn is_opening(&self) -> bool {
        self.rounds < OPENINGS.len()
    }

    pub fn is_stale(&self) -> bool {
        !self.is_opening() && self.rounds_since_gain * self.best.order.len() > STALE_PLACEMENTS
    }

    /// Tries one more order, aiming for a peak of `goal`. `None` if the time ran out.
    pub fn round(&mut self, items: &[Item], goal: u64, deadline: Deadline) -> Option<&[u64]> {
        let order = match OPENINGS.get(self.rounds) {
            Some(key) => {
                let mut order: Vec<usize> = (0..items.len()).collect();
                let key = |item: &Item| key(item.footprint.into(), item.span().len() as u128);
                order.sort_by_cached_key(|&i| Reverse(key(&items[i])));
                order
            }
            None => self.promote(items, goal),
        };
        self.space.clear();
        let mut offsets = vec![0; items.len()];
        for batch in order.chunks(32) {
            deadline.remains()?;
            batch.iter().for_each(|&i| offsets[i] = self.space.place(&items[i]));
        }
        self.last = Attempt { peak: peak(items, &offsets), order, offsets };
        self.rounds_since_best += 1;
        let gained = self.last.peak < self.best.peak;
        self.rounds_since_gain = if gained { 0 } else { self.rounds_since_gain + 1 };
        if self.rounds == 0 || self.last.peak <= self.best.peak {
            self.best.clone_from(&self.last);
            self.rounds_since_best = 0;
        }
        self.rounds += 1;
        Some(&self.last.offsets)
    }

    /// The last order, with the highest items and the odd other one moved forward at random.
    fn promote(&mut self, items: &[Item], goal: u64) -> Vec<usize> {
        if self.rounds == OPENINGS.len() || self.rounds_since_best > DETOUR_ROUNDS {
            self.last.clone_from(&self.best);
            self.rounds_since_best = 0;
        }
        let Attempt { order, offsets, .. } = &self.last;
        let excess = self.best.peak.saturating_sub(goal);
        let line = goal + self.rng.u64(..excess.max(1));
        let mut ranked: Vec<(usize, usize)> = order.iter().copied().enumerate().collect();
        for (rank, i) in &mut ranked {
            if offsets[*i] + items[*i].size > line || self.rng.usize(..2 * items.len()) == 0 {
                *rank = self.rng.usize(..=*rank);
            } else {
                *rank += 1;
            }
        }
        ranked.sort_by_key(|&(rank, _)| rank);
        ranked.into_iter().map(|(_, i)| i).collect()
    }
}
