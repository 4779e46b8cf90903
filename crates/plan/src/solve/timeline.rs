//! Reduces steps to sections, and cuts a problem into parts that can be solved one by one.
//!
//! A section is a largest set of buffers that are live together. Two buffers conflict exactly if
//! they share a section, and there are no more sections than buffers.

use std::ops::Range;

use super::item::Item;
use crate::input::Shape;

/// The buffers that have bytes, sorted by their first section.
pub(super) fn items(shapes: &[Shape], steps: &[Range<u64>]) -> Vec<Item> {
    let mut items = unsorted_items(shapes, |id| steps[id].clone());
    items.sort_by_key(|item| item.start);
    renumber(&mut items);
    items
}

/// The buffers that have bytes, in the caller's order, with steps for sections.
pub(super) fn unsorted_items(shapes: &[Shape], steps: impl Fn(usize) -> Range<u64>) -> Vec<Item> {
    let solid = || shapes.iter().enumerate().filter(|(_, shape)| shape.size > 0);
    let grain = solid().fold(0, |grain, (_, shape)| gcd(grain, shape.alignment));
    let item = |(id, &Shape { size, alignment }): (usize, &Shape)| {
        let (start, end) = (steps(id).start as usize, steps(id).end as usize);
        Item { id, start, end, size, footprint: size.next_multiple_of(grain), alignment }
    };
    solid().map(item).collect()
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// Numbers the sections of sorted items from zero. One closes at the first end after a start.
fn renumber(items: &mut [Item]) {
    let mut ends: Vec<_> = items.iter().map(|item| item.end).zip(0..).collect();
    ends.sort_unstable();
    let (mut started, mut section) = (0, 0);
    for (end, ending) in ends {
        let before = started;
        while started < items.len() && items[started].start < end {
            items[started].start = section;
            started += 1;
        }
        section += usize::from(started > before);
        items[ending].end = section;
    }
}

pub(super) fn sections(items: &[Item]) -> usize {
    items.iter().map(|item| item.end).max().unwrap_or(0)
}

/// For each section, the sum of `weight` over its items.
pub(super) fn loads(items: &[Item], weight: impl Fn(&Item) -> u64) -> Vec<u64> {
    let mut loads = vec![0u64; sections(items) + 1];
    for item in items {
        loads[item.start] = loads[item.start].wrapping_add(weight(item));
        loads[item.end] = loads[item.end].wrapping_sub(weight(item));
    }
    loads.pop();
    for section in 1..loads.len() {
        loads[section] = loads[section].wrapping_add(loads[section - 1]);
    }
    loads
}

/// For each section, the most padding that one of its sorted items has. The topmost needs none.
pub(super) fn spare_padding(items: &[Item]) -> Vec<u64> {
    let mut live = std::collections::BinaryHeap::new();
    let mut waiting = items.iter().peekable();
    let spare = |section| {
        while let Some(item) = waiting.next_if(|item| item.start <= section) {
            live.push((item.footprint - item.size, item.end));
        }
        while live.peek().is_some_and(|&(_, end)| end <= section) {
            live.pop();
        }
        live.peek().map_or(0, |&(padding, _)| padding)
    };
    (0..sections(items)).map(spare).collect()
}

/// A peak that no plan for these sorted items can beat.
pub(super) fn lower_bound(items: &[Item]) -> u64 {
    let loads = loads(items, |item| item.footprint);
    loads.iter().zip(spare_padding(items)).map(|(load, spare)| load - spare).max().unwrap_or(0)
}

/// Cuts sorted items into independent parts, each with the offset at which it starts.
///
/// A buffer that is live throughout a part loses nothing at its bottom, and without it the part may
/// fall into pieces again. Such buffers get their final `offsets` here.
pub(super) fn split(items: Vec<Item>, offsets: &mut [u64]) -> Vec<(u64, Vec<Item>)> {
    // Deeply nested lifetimes would take a pass for each level.
    let mut visits_left = 4 * items.len() + 100_000;
    let mut parts = Vec::new();
    let mut pending = vec![(0, items)];
    while let Some((base, items)) = pending.pop() {
        let mut reach = 0;
        let connected = items.chunk_by(|left, right| {
            reach = reach.max(left.end);
            right.start < reach
        });
        for piece in connected {
            let mut piece = piece.to_vec();
            renumber(&mut piece);
            visits_left = visits_left.saturating_sub(piece.len());
            let top = if visits_left > 0 { peel(&mut piece, base, offsets) } else { base };
            if top > base { pending.push((top, piece)) } else { parts.push((base, piece)) }
        }
    }
    parts
}

/// Stacks on `base` the items that span all others and upset no alignment. Returns their top.
fn peel(items: &mut Vec<Item>, base: u64, offsets: &mut [u64]) -> u64 {
    let whole = 0..sections(items);
    let lcm = |a: u64, item: &Item| (a / gcd(a, item.alignment)).checked_mul(item.alignment);
    let Some(period) = items.iter().try_fold(1, lcm) else { return base };
    let mut top = base;
    for item in items.extract_if(.., |it| it.span() == whole && it.size.is_multiple_of(period)) {
        offsets[item.id] = top;
        top += item.size;
    }
    top
}
