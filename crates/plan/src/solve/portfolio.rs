//! Shares the time among a problem's parts and the methods that improve them.
//!
//! Only the highest part sets the peak, so each turn goes to that one. Turns are counted in work,
//! not in time: a run that ends before its deadline gives the same plan every time.

use std::collections::BinaryHeap;
use std::ops::Range;

use super::deadline::Deadline;
use super::item::{Item, Solution, peak};
use super::occupancy::Occupancy;
use super::reorder::Reorder;
use super::search::{Outcome, Search};
use super::{sweep, timeline};
use crate::input::Shape;

/// Search steps for each round of first fit. Both cost time in proportion to the items, and this
/// gives the search most of it.
const STEPS_PER_ROUND: u64 = 1500;

pub(super) fn solve(shapes: &[Shape], steps: &[Range<u64>], deadline: Deadline) -> Solution {
    let items = timeline::items(shapes, steps);
    let lower_bound_bytes =
        timeline::loads(&items, |item| item.size).into_iter().max().unwrap_or(0);
    let mut goal = timeline::lower_bound(&items);
    let mut offsets = vec![0; shapes.len()];
    let mut parts: Vec<_> =
        timeline::split(items, &mut offsets).into_iter().map(Part::new).collect();

    let deadline = deadline.less_time_to_check();
    let mut by_top: BinaryHeap<_> = parts.iter().map(Part::top).zip(0..).collect();
    while let Some((top, index)) = by_top.pop()
        && top > goal
        && !deadline.passed()
    {
        let part: &mut Part = &mut parts[index];
        goal = part.base + part.improve(goal - part.base, deadline);
        by_top.push((part.top(), index));
    }

    for part in parts {
        for (item, offset) in part.items.iter().zip(part.offsets) {
            offsets[item.id] = part.base + offset;
        }
    }
    Solution { offsets, lower_bound_bytes }
}

/// Items that conflict with no others above `base`, and their best plan, counted from there.
struct Part {
    base: u64,
    items: Vec<Item>,
    offsets: Vec<u64>,
    peak: u64,
    methods: Option<Box<Methods>>,
}

struct Methods {
    reorder: Reorder<Occupancy>,
    reorder_rounds: u64,
    /// `None` for a part that is too large to search.
    search: Option<Search>,
}

impl Part {
    fn new((base, items): (u64, Vec<Item>)) -> Self {
        let offsets = sweep::best_fit(&items);
        Self { base, peak: peak(&items, &offsets), items, offsets, methods: None }
    }

    fn top(&self) -> u64 {
        self.base + self.peak
    }

    /// Takes one turn. Returns `goal`, raised if it has turned out to be out of reach.
    fn improve(&mut self, mut goal: u64, deadline: Deadline) -> u64 {
        let items = &self.items;
        let methods = self.methods.get_or_insert_with(|| {
            let reorder = Reorder::new(Occupancy::new(items));
            Box::new(Methods { reorder, reorder_rounds: 0, search: Search::new(items) })
        });
        let Methods { reorder, reorder_rounds, search } = &mut **methods;
        let found = match search {
            Some(search)
                if !reorder.is_opening() && search.steps() < *reorder_rounds * STEPS_PER_ROUND =>
            {
                match search.run(goal, self.peak, deadline) {
                    Outcome::Fits(offsets) => Some(offsets),
                    Outcome::Exceeds(capacity) => {
                        goal = capacity + 1;
                        None
                    }
                    Outcome::Unknown => None,
                }
            }
            None if reorder.is_stale() => {
                goal = self.peak;
                None
            }
            _ => {
                *reorder_rounds += 1;
                reorder.round(items, goal, deadline).map(<[u64]>::to_vec)
            }
        };
        if let Some(offsets) = found.filter(|offsets| peak(items, offsets) < self.peak) {
            self.peak = peak(items, &offsets);
            self.offsets = offsets;
        }
        if self.peak <= goal {
            self.methods = None;
        }
        goal
    }
}
