//! One of the driver's pools of a card's memory, and the figures that it would have had.
//!
//! What it has reserved and is not using is a *claim* on our cache. That much is kept for it, and
//! does not count as free. What it releases is ordinary cache, which soon goes back to the driver.

use std::ffi::c_uint;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;
use vmpool_sys::{
    CU_MEMPOOL_ATTR_RELEASE_THRESHOLD as THRESHOLD,
    CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT as RESERVED,
    CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH as RESERVED_HIGH,
};

use crate::driver::{Device, MemPoolHandle};

const USED: c_uint = 7;
const USED_HIGH: c_uint = 8;

/// The driver's pools reserve in steps of this size.
const STEP: usize = 32 << 20;

#[derive(Default)]
pub struct MemPool {
    pub handle: MemPoolHandle,
    pub device: Device,
    /// It has no special properties, so our pool serves its allocations.
    pub is_ordinary: bool,
    threshold: AtomicUsize,
    /// Every allocation and free writes it, and threads should not fight over the other fields too.
    used: CachePadded<AtomicUsize>,
    used_high: AtomicUsize,
    reserved: AtomicUsize,
    reserved_high: AtomicUsize,
}

impl MemPool {
    /// It is never freed, since its blocks may outlive it and should need no count on it.
    pub fn new(handle: MemPoolHandle, device: Device, is_ordinary: bool) -> &'static Self {
        Box::leak(Box::new(Self { handle, device, is_ordinary, ..Self::default() }))
    }

    pub fn add(&self, len: usize) {
        let used = self.used.fetch_add(len, Relaxed) + len;
        for peak in [&self.used_high, &self.reserved, &self.reserved_high] {
            if peak.load(Relaxed) < used {
                peak.fetch_max(used, Relaxed);
            }
        }
    }

    pub fn remove(&self, len: usize) {
        self.used.fetch_sub(len, Relaxed);
    }

    pub fn claim(&self) -> usize {
        self.reserved.load(Relaxed).saturating_sub(self.used.load(Relaxed))
    }

    /// Reserves no more than `keep` bytes, or than it uses.
    pub fn trim_to(&self, keep: usize) {
        let keep = keep.max(self.used.load(Relaxed));
        if self.reserved.load(Relaxed) > keep {
            self.reserved.fetch_min(keep, Relaxed);
        }
    }

    pub fn trim_to_threshold(&self) {
        self.trim_to(self.threshold.load(Relaxed));
    }

    /// Our part of an attribute, if it is a count of bytes.
    pub fn bytes(&self, attribute: c_uint) -> Option<usize> {
        Some(match attribute {
            USED => self.used.load(Relaxed),
            USED_HIGH => self.used_high.load(Relaxed),
            RESERVED => (self.used.load(Relaxed) + self.claim()).next_multiple_of(STEP),
            RESERVED_HIGH => self.reserved_high.load(Relaxed).next_multiple_of(STEP),
            _ => return None,
        })
    }

    /// Takes note of an attribute that the driver has accepted. A peak starts again.
    pub fn set(&self, attribute: c_uint, bytes: impl FnOnce() -> usize) {
        match attribute {
            THRESHOLD => self.threshold.store(bytes(), Relaxed),
            USED_HIGH => self.used_high.store(self.used.load(Relaxed), Relaxed),
            RESERVED_HIGH => self.reserved_high.store(self.reserved.load(Relaxed), Relaxed),
            _ => {}
        }
    }
}
