//! Borrowed ranges of device memory.

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use bytemuck::Pod;

use super::view::View;
use crate::error::{Error, Result};

/// A read-only view of device memory, as `&[T]` is of host memory.
///
/// ```
/// # use vmpool::{Pool, testing::HostCard};
/// # let pool = Pool::builder().host(HostCard::new(1 << 30)).build()?;
/// let matrix = pool.stream().alloc_from(&[1_u32, 2, 3, 4, 5, 6])?;
/// let (_header, body) = matrix.split_at(2)?;
/// let rows: Vec<_> = body.chunks(2)?.collect();
/// assert_eq!(rows[1].to_vec()?, [5, 6]);
/// # Ok::<(), vmpool::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct DeviceSlice<'a, T> {
    view: View<'a>,
    pub(super) len: usize,
    elements: PhantomData<&'a [T]>,
}

/// A writable view of device memory, as `&mut [T]` is of host memory.
///
/// ```
/// # use vmpool::{Pool, testing::HostCard};
/// # let pool = Pool::builder().host(HostCard::new(1 << 30)).build()?;
/// let mut buffer = pool.stream().alloc::<u32>(4)?;
/// let (mut front, mut back) = buffer.split_at_mut(2)?;
/// front.upload(&[1, 2])?;
/// back.copy_from(&front)?;
/// assert_eq!(buffer.to_vec()?, [1, 2, 1, 2]);
/// # Ok::<(), vmpool::Error>(())
/// ```
pub struct DeviceSliceMut<'a, T> {
    view: View<'a>,
    pub(super) len: usize,
    elements: PhantomData<&'a mut [T]>,
}

impl<'a, T: Pod> DeviceSlice<'a, T> {
    #[inline]
    pub(crate) fn new(view: View<'a>, len: usize) -> Self {
        Self { view, len, elements: PhantomData }
    }

    /// The same bytes as `U`s, or an error if their address or number does not suit.
    pub fn cast<U: Pod>(self) -> Result<DeviceSlice<'a, U>> {
        let (bytes, size) = (self.len * size_of::<T>(), size_of::<U>());
        if size == 0
            || !bytes.is_multiple_of(size)
            || !self.view.address.is_multiple_of(align_of::<U>())
        {
            let (address, name) = (self.view.address, std::any::type_name::<U>());
            return Err(Error::invalid(format_args!(
                "{bytes} bytes at {address:#x} are no `[{name}]`"
            )));
        }
        Ok(DeviceSlice::new(self.view, bytes / size))
    }

    #[cfg(feature = "cudarc")]
    pub(crate) fn address_field(&self) -> &usize {
        &self.view.address
    }

    #[inline]
    pub(crate) fn view(&self) -> View<'a> {
        self.view
    }

    pub(crate) fn narrow(self, range: impl RangeBounds<usize>) -> Result<Self> {
        // Wide enough that an inclusive bound at `usize::MAX` cannot overflow.
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&before) => before as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => self.len as u128,
        };
        if start > end || end > self.len as u128 {
            let len = self.len;
            return Err(Error::invalid(format_args!(
                "{start}..{end} is out of bounds for length {len}"
            )));
        }
        Ok(Self::new(self.view.offset(start as usize * size_of::<T>()), (end - start) as usize))
    }

    pub(crate) fn check_len(self, other: usize) -> Result<()> {
        if other == self.len {
            return Ok(());
        }
        Err(Error::invalid(format_args!("cannot copy between lengths {} and {other}", self.len)))
    }
}

impl<'a, T: Pod> DeviceSliceMut<'a, T> {
    #[inline]
    pub(crate) fn new(view: View<'a>, len: usize) -> Self {
        Self { view, len, elements: PhantomData }
    }

    /// The elements before `index` and those from it on, or an error if it is past the end.
    pub fn split_at(self, index: usize) -> Result<(Self, Self)> {
        let rest = DeviceSlice::<T>::new(self.view, self.len).narrow(index..)?;
        Ok((Self::new(self.view, index), Self::new(rest.view, rest.len)))
    }

    /// The same bytes as `U`s, or an error if their address or number does not suit.
    pub fn cast<U: Pod>(self) -> Result<DeviceSliceMut<'a, U>> {
        let cast = DeviceSlice::<T>::new(self.view, self.len).cast::<U>()?;
        Ok(DeviceSliceMut::new(cast.view, cast.len))
    }

    #[cfg(feature = "cudarc")]
    pub(crate) fn address_field(&self) -> &usize {
        &self.view.address
    }

    #[inline]
    pub(crate) fn view(&self) -> View<'a> {
        self.view
    }
}
