//! Plans for task graphs: which buffers conflict, and first fit over those conflicts.

use std::ops::Range;
use std::time::Duration;

use fixedbitset::FixedBitSet;

use super::reorder::{FirstFit, Reorder};
use super::{Deadline, Item, Shape, Solution, antichain, peak, portfolio, timeline};
use crate::plan::problem::Task;

/// `users` holds each buffer's tasks in rising order.
pub(in crate::plan) fn graph(
    shapes: &[Shape],
    tasks: &[Task],
    users: &[Vec<usize>],
    limit: Duration,
) -> Solution {
    let deadline = Deadline::after(limit);
    let earlier = earlier_buffers(tasks, users, deadline.halfway());
    if let Some(steps) = earlier.as_deref().and_then(as_steps) {
        return portfolio::solve(shapes, &steps, deadline);
    }
    let deadline = deadline.less_time_to_check();

    let tasks_spanned = |id: usize| users[id][0] as u64..users[id][users[id].len() - 1] as u64 + 1;
    let items = timeline::unsorted_items(shapes, tasks_spanned);
    let mut best = stack(&items);
    let mut lower_bound_bytes = heaviest_task(shapes, users, tasks.len());
    if let Some(earlier) = earlier
        && let Some(conflicts) = Conflicts::new(&earlier, deadline)
    {
        let sizes: Vec<u64> = shapes.iter().map(|shape| shape.size).collect();
        let exact = antichain::heaviest(&sizes, &earlier, deadline.halfway());
        lower_bound_bytes = exact.unwrap_or(lower_bound_bytes);
        let mut reorder = Reorder::new(conflicts);
        while peak(&items, &best) > lower_bound_bytes
            && !reorder.is_stale()
            && let Some(found) = reorder.round(&items, lower_bound_bytes, deadline)
        {
            if peak(&items, found) < peak(&items, &best) {
                best = found.to_vec();
            }
        }
    }
    let mut offsets = vec![0; shapes.len()];
    items.iter().zip(best).for_each(|(item, offset)| offsets[item.id] = offset);
    Solution { offsets, lower_bound_bytes }
}

/// The plan for when there is no time: nothing shares bytes.
fn stack(items: &[Item]) -> Vec<u64> {
    let mut top = 0;
    let place = |item: &Item| {
        top = item.align(top) + item.size;
        top - item.size
    };
    items.iter().map(place).collect()
}

/// The bound for when there is no time: the most bytes that one task uses.
fn heaviest_task(shapes: &[Shape], users: &[Vec<usize>], tasks: usize) -> u64 {
    let mut bytes = vec![0; tasks];
    for (shape, users) in shapes.iter().zip(users) {
        users.chunk_by(usize::eq).for_each(|same_task| bytes[same_task[0]] += shape.size);
    }
    bytes.into_iter().max().unwrap_or(0)
}

/// For each buffer, those that are done before any of its tasks starts. `None` if time runs out.
fn earlier_buffers(
    tasks: &[Task],
    users: &[Vec<usize>],
    deadline: Deadline,
) -> Option<Vec<FixedBitSet>> {
    let mut descendants = vec![FixedBitSet::with_capacity(tasks.len()); tasks.len()];
    for (index, task) in tasks.iter().enumerate().rev() {
        deadline.remains()?;
        let (before, rest) = descendants.split_at_mut(index);
        for &parent in &task.after {
            before[parent].insert(index);
            before[parent].union_with(&rest[0]);
        }
    }
    let common_to_users = |by_task: &[FixedBitSet]| -> Option<Vec<FixedBitSet>> {
        let common = |users: &Vec<usize>| {
            let mut set = by_task[users[0]].clone();
            users[1..].iter().for_each(|&user| set.intersect_with(&by_task[user]));
            deadline.remains().map(|()| set)
        };
        users.iter().map(common).collect()
    };
    let tasks_after_buffer = common_to_users(&descendants)?;
    drop(descendants);
    common_to_users(&transpose(&tasks_after_buffer, tasks.len(), deadline)?)
}

fn transpose(rows: &[FixedBitSet], width: usize, deadline: Deadline) -> Option<Vec<FixedBitSet>> {
    let mut columns = vec![FixedBitSet::with_capacity(rows.len()); width];
    for (index, row) in rows.iter().enumerate() {
        deadline.remains()?;
        row.ones().for_each(|column| columns[column].insert(index));
    }
    Some(columns)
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
    fn new(earlier: &[FixedBitSet], deadline: Deadline) -> Option<Self> {
        let mut compatible = transpose(earlier, earlier.len(), deadline)?;
        compatible.iter_mut().zip(earlier).for_each(|(later, earlier)| later.union_with(earlier));
        Some(Self { compatible, placed: Vec::new() })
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
