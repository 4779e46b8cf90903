//! The checker that every plan passes. It shares no code with the solver.
//!
//! It hands the bytes from buffer to buffer in the order of their first use, and requires that each
//! earlier owner is done by then. "Done before" is transitive, so the last owner of a byte answers
//! for all the others.

use std::collections::BTreeMap;
use std::ops::Range;

use fixedbitset::FixedBitSet;

use crate::PlanError;
use crate::input::{BufferId, Shape, Task};

pub(super) fn lifetimes(
    shapes: &[Shape],
    steps: &[Range<u64>],
    offsets: &[u64],
) -> Result<u64, PlanError> {
    hand_over(shapes, offsets, |b| steps[b].start, |old, new| steps[old].end <= steps[new].start)
}

pub(super) fn graph(
    shapes: &[Shape],
    tasks: &[Task],
    users: &[Vec<usize>],
    offsets: &[u64],
) -> Result<u64, PlanError> {
    let mut ancestors: Vec<FixedBitSet> = Vec::with_capacity(tasks.len());
    for task in tasks {
        let mut set = FixedBitSet::with_capacity(tasks.len());
        for &parent in &task.after {
            set.insert(parent);
            set.union_with(&ancestors[parent]);
        }
        ancestors.push(set);
    }
    let ended_before_use = |users: &Vec<usize>| {
        let mut set = ancestors[users[0]].clone();
        users.iter().for_each(|&user| set.intersect_with(&ancestors[user]));
        set
    };
    let ended: Vec<_> = users.iter().map(ended_before_use).collect();
    let done_before = |old: usize, new: usize| users[old].iter().all(|&user| ended[new][user]);
    hand_over(shapes, offsets, |b| users[b][0] as u64, done_before)
}

/// Returns the peak.
fn hand_over(
    shapes: &[Shape],
    offsets: &[u64],
    first_use: impl Fn(usize) -> u64,
    done_before: impl Fn(usize, usize) -> bool,
) -> Result<u64, PlanError> {
    if offsets.len() != shapes.len() {
        return Err(PlanError::OffsetCount { offsets: offsets.len(), buffers: shapes.len() });
    }
    let mut order: Vec<usize> = (0..shapes.len()).collect();
    order.sort_by_key(|&buffer| first_use(buffer));

    // Disjoint runs of bytes: start -> (end, last owner).
    let mut runs = BTreeMap::<u64, (u64, usize)>::new();
    let mut peak = 0;
    for new in order {
        let start = offsets[new];
        let end = match start.checked_add(shapes[new].size) {
            Some(end) if start.is_multiple_of(shapes[new].alignment) => end,
            _ => return Err(PlanError::BadOffset(BufferId(new))),
        };
        peak = peak.max(end);
        if start == end {
            continue;
        }
        while let Some((&from, &(to, old))) = runs.range(..end).next_back()
            && to > start
        {
            if !done_before(old, new) {
                return Err(PlanError::Overlap(BufferId(old), BufferId(new)));
            }
            runs.remove(&from);
            if from < start {
                runs.insert(from, (start, old));
            }
            if to > end {
                runs.insert(end, (to, old));
            }
        }
        runs.insert(start, (end, new));
    }
    Ok(peak)
}
