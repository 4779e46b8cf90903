//! A partial plan: how low each unplaced item can still go, and whether the rest can still fit.

use super::super::item::Item;
use super::super::timeline;

/// The height of an item that has its offset, and the floor of a section with no item left.
pub(super) const PLACED: u64 = 1 << 63;

#[derive(Clone, Copy, Default)]
struct Height {
    /// Where the item would rest on those placed so far.
    resting: u64,
    /// The least offset that it can have. Above `resting`, it waits for an item to rest on.
    least: u64,
}

/// The least offset among a section's unplaced items, and an item that has it.
#[derive(Clone, Copy)]
pub(super) struct Floor {
    pub height: u64,
    item: u32,
}

/// A state to return to.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    heights: usize,
    floors: usize,
}

/// Why a partial plan cannot be completed. [`State::cause`] has the details.
#[derive(Clone, Copy)]
pub(super) enum DeadEnd {
    /// What remains of this section does not fit under the capacity.
    Overflow(usize),
    /// An item has nothing to rest on.
    Unsupported,
}

pub(super) struct State {
    pub items: Vec<Item>,
    /// For each item, those that it shares a section with.
    neighbours: Vec<Vec<u32>>,
    /// For each section, its items.
    members: Vec<Vec<u32>>,
    spare_padding: Vec<u64>,

    capacity: u64,
    heights: Vec<Height>,
    pub floors: Vec<Floor>,
    /// For each section, the footprints of its unplaced items.
    loads: Vec<u64>,
    old_heights: Vec<(usize, Height)>,
    old_floors: Vec<(usize, Floor)>,

    /// The last dead end arises whenever each item lies at least this high.
    pub cause: Vec<u64>,
    /// Scratch: the items that wait for support.
    waiting: Vec<usize>,
    /// Scratch: a sum for each section, as its difference from the one before.
    deltas: Vec<i64>,
}

impl State {
    pub fn new(items: &[Item]) -> Self {
        let sections = timeline::sections(items);
        let mut neighbours = vec![Vec::new(); items.len()];
        let mut members = vec![Vec::new(); sections];
        for (i, item) in items.iter().enumerate() {
            for later in (i + 1..items.len()).take_while(|&later| items[later].start < item.end) {
                neighbours[i].push(later as u32);
                neighbours[later].push(i as u32);
            }
            members[item.span()].iter_mut().for_each(|list| list.push(i as u32));
        }
        Self {
            items: items.to_vec(),
            neighbours,
            members,
            spare_padding: timeline::spare_padding(items),
            capacity: 0,
            heights: vec![Height::default(); items.len()],
            floors: Vec::new(),
            loads: Vec::new(),
            old_heights: Vec::new(),
            old_floors: Vec::new(),
            cause: vec![0; items.len()],
            waiting: Vec::new(),
            deltas: vec![0; sections + 1],
        }
    }

    /// Starts again with nothing placed.
    pub fn reset(&mut self, capacity: u64) {
        self.capacity = capacity;
        self.heights.fill(Height::default());
        self.floors = self.members.iter().map(|list| Floor { height: 0, item: list[0] }).collect();
        self.loads = timeline::loads(&self.items, |item| item.footprint);
        self.old_heights.clear();
        self.old_floors.clear();
    }

    pub fn least(&self, item: usize) -> u64 {
        self.heights[item].least
    }

    /// Whether `item` is unplaced, and would rest on something at its least offset.
    pub fn is_supported(&self, item: usize) -> bool {
        let Height { resting, least } = self.heights[item];
        least == resting && least != PLACED
    }

    /// Whether any byte of `section` may still go unused.
    pub fn has_slack(&self, section: usize) -> bool {
        self.floors[section].height + self.loads[section] < self.ceiling(section)
    }

    pub fn unplaced_in(&self, section: usize) -> impl Iterator<Item = usize> {
        let members = self.members[section].iter().map(|&item| item as usize);
        members.filter(|&item| self.least(item) != PLACED)
    }

    pub fn mark(&self) -> Mark {
        Mark { heights: self.old_heights.len(), floors: self.old_floors.len() }
    }

    /// Returns to `mark`, and says whether anything since then is part of the cause.
    pub fn undo(&mut self, mark: Mark) -> bool {
        let mut to_blame = false;
        for (i, old) in self.old_heights.drain(mark.heights..).rev() {
            if self.cause[i] > old.least {
                self.cause[i] = old.least;
                to_blame = true;
            }
            if std::mem::replace(&mut self.heights[i], old).least == PLACED {
                let item = &self.items[i];
                self.loads[item.span()].iter_mut().for_each(|load| *load += item.footprint);
            }
        }
        for (section, old) in self.old_floors.drain(mark.floors..).rev() {
            self.floors[section] = old;
        }
        to_blame
    }

    /// Places an item at its least offset, beneath all of its unplaced neighbours.
    pub fn place(&mut self, i: usize) -> Result<(), DeadEnd> {
        let (item, offset) = (self.items[i], self.least(i));
        if offset + item.size > self.capacity {
            return Err(self.overflow(item.start, 0, self.loads[item.start]));
        }
        let top = offset + item.footprint;
        self.set(i, Height { resting: PLACED, least: PLACED });
        self.loads[item.span()].iter_mut().for_each(|load| *load -= item.footprint);
        for &n in &self.neighbours[i] {
            let (n, old) = (n as usize, self.heights[n as usize]);
            if old.resting < top {
                let resting = self.items[n].align(top);
                // If the two could trade places, the order that was ruled out covers this one.
                let ruled_out = old.least > old.resting && can_trade(&item, &self.items[n]);
                let least = old.least.max(resting + u64::from(ruled_out));
                self.old_heights.push((n, old));
                self.heights[n] = Height { resting, least };
            }
        }
        self.raise_waiting_items()?;
        self.raise_floors()?;
        self.check_room_above(top)
    }

    /// Rules that an item lies above its least offset.
    pub fn lift(&mut self, i: usize) -> Result<(), DeadEnd> {
        self.set(i, Height { least: self.least(i) + 1, ..self.heights[i] });
        self.raise_waiting_items()?;
        self.raise_floors()
    }

    fn set(&mut self, i: usize, height: Height) {
        self.old_heights.push((i, std::mem::replace(&mut self.heights[i], height)));
    }

    /// How high the footprints in `section` may reach.
    fn ceiling(&self, section: usize) -> u64 {
        self.capacity + self.spare_padding[section]
    }

    /// An item that waits for support lies no lower than the lowest top that could give it.
    fn raise_waiting_items(&mut self) -> Result<(), DeadEnd> {
        let mut lowest_top = PLACED;
        self.waiting.clear();
        for (i, (item, height)) in self.items.iter().zip(&self.heights).enumerate() {
            if height.least == height.resting {
                lowest_top = lowest_top.min(height.least + item.footprint);
            } else {
                self.waiting.push(i);
            }
        }
        while let Some(i) = self.waiting.pop() {
            let (item, height) = (self.items[i], self.heights[i]);
            let (mut bottom, mut top) = (PLACED, PLACED);
            for &n in &self.neighbours[i] {
                bottom = bottom.min(self.least(n as usize));
                top = top.min(self.least(n as usize) + self.items[n as usize].footprint);
            }
            let support = top.max(lowest_top);
            // If no neighbour can enter the place that it was denied, it would drop back there.
            let vacated_top = height.resting + item.footprint;
            if support > self.capacity || bottom >= vacated_top {
                self.cause.fill(0);
                self.cause[i] = height.least;
                for n in self.neighbours[i].iter().map(|&n| n as usize) {
                    if self.least(n) != PLACED {
                        self.cause[n] = self.least(n).min(vacated_top);
                    }
                }
                return Err(DeadEnd::Unsupported);
            }
            if item.align(support) > height.least {
                self.set(i, Height { least: item.align(support), ..height });
            }
        }
        Ok(())
    }

    /// Each section's unplaced items must fit between its floor and its ceiling.
    fn raise_floors(&mut self) -> Result<(), DeadEnd> {
        for section in 0..self.floors.len() {
            let old = self.floors[section];
            if self.least(old.item as usize) == old.height {
                continue;
            }
            let floors = self.members[section]
                .iter()
                .map(|&item| Floor { height: self.least(item as usize), item });
            let floor = floors.min_by_key(|floor| floor.height).unwrap_or(old);
            self.old_floors.push((section, old));
            self.floors[section] = floor;
            if floor.height != PLACED && floor.height + self.loads[section] > self.ceiling(section)
            {
                return Err(self.overflow(section, 0, self.loads[section]));
            }
        }
        Ok(())
    }

    /// The items that must lie at or above `level` must fit between there and the ceiling.
    fn check_room_above(&mut self, level: u64) -> Result<(), DeadEnd> {
        self.deltas.fill(0);
        for (item, height) in self.items.iter().zip(&self.heights) {
            let above = (level..PLACED).contains(&height.least);
            let bytes = i64::from(above) * item.footprint as i64;
            self.deltas[item.start] += bytes;
            self.deltas[item.end] -= bytes;
        }
        let mut load = 0u64;
        for section in 0..self.floors.len() {
            load = load.wrapping_add_signed(self.deltas[section]);
            if load > 0 && level + load > self.ceiling(section) {
                return Err(self.overflow(section, level, load));
            }
        }
        Ok(())
    }

    /// Blames the items of `section` at or above `level`, whose footprints add up to `load`.
    fn overflow(&mut self, section: usize, level: u64, load: u64) -> DeadEnd {
        let too_high = (self.ceiling(section) + 1).saturating_sub(load);
        self.cause.fill(0);
        for item in self.members[section].iter().map(|&item| item as usize) {
            if (level..PLACED).contains(&self.least(item)) {
                self.cause[item] = too_high;
            }
        }
        DeadEnd::Overflow(section)
    }
}

/// Whether two items, one directly upon the other, take the same bytes in either order.
fn can_trade(a: &Item, b: &Item) -> bool {
    a.span() == b.span()
        && a.alignment == b.alignment
        && a.size.is_multiple_of(a.alignment)
        && b.size.is_multiple_of(b.alignment)
}
