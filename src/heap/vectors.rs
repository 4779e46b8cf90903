//! The books of large vectors, each a window that grows at its end by whole chunks.
//!
//! What a vector gives up, by a shrink or a drop, is *spare*: still mapped and still taken at home,
//! so that growing again is free. The heap takes it back when it needs memory.

use std::collections::BTreeSet;
use std::ops::Range;

use rustc_hash::FxHashMap;
use slab::Slab;

use crate::placement::{Owner, RangeId, Stamp, StitchedId};
use crate::span::Span;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct VectorId(u32);

/// What a vector asks for.
#[derive(Clone, Copy)]
pub(crate) struct Growth {
    /// The capacity, in bytes.
    pub len: usize,
    pub align: usize,
    /// If set, the addresses span this much from the start and never change.
    pub max_len: Option<usize>,
    /// Orders vectors by when they first stopped being tiny.
    pub rank: u64,
    /// It may start with the memory of a dropped vector.
    pub adopts: bool,
}

/// Where the books of a vector's chunk are kept.
#[derive(Clone, Copy)]
pub(crate) enum Home {
    Range(RangeId),
    /// Overflow is in no range. These addresses do not exist, and only tell it from other chunks.
    Host(Span),
}

/// One chunk of a vector.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub home: Home,
    /// Counted from the vector's start.
    pub place: Span,
    /// It is listed in [`Vectors::sharers`], if perhaps for this vector alone.
    pub is_shared: bool,
}

impl Part {
    pub fn is_overflow(&self) -> bool {
        matches!(self.home, Home::Host(_))
    }

    /// Its addresses in a vector at `start`.
    pub fn at(self, start: usize) -> Span {
        self.place.moved(0, start)
    }
}

pub(crate) struct Vector {
    pub owner: Owner,
    pub addresses: Span,
    /// Where it was before it outgrew its addresses, until it has moved.
    pub former: Vec<Span>,
    /// What is mapped, in order. A shared part is never spare.
    pub parts: Vec<Part>,
    /// Set if it was dropped while others shared its chunks. Its addresses are then a window, which
    /// this keeps mapped, and its parts are only those that nobody else had.
    pub window: Option<StitchedId>,
    /// What it gives up goes back to its owner, a reservation.
    pub is_reserved: bool,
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
    /// Whether it is in [`Vectors::dropped`], in `with_spare` and in `expectant`.
    is_listed: [bool; 3],
    /// That of the first vector to have these addresses.
    rank: u64,
}

impl Vector {
    pub fn capacity(&self) -> usize {
        self.capacity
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
        let first = self.parts.partition_point(|it| it.place.end() <= place.start);
        first..self.parts.partition_point(|it| it.place.start < place.end()).max(first)
    }

    /// Whether it may be keeping overflow mapped that no live vector needs.
    pub fn has_spare_overflow(&self) -> bool {
        let mut spare = self.parts.iter().rev().take_while(|it| it.place.start >= self.capacity);
        self.window.is_some() || spare.any(Part::is_overflow)
    }

    /// No part from this offset on is shared.
    pub fn shared_end(&self) -> usize {
        self.parts.iter().rfind(|it| it.is_shared).map_or(0, |it| it.place.end())
    }
}

#[derive(Default)]
pub(crate) struct Vectors {
    all: Slab<Vector>,
    dropped: BTreeSet<(u64, VectorId)>,
    /// The live ones with spare bytes that they do not expect to need.
    with_spare: BTreeSet<(u64, VectorId)>,
    /// Those that expect to grow. Only a shortage takes their spare bytes.
    expectant: BTreeSet<(u64, VectorId)>,
    spare: usize,
    /// What expectant vectors have beyond their capacity, or are due. Counting both keeps the peak
    /// the same however far the background thread gets.
    ahead: usize,
    /// The most that the heap had in use or expected as a vector grew, since it last took all
    /// spare bytes back.
    pub peak_in_use: usize,
    /// The busy vector that memory is being mapped ahead for. It may grow into what it has already.
    pub filling: Option<VectorId>,
    /// The requests that are looking for memory. Nothing is mapped ahead meanwhile, or one could
    /// lose what it has gathered.
    pub requests: usize,
    /// How many live vectors have each shared chunk, by its home address.
    pub sharers: FxHashMap<usize, usize>,
}

impl Vectors {
    pub fn add(&mut self, owner: Owner, addresses: Span, rank: u64) -> VectorId {
        let vector = Vector {
            owner,
            addresses,
            former: Vec::new(),
            parts: Vec::new(),
            window: None,
            is_reserved: false,
            given_up: Stamp::ANYONE,
            is_dropped: false,
            is_busy: false,
            capacity: 0,
            mapped: 0,
            expected: 0,
            ahead: 0,
            is_listed: [false; 3],
            rank,
        };
        VectorId(self.all.insert(vector) as u32)
    }

    pub fn remove(&mut self, id: VectorId) {
        self.get_mut(id).is_dropped = false;
        self.resize(id, 0, 0);
        self.all.remove(id.0 as usize);
    }

    pub fn get(&self, id: VectorId) -> &Vector {
        &self.all[id.0 as usize]
    }

    pub fn get_mut(&mut self, id: VectorId) -> &mut Vector {
        &mut self.all[id.0 as usize]
    }

    pub fn live_count(&self) -> usize {
        self.all.len() - self.dropped.len()
    }

    pub fn spare(&self) -> usize {
        self.spare
    }

    pub fn note_peak(&mut self, in_use: usize) {
        self.peak_in_use = self.peak_in_use.max(in_use + self.ahead);
    }

    /// Notes that the vector should have `len` bytes mapped. 0 ends that.
    pub fn expect(&mut self, id: VectorId, len: usize) {
        let Vector { capacity, mapped, .. } = *self.get(id);
        self.get_mut(id).expected = len;
        self.resize(id, capacity, mapped);
    }

    /// Stops all mapping ahead until the vectors ask again, and lets the heap have what is mapped.
    pub fn expect_nothing(&mut self) {
        while let Some(&(_, id)) = self.expectant.first() {
            self.expect(id, 0);
        }
    }

    /// Call after a change of `is_dropped` too.
    pub fn resize(&mut self, id: VectorId, capacity: usize, mapped: usize) {
        let vector = &mut self.all[id.0 as usize];
        let (before, after) = (vector.mapped - vector.capacity, mapped - capacity);
        let is_expectant = vector.expected > 0;
        self.spare = self.spare - before + after;
        (vector.capacity, vector.mapped) = (capacity, mapped);
        let ahead = if is_expectant { after + vector.due() } else { 0 };
        self.ahead = self.ahead - std::mem::replace(&mut vector.ahead, ahead) + ahead;
        let lists = [
            (&mut self.dropped, vector.is_dropped),
            (&mut self.with_spare, after > 0 && !vector.is_dropped && !is_expectant),
            (&mut self.expectant, is_expectant),
        ];
        for ((list, belongs), is_listed) in lists.into_iter().zip(&mut vector.is_listed) {
            match (std::mem::replace(is_listed, belongs), belongs) {
                (false, true) => _ = list.insert((vector.rank, id)),
                (true, false) => _ = list.remove(&(vector.rank, id)),
                _ => {}
            }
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
        vector.filter(|it| !it.is_busy && (it.is_dropped || it.mapped > it.capacity))
    }

    fn idle(
        &self,
        list: &BTreeSet<(u64, VectorId)>,
    ) -> impl DoubleEndedIterator<Item = (VectorId, &Vector)> {
        list.iter().map(|&(_, id)| (id, self.get(id))).filter(|(_, vector)| !vector.is_busy)
    }
}
