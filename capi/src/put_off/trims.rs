//! Decides which of a pool's trims to put off, and when to complete one.

use std::time::{Duration, Instant};

use vmpool::Pool;
use vmpool::internal::Neighbour;

use super::evidence::{Evidence, Place};
use super::timer::run_within;
use crate::usage::Usage;

/// A pool with no allocation and no request for this long is idle.
pub(super) const IDLE: Duration = Duration::from_millis(500);
/// A busy pool has this long to show that it needs the memory again.
pub(super) const REUSE: Duration = Duration::from_secs(5);
/// Whoever completes a trim waits this long for it. It goes on after that.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

pub(super) struct Trims {
    pool: Pool,
    look: Box<dyn FnMut() -> Option<Neighbour> + Send>,
    evidence: Evidence,
    pending: Option<Pending>,
    put_off: u64,
    /// By all the trims made here.
    released: usize,
    /// The count of allocations at the last tick.
    allocations: usize,
    last_active: Instant,
}

/// The trim that has been put off. Several calls in a row make one.
struct Pending {
    /// Of the last call.
    place: Place,
    /// The live bytes at which half of the cache is in use again.
    goal: usize,
    /// Moves on whenever a tick sees the goal met.
    deadline: Instant,
}

impl Trims {
    pub fn new(pool: Pool, look: impl FnMut() -> Option<Neighbour> + Send + 'static) -> Self {
        let (evidence, pending, put_off, released, allocations) = Default::default();
        let (look, last_active) = (Box::new(look), Instant::now());
        Self { pool, look, evidence, pending, put_off, released, allocations, last_active }
    }

    pub fn put_off(&self) -> u64 {
        self.put_off
    }

    pub fn request(&mut self, place: Place, usage: &Usage, now: Instant) -> vmpool::Result<()> {
        // The look may trim, and what that releases counts for this call.
        let released_before = self.released;
        let is_alone = self.look_around() != Some(Neighbour::Process);
        let held = self.pool.stats().held;
        let growth = held + self.released;
        self.evidence.close_undone(growth);
        self.last_active = now;
        if is_alone && self.evidence.is_needless(place) {
            let deadline = self.pending.as_ref().map_or(now + REUSE, |it| it.deadline);
            self.pending = Some(Pending { place, goal: usage.bytes().midpoint(held), deadline });
            self.evidence.pass(place);
            self.put_off += 1;
            return Ok(());
        }
        self.trim()?;
        if is_alone {
            self.evidence.open_trial(place, self.released - released_before, growth, now + REUSE);
        } else {
            self.evidence.fail(place);
        }
        Ok(())
    }

    /// Somebody is about to see what the last calls have released, so they were not needless.
    pub fn notice(&mut self) {
        self.evidence.fail_trials();
        self.pending.as_ref().inspect(|pending| self.evidence.fail(pending.place));
        self.complete();
    }

    /// Completes the pending trim for a reason that says nothing against its place.
    pub fn supersede(&mut self) {
        if self.is_watching() {
            self.look_around();
            self.evidence.close_undone(self.growth());
            self.complete();
        }
    }

    /// Looks at the pool between calls, and says whether to look again.
    pub fn tick(&mut self, usage: &Usage, now: Instant) -> bool {
        if !self.is_watching() {
            return false;
        }
        self.look_around();
        let allocations = usage.allocations();
        if std::mem::replace(&mut self.allocations, allocations) != allocations {
            self.last_active = now;
        }
        if now >= self.last_active + IDLE {
            self.evidence.close_all(self.growth());
            self.complete_unless_in_use();
        } else if self.evidence.has_trials() {
            self.evidence.close_overdue(self.growth(), now);
        }
        match &mut self.pending {
            Some(pending) if usage.bytes() > pending.goal => pending.deadline = now + REUSE,
            Some(pending) if pending.deadline <= now => self.complete(),
            _ => {}
        }
        self.is_watching()
    }

    fn is_watching(&self) -> bool {
        self.pending.is_some() || self.evidence.has_trials()
    }

    fn growth(&self) -> usize {
        self.pool.stats().held + self.released
    }

    fn look_around(&mut self) -> Option<Neighbour> {
        let neighbour = (self.look)()?;
        if let (Neighbour::Library, Some(pending)) = (neighbour, &self.pending) {
            self.evidence.catch_out(pending.place);
        }
        self.notice();
        Some(neighbour)
    }

    fn trim(&mut self) -> vmpool::Result<()> {
        self.pending = None;
        self.pool.trim().map(|released| self.released += released)
    }

    /// The trim also waits for work that was queued after the call, which a real one would not have.
    /// That work may in turn be waiting for this thread, so the trim has a thread of its own.
    fn complete(&mut self) {
        if self.pending.take().is_some() {
            // The call that asked for it has returned, and the pool tries a failed release again.
            let pool = self.pool.clone();
            let trim = move || pool.trim().unwrap_or(0);
            self.released += run_within(LONGEST_WAIT, trim).unwrap_or(0);
        }
    }

    /// A program that only waits for a long step to finish on the GPU is not idle. Queued work
    /// still uses its cache then, so a trim that does not wait leaves that alone.
    fn complete_unless_in_use(&mut self) {
        if self.pending.is_some() {
            self.released += self.pool.try_trim().unwrap_or(0);
            let stats = self.pool.stats();
            if stats.cached + stats.waiting < self.pool.granule() {
                self.notice();
            }
        }
    }
}
