//! The hooks on the driver's pools. Each still exists in the driver, but stays nearly empty.

use std::ffi::{c_uint, c_void};
use std::ptr;

use vmpool_sys::{self as sys, CUmemLocation};

use crate::driver::{Device, MemPoolHandle, Outcome};
use crate::state::{self, MemPool, pools, sweeper};

/// A `CUmemPoolProps`.
#[repr(C)]
pub struct Properties {
    kind: c_uint,
    handle_types: c_uint,
    location: CUmemLocation,
    /// A maximum size, a special use, and whatever later versions add. Zero asks for none.
    wishes: [u64; 9],
}

impl Properties {
    fn is_on_card(&self) -> bool {
        self.kind == sys::CU_MEM_ALLOCATION_TYPE_PINNED
            && self.location.type_ == sys::CU_MEM_LOCATION_TYPE_DEVICE
    }
}

/// `cuMemPoolCreate`.
///
/// # Safety
/// The pointers are the ones that `driver` passes.
pub unsafe fn create(
    handle: *const MemPoolHandle,
    properties: *const Properties,
    driver: impl Fn() -> Outcome,
) -> Outcome {
    driver()?;
    // SAFETY: the driver has just written the one and read the other.
    let (handle, properties) = unsafe { (*handle, &*properties) };
    if properties.is_on_card() {
        let is_ordinary = properties.handle_types == 0 && properties.wishes == [0; 9];
        let mempool = MemPool::new(handle, Device(properties.location.id), is_ordinary);
        state::write().mempools.push(mempool);
    }
    Ok(())
}

/// `cuMemPoolDestroy`. Its blocks live on, as in the driver.
pub fn destroy(handle: MemPoolHandle, driver: impl Fn() -> Outcome) -> Outcome {
    // Found first, since another thread may get the same handle at once.
    let Some(ending) = state::read().mempool(handle) else { return driver() };
    driver()?;
    state::write().mempools.retain(|&mempool| !ptr::eq(mempool, ending));
    Ok(())
}

/// `cuMemPoolTrimTo`, which does not wait.
pub fn trim(handle: MemPoolHandle, keep: usize, driver: impl Fn() -> Outcome) -> Outcome {
    driver()?;
    if let Some(mempool) = state::mempool(handle) {
        mempool.trim_to(keep);
        let pools = pools::lock_each(|pool| pool.device == mempool.device);
        pools.for_each(|pool| sweeper::shed(&pool, 0));
    }
    Ok(())
}

/// Each wait for a stream, an event or a context, after which the mempools keep only their thresholds.
pub fn synchronize(driver: impl Fn() -> Outcome) -> Outcome {
    driver().map(|()| state::read().mempools.iter().for_each(|it| it.trim_to_threshold()))
}

/// `cuMemPoolGetAttribute`.
///
/// # Safety
/// `value` is the pointer that `driver` passes.
pub unsafe fn attribute(
    handle: MemPoolHandle,
    which: c_uint,
    value: *mut c_void,
    driver: impl Fn() -> Outcome,
) -> Outcome {
    driver()?;
    if let Some(bytes) = state::read().mempool(handle).and_then(|it| it.bytes(which)) {
        // SAFETY: the driver has just written a count of bytes there, which has 64 bits.
        unsafe { *value.cast::<u64>() += bytes as u64 };
    }
    Ok(())
}

/// `cuMemPoolSetAttribute`.
///
/// # Safety
/// `value` is the pointer that `driver` passes.
pub unsafe fn set_attribute(
    handle: MemPoolHandle,
    which: c_uint,
    value: *const c_void,
    driver: impl Fn() -> Outcome,
) -> Outcome {
    driver()?;
    if let Some(mempool) = state::mempool(handle) {
        // SAFETY: it is asked only for a count of bytes, which the driver has just read.
        mempool.set(which, || unsafe { value.cast::<usize>().read_unaligned() });
    }
    Ok(())
}
