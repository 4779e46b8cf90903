//! Pinned and managed memory, which the CPU reads as slices.

use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;

use bytemuck::Pod;

use super::slice::DeviceSliceMut;
use super::view::View;
use crate::alloc::{Block, Shape, Stream};
use crate::driver::MemoryKind;
use crate::error::{Error, ErrorKind, Result};
use crate::pool::Pool;

/// A fixed number of `T`s that both the CPU and the card can reach, made by
/// [`Pool::alloc_host`].
///
/// The two take turns. [`on`](Self::on) hands the memory to a stream, and
/// [`as_slice`](Self::as_slice) waits for that stream before the CPU sees it again. A buffer that
/// is dropped with work queued on it is not reused until that work is done.
///
/// ```
/// # use vmpool::{MemoryKind, Pool, testing::HostCard};
/// # let builder = Pool::builder().host(HostCard::new(1 << 30));
/// let pool = builder.memory(MemoryKind::Pinned).build()?;
/// let mut frame = pool.alloc_host::<u8>(3)?;
/// frame.as_mut_slice()?.copy_from_slice(&[1, 2, 3]);
/// frame.on(pool.stream())?.set(0, 9)?;
/// assert_eq!(frame.as_slice()?, [9, 2, 3]);
/// # Ok::<(), vmpool::Error>(())
/// ```
///
/// ```compile_fail,E0502
/// # fn f(mut buffer: vmpool::HostBuffer<u8>, stream: &vmpool::Stream) -> vmpool::Result<()> {
/// let on_cpu = buffer.as_slice()?;
/// buffer.on(stream)?.fill(1)?;
/// println!("{}", on_cpu[0]);
/// # Ok(()) }
/// ```
pub struct HostBuffer<T> {
    block: Block,
    len: usize,
    element: PhantomData<T>,
}

impl Pool {
    /// Allocates `len` elements that the CPU can use at once, in a pool of pinned or managed
    /// memory. Their values are unspecified.
    ///
    /// A buffer that was dropped with work queued is not handed out until that work is done. Until
    /// then this gives other memory, or waits if the limit leaves none.
    ///
    /// A managed pool takes its memory from `cuMemAllocManaged`. It refuses to take more at once
    /// than the card has free, with [`CardFull`](ErrorKind::CardFull).
    #[track_caller]
    pub fn alloc_host<T: Pod>(&self, len: usize) -> Result<HostBuffer<T>> {
        self.alloc_host_aligned(len, 1)
    }

    /// As [`alloc_host`](Self::alloc_host), at a multiple of `align` bytes, a power of two.
    ///
    /// Pinned and managed pools both take any such alignment up to 2 MiB.
    #[track_caller]
    pub fn alloc_host_aligned<T: Pod>(&self, len: usize, align: usize) -> Result<HostBuffer<T>> {
        let cpu = self.cpu.as_ref().ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, "host buffers need a pinned or a managed pool")
        })?;
        let block = Block::new(cpu, Shape::of::<T>(len, align)?)?;
        Ok(HostBuffer { block, len, element: PhantomData })
    }
}

impl<T: Pod> HostBuffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first element's address, which is the same for the CPU and the card.
    pub fn address(&self) -> u64 {
        self.block.address as u64
    }

    /// The elements, once every stream that has had them has finished its work.
    ///
    /// The slice is for the CPU. A library that queues a copy of it, as cudarc does, may return
    /// before the copy is done: give that library the buffer itself.
    pub fn as_slice(&self) -> Result<&[T]> {
        // SAFETY: see `ready`. While `self` is borrowed, nothing writes and no stream gets a view.
        Ok(unsafe { self.ready()?.as_ref() })
    }

    /// As [`as_slice`](Self::as_slice), for writing.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        // SAFETY: see `ready`. While `self` is borrowed, nothing else reaches the memory.
        Ok(unsafe { self.ready()?.as_mut() })
    }

    /// A view for copies, fills and kernels on `stream`.
    pub fn on<'s>(&'s mut self, stream: &'s Stream) -> Result<DeviceSliceMut<'s, T>> {
        let view = View { stream, ..View::of(&self.block) };
        view.lend(stream)?;
        Ok(DeviceSliceMut::new(view, self.len))
    }

    /// Queues a move of managed memory to the card, so that kernels do not fault it in.
    pub fn prefetch_to_device(&mut self, stream: &Stream) -> Result<()> {
        self.prefetch(stream, true)
    }

    /// Queues a move of managed memory to the host, so that the CPU does not fault it in.
    pub fn prefetch_to_host(&mut self, stream: &Stream) -> Result<()> {
        self.prefetch(stream, false)
    }

    fn prefetch(&mut self, stream: &Stream, to_card: bool) -> Result<()> {
        if self.block.stream().state().shared.settings.kind != MemoryKind::Managed {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "only managed memory can be prefetched",
            ));
        }
        let bytes = self.block.bytes;
        if bytes == 0 { Ok(()) } else { self.on(stream)?.view().prefetch(bytes, to_card) }
    }

    /// The elements: mapped for the CPU, aligned, valid as any bytes are for a `Pod`, and with no
    /// work queued on them. The CPU's stream gets memory only after its fences have passed, and
    /// every stream that has had it since is recorded.
    fn ready(&self) -> Result<NonNull<[T]>> {
        let owner = self.block.stream();
        owner.admit(owner)?;
        self.block.uses.wait_on_host_and_forget()?;
        let start = NonNull::new(self.block.address as *mut T).unwrap_or(NonNull::dangling());
        Ok(NonNull::slice_from_raw_parts(start, self.len))
    }
}

impl<T: Pod> fmt::Debug for HostBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = self.address();
        let address = format_args!("{address:#x}");
        f.debug_struct("HostBuffer").field("address", &address).field("len", &self.len).finish()
    }
}
