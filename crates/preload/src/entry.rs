//! The way into this library's own code, and the cases in which a hook must only pass its call on.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Once};

use vmpool_sys::CUresult;

use crate::driver::Outcome;
use crate::settings::Settings;

static SETTINGS: LazyLock<Option<Settings>> = LazyLock::new(Settings::from_environment);

/// CUDA does not survive a fork, and the thread that held a lock may not exist in the child.
static IS_FORKED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body`, unless this process has no pool or this thread is in a hook already. So whatever
/// the pool or the driver calls or looks up meanwhile is the driver's own function.
#[inline]
pub fn enter(body: impl FnOnce() -> Outcome) -> Option<Outcome> {
    if IS_FORKED.load(Relaxed) || SETTINGS.is_none() || IS_INSIDE.replace(true) {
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
pub fn settings() -> &'static Settings {
    SETTINGS.as_ref().expect("`enter` has seen them")
}

/// Keeps later forked children out. Call it before a lock is taken. A child that is forked earlier
/// may start CUDA itself, and then gets a pool.
#[inline]
pub fn watch_forks() {
    extern "C" fn mark_child() {
        IS_FORKED.store(true, Relaxed);
    }
    static WATCHING: Once = Once::new();
    // SAFETY: the handler only stores to an atomic, which is async-signal-safe.
    WATCHING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(mark_child)) });
}
