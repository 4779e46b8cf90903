//! Divides addresses into taken and free ranges, and finds the best fit among the free ones.
//!
//! A range links to its neighbours, so a free merges in constant time, and a free range sits in
//! one of its owner's [`Bins`]. Neither a take nor a free depends on how many ranges there are.
//!
//! A free range that is followed by a wide stretch of vacant addresses is a *top*. It counts as endless, and so is
//! the last choice: where a block goes then does not depend on how far the heap has grown.

use super::bins::{Bins, LAST_BIN, NIL, bin_of};
use super::span::Span;
use super::tag::{Epoch, Owner, Tag};

/// How many ranges of one bin a search compares.
const SEARCH_DEPTH: usize = 4;

/// What a taken range holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Block,
    Slab,
    Vector,
    /// Nothing: a thread is making driver calls for it, with the heap unlocked.
    Pending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RangeId(u32);

/// Part of a free range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub range: RangeId,
    pub span: Span,
}

#[derive(Clone, Copy)]
struct Node {
    /// Empty in a node that is not in use.
    span: Span,
    epoch: Epoch,
    owner: Owner,
    /// Neighbours by address, within a region.
    left: u32,
    right: u32,
    /// Neighbours in a bin, while free.
    previous: u32,
    next: u32,
    bin: u16,
    /// `None` while free.
    usage: Option<Use>,
}

/// Stands at index `NIL`, so that links can be written without a test. It never looks free.
const SENTINEL: Node = Node {
    span: Span { start: 0, len: 0 },
    epoch: 0,
    owner: Owner::VACANT,
    left: NIL,
    right: NIL,
    previous: NIL,
    next: NIL,
    bin: 0,
    usage: Some(Use::Block),
};

/// One owner's free ranges.
struct FreeList {
    bins: Bins,
    bytes: usize,
    /// No range of this owner has a later epoch.
    newest: Epoch,
}

pub struct Ranges {
    nodes: Vec<Node>,
    /// Unused nodes, linked through `next`.
    spare: u32,
    lists: Vec<FreeList>,
    spare_owners: Vec<Owner>,
    /// The least vacant bytes that make a top.
    wide: usize,
    taken: usize,
    peak_taken: usize,
}

impl Ranges {
    pub fn new(wide: usize) -> Self {
        let (lists, spare_owners) = Default::default();
        let mut ranges = Self {
            nodes: vec![SENTINEL],
            spare: NIL,
            lists,
            spare_owners,
            wide,
            taken: 0,
            peak_taken: 0,
        };
        for _ in [Owner::VACANT, Owner::ANYONE, Owner::SLABS] {
            ranges.add_owner();
        }
        ranges
    }

    pub fn add_owner(&mut self) -> Owner {
        self.spare_owners.pop().unwrap_or_else(|| {
            self.lists.push(FreeList { bins: Bins::new(), bytes: 0, newest: 0 });
            Owner(self.lists.len() as u32 - 1)
        })
    }

    /// `owner` has no free range left.
    pub fn remove_owner(&mut self, owner: Owner) {
        self.lists[owner.index()].newest = 0;
        self.spare_owners.push(owner);
    }

    /// An epoch that covers all of an owner's free ranges, if it has any.
    pub fn newest(&self, owner: Owner) -> Option<Epoch> {
        let list = &self.lists[owner.index()];
        (list.bytes > 0).then_some(list.newest)
    }

    pub fn free_bytes(&self, owner: Owner) -> usize {
        self.lists[owner.index()].bytes
    }

    /// Adds addresses that never merge with any others.
    pub fn add_region(&mut self, span: Span, tag: Tag) -> RangeId {
        let id = self.add_node(Node { span, owner: tag.owner, epoch: tag.epoch, ..SENTINEL });
        self.enlist(id);
        RangeId(id)
    }

    /// Forgets a free range if it is the whole of its region, and says whether it was.
    pub fn remove_region(&mut self, id: RangeId) -> bool {
        let is_whole = self.neighbours(id) == [None, None];
        if is_whole {
            self.delist(id.0);
            self.remove_node(id.0);
        }
        is_whole
    }

    /// Bytes in blocks, slabs and vectors, now and at most since [`reset_peak`](Self::reset_peak).
    pub fn taken(&self) -> (usize, usize) {
        (self.taken, self.peak_taken)
    }

    pub fn reset_peak(&mut self) {
        self.peak_taken = self.taken;
    }

    #[inline]
    pub fn span(&self, id: RangeId) -> Span {
        self.node(id.0).span
    }

    /// A taken range keeps the tag that it had while free.
    pub fn tag(&self, id: RangeId) -> Tag {
        let node = self.node(id.0);
        Tag { owner: node.owner, epoch: node.epoch }
    }

    /// `None` for a free range.
    pub fn usage(&self, id: RangeId) -> Option<Use> {
        self.node(id.0).usage
    }

    #[inline]
    pub fn is_top(&self, free: RangeId) -> bool {
        usize::from(self.node(free.0).bin) == LAST_BIN
    }

    #[inline]
    pub fn is_free_for(&self, id: RangeId, owner: Owner) -> bool {
        self.usage(id).is_none() && self.tag(id).owner == owner
    }

    /// The ranges to the left and to the right.
    pub fn neighbours(&self, id: RangeId) -> [Option<RangeId>; 2] {
        let node = self.node(id.0);
        [node.left, node.right].map(|link| (link != NIL).then_some(RangeId(link)))
    }

    /// An owner's free ranges, its tops and then the longest first to within a bin's width.
    pub fn largest(&self, owner: Owner) -> impl Iterator<Item = RangeId> {
        let bins = &self.lists[owner.index()].bins;
        bins.descending().flat_map(|bin| self.chain(bins.head(bin))).map(RangeId)
    }

    /// Every range, by address.
    pub fn all(&self) -> Vec<RangeId> {
        let ids = (0..self.nodes.len() as u32).map(RangeId);
        let mut ids: Vec<_> = ids.filter(|&id| self.span(id).len > 0).collect();
        ids.sort_unstable_by_key(|&id| self.span(id).start);
        ids
    }

    /// About the shortest free range of `owner` that has `len` bytes. It may overlook one that
    /// is less than a bin's width longer than `len`.
    #[inline(always)]
    pub fn best_fit(&self, owner: Owner, len: usize) -> Option<RangeId> {
        let bins = &self.lists[owner.index()].bins;
        let bin = bin_of(len);
        match self.best_in(bins.head(bin), len) {
            None => self.best_in(bins.head(bins.above(bin)?), len),
            found => found,
        }
    }

    /// The shortest of the first few ranges of a bin that has `len` bytes. The lowest address
    /// breaks a tie, so that a step that repeats is placed the same way each time.
    #[inline(always)]
    fn best_in(&self, mut id: u32, len: usize) -> Option<RangeId> {
        let (mut best, mut best_rank) = (NIL, u128::MAX);
        for _ in 0..SEARCH_DEPTH {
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
        (best != NIL).then_some(RangeId(best))
    }

    /// What lies on either side of the piece stays free, and what lies before keeps the range's id.
    #[inline(always)]
    pub fn take(&mut self, Piece { range, span }: Piece, usage: Use) -> RangeId {
        let mut id = range.0;
        let whole = self.node(id).span;
        debug_assert!(whole.covers(span) && span.len > 0 && self.node(id).usage.is_none());
        self.delist(id);
        if span.start > whole.start {
            let rest = self.split(id, span.start);
            self.node_mut(rest).usage = Some(usage);
            self.enlist(std::mem::replace(&mut id, rest));
        }
        if span.end() < whole.end() {
            let rest = self.split(id, span.end());
            self.enlist(rest);
        }
        self.assign(RangeId(id), usage);
        if self.node(id).owner == Owner::VACANT {
            self.refile_left_of(range.0);
        }
        RangeId(id)
    }

    /// Takes the first `len` bytes of a free range for a block. The rest keeps the id, and often
    /// its bin too, which spares the warm path a move between lists.
    #[inline(always)]
    pub fn take_front(&mut self, RangeId(id): RangeId, len: usize) -> RangeId {
        let node = *self.node(id);
        let rest = Span { start: node.span.start + len, len: node.span.len - len };
        let mut front = id;
        if rest.len == 0 {
            self.delist(id);
        } else {
            let bin = usize::from(node.bin);
            let moves = bin != LAST_BIN && bin != bin_of(rest.len);
            if moves {
                self.delist(id);
            } else {
                self.lists[node.owner.index()].bytes -= len;
            }
            front = self.add_node(Node { span: Span { len, ..node.span }, right: id, ..node });
            self.node_mut(node.left).right = front;
            let kept = self.node_mut(id);
            (kept.span, kept.left) = (rest, front);
            if moves {
                self.enlist_in(id, bin_of(rest.len));
            }
        }
        self.assign(RangeId(front), Use::Block);
        RangeId(front)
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
    #[inline(always)]
    pub fn assign(&mut self, id: RangeId, usage: Use) {
        self.node_mut(id.0).usage = Some(usage);
        if usage != Use::Pending {
            self.taken += self.span(id).len;
            self.peak_taken = self.peak_taken.max(self.taken);
        }
    }

    /// Frees what a taken range has outside `keep`, and returns the id of the rest.
    pub fn shrink(&mut self, mut id: RangeId, keep: Span, tag: Tag) -> RangeId {
        if keep.end() < self.span(id).end() {
            let after = self.split(id.0, keep.end());
            self.free(RangeId(after), tag);
        }
        if keep.start > self.span(id).start {
            let rest = RangeId(self.split(id.0, keep.start));
            self.free(std::mem::replace(&mut id, rest), tag);
        }
        id
    }

    /// Frees a taken range. Returns the range that it becomes part of.
    #[inline(always)]
    pub fn free(&mut self, id: RangeId, tag: Tag) -> RangeId {
        debug_assert!(self.usage(id).is_some());
        if self.usage(id) != Some(Use::Pending) {
            self.taken -= self.span(id).len;
        }
        self.merge(id.0, tag)
    }

    /// Undoes a take.
    pub fn put_back(&mut self, id: RangeId) {
        self.free(id, self.tag(id));
    }

    /// Hands a free range to another owner. Of that owner's ranges, only its neighbours change.
    pub fn retag(&mut self, id: RangeId, tag: Tag) -> RangeId {
        self.delist(id.0);
        self.merge(id.0, tag)
    }

    /// Makes an unlisted range free, joined with any neighbour that has the same owner.
    #[inline(always)]
    fn merge(&mut self, id: u32, Tag { owner, mut epoch }: Tag) -> RangeId {
        let Node { mut span, mut left, mut right, .. } = *self.node(id);
        let joins = |node: &&Node| node.usage.is_none() && node.owner == owner;
        if let Some(&node) = Some(self.node(left)).filter(joins) {
            self.delist(left);
            self.remove_node(left);
            span = Span { start: node.span.start, len: node.span.len + span.len };
            (epoch, left) = (epoch.max(node.epoch), node.left);
            self.node_mut(left).right = id;
        }
        if let Some(&node) = Some(self.node(right)).filter(joins) {
            self.delist(right);
            self.remove_node(right);
            span.len += node.span.len;
            (epoch, right) = (epoch.max(node.epoch), node.right);
            self.node_mut(right).left = id;
        }
        let node = self.node_mut(id);
        (node.span, node.left, node.right, node.owner, node.epoch) =
            (span, left, right, owner, epoch);
        let newest = &mut self.lists[owner.index()].newest;
        *newest = epoch.max(*newest);
        self.enlist(id);
        if owner == Owner::VACANT {
            self.refile_left_of(id);
        }
        RangeId(id)
    }

    /// Cuts an unlisted range at `at`, and returns the part after the cut.
    #[inline(always)]
    fn split(&mut self, id: u32, at: usize) -> u32 {
        let node = *self.node(id);
        let span = Span { start: at, len: node.span.end() - at };
        let rest = self.add_node(Node { span, left: id, ..node });
        self.node_mut(node.right).left = rest;
        let first = self.node_mut(id);
        (first.span.len, first.right) = (at - node.span.start, rest);
        rest
    }

    #[inline(always)]
    fn bin_for(&self, id: u32) -> usize {
        let Node { span, right, .. } = *self.node(id);
        let is_top = self.is_free_for(RangeId(right), Owner::VACANT)
            && self.node(right).span.len >= self.wide;
        if is_top { LAST_BIN } else { bin_of(span.len) }
    }

    /// Call when the addresses at `id` have become vacant, or fewer of them are.
    #[cold]
    fn refile_left_of(&mut self, id: u32) {
        let left = self.node(id).left;
        if self.node(left).usage.is_none() {
            self.delist(left);
            self.enlist(left);
        }
    }

    #[inline(always)]
    fn enlist(&mut self, id: u32) {
        self.enlist_in(id, self.bin_for(id));
    }

    #[inline(always)]
    fn enlist_in(&mut self, id: u32, bin: usize) {
        let node = &mut self.nodes[id as usize];
        let list = &mut self.lists[node.owner.index()];
        list.bytes += node.span.len;
        let next = list.bins.push(bin, id);
        (node.usage, node.bin, node.previous, node.next) = (None, bin as u16, NIL, next);
        self.node_mut(next).previous = id;
    }

    #[inline(always)]
    fn delist(&mut self, id: u32) {
        let Node { span, owner, previous, next, bin, .. } = *self.node(id);
        self.node_mut(next).previous = previous;
        let list = &mut self.lists[owner.index()];
        list.bytes -= span.len;
        if previous == NIL {
            list.bins.pop(bin.into(), next);
        } else {
            self.node_mut(previous).next = next;
        }
    }

    #[inline]
    fn chain(&self, head: u32) -> impl Iterator<Item = u32> {
        let listed = |id: u32| (id != NIL).then_some(id);
        std::iter::successors(listed(head), move |&id| listed(self.node(id).next))
    }

    #[inline(always)]
    fn add_node(&mut self, node: Node) -> u32 {
        let id = self.spare;
        if id == NIL {
            self.nodes.push(node);
            return self.nodes.len() as u32 - 1;
        }
        self.spare = std::mem::replace(self.node_mut(id), node).next;
        id
    }

    #[inline]
    fn remove_node(&mut self, id: u32) {
        let next = std::mem::replace(&mut self.spare, id);
        let node = self.node_mut(id);
        (node.span.len, node.next) = (0, next);
    }

    #[inline]
    fn node(&self, id: u32) -> &Node {
        &self.nodes[id as usize]
    }

    #[inline]
    fn node_mut(&mut self, id: u32) -> &mut Node {
        &mut self.nodes[id as usize]
    }

    /// Names the first rule that is broken, if any is.
    pub fn check(&self) -> Result<(), &'static str> {
        let require = |holds: bool, rule| if holds { Ok(()) } else { Err(rule) };
        let all = self.all();
        for pair in all.windows(2) {
            let (a, b) = (self.node(pair[0].0), self.node(pair[1].0));
            require(a.span.end() <= b.span.start, "ranges overlap")?;
            if (a.right, b.left) != (NIL, NIL) {
                require((a.right, b.left) == (pair[1].0, pair[0].0), "neighbours are not linked")?;
                require(a.span.end() == b.span.start, "a region has a gap")?;
                let are_apart = a.usage.or(b.usage).is_some() || a.owner != b.owner;
                require(are_apart, "free neighbours are not merged")?;
            }
        }
        let mut listed = 0;
        for (index, list) in self.lists.iter().enumerate() {
            let mut bytes = 0;
            for id in self.largest(Owner(index as u32)) {
                let node = self.node(id.0);
                let belongs = node.usage.is_none() && node.owner.index() == index;
                require(belongs && self.bin_for(id.0) == node.bin.into(), "a bin has a stray")?;
                require(node.epoch <= list.newest, "an epoch is ahead of its owner")?;
                (listed, bytes) = (listed + 1, bytes + node.span.len);
            }
            require(bytes == list.bytes, "free bytes are miscounted")?;
        }
        let (taken, free): (Vec<_>, Vec<_>) = all.iter().partition(|&&id| self.usage(id).is_some());
        require(free.len() == listed, "a free range is in no bin")?;
        let in_use = taken.into_iter().filter(|&id| self.usage(id) != Some(Use::Pending));
        let taken = in_use.map(|id| self.span(id).len).sum();
        require(self.taken == taken, "taken bytes are miscounted")
    }
}
