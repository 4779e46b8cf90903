//! Views cut into parts, and copies from one part of a view to another.

use std::ops::RangeBounds;

use bytemuck::Pod;

use super::slice::{DeviceSlice, DeviceSliceMut};
use super::view::View;
use crate::alloc::{Block, Shape};
use crate::error::{Error, Result};
use crate::tuning::COPY_SCRATCH;

impl<'a, T: Pod> DeviceSlice<'a, T> {
    pub(crate) fn into_chunks(
        self,
        size: usize,
    ) -> Result<impl DoubleEndedIterator<Item = Self> + ExactSizeIterator + use<'a, T>> {
        if size == 0 {
            return Err(Error::invalid("a chunk must have at least one element"));
        }
        Ok((0..self.len).step_by(size).map(move |start| {
            Self::new(self.view().offset(start * size_of::<T>()), size.min(self.len - start))
        }))
    }
}

impl<T: Pod> DeviceSliceMut<'_, T> {
    #[track_caller]
    pub(crate) fn shift(self, from: impl RangeBounds<usize>, to: usize) -> Result<()> {
        let from = self.slice(from)?;
        let to = self.slice(to..)?.narrow(..from.len)?;
        copy_overlapping(to.view(), from.view(), from.len * size_of::<T>())
    }
}

/// The driver's copies must not overlap. So this goes in steps, starting at the end that is
/// overwritten first, and by way of scratch memory if the steps would otherwise be short.
#[track_caller]
fn copy_overlapping(to: View<'_>, from: View<'_>, len: usize) -> Result<()> {
    let distance = to.address.abs_diff(from.address);
    if distance == 0 || len == 0 {
        return Ok(());
    }
    let step = len.min(distance.max(COPY_SCRATCH));
    let scratch = match distance < step {
        true => Some(Block::new(to.stream, Shape::of::<u8>(step, 1)?)?),
        false => None,
    };
    to.move_in_steps((0..len).step_by(step).map(|done| {
        let bytes = step.min(len - done);
        let at = if to.address < from.address { done } else { len - done - bytes };
        let mut source = from.offset(at);
        if let Some(scratch) = scratch.as_ref().map(View::of) {
            scratch.copy_from(source, bytes)?;
            source = scratch;
        }
        to.offset(at).copy_from(source, bytes)
    }))
}
