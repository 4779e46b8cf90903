//! The books of large vectors, each a window that grows at its end by whole chunks.
//!
//! What a vector gives up, by a shrink or a drop, is *spare*: still mapped and still taken at home,
//! so that growing again is free. The heap takes it back when it needs memory.

use slab::Slab;

use crate::placement::{Owner, RangeId, Span, Tag};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct VectorId(u32);

/// What a vector asks for.
#[derive(Clone, Copy)]
pub(crate) struct Growth {
    /// The capacity, in bytes.
    pub len: usize,
    pub align: usize,
    /// If set, the addresses span this much from the start and never change.
    pub max_len: Option<usize>,
}

pub(crate) struct Vector {
    pub owner: Owner,
    pub addresses: Span,
    /// Where it was before it outgrew its addresses, until it has moved.
    pub former: Vec<Span>,
    /// The homes of what is mapped, in order.
    pub ranges: Vec<RangeId>,
    /// When it last gave up memory.
    pub given_up: Tag,
    /// Its addresses and memory wait for the next new vector.
    pub is_dropped: bool,
    /// A thread is changing its mappings, with the heap unlocked.
    pub is_busy: bool,
    capacity: usize,
    mapped: usize,
    is_listed: bool,
}

impl Vector {
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Its capacity and its spare bytes.
    pub fn mapped(&self) -> usize {
        self.mapped
    }
}

#[derive(Default)]
pub(crate) struct Vectors {
    all: Slab<Vector>,
    /// Those that are dropped or may have spare bytes, oldest first.
    listed: Vec<VectorId>,
    spare: usize,
}

impl Vectors {
    pub fn add(&mut self, owner: Owner, addresses: Span) -> VectorId {
        let vector = Vector {
            owner,
            addresses,
            former: Vec::new(),
            ranges: Vec::new(),
            given_up: Tag::ANYONE,
            is_dropped: false,
            is_busy: false,
            capacity: 0,
            mapped: 0,
            is_listed: false,
        };
        VectorId(self.all.insert(vector) as u32)
    }

    pub fn remove(&mut self, id: VectorId) {
        self.resize(id, 0, 0);
        self.listed.retain(|&other| other != id);
        self.all.remove(id.0 as usize);
    }

    pub fn get(&self, id: VectorId) -> &Vector {
        &self.all[id.0 as usize]
    }

    pub fn get_mut(&mut self, id: VectorId) -> &mut Vector {
        &mut self.all[id.0 as usize]
    }

    pub fn spare(&self) -> usize {
        self.spare
    }

    pub fn resize(&mut self, id: VectorId, capacity: usize, mapped: usize) {
        let vector = &mut self.all[id.0 as usize];
        self.spare = self.spare - (vector.mapped - vector.capacity) + (mapped - capacity);
        (vector.capacity, vector.mapped) = (capacity, mapped);
        if (mapped > capacity || vector.is_dropped) && !vector.is_listed {
            vector.is_listed = true;
            self.listed.push(id);
        }
    }

    /// The vectors that are dropped or have spare bytes, and that no thread is busy with.
    pub fn idle(&self) -> impl DoubleEndedIterator<Item = (VectorId, &Vector)> {
        let listed = self.listed.iter().map(|&id| (id, self.get(id)));
        listed.filter(|(_, it)| !it.is_busy && (it.is_dropped || it.mapped > it.capacity))
    }

    /// Keeps [`idle`](Self::idle) quick.
    pub fn prune(&mut self) {
        self.listed.retain(|id| {
            let vector = &mut self.all[id.0 as usize];
            vector.is_listed = vector.is_dropped || vector.mapped > vector.capacity;
            vector.is_listed
        });
    }
}
