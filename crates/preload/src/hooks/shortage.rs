//! Gives the pools' caches to the driver when it runs short.

use std::sync::OnceLock;

use vmpool_sys::CUresult;

use crate::driver::{Context, Outcome};
use crate::state;
use crate::state::pools::{self, PoolGuard};

/// Completes the trims that the Python package has put off. Its pools are in another library.
static SUBSCRIBER: OnceLock<extern "C" fn()> = OnceLock::new();

/// That library calls this before it first puts off a trim.
#[unsafe(no_mangle)]
extern "C" fn vmpool_run_subscribe(complete_trims: extern "C" fn()) {
    _ = SUBSCRIBER.set(complete_trims);
}

/// Says whether there may have been any. They wait for the GPU, so during a capture they stay.
pub fn complete_put_off_trims() -> bool {
    SUBSCRIBER.get().filter(|_| !state::has_capture()).inspect(|complete| complete()).is_some()
}

/// Makes a call, and makes it again if it lacked memory and a trim may have released some.
#[inline]
pub fn retry(driver: impl Fn() -> Outcome) -> Outcome {
    match driver() {
        Err(CUresult::OUT_OF_MEMORY) if trim_all() => driver(),
        outcome => outcome,
    }
}

/// The call may be for any device, so all are trimmed. Only the current one is waited for, since
/// the work on another may be waiting for this thread.
#[cold]
fn trim_all() -> bool {
    let current = Context::current().and_then(Context::device);
    let trimmed = pools::lock_each(|_| true)
        .filter(|pool| if Ok(pool.device) == current { trim(pool) } else { pool.try_trim() });
    (trimmed.count() > 0) | complete_put_off_trims()
}

/// Trims the other pools on the context's device, whose caches may be what fills the card.
pub fn trim_neighbours(context: Context) -> bool {
    let device = context.device();
    let others = pools::lock_each(|pool| Ok(pool.device) == device && pool.context != context);
    others.filter(trim).count() > 0
}

/// A trim that waits may have to wait for the whole context, which would ruin a capture.
fn trim(pool: &PoolGuard) -> bool {
    if state::has_capture() { pool.try_trim() } else { pool.trim() }
}
