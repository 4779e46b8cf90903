//! Divides the addresses among their owners, each with a [`RangeList`], and moves ranges between those.
//!
//! A stream's list can be checked out as its local heap, so that its warm blocks need nothing that is shared. Whoever
//! names an owner or a range here must have checked that list in.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::list::{LEFT, NodeId, RIGHT, RangeList, Totals, Use};
use crate::placement::stamp::{Epoch, Owner, Stamp};
use crate::span::Span;

/// It changes when the range goes to another owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RangeId {
    pub owner: Owner,
    pub node: NodeId,
}

/// Part of a free range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub range: RangeId,
    pub span: Span,
}

struct Entry {
    /// `None` while it is checked out.
    list: Option<Box<RangeList>>,
    /// As they were when the list was last here.
    totals: Totals,
    in_slabs: usize,
    is_queued: bool,
    has_changed: bool,
    is_tagged: bool,
}

pub struct Ranges {
    /// By [`Owner::index`].
    entries: Vec<Entry>,
    spare_owners: Vec<Owner>,
    /// The edges to the left and right of each address where two owners meet within a region.
    borders: FxHashMap<usize, [RangeId; 2]>,
    /// The streams that may have free ranges.
    queue: VecDeque<Owner>,
    /// The owners whose lists have changed since the peaks were reset.
    changed: Vec<Owner>,
    granule: usize,
    /// The least vacant bytes that make a top.
    wide: usize,
    taken: usize,
    peak_taken: usize,
    in_slabs: usize,
}

const CHECKED_OUT: &str = "a list is checked in before it is used";

impl Ranges {
    pub fn new(granule: usize, wide: usize) -> Self {
        let (entries, spare_owners, borders, queue, changed) = Default::default();
        let (taken, peak_taken, in_slabs) = (0, 0, 0);
        let mut ranges = Self {
            entries,
            spare_owners,
            borders,
            queue,
            changed,
            granule,
            wide,
            taken,
            peak_taken,
            in_slabs,
        };
        for _ in [Owner::VACANT, Owner::ANYONE, Owner::SLABS] {
            ranges.add_owner();
        }
        ranges
    }

    pub fn add_owner(&mut self) -> Owner {
        self.spare_owners.pop().unwrap_or_else(|| {
            let list = Some(Box::new(RangeList::new(self.granule)));
            let (totals, in_slabs, is_queued, has_changed, is_tagged) = Default::default();
            self.entries.push(Entry { list, totals, in_slabs, is_queued, has_changed, is_tagged });
            Owner(self.entries.len() as u32 - 1)
        })
    }

    /// `owner` has no free range left.
    pub fn remove_owner(&mut self, owner: Owner) {
        self.edit(owner, |list| (list.newest, list.totals.peak) = (0, list.totals.taken));
        self.spare_owners.push(owner);
    }

    pub fn check_out(&mut self, owner: Owner) -> Box<RangeList> {
        let mut list = self.entries[owner.index()].list.take().expect(CHECKED_OUT);
        list.totals.peak = list.totals.taken;
        list
    }

    /// The heap's peak is an estimate if several lists have been out at once.
    pub fn check_in(&mut self, owner: Owner, list: Box<RangeList>) {
        let entry = &mut self.entries[owner.index()];
        let before = entry.totals;
        self.peak_taken = self.peak_taken.max(self.taken - before.taken + list.totals.peak);
        entry.list = Some(list);
        self.edit(owner, |list| list.totals.peak = list.totals.peak.max(before.peak));
    }

    pub fn totals(&self, owner: Owner) -> Totals {
        self.entries[owner.index()].totals
    }

    /// A tagged owner shares no chunk with any other, so that all of its chunks can sleep.
    pub fn set_tagged(&mut self, owner: Owner, is_tagged: bool) {
        self.entries[owner.index()].is_tagged = is_tagged;
    }

    pub fn is_tagged(&self, owner: Owner) -> bool {
        self.entries[owner.index()].is_tagged
    }

    /// The owners whose free ranges `owner` may use as they are, by preference.
    pub fn lists_for(&self, owner: Owner) -> impl Iterator<Item = Owner> + use<> {
        [owner].into_iter().chain((!self.is_tagged(owner)).then_some(Owner::ANYONE))
    }

    /// The free bytes that `owner` could give to another.
    pub fn on_offer(&self, owner: Owner) -> usize {
        let Totals { free, ends, .. } = self.totals(owner);
        if self.is_tagged(owner) { free - ends } else { free }
    }

    pub fn has_free_granule(&self, owner: Owner) -> bool {
        self.totals(owner).free > self.totals(owner).ends
    }

    /// An epoch that covers all of an owner's free ranges, if it has any.
    pub fn newest(&self, owner: Owner) -> Option<Epoch> {
        (self.totals(owner).free > 0).then_some(self.list(owner).newest)
    }

    /// Up to `count` of the streams that have free ranges and `would_give` them. The next call goes
    /// on to others. One that would not is left out until its list changes, or it is [offered](Self::offer).
    pub fn some_donors(&mut self, count: usize, would_give: impl Fn(Owner) -> bool) -> Vec<Owner> {
        let mut found = Vec::new();
        while found.len() < count
            && let Some(owner) = self.queue.pop_front()
        {
            let gives = self.on_offer(owner) > 0 && would_give(owner);
            self.entries[owner.index()].is_queued = gives;
            found.extend(gives.then_some(owner));
        }
        self.queue.extend(&found);
        found
    }

    pub fn offer(&mut self, owner: Owner) {
        self.edit(owner, |_| ());
    }

    /// Adds addresses that never merge with any others.
    pub fn add_region(&mut self, span: Span, stamp: Stamp) -> RangeId {
        let (node, _) = self.edit(stamp.owner, |list| list.insert(span, [None; 2]));
        self.free(RangeId { owner: stamp.owner, node }, stamp)
    }

    /// Forgets a free range if it is the whole of its region, and says whether it was.
    pub fn remove_region(&mut self, range: RangeId) -> bool {
        let span = self.span(range);
        let is_whole = [(LEFT, span.start), (RIGHT, span.end())].iter().all(|(side, at)| {
            self.neighbour(range, *side, range.owner).is_none() && !self.borders.contains_key(at)
        });
        if is_whole {
            let pending = self.take(Piece { range, span }, Use::Pending);
            self.edit(range.owner, |list| list.remove(pending.node));
        }
        is_whole
    }

    /// The vacant ranges that are wide enough to make a top.
    pub fn wide_gaps(&self) -> impl Iterator<Item = Piece> {
        self.at_least(Owner::VACANT, self.wide)
    }

    /// Bytes in blocks, slabs and vectors, now and at most since [`reset_peak`](Self::reset_peak).
    pub fn taken(&self) -> (usize, usize) {
        (self.taken, self.peak_taken)
    }

    pub fn in_slabs(&self) -> usize {
        self.in_slabs
    }

    /// The bytes in an owner's blocks and vectors.
    pub fn outside_slabs(&self, owner: Owner) -> usize {
        let entry = &self.entries[owner.index()];
        entry.totals.taken - entry.in_slabs
    }

    /// Returns the owners whose lists have changed since the last call.
    pub fn reset_peak(&mut self) -> Vec<Owner> {
        let changed = std::mem::take(&mut self.changed);
        for &owner in &changed {
            self.edit(owner, |list| list.totals.peak = list.totals.taken);
            self.entries[owner.index()].has_changed = false;
        }
        self.peak_taken = self.taken;
        changed
    }

    pub fn span(&self, id: RangeId) -> Span {
        self.list(id.owner).span(id.node)
    }

    /// A taken range keeps the stamp that it had while free, until it is [given](Self::give) away.
    pub fn stamp(&self, id: RangeId) -> Stamp {
        Stamp { owner: id.owner, epoch: self.list(id.owner).epoch(id.node) }
    }

    /// `None` for a free range.
    pub fn usage(&self, id: RangeId) -> Option<Use> {
        self.list(id.owner).usage(id.node)
    }

    /// The range on one side, if it is `owner`'s.
    pub fn neighbour(&self, id: RangeId, side: usize, owner: Owner) -> Option<RangeId> {
        let span = self.span(id);
        let across = || Some(self.borders.get(&[span.start, span.end()][side])?[side]);
        let from = if owner == id.owner { id } else { across().filter(|it| it.owner == owner)? };
        Some(RangeId { owner, node: self.list(owner).beside(from.node, side)? })
    }

    /// The same, if it is also free.
    pub fn free_neighbour(&self, id: RangeId, side: usize, owner: Owner) -> Option<RangeId> {
        self.neighbour(id, side, owner).filter(|&it| self.usage(it).is_none())
    }

    /// An owner's free ranges, its tops and then the longest first to within a bin's width.
    pub fn largest(&self, owner: Owner) -> impl Iterator<Item = RangeId> {
        self.list(owner).largest().map(move |node| RangeId { owner, node })
    }

    /// Those of them that have `least` bytes, found without a look at the much shorter ones.
    pub fn at_least(&self, owner: Owner, least: usize) -> impl Iterator<Item = Piece> {
        let pieces = self.largest(owner).map(|range| Piece { range, span: self.span(range) });
        // The order is by bin, and so not exact.
        let may_be_long =
            move |it: &Piece| it.span.len >= least - least / 16 || self.is_top(it.range);
        pieces.take_while(may_be_long).filter(move |it| it.span.len >= least)
    }

    /// See [`RangeList::shortest`].
    pub fn shortest(&self, owner: Owner, len: usize) -> impl Iterator<Item = Piece> {
        let list = self.list(owner);
        list.shortest(len)
            .map(move |node| Piece { range: RangeId { owner, node }, span: list.span(node) })
    }

    /// Every range, by address.
    pub fn all(&self) -> Vec<RangeId> {
        let of = |owner| self.list(owner).all().map(move |node| RangeId { owner, node });
        let mut ids: Vec<_> = self.owners().flat_map(of).collect();
        ids.sort_unstable_by_key(|&id| self.span(id).start);
        ids
    }

    /// Has `owner`'s blocks of up to `len` bytes count as [`medium`](super::medium).
    pub fn set_medium(&mut self, owner: Owner, len: usize) {
        self.edit(owner, |list| list.medium = len);
    }

    pub fn medium(&self, owner: Owner) -> usize {
        self.list(owner).medium
    }

    pub fn is_top(&self, free: RangeId) -> bool {
        self.list(free.owner).is_top(free.node)
    }

    /// See [`RangeList::best_fit`].
    pub fn best_fit(&self, owner: Owner, len: usize) -> Option<RangeId> {
        Some(RangeId { owner, node: self.list(owner).best_fit(len)? })
    }

    /// What lies on either side of the piece stays free, and what lies before keeps the range's id.
    pub fn take(&mut self, Piece { range, span }: Piece, usage: Use) -> RangeId {
        let (owner, start) = (range.owner, self.span(range).start);
        let node = self.edit(owner, |list| list.take(range.node, span, Use::Pending));
        if owner == Owner::VACANT {
            self.check_for_top(start);
        }
        self.assign(RangeId { owner, node }, usage);
        RangeId { owner, node }
    }

    /// Takes pieces, of which several may lie in one range. Returns their ids in the same order.
    pub fn take_all(&mut self, pieces: &[Piece], usage: Use) -> Vec<RangeId> {
        let mut ids: Vec<_> = pieces.iter().map(|piece| piece.range).collect();
        let mut order: Vec<_> = (0..pieces.len()).collect();
        // From the highest address down, since a take leaves the id with what lies before.
        order.sort_unstable_by_key(|&index| std::cmp::Reverse(pieces[index].span.start));
        order.into_iter().for_each(|index| ids[index] = self.take(pieces[index], usage));
        ids
    }

    /// Gives a pending range its use.
    pub fn assign(&mut self, id: RangeId, usage: Use) {
        let slab = if usage == Use::Slab { self.span(id).len } else { 0 };
        self.in_slabs += slab;
        self.entries[id.owner.index()].in_slabs += slab;
        self.edit(id.owner, |list| list.assign(id.node, usage));
    }

    /// Frees what a taken range has outside `keep`, and returns the id of the rest.
    pub fn shrink(&mut self, mut id: RangeId, keep: Span, stamp: Stamp) -> RangeId {
        if keep.end() < self.span(id).end() {
            let after = self.split(id, keep.end());
            self.free(after, stamp);
        }
        if keep.start > self.span(id).start {
            let rest = self.split(id, keep.start);
            self.free(std::mem::replace(&mut id, rest), stamp);
        }
        id
    }

    /// Frees a taken range. Returns the range that it becomes part of.
    pub fn free(&mut self, id: RangeId, Stamp { owner, epoch }: Stamp) -> RangeId {
        let slab = if self.usage(id) == Some(Use::Slab) { self.span(id).len } else { 0 };
        self.in_slabs -= slab;
        self.entries[id.owner.index()].in_slabs -= slab;
        let taken = self.move_to(id, owner);
        let id = RangeId { owner, node: self.edit(owner, |list| list.free(taken.node, epoch)) };
        if owner == Owner::VACANT {
            self.check_for_top(self.span(id).start);
        }
        id
    }

    /// Undoes a take.
    pub fn put_back(&mut self, id: RangeId) {
        self.free(id, self.stamp(id));
    }

    /// Hands free memory to another owner. Of that owner's ranges, only its neighbours change.
    pub fn restamp(&mut self, piece: Piece, stamp: Stamp) {
        let pending = self.take(piece, Use::Pending);
        self.free(pending, stamp);
    }

    /// Gives a pending range its use, on the list of the stream that will free it.
    pub fn give(&mut self, id: RangeId, owner: Owner, usage: Use) -> RangeId {
        let id = self.move_to(id, owner);
        self.assign(id, usage);
        id
    }

    /// Moves a taken range to `owner`'s list, unless it is there. It arrives pending.
    fn move_to(&mut self, id: RangeId, owner: Owner) -> RangeId {
        if id.owner == owner {
            return id;
        }
        let span = self.span(id);
        let (ends, left_behind) =
            ([span.start, span.end()], self.edit(id.owner, |list| list.remove(id.node)));
        let facing = [LEFT, RIGHT].map(|side| match left_behind[side] {
            Some(node) => Some(RangeId { node, ..id }),
            None => self.borders.remove(&ends[side]).map(|edges| edges[side]),
        });
        let own = facing.map(|edge| edge.filter(|it| it.owner == owner).map(|it| it.node));
        let (node, edges) = self.edit(owner, |list| list.insert(span, own));
        for side in [LEFT, RIGHT] {
            if let (Some(theirs), Some(node)) = (facing[side], edges[side]) {
                let mut pair = [RangeId { owner, node }; 2];
                pair[side] = theirs;
                self.borders.insert(ends[side], pair);
            }
        }
        if facing[RIGHT].is_some_and(|edge| edge.owner == Owner::VACANT) {
            self.check_for_top(span.end());
        }
        RangeId { owner, node }
    }

    /// Call when the addresses from `at` on have become vacant, or fewer of them are.
    fn check_for_top(&mut self, at: usize) {
        let Some(&[before, after]) = self.borders.get(&at) else { return };
        let vacant = self.list(Owner::VACANT);
        let is_wide = |it| vacant.usage(it).is_none() && vacant.span(it).len >= self.wide;
        let is_open = vacant.beside(after.node, RIGHT).is_some_and(is_wide);
        self.edit(before.owner, |list| list.set_open(before.node, is_open));
    }

    /// Cuts a taken range in two, and returns the id of the part from `at` on.
    pub fn split(&mut self, id: RangeId, at: usize) -> RangeId {
        RangeId { node: self.edit(id.owner, |list| list.split(id.node, at)), ..id }
    }

    fn owners(&self) -> impl Iterator<Item = Owner> + use<> {
        (0..self.entries.len() as u32).map(Owner)
    }

    fn list(&self, owner: Owner) -> &RangeList {
        self.entries[owner.index()].list.as_ref().expect(CHECKED_OUT)
    }

    /// Changes a list, and keeps the figures for all lists up to date.
    fn edit<R>(&mut self, owner: Owner, change: impl FnOnce(&mut RangeList) -> R) -> R {
        let entry = &mut self.entries[owner.index()];
        let list = entry.list.as_mut().expect(CHECKED_OUT);
        let outcome = change(list);
        self.taken = self.taken - entry.totals.taken + list.totals.taken;
        self.peak_taken = self.peak_taken.max(self.taken);
        entry.totals = list.totals;
        if owner.is_stream() && entry.totals.free > 0 && !entry.is_queued {
            entry.is_queued = true;
            self.queue.push_back(owner);
        }
        if !std::mem::replace(&mut entry.has_changed, true) {
            self.changed.push(owner);
        }
        outcome
    }

    /// Names the first rule that is broken, if any is.
    pub fn check(&self) -> Result<(), &'static str> {
        let require = |holds: bool, rule| if holds { Ok(()) } else { Err(rule) };
        self.owners().try_for_each(|owner| self.list(owner).check())?;
        let (all, mut borders) = (self.all(), 0);
        for (&a, &b) in all.iter().zip(all.iter().skip(1)) {
            require(self.span(a).end() <= self.span(b).start, "ranges overlap")?;
            let has_border = self.borders.contains_key(&self.span(b).start);
            let meet = self.neighbour(a, RIGHT, b.owner) == Some(b)
                && self.neighbour(b, LEFT, a.owner) == Some(a);
            require(has_border == (meet && a.owner != b.owner), "a border is wrong")?;
            borders += usize::from(has_border);
            let is_wide = self.free_neighbour(a, RIGHT, Owner::VACANT).is_some()
                && self.span(b).len >= self.wide;
            require(self.usage(a).is_some() || self.is_top(a) == is_wide, "a top is wrong")?;
        }
        require(borders == self.borders.len(), "a border is left over")?;
        let slabs = all.iter().filter(|&&id| self.usage(id) == Some(Use::Slab));
        let in_slabs: usize = slabs.map(|&id| self.span(id).len).sum();
        require(in_slabs == self.in_slabs, "slabs are miscounted")
    }
}
