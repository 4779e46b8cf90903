//! The lock-free bump pointer of an arena.
//!
//! An atomic exchange costs more than all the rest of an allocation. So the first thread to come
//! takes a little extra with each exchange, its *lease*, and bumps through that with plain stores.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use crate::driver::Address;
use crate::span::Span;
use crate::tuning::{ARENA_LEASE, ARENA_SCRAP};

/// Stands for `next` when there is no room. Nothing fits after it.
const CLOSED: Address = Address::MAX;

const NOBODY: usize = 0;

pub(super) struct Cursor {
    /// The unused end of one segment.
    ///
    /// `next` is either `CLOSED` or strictly inside the segment, and a segment is opened once in a
    /// cursor's life. So an exchange that succeeds proves that the `end` read before it was this
    /// segment's.
    shared: CachePadded<Room>,
    /// Only the holder touches it.
    lease: CachePadded<Room>,
    holder: AtomicUsize,
}

struct Room {
    next: AtomicUsize,
    end: AtomicUsize,
}

impl Default for Cursor {
    fn default() -> Self {
        let empty = || CachePadded::new(Room { next: CLOSED.into(), end: 0.into() });
        Self { shared: empty(), lease: empty(), holder: NOBODY.into() }
    }
}

/// A number that no other running thread has.
#[inline]
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// Where `bytes` would start between `next` and `end`.
#[inline]
fn fit(next: Address, end: Address, bytes: usize, align: usize) -> Option<Address> {
    let start = next.checked_add(align - 1)? & !(align - 1);
    (start.checked_add(bytes)? <= end).then_some(start)
}

impl Cursor {
    /// Takes `bytes`, which is not 0, at a multiple of `align`, which is a power of two.
    #[inline]
    pub fn bump(&self, bytes: usize, align: usize) -> Option<Address> {
        let Room { next, end } = &*self.lease;
        if self.holder.load(Relaxed) == this_thread()
            && let Some(start) = fit(next.load(Relaxed), end.load(Relaxed), bytes, align)
        {
            next.store(start + bytes, Relaxed);
            return Some(start);
        }
        self.bump_shared(bytes, align)
    }

    /// Moves on to `room`, the rest of a segment whose start is taken, if that is more than is left
    /// here. One thread may call it at a time.
    pub fn offer(&self, room: Span) {
        let Room { next, end } = &*self.shared;
        if room.len > end.load(Acquire).saturating_sub(next.load(Acquire)) {
            next.swap(CLOSED, AcqRel);
            end.store(room.end(), Release);
            next.store(room.start, Release);
        }
    }

    fn bump_shared(&self, bytes: usize, align: usize) -> Option<Address> {
        let (shared, lease, is_holder) = (&self.shared, &self.lease, self.claim());
        let mut next = shared.next.load(Acquire);
        loop {
            let end = shared.end.load(Acquire);
            // If no other thread has come between, the lease is extended and nothing is lost.
            let extends = is_holder && lease.end.load(Relaxed) == next;
            let renews = extends || is_holder && bytes + align <= ARENA_SCRAP;
            let from = if extends { lease.next.load(Relaxed) } else { next };
            let start = fit(from, end, bytes, align)?;
            let after = end.min(start + bytes + if renews { ARENA_LEASE } else { 0 });
            let rest = if after == end { CLOSED } else { after };
            if let Err(moved) = shared.next.compare_exchange_weak(next, rest, AcqRel, Acquire) {
                next = moved;
                continue;
            }
            if renews {
                lease.next.store(start + bytes, Relaxed);
                lease.end.store(after, Relaxed);
            }
            return Some(start);
        }
    }

    /// Whether this thread is the holder, which it becomes if there is none.
    fn claim(&self) -> bool {
        match self.holder.load(Relaxed) {
            NOBODY => self.holder.compare_exchange(NOBODY, this_thread(), Relaxed, Relaxed).is_ok(),
            holder => holder == this_thread(),
        }
    }
}
