//! The callbacks that may free memory before a request fails, and when to stop asking them.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, Weak};

use crate::error::{Error, Shortage};
use crate::sync::Unpoisoned;

/// A request fails after this many calls in a row that claim to have helped, and have not.
const FRUITLESS_CALLS: usize = 32;

pub(crate) type Callback = dyn Fn(&Shortage) -> bool + Send + Sync;

/// Weak, since a callback owns buffers, and they own the pool.
#[derive(Default)]
pub(crate) struct Callbacks(Mutex<Vec<Weak<Callback>>>);

impl Callbacks {
    pub fn add(&self, callback: &Arc<Callback>) {
        let mut all = self.0.lock().unpoisoned();
        all.retain(|known| known.strong_count() > 0);
        all.push(Arc::downgrade(callback));
    }

    /// The shortage behind `error`, if this thread should tell the callbacks of it.
    pub(super) fn concern<'e>(&self, error: &'e Error) -> Option<&'e Shortage> {
        let shortage =
            error.shortage().filter(|it| it.can_pass() && LAST_RESORTS.get().calls_back)?;
        self.0.lock().unpoisoned().iter().any(|it| it.strong_count() > 0).then_some(shortage)
    }

    /// Calls each in turn, until one says that it has freed memory. The caller holds no lock.
    pub(super) fn call(&self, shortage: &Shortage) -> bool {
        let (all, _fallbacks) = (self.0.lock().unpoisoned().clone(), Fallbacks::none());
        all.iter().filter_map(Weak::upgrade).any(|callback| {
            // Unwinding from here could leave several vectors half grown.
            catch_unwind(AssertUnwindSafe(move || callback(shortage))).unwrap_or(false)
        })
    }
}

/// What this thread's requests may do before they fail.
#[derive(Clone, Copy)]
struct LastResorts {
    calls_back: bool,
    overflows: bool,
}

thread_local! {
    static LAST_RESORTS: Cell<LastResorts> =
        const { Cell::new(LastResorts { calls_back: true, overflows: true }) };
}

/// While it lives, this thread's requests fail with no callback and no overflow. It is for a request
/// that has a smaller one to fall back on, or is made under a lock.
pub(crate) struct Fallbacks {
    before: LastResorts,
}

impl Fallbacks {
    pub fn none() -> Self {
        Self { before: LAST_RESORTS.replace(LastResorts { calls_back: false, overflows: false }) }
    }

    /// For a request whose callbacks have had their turn.
    pub fn overflow_only() -> Self {
        Self {
            before: LAST_RESORTS.replace(LastResorts { calls_back: false, ..LAST_RESORTS.get() }),
        }
    }

    /// For a request that would move memory off the card.
    pub fn callbacks_only() -> Self {
        Self {
            before: LAST_RESORTS.replace(LastResorts { overflows: false, ..LAST_RESORTS.get() }),
        }
    }

    pub(super) fn allows_overflow() -> bool {
        LAST_RESORTS.get().overflows
    }
}

impl Drop for Fallbacks {
    fn drop(&mut self) {
        LAST_RESORTS.set(self.before);
    }
}

/// The best that one request has seen of the pool. Both figures are bounded, so its tries end.
pub(crate) struct Progress {
    least_live: usize,
    most_fit: usize,
    fruitless: usize,
}

impl Progress {
    pub fn new() -> Self {
        Self { least_live: usize::MAX, most_fit: 0, fruitless: 0 }
    }

    /// Notes another failure, and says whether the callbacks are still getting somewhere.
    pub(super) fn goes_on(&mut self, shortage: &Shortage) -> bool {
        let is_better = shortage.live < self.least_live || shortage.would_fit > self.most_fit;
        self.least_live = self.least_live.min(shortage.live);
        self.most_fit = self.most_fit.max(shortage.would_fit);
        self.fruitless = if is_better { 0 } else { self.fruitless + 1 };
        self.fruitless < FRUITLESS_CALLS
    }
}
