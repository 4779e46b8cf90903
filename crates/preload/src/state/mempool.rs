//! One of the driver's pools whose allocations we serve, and the figures that it would have had.

use std::ffi::c_uint;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use vmpool_sys::{
    CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT as RESERVED,
    CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH as RESERVED_HIGH,
};

use crate::driver::{Device, MemPoolHandle};

const USED: c_uint = 7;
const USED_HIGH: c_uint = 8;

/// It reserves just what it uses, since `cuMemGetInfo` counts our cache as free.
#[derive(Default)]
pub struct MemPool {
    pub handle: MemPoolHandle,
    pub device: Device,
    used: AtomicU64,
    /// A program resets the two apart.
    used_high: AtomicU64,
    reserved_high: AtomicU64,
}

impl MemPool {
    pub fn new(handle: MemPoolHandle, device: Device) -> Self {
        Self { handle, device, ..Self::default() }
    }

    pub fn add(&self, len: usize) {
        let used = self.used.fetch_add(len as u64, Relaxed) + len as u64;
        self.used_high.fetch_max(used, Relaxed);
        self.reserved_high.fetch_max(used, Relaxed);
    }

    pub fn remove(&self, len: usize) {
        self.used.fetch_sub(len as u64, Relaxed);
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    /// Our part of an attribute, if it is a count of bytes.
    pub fn bytes(&self, attribute: c_uint) -> Option<u64> {
        let counter = self.high(attribute);
        let counter = counter.or([USED, RESERVED].contains(&attribute).then_some(&self.used))?;
        Some(counter.load(Relaxed))
    }

    /// Starts an attribute again, if it is a peak.
    pub fn reset(&self, attribute: c_uint) {
        if let Some(high) = self.high(attribute) {
            high.store(self.used(), Relaxed);
        }
    }

    fn high(&self, attribute: c_uint) -> Option<&AtomicU64> {
        match attribute {
            USED_HIGH => Some(&self.used_high),
            RESERVED_HIGH => Some(&self.reserved_high),
            _ => None,
        }
    }
}
