//! A vector in device memory that grows without copying.

mod ahead;
mod convert;
mod edit;
mod fork;
mod growth;
mod mapped;
mod write;

use std::marker::PhantomData;

use bytemuck::Pod;

use self::mapped::Ahead;
use crate::alloc::{Block, Stream, StreamUses};
use crate::buffer::{View, read_methods};
use crate::error::{Error, Result};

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
///
/// # In a graph capture
/// `push`, `resize` and `set` change the length at once, and write when the graph runs. A vector
/// that has elements from before the capture scope cannot move, so a growth that would move it
/// fails with [`Capturing`](crate::ErrorKind::Capturing).
///
/// # Addresses
/// A vector that starts to map reserves addresses for 256 times its size, and at least 1 GiB. The
/// driver grants a process 64 TiB. So once a pool has reserved 8 TiB, a vector gets its size plus a
/// sixteenth, or plus a quarter if it has outgrown a range, with at least 32 MiB to spare. Vectors
/// that have shrunk then give up the addresses that they do not need.
///
/// # Reuse of dropped vectors
/// A dropped vector's chunks stay mapped until something else needs them. A growing vector takes
/// them over from 64 KiB on, and then has a capacity of at least a granule. That early takeover
/// needs a pool that is at most half full, and so few vectors that a granule for each is under 1/32
/// of the limit or card. Vectors are matched in the order in which they grew, so work that repeats
/// makes almost no driver call from its second run on.
pub struct DeviceVec<T> {
    /// It must go before the block does, so it comes first.
    ahead: Option<Ahead>,
    block: Block,
    len: usize,
    max_capacity: Option<usize>,
    /// See [`Growth::rank`](mapped::Growth::rank).
    rank: Option<u64>,
    lead: Lead,
    /// No fork has any of its bytes from this offset on.
    shared_end: usize,
    /// Stands in for the block's recorded streams, in a writable view that could not be made.
    refusal: StreamUses,
    /// Keeps the stream's lists open. It is never a reservation's, which would keep all of that.
    _base_stream: Stream,
    element: PhantomData<T>,
}

/// How a vector knows how much to map ahead.
#[derive(Clone, Copy)]
enum Lead {
    /// It has never been extended, so its capacity may be all that it will need.
    Sized,
    /// From how it has been appended to since its first extension.
    Watching { appends: u8 },
    /// From a call of `map_ahead`, in elements.
    Told(usize),
}

impl<T: Pod> DeviceVec<T> {
    /// An empty vector whose work is queued on `stream`. It holds no memory yet.
    pub fn new(stream: &Stream) -> Self {
        Self::around(Block::empty(stream), None)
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

    /// The bytes of its capacity that no fork shares, which dropping it would give back.
    pub fn held_bytes(&self) -> usize {
        self.block.bytes - self.shared_bytes()
    }

    /// The bytes of its capacity that it has in common with a [fork](Self::fork).
    pub fn shared_bytes(&self) -> usize {
        self.block.shared_part().bytes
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

    fn around(block: Block, max_capacity: Option<usize>) -> Self {
        let (_base_stream, lead) = (block.stream().base().clone(), Lead::Sized);
        let (ahead, len, rank, shared_end, refusal, element) = Default::default();
        Self {
            ahead,
            block,
            len,
            max_capacity,
            rank,
            lead,
            shared_end,
            refusal,
            _base_stream,
            element,
        }
    }

    fn granule(&self) -> usize {
        self.stream().state().shared.settings.granule
    }

    fn move_to(&mut self, block: Block) {
        self.ahead = None;
        self.block = block;
    }

    #[cfg(feature = "cudarc")]
    pub(crate) fn address_field(&self) -> &usize {
        &self.block.address
    }

    fn at(&self, index: usize) -> View<'_> {
        self.view().offset(index * size_of::<T>())
    }

    fn view(&self) -> View<'_> {
        View::of(&self.block)
    }
}

read_methods!(DeviceVec<T>, '_);
