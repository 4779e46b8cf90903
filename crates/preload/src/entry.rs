//! The way into this library's own code, and the cases in which a hook must only pass its call on.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use vmpool::internal::FirstProcess;
use vmpool_sys::CUresult;

use crate::driver::Outcome;
use vmpool_settings::RunSettings;

static SETTINGS: LazyLock<Option<RunSettings>> = LazyLock::new(RunSettings::from_environment);

/// CUDA does not survive a fork, and the thread that held a lock may not exist in the child.
static PROCESS: FirstProcess = FirstProcess::unclaimed();

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body`, unless this process has no pool or this thread is in a hook already. So whatever
/// the pool or the driver calls or looks up meanwhile goes to the driver.
#[inline]
pub fn enter(body: impl FnOnce() -> Outcome) -> Option<Outcome> {
    if PROCESS.is_inherited() || SETTINGS.is_none() || IS_INSIDE.replace(true) {
        return None;
    }
    let outcome = catch_unwind(AssertUnwindSafe(body));
    IS_INSIDE.set(false);
    Some(outcome.unwrap_or(Err(CUresult::UNKNOWN)))
}

pub fn is_inside() -> bool {
    IS_INSIDE.get()
}

/// For code that runs under [`enter`].
pub fn settings() -> &'static RunSettings {
    SETTINGS.as_ref().expect("`enter` has seen them")
}

/// The limit on each device, for code that also runs outside [`enter`].
#[inline]
pub fn limit() -> Option<usize> {
    if PROCESS.is_inherited() { None } else { SETTINGS.as_ref()?.limit }
}

/// Keeps later forked children out. Call it before a lock is taken. A child that is forked earlier
/// may start CUDA itself, and then gets a pool.
#[inline]
pub fn watch_forks() {
    PROCESS.claim();
}
