//! Many allocations that end together.

mod cursor;
mod region;

use std::fmt;
use std::iter::successors;
use std::sync::Arc;

use bytemuck::Pod;

use self::region::Region;
use crate::alloc::{Shape, Stream};
use crate::buffer::DeviceSliceMut;
use crate::error::{Error, Result};
use crate::span::UNIT;

/// Hands out slices by bumping a pointer, from any number of threads, and takes them all back at
/// once with [`reset`](Self::reset).
///
/// It grows in segments from its pool, or from a [`Reservation`](crate::Reservation) if it is made
/// on one's stream, and keeps them until it is dropped. So the same work again needs neither the
/// pool nor the driver.
///
/// Segments double from 1 MiB to 32 MiB. A large request gets a segment of its own size, and near a
/// limit segments shrink to what is left.
///
/// The first thread to allocate after a reset keeps up to 128 KiB to itself, and allocates with a
/// plain store. Other threads pay one atomic exchange. Only the move to the next segment takes a
/// lock.
///
/// Do not reset or drop an arena while a graph that uses its slices may still be launched.
///
/// ```
/// # use vmpool::{Arena, Pool, testing::HostCard};
/// # let pool = Pool::builder().host(HostCard::new(1 << 30)).build()?;
/// let mut arena = Arena::new(pool.stream());
/// for query in 0..3 {
///     let mut keys = arena.alloc::<u32>(1000)?;
///     let mut sorted = arena.alloc::<u32>(1000)?;
///     keys.fill(query)?;
///     sorted.copy_from(&keys)?;
///     assert_eq!(sorted.get(999)?, query);
///     arena.reset()?;
/// }
/// # Ok::<(), vmpool::Error>(())
/// ```
///
/// A slice cannot outlive a reset:
///
/// ```compile_fail,E0502
/// # fn f(mut arena: vmpool::Arena) -> vmpool::Result<()> {
/// let mut slice = arena.alloc::<u8>(4)?;
/// arena.reset()?;
/// slice.fill(1)?;
/// # Ok(()) }
/// ```
///
/// Nor the arena:
///
/// ```compile_fail,E0505
/// # fn f(arena: vmpool::Arena) -> vmpool::Result<()> {
/// let mut slice = arena.alloc::<u8>(4)?;
/// drop(arena);
/// slice.fill(1)?;
/// # Ok(()) }
/// ```
pub struct Arena {
    /// The region of the arena's own stream, and through it a list of the others.
    first: Region,
}

impl Arena {
    /// An arena whose slices are for work on `stream`. It holds no memory yet.
    pub fn new(stream: &Stream) -> Self {
        Self { first: Region::new(stream, stream) }
    }

    /// As [`new`](Self::new), with a first segment of `bytes`.
    #[track_caller]
    pub fn with_capacity(stream: &Stream, bytes: usize) -> Result<Self> {
        let mut arena = Self::new(stream);
        arena.first.stock(bytes)?;
        Ok(arena)
    }

    /// Allocates `len` elements, aligned to at least 256 bytes. Their values are unspecified.
    #[inline]
    #[track_caller]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<DeviceSliceMut<'_, T>> {
        self.alloc_aligned(len, UNIT)
    }

    /// As [`alloc`](Self::alloc), at a multiple of `align` bytes, a power of two, and of `T`'s own
    /// alignment. Below 256 it packs slices more tightly.
    #[inline]
    #[track_caller]
    pub fn alloc_aligned<T: Pod>(&self, len: usize, align: usize) -> Result<DeviceSliceMut<'_, T>> {
        slice_from(&self.first, len, align)
    }

    /// Allocates `len` elements and queues a fill with zeros.
    #[track_caller]
    pub fn alloc_zeros<T: Pod>(&self, len: usize) -> Result<DeviceSliceMut<'_, T>> {
        let mut slice = self.alloc(len)?;
        slice.fill(T::zeroed()).map(|()| slice)
    }

    /// Allocates a copy of `values`.
    #[track_caller]
    pub fn alloc_from<T: Pod>(&self, values: &[T]) -> Result<DeviceSliceMut<'_, T>> {
        let mut slice = self.alloc(values.len())?;
        slice.upload(values).map(|()| slice)
    }

    /// As [`alloc`](Self::alloc), for work on any stream of the same pool.
    ///
    /// Each stream has segments of its own, so none waits for another. The exception is an arena
    /// on a reservation: a stream that needs a new segment waits for the reservation's.
    #[inline]
    #[track_caller]
    pub fn alloc_on<T: Pod>(&self, stream: &Stream, len: usize) -> Result<DeviceSliceMut<'_, T>> {
        self.alloc_aligned_on(stream, len, UNIT)
    }

    /// As [`alloc_on`](Self::alloc_on), aligned as by [`alloc_aligned`](Self::alloc_aligned).
    #[inline]
    #[track_caller]
    pub fn alloc_aligned_on<T: Pod>(
        &self,
        stream: &Stream,
        len: usize,
        align: usize,
    ) -> Result<DeviceSliceMut<'_, T>> {
        // A reservation or a tag applies if there is one: the stream's, or else the arena's.
        let has_either = |it: &Stream| it.state().is_reservation() || it.state().tag.is_some();
        let source =
            if has_either(self.stream()) && !has_either(stream) { self.stream() } else { stream };
        match self.regions().find(|region| region.serves(stream, source)) {
            Some(region) => slice_from(region, len, align),
            None => slice_from(self.add_region(stream, source)?, len, align),
        }
    }

    /// Takes back every slice. The host does not wait. If it fails, nothing is taken back.
    ///
    /// Each stream gets its own segments again, in its own order, with no driver call. The
    /// exception is a stream that has lent a slice to another, through `on`, `record_use` or a
    /// copy. All its slices then count as lent, and it first waits on the GPU behind one fence for
    /// each borrower.
    ///
    /// A stream that has allocated nothing since the last reset is forgotten, and its segments go
    /// back to the pool.
    pub fn reset(&mut self) -> Result<()> {
        self.first.stream.state().shared.born.check()?;
        self.regions().try_for_each(Region::wait_for_recorded_streams)?;
        self.first.rewind();
        let mut others = self.first.next.take();
        while let Some(mut region) = others {
            others = region.next.take();
            if !region.is_unused() {
                region.rewind();
                region.next = std::mem::take(&mut self.first.next);
                self.first.next = region.into();
            }
        }
        Ok(())
    }

    /// The bytes in its segments, all of which the pool counts as live. In a forked child it is 0.
    pub fn capacity(&self) -> usize {
        let is_ours = self.first.stream.state().shared.born.is_current();
        if is_ours { self.regions().map(Region::capacity).sum() } else { 0 }
    }

    /// The stream that the arena was made on.
    pub fn stream(&self) -> &Stream {
        &self.first.stream
    }

    #[inline]
    fn regions(&self) -> impl Iterator<Item = &Region> {
        successors(Some(&self.first), |region| region.next.get().map(Box::as_ref))
    }

    #[cold]
    fn add_region(&self, stream: &Stream, source: &Stream) -> Result<&Region> {
        let (own, stream) = (&self.first.stream, stream.base());
        own.state().shared.born.check()?;
        if !Arc::ptr_eq(&own.state().shared, &stream.state().shared) {
            return Err(Error::invalid("this stream and this arena belong to different pools"));
        }
        let mut region = &self.first;
        while !region.serves(stream, source) {
            region = region.next.get_or_init(|| Box::new(Region::new(stream, source)));
        }
        Ok(region)
    }
}

#[inline]
#[track_caller]
fn slice_from<T: Pod>(region: &Region, len: usize, align: usize) -> Result<DeviceSliceMut<'_, T>> {
    let bytes = Shape::of::<T>(len, align)?.bytes;
    Ok(DeviceSliceMut::new(region.take(bytes, align.max(align_of::<T>()))?, len))
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut arena = f.debug_struct("Arena");
        arena.field("stream", self.stream()).field("capacity", &self.capacity()).finish()
    }
}
