//! How the last calls from each place have turned out.
//!
//! Each real trim opens a *trial*. It passes if the pool soon takes half of that memory again, and
//! fails if it does not, or if anybody else allocates or reads a figure first. It stays open until
//! the next call at least, so that it also sees a hand-over that follows some regrowth.

use std::time::Instant;

use rustc_hash::FxHashMap;

/// A hash of a call stack.
pub(super) type Place = u64;

/// How many needless calls in a row prove a place.
const PROOF: u32 = 2;
/// A place that hands over every so many calls, up to this many, is caught out only once. Allowing
/// for rarer ones would cost too many real trims after a false alarm, such as a kernel's loading.
const LONGEST_PROOF: u32 = 16;
/// With more, all are forgotten, which costs each only its proof.
pub(super) const MAX_PLACES: usize = 4096;

#[derive(Default)]
pub(super) struct Evidence {
    records: FxHashMap<Place, Record>,
    trials: Vec<Trial>,
}

struct Record {
    /// Needless calls in a row.
    streak: u32,
    proof: u32,
}

struct Trial {
    place: Place,
    /// The pool's growth at which it is undone. `None` if it released nothing: such a call can
    /// fail like any other, but proves nothing.
    goal: Option<usize>,
    deadline: Instant,
}

impl Trial {
    fn is_undone(&self, growth: usize) -> bool {
        self.goal.is_none_or(|goal| growth >= goal)
    }
}

impl Evidence {
    pub fn is_needless(&self, place: Place) -> bool {
        self.records.get(&place).is_some_and(|record| record.streak >= record.proof)
            && self.trials.iter().all(|trial| trial.place != place)
    }

    pub fn has_trials(&self) -> bool {
        !self.trials.is_empty()
    }

    /// `growth` is what the pool holds plus all that trims have released, so no trim changes it.
    pub fn open_trial(&mut self, place: Place, released: usize, growth: usize, deadline: Instant) {
        let goal = (released > 0).then_some(growth + released / 2);
        self.trials.push(Trial { place, goal, deadline });
    }

    pub fn close_undone(&mut self, growth: usize) {
        self.close(growth, |trial| trial.is_undone(growth));
    }

    pub fn close_overdue(&mut self, growth: usize, now: Instant) {
        self.close(growth, |trial| trial.deadline <= now);
    }

    pub fn close_all(&mut self, growth: usize) {
        self.close(growth, |_| true);
    }

    pub fn fail_trials(&mut self) {
        std::mem::take(&mut self.trials).iter().for_each(|trial| self.fail(trial.place));
    }

    /// Counts a call that was undone, or put off.
    pub fn pass(&mut self, place: Place) {
        if self.records.len() == MAX_PLACES && !self.records.contains_key(&place) {
            self.records.clear();
        }
        let record = self.records.entry(place).or_insert(Record { streak: 0, proof: PROOF });
        record.streak = record.streak.saturating_add(1);
    }

    pub fn fail(&mut self, place: Place) {
        self.records.entry(place).and_modify(|record| record.streak = 0);
    }

    /// Notes that a call was put off and another library then allocated, which nothing could warn
    /// of. The next proof must be too long to fit between two such hand-overs.
    pub fn catch_out(&mut self, place: Place) {
        self.records.entry(place).and_modify(|record| {
            let proof = if record.streak <= LONGEST_PROOF { record.streak } else { PROOF };
            *record = Record { streak: 0, proof: proof.max(PROOF) };
        });
    }

    fn close(&mut self, growth: usize, is_due: impl Fn(&Trial) -> bool) {
        let due: Vec<_> = self.trials.extract_if(.., |trial| is_due(trial)).collect();
        for trial in due {
            match trial.goal {
                Some(goal) if growth >= goal => self.pass(trial.place),
                Some(_) => self.fail(trial.place),
                None => {}
            }
        }
    }
}
