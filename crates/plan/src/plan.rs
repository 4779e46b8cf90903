//! A solved problem, and what can give it memory.

use std::ops::Deref;

use crate::input::{BufferId, Shape};

/// An offset for each buffer. A checker that shares no code with the solver has accepted them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub(crate) shapes: Vec<Shape>,
    pub(crate) offsets: Vec<u64>,
    pub(crate) peak_bytes: u64,
    pub(crate) lower_bound_bytes: u64,
}

impl Plan {
    /// The bytes that the plan needs: where its highest buffer ends.
    pub fn peak_bytes(&self) -> u64 {
        self.peak_bytes
    }

    /// The most bytes that can be live at once. No plan needs fewer, and the best may need more.
    ///
    /// A task graph that runs out of time may report a far weaker bound: the most that one task
    /// uses.
    pub fn lower_bound_bytes(&self) -> u64 {
        self.lower_bound_bytes
    }

    /// Where `buffer` starts, or `None` if the plan has no such buffer.
    pub fn offset(&self, buffer: BufferId) -> Option<u64> {
        self.offsets.get(buffer.index()).copied()
    }

    /// Where each buffer starts, in the order in which they were added.
    pub fn offsets(&self) -> &[u64] {
        &self.offsets
    }

    /// What each buffer asked for, in the order in which they were added.
    pub fn shapes(&self) -> &[Shape] {
        &self.shapes
    }

    /// Takes the plan's peak from `stream`'s pool in one allocation. Nothing that follows allocates
    /// from the pool, so work that has been placed cannot run out of memory midway.
    ///
    /// Given a `vmpool::Stream`, it returns a `vmpool::Result<vmpool::plan::Placed>`.
    ///
    /// # Errors
    /// If the pool is out of memory, or an alignment is not a power of two.
    #[track_caller]
    pub fn place<A: Allocator + ?Sized>(&self, stream: &A) -> A::Output {
        stream.allocate(self)
    }
}

/// What [`Plan::place`] takes memory from. `vmpool::Stream` is one.
pub trait Allocator {
    /// The plan's memory, or the reason that there is none.
    type Output;

    /// Allocates `plan`'s peak, at the alignment that its buffers need.
    #[track_caller]
    fn allocate(&self, plan: &Plan) -> Self::Output;
}

/// Stands in for deref coercion, which a generic argument does not get.
impl<P: Deref<Target: Allocator> + ?Sized> Allocator for P {
    type Output = <P::Target as Allocator>::Output;

    fn allocate(&self, plan: &Plan) -> Self::Output {
        (**self).allocate(plan)
    }
}
