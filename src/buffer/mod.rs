//! Typed memory that frees itself, and views of it.

mod host;
mod methods;
mod slice;
mod view;

use std::marker::PhantomData;

use bytemuck::Pod;

pub use self::host::HostBuffer;
pub(crate) use self::methods::{read_methods, write_methods};
pub use self::slice::{DeviceSlice, DeviceSliceMut};
pub(crate) use self::view::View;
use crate::error::{Error, Result};
use crate::pool::Block;

/// A fixed number of `T`s in a pool's memory, made by [`Stream::alloc`](crate::Stream::alloc).
///
/// Its copies and fills are queued on its stream. Dropping it, on any thread, frees it in that
/// stream's order, so there is no need to wait for kernels first.
///
/// A view cannot outlive its buffer:
///
/// ```compile_fail,E0505
/// # fn f(buffer: vmpool::DeviceBuffer<u8>) -> vmpool::Result<()> {
/// let view = buffer.slice(..4)?;
/// drop(buffer);
/// view.to_vec()?;
/// # Ok(()) }
/// ```
pub struct DeviceBuffer<T> {
    block: Block,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> DeviceBuffer<T> {
    #[inline]
    pub(crate) fn new(block: Block, len: usize) -> Self {
        Self { block, len, element: PhantomData }
    }

    /// A new buffer on the same stream, with a copy of the contents.
    #[track_caller]
    pub fn try_clone(&self) -> Result<Self> {
        let mut copy = self.stream().alloc(self.len)?;
        copy.copy_from(self)?;
        Ok(copy)
    }

    #[cfg(feature = "cudarc")]
    pub(crate) fn address_field(&self) -> &usize {
        &self.block.address
    }

    #[inline]
    fn view(&self) -> View<'_> {
        View::of(&self.block)
    }
}

read_methods!(DeviceBuffer<T>, '_);
write_methods!(DeviceBuffer<T>);

/// Unlike bytemuck's casts, these two take zero-sized types.
pub(crate) fn bytes_of<T: Pod>(values: &[T]) -> &[u8] {
    bytemuck::try_cast_slice(values).unwrap_or_default()
}

pub(crate) fn bytes_of_mut<T: Pod>(values: &mut [T]) -> &mut [u8] {
    bytemuck::try_cast_slice_mut(values).unwrap_or_default()
}

pub(crate) fn zeroed_on_host<T: Pod>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len)
        .map_err(|()| Error::invalid(format_args!("the host has no room for {len} elements")))
}
