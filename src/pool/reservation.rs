//! A share of the pool, set aside for work that must not run out midway.

use std::sync::Arc;

use super::lane::{Role, Stream};
use super::shape::Shape;
use super::state::State;
use crate::error::Result;
use crate::placement::{UNIT, round_up};

/// Memory that only one piece of work can use. Made by [`Stream::reserve`].
///
/// It is real memory and not just a share of the limit, so neither the pool's other users nor
/// another process can take it. Allocate through [`stream`](Self::stream): each block is charged
/// its size rounded up to 256 bytes, and its free is credited back, on whatever thread it happens.
///
/// What is unused returns to the pool when this value and every clone of its stream are gone.
#[derive(Debug)]
pub struct Reservation {
    stream: Stream,
    size: usize,
}

impl Stream {
    /// Sets `bytes` aside for work on this stream, or fails now if the pool cannot.
    pub fn reserve(&self, bytes: usize) -> Result<Reservation> {
        let (shape, parent) = (Shape::of::<u8>(bytes, 1)?, self.primary());
        let (shared, raw) = (&parent.lane().shared, Arc::clone(&parent.lane().raw));
        shared.born.check()?;
        let role = Role::Reservation { parent: parent.clone() };
        let stream = Self::open(shared, &mut shared.lock(), raw, role);
        let size = round_up(bytes, UNIT);
        if size > 0 {
            let (state, lane) = (&mut *shared.lock(), stream.lane());
            // A private lane keeps what it frees.
            let (_, ticket) = state.take_from_heap(lane, shape)?;
            state.heap.free(ticket, state.heap.now(lane.owner));
            state.account(lane.owner).allowance = size;
        }
        Ok(Reservation { stream, size })
    }
}

impl State {
    /// Takes back what reservations have drawn from the rest of the pool and freed since.
    pub(super) fn shed_surpluses(&mut self) {
        for pointer in self.lanes().collect::<Vec<_>>() {
            // SAFETY: `self` is borrowed from the lock, and the lane is in its account.
            let lane = unsafe { pointer.get() };
            if let Role::Reservation { parent } = &lane.role {
                let allowance = self.account(lane.owner).allowance;
                self.heap.shed(lane.owner, allowance, parent.lane().owner);
            }
        }
    }
}

impl Reservation {
    /// The reserving stream, in a form whose buffers, vectors and arenas are charged here.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The bytes set aside.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The bytes not yet charged to a block.
    pub fn remaining(&self) -> usize {
        let lane = self.stream.lane();
        if lane.born.is_current() { lane.shared.lock().account(lane.owner).allowance } else { 0 }
    }
}
