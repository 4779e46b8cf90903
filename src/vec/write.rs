//! The writable views of a vector. Each first copies the chunks in it that a fork shares.

use std::ops::{Range, RangeBounds};

use bytemuck::Pod;

use super::DeviceVec;
use crate::alloc::StreamUses;
use crate::buffer::{DeviceSliceMut, View, writes_through_slice_mut};
use crate::error::Result;

impl<T: Pod> DeviceVec<T> {
    /// A writable view of every element.
    ///
    /// If what a [fork](Self::fork) shares cannot be copied, the view has address 0, and all work
    /// on it fails with the reason.
    pub fn as_mut_slice(&mut self) -> DeviceSliceMut<'_, T> {
        self.writable(0..self.len)
    }

    /// The room past the last element, for a kernel to write before [`set_len`](Self::set_len).
    ///
    /// A fork shares some of it only after the vector has been shortened. The terms of
    /// [`as_mut_slice`](Self::as_mut_slice) then apply.
    pub fn spare_capacity_mut(&mut self) -> DeviceSliceMut<'_, T> {
        self.writable(self.len..self.capacity())
    }

    /// A writable view of some elements, or an error if `range` is out of bounds.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<DeviceSliceMut<'_, T>> {
        let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
        self.unshare(bounds)?;
        let part = self.slice(bounds)?;
        Ok(DeviceSliceMut::new(part.view(), part.len()))
    }

    #[inline]
    fn writable(&mut self, range: Range<usize>) -> DeviceSliceMut<'_, T> {
        let view = match self.own(range.clone()) {
            Ok(()) => self.at(range.start),
            Err(error) => {
                self.refusal = StreamUses::default();
                self.refusal.refuse(error);
                View { address: 0, uses: &self.refusal, ..self.view() }
            }
        };
        DeviceSliceMut::new(view, range.len())
    }
}

writes_through_slice_mut!(DeviceVec<T>);
