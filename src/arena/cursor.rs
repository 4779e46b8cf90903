//! The lock-free bump pointer of an arena.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use crate::backend::Address;
use crate::placement::Span;

/// Stands for `next` when there is no room. Nothing fits after it.
const CLOSED: Address = Address::MAX;

/// The unused end of one segment.
///
/// `next` is either `CLOSED` or strictly inside the segment, it only rises there, and a segment is
/// opened once in a cursor's life. So no open value comes twice, and an exchange that succeeds
/// proves that the `end` read before it was this segment's.
pub(super) struct Cursor {
    next: AtomicUsize,
    end: AtomicUsize,
}

impl Default for Cursor {
    fn default() -> Self {
        Self { next: AtomicUsize::new(CLOSED), end: AtomicUsize::new(0) }
    }
}

impl Cursor {
    /// Takes `bytes`, which is not 0, at a multiple of `align`, which is a power of two.
    #[inline]
    pub fn bump(&self, bytes: usize, align: usize) -> Option<Address> {
        let mut next = self.next.load(Acquire);
        loop {
            let end = self.end.load(Acquire);
            let start = next.checked_add(align - 1)? & !(align - 1);
            let after = start.checked_add(bytes).filter(|&after| after <= end)?;
            let after = if after == end { CLOSED } else { after };
            match self.next.compare_exchange_weak(next, after, AcqRel, Acquire) {
                Ok(_) => return Some(start),
                Err(moved) => next = moved,
            }
        }
    }

    /// Moves on to `room`, if that is more than is left here. One thread may call it at a time.
    pub fn offer(&self, room: Span) {
        if room.len > self.end.load(Acquire).saturating_sub(self.next.load(Acquire)) {
            self.next.swap(CLOSED, AcqRel);
            self.end.store(room.end(), Release);
            self.next.store(room.start, Release);
        }
    }
}
