//! What is known about each large vector, and about all of them together.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use slab::Slab;

use crate::error::Result;
use crate::heap::{Heap, HeapGuard, Key, SharedPart};
use crate::placement::{Owner, RangeId, Stamp, StitchedId, Use};
use crate::span::Span;
use crate::stream::TagState;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct VectorId(pub Key);

/// What a vector asks for.
#[derive(Clone, Copy)]
pub(crate) struct Growth {
    /// The capacity, in bytes.
    pub len: usize,
    pub align: usize,
    /// If set, the addresses span this much from the start and never change.
    pub max_len: Option<usize>,
    /// The order in which vectors passed 64 KiB. Dropped ones are taken over in this order.
    pub rank: u64,
    /// It may start with the memory of a dropped vector.
    pub adopts: bool,
}

/// One chunk of a vector.
#[derive(Clone, Copy)]
pub(super) struct Part {
    /// The chunk's primary addresses. For overflow they are made up, and serve only as a name.
    pub primary: Span,
    /// The range that has those addresses. `None` for overflow.
    pub range: Option<RangeId>,
    /// Where it starts in the vector.
    pub offset: usize,
    /// It is listed in [`Vectors::sharers`], though the other sharers may have gone.
    pub is_shared: bool,
}

impl Part {
    pub fn is_overflow(&self) -> bool {
        self.range.is_none()
    }

    /// Its bytes, counted from the vector's start.
    pub fn place(&self) -> Span {
        Span { start: self.offset, ..self.primary }
    }
}

pub(super) struct Vector {
    pub owner: Owner,
    /// Its owner's, which it may outlast.
    pub tag: Option<Arc<TagState>>,
    pub addresses: Span,
    /// The addresses that it has outgrown, which stay mapped until it has moved.
    pub former: Vec<Span>,
    /// It has a maximum capacity, and so keeps all of its addresses.
    pub is_fixed: bool,
    /// The last capacity that it has asked for. It keeps addresses for that.
    pub asked: usize,
    /// What is mapped, in order. A shared part is never spare.
    pub parts: Vec<Part>,
    /// Set if it was dropped while others shared its chunks. Its addresses are then a window, which
    /// this keeps mapped, and its parts are only those that nobody else had.
    pub window: Option<StitchedId>,
    /// What it gives up goes back to its owner, a reservation.
    pub is_in_reservation: bool,
    /// When it last gave up memory.
    pub given_up: Stamp,
    /// Its addresses and memory wait for the next new vector.
    pub is_dropped: bool,
    /// A thread is changing its mappings, with the heap unlocked.
    pub is_busy: bool,
    capacity: usize,
    mapped: usize,
    /// How much it should have mapped ahead, if it has asked since the last shortage.
    expected: usize,
    /// Its share of [`Vectors::ahead`].
    ahead: usize,
    /// That of the first vector to have these addresses.
    rank: u64,
}

impl Vector {
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Whether its tag sleeps.
    pub fn is_asleep(&self) -> bool {
        self.tag.as_ref().is_some_and(|tag| tag.is_asleep())
    }

    /// Whether its spare memory may be taken. A reservation needs what sleeps to come back.
    fn is_idle(&self) -> bool {
        let is_kept = |tag: &TagState| tag.is_moving() || tag.is_asleep() && self.is_in_reservation;
        !self.is_busy && !self.tag.as_deref().is_some_and(is_kept)
    }

    /// Its address, and its capacity.
    pub fn span(&self) -> Span {
        Span { len: self.capacity, ..self.addresses }
    }

    /// Its capacity and its spare bytes.
    pub fn mapped(&self) -> usize {
        self.mapped
    }

    /// How much is still to be mapped ahead.
    pub fn due(&self) -> usize {
        self.expected.min(self.addresses.len).saturating_sub(self.mapped)
    }

    /// The parts that have any of the bytes at `place`.
    pub fn parts_in(&self, place: Span) -> Range<usize> {
        let first = self.parts.partition_point(|it| it.place().end() <= place.start);
        first..self.parts.partition_point(|it| it.offset < place.end()).max(first)
    }

    /// The offset where the chunk with its `len`th byte ends, if it has that many.
    pub fn chunk_end(&self, len: usize) -> usize {
        self.parts[self.parts_in(Span { start: 0, len })].last().map_or(0, |it| it.place().end())
    }

    pub fn primaries(&self) -> Vec<Span> {
        self.parts.iter().map(|part| part.primary).collect()
    }

    /// Every range of addresses at which its chunks are mapped.
    pub fn all_addresses(&self) -> impl Iterator<Item = Span> {
        self.former.iter().copied().chain([self.addresses])
    }

    /// Whether it may be keeping overflow mapped that no live vector needs.
    pub fn has_spare_overflow(&self) -> bool {
        let mut spare = self.parts.iter().rev().take_while(|it| it.offset >= self.capacity);
        self.window.is_some() || spare.any(Part::is_overflow)
    }

    pub fn shared_part(&self) -> SharedPart {
        let shared = || self.parts.iter().filter(|it| it.is_shared).map(Part::place);
        SharedPart {
            bytes: shared().map(|it| it.len).sum(),
            end: shared().next_back().map_or(0, Span::end),
        }
    }
}

/// Vectors by rank.
type Ranking = BTreeSet<(u64, VectorId)>;

#[derive(Default)]
pub(super) struct Vectors {
    all: Slab<Vector>,
    dropped: Ranking,
    /// The live ones with spare bytes that they do not expect to need.
    with_spare: Ranking,
    /// Those that expect to grow. Only a shortage takes their spare bytes.
    expecting: Ranking,
    spare: usize,
    /// What expecting vectors have beyond their capacity, or are due. Counting both keeps the peak
    /// the same however far the background thread gets.
    ahead: usize,
    /// The most that the heap had in use or expected as a vector grew, since it last took all
    /// spare bytes back.
    pub peak_in_use: usize,
    /// The busy vector that memory is being mapped ahead for. It may grow into what it has already.
    pub filling: Option<VectorId>,
    /// How many live vectors have each shared chunk, by its primary address.
    sharers: FxHashMap<usize, usize>,
}

impl Vectors {
    pub fn of(heap: &Heap) -> &Self {
        heap.features.get()
    }

    pub fn of_mut(heap: &mut Heap) -> &mut Self {
        heap.features.get_mut()
    }

    pub fn add(heap: &mut Heap, owner: Owner, addresses: Span, growth: Growth) -> VectorId {
        let vector = Vector {
            owner,
            tag: heap.streams.of(owner).tag.clone(),
            addresses,
            former: Vec::new(),
            is_fixed: growth.max_len.is_some(),
            asked: growth.len,
            parts: Vec::new(),
            window: None,
            is_in_reservation: false,
            given_up: Stamp::ANYONE,
            is_dropped: false,
            is_busy: false,
            capacity: 0,
            mapped: 0,
            expected: 0,
            ahead: 0,
            rank: growth.rank,
        };
        VectorId(Self::of_mut(heap).all.insert(vector) as Key)
    }

    pub fn all(&self) -> impl Iterator<Item = &Vector> {
        self.all.iter().map(|(_, vector)| vector)
    }

    pub fn live_count(&self) -> usize {
        self.all.len() - self.dropped.len()
    }

    pub fn spare(&self) -> usize {
        self.spare
    }

    /// Stops all mapping ahead until the vectors ask again, and lets the heap have what is mapped.
    pub fn expect_nothing(&mut self) {
        while let Some(&(_, id)) = self.expecting.first() {
            self.change(id, |vector| vector.expected = 0);
        }
    }

    /// The dropped vectors that no thread is busy with, by rank.
    pub fn dropped(&self) -> impl DoubleEndedIterator<Item = (VectorId, &Vector)> {
        self.idle(&self.dropped)
    }

    /// The same for live vectors with bytes to spare.
    pub fn with_spare(&self) -> impl DoubleEndedIterator<Item = (VectorId, &Vector)> {
        self.idle(&self.with_spare)
    }

    /// A vector that is still there, has something to give back, and that no thread is busy with.
    pub fn donor(&self, id: VectorId) -> Option<&Vector> {
        let vector = self.all.get(id.0 as usize);
        vector.filter(|it| it.is_idle() && (it.is_dropped || it.mapped > it.capacity))
    }

    /// How many vectors have a shared part.
    pub fn sharers(&mut self, part: Part) -> &mut usize {
        self.sharers.entry(part.primary.start).or_insert(1)
    }

    /// Makes the shared chunks that no other vector has any more this one's own.
    pub fn claim(&mut self, id: VectorId) -> &Vector {
        self.claim_in(id, Span::between(0, usize::MAX))
    }

    /// The same for only the chunks that `place` touches.
    pub fn claim_in(&mut self, id: VectorId, place: Span) -> &Vector {
        let vector = &mut self.all[id.0 as usize];
        let indices = vector.parts_in(place);
        for part in vector.parts[indices].iter_mut().filter(|part| part.is_shared) {
            if self.sharers.get(&part.primary.start) == Some(&1) {
                self.sharers.remove(&part.primary.start);
                part.is_shared = false;
            }
        }
        vector
    }

    fn idle(&self, list: &Ranking) -> impl DoubleEndedIterator<Item = (VectorId, &Vector)> {
        list.iter().map(|&(_, id)| (id, &self.all[id.0 as usize])).filter(|(_, it)| it.is_idle())
    }

    /// Changes a vector's sizes, and brings the totals and the rankings up to date.
    fn change(&mut self, id: VectorId, change: impl FnOnce(&mut Vector)) {
        let vector = &mut self.all[id.0 as usize];
        self.spare -= vector.mapped - vector.capacity;
        self.ahead -= vector.ahead;
        change(vector);
        let (spare, is_expecting) = (vector.mapped - vector.capacity, vector.expected > 0);
        vector.ahead = if is_expecting { spare + vector.due() } else { 0 };
        self.spare += spare;
        self.ahead += vector.ahead;
        let rankings = [
            (&mut self.dropped, vector.is_dropped),
            (&mut self.with_spare, spare > 0 && !vector.is_dropped && !is_expecting),
            (&mut self.expecting, is_expecting),
        ];
        for (ranking, belongs) in rankings {
            match belongs {
                true => ranking.insert((vector.rank, id)),
                false => ranking.remove(&(vector.rank, id)),
            };
        }
    }
}

impl VectorId {
    pub fn get(self, heap: &Heap) -> &Vector {
        &Vectors::of(heap).all[self.0 as usize]
    }

    pub fn get_mut(self, heap: &mut Heap) -> &mut Vector {
        &mut Vectors::of_mut(heap).all[self.0 as usize]
    }

    /// Fails if the pool sleeps, or the vector's tag does.
    pub fn check_awake(self, heap: &Heap) -> Result<()> {
        heap.device.check_awake()?;
        self.get(heap).tag.as_deref().map_or(Ok(()), TagState::check_awake)
    }

    /// Call after a change of `is_dropped` too.
    pub fn set_sizes(self, heap: &mut Heap, capacity: usize, mapped: usize) {
        Vectors::of_mut(heap).change(self, |it| (it.capacity, it.mapped) = (capacity, mapped));
    }

    /// Makes a dropped vector a new one of no capacity. Its memory is spare.
    pub fn revive(self, heap: &mut Heap, owner: Owner, growth: Growth) {
        let tag = heap.streams.of(owner).tag.clone();
        Vectors::of_mut(heap).change(self, |it| {
            (it.is_dropped, it.owner, it.tag) = (false, owner, tag);
            (it.is_fixed, it.asked) = (growth.max_len.is_some(), growth.len);
        });
    }

    /// Sets the capacity to the whole chunks that have the first `len` bytes.
    pub fn set_capacity(self, heap: &mut Heap, len: usize) {
        Vectors::of_mut(heap).change(self, |it| it.capacity = it.chunk_end(len));
        note_peak(heap);
    }

    /// Adds pending ranges, which are whole chunks mapped at the vector's end, to what it has spare.
    pub fn attach(self, heap: &mut Heap, ranges: Vec<RangeId>) {
        let owner = self.get(heap).owner;
        for range in ranges {
            let mut rest = Some(heap.space.ranges.give(range, owner, Use::Vector));
            while let Some(range) = rest {
                let span = heap.space.ranges.span(range);
                let chunk = heap.space.chunks.around(span.start);
                rest = (chunk.len < span.len).then(|| heap.space.ranges.split(range, chunk.end()));
                self.push(heap, chunk, Some(range));
            }
        }
    }

    /// The same for one chunk.
    pub fn push(self, heap: &mut Heap, primary: Span, range: Option<RangeId>) {
        Vectors::of_mut(heap).change(self, |it| {
            it.parts.push(Part { primary, range, offset: it.mapped, is_shared: false });
            it.mapped += primary.len;
        });
    }

    /// Notes that it should have `len` bytes mapped. 0 ends that.
    pub fn expect(self, heap: &mut Heap, len: usize) {
        Vectors::of_mut(heap).change(self, |it| it.expected = len);
        if len > 0 {
            note_peak(heap);
        }
    }

    /// Runs `step` with no other thread changing the vector's mappings, and then forgets the vector
    /// if `step` has taken its addresses.
    pub fn while_busy<'a, T>(
        self,
        heap: &mut HeapGuard<'a>,
        step: impl FnOnce(&mut HeapGuard<'a>) -> T,
    ) -> T {
        let _change = self.get(heap).tag.as_ref().map(TagState::begin_change);
        self.get_mut(heap).is_busy = true;
        heap.finally(step, |heap| {
            Vectors::of_mut(heap).filling.take_if(|id| *id == self);
            let vector = self.get_mut(heap);
            vector.is_busy = false;
            if vector.addresses.len == 0 {
                vector.is_dropped = false;
                self.set_sizes(heap, 0, 0);
                Vectors::of_mut(heap).all.remove(self.0 as usize);
            }
        })
    }
}

fn note_peak(heap: &mut Heap) {
    let in_use = heap.in_use();
    let vectors = Vectors::of_mut(heap);
    vectors.peak_in_use = vectors.peak_in_use.max(in_use + vectors.ahead);
}
