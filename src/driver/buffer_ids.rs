//! Counts the buffer IDs that this library has used up.
//!
//! The driver numbers all of a process's buffers from one counter. What that has gained beyond this
//! count went to other code, even if the memory has been freed again. On driver 580 an allocation
//! takes one ID, and so does a mapping, which takes another when it is given access. Chunks,
//! address ranges, streams and events take none.

use std::sync::RwLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::backend::{Backend, Outcome};
use crate::driver::backend::cuda::Cuda;
use crate::sync::Unpoisoned;

static OURS: AtomicU64 = AtomicU64::new(0);
/// Read from a call until it is counted, and written to compare the count with the driver's.
static COUNTING: RwLock<()> = RwLock::new(());

/// `call`, which takes this many IDs if it succeeds, made to count them.
pub(super) fn taking<T>(
    ids: usize,
    call: impl FnOnce(&dyn Backend) -> Outcome<T>,
) -> impl FnOnce(&dyn Backend) -> Outcome<T> {
    move |backend| {
        if backend.downcast::<Cuda>().is_none() {
            return call(backend);
        }
        let _counting = COUNTING.read().unpoisoned();
        call(backend).inspect(|_| _ = OURS.fetch_add(ids as u64, Relaxed))
    }
}

/// How many IDs other code has taken. `take` must take one and return it.
pub(crate) fn taken_by_others(take: impl FnOnce() -> Outcome<u64>) -> Outcome<u64> {
    let _no_other_call = COUNTING.write().unpoisoned();
    take().map(|newest| newest.wrapping_sub(OURS.fetch_add(1, Relaxed)))
}
