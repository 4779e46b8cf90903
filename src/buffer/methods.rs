//! The methods that buffers, vectors and slices share, as inherent methods so that using them
//! takes no import. Each type supplies a `len` field and a private `view()`.

use super::slice::{DeviceSlice, DeviceSliceMut};

/// `$life` is how long the views and the stream that these methods return may live.
macro_rules! read_methods {
    ($type:ident<$($borrow:lifetime,)? T>, $life:lifetime) => {
        $crate::buffer::read_methods!(without split_at: $type<$($borrow,)? T>, $life);

        impl<$($borrow,)? T: bytemuck::Pod> $type<$($borrow,)? T> {
            /// The elements before `index` and those from it on, or an error if it is past the end.
            pub fn split_at(
                &self,
                index: usize,
            ) -> $crate::Result<($crate::DeviceSlice<$life, T>, $crate::DeviceSlice<$life, T>)> {
                Ok((self.slice(..index)?, self.slice(index..)?))
            }
        }
    };
    (without split_at: $type:ident<$($borrow:lifetime,)? T>, $life:lifetime) => {
        impl<$($borrow,)? T: bytemuck::Pod> $type<$($borrow,)? T> {
            /// The number of elements.
            #[inline]
            pub fn len(&self) -> usize {
                self.len
            }

            /// Whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.len == 0
            }

            /// The first element's address, as a `CUdeviceptr` for kernels. It may be 0 where
            /// there are no bytes.
            #[inline]
            pub fn address(&self) -> u64 {
                self.view().address as u64
            }

            /// The stream on which copies and fills of this memory are queued.
            pub fn stream(&self) -> &$life $crate::Stream {
                self.view().stream
            }

            /// A view of every element.
            pub fn as_slice(&self) -> $crate::DeviceSlice<$life, T> {
                $crate::DeviceSlice::new(self.view(), self.len)
            }

            /// A view of some elements, or an error if `range` is out of bounds.
            pub fn slice(
                &self,
                range: impl std::ops::RangeBounds<usize>,
            ) -> $crate::Result<$crate::DeviceSlice<$life, T>> {
                self.as_slice().narrow(range)
            }

            /// Views of `size` elements each, of which the last may be shorter. 0 is an error.
            pub fn chunks(
                &self,
                size: usize,
            ) -> $crate::Result<
                impl DoubleEndedIterator<Item = $crate::DeviceSlice<$life, T>>
                + ExactSizeIterator
                + use<$life, T>,
            > {
                self.as_slice().into_chunks(size)
            }

            /// A read-only view whose work is queued on `stream`, after what is queued on this
            /// memory so far. Later copies and fills, and the free, are ordered after that work.
            ///
            /// Any number can exist at once. For kernels on several streams to read side by side,
            /// take all the views before launching any.
            pub fn as_slice_on<'s>(
                &'s self,
                stream: &'s $crate::Stream,
            ) -> $crate::Result<$crate::DeviceSlice<'s, T>> {
                Ok($crate::DeviceSlice::new(self.view().on(stream)?, self.len))
            }

            /// Copies every element into `to`, which is as long. It waits for the stream.
            pub fn download(&self, to: &mut [T]) -> $crate::Result<()> {
                self.as_slice().check_len(to.len())?;
                self.view().download($crate::buffer::bytes_of_mut(to))
            }

            /// Copies every element to the host. It waits for the stream.
            pub fn to_vec(&self) -> $crate::Result<Vec<T>> {
                let mut values = $crate::buffer::zeroed_on_host(self.len)?;
                self.download(&mut values).map(|()| values)
            }

            /// Copies one element to the host. It waits for the stream.
            pub fn get(&self, index: usize) -> $crate::Result<T> {
                let mut value = [T::zeroed()];
                self.slice(index..=index)?.download(&mut value).map(|()| value[0])
            }

            /// Says that kernels on `stream` use this memory too, so that once it is freed it is
            /// not reused until all that `stream` had queued by then is done.
            ///
            /// It does not make `stream` wait for earlier writes:
            /// [`Stream::wait_for`](crate::Stream::wait_for) does.
            pub fn record_use(&self, stream: &$crate::Stream) -> $crate::Result<()> {
                self.view().record_use(stream)
            }
        }

        impl<$($borrow,)? 'r, T: bytemuck::Pod> From<&'r $type<$($borrow,)? T>>
            for $crate::DeviceSlice<'r, T>
        {
            fn from(memory: &'r $type<$($borrow,)? T>) -> Self {
                memory.as_slice()
            }
        }

        impl<$($borrow,)? T: bytemuck::Pod> std::fmt::Debug for $type<$($borrow,)? T> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let address = self.address();
                let address = format_args!("{address:#x}");
                let mut fields = f.debug_struct(stringify!($type));
                fields.field("address", &address).field("len", &self.len).finish()
            }
        }
    };
}

/// For memory that a write can reach as it is.
macro_rules! write_methods {
    ($type:ident<$($borrow:lifetime,)? T>) => {
        $crate::buffer::writes_through_slice_mut!($type<$($borrow,)? T>);

        impl<$($borrow,)? T: bytemuck::Pod> $type<$($borrow,)? T> {
            /// A writable view of every element.
            pub fn as_mut_slice(&mut self) -> $crate::DeviceSliceMut<'_, T> {
                $crate::DeviceSliceMut::new(self.view(), self.len)
            }

            /// A writable view of some elements, or an error if `range` is out of bounds.
            pub fn slice_mut(
                &mut self,
                range: impl std::ops::RangeBounds<usize>,
            ) -> $crate::Result<$crate::DeviceSliceMut<'_, T>> {
                let part = self.slice(range)?;
                Ok($crate::DeviceSliceMut::new(part.view(), part.len()))
            }
        }
    };
}

/// The writes that need nothing of a type but `slice_mut`, where a vector copies what a fork shares.
macro_rules! writes_through_slice_mut {
    ($type:ident<$($borrow:lifetime,)? T>) => {
        impl<$($borrow,)? T: bytemuck::Pod> $type<$($borrow,)? T> {
            /// A writable view whose work is queued on `stream`, after what is queued on this
            /// memory so far. Later copies and fills, and the free, are ordered after that work.
            pub fn on<'s>(
                &'s mut self,
                stream: &'s $crate::Stream,
            ) -> $crate::Result<$crate::DeviceSliceMut<'s, T>> {
                let all = self.slice_mut(..)?;
                Ok($crate::DeviceSliceMut::new(all.view().on(stream)?, all.len()))
            }

            /// Queues a copy from `from`, which is as long and is free for reuse on return.
            ///
            /// An upload of more than 4 MiB waits for the stream.
            pub fn upload(&mut self, from: &[T]) -> $crate::Result<()> {
                self.as_slice().check_len(from.len())?;
                self.slice_mut(..)?.view().upload($crate::buffer::bytes_of(from))
            }

            /// Queues a copy from other device memory, which is as long. If that has another
            /// stream, the copy is ordered with the work there.
            pub fn copy_from<'s>(
                &mut self,
                from: impl Into<$crate::DeviceSlice<'s, T>>,
            ) -> $crate::Result<()> {
                let from = from.into();
                self.as_slice().check_len(from.len())?;
                self.slice_mut(..)?.view().copy_from(from.view(), from.len() * size_of::<T>())
            }

            /// Queues a write of `value` to every element.
            pub fn fill(&mut self, value: T) -> $crate::Result<()> {
                let bytes = self.len * size_of::<T>();
                self.slice_mut(..)?.view().fill($crate::buffer::bytes_of(&[value]), bytes)
            }

            /// Queues a write of one element.
            pub fn set(&mut self, index: usize, value: T) -> $crate::Result<()> {
                self.slice_mut(index..=index)?.fill(value)
            }

            /// Writable views of the elements before `index` and of those from it on, or an error
            /// if it is past the end.
            pub fn split_at_mut(
                &mut self,
                index: usize,
            ) -> $crate::Result<($crate::DeviceSliceMut<'_, T>, $crate::DeviceSliceMut<'_, T>)> {
                self.slice_mut(..)?.split_at(index)
            }

            /// As [`chunks`](Self::chunks), but writable.
            pub fn chunks_mut(
                &mut self,
                size: usize,
            ) -> $crate::Result<
                impl DoubleEndedIterator<Item = $crate::DeviceSliceMut<'_, T>>
                + ExactSizeIterator
                + use<'_, T>,
            > {
                let all = self.slice_mut(..)?;
                let all = $crate::DeviceSlice::<T>::new(all.view(), all.len());
                let chunks = all.into_chunks(size)?;
                Ok(chunks.map(|it| $crate::DeviceSliceMut::new(it.view(), it.len())))
            }

            /// Queues a copy of the elements in `from` to those that start at `to`.
            ///
            /// The two may overlap. The copy then goes in steps, and may allocate up to 4 MiB on the
            /// stream. If the driver fails between two steps, every later use of the memory fails too.
            #[track_caller]
            pub fn copy_within(
                &mut self,
                from: impl std::ops::RangeBounds<usize>,
                to: usize,
            ) -> $crate::Result<()> {
                let from = (from.start_bound().cloned(), from.end_bound().cloned());
                let len = self.slice(from)?.len();
                // Only the target has to be writable.
                self.slice_mut(to..to.saturating_add(len))?;
                $crate::DeviceSliceMut::<T>::new(self.view(), self.len).shift(from, to)
            }
        }
    };
}

read_methods!(DeviceSlice<'a, T>, 'a);
read_methods!(without split_at: DeviceSliceMut<'a, T>, '_);
write_methods!(DeviceSliceMut<'a, T>);

pub(crate) use {read_methods, write_methods, writes_through_slice_mut};
