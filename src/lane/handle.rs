//! A stream's handle, its lane, and how long that lives.
//!
//! A lane must outlive its [`Stream`] handles and its blocks. Counting blocks atomically would
//! double the cost of a small allocation, so only handles are counted. The last handle *closes*
//! the lane: its lists refuse pushes, every later free takes the pool's lock, and whoever finds
//! under that lock that no handle and no block is left destroys the lane.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use vmpool_lock::Locked;

use super::callbacks::Callbacks;
use crate::backend::MemoryKind;
use crate::backend::cuda::Keeper;
use crate::classes::{Drain, Lists};
use crate::error::Result;
use crate::fork::Process;
use crate::heap::{Heap, HeapGuard, HeapLock, Settings};
use crate::memory::Device;
use crate::observe::Observers;
use crate::placement::{Loan, MAX_LEN, Owner};
use crate::streams::{Patience, RawStream, Role, StreamKey, Timeline};
use crate::sync::{AtomicBool, AtomicU8, AtomicUsize, Mutex, Ordering, Unpoisoned};

/// What all lanes of a pool have in common. It lives as long as the last of them.
pub(crate) struct Shared {
    pub heap: HeapLock,
    /// By stream and [`Owner::index`]. Read and changed only under the heap's lock.
    lanes: Mutex<BTreeMap<(StreamKey, usize), LanePointer>>,
    /// Whether the heap is asleep, for those who do not take the lock.
    is_asleep: AtomicBool,
    /// Held while the memory is opened to another device.
    pub peering: Mutex<()>,
    pub callbacks: Callbacks,
    pub observers: Observers,
    pub checks_captures: bool,
    pub born: Process,
    pub settings: Settings,
    pub device: Arc<Device>,
}

impl Shared {
    pub fn new(heap: HeapLock, observers: Observers, checks_captures: bool) -> Self {
        let (settings, device) = {
            let heap = heap.lock();
            (heap.settings, Arc::clone(&heap.device))
        };
        Self {
            heap,
            lanes: Mutex::default(),
            is_asleep: AtomicBool::default(),
            peering: Mutex::default(),
            callbacks: Callbacks::default(),
            observers,
            checks_captures,
            born: Process::current(),
            settings,
            device,
        }
    }

    /// Locks the heap, unless this is a forked child, where the lock may never come free.
    pub fn enter(&self) -> Result<HeapGuard<'_>> {
        self.born.check().map(|()| self.heap.lock())
    }

    pub fn is_asleep(&self) -> bool {
        self.is_asleep.load(Ordering::Relaxed)
    }

    /// The driver refuses a fill that runs from one chunk of host memory into the next.
    pub fn fill_step(&self) -> usize {
        let has_host_chunks =
            self.settings.kind == MemoryKind::Pinned || self.device.overflow() > 0;
        if has_host_chunks { self.settings.granule } else { MAX_LEN }
    }

    /// Gives back the overflow that has been freed, if the GPU has finished with it.
    pub fn release_overflow(&self) {
        if self.device.overflow() > 0 {
            let outcome = self.heap.lock().release_overflow(Patience::Brief);
            outcome.unwrap_or_else(|error| self.device.report(error));
        }
    }

    /// Call after anything that may have compacted the heap, put it to sleep or woken it.
    pub fn note_sleep(&self, heap: &Heap) {
        self.is_asleep.store(heap.asleep.is_some(), Ordering::Relaxed);
    }
}

/// Blocks from before a capture scope that were dropped in it. Its graph may well use them.
pub(crate) type Kept = Arc<Mutex<Vec<Keeper>>>;

/// Where a stream's blocks come from and go to while it has a capture scope.
#[derive(Clone)]
pub(crate) struct Scope {
    pub stream: Stream,
    pub kept: Kept,
}

bitflags::bitflags! {
    /// Reasons to leave the warm path.
    #[derive(Clone, Copy, PartialEq)]
    pub(super) struct Detours: u8 {
        /// Others know the stream's handle, so it may be in a capture that we were not told of.
        const EXPOSED = 1;
        /// A trace or the debug mode watches every block.
        const OBSERVED = 1 << 1;
        /// A capture scope is open.
        const SCOPED = 1 << 2;
        /// The lane is a graph's or a reservation's, so its parent's scope applies.
        const CHILD = 1 << 3;
    }
}

pub(crate) struct Lane {
    pub(super) lists: Arc<Lists>,
    /// Empty while the heap has the books, as it always does once the lane is closed.
    pub(super) loan: Arc<Locked<Option<Loan>>>,
    detours: AtomicU8,
    pub(crate) born: Process,
    pub(crate) owner: Owner,
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) raw: Arc<RawStream>,
    pub(crate) scope: Mutex<Option<Scope>>,
    /// Falls to zero only under the pool's lock.
    handles: AtomicUsize,
    pub(super) role: Role,
    /// The lane whose stream a graph's or a reservation's queues on.
    pub(super) parent: Option<Stream>,
    pub(crate) shared: Arc<Shared>,
}

impl Lane {
    #[inline]
    pub(super) fn detours(&self) -> Detours {
        Detours::from_bits_retain(self.detours.load(Ordering::Relaxed))
    }

    pub(super) fn set_detour(&self, detour: Detours, on: bool) {
        match on {
            true => self.detours.fetch_or(detour.bits(), Ordering::Relaxed),
            false => self.detours.fetch_and(!detour.bits(), Ordering::Relaxed),
        };
    }

    /// Opens or ends a capture scope, in the slot that the caller has locked.
    pub(crate) fn set_scope(
        &self,
        slot: &mut Option<Scope>,
        scope: Option<Scope>,
    ) -> Option<Scope> {
        self.set_detour(Detours::SCOPED, scope.is_some());
        std::mem::replace(slot, scope)
    }

    /// The capture scope that is open on this lane's stream.
    pub(crate) fn scope(&self) -> Option<Scope> {
        let lane = self.parent.as_ref().map_or(self, Stream::lane);
        let is_open = self.born.is_current() && lane.detours().contains(Detours::SCOPED);
        is_open.then(|| lane.scope.lock().unpoisoned().clone())?
    }

    pub(crate) fn is_cpu(&self) -> bool {
        matches!(self.role, Role::Cpu)
    }

    pub(crate) fn is_reservation(&self) -> bool {
        matches!(self.role, Role::Reservation { .. })
    }

    /// Holds only while the pool's lock does, unless the caller has no block.
    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.handles.load(Ordering::Relaxed) == 0
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.timeline.detach(self.parent.as_ref().map(|parent| parent.lane().timeline.mark()));
    }
}

/// A CUDA stream, and the way to allocate from a [`Pool`](crate::Pool) in its order.
///
/// Memory allocated here is ready for work queued here. Dropping a buffer frees it in the same
/// order: this stream may reuse it at once, and others only after the work before the drop is done.
///
/// Clones are the same stream, and any number of threads may share one. The pool lives on for as
/// long as any of its streams or buffers does.
///
/// ```
/// # use vmpool::{Pool, testing::HostCard};
/// # let pool = Pool::builder().host(HostCard::new(1 << 30)).build()?;
/// let (producer, consumer) = (pool.create_stream()?, pool.create_stream()?);
/// let input = producer.alloc_from(&[1_u32, 2, 3])?;
/// let mut output = consumer.alloc::<u32>(3)?;
/// output.copy_from(&input)?; // after the upload
/// drop(input); // not reused before the copy is done
/// assert_eq!(output.to_vec()?, [1, 2, 3]);
/// # Ok::<(), vmpool::Error>(())
/// ```
pub struct Stream(LanePointer);

/// Points at a lane without keeping it alive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct LanePointer(NonNull<Lane>);

const _: fn() = || {
    fn is_shareable<T: Send + Sync>() {}
    is_shareable::<Lane>();
};

// SAFETY: it is used only as a `&Lane` or a `Box<Lane>`, and `Lane` is `Send` and `Sync`.
unsafe impl Send for LanePointer {}
// SAFETY: as above.
unsafe impl Sync for LanePointer {}

impl LanePointer {
    /// # Safety
    /// For all of `'a` the lane has a handle or a block, or the pool's lock is held and the lane
    /// is in its `lanes`.
    #[inline]
    pub unsafe fn get<'a>(self) -> &'a Lane {
        // SAFETY: each of those keeps the lane from being destroyed.
        unsafe { self.0.as_ref() }
    }

    /// A handle for a block to keep, which the lane does not count.
    ///
    /// # Safety
    /// It is used only while that block keeps the lane alive.
    #[inline]
    pub unsafe fn uncounted(self) -> ManuallyDrop<Stream> {
        ManuallyDrop::new(Stream(self))
    }

    /// Unlocks the pool, and destroys the lane if nothing is left that needs it.
    ///
    /// # Safety
    /// `heap` is the lane's, locked since before the caller gave up its handle or block.
    #[inline]
    pub unsafe fn unlock(self, mut heap: HeapGuard<'_>) {
        // SAFETY: the lane is in the pool's `lanes` until it is taken out below.
        let lane = unsafe { self.get() };
        if lane.is_closed() && heap.streams.let_go_if_unused(lane.owner) {
            lane.shared.lanes.lock().unpoisoned().remove(&(lane.raw.key(), lane.owner.index()));
            // The guard borrows from the lane's pool, which may go with the lane.
            drop(heap);
            // SAFETY: it came from a box, and no handle, block or table points to it any more.
            drop(unsafe { Box::from_raw(self.0.as_ptr()) });
        }
    }
}

impl Stream {
    /// Opens a lane and its record.
    pub(crate) fn open(
        shared: &Arc<Shared>,
        heap: &mut HeapGuard<'_>,
        raw: Arc<RawStream>,
        (role, parent): (Role, Option<Self>),
    ) -> Self {
        let gathers = parent.is_none() && heap.settings.can_remap();
        let (owner, lists) = (heap.books.add_owner(gathers), Arc::<Lists>::default());
        heap.streams.add(owner, role, &raw, &lists);
        let mut detours = Detours::empty();
        detours.set(Detours::OBSERVED, shared.observers.any());
        detours.set(Detours::CHILD, parent.is_some());
        let lane = Lane {
            lists,
            loan: Arc::clone(&heap.streams.of(owner).loan),
            detours: AtomicU8::new(detours.bits()),
            born: shared.born,
            owner,
            timeline: Arc::clone(&heap.streams.of(owner).timeline),
            raw,
            scope: Mutex::new(None),
            handles: AtomicUsize::new(1),
            role,
            parent,
            shared: Arc::clone(shared),
        };
        let key = (lane.raw.key(), owner.index());
        let pointer = LanePointer(NonNull::from(Box::leak(Box::new(lane))));
        shared.lanes.lock().unpoisoned().insert(key, pointer);
        Self(pointer)
    }

    /// Another handle to the pool's lane for a driver stream that has `key` and `suits`, if it has one.
    pub(crate) fn find(
        shared: &Shared,
        locked: &HeapGuard<'_>,
        key: StreamKey,
        suits: impl Fn(&RawStream) -> bool,
    ) -> Option<Self> {
        Self::find_lane(shared, locked, key, |lane| lane.role == Role::Stream && suits(&lane.raw))
    }

    /// The lane in `role` on the pool's first stream, which is opened if there is none.
    pub(crate) fn own(shared: &Arc<Shared>, heap: &mut HeapGuard<'_>, role: Role) -> Self {
        let raw = Arc::clone(&heap.own_stream);
        let suits = |lane: &Lane| lane.role == role && Arc::ptr_eq(&lane.raw, &raw);
        Self::find_lane(shared, heap, raw.key(), suits)
            .unwrap_or_else(|| Self::open(shared, heap, raw, (role, None)))
    }

    fn find_lane(
        shared: &Shared,
        _locked: &HeapGuard<'_>,
        key: StreamKey,
        suits: impl Fn(&Lane) -> bool,
    ) -> Option<Self> {
        // SAFETY: the heap is locked, and these lanes are in the pool's `lanes`.
        let is_match = |pointer: &LanePointer| suits(unsafe { pointer.get() });
        let lanes = shared.lanes.lock().unpoisoned();
        let known = lanes.range((key, 0)..(key, usize::MAX)).map(|(_, &it)| it).find(is_match);
        known.map(|pointer| Self::clone(&ManuallyDrop::new(Self(pointer))))
    }

    /// As [`find`](Self::find), or else a new lane for the stream that `make` gives.
    pub(crate) fn find_or_open(
        shared: &Arc<Shared>,
        key: StreamKey,
        suits: impl Fn(&RawStream) -> bool,
        make: impl FnOnce() -> Result<Arc<RawStream>>,
    ) -> Result<Self> {
        let mut heap = shared.enter()?;
        if let Some(known) = Self::find(shared, &heap, key, suits) {
            return Ok(known);
        }
        heap.collect_leavers()?;
        Ok(Self::open(shared, &mut heap, make()?, (Role::Stream, None)))
    }

    /// The stream that this one queues on: itself, unless it is a reservation's.
    pub(crate) fn primary(&self) -> &Self {
        self.lane().parent.as_ref().unwrap_or(self)
    }

    #[inline]
    pub(crate) fn lane(&self) -> &Lane {
        // SAFETY: `self` is a handle, or is borrowed from a block that `uncounted` was called for.
        unsafe { self.0.get() }
    }

    #[inline]
    pub(super) fn pointer(&self) -> LanePointer {
        self.0
    }
}

impl Clone for Stream {
    fn clone(&self) -> Self {
        // From zero this reopens the lane: `self` is then a block's, which keeps it alive.
        self.lane().handles.fetch_add(1, Ordering::Relaxed);
        Self(self.0)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: this handle counts until one of the two decrements. After the first nothing is
        // touched, and the second happens under the lock.
        let lane = unsafe { self.0.get() };
        if !lane.born.is_current() {
            return;
        }
        let unless_last = |handles: usize| (handles > 1).then(|| handles - 1);
        if lane.handles.fetch_update(Ordering::Release, Ordering::Relaxed, unless_last).is_ok() {
            return;
        }
        let mut heap = lane.shared.heap.lock();
        if lane.handles.fetch_sub(1, Ordering::AcqRel) == 1 {
            // It keeps no cache and no claim on free memory from now on.
            heap.drain(lane.owner, Drain::All);
            heap.streams.of(lane.owner).is_private = false;
            heap.books.ranges.offer(lane.owner);
        }
        // SAFETY: locked since before the decrement.
        unsafe { self.0.unlock(heap) }
    }
}
