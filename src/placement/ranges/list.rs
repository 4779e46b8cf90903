//! One owner's ranges, taken and free, and the best fit among the free ones.
//!
//! A range links to its neighbours, so a free merges in constant time, and a free range sits in
//! one of the [`Bins`]. Neither a take nor a free depends on how many ranges there are.
//!
//! Where the next addresses are another owner's, the neighbour is an *edge*: a node of no length
//! that stays put while the ranges beside it split and merge. So a list never looks outside itself.
//!
//! A free range that is followed by a wide stretch of vacant addresses is a *top*. It counts as
//! endless, and so is the last choice: where a block goes then does not depend on how far the heap
//! has grown.

use super::bins::{Bins, LAST_BIN, NIL, bin_of};
use super::medium;
use crate::placement::stamp::Epoch;
use crate::span::Span;
use crate::tuning::BIN_SEARCH_DEPTH;

/// The sides of a range, as indices.
pub const LEFT: usize = 0;
pub const RIGHT: usize = 1;

/// What a taken range holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Block,
    Slab,
    Vector,
    /// Nothing: a thread is making driver calls for it, with the heap unlocked.
    Pending,
}

/// A range or an edge, within its list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeId(u32);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Free,
    Taken(Use),
    Edge,
    /// An edge that makes the range before it a top.
    OpenEdge,
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Node {
    /// Empty in an edge, and in a node that is not in use.
    span: Span,
    epoch: Epoch,
    /// Neighbours by address.
    sides: [u32; 2],
    /// Neighbours in a bin, while free.
    previous: u32,
    next: u32,
    bin: u16,
    state: State,
}

/// One also stands at index `NIL`, so that links can be written without a test.
const EDGE: Node = Node {
    span: Span { start: 0, len: 0 },
    epoch: 0,
    sides: [NIL; 2],
    previous: NIL,
    next: NIL,
    bin: 0,
    state: State::Edge,
};

/// A list's bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    pub free: usize,
    /// The free bytes at the ends of ranges, which make no whole granule.
    pub ends: usize,
    /// In blocks, slabs and vectors, now and at most.
    pub taken: usize,
    pub peak: usize,
}

pub struct RangeList {
    pub totals: Totals,
    /// No free range has a later epoch.
    pub newest: Epoch,
    /// Its owner's blocks of up to this length are [`medium`].
    pub medium: usize,
    nodes: Vec<Node>,
    /// Unused nodes, linked through `next`.
    spare: u32,
    granule: usize,
    bins: Bins,
}

impl RangeList {
    pub fn new(granule: usize) -> Self {
        let (totals, nodes) = (Totals::default(), vec![EDGE]);
        Self { totals, newest: 0, medium: 0, nodes, spare: NIL, granule, bins: Bins::new() }
    }

    #[inline]
    pub fn span(&self, id: NodeId) -> Span {
        self.node(id.0).span
    }

    /// A taken range keeps the epoch that it had while free.
    pub fn epoch(&self, id: NodeId) -> Epoch {
        self.node(id.0).epoch
    }

    /// `None` for a free range.
    pub fn usage(&self, id: NodeId) -> Option<Use> {
        if let State::Taken(usage) = self.node(id.0).state { Some(usage) } else { None }
    }

    pub fn is_top(&self, free: NodeId) -> bool {
        usize::from(self.node(free.0).bin) == LAST_BIN
    }

    /// The range on one side of a range or an edge, if this list has it.
    pub fn beside(&self, id: NodeId, side: usize) -> Option<NodeId> {
        Some(NodeId(self.node(id.0).sides[side])).filter(|&it| self.span(it).len > 0)
    }

    /// The free ranges: tops, and then the longest first to within a bin's width.
    pub fn largest(&self) -> impl Iterator<Item = NodeId> {
        self.bins.descending().flat_map(|bin| self.in_bin(bin))
    }

    /// The free ranges that have `len` bytes, in the opposite order.
    pub fn shortest(&self, len: usize) -> impl Iterator<Item = NodeId> {
        let bins = std::iter::successors(Some(bin_of(len)), |&bin| self.bins.above(bin));
        bins.flat_map(|bin| self.in_bin(bin)).filter(move |&id| self.span(id).len >= len)
    }

    fn in_bin(&self, bin: usize) -> impl Iterator<Item = NodeId> {
        let listed = |id: u32| (id != NIL).then_some(NodeId(id));
        std::iter::successors(listed(self.bins.head(bin)), move |id| listed(self.node(id.0).next))
    }

    /// Every range, in no order.
    pub fn all(&self) -> impl Iterator<Item = NodeId> {
        (0..self.nodes.len() as u32).map(NodeId).filter(|&id| self.span(id).len > 0)
    }

    /// About the shortest free range that has `len` bytes. It may overlook one that is less than a
    /// bin's width longer than `len`.
    #[inline(always)]
    pub fn best_fit(&self, len: usize) -> Option<NodeId> {
        let bin = bin_of(len);
        match self.best_in(self.bins.head(bin), len) {
            None => self.best_in(self.bins.head(self.bins.above(bin)?), len),
            found => found,
        }
    }

    /// The shortest of the first few ranges of a bin that has `len` bytes. The lowest address
    /// breaks a tie, so that an iteration that repeats is placed the same way each time.
    #[inline(always)]
    fn best_in(&self, mut id: u32, len: usize) -> Option<NodeId> {
        let (mut best, mut best_rank) = (NIL, u128::MAX);
        for _ in 0..BIN_SEARCH_DEPTH {
            if id == NIL {
                break;
            }
            let Node { span, next, .. } = *self.node(id);
            let rank = (span.len as u128) << 64 | span.start as u128;
            if span.len >= len && rank < best_rank {
                (best, best_rank) = (id, rank);
            }
            id = next;
        }
        (best != NIL).then_some(NodeId(best))
    }

    /// Takes `span` out of a free range. What lies before it keeps the range's id.
    pub fn take(&mut self, NodeId(mut id): NodeId, span: Span, usage: Use) -> NodeId {
        let whole = self.node(id).span;
        debug_assert!(whole.covers(span) && span.len > 0 && self.node(id).state == State::Free);
        self.delist(id);
        if span.start > whole.start {
            let rest = self.split(NodeId(id), span.start).0;
            self.enlist(std::mem::replace(&mut id, rest));
        }
        if span.end() < whole.end() {
            let rest = self.split(NodeId(id), span.end()).0;
            self.enlist(rest);
        }
        self.assign(NodeId(id), usage);
        NodeId(id)
    }

    /// Where the owner's block would go in a free range. In a top it may reach past the range's end.
    pub fn place(&self, id: NodeId, len: usize) -> Span {
        let span = Span { len, ..self.span(id) };
        if self.leaves_hole(id, len) { medium::after_hole(span, self.granule) } else { span }
    }

    #[inline(always)]
    fn leaves_hole(&self, id: NodeId, len: usize) -> bool {
        len <= self.medium && {
            let before = self.node(self.node(id.0).sides[LEFT]).span.len;
            medium::leaves_hole(before, self.span(id), self.is_top(id), self.granule)
        }
    }

    /// Takes the front of the best fit for a block, if that is its place and `suits`, and gives its
    /// address.
    // Not inlined, so that the compiler knows that nothing else changes the list meanwhile.
    #[inline(never)]
    pub fn take_best(
        &mut self,
        len: usize,
        suits: impl Fn(Span) -> bool,
    ) -> Option<(usize, NodeId)> {
        let range = self.best_fit(len)?;
        let span = Span { len, ..self.span(range) };
        (!self.leaves_hole(range, len) && suits(span))
            .then(|| (span.start, self.take_front(range, len)))
    }

    /// The rest keeps the id, and often its bin too, which spares it a move between bins.
    #[inline(always)]
    fn take_front(&mut self, NodeId(id): NodeId, len: usize) -> NodeId {
        let node = *self.node(id);
        if node.span.len == len {
            self.delist(id);
            self.assign(NodeId(id), Use::Block);
            return NodeId(id);
        }
        let (left, span) = (node.sides[LEFT], Span { len, ..node.span });
        let front = self.add_node(Node { span, sides: [left, id], ..node });
        self.node_mut(left).sides[RIGHT] = front;
        self.node_mut(id).sides[LEFT] = front;
        self.resize(id, Span { start: span.end(), len: node.span.len - len });
        self.assign(NodeId(front), Use::Block);
        NodeId(front)
    }

    /// Gives a pending range its use.
    #[inline(always)]
    pub fn assign(&mut self, id: NodeId, usage: Use) {
        self.node_mut(id.0).state = State::Taken(usage);
        if usage != Use::Pending {
            self.totals.taken += self.span(id).len;
            self.totals.peak = self.totals.peak.max(self.totals.taken);
        }
    }

    /// Makes a taken range pending.
    #[inline(always)]
    pub fn unassign(&mut self, id: NodeId) {
        let node = self.node_mut(id.0);
        debug_assert!(matches!(node.state, State::Taken(_)));
        let pending = State::Taken(Use::Pending);
        let (was, len) = (std::mem::replace(&mut node.state, pending), node.span.len);
        self.totals.taken -= if was == pending { 0 } else { len };
    }

    /// Frees a taken range. Returns the range that it becomes part of.
    #[inline(never)]
    pub fn free(&mut self, NodeId(id): NodeId, mut epoch: Epoch) -> NodeId {
        self.unassign(NodeId(id));
        self.newest = self.newest.max(epoch);
        let Node { mut span, sides: [mut left, right], .. } = *self.node(id);
        let before = *self.node(left);
        if before.state == State::Free {
            self.delist(left);
            self.remove_node(left);
            span = Span { start: before.span.start, len: before.span.len + span.len };
            (epoch, left) = (epoch.max(before.epoch), before.sides[LEFT]);
        }
        // As in `take_front`, the range after keeps its id.
        let after = *self.node(right);
        let kept = if after.state == State::Free {
            self.remove_node(id);
            self.resize(right, Span { len: span.len + after.span.len, ..span });
            epoch = epoch.max(after.epoch);
            right
        } else {
            self.node_mut(id).span = span;
            self.enlist(id);
            id
        };
        self.node_mut(left).sides[RIGHT] = kept;
        let node = self.node_mut(kept);
        (node.sides[LEFT], node.epoch) = (left, epoch);
        NodeId(kept)
    }

    /// Cuts a taken range at `at`, and returns the part after the cut.
    pub fn split(&mut self, NodeId(id): NodeId, at: usize) -> NodeId {
        let node = *self.node(id);
        let (span, right) = (Span::between(at, node.span.end()), node.sides[RIGHT]);
        let rest = self.add_node(Node { span, sides: [id, right], ..node });
        self.node_mut(right).sides[LEFT] = rest;
        let first = self.node_mut(id);
        (first.span.len, first.sides[RIGHT]) = (at - node.span.start, rest);
        NodeId(rest)
    }

    /// Forgets a taken range. Returns the new edge of the neighbour on each side, if this list has one.
    pub fn remove(&mut self, id: NodeId) -> [Option<NodeId>; 2] {
        self.unassign(id);
        let edges = [LEFT, RIGHT].map(|side| match self.beside(id, side) {
            Some(neighbour) => Some(self.add_edge(neighbour, 1 - side)),
            None => {
                self.remove_node(self.node(id.0).sides[side]);
                None
            }
        });
        self.remove_node(id.0);
        edges
    }

    /// Adds a pending range, in place of this list's edges that face it. Returns it, with the new
    /// edge on each side that had none.
    pub fn insert(
        &mut self,
        span: Span,
        facing: [Option<NodeId>; 2],
    ) -> (NodeId, [Option<NodeId>; 2]) {
        let id = NodeId(self.add_node(Node { span, state: State::Taken(Use::Pending), ..EDGE }));
        let edges = [LEFT, RIGHT].map(|side| {
            let Some(NodeId(edge)) = facing[side] else { return Some(self.add_edge(id, side)) };
            self.link(id.0, side, self.node(edge).sides[side]);
            self.remove_node(edge);
            None
        });
        (id, edges)
    }

    /// Says whether the range before `edge` is followed by a wide stretch of vacant addresses.
    pub fn set_open(&mut self, NodeId(edge): NodeId, is_open: bool) {
        let state = if is_open { State::OpenEdge } else { State::Edge };
        let has_changed = std::mem::replace(&mut self.node_mut(edge).state, state) != state;
        let last = self.node(edge).sides[LEFT];
        if has_changed && self.node(last).state == State::Free {
            self.delist(last);
            self.enlist(last);
        }
    }

    fn add_edge(&mut self, range: NodeId, side: usize) -> NodeId {
        let edge = self.add_node(EDGE);
        self.link(range.0, side, edge);
        NodeId(edge)
    }

    fn link(&mut self, id: u32, side: usize, neighbour: u32) {
        self.node_mut(id).sides[side] = neighbour;
        self.node_mut(neighbour).sides[1 - side] = id;
    }

    /// Gives a free range another start.
    #[inline(always)]
    fn resize(&mut self, id: u32, span: Span) {
        let node = self.node_mut(id);
        let (old, bin) = (std::mem::replace(&mut node.span, span), usize::from(node.bin));
        self.uncount(old);
        self.count(span);
        if bin != LAST_BIN && bin != bin_of(span.len) {
            self.unfile(id);
            self.file(id, bin_of(span.len));
        }
    }

    #[inline(always)]
    fn enlist(&mut self, id: u32) {
        self.count(self.node(id).span);
        self.file(id, self.bin_for(id));
    }

    #[inline(always)]
    fn delist(&mut self, id: u32) {
        self.uncount(self.node(id).span);
        self.unfile(id);
    }

    #[inline(always)]
    fn bin_for(&self, id: u32) -> usize {
        let Node { span, sides, .. } = *self.node(id);
        if self.node(sides[RIGHT]).state == State::OpenEdge { LAST_BIN } else { bin_of(span.len) }
    }

    #[inline(always)]
    fn file(&mut self, id: u32, bin: usize) {
        let next = self.bins.push(bin, id);
        let node = self.node_mut(id);
        (node.state, node.bin, node.previous, node.next) = (State::Free, bin as u16, NIL, next);
        self.node_mut(next).previous = id;
    }

    #[inline(always)]
    fn unfile(&mut self, id: u32) {
        let Node { previous, next, bin, .. } = *self.node(id);
        self.node_mut(next).previous = previous;
        if previous == NIL {
            self.bins.pop(bin.into(), next);
        } else {
            self.node_mut(previous).next = next;
        }
    }

    #[inline(always)]
    fn count(&mut self, free: Span) {
        self.totals.free += free.len;
        self.totals.ends += self.ends_of(free);
    }

    #[inline(always)]
    fn uncount(&mut self, free: Span) {
        self.totals.free -= free.len;
        self.totals.ends -= self.ends_of(free);
    }

    #[inline(always)]
    fn ends_of(&self, span: Span) -> usize {
        let mask = self.granule - 1;
        span.len.min((span.start.wrapping_neg() & mask) + (span.end() & mask))
    }

    #[inline(always)]
    fn add_node(&mut self, node: Node) -> u32 {
        if self.spare == NIL {
            self.add_spare();
        }
        let id = self.spare;
        self.spare = std::mem::replace(self.node_mut(id), node).next;
        id
    }

    #[cold]
    fn add_spare(&mut self) {
        self.spare = self.nodes.len() as u32;
        self.nodes.push(EDGE);
    }

    #[inline(always)]
    fn remove_node(&mut self, id: u32) {
        let next = std::mem::replace(&mut self.spare, id);
        let node = self.node_mut(id);
        (node.span.len, node.next) = (0, next);
    }

    #[inline(always)]
    fn node(&self, id: u32) -> &Node {
        &self.nodes[id as usize]
    }

    #[inline(always)]
    fn node_mut(&mut self, id: u32) -> &mut Node {
        &mut self.nodes[id as usize]
    }

    /// Names the first rule that is broken, if any is.
    pub fn check(&self) -> Result<(), &'static str> {
        let require = |holds: bool, rule| if holds { Ok(()) } else { Err(rule) };
        let (mut totals, mut free) = (Totals { peak: self.totals.peak, ..Totals::default() }, 0);
        for id in self.all() {
            let Node { span, sides, state, .. } = *self.node(id.0);
            let links_back = |side: usize| self.node(sides[side]).sides[1 - side] == id.0;
            require(links_back(LEFT) && links_back(RIGHT), "neighbours are not linked")?;
            if let Some(next) = self.beside(id, RIGHT) {
                require(span.end() == self.span(next).start, "neighbours do not touch")?;
                require(self.usage(id).or(self.usage(next)).is_some(), "free ranges are apart")?;
            }
            match state {
                State::Free => {
                    free += 1;
                    totals.free += span.len;
                    totals.ends += self.ends_of(span);
                }
                State::Taken(Use::Pending) => {}
                _ => totals.taken += span.len,
            }
        }
        for NodeId(id) in self.largest() {
            let Node { state, bin, epoch, .. } = *self.node(id);
            require(state == State::Free && self.bin_for(id) == bin.into(), "a bin has a stray")?;
            require(epoch <= self.newest, "an epoch is ahead of its owner")?;
        }
        require(free == self.largest().count(), "a free range is in no bin")?;
        require(totals == self.totals, "bytes are miscounted")
    }
}
