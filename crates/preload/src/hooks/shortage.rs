//! Gives the pools' caches to the driver when it runs short.

use vmpool_sys::CUresult;

use crate::driver::{Context, Device, Outcome};
use crate::state::pools::{self, PoolGuard};
use crate::state::{self, guest};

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
    (trimmed.count() > 0) | trim_guest(current)
}

/// Trims the other pools on the context's device, whose caches may be what fills the card.
pub fn trim_neighbours(context: Context) -> bool {
    let device = context.device();
    let others = pools::lock_each(|pool| Ok(pool.device) == device && pool.context != context);
    (others.filter(trim).count() > 0) | trim_guest(device)
}

fn trim_guest(current: Outcome<Device>) -> bool {
    guest::trim(current.ok().filter(|_| !state::has_capture()))
}

/// A trim that waits may have to wait for the whole context, which would ruin a capture.
fn trim(pool: &PoolGuard) -> bool {
    // The driver takes from its own pools too, whatever their thresholds.
    state::read()
        .mempools
        .iter()
        .filter(|it| it.device == pool.device)
        .for_each(|it| it.trim_to(0));
    if state::has_capture() { pool.try_trim() } else { pool.trim() }
}
