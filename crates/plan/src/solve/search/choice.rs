//! Which item the search decides on next. This sets how soon a plan is found, never its validity.

use fastrand::Rng;

use super::super::item::Item;
use super::state::{DeadEnd, State};

/// How much of what it has learnt each run hands to the next.
const MEMORY: f32 = 0.7;

/// Where the next item is taken from.
#[derive(Clone, Copy)]
enum Focus {
    /// Anywhere on the lowest floor.
    LowestFloor,
    /// The section of the lowest floor with the fewest options for each of its past overflows.
    LowestSection,
    /// The section that has overflowed most, on any floor.
    WorstSection,
}

pub(super) struct Chooser {
    /// For each item, the load of its fullest section as a share of the fullest of all.
    pressure: Vec<f32>,
    /// For each section, its recent overflows.
    overflows: Vec<f32>,
    /// For each item, the recent overflows that it was left over in.
    blame: Vec<f32>,

    focus: Focus,
    /// For each item, how much this run likes to place it early.
    liking: Vec<f32>,
    /// How much this run likes an item to line up with what is beside it.
    snugness: f32,

    /// Scratch: the items that nothing can go beneath.
    ready: Vec<usize>,
    /// Scratch: for each section, where its stretch of equal floors ends.
    level_until: Vec<usize>,
    /// Scratch: the ready items in each section, as the difference from the one before.
    deltas: Vec<i32>,
}

impl Chooser {
    pub fn new(items: &[Item], loads: &[u64]) -> Self {
        let fullest = |loads: &[u64]| loads.iter().copied().max().unwrap_or(1) as f32;
        let peak = fullest(loads);
        Self {
            pressure: items.iter().map(|item| fullest(&loads[item.span()]) / peak).collect(),
            overflows: vec![1.0; loads.len()],
            blame: vec![0.0; items.len()],
            focus: Focus::LowestFloor,
            liking: vec![0.0; items.len()],
            snugness: 0.0,
            ready: Vec::new(),
            level_until: vec![0; loads.len()],
            deltas: vec![0; loads.len() + 1],
        }
    }

    /// Draws new preferences. No one mix of them suits every problem.
    pub fn reshuffle(&mut self, items: &[Item], rng: &mut Rng) {
        self.focus = match rng.u8(..8) {
            0 => Focus::WorstSection,
            1..4 => Focus::LowestSection,
            _ => Focus::LowestFloor,
        };
        self.snugness = (7.0 * rng.f32() - 2.0).exp2();
        let [length, size, blame, noise] = [1.0, 1.0, 1.5, 0.5].map(|most| most * rng.f32());
        let pressure = if rng.bool() { 50.0 * rng.f32() } else { 0.0 };
        let mean_blame = self.blame.iter().sum::<f32>() / items.len() as f32 + f32::EPSILON;
        for (i, item) in items.iter().enumerate() {
            self.liking[i] = length * (item.span().len() as f32).ln()
                + size * (item.size as f32).ln()
                + pressure * self.pressure[i]
                + blame * (0.1 + self.blame[i] / mean_blame).ln()
                + noise * rng.f32();
        }
        self.overflows.iter_mut().for_each(|count| *count = *count * MEMORY + 0.01);
        self.blame.iter_mut().for_each(|count| *count *= MEMORY);
    }

    pub fn learn(&mut self, dead_end: DeadEnd, state: &State) {
        if let DeadEnd::Overflow(section) = dead_end {
            self.overflows[section] += 1.0;
            let blamed = state.unplaced_in(section).filter(|&item| state.cause[item] > 0);
            blamed.for_each(|item| self.blame[item] += 1.0);
        }
    }

    /// `None` once every item is placed: the lowest supported item is always ready.
    pub fn next(&mut self, state: &State) -> Option<usize> {
        self.find_ready(state);
        let section = self.section(state)?;
        let floor = state.floors[section].height;
        let in_focus = self.ready.iter().filter(|&&i| match self.focus {
            Focus::LowestFloor => state.least(i) == floor,
            _ => state.items[i].span().contains(&section),
        });
        let appeal = |i: usize| {
            let item = &state.items[i];
            let fit = |beside: usize| match state.floors.get(beside) {
                Some(beside) if beside.height == floor + item.footprint => 2.0,
                Some(beside) if beside.height <= floor => 0.0,
                _ => 1.0,
            };
            self.liking[i] + self.snugness * (fit(item.start.wrapping_sub(1)) + fit(item.end))
        };
        in_focus.map(|&i| (appeal(i), i)).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, i)| i)
    }

    fn find_ready(&mut self, state: &State) {
        let mut end = 0;
        for level in state.floors.chunk_by(|a, b| a.height == b.height) {
            end += level.len();
            self.level_until[end - level.len()..end].fill(end);
        }
        self.ready.clear();
        self.deltas.fill(0);
        for (i, item) in state.items.iter().enumerate() {
            if state.least(i) == state.floors[item.start].height
                && state.is_supported(i)
                && self.level_until[item.start] >= item.end
            {
                self.ready.push(i);
                self.deltas[item.start] += 1;
                self.deltas[item.end] -= 1;
            }
        }
    }

    /// The most urgent section among those with a ready item.
    fn section(&self, state: &State) -> Option<usize> {
        let mut ready = 0;
        let mut best = None;
        for (section, floor) in state.floors.iter().enumerate() {
            ready += self.deltas[section];
            if ready == 0 {
                continue;
            }
            let rank = match self.focus {
                Focus::LowestFloor => (floor.height, 0.0),
                Focus::LowestSection => {
                    let options = ready + i32::from(state.has_slack(section));
                    (floor.height, options as f32 / self.overflows[section])
                }
                Focus::WorstSection => (0, -self.overflows[section]),
            };
            if best.is_none_or(|(best_rank, _)| rank < best_rank) {
                best = Some((rank, section));
            }
        }
        best.map(|(_, section)| section)
    }
}
