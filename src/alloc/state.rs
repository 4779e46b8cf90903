//! A stream's handle, the state behind it, and how long that state lives.
//!
//! The state must outlive the [`Stream`] handles and its blocks. Counting blocks atomically would
//! double the cost of a small allocation, so only handles are counted. The last handle *closes*
//! the state: its lists refuse pushes, every later free takes the heap's lock, and whoever finds
//! under that lock that no handle and no block is left destroys the state.

use std::any::Any;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use vmpool_lock::Locked;

use super::callbacks::Callbacks;
use crate::control::{Control, Limit};
use crate::driver::{Device, MemoryKind};
use crate::error::Result;
use crate::fork::Process;
use crate::heap::{HeapGuard, HeapLock, Settings};
use crate::ipc::Peers;
use crate::observe::Observers;
use crate::placement::{LocalHeap, Owner};
use crate::small::{Drain, Lists};
use crate::span::MAX_LEN;
use crate::stream::{RawStream, Role, StreamKey, TagState, Timeline, Timeout};
use crate::sync::{AtomicU8, AtomicUsize, Mutex, Ordering, Unpoisoned};

/// What all streams of a pool have in common. It lives as long as the last of them.
pub(crate) struct Shared {
    /// Dropped first, so that no other process's order meets a pool that is going.
    pub control: Option<Control>,
    pub limit: Arc<Limit>,
    pub heap: Arc<HeapLock>,
    /// By driver stream and [`Owner::index`]. Read and changed only under the heap's lock.
    streams: Mutex<BTreeMap<(StreamKey, usize), StatePointer>>,
    /// The pool's first stream. Compaction copies on it, since a full card may refuse a new one.
    pub own_stream: Arc<RawStream>,
    pub peers: Peers,
    pub callbacks: Callbacks,
    pub observers: Observers,
    pub checks_captures: bool,
    /// The process that made the pool. A forked child may not use it.
    pub born: Process,
    pub settings: Settings,
    pub device: Arc<Device>,
}

impl Shared {
    pub fn new(
        heap: HeapLock,
        own_stream: Arc<RawStream>,
        observers: Observers,
        checks_captures: bool,
    ) -> Self {
        let settings = heap.lock().settings;
        Self {
            control: None,
            limit: Arc::new(Limit::new(settings)),
            born: heap.born,
            heap: Arc::new(heap),
            streams: Mutex::default(),
            device: Arc::clone(&own_stream.device),
            own_stream,
            peers: Peers::default(),
            callbacks: Callbacks::default(),
            observers,
            checks_captures,
            settings,
        }
    }

    /// The driver refuses a fill that runs from one chunk of host memory into the next.
    pub fn fill_step(&self) -> usize {
        let has_host_chunks =
            self.settings.kind == MemoryKind::Pinned || self.device.overflow() > 0;
        if has_host_chunks { self.settings.granule } else { MAX_LEN }
    }

    /// Gives back what only waits to be released, if the GPU has finished with it.
    pub fn release_garbage(&self) {
        let outcome = self.heap.lock().release_garbage(Timeout::Brief);
        outcome.unwrap_or_else(|error| self.device.report(error));
    }
}

/// What a graph memory has. A stream's blocks come from it, and go to it, during a capture scope.
pub(crate) struct Graph {
    /// A private stream for each stream and tag that has drawn on it.
    pub(super) streams: Mutex<Vec<Stream>>,
    /// Blocks from before a scope that were dropped in it. The graph may well use them.
    pub(super) kept: Mutex<Vec<Box<dyn Any + Send + Sync>>>,
    pub shared: Arc<Shared>,
}

bitflags::bitflags! {
    /// Reasons to leave the warm path.
    #[derive(Clone, Copy, PartialEq)]
    pub(super) struct SlowPaths: u8 {
        /// Others know the stream's handle, so it may be in a capture that we were not told of.
        const EXPOSED = 1;
        /// A trace or the debug mode watches every block.
        const OBSERVED = 1 << 1;
        /// A capture scope is open.
        const SCOPED = 1 << 2;
        /// It belongs to a tag, a graph or a reservation, so its parent's scope applies.
        const CHILD = 1 << 3;
    }
}

pub(crate) struct StreamState {
    pub(super) lists: Arc<Lists>,
    /// Empty while it is checked in, as it always is once the state is closed.
    pub(super) local: Arc<Locked<Option<LocalHeap>>>,
    slow_paths: AtomicU8,
    /// The process that made it. A forked child may not use it.
    pub(crate) born: Process,
    pub(crate) owner: Owner,
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) raw: Arc<RawStream>,
    pub(crate) scope: Mutex<Option<Arc<Graph>>>,
    /// Falls to zero only under the heap's lock.
    handles: AtomicUsize,
    /// The one handle that all blocks share which have recorded this stream.
    shared_handle: Mutex<Weak<Stream>>,
    pub(super) role: Role,
    pub(crate) tag: Option<Arc<TagState>>,
    /// For a tag's, a graph's or a reservation's stream, the one that its work is queued on.
    pub(super) parent: Option<Stream>,
    pub(crate) shared: Arc<Shared>,
}

impl StreamState {
    #[inline]
    pub(super) fn slow_paths(&self) -> SlowPaths {
        SlowPaths::from_bits_retain(self.slow_paths.load(Ordering::Relaxed))
    }

    pub(super) fn set_slow_path(&self, path: SlowPaths, on: bool) {
        if self.slow_paths().contains(path) == on {
            return;
        }
        match on {
            true => self.slow_paths.fetch_or(path.bits(), Ordering::Relaxed),
            false => self.slow_paths.fetch_and(!path.bits(), Ordering::Relaxed),
        };
    }

    /// Opens or ends a capture scope, in the slot that the caller has locked.
    pub(crate) fn set_scope(
        &self,
        slot: &mut Option<Arc<Graph>>,
        scope: Option<Arc<Graph>>,
    ) -> Option<Arc<Graph>> {
        self.set_slow_path(SlowPaths::SCOPED, scope.is_some());
        std::mem::replace(slot, scope)
    }

    /// The graph memory that has a scope on the driver stream.
    pub(crate) fn scope(&self) -> Option<Arc<Graph>> {
        let state = self.parent.as_ref().map_or(self, Stream::state);
        let is_open = self.born.is_current() && state.slow_paths().contains(SlowPaths::SCOPED);
        is_open.then(|| state.scope.lock().unpoisoned().clone())?
    }

    /// Whether the stream has a capture scope, or is in a capture.
    pub(crate) fn is_in_capture(&self) -> Result<bool> {
        Ok(self.scope().is_some() || self.raw.is_capturing()?)
    }

    /// Fails if the pool sleeps, or the stream's tag does.
    #[inline]
    pub(crate) fn check_awake(&self) -> Result<()> {
        self.shared.device.check_awake()?;
        self.tag.as_deref().map_or(Ok(()), TagState::check_awake)
    }

    /// Runs `step`, which queues work on the stream's memory, so that any sleep waits for that work.
    pub(super) fn unless_asleep<T>(&self, step: impl FnOnce() -> T) -> Result<T> {
        let mut heap = self.shared.heap.lock();
        let _change = self.tag.as_ref().map(TagState::begin_change);
        self.check_awake().map(|()| heap.job(step))
    }

    pub(crate) fn has_tag(&self, tag: Option<&Arc<TagState>>) -> bool {
        self.tag.as_ref().map(Arc::as_ptr) == tag.map(Arc::as_ptr)
    }

    pub(crate) fn is_cpu(&self) -> bool {
        matches!(self.role, Role::Cpu)
    }

    pub(crate) fn is_reservation(&self) -> bool {
        matches!(self.role, Role::Reservation { .. })
    }

    /// Whether no handle is left. Unless the heap is locked, a block can make a new one at any time.
    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.handles.load(Ordering::Relaxed) == 0
    }
}

impl Drop for StreamState {
    fn drop(&mut self) {
        self.timeline.detach(self.parent.as_ref().map(|parent| parent.state().timeline.mark()));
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
pub struct Stream(StatePointer);

/// Points at a stream's state without keeping it alive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct StatePointer(NonNull<StreamState>);

const _: fn() = || {
    fn is_shareable<T: Send + Sync>() {}
    is_shareable::<StreamState>();
};

// SAFETY: it is used only as a `&StreamState` or a `Box<StreamState>`, and `StreamState` is `Send` and `Sync`.
unsafe impl Send for StatePointer {}
// SAFETY: as above.
unsafe impl Sync for StatePointer {}

impl StatePointer {
    /// # Safety
    /// For all of `'a` the state has a handle or a block, or the heap's lock is held and the state
    /// is in its `streams`.
    #[inline]
    pub unsafe fn get<'a>(self) -> &'a StreamState {
        // SAFETY: each of those keeps the state from being destroyed.
        unsafe { self.0.as_ref() }
    }

    /// A handle for a block to keep, which the state does not count.
    ///
    /// # Safety
    /// It is used only while that block keeps the state alive.
    #[inline]
    pub unsafe fn uncounted(self) -> ManuallyDrop<Stream> {
        ManuallyDrop::new(Stream(self))
    }

    /// Unlocks the pool, and destroys the state if nothing is left that needs it.
    ///
    /// # Safety
    /// `heap` is the state's, locked since before the caller gave up its handle or block.
    #[inline]
    pub unsafe fn unlock(self, mut heap: HeapGuard<'_>) {
        // SAFETY: the state is in the pool's `streams` until it is taken out below.
        let state = unsafe { self.get() };
        if state.is_closed() && heap.streams.let_go_if_unused(state.owner) {
            state
                .shared
                .streams
                .lock()
                .unpoisoned()
                .remove(&(state.raw.key(), state.owner.index()));
            // The guard borrows from the state's pool, which may go with the state.
            drop(heap);
            // SAFETY: it came from a box, and no handle, block or table points to it any more.
            drop(unsafe { Box::from_raw(self.0.as_ptr()) });
        }
    }

    /// As [`unlock`](Self::unlock), and then releases any garbage.
    ///
    /// # Safety
    /// The same.
    pub unsafe fn unlock_after_free(self, heap: HeapGuard<'_>) {
        // SAFETY: the heap is still locked. The state may go at the unlock, and the pool with it.
        let releasing = heap.has_garbage().then(|| Arc::clone(&unsafe { self.get() }.shared));
        // SAFETY: the caller's promise.
        unsafe { self.unlock(heap) };
        releasing.inspect(|shared| shared.release_garbage());
    }
}

impl Stream {
    /// Makes a stream's state, and its record in the heap.
    fn open(
        shared: &Arc<Shared>,
        heap: &mut HeapGuard<'_>,
        (raw, role): (Arc<RawStream>, Role),
        (parent, tag): (Option<Self>, Option<Arc<TagState>>),
    ) -> Self {
        let gathers = !role.keeps_free_memory() && heap.settings.can_remap();
        let (owner, lists) = (heap.space.add_owner(gathers, tag.is_some()), Arc::default());
        heap.streams.add((owner, role), tag.clone(), &raw, &lists);
        let mut slow_paths = SlowPaths::empty();
        slow_paths.set(SlowPaths::OBSERVED, shared.observers.any());
        slow_paths.set(SlowPaths::CHILD, parent.is_some());
        let state = StreamState {
            lists,
            local: Arc::clone(&heap.streams.of(owner).local),
            slow_paths: AtomicU8::new(slow_paths.bits()),
            born: shared.born,
            owner,
            timeline: Arc::clone(&heap.streams.of(owner).timeline),
            raw,
            scope: Mutex::new(None),
            handles: AtomicUsize::new(1),
            shared_handle: Mutex::default(),
            role,
            tag,
            parent,
            shared: Arc::clone(shared),
        };
        let key = (state.raw.key(), owner.index());
        let pointer = StatePointer(NonNull::from(Box::leak(Box::new(state))));
        shared.streams.lock().unpoisoned().insert(key, pointer);
        Self(pointer)
    }

    /// A new stream in `role` that queues its work where this one does.
    pub(crate) fn open_child(
        &self,
        heap: &mut HeapGuard<'_>,
        role: Role,
        tag: Option<&Arc<TagState>>,
    ) -> Self {
        let (state, parent) = (self.state(), self.base().clone());
        let raw = Arc::clone(&state.raw);
        Self::open(&state.shared, heap, (raw, role), (Some(parent), tag.cloned()))
    }

    /// The stream that queues its work where this one does, and allocates under `tag`.
    pub(crate) fn under(&self, tag: &Arc<TagState>) -> Result<Self> {
        let (shared, base) = (&self.state().shared, self.base().state());
        let (heap, role) = (&mut shared.heap.enter()?, Role::Tagged { parent: base.owner });
        let suits = |state: &StreamState| state.role == role && state.has_tag(Some(tag));
        if let Some(known) = Self::find_by(shared, heap, base.raw.key(), suits) {
            return Ok(known);
        }
        heap.collect_leavers()?;
        Ok(self.open_child(heap, role, Some(tag)))
    }

    /// Another handle to the pool's stream for a driver stream that has `key` and `suits`, if it has one.
    pub(crate) fn find(
        shared: &Shared,
        locked: &HeapGuard<'_>,
        key: StreamKey,
        suits: impl Fn(&RawStream) -> bool,
    ) -> Option<Self> {
        Self::find_by(shared, locked, key, |state| state.role == Role::Stream && suits(&state.raw))
    }

    /// The stream in `role` that queues on the pool's first, which is opened if there is none.
    pub(crate) fn own(shared: &Arc<Shared>, heap: &mut HeapGuard<'_>, role: Role) -> Self {
        let raw = Arc::clone(&shared.own_stream);
        let suits = |state: &StreamState| state.role == role && Arc::ptr_eq(&state.raw, &raw);
        Self::find_by(shared, heap, raw.key(), suits)
            .unwrap_or_else(|| Self::open(shared, heap, (raw, role), (None, None)))
    }

    fn find_by(
        shared: &Shared,
        _locked: &HeapGuard<'_>,
        key: StreamKey,
        suits: impl Fn(&StreamState) -> bool,
    ) -> Option<Self> {
        // SAFETY: the heap is locked, and these states are in the pool's `streams`.
        let is_match = |pointer: &StatePointer| suits(unsafe { pointer.get() });
        let streams = shared.streams.lock().unpoisoned();
        let known = streams.range((key, 0)..(key, usize::MAX)).map(|(_, &it)| it).find(is_match);
        known.map(|pointer| Self::clone(&ManuallyDrop::new(Self(pointer))))
    }

    /// As [`find`](Self::find), or else a new one for the driver stream that `make` gives.
    pub(crate) fn find_or_open(
        shared: &Arc<Shared>,
        key: StreamKey,
        suits: impl Fn(&RawStream) -> bool,
        make: impl FnOnce() -> Result<Arc<RawStream>>,
    ) -> Result<Self> {
        let mut heap = shared.heap.enter()?;
        if let Some(known) = Self::find(shared, &heap, key, suits) {
            return Ok(known);
        }
        heap.collect_leavers()?;
        Ok(Self::open(shared, &mut heap, (make()?, Role::Stream), (None, None)))
    }

    /// A handle for a block that has recorded this stream.
    pub(super) fn shared_handle(&self) -> Arc<Self> {
        let mut known = self.state().shared_handle.lock().unpoisoned();
        let handle = known.upgrade().unwrap_or_else(|| Arc::new(self.clone()));
        *known = Arc::downgrade(&handle);
        handle
    }

    /// Whether this is the last handle, and the program has no other way to queue work here.
    pub(super) fn is_abandoned(&self) -> bool {
        self.state().handles.load(Ordering::Relaxed) == 1 && self.state().raw.is_only_ours()
    }

    /// The stream that this one queues on: itself, unless it has a parent.
    pub(crate) fn base(&self) -> &Self {
        self.state().parent.as_ref().unwrap_or(self)
    }

    #[inline]
    pub(crate) fn state(&self) -> &StreamState {
        // SAFETY: `self` is a handle, or is borrowed from a block that `uncounted` was called for.
        unsafe { self.0.get() }
    }

    #[inline]
    pub(super) fn pointer(&self) -> StatePointer {
        self.0
    }
}

impl Clone for Stream {
    fn clone(&self) -> Self {
        // From zero this reopens the state: `self` is then a block's, which keeps it alive.
        self.state().handles.fetch_add(1, Ordering::Relaxed);
        Self(self.0)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: this handle counts until one of the two decrements. After the first nothing is
        // touched, and the second happens under the lock.
        let state = unsafe { self.0.get() };
        if !state.born.is_current() {
            return;
        }
        let unless_last = |handles: usize| (handles > 1).then(|| handles - 1);
        if state.handles.fetch_update(Ordering::Release, Ordering::Relaxed, unless_last).is_ok() {
            return;
        }
        let mut heap = state.shared.heap.lock();
        if state.handles.fetch_sub(1, Ordering::AcqRel) == 1 {
            // It keeps no cache and no claim on free memory from now on.
            heap.drain(state.owner, Drain::All);
            heap.streams.of(state.owner).is_private = false;
            heap.streams.has_sleeping_frees |= state.tag.as_ref().is_some_and(|it| it.is_asleep());
            heap.space.ranges.offer(state.owner);
        }
        // SAFETY: locked since before the decrement.
        unsafe { self.0.unlock(heap) }
    }
}
