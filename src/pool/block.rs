//! An untyped allocation: the warm paths to make and free one, and the detours from them.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::panic::Location;
use std::sync::atomic::{AtomicU8, Ordering};

use super::guests::Guests;
use super::lane::{Detours, Lane, LanePointer, Role, SHARDS, Stream};
use super::state::{Deferred, Origin};
use crate::backend::Address;
use crate::classes::{Class, ListId, MAX_SMALL};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::Ticket;
use crate::placement::{MAX_LEN, Tag, UNIT, round_up};

/// A block's size and place, as asked for.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub bytes: usize,
    pub align: usize,
    /// It gets a chunk of its own.
    pub is_dedicated: bool,
}

impl Shape {
    /// Room for `len` values of `T`, aligned for them and to `align`.
    #[inline]
    pub fn of<T>(len: usize, align: usize) -> Result<Self> {
        match len.checked_mul(size_of::<T>()) {
            Some(bytes)
                if bytes <= isize::MAX as usize && align.is_power_of_two() && align < MAX_LEN =>
            {
                Ok(Self { bytes, align: align.max(align_of::<T>()).max(UNIT), is_dedicated: false })
            }
            _ => Err(bad_shape(len, size_of::<T>(), align)),
        }
    }

    #[inline]
    fn is_plain(self) -> bool {
        self.align == UNIT && !self.is_dedicated
    }

    #[inline]
    pub(super) fn is_small(self) -> bool {
        self.is_plain() && (1..=MAX_SMALL).contains(&self.bytes)
    }
}

#[cold]
fn bad_shape(len: usize, size: usize, align: usize) -> Error {
    if align.is_power_of_two() && align < MAX_LEN {
        return Error::invalid(format_args!("{len} elements of {size} bytes fit no address space"));
    }
    Error::invalid(format_args!("alignment {align} is not a power of two below 2^47"))
}

pub(crate) struct Block {
    pub address: Address,
    pub bytes: usize,
    pub(super) origin: Origin,
    /// Counted as a handle only if the block is empty. Any other is counted in its account.
    pub(super) home: ManuallyDrop<Stream>,
    pub guests: Guests,
}

/// This thread's list for a size.
#[inline]
pub(super) fn list_for(bytes: usize) -> ListId {
    static NEXT: AtomicU8 = AtomicU8::new(0);
    // No destructor, so it still works while a thread's other locals are being dropped.
    thread_local!(static SHARD: Cell<u8> = const { Cell::new(SHARDS) });
    if SHARD.get() == SHARDS {
        SHARD.set(NEXT.fetch_add(1, Ordering::Relaxed) % SHARDS);
    }
    ListId { shard: SHARD.get(), class: Class::of(bytes) }
}

impl Lane {
    /// Memory that is ready for this lane, if there is some.
    #[inline]
    fn take_warm(&self, shape: Shape) -> Option<(Address, Origin)> {
        if shape.is_small() {
            let list = list_for(shape.bytes);
            let (slot, address) = self.lists.pop(list, shape.bytes)?;
            return Some((address, Origin::Small(list, slot)));
        }
        let is_large = shape.is_plain() && (1..MAX_LEN).contains(&shape.bytes);
        let (address, ticket) = is_large.then(|| self.take_large(shape.bytes))??;
        Some((address, Origin::Large(ticket)))
    }

    fn take_large(&self, bytes: usize) -> Option<(Address, Ticket)> {
        let state = &mut *self.shared.lock();
        let found = state.heap.take_own(self.owner, round_up(bytes, UNIT))?;
        let account = state.account(self.owner);
        account.blocks += 1;
        account.live += bytes;
        Some(found)
    }

    /// Fails if an allocation now would end up in a graph that nobody keeps memory for.
    pub(super) fn check_capture(&self) -> Result<()> {
        if self.is_cpu() || !self.shared.checks_captures || !self.raw.is_capturing()? {
            return Ok(());
        }
        let message = "cannot allocate on a capturing stream outside a `GraphMemory` scope";
        Err(Error::new(ErrorKind::Capturing, message))
    }
}

impl Block {
    #[inline]
    #[track_caller]
    pub fn new(stream: &Stream, shape: Shape) -> Result<Self> {
        let lane = stream.lane();
        if lane.detours().is_empty()
            && lane.born.is_current()
            && let Some((address, origin)) = lane.take_warm(shape)
        {
            return Ok(Self::with(stream, address, shape.bytes, origin));
        }
        Self::new_by_detour(stream, shape, Location::caller())
    }

    /// A block with no memory.
    pub fn empty(stream: &Stream) -> Self {
        let home = ManuallyDrop::new(stream.clone());
        Self { address: 0, bytes: 0, origin: Origin::Empty, home, guests: Guests::default() }
    }

    /// The stream in whose order the block was made and will be freed.
    #[inline]
    pub fn stream(&self) -> &Stream {
        match &self.home.lane().role {
            Role::Graph { parent } => parent,
            _ => &self.home,
        }
    }

    /// Wraps memory that the lane's account has as in use.
    #[inline]
    pub(super) fn with(stream: &Stream, address: Address, bytes: usize, origin: Origin) -> Self {
        // SAFETY: the account has the block as in use until `drop` gives it back.
        let home = unsafe { stream.uncounted() };
        Self { address, bytes, origin, home, guests: Guests::default() }
    }

    #[inline(never)]
    fn new_by_detour(stream: &Stream, shape: Shape, caller: &'static Location) -> Result<Self> {
        let lane = stream.lane();
        lane.born.check()?;
        if shape.bytes == 0 {
            return Ok(Self::empty(stream));
        }
        let scoped = lane.scoped_stream();
        if scoped.is_none() {
            lane.check_capture()?;
        }
        let stream = scoped.as_ref().unwrap_or(stream);
        let lane = stream.lane();
        let warm = (!lane.is_reservation()).then(|| lane.take_warm(shape)).flatten();
        let (address, origin) = match warm {
            Some(found) => found,
            None => lane.shared.lock().take_cold(lane, shape)?,
        };
        let block = Self::with(stream, address, shape.bytes, origin);
        lane.shared.observers.allocated(&block, caller);
        Ok(block)
    }

    /// Takes the block's books, and leaves `self` to be forgotten.
    fn duplicate(&mut self) -> Self {
        let mut copy = Self::with(&self.home, self.address, self.bytes, self.origin);
        copy.guests = std::mem::take(&mut self.guests);
        copy
    }

    #[inline(never)]
    fn free_by_detour(&mut self) {
        // SAFETY: the block is in use until the end, where the lock takes over.
        let lane = unsafe { self.home.pointer().get() };
        if !lane.born.is_current() {
            return;
        }
        if matches!(self.origin, Origin::Empty) {
            // SAFETY: an empty block's handle is counted, and this is its last use.
            return unsafe { ManuallyDrop::drop(&mut self.home) };
        }
        if let Some(graph) = lane.scoped_graph() {
            return graph.keep(self.duplicate());
        }
        lane.shared.observers.freeing(self);
        let mut marks = self.guests.leave();
        if matches!(self.origin, Origin::Large(Ticket::Dedicated(_))) {
            marks.push(lane.timeline.mark());
        }
        if let Origin::Small(list, slot) = self.origin {
            if marks.is_empty() && lane.lists.target(list, slot).push() {
                return;
            }
            lane.lists.park(slot);
        }
        let mut state = lane.shared.lock();
        if !matches!(self.origin, Origin::Small(..)) {
            let account = state.account(lane.owner);
            account.blocks -= 1;
            account.live -= self.bytes;
            account.allowance += if lane.is_reservation() { round_up(self.bytes, UNIT) } else { 0 };
        }
        if !marks.is_empty() {
            state.defer(Deferred {
                owner: lane.owner,
                origin: self.origin,
                bytes: self.bytes,
                marks,
            });
            state.finish_oldest().unwrap_or_else(|error| lane.shared.device.report(error));
        } else {
            state.free(lane.owner, self.origin);
        }
        // SAFETY: locked since before the block was given up.
        unsafe { self.home.pointer().unlock(state) }
    }
}

/// # Safety
/// The lane has this block in use, and the caller gives it up.
unsafe fn free_large(home: LanePointer, ticket: Ticket, bytes: usize) {
    // SAFETY: the block is in use until the lock takes over.
    let lane = unsafe { home.get() };
    let mut state = lane.shared.lock();
    state.heap.free(ticket, Tag { owner: lane.owner, epoch: lane.timeline.now() });
    let account = state.account(lane.owner);
    account.blocks -= 1;
    account.live -= bytes;
    // SAFETY: locked since before the block was given up.
    unsafe { home.unlock(state) }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        let home = self.home.pointer();
        // SAFETY: the block is in use until a push succeeds, after which the lane is not touched.
        let lane = unsafe { home.get() };
        let detours = lane.detours().difference(Detours::EXPOSED);
        if detours.is_empty() && lane.born.is_current() && self.guests.never_came() {
            match self.origin {
                Origin::Small(list, slot) if lane.lists.target(list, slot).push() => return,
                Origin::Large(ticket @ (Ticket::Range(_) | Ticket::Window(_))) => {
                    // SAFETY: this is the block's one drop.
                    return unsafe { free_large(home, ticket, self.bytes) };
                }
                _ => {}
            }
        }
        self.free_by_detour();
    }
}
