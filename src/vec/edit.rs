//! The methods that add, remove and move a vector's elements.

use bytemuck::Pod;

use super::DeviceVec;
use crate::alloc::{Fallbacks, Stream};
use crate::buffer::{DeviceBuffer, DeviceSlice, DeviceSliceMut, bytes_of};
use crate::error::{Error, Result};
use crate::tuning::UPLOAD_BATCH;

impl<T: Pod> DeviceVec<T> {
    /// A vector with copies of `values`.
    #[track_caller]
    pub fn from_slice(stream: &Stream, values: &[T]) -> Result<Self> {
        let mut vec = Self::new(stream);
        vec.extend_from_slice(values).map(|()| vec)
    }

    /// A new vector on the same stream, with the same contents and maximum capacity.
    #[track_caller]
    pub fn try_clone(&self) -> Result<Self> {
        let mut copy = match self.max_capacity {
            Some(max) => Self::with_max_capacity(self.stream(), max)?,
            None => Self::new(self.stream()),
        };
        copy.extend_from_device(self).map(|()| copy)
    }

    /// Appends an element. Any later work on the stream sees it.
    ///
    /// Each call is a driver call, so prefer [`extend`](Self::extend) for many.
    #[track_caller]
    pub fn push(&mut self, value: T) -> Result<()> {
        self.append_with(1, |mut spare| spare.fill(value))
    }

    /// Removes the last element and returns it. It waits for the stream.
    pub fn pop(&mut self) -> Result<Option<T>> {
        let Some(last) = self.len.checked_sub(1) else { return Ok(None) };
        let value = self.get(last)?;
        self.len = last;
        Ok(Some(value))
    }

    /// Puts `value` at `index`, and moves the elements from there on up by one.
    ///
    /// Like [`remove`](Self::remove), it moves them through a scratch block. If the pool has no room
    /// for all at once they go in pieces. If the driver fails between those, every later use of the
    /// elements fails too.
    #[track_caller]
    pub fn insert(&mut self, index: usize, value: T) -> Result<()> {
        let moving = self.slice(index..)?.len();
        if moving == 0 || size_of::<T>() == 0 {
            return self.push(value);
        }
        let mut scratch = self.scratch(moving + 1)?;
        self.append_around(index, 1, |vec| {
            // From the end down, a piece at a time. The last piece brings the new value along.
            let piece = scratch.len();
            vec.view().move_in_steps((0..=moving / piece).map(|done| {
                let end = vec.len - done * piece;
                if end - index >= piece {
                    return vec.relay(end - piece, &scratch, 0, piece, end - piece + 1);
                }
                scratch.set(0, value)?;
                vec.relay(index, &scratch, 1, end - index, index)
            }))
        })
    }

    /// Takes out the element at `index`, and moves the later ones down. It waits for the stream.
    pub fn remove(&mut self, index: usize) -> Result<T> {
        let value = self.get(index)?;
        if size_of::<T>() > 0 {
            self.own(index..self.len - 1)?;
            let scratch = self.scratch(self.len - index - 1)?;
            let starts = (index + 1..self.len).step_by(scratch.len().max(1));
            self.view().move_in_steps(starts.map(|from| {
                self.relay(from, &scratch, 0, scratch.len().min(self.len - from), from - 1)
            }))?;
        }
        self.len -= 1;
        Ok(value)
    }

    /// Takes out the element at `index`, and puts the last in its place. It waits for the stream.
    pub fn swap_remove(&mut self, index: usize) -> Result<T> {
        let value = self.get(index)?;
        let last = self.len - 1;
        if index < last {
            self.own(index..index + 1)?;
            self.at(index).copy_from(self.at(last), size_of::<T>())?;
        }
        self.len = last;
        Ok(value)
    }

    /// Appends copies of `values`.
    #[track_caller]
    pub fn extend_from_slice(&mut self, values: &[T]) -> Result<()> {
        self.append_with(values.len(), |mut spare| spare.upload(values))
    }

    /// Appends a copy of other device memory.
    #[track_caller]
    pub fn extend_from_device<'s>(&mut self, values: impl Into<DeviceSlice<'s, T>>) -> Result<()> {
        let values = values.into();
        self.append_with(values.len(), |mut spare| spare.copy_from(values))
    }

    /// Appends all that `values` yields, or on failure none of it.
    ///
    /// An iterator that knows its length is uploaded in batches. Any other is first gathered in
    /// host memory.
    #[track_caller]
    pub fn extend(&mut self, values: impl IntoIterator<Item = T>) -> Result<()> {
        let mut values = values.into_iter();
        let count = match values.size_hint() {
            (lower, Some(upper)) if lower == upper => lower,
            (lower, _) => {
                // An endless iterator is refused here, before it fills the host's memory.
                self.prepare(lower, true).map(|prepared| self.abandon(prepared))?;
                return self.extend_from_slice(&values.collect::<Vec<_>>());
            }
        };
        let per_batch = UPLOAD_BATCH.div_ceil(size_of::<T>().max(1));
        self.append_with(count, |spare| {
            let mut batch = Vec::with_capacity(count.min(per_batch));
            for done in (0..count).step_by(per_batch) {
                let wanted = per_batch.min(count - done);
                batch.clear();
                batch.extend(values.by_ref().take(wanted));
                if batch.len() < wanted {
                    return Err(misreported());
                }
                spare.view().offset(done * size_of::<T>()).upload(bytes_of(&batch))?;
            }
            values.next().map_or(Ok(()), |_| Err(misreported()))
        })
    }

    /// Moves all of `other`'s elements to the end of this vector, and leaves it empty.
    #[track_caller]
    pub fn append(&mut self, other: &mut Self) -> Result<()> {
        self.extend_from_device(&*other)?;
        other.clear();
        Ok(())
    }

    /// Moves the elements from `at` on into a new vector.
    #[track_caller]
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        let mut tail = Self::new(self.stream());
        tail.extend_from_device(self.slice(at..)?)?;
        self.len = at;
        Ok(tail)
    }

    /// Sets the length, filling any new elements with `value`.
    #[track_caller]
    pub fn resize(&mut self, len: usize, value: T) -> Result<()> {
        self.append_with(len.saturating_sub(self.len), |mut spare| spare.fill(value))?;
        self.len = len;
        Ok(())
    }

    /// Shortens the vector to at most `len`. The capacity stays.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Removes every element. The capacity stays.
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Adds the `count` elements that `write` puts in the spare capacity.
    #[track_caller]
    fn append_with(
        &mut self,
        count: usize,
        write: impl FnOnce(DeviceSliceMut<'_, T>) -> Result<()>,
    ) -> Result<()> {
        self.append_around(self.len, count, |vec| {
            write(DeviceSliceMut::new(vec.at(vec.len), count))
        })
    }

    /// Reserves `count` more elements, lets `write` change all from `first` on, and adds them to the
    /// length.
    #[track_caller]
    fn append_around(
        &mut self,
        first: usize,
        count: usize,
        write: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        self.reserve(count)?;
        self.own(first..self.len + count)?;
        write(self)?;
        self.len += count;
        Ok(())
    }

    /// Room for `len` elements on their way, or for as many as the pool has.
    fn scratch(&self, mut len: usize) -> Result<DeviceBuffer<T>> {
        loop {
            let _fallbacks = (len > 1).then(Fallbacks::none);
            match self.stream().alloc(len) {
                Err(error) if error.is_out_of_memory() && len > 1 => len = len.div_ceil(8),
                outcome => return outcome,
            }
        }
    }

    /// The driver's copies must not overlap. So this copies `count` elements from `from` into
    /// `scratch`, after the `ready` ones that it has, and then all of those to `to`.
    fn relay(
        &self,
        from: usize,
        scratch: &DeviceBuffer<T>,
        ready: usize,
        count: usize,
        to: usize,
    ) -> Result<()> {
        let (scratch, size) = (scratch.as_slice().view(), size_of::<T>());
        scratch.offset(ready * size).copy_from(self.at(from), count * size)?;
        self.at(to).copy_from(scratch, (ready + count) * size)
    }
}

fn misreported() -> Error {
    Error::invalid("the iterator yielded another number of elements than its size hint promised")
}
