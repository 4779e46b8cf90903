//! A vector in device memory that grows without copying.

mod edit;
mod growth;

use std::marker::PhantomData;

use bytemuck::Pod;

use crate::buffer::{DeviceSliceMut, View, read_methods, write_methods};
use crate::error::{Error, Result};
use crate::pool::{Block, Stream};

/// A `Vec<T>` in device memory. Methods have `Vec`'s names and meanings, and return an error where
/// `Vec` would panic.
///
/// Up to half a granule (1 MiB) it is an ordinary block, and doubles by copying. From there on it
/// has addresses of its own and grows by mapping more chunks, with no copy and almost no slack. If
/// it outgrows those addresses, its chunks are mapped again at new ones.
/// [`with_max_capacity`](Self::with_max_capacity) makes one whose address never changes.
///
/// A growth that fails leaves the address, the length and the contents as they were.
///
/// ```
/// # use vmpool::{DeviceVec, Pool, testing::HostCard};
/// # let pool = Pool::builder().host(HostCard::new(1 << 30)).build()?;
/// let mut squares = DeviceVec::new(pool.stream());
/// squares.extend((0..1000_u32).map(|n| n * n))?;
/// squares.push(7)?;
/// assert_eq!(squares.slice(998..)?.to_vec()?, [996_004, 998_001, 7]);
/// # Ok::<(), vmpool::Error>(())
/// ```
///
/// A view cannot outlive its vector:
///
/// ```compile_fail,E0505
/// # fn f(vec: vmpool::DeviceVec<u8>) -> vmpool::Result<()> {
/// let view = vec.slice(..4)?;
/// drop(vec);
/// view.to_vec()?;
/// # Ok(()) }
/// ```
///
/// Nor can it see the vector grow, which may move it:
///
/// ```compile_fail,E0502
/// # fn f(mut vec: vmpool::DeviceVec<u8>) -> vmpool::Result<()> {
/// let view = vec.slice(..4)?;
/// vec.push(1)?;
/// view.to_vec()?;
/// # Ok(()) }
/// ```
///
/// Nor can two views race:
///
/// ```compile_fail,E0499
/// # fn f(mut vec: vmpool::DeviceVec<u8>) -> vmpool::Result<()> {
/// let (mut a, mut b) = (vec.slice_mut(..4)?, vec.slice_mut(2..)?);
/// std::thread::scope(|scope| {
///     scope.spawn(|| a.fill(1));
///     b.fill(2)
/// })
/// # }
/// ```
pub struct DeviceVec<T> {
    block: Block,
    len: usize,
    max_capacity: Option<usize>,
    stream: Stream,
    element: PhantomData<T>,
}

impl<T: Pod> DeviceVec<T> {
    /// An empty vector whose work is queued on `stream`. It holds no memory yet.
    pub fn new(stream: &Stream) -> Self {
        Self::around(Block::empty(stream), stream, None)
    }

    /// An empty vector with room for `capacity` elements.
    #[track_caller]
    pub fn with_capacity(stream: &Stream, capacity: usize) -> Result<Self> {
        let mut vec = Self::new(stream);
        vec.reserve_exact(capacity).map(|()| vec)
    }

    /// An empty vector that can grow to `max` elements, and whose address never changes.
    ///
    /// It takes addresses for all of them now, and memory only as it grows. In a fixed or managed
    /// pool, from a reservation or in a capture scope, it takes all the memory now.
    #[track_caller]
    pub fn with_max_capacity(stream: &Stream, max: usize) -> Result<Self> {
        Ok(Self::around(Self::anchored_block(stream, max)?, stream, Some(max)))
    }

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
            Some(max) => Self::with_max_capacity(&self.stream, max)?,
            None => Self::new(&self.stream),
        };
        copy.extend_from_device(self).map(|()| copy)
    }

    /// How many elements fit without growing.
    pub fn capacity(&self) -> usize {
        let fit = self.block.bytes.checked_div(size_of::<T>()).unwrap_or(usize::MAX);
        fit.min(self.max_capacity.unwrap_or(usize::MAX))
    }

    /// The bound given to [`with_max_capacity`](Self::with_max_capacity).
    pub fn max_capacity(&self) -> Option<usize> {
        self.max_capacity
    }

    /// Makes room for `additional` more elements, and a little more so that appends stay cheap.
    #[track_caller]
    pub fn reserve(&mut self, additional: usize) -> Result<()> {
        let prepared = self.prepare(additional, false)?;
        self.commit(prepared);
        Ok(())
    }

    /// Makes room for `additional` more elements, and no more than whole chunks force.
    #[track_caller]
    pub fn reserve_exact(&mut self, additional: usize) -> Result<()> {
        let prepared = self.prepare(additional, true)?;
        self.commit(prepared);
        Ok(())
    }

    /// Makes room for `additional` more elements in every vector, or else in none of them.
    #[track_caller]
    pub fn reserve_all<'v>(
        vecs: impl IntoIterator<Item = &'v mut Self>,
        additional: usize,
    ) -> Result<()> {
        // Gathered first, so that a panic in the caller's iterator cannot leave a growth half done.
        let mut vecs: Vec<_> = vecs.into_iter().collect();
        match Self::grow_together(&mut vecs, additional) {
            // One may have taken more than it needs, since queued work kept it from giving any back.
            Err(error) if error.is_out_of_memory() && vecs.len() > 1 && Self::outwait(&vecs)? => {
                Self::grow_together(&mut vecs, additional)
            }
            outcome => outcome,
        }
    }

    /// Gives the pool as much spare capacity as it can: of a large vector, the whole chunks past
    /// its end. Others get them once the work queued so far is done. In a capture it does nothing.
    #[track_caller]
    pub fn shrink_to_fit(&mut self) -> Result<()> {
        self.shrink_to(0)
    }

    /// As [`shrink_to_fit`](Self::shrink_to_fit), but keeps room for `capacity` elements.
    #[track_caller]
    pub fn shrink_to(&mut self, capacity: usize) -> Result<()> {
        self.shrink(capacity.clamp(self.len, self.capacity()))
    }

    /// The room past the last element, for a kernel to write before [`set_len`](Self::set_len).
    pub fn spare_capacity_mut(&mut self) -> DeviceSliceMut<'_, T> {
        DeviceSliceMut::new(self.at(self.len), self.capacity() - self.len)
    }

    /// Sets the length, up to the capacity, and writes nothing. Unlike `Vec`'s it is safe: any
    /// bytes are a valid `T`, and elements that nothing has written are merely unspecified.
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        let capacity = self.capacity();
        if len > capacity {
            return Err(Error::invalid(format_args!(
                "length {len} exceeds the capacity, {capacity}"
            )));
        }
        self.len = len;
        Ok(())
    }

    fn around(block: Block, stream: &Stream, max_capacity: Option<usize>) -> Self {
        Self { block, len: 0, max_capacity, stream: stream.clone(), element: PhantomData }
    }

    #[cfg(feature = "cudarc")]
    pub(crate) fn address_field(&self) -> &usize {
        &self.block.address
    }

    fn view(&self) -> View<'_> {
        View::of(&self.block)
    }
}

read_methods!(DeviceVec<T>, '_);
write_methods!(DeviceVec<T>);
