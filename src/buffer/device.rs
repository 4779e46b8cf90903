//! A buffer of fixed length, and the methods of a stream that allocate one.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::view::View;
use super::{read_methods, write_methods};
use crate::alloc::{Beside, Block, Shape, Stream};
use crate::error::Result;
use crate::ipc::Ticket;
use crate::pool::GraphMemory;
use crate::span::WIDE_UNIT;

/// A fixed number of `T`s in a pool's memory, made by [`Stream::alloc`].
///
/// Its copies and fills are queued on its stream. Dropping it, on any thread, frees it in that
/// stream's order, so there is no need to wait for kernels first.
///
/// ```
/// # use vmpool::{Pool, testing::HostCard};
/// # let pool = Pool::builder().host(HostCard::new(1 << 30)).build()?;
/// let mut buffer = pool.stream().alloc_from(&[1_u32, 2, 3, 4])?;
/// buffer.copy_within(..2, 1)?;
/// buffer.set(0, 9)?;
/// assert_eq!(buffer.to_vec()?, [9, 1, 2, 4]);
/// # Ok::<(), vmpool::Error>(())
/// ```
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
    pub(super) block: Block,
    len: usize,
    element: PhantomData<T>,
}

impl Stream {
    /// Allocates `len` elements, aligned to at least 256 bytes. Their values are unspecified.
    ///
    /// When memory is short, it may wait for the GPU. While there is room, it polls for 2 ms at
    /// most. The size is rounded up:
    ///
    /// | size | is rounded up to | comes from |
    /// |---|---|---|
    /// | 0 bytes | nothing | nowhere: its address is 0 |
    /// | up to 256 KiB | a multiple of 256 B, and then by up to 12.5% | lock-free lists |
    /// | larger, or aligned above 512 B | a multiple of 512 B | the heap |
    ///
    /// A thread's cache of small blocks grows with that thread's own use alone. It goes back to the
    /// pool at a trim and in a shortage. A cache that has gone unused while other threads took new
    /// memory also goes back when the pool would otherwise grow.
    #[inline(always)]
    #[track_caller]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        self.alloc_aligned(len, 1)
    }

    /// As [`alloc`](Self::alloc), at a multiple of `align` bytes, which is a power of two. Up to
    /// 512 that is just as fast.
    #[inline(always)]
    #[track_caller]
    pub fn alloc_aligned<T: Pod>(&self, len: usize, align: usize) -> Result<DeviceBuffer<T>> {
        Ok(DeviceBuffer::new(Block::new(self, Shape::of::<T>(len, align)?)?, len))
    }

    /// As [`alloc`](Self::alloc), but never waits for the GPU or for another of the program's
    /// threads. If the memory is there only after such a wait, it fails at once with an
    /// out-of-memory error.
    #[inline]
    #[track_caller]
    pub fn try_alloc<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        let shape = Shape { may_wait: false, ..Shape::of::<T>(len, 1)? };
        Ok(DeviceBuffer::new(Block::new(self, shape)?, len))
    }

    /// Allocates `len` elements and queues a fill with zeros.
    #[track_caller]
    pub fn alloc_zeros<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        let mut buffer = self.alloc(len)?;
        buffer.fill(T::zeroed())?;
        Ok(buffer)
    }

    /// Allocates a copy of `values`.
    #[track_caller]
    pub fn alloc_from<T: Pod>(&self, values: &[T]) -> Result<DeviceBuffer<T>> {
        let mut buffer = self.alloc(values.len())?;
        buffer.upload(values)?;
        Ok(buffer)
    }

    /// Allocates `len` elements in a driver allocation of their own: to [export](DeviceBuffer::export)
    /// them, or for a library that assumes one for each buffer, as RDMA registration does. Compaction
    /// and sleep leave it alone.
    ///
    /// It always costs driver calls, and whole granules.
    ///
    /// Where the device allows, all of the pool's chunks are created fit for GPUDirect RDMA and for
    /// export as a file descriptor.
    #[track_caller]
    pub fn alloc_dedicated<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        let shape = Shape { is_dedicated: true, ..Shape::of::<T>(len, 1)? };
        Ok(DeviceBuffer::new(Block::new(self, shape)?, len))
    }
}

impl GraphMemory {
    /// Allocates `len` elements on `stream` from this memory, with no scope: for a warm-up, or for
    /// a graph's inputs. They are aligned to 512 bytes. If `stream` has a scope, that comes first.
    #[track_caller]
    pub fn alloc<T: Pod>(&self, stream: &Stream, len: usize) -> Result<DeviceBuffer<T>> {
        self.private_stream(stream)?.alloc_aligned(len, WIDE_UNIT)
    }
}

impl<T: Pod> DeviceBuffer<T> {
    #[inline]
    pub(crate) fn new(block: Block, len: usize) -> Self {
        Self { block, len, element: PhantomData }
    }

    pub(crate) fn into_block(self) -> Block {
        self.block
    }

    /// A new buffer on the same stream, with a copy of the contents.
    #[track_caller]
    pub fn try_clone(&self) -> Result<Self> {
        let mut copy = self.stream().alloc(self.len)?;
        copy.copy_from(self)?;
        Ok(copy)
    }

    /// A ticket with which other processes of this user can [import](Stream::import) the buffer,
    /// until it is dropped. Nothing moves, and asking again gives the same ticket.
    ///
    /// If the buffer is dropped first, its memory is not reused until every importer is done. While
    /// an importer has it, it cannot sleep and the pool does not compact, unless it is dedicated.
    ///
    /// An importer maps whole chunks, and must reach nothing else in them. So this fails with
    /// [`InvalidRequest`](crate::ErrorKind::InvalidRequest) unless the buffer has its chunks to
    /// itself, as a [dedicated](Stream::alloc_dedicated) one always does. What follows the buffer in
    /// its last chunk is filled with zeros. If that was a vector's spare capacity, the first export
    /// waits for the buffer's streams.
    pub fn export(&self) -> Result<Ticket> {
        self.block.export(self.len * size_of::<T>(), Beside::Zeros)
    }

    /// As [`export`](Self::export), for a buffer that may share its first and last chunk.
    ///
    /// The importer's kernels can read and overwrite all else in those chunks: other buffers, present
    /// and future, and the old contents of free memory.
    pub fn export_with_neighbours(&self) -> Result<Ticket> {
        self.block.export(self.len * size_of::<T>(), Beside::Neighbours)
    }

    #[cfg(feature = "cudarc")]
    pub(crate) fn address_field(&self) -> &usize {
        &self.block.address
    }

    #[inline]
    pub(super) fn view(&self) -> View<'_> {
        View::of(&self.block)
    }
}

read_methods!(DeviceBuffer<T>, '_);
write_methods!(DeviceBuffer<T>);
