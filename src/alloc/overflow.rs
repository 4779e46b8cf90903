//! Which requests may overflow to host memory, and what their callers are told.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::callbacks::Fallbacks;
use super::handle::{SlowPaths, StreamState};
use crate::bytes::Bytes;
use crate::driver::Code;
use crate::error::{Error, ErrorKind, Overflow, Result};
use crate::heap::{Attempt, Heap, HeapGuard, Need};
use crate::stream::Role;

/// Tries a request that has failed with `error` again, with host memory, if it may have some.
pub(super) fn obtain<'a, T>(
    state: &StreamState,
    heap: &mut HeapGuard<'a>,
    need: Need,
    mut error: Error,
    try_with: impl FnMut(&mut HeapGuard<'a>, Attempt) -> Result<Option<T>>,
) -> Result<T> {
    if !error.can_overflow() || !Fallbacks::allows_overflow() {
        return Err(error);
    }
    let outcome = heap.obtain(Need { overflows: true, ..need }, try_with);
    state.shared.note_sleep(heap);
    match outcome {
        Ok(found) => {
            announce(state, heap);
            Ok(found)
        }
        Err(refusal) if refusal.code() == Some(Code::OUT_OF_MEMORY) => {
            if let Some(shortage) = error.shortage_mut() {
                shortage.overflow =
                    Overflow::Refused { bound: heap.settings.overflow, error: refusal };
            }
            Err(error)
        }
        Err(error) => Err(assess(state, heap, error, need)),
    }
}

/// Adds to an out-of-memory error what decides whether the request has any hope: its size, the
/// pool's capacity, and what overflow has for it.
pub(super) fn assess(state: &StreamState, heap: &Heap, mut error: Error, need: Need) -> Error {
    if let Some(shortage) = error.shortage_mut() {
        (shortage.requested, shortage.capacity) = (need.len, heap.budget.capacity());
    }
    let (bound, used) = (heap.settings.overflow, heap.device.overflow());
    let could_help = bound > 0 && matches!(error.kind(), ErrorKind::Limit | ErrorKind::CardFull);
    if let Some(shortage) = error.shortage_mut().filter(|_| could_help) {
        shortage.overflow =
            barred(state, need).map_or(Overflow::Bounded { bound, used }, Overflow::Barred);
    }
    error
}

/// Names the request, if it is of a kind that never overflows.
fn barred(state: &StreamState, need: Need) -> Option<&'static str> {
    if state.role == Role::Graph || state.slow_paths().contains(SlowPaths::SCOPED) {
        // Every replay would be slow, long after the shortage.
        Some("a graph's memory")
    } else if state.is_reservation() {
        // It keeps what it frees, and its failure is how a caller learns to wait.
        Some("a reservation")
    } else if need.is_dedicated {
        Some("a dedicated block")
    } else if !need.may_wait {
        // Waiting might have found room on the card.
        Some("a request that may not wait")
    } else {
        None
    }
}

/// Says once in a process why it has become slow.
fn announce(state: &StreamState, heap: &mut HeapGuard<'_>) {
    static IS_ANNOUNCED: AtomicBool = AtomicBool::new(false);
    if heap.overflow.taken() > 0 && !IS_ANNOUNCED.swap(true, Relaxed) {
        let (device, bound) =
            (state.shared.device.backend().ordinal(), Bytes(heap.settings.overflow));
        let line = format!(
            "vmpool: the pool on device {device} is full, and overflows to host memory (up to \
             {bound}). Work on that memory is slow until it is freed.\n"
        );
        // Standard error may be a pipe that is full, or closed.
        _ = heap.unlocked(|| io::stderr().write_all(line.as_bytes()));
    }
}
