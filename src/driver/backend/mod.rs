//! The one narrow seam between the pool and a driver.
//!
//! A method here is one driver call and fails with a [`Code`]. [`cuda`] forwards to the real
//! driver and [`host`] imitates it; `conformance` holds the two to the same answers.

mod call;
mod code;
#[cfg(test)]
pub(crate) mod conformance;
pub(crate) mod cuda;
pub(crate) mod host;

use std::any::Any;
use std::os::fd::{BorrowedFd, OwnedFd};

pub(crate) use self::call::Call;
pub(crate) use self::code::{Code, Outcome};

/// An address in the space that the CPU and every card share.
pub(crate) type Address = usize;

/// Physical memory from [`Backend::create`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ChunkHandle(pub u64);

/// Where a chunk lies in the file that it was exported as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stretch {
    pub offset: u64,
    pub len: usize,
}

/// A stream's handle. The driver uses its value again, so compare [`StreamId`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StreamHandle(pub usize);

impl StreamHandle {
    /// The legacy default stream, by the name that means it in any program.
    pub const LEGACY: Self = Self(1);
    /// The calling thread's own default stream.
    pub const PER_THREAD: Self = Self(2);

    /// Whether it is one of those, or null. Nobody can destroy them.
    pub fn is_default(self) -> bool {
        self.0 <= Self::PER_THREAD.0
    }
}

/// A stream's identity, unique for the life of the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StreamId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct EventHandle(pub usize);

/// Where a pool's memory lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// On the card.
    #[default]
    Device,
    /// In page-locked host memory, which the CPU and the card reach at the same address.
    Pinned,
    /// Wherever it was last touched: the driver moves pages between host and card on demand.
    Managed,
}

/// What a chunk will be used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    General,
    /// One block that a network card may register.
    Dedicated,
    /// What a full card lacks. It is in host memory, and only devices reach it.
    Overflow,
}

/// A value that the driver can repeat across memory by itself.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Pattern {
    U8(u8),
    U16(u16),
    U32(u32),
}

/// A copy between the card and the host.
#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    pub card: Address,
    /// An exposed pointer.
    pub host: Address,
    pub len: usize,
    pub is_upload: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct MemoryInfo {
    pub free: usize,
    pub total: usize,
}

/// Addresses, chunks, streams, events and copies on one device.
///
/// Every method works on any thread, leaves the thread's current context as it was, and does no
/// harm to a graph capture on a stream that it was not given.
///
/// # Safety
/// For every unsafe method: handles are live and came from a backend of the same
/// [`machine`](Self::machine), and address ranges are the caller's to use as the method says.
pub(crate) trait Backend: Any + Send + Sync {
    /// Equal for backends whose addresses, streams and events mix.
    fn machine(&self) -> usize;
    fn ordinal(&self) -> u32;
    /// Unlike the ordinal, it is the same in every process. Each MIG instance has its own.
    fn card_id(&self) -> Outcome<u128>;
    fn granule(&self) -> usize;
    /// Whether its chunks can go to other processes.
    fn can_export(&self) -> bool;
    /// Free and total memory of the kind that this backend creates.
    fn memory_info(&self) -> Outcome<MemoryInfo>;
    fn can_be_reached_by(&self, peer: u32) -> Outcome<bool>;

    fn reserve(&self, len: usize, align: usize) -> Outcome<Address>;
    unsafe fn unreserve(&self, address: Address, len: usize) -> Outcome;
    fn create(&self, len: usize, purpose: Purpose) -> Outcome<ChunkHandle>;
    unsafe fn release(&self, chunk: ChunkHandle) -> Outcome;
    /// A new descriptor for the chunk, and the chunk's offset in that file.
    unsafe fn export(&self, chunk: ChunkHandle) -> Outcome<(OwnedFd, u64)>;
    /// A handle to a chunk that a backend of this type has exported. `file` may be closed at once.
    fn import(&self, file: BorrowedFd<'_>, stretch: Stretch) -> Outcome<ChunkHandle>;
    unsafe fn map(&self, address: Address, len: usize, chunk: ChunkHandle) -> Outcome;
    /// Opens whole mappings to this device and to `peers`.
    unsafe fn set_access(&self, address: Address, len: usize, peers: &[u32]) -> Outcome;
    /// Does not wait for queued work.
    unsafe fn unmap(&self, address: Address, len: usize) -> Outcome;
    fn allocate_managed(&self, len: usize) -> Outcome<Address>;
    unsafe fn free_managed(&self, address: Address) -> Outcome;
    /// Locks pages of the host in memory, so that copies reach them at the link's speed.
    unsafe fn pin(&self, start: Address, len: usize) -> Outcome;
    /// May wait for running kernels.
    unsafe fn unpin(&self, start: Address) -> Outcome;

    fn create_stream(&self) -> Outcome<StreamHandle>;
    /// Work already queued still runs.
    unsafe fn destroy_stream(&self, stream: StreamHandle) -> Outcome;
    /// Refuses a stream of another context.
    unsafe fn stream_id(&self, stream: StreamHandle) -> Outcome<StreamId>;
    /// Whether `stream`, of any context, is the one with this identity. It is in no capture.
    unsafe fn has_id(&self, stream: StreamHandle, id: StreamId) -> Outcome<bool>;
    /// Whether work given to `stream` now would join or break a capture.
    unsafe fn is_capturing(&self, stream: StreamHandle) -> Outcome<bool>;
    /// Equal for the streams of one capture, and 0 outside any.
    unsafe fn capture_id(&self, stream: StreamHandle) -> Outcome<u64>;
    unsafe fn synchronize_stream(&self, stream: StreamHandle) -> Outcome;
    /// Waits for every stream of the context. This one does break captures.
    fn synchronize(&self) -> Outcome;

    fn create_event(&self) -> Outcome<EventHandle>;
    unsafe fn destroy_event(&self, event: EventHandle) -> Outcome;
    unsafe fn record(&self, event: EventHandle, stream: StreamHandle) -> Outcome;
    unsafe fn has_passed(&self, event: EventHandle) -> Outcome<bool>;
    unsafe fn synchronize_event(&self, event: EventHandle) -> Outcome;
    unsafe fn wait_event(&self, stream: StreamHandle, event: EventHandle) -> Outcome;

    /// Has finished with `from` when it returns, also after a failure.
    unsafe fn upload(&self, to: Address, from: &[u8], stream: StreamHandle) -> Outcome;
    /// Has finished with `to` when it returns, also after a failure.
    unsafe fn download(&self, to: &mut [u8], from: Address, stream: StreamHandle) -> Outcome;
    /// May use the host's memory until the stream has finished.
    unsafe fn transfer(&self, transfer: Transfer, stream: StreamHandle) -> Outcome;
    unsafe fn copy(&self, to: Address, from: Address, len: usize, stream: StreamHandle) -> Outcome;
    /// `to` and `len`, in bytes, are multiples of the pattern's size.
    unsafe fn fill(&self, to: Address, len: usize, with: Pattern, stream: StreamHandle) -> Outcome;
    /// Starts moving managed memory to this device, or else to the host.
    unsafe fn prefetch(&self, at: Address, len: usize, to_card: bool, on: StreamHandle) -> Outcome;
}

impl dyn Backend {
    /// This backend as a `B`, for the few calls that only one kind of backend has.
    pub(crate) fn downcast<B: Backend>(&self) -> Option<&B> {
        (self as &dyn Any).downcast_ref()
    }
}

/// The machine's RAM, which bounds pinned memory.
fn host_memory_info() -> MemoryInfo {
    // SAFETY: `sysconf` takes no pointer.
    let read = |name| usize::try_from(unsafe { libc::sysconf(name) }).unwrap_or(0);
    let total = read(libc::_SC_PHYS_PAGES).saturating_mul(read(libc::_SC_PAGESIZE));
    // The kernel's count of free pages leaves out the page cache, which it would gladly give up.
    MemoryInfo { free: total, total }
}

/// How much more RAM this process can have, page cache included, if the kernel says.
pub(crate) fn available_host_memory() -> Option<usize> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let container = (system.total_memory() > 0).then(|| system.cgroup_limits())?;
    let in_container = container.map_or(u64::MAX, |it| it.total_memory.saturating_sub(it.rss));
    Some(system.available_memory().min(in_container) as usize)
}
