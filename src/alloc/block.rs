//! An untyped allocation: the warm paths to make and free one, and the slow paths beside them.

use std::mem::{self, ManuallyDrop};
use std::panic::Location;

use vmpool_lock::shard;

use super::poison::poison;
use super::shape::Shape;
use super::state::{SlowPaths, StatePointer, Stream, StreamState};
use super::uses::StreamUses;
use super::{cold, large};
use crate::driver::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{DeferredFree, FeatureId, Origin};
use crate::ipc::Export;
use crate::placement::Traffic;
use crate::small::{Class, ListId};
use crate::span::{Span, UNIT, round_up};
use crate::stream::Role;
use crate::sync::Unpoisoned;

pub(crate) struct Block {
    pub address: Address,
    pub bytes: usize,
    pub origin: Origin,
    /// The shard that a small block goes back to.
    shard: usize,
    /// Counted as a handle only if the block is empty. Any other is counted in its stream's record.
    pub source: ManuallyDrop<Stream>,
    /// Dropped on the slow path, which a block takes if another stream or process has used it.
    pub uses: ManuallyDrop<StreamUses>,
}

/// A block's fields as plain words. The paths of an allocation meet in one of these, which stays in
/// registers. A whole block would go through memory, which makes the warm path 1.5 times as slow.
#[derive(Clone, Copy)]
struct Grant {
    source: StatePointer,
    address: Address,
    origin: Origin,
    shard: usize,
}

impl StreamState {
    /// Whether an allocation can take the warm path.
    #[inline]
    fn is_direct(&self) -> bool {
        let slow_paths = self.slow_paths();
        self.born.is_current()
            && (slow_paths.is_empty()
                || slow_paths == SlowPaths::EXPOSED && self.raw.is_surely_not_capturing())
    }

    /// Whether only a capture could keep its blocks off the warm paths.
    pub fn is_plain(&self) -> bool {
        self.born.is_current() && SlowPaths::EXPOSED.contains(self.slow_paths())
    }

    /// A block that takes no locked instruction. `shard` is the one that this thread owns.
    #[inline(always)]
    fn take_own(&self, shard: usize, shape: Shape) -> Option<(Address, Origin)> {
        if shape.is_small() {
            let list = ListId { shard, class: shape.class() };
            let (slot, address) = self.lists.pop_own(list, shape.bytes)?;
            return Some((address, Origin::Small(slot, shape.class())));
        }
        let (address, range) = shape.is_large().then(|| self.take_range(shape.bytes))??;
        Some((address, Origin::Range(range)))
    }

    /// Other memory that is ready for this stream, if there is some.
    #[inline(always)]
    fn take_warm(&self, shape: Shape) -> Option<(Address, Origin)> {
        if shape.is_small() {
            let (slot, address) = self.lists.pop(shape.list(), shape.bytes)?;
            return Some((address, Origin::Small(slot, shape.class())));
        }
        if shape.is_large() { self.take_mapped(shape.bytes) } else { None }
    }

    /// Fails if an allocation now would end up in a graph that nobody keeps memory for.
    pub fn check_capture(&self) -> Result<()> {
        if self.is_cpu() || !self.shared.checks_captures || !self.raw.is_capturing()? {
            return Ok(());
        }
        let message = "cannot allocate on a capturing stream outside a `GraphMemory` scope";
        Err(Error::new(ErrorKind::Capturing, message))
    }
}

impl Grant {
    fn new(stream: &Stream, (address, origin): (Address, Origin)) -> Self {
        Self { source: stream.pointer(), address, origin, shard: shard::usual() }
    }

    #[inline(never)]
    fn after_fast_path(stream: &Stream, shape: Shape) -> Result<Self> {
        if shape.bytes == 0 {
            return Ok(Block::empty(stream).into_grant());
        }
        let state = stream.state();
        let found = state.take_warm(shape).map_or_else(|| cold::take(state, shape), Ok)?;
        Ok(Self::new(stream, found))
    }

    #[inline(never)]
    fn by_slow_path(stream: &Stream, shape: Shape, caller: &'static Location) -> Result<Self> {
        let state = stream.state();
        state.born.check()?;
        if shape.bytes == 0 {
            return Ok(Block::empty(stream).into_grant());
        }
        state.check_awake()?;
        let scoped = state.scope().map(|graph| graph.private_stream(stream));
        if scoped.is_none() {
            state.check_capture()?;
        } else if state.is_reservation() {
            let message = "a reservation cannot pay for memory that a graph keeps";
            return Err(Error::new(ErrorKind::Capturing, message));
        }
        let stream = scoped.as_ref().unwrap_or(stream);
        let state = stream.state();
        let block = match (!state.is_reservation()).then(|| Block::cached(stream, shape)).flatten()
        {
            Some(block) => block,
            None => Block::with(stream, shape.bytes, cold::take(state, shape)?),
        };
        block.show_observers(caller);
        Ok(block.into_grant())
    }

    /// Call once for each grant.
    #[inline]
    fn into_block(self, bytes: usize) -> Block {
        let Self { source, address, origin, shard } = self;
        // SAFETY: the block is in use in the stream's record, or is empty and has a counted handle,
        // until `drop` gives it back.
        let source = unsafe { source.uncounted() };
        Block { address, bytes, origin, shard, source, uses: ManuallyDrop::default() }
    }
}

impl Block {
    #[inline(always)]
    #[track_caller]
    pub fn new(stream: &Stream, shape: Shape) -> Result<Self> {
        let (state, shard) = (stream.state(), shard::own());
        let grant = if !state.is_direct() {
            Grant::by_slow_path(stream, shape, Location::caller())?
        } else if let Some((address, origin)) = state.take_own(shard, shape) {
            Grant { source: stream.pointer(), address, origin, shard }
        } else {
            Grant::after_fast_path(stream, shape)?
        };
        Ok(grant.into_block(shape.bytes))
    }

    /// A block in memory that is ready for `stream`, if there is some. It takes no driver call.
    pub fn cached(stream: &Stream, shape: Shape) -> Option<Self> {
        let state = stream.state();
        let found = state.take_own(shard::own(), shape).or_else(|| state.take_warm(shape))?;
        Some(Self::with(stream, shape.bytes, found))
    }

    /// A block with no memory.
    pub fn empty(stream: &Stream) -> Self {
        Self::with(&ManuallyDrop::new(stream.clone()), 0, (0, Origin::Empty))
    }

    /// The stream in whose order the block was made and will be freed.
    #[inline]
    pub fn stream(&self) -> &Stream {
        if self.is_in_graph() { self.source.base() } else { &self.source }
    }

    /// The state of the stream that its memory came from, which may be a graph's or a reservation's.
    #[inline]
    pub fn state(&self) -> &StreamState {
        self.source.state()
    }

    /// Whether it was made in a capture scope.
    #[inline]
    pub fn is_in_graph(&self) -> bool {
        self.state().role == Role::Graph
    }

    /// Whether it is an ordinary block with host memory in it.
    pub fn is_overflowed(&self) -> bool {
        self.origin.key_in(FeatureId::Overflow).is_some()
    }

    #[inline]
    pub fn show_observers(&self, caller: &'static Location) {
        let observers = &self.state().shared.observers;
        if observers.any() && self.bytes > 0 {
            observers.allocated(self.span(), self.source.base().state().owner, caller);
        }
    }

    fn span(&self) -> Span {
        Span { start: self.address, len: self.bytes }
    }

    /// The tail of the block that no fork of a vector shares.
    fn unshared(&self) -> Span {
        let shared_end = match self.origin {
            Origin::Feature(..) => self.state().shared.heap.lock().shared_part(self.origin).end,
            _ => 0,
        };
        Span::between(self.address + shared_end, self.span().end())
    }

    /// Wraps memory that this thread has just taken, and that the stream's record has as in use.
    pub fn with(stream: &Stream, bytes: usize, found: (Address, Origin)) -> Self {
        Grant::new(stream, found).into_block(bytes)
    }

    fn grant(&self) -> Grant {
        let Self { address, origin, shard, .. } = *self;
        Grant { source: self.source.pointer(), address, origin, shard }
    }

    /// Gives the block up without freeing it. No other stream may have used it.
    fn into_grant(self) -> Grant {
        ManuallyDrop::new(self).grant()
    }

    #[inline]
    fn list(&self, class: Class) -> ListId {
        ListId { shard: self.shard, class }
    }

    /// Frees the block by any way but the fast paths of `drop`.
    #[inline(never)]
    fn free(&mut self, is_direct: bool) {
        let source = self.source.pointer();
        // SAFETY: the block is in use until a push succeeds or the lock takes over.
        let state = unsafe { source.get() };
        match self.origin {
            Origin::Small(slot, class)
                if is_direct && state.lists.target(self.list(class), slot, self.bytes).push() => {}
            // SAFETY: this is the block's one drop.
            Origin::Stitched(_) if is_direct => unsafe {
                large::free_locked(source, self.origin, self.bytes)
            },
            _ => {
                self.free_by_slow_path();
                drop(mem::take(&mut *self.uses));
            }
        }
    }

    /// The free that covers every case. A capture scope keeps the block. Importers and recorded
    /// streams delay the free, the debug mode poisons it first, and a reservation gets its bytes back.
    #[inline(never)]
    fn free_by_slow_path(&mut self) {
        // SAFETY: the block is in use until the end, where the lock takes over.
        let state = unsafe { self.source.pointer().get() };
        if !state.born.is_current() {
            return;
        }
        if matches!(self.origin, Origin::Empty) {
            // SAFETY: an empty block's handle is counted, and this is its last use.
            return unsafe { ManuallyDrop::drop(&mut self.source) };
        }
        self.uses.void_ticket();
        let scope = self.uses.take_scope().or_else(|| state.scope());
        if let Some(graph) = scope.filter(|graph| !graph.has_made(self)) {
            let mut kept = self.grant().into_block(self.bytes);
            mem::swap(&mut kept.uses, &mut self.uses);
            graph.kept.lock().unpoisoned().push(Box::new(kept));
            return;
        }
        // Dropped after the heap is unlocked, since the last importer may have left by then.
        let claim = self.uses.take_export().and_then(Export::into_claim);
        let is_poisoned =
            state.shared.observers.is_debugging() && self.bytes > 0 && claim.is_none();
        let fill = is_poisoned
            .then(|| state.unless_asleep(|| poison(self.unshared(), self.stream(), &self.uses)))
            .and_then(|fill| fill.ok().flatten());
        // An arena's segments get recorded streams that no view of them has shown.
        self.uses.show(&state.shared.observers, self.address);
        state.shared.observers.freed(self.address);
        let mut marks = self.uses.leave();
        marks.extend(fill);
        if matches!(self.origin, Origin::Dedicated(_)) {
            marks.push(state.timeline.mark());
        }
        if let Origin::Small(slot, class) = self.origin {
            let is_free = marks.is_empty() && claim.is_none();
            if is_free && state.lists.target(self.list(class), slot, self.bytes).push() {
                return;
            }
            state.lists.discount(self.list(class), self.bytes);
        }
        let mut heap = state.shared.heap.lock();
        let (owner, origin) = (state.owner, self.origin);
        let bytes = self.bytes - heap.shared_part(origin).bytes;
        if !origin.is_small() {
            heap.streams.count(owner, Traffic::freed(bytes));
            heap.streams.of(owner).credit(round_up(bytes, UNIT));
        }
        match &claim {
            Some(claim) => claim.keep(heap.park(DeferredFree { owner, origin, bytes, marks })),
            None if marks.is_empty() => heap.free(owner, origin),
            None => heap.free_later(owner, origin, bytes, marks),
        }
        // SAFETY: locked since before the block was given up.
        unsafe { self.source.pointer().unlock_after_free(heap) };
    }
}

impl Drop for Block {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the block is in use until a push succeeds, after which the state is not touched.
        let state = unsafe { self.source.pointer().get() };
        let slow_paths = state.slow_paths().difference(SlowPaths::EXPOSED);
        let is_direct = slow_paths.is_empty() && state.born.is_current() && self.uses.is_unused();
        match self.origin {
            Origin::Small(slot, class)
                if is_direct
                    && self.shard == shard::own()
                    && state.lists.target(self.list(class), slot, self.bytes).push_own() => {}
            // SAFETY: this is the block's one drop.
            Origin::Range(range) if is_direct => unsafe {
                large::free_range(self.source.pointer(), range, self.bytes)
            },
            _ => self.free(is_direct),
        }
    }
}
