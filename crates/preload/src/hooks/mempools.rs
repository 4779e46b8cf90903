//! The hooks on the driver's pools. Each still exists in the driver, but stays nearly empty.

use std::ffi::{c_uint, c_void};
use std::sync::Arc;

use vmpool_sys::{self as sys, CUmemLocation};

use crate::driver::{Device, MemPoolHandle, Outcome};
use crate::state::{self, MemPool, pools};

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
    fn is_ordinary(&self) -> bool {
        self.kind == sys::CU_MEM_ALLOCATION_TYPE_PINNED
            && self.location.type_ == sys::CU_MEM_LOCATION_TYPE_DEVICE
            && self.handle_types == 0
            && self.wishes == [0; 9]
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
    if properties.is_ordinary() {
        let mempool = MemPool::new(handle, Device(properties.location.id));
        state::write().mempools.push(Arc::new(mempool));
    }
    Ok(())
}

/// `cuMemPoolDestroy`. Its blocks live on, as in the driver.
pub fn destroy(handle: MemPoolHandle, driver: impl Fn() -> Outcome) -> Outcome {
    // Found first, since another thread may get the same handle at once.
    let Some(ending) = state::read().mempool(handle).cloned() else { return driver() };
    driver()?;
    state::write().mempools.retain(|mempool| !Arc::ptr_eq(mempool, &ending));
    Ok(())
}

/// `cuMemPoolTrimTo`, which does not wait. A trim is all or nothing, so it takes place only if
/// nothing is to be kept beyond what is in use.
pub fn trim(handle: MemPoolHandle, keep: usize, driver: impl Fn() -> Outcome) -> Outcome {
    driver()?;
    let mempool = state::read().mempool(handle).cloned();
    if let Some(mempool) = mempool.filter(|it| keep as u64 <= it.used()) {
        pools::lock_each(|pool| pool.device == mempool.device).for_each(|pool| _ = pool.try_trim());
    }
    Ok(())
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
        unsafe { *value.cast::<u64>() += bytes };
    }
    Ok(())
}

/// `cuMemPoolSetAttribute`.
pub fn set_attribute(
    handle: MemPoolHandle,
    which: c_uint,
    driver: impl Fn() -> Outcome,
) -> Outcome {
    driver()?;
    if let Some(mempool) = state::read().mempool(handle) {
        mempool.reset(which);
    }
    Ok(())
}
