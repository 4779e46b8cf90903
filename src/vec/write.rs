//! The writable views of a vector, and the writes that go through them. Each first copies what it
//! could change of a fork's.

use std::ops::{Range, RangeBounds};

use bytemuck::Pod;

use super::DeviceVec;
use crate::alloc::{Stream, StreamUses};
use crate::buffer::{DeviceSlice, DeviceSliceMut, View};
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

    /// Writable views of the elements before `index` and of those from it on, or an error if it is
    /// past the end.
    pub fn split_at_mut(
        &mut self,
        index: usize,
    ) -> Result<(DeviceSliceMut<'_, T>, DeviceSliceMut<'_, T>)> {
        self.slice_mut(..)?.split_at(index)
    }

    /// As [`chunks`](Self::chunks), but writable.
    pub fn chunks_mut(
        &mut self,
        size: usize,
    ) -> Result<
        impl DoubleEndedIterator<Item = DeviceSliceMut<'_, T>> + ExactSizeIterator + use<'_, T>,
    > {
        self.unshare(..)?;
        Ok(self.chunks(size)?.map(|chunk| DeviceSliceMut::new(chunk.view(), chunk.len())))
    }

    /// A writable view whose work is queued on `stream`, after what is queued on this memory so
    /// far. Later copies and fills, and the free, are ordered after that work.
    pub fn on<'s>(&'s mut self, stream: &'s Stream) -> Result<DeviceSliceMut<'s, T>> {
        self.unshare(..)?;
        Ok(DeviceSliceMut::new(self.view().on(stream)?, self.len))
    }

    /// Queues a copy from `from`, which is as long and is free for reuse on return.
    pub fn upload(&mut self, from: &[T]) -> Result<()> {
        self.as_slice().check_len(from.len())?;
        self.slice_mut(..)?.upload(from)
    }

    /// Queues a copy from other device memory, which is as long. If that has another stream, the
    /// copy is ordered with the work there.
    pub fn copy_from<'s>(&mut self, from: impl Into<DeviceSlice<'s, T>>) -> Result<()> {
        let from = from.into();
        self.as_slice().check_len(from.len())?;
        self.slice_mut(..)?.copy_from(from)
    }

    /// Queues a copy of the elements in `from` to those that start at `to`.
    ///
    /// The two may overlap. The copy then goes in steps, so a driver failure can leave it partly
    /// done, and it may allocate up to 4 MiB on the stream.
    #[track_caller]
    pub fn copy_within(&mut self, from: impl RangeBounds<usize>, to: usize) -> Result<()> {
        let from = (from.start_bound().cloned(), from.end_bound().cloned());
        self.unshare(to..to.saturating_add(self.slice(from)?.len()))?;
        DeviceSliceMut::<T>::new(self.view(), self.len).shift(from, to)
    }

    /// Queues a write of `value` to every element.
    pub fn fill(&mut self, value: T) -> Result<()> {
        self.slice_mut(..)?.fill(value)
    }

    /// Queues a write of one element.
    pub fn set(&mut self, index: usize, value: T) -> Result<()> {
        self.slice_mut(index..=index)?.fill(value)
    }

    #[inline]
    fn writable(&mut self, range: Range<usize>) -> DeviceSliceMut<'_, T> {
        let view = match self.own(range.clone()) {
            Ok(()) => self.at(range.start),
            Err(error) => {
                self.refusal = StreamUses::refusing(error);
                View { address: 0, uses: &self.refusal, ..self.view() }
            }
        };
        DeviceSliceMut::new(view, range.len())
    }
}
