//! A share of the pool, set aside for work that must not run out midway.

use std::sync::Arc;

use crate::error::Result;
use crate::lane::{Shape, Stream};
use crate::streams::Role;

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
        let role = Role::Reservation { parent: parent.lane().owner };
        let stream = Self::open(shared, &mut shared.enter()?, raw, (role, Some(parent.clone())));
        Ok(Reservation { size: stream.stock(shape)?, stream })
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
        lane.shared.enter().map_or(0, |mut heap| heap.streams.of(lane.owner).allowance)
    }
}
