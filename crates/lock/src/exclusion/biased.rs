//! A lock that favours a thread which takes it many times in a row.

use crossbeam_utils::CachePadded;

use super::Bias;
use crate::sync::{Mutex, MutexGuard, Unpoisoned, heavy_fence};

/// Callers go by a number. A number below `callers` is used by one thread at a time.
pub struct BiasedLock {
    /// All are revoked but the favoured caller's. Each has its own, as it may learn late of that.
    biases: Box<[CachePadded<Bias>]>,
    streak: Mutex<Streak>,
    /// How often in a row a caller must take the lock to be favoured.
    threshold: usize,
}

/// Who took the lock last, and how many times in a row.
pub struct Streak {
    caller: usize,
    length: usize,
}

/// Holds a [`BiasedLock`].
pub type BiasedGuard<'a> = MutexGuard<'a, Streak>;

impl BiasedLock {
    /// Callers numbered below `callers` can be favoured.
    pub fn new(callers: usize, threshold: usize) -> Self {
        let biases: Box<[CachePadded<Bias>]> =
            (0..callers).map(|_| CachePadded::default()).collect();
        biases.iter().for_each(|bias| bias.revoke());
        Self { biases, streak: Mutex::new(Streak { caller: callers, length: 0 }), threshold }
    }

    /// Waits until nobody else holds the lock or is bypassing it.
    #[inline]
    pub fn lock(&self, caller: usize) -> BiasedGuard<'_> {
        let mut streak = self.streak.lock().unpoisoned();
        if streak.caller != caller {
            if let Some(favoured) = self.favoured(&streak) {
                favoured.revoke();
                heavy_fence();
                favoured.wait_until_empty();
            }
            *streak = Streak { caller, length: 0 };
        }
        streak.length = streak.length.saturating_add(1);
        self.favoured(&streak).into_iter().for_each(Bias::grant);
        streak
    }

    /// The way for `caller` to exclude all others while it is favoured. It must not use
    /// that while it holds the lock.
    #[inline]
    pub fn bias(&self, caller: usize) -> Option<&Bias> {
        self.biases.get(caller).map(|padded| &**padded)
    }

    #[inline]
    fn favoured(&self, streak: &Streak) -> Option<&Bias> {
        self.bias(streak.caller).filter(|_| streak.length >= self.threshold)
    }
}
