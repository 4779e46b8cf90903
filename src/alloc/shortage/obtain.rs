//! Runs a miss: the pool's own steps, its neighbours, the callbacks, overflow, and last the error.

use super::libraries;
use super::steps::{Kind, Need, Stage, take_steps};
use crate::alloc::callbacks::Progress;
use crate::alloc::fallbacks::Fallbacks;
use crate::alloc::state::{SlowPaths, StreamState};
use crate::driver::Code;
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Attempt, Heap, HeapGuard};
use crate::observe::explain;
use crate::overflow;
use crate::stream::Role;

/// Repeats `try_with` with ever more memory at its disposal, until it no longer runs out.
pub(crate) fn obtain<'a, T>(
    state: &StreamState,
    heap: &mut HeapGuard<'a>,
    need: Need,
    mut try_with: impl FnMut(&mut HeapGuard<'a>, Attempt) -> Result<Option<T>>,
) -> Result<T> {
    heap.streams.of(state.owner).contention.note_thread();
    libraries::note_request(heap);
    let (mut progress, mut rounds) = (Progress::new(), 0);
    let error = loop {
        let error = match take_steps(state, heap, need, Stage::OnCard, &mut try_with) {
            Ok(found) => return Ok(found),
            Err(error) => assess(state, heap, error, need),
        };
        let control = state.shared.control.as_ref().filter(|_| need.may_wait);
        if control.is_some_and(|it| it.ask_neighbours(heap, &error, need.len, &mut rounds)) {
            continue;
        }
        if !need.may_wait || state.shared.callbacks.concern(&error).is_none() {
            break error;
        }
        let error = explain(heap, error, need.len);
        if let Err(error) = heap.unlocked(|| state.make_room(error, &mut progress)) {
            break error;
        }
    };
    let mut outcome = overflow_after(error, state, heap, need, &mut try_with);
    // An arena makes a request again only if it can overflow.
    if !Fallbacks::allow_whole_card() && barred_from_overflow(state, need).is_none() {
        return outcome;
    }
    let is_card_full = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::CardFull);
    if is_card_full && heap.settings.leaves_room_for_libraries() {
        outcome = heap.with_whole_card(|heap| {
            take_steps(state, heap, need, Stage::OnCard, &mut try_with).or_else(|error| {
                overflow_after(assess(state, heap, error, need), state, heap, need, &mut try_with)
            })
        });
    }
    if need.may_wait && outcome.as_ref().is_err_and(Error::is_out_of_memory) {
        libraries::note_failure(heap, &state.shared.heap);
    }
    outcome
}

/// Makes up for `error` with host memory, if the request may have some.
fn overflow_after<'a, T>(
    mut error: Error,
    state: &StreamState,
    heap: &mut HeapGuard<'a>,
    need: Need,
    try_with: impl FnMut(&mut HeapGuard<'a>, Attempt) -> Result<Option<T>>,
) -> Result<T> {
    if error.can_overflow() && Fallbacks::allow_overflow() {
        match take_steps(state, heap, need, Stage::Overflow, try_with) {
            Ok(found) => {
                overflow::announce(heap);
                return Ok(found);
            }
            Err(refusal) if refusal.code() == Some(Code::OUT_OF_MEMORY) => {
                overflow::note_refusal(heap, &mut error, refusal);
            }
            Err(failure) => error = assess(state, heap, failure, need),
        }
    }
    // The figures take a look at every stream, so they are added only once someone will read them.
    Err(explain(heap, error, need.len))
}

impl StreamState {
    /// Lets the pool's callbacks free memory after `error`, and gives it back unless the request is
    /// worth another try. The caller holds no lock.
    pub(crate) fn make_room(&self, error: Error, progress: &mut Progress) -> Result<()> {
        let callbacks = &self.shared.callbacks;
        let Some(shortage) = callbacks.concern(&error) else { return Err(error) };
        // A callback may wait for the GPU, which ruins a capture, and a graph keeps what is dropped.
        let has_freed =
            !self.is_in_capture()? && progress.goes_on(shortage) && callbacks.call(shortage);
        if has_freed { Ok(()) } else { Err(error) }
    }
}

/// Adds to an out-of-memory error what decides whether the request has any hope: its size, the
/// pool's capacity, and what overflow could do for it.
fn assess(state: &StreamState, heap: &Heap, mut error: Error, need: Need) -> Error {
    if let Some(shortage) = error.shortage_mut() {
        (shortage.requested, shortage.capacity) = (need.len, heap.budget.capacity());
    }
    overflow::note_prospects(heap, &mut error, barred_from_overflow(state, need));
    error
}

/// Names the request, if it is of a kind that never overflows.
fn barred_from_overflow(state: &StreamState, need: Need) -> Option<&'static str> {
    if need.kind == Kind::Wake {
        Some("memory that wakes")
    } else if state.role == Role::Graph || state.slow_paths().contains(SlowPaths::SCOPED) {
        // Every replay would be slow, long after the shortage.
        Some("a graph's memory")
    } else if state.is_reservation() {
        // It keeps what it frees, and its failure is how a caller learns to wait.
        Some("a reservation")
    } else if need.kind == Kind::Dedicated {
        Some("a dedicated block")
    } else if !need.may_wait {
        // Waiting might have found room on the card.
        Some("a request that may not wait")
    } else {
        None
    }
}
