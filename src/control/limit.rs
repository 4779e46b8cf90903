//! A pool's limit, which its own process and others may change.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Heap, Settings};

/// It can be read without the heap's lock.
pub(crate) struct Limit {
    first: usize,
    now: AtomicUsize,
}

impl Limit {
    pub fn new(settings: Settings) -> Self {
        Self { first: settings.limit, now: settings.limit.into() }
    }

    pub fn get(&self) -> Option<usize> {
        if_any(self.now.load(Relaxed))
    }

    /// The one that the pool was built with, which no later one exceeds.
    pub fn first(&self) -> Option<usize> {
        if_any(self.first)
    }

    /// It releases nothing.
    pub fn set(&self, heap: &mut Heap, bytes: usize) -> Result<()> {
        if heap.settings.is_fixed {
            return Err(Error::new(ErrorKind::Unsupported, "a fixed pool cannot change its limit"));
        }
        let bytes = bytes.min(self.first);
        self.now.store(bytes, Relaxed);
        heap.budget.set_limit(bytes);
        Ok(())
    }
}

/// `usize::MAX` is no limit.
pub(super) fn if_any(limit: usize) -> Option<usize> {
    (limit != usize::MAX).then_some(limit)
}
