//! The pool's account of its memory.

use std::fmt;

use super::state::State;
use crate::bytes::Bytes;
use crate::classes::Tally;

/// Where a pool's memory is, in bytes.
///
/// While the pool is awake, `held` is exactly
/// `live + rounding + cached + reserved + waiting + stranded`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// What callers asked for and still hold. A vector counts with its capacity.
    pub live: usize,
    /// What rounding up those sizes adds.
    pub rounding: usize,
    /// Free, and ready for reuse or for [`trim`](crate::Pool::trim).
    pub cached: usize,
    /// Free, but set aside for a reservation or a graph.
    pub reserved: usize,
    /// Freed, but of use to no stream until a fence passes.
    pub waiting: usize,
    /// Free, but in a chunk or a slab with something live. Blocks that fit can still use it.
    pub stranded: usize,
    /// Every physical byte that the pool has from the driver.
    pub held: usize,
    /// The most held at once, since the start or [`reset_peak`](crate::Pool::reset_peak).
    pub peak_held: usize,
    /// The most that the pool may hold: its limit, or else the size of the card.
    pub limit: usize,
    /// Driver calls so far, other than copies, fills and asking whether a stream is in a capture.
    pub driver_calls: u64,
}

impl State {
    pub(super) fn stats(&self) -> Stats {
        let (survey, device) = (self.heap.survey(), self.heap.device());
        let mut small = Tally::default();
        self.accounts().for_each(|account| account.cache.tally(&mut small));
        let live: usize = self.accounts().map(|account| account.live).sum();
        let deferred = self.deferred_bytes();
        Stats {
            live: live + small.live,
            rounding: survey.in_use - live - deferred + small.rounding,
            cached: survey.cached + small.cached,
            reserved: survey.private,
            waiting: survey.waiting + deferred + small.parked,
            stranded: survey.stranded + small.stranded,
            held: device.held(),
            peak_held: device.peak_held(),
            limit: self.heap.capacity(),
            driver_calls: device.calls(),
        }
    }
}

impl Stats {
    /// The parts of `held`, with their names.
    pub(crate) fn parts(&self) -> [(&'static str, usize); 6] {
        [
            ("live", self.live),
            ("rounding", self.rounding),
            ("cached", self.cached),
            ("reserved", self.reserved),
            ("waiting", self.waiting),
            ("stranded", self.stranded),
        ]
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.parts().map(|(name, bytes)| format!("{} {name}", Bytes(bytes)));
        write!(f, "{} held: {}", Bytes(self.held), parts.join(", "))
    }
}
