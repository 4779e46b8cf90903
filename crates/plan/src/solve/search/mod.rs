//! Backtracking search for a plan within a given capacity, restarted with ever new preferences.
//!
//! Any plan can be pushed down until each buffer rests on another or on the floor. So the search
//! builds from the bottom: it takes a buffer that nothing could still go beneath, and either places
//! it there or rules that it lies higher. A run that starts badly rarely recovers, so runs are
//! short, and what they learn about where the problem is tight steers the later ones.

mod choice;
mod state;

use fastrand::Rng;

use super::deadline::Deadline;
use super::item::Item;
use super::timeline;
use choice::Chooser;
use state::{Mark, State};

/// A step costs time in proportion to the items, so beyond this a single run takes seconds.
const MAX_ITEMS: usize = 8192;
/// Bounds the lists of each item's neighbours and of each section's items.
const MAX_LIST_ENTRIES: usize = 4 << 20;
/// The steps that the shortest runs may take for each item.
const STEPS_PER_ITEM: u64 = 3;

pub(super) enum Outcome {
    /// Offsets within the capacity.
    Fits(Vec<u64>),
    /// No plan fits in this many bytes.
    Exceeds(u64),
    /// The run was cut short.
    Unknown,
}

/// What to do about the decisions between a dead end and its cause.
#[derive(Clone, Copy, PartialEq)]
enum Retreat {
    /// Skip them. Much faster, but causes are estimated, so a plan may be missed.
    Jump,
    /// Try the other side of each.
    Step,
}

/// A decision to place `item` at `offset`.
struct Decision {
    item: usize,
    offset: u64,
    before: Mark,
    /// Why placing it there failed, once the search has gone on to rule that it lies higher.
    refutation: Option<Vec<(usize, u64)>>,
}

pub(super) struct Search {
    state: State,
    chooser: Chooser,
    rng: Rng,
    runs: u64,
    steps: u64,
}

impl Search {
    /// `None` if the sorted `items` are too many, or too many are live together.
    pub fn new(items: &[Item]) -> Option<Self> {
        if items.len() > MAX_ITEMS {
            return None;
        }
        let entries = |(i, item): (usize, &Item)| {
            item.span().len() + items[i..].partition_point(|later| later.start < item.end)
        };
        (items.iter().enumerate().map(entries).sum::<usize>() <= MAX_LIST_ENTRIES).then(|| Self {
            state: State::new(items),
            chooser: Chooser::new(items, &timeline::loads(items, |item| item.footprint)),
            rng: Rng::with_seed(0),
            runs: 0,
            steps: 0,
        })
    }

    /// The steps of all runs so far.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// One run, for a peak of at least `goal` and below `best`.
    ///
    /// Every other run goes straight for the goal: with no bytes to waste, wrong turns show early,
    /// so it is often easier to reach than a peak a little above it.
    pub fn run(&mut self, goal: u64, best: u64, deadline: Deadline) -> Outcome {
        self.runs += 1;
        let gain = self.rng.u64(..best - goal) >> self.rng.u32(..5);
        let capacity = if self.runs % 2 == 1 { goal } else { best - 1 - gain };
        let budget = luby(self.runs.div_ceil(2)) * STEPS_PER_ITEM * self.state.items.len() as u64;
        self.chooser.reshuffle(&self.state.items, &mut self.rng);
        match self.descend(capacity, budget, Retreat::Jump, deadline) {
            Outcome::Exceeds(_) => self.descend(capacity, budget, Retreat::Step, deadline),
            outcome => outcome,
        }
    }

    fn descend(&mut self, capacity: u64, budget: u64, how: Retreat, deadline: Deadline) -> Outcome {
        self.state.reset(capacity);
        let mut offsets = vec![0; self.state.items.len()];
        let mut path = Vec::new();
        let mut alive = Ok(());
        for step in 0..budget {
            self.steps += 1;
            if step % 16 == 0 && deadline.passed() {
                break;
            }
            alive = match alive {
                Ok(()) => {
                    let Some(item) = self.chooser.next(&self.state) else {
                        return Outcome::Fits(offsets);
                    };
                    let offset = self.state.least(item);
                    offsets[item] = offset;
                    path.push(Decision {
                        item,
                        offset,
                        before: self.state.mark(),
                        refutation: None,
                    });
                    self.state.place(item)
                }
                Err(dead_end) => {
                    self.chooser.learn(dead_end, &self.state);
                    let Some(item) = self.retreat(&mut path, how) else {
                        return Outcome::Exceeds(capacity);
                    };
                    self.state.lift(item)
                }
            };
        }
        Outcome::Unknown
    }

    /// Undoes decisions up to one whose other side is worth trying, and returns its item.
    fn retreat(&mut self, path: &mut Vec<Decision>, how: Retreat) -> Option<usize> {
        loop {
            let decision = path.last_mut()?;
            let to_blame = self.state.undo(decision.before) || how == Retreat::Step;
            match decision.refutation.take() {
                None if to_blame => {
                    self.state.cause[decision.item] = decision.offset;
                    let cause = self.state.cause.iter().copied().enumerate();
                    decision.refutation = Some(cause.filter(|&(_, bound)| bound > 0).collect());
                    return Some(decision.item);
                }
                Some(refutation) if to_blame => {
                    for (item, bound) in refutation {
                        self.state.cause[item] = self.state.cause[item].max(bound);
                    }
                }
                _ => {}
            }
            path.pop();
        }
    }
}

/// 1, 1, 2, 1, 1, 2, 4, ...: run lengths that spend equal time on each scale. `index` starts at 1.
fn luby(mut index: u64) -> u64 {
    while !(index + 1).is_power_of_two() {
        index -= (1 << index.ilog2()) - 1;
    }
    index.div_ceil(2)
}
