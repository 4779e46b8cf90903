//! What CuPy's arrays take of one device's pool, counted as CuPy's own pool would count it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;

use crate::block::ALIGNMENT;

/// Only threads that are attached to Python use it.
pub struct Usage {
    used: AtomicUsize,
    /// Zero for none.
    limit: AtomicUsize,
    has_gil: bool,
}

/// One array's bytes, which count as used until this is dropped.
pub struct Counted {
    usage: &'static Usage,
    bytes: usize,
}

impl Usage {
    pub fn new(py: Python<'_>) -> PyResult<Self> {
        let has_gil = !py.import("sys")?.getattr("abiflags")?.contains("t")?;
        Ok(Self { used: 0.into(), limit: 0.into(), has_gil })
    }

    /// `None` if that would pass the limit.
    #[inline]
    pub fn count(&'static self, size: usize) -> Option<Counted> {
        let counted = Counted { usage: self, bytes: size.next_multiple_of(ALIGNMENT) };
        let used = self.add(counted.bytes);
        let limit = self.limit.load(Relaxed);
        (limit == 0 || used <= limit || size == 0).then_some(counted)
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn set_limit(&self, bytes: usize) {
        self.limit.store(bytes, Relaxed);
    }

    /// Gives the new total. Two locked instructions would slow an array by nearly 1%.
    #[inline]
    fn add(&self, bytes: usize) -> usize {
        if !self.has_gil {
            return self.used.fetch_add(bytes, Relaxed).wrapping_add(bytes);
        }
        let used = self.used().wrapping_add(bytes);
        self.used.store(used, Relaxed);
        used
    }
}

impl Counted {
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.usage.add(self.bytes.wrapping_neg());
    }
}
