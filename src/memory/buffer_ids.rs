//! Counts the buffer IDs that this library has used up.
//!
//! The driver numbers all of a process's allocations, mappings and address ranges from one counter.
//! What that counter has gained beyond this count was made by other code, even if it is gone again.

use std::sync::RwLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::backend::{Call, Outcome};
use crate::sync::Unpoisoned;

static OURS: AtomicU64 = AtomicU64::new(0);
/// Read from a call until it is counted, and written to compare the count with the driver's.
static COUNTING: RwLock<()> = RwLock::new(());

/// Whether the driver takes an ID when `call` succeeds.
pub(super) fn is_taken_by(call: Call) -> bool {
    matches!(call, Call::Reserve | Call::Map | Call::AllocateManaged)
}

/// Makes a call that takes an ID.
pub(super) fn counted<T>(make: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    let _counting = COUNTING.read().unpoisoned();
    make().inspect(|_| _ = OURS.fetch_add(1, Relaxed))
}

/// How many IDs other code has taken. `take` must take one and return it.
pub(crate) fn taken_by_others(take: impl FnOnce() -> Outcome<u64>) -> Outcome<u64> {
    let _no_other_call = COUNTING.write().unpoisoned();
    take().map(|newest| newest.wrapping_sub(OURS.fetch_add(1, Relaxed)))
}
