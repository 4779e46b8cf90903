//! The callbacks that may free memory before a request fails, and when to stop asking them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, Weak};

use super::fallbacks::Fallbacks;
use crate::error::{Error, Shortage};
use crate::sync::Unpoisoned;
use crate::tuning::FRUITLESS_CALLBACKS;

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
    pub fn concern<'e>(&self, error: &'e Error) -> Option<&'e Shortage> {
        let shortage =
            error.shortage().filter(|it| it.could_fit_later() && Fallbacks::allow_callbacks())?;
        self.0.lock().unpoisoned().iter().any(|it| it.strong_count() > 0).then_some(shortage)
    }

    /// Calls each in turn, until one says that it has freed memory. The caller holds no lock.
    pub fn call(&self, shortage: &Shortage) -> bool {
        let (all, _fallbacks) = (self.0.lock().unpoisoned().clone(), Fallbacks::card_only());
        all.iter().filter_map(Weak::upgrade).any(|callback| {
            // Unwinding from here could leave several vectors half grown.
            catch_unwind(AssertUnwindSafe(move || callback(shortage))).unwrap_or(false)
        })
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
    pub fn goes_on(&mut self, shortage: &Shortage) -> bool {
        let is_better = shortage.live < self.least_live || shortage.would_fit > self.most_fit;
        self.least_live = self.least_live.min(shortage.live);
        self.most_fit = self.most_fit.max(shortage.would_fit);
        self.fruitless = if is_better { 0 } else { self.fruitless + 1 };
        self.fruitless < FRUITLESS_CALLBACKS
    }
}
