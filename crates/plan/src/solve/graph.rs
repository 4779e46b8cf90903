//! Plans for task graphs: which buffers conflict, and first fit over those conflicts.

use std::ops::Range;
use std::time::Duration;

use fixedbitset::FixedBitSet;

use super::deadline::Deadline;
use super::item::{Item, Solution, peak};
use super::reorder::{FirstFit, Reorder};
use super::{antichain, portfolio, timeline};
use crate::input::{Shape, Task};

/// `users` holds each buffer's tasks in rising order.
pub(crate) fn graph(
    shapes: &[Shape],
    tasks: &[Task],
    users: &[Vec<usize>],
    limit: Duration,
) -> Solution {
    let deadline = Deadline::after(limit);
    let earlier = earlier_buffers(tasks, users);
    if let Some(steps) = as_steps(&earlier) {
        return portfolio::solve(shapes, &steps, deadline);
    }
    let tasks_spanned = |id: usize| users[id][0] as u64..users[id][users[id].len() - 1] as u64 + 1;
    let items = timeline::unsorted_items(shapes, tasks_spanned);
    let mut reorder = Reorder::new(Conflicts::new(&earlier));
    let deadline = deadline.less_time_to_check();
    let first = reorder.round(&items, 0, Deadline::after(Duration::MAX));
    let mut best = first.expect("the first round has no deadline").to_vec();

    let sizes: Vec<u64> = shapes.iter().map(|shape| shape.size).collect();
    let lower_bound_bytes = antichain::heaviest(&sizes, &earlier, deadline)
        .unwrap_or_else(|| heaviest_task(shapes, users, tasks.len()));
    while peak(&items, &best) > lower_bound_bytes
        && !reorder.is_stale()
        && let Some(found) = reorder.round(&items, lower_bound_bytes, deadline)
    {
        if peak(&items, found) < peak(&items, &best) {
            best = found.to_vec();
        }
    }
    let mut offsets = vec![0; shapes.len()];
    items.iter().zip(best).for_each(|(item, offset)| offsets[item.id] = offset);
    Solution { offsets, lower_bound_bytes }
}

/// The bound for when there is no time: the most bytes that one task uses.
fn heaviest_task(shapes: &[Shape], users: &[Vec<usize>], tasks: usize) -> u64 {
    let mut bytes = vec![0; tasks];
    for (shape, users) in shapes.iter().zip(users) {
        users.chunk_by(usize::eq).for_each(|same_task| bytes[same_task[0]] += shape.size);
    }
    bytes.into_iter().max().unwrap_or(0)
}

/// For each buffer, those that are done before any of its tasks starts.
fn earlier_buffers(tasks: &[Task], users: &[Vec<usize>]) -> Vec<FixedBitSet> {
    let mut descendants = vec![FixedBitSet::with_capacity(tasks.len()); tasks.len()];
    for (index, task) in tasks.iter().enumerate().rev() {
        let (before, rest) = descendants.split_at_mut(index);
        for &parent in &task.after {
            before[parent].insert(index);
            before[parent].union_with(&rest[0]);
        }
    }
    let common_to_users = |by_task: Vec<FixedBitSet>| -> Vec<FixedBitSet> {
        let common = |users: &Vec<usize>| {
            let mut set = by_task[users[0]].clone();
            users[1..].iter().for_each(|&user| set.intersect_with(&by_task[user]));
            set
        };
        users.iter().map(common).collect()
    };
    let tasks_after_buffer = common_to_users(descendants);
    common_to_users(transpose(&tasks_after_buffer, tasks.len()))
}

/// Works on squares of one word's side, which is many times faster than going bit by bit.
fn transpose(rows: &[FixedBitSet], width: usize) -> Vec<FixedBitSet> {
    const SIDE: usize = usize::BITS as usize;
    let mut columns = vec![FixedBitSet::with_capacity(rows.len()); width];
    for (y, rows) in rows.chunks(SIDE).enumerate() {
        for (x, columns) in columns.chunks_mut(SIDE).enumerate() {
            let mut square = [0; SIDE];
            square.iter_mut().zip(rows).for_each(|(word, row)| *word = row.as_slice()[x]);
            // Swap the two off-diagonal quarters, then those of each quarter, and so on.
            let (mut half, mut mask) = (SIDE / 2, usize::MAX >> (SIDE / 2));
            while half > 0 {
                for i in (0..SIDE).filter(|i| i & half == 0) {
                    let differing = ((square[i] >> half) ^ square[i + half]) & mask;
                    square[i] ^= differing << half;
                    square[i + half] ^= differing;
                }
                half /= 2;
                mask ^= mask << half;
            }
            columns
                .iter_mut()
                .zip(square)
                .for_each(|(column, word)| column.as_mut_slice()[y] = word);
        }
    }
    columns
}

/// Lifetimes with exactly these conflicts. They exist if the sets nest, as in a chain of stages.
fn as_steps(earlier: &[FixedBitSet]) -> Option<Vec<Range<u64>>> {
    let mut steps: Vec<_> = earlier.iter().map(|set| set.count_ones(..) as u64..u64::MAX).collect();
    let mut order: Vec<usize> = (0..earlier.len()).collect();
    order.sort_by_key(|&buffer| steps[buffer].start);
    for pair in order.windows(2) {
        let (fewer, more) = (&earlier[pair[0]], &earlier[pair[1]]);
        if !fewer.is_subset(more) {
            return None;
        }
        more.difference(fewer).for_each(|done| steps[done].end = steps[pair[1]].start);
    }
    Some(steps)
}

struct Conflicts {
    /// For each buffer, those that it may share bytes with.
    compatible: Vec<FixedBitSet>,
    /// The start, end and buffer of each placed item, by start.
    placed: Vec<(u64, u64, usize)>,
}

impl Conflicts {
    fn new(earlier: &[FixedBitSet]) -> Self {
        let mut compatible = transpose(earlier, earlier.len());
        compatible.iter_mut().zip(earlier).for_each(|(later, earlier)| later.union_with(earlier));
        Self { compatible, placed: Vec::new() }
    }
}

impl FirstFit for Conflicts {
    fn clear(&mut self) {
        self.placed.clear();
    }

    fn place(&mut self, item: &Item) -> u64 {
        let mut offset = 0;
        for &(start, end, other) in &self.placed {
            if start >= offset + item.footprint {
                break;
            }
            if end > offset && !self.compatible[item.id][other] {
                offset = item.align(end);
            }
        }
        let index = self.placed.partition_point(|&(start, ..)| start <= offset);
        self.placed.insert(index, (offset, offset + item.footprint, item.id));
        offset
    }
}
