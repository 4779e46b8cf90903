//! Offsets for buffers whose lifetimes are known before anything runs.
//!
//! Describe the buffers as [`Lifetimes`] or as a [`TaskGraph`], and solve. The [`Plan`] gives each
//! buffer an offset, so that buffers which are never in use together share bytes. Solving needs no
//! GPU. [`Plan::place`] then takes the memory from a pool, and hands it out as typed views.
//!
//! ```
//! use std::time::Duration;
//! use vmpool::plan::Lifetimes;
//!
//! let mut query = Lifetimes::new();
//! let scanned = query.add(0..2, 4096, 256)?;
//! let filtered = query.add(1..3, 1024, 256)?;
//! let sorted = query.add(2..4, 4096, 256)?;
//!
//! let plan = query.solve(Duration::from_secs(1))?;
//! assert_eq!(plan.peak_bytes(), 5120);
//! assert_eq!(plan.offset(scanned), plan.offset(sorted));
//! assert_ne!(plan.offset(scanned), plan.offset(filtered));
//! # Ok::<(), vmpool::plan::PlanError>(())
//! ```

#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use bytemuck::Pod;
pub use vmpool_plan::{BufferId, Lifetimes, Plan, PlanError, TaskGraph, TaskId};

use crate::alloc::Stream;
use crate::buffer::{DeviceBuffer, DeviceSlice, DeviceSliceMut};
use crate::error::{Error, Result};

impl vmpool_plan::Allocator for Stream {
    type Output = Result<Placed>;

    #[track_caller]
    fn allocate(&self, plan: &Plan) -> Result<Placed> {
        let alignments = || plan.shapes().iter().map(|shape| shape.alignment);
        if let Some(odd) = alignments().find(|alignment| !alignment.is_power_of_two()) {
            return Err(Error::invalid(format_args!(
                "cannot place a plan with an alignment of {odd}, which is not a power of two"
            )));
        }
        let alignment = alignments().max().unwrap_or(1);
        let memory = self.alloc_aligned(plan.peak_bytes() as usize, alignment as usize)?;
        Ok(Placed { plan: plan.clone(), memory })
    }
}

/// A plan's memory, made by [`Plan::place`]. Dropping it frees it in its stream's order.
///
/// A buffer keeps its contents until one that shares its bytes is written, which the plan allows
/// only outside its lifetime. Before its first write they are unspecified.
#[derive(Debug)]
pub struct Placed {
    plan: Plan,
    memory: DeviceBuffer<u8>,
}

impl Placed {
    /// Starts a step: a set of views that are held together. They all end before the next begins.
    ///
    /// ```compile_fail,E0499
    /// # use vmpool::plan::{BufferId, Placed};
    /// # fn f(mut placed: Placed, early: BufferId, late: BufferId) -> vmpool::Result<()> {
    /// let early = placed.views().take::<u8>(early)?;
    /// placed.views().take::<u8>(late)?.fill(0)?;
    /// early.to_vec()?;
    /// # Ok(()) }
    /// ```
    pub fn views(&mut self) -> Views<'_> {
        Views { plan: &self.plan, memory: self.memory.as_slice(), taken: BTreeMap::new() }
    }
}

/// Hands out views of a [`Placed`] plan's buffers, and refuses any two that share bytes.
#[derive(Debug)]
pub struct Views<'a> {
    plan: &'a Plan,
    /// Borrowed exclusively for `'a`, so each part of it may be handed out for writing once.
    memory: DeviceSlice<'a, u8>,
    /// The parts handed out: start -> (end, buffer).
    taken: BTreeMap<u64, (u64, BufferId)>,
}

impl<'a> Views<'a> {
    /// The whole of `buffer`, as `T`s.
    ///
    /// Its copies and fills are queued on the stream that the plan was placed on. If kernels use it
    /// on another, order them before the next use of its bytes, as with [`Stream::wait_for`].
    ///
    /// # Errors
    /// If it shares bytes with a view taken from here before, or is no buffer of this plan, or its
    /// size or its declared alignment does not suit `T`.
    pub fn take<T: Pod>(&mut self, buffer: BufferId) -> Result<DeviceSliceMut<'a, T>> {
        let start = self.plan.offset(buffer).ok_or(PlanError::UnknownBuffer(buffer))?;
        let shape = self.plan.shapes()[buffer.index()];
        let end = start + shape.size;
        // Going by the address would let this succeed or fail with the solver's choice of offsets.
        if shape.alignment < align_of::<T>() as u64 {
            let (name, needed) = (std::any::type_name::<T>(), align_of::<T>());
            return Err(Error::invalid(format_args!(
                "{buffer} was planned with an alignment of {}, but `{name}` needs {needed}",
                shape.alignment
            )));
        }
        let part = self.memory.slice(start as usize..end as usize)?.cast::<T>()?;
        if start < end {
            match self.taken.range(..end).next_back() {
                Some((_, &(_, other))) if other == buffer => {
                    return Err(Error::invalid(format_args!("{buffer} is already taken")));
                }
                Some((_, &(other_end, other))) if other_end > start => {
                    return Err(PlanError::Overlap(other, buffer).into());
                }
                _ => self.taken.insert(start, (end, buffer)),
            };
        }
        Ok(DeviceSliceMut::new(part.view(), part.len()))
    }
}

/// An [`InvalidRequest`](crate::ErrorKind::InvalidRequest) with the same message.
impl From<PlanError> for Error {
    fn from(error: PlanError) -> Self {
        Self::invalid(error)
    }
}
