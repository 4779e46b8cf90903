//! What a pool keeps for one stream, and how long it lives.
//!
//! A lane must outlive its [`Stream`] handles and its blocks. Counting blocks atomically would
//! double the cost of a small allocation, so only handles are counted. The last handle *closes*
//! the lane: its lists refuse pushes, every later free takes the pool's lock, and whoever finds
//! under that lock that no handle and no block is left destroys the lane.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::Shared;
use super::graph::Scope;
use super::locked::Guard;
use super::shard::SHARDS;
use super::state::State;
use crate::classes::Lists;
use crate::fork::Process;
use crate::placement::Owner;
use crate::streams::{RawStream, Timeline};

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

/// A lane with a parent queues on the parent's stream, and keeps its memory to itself.
pub(super) enum Role {
    Stream,
    /// Its blocks are ready for the CPU at once, so every stream is a guest in them.
    Cpu,
    Graph {
        parent: Stream,
    },
    Reservation {
        parent: Stream,
    },
}

pub(crate) struct Lane {
    pub(super) lists: Arc<Lists>,
    detours: AtomicU8,
    pub(super) born: Process,
    pub(super) owner: Owner,
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) raw: Arc<RawStream>,
    pub(super) scope: Mutex<Option<Scope>>,
    /// Falls to zero only under the pool's lock.
    handles: AtomicUsize,
    pub(super) role: Role,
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

    pub(super) fn parent(&self) -> Option<&Stream> {
        match &self.role {
            Role::Graph { parent } | Role::Reservation { parent } => Some(parent),
            Role::Stream | Role::Cpu => None,
        }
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
        self.timeline.detach(self.parent().map(|parent| parent.lane().timeline.mark()));
        self.shared.lock().close_account(self.owner);
    }
}

/// A CUDA stream, and the way to allocate from a [`Pool`](crate::Pool) in its order.
///
/// Memory allocated here is ready for work queued here. Dropping a buffer frees it in the same
/// order: this stream may reuse it at once, and others only after the work before the drop is done.
///
/// Clones are the same stream, and any number of threads may share one. The pool lives on for as
/// long as any of its streams or buffers does.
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
    /// is in its account.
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
    /// `state` is the lane's pool, locked since before the caller gave up its handle or block.
    #[inline]
    pub unsafe fn unlock(self, mut state: Guard<'_, State>) {
        // SAFETY: the lane is in its account until `dismiss_lane` below says otherwise.
        let lane = unsafe { self.get() };
        if lane.is_closed() && state.dismiss_lane(lane.owner) {
            // The guard borrows from the lane's pool, which may go with the lane.
            drop(state);
            // SAFETY: it came from a box, and no handle, block or account points to it any more.
            drop(unsafe { Box::from_raw(self.0.as_ptr()) });
        }
    }
}

impl Stream {
    /// Opens a lane and its account.
    pub(super) fn open(
        shared: &Arc<Shared>,
        state: &mut State,
        raw: Arc<RawStream>,
        role: Role,
    ) -> Self {
        let ordered_by = (!matches!(role, Role::Cpu)).then(|| Arc::clone(&raw));
        let timeline = Arc::new(Timeline::new(&shared.device, ordered_by));
        let is_private = matches!(role, Role::Graph { .. } | Role::Reservation { .. });
        let mut detours = Detours::empty();
        detours.set(Detours::OBSERVED, shared.observers.any());
        detours.set(Detours::CHILD, is_private);
        let lane = Lane {
            lists: Arc::new(Lists::new(SHARDS)),
            detours: AtomicU8::new(detours.bits()),
            born: shared.born,
            owner: state.heap.add_tenant(Arc::clone(&timeline), is_private),
            timeline,
            raw,
            scope: Mutex::new(None),
            handles: AtomicUsize::new(1),
            role,
            shared: Arc::clone(shared),
        };
        let stream = Self(LanePointer(NonNull::from(Box::leak(Box::new(lane)))));
        state.open_account(stream.lane(), stream.0);
        stream
    }

    /// Another handle to the lane that `state` has for a driver stream that `suits`, if any.
    pub(super) fn find(state: &State, suits: impl Fn(&RawStream) -> bool) -> Option<Self> {
        let is_match = |pointer: &LanePointer| {
            // SAFETY: `state` is borrowed from the lock, and these lanes are in its accounts.
            let lane = unsafe { pointer.get() };
            matches!(lane.role, Role::Stream) && suits(&lane.raw)
        };
        state.lanes().find(is_match).map(|pointer| Self::clone(&ManuallyDrop::new(Self(pointer))))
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
        let mut state = lane.shared.lock();
        if lane.handles.fetch_sub(1, Ordering::AcqRel) == 1 {
            state.close_lane(lane.owner);
        }
        // SAFETY: locked since before the decrement.
        unsafe { self.0.unlock(state) }
    }
}
