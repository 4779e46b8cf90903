//! The hooks on chunks, which count them against the limit. The pools' own calls come here too.
//!
//! A chunk is on the card until its last handle is released and its last mapping is gone.

use vmpool_sys::{self as sys, CUdeviceptr, CUmemAllocationProp, CUresult};

use crate::driver::{Device, Outcome};
use crate::state::ledger::{self, Charge, Holder, Until};
use crate::state::{blocks, guest};

/// `cuMemCreate`.
///
/// # Safety
/// `handle` is the pointer that `driver` passes, and `properties` is null or readable.
pub unsafe fn create(
    handle: *const u64,
    len: usize,
    properties: *const CUmemAllocationProp,
    driver: impl Fn() -> Outcome,
) -> Outcome {
    // SAFETY: passed on to the caller.
    let location = unsafe { properties.as_ref() }.map(|it| it.location);
    let card = location.filter(|it| it.type_ == sys::CU_MEM_LOCATION_TYPE_DEVICE);
    let charge = card.map_or(Ok(None), |card| Charge::new(Device(card.id), len))?;
    driver()?;
    if let Some(charge) = charge {
        // SAFETY: the driver has just written it.
        ledger::keep(Holder::Handle(unsafe { *handle }), charge, Until::Freed);
    }
    Ok(())
}

/// `cuMemRelease`.
pub fn release(handle: u64, driver: impl Fn() -> Outcome) -> Outcome {
    ledger::end(Holder::Handle, handle..handle.saturating_add(1), driver)
}

/// `cuMemMap`.
pub fn map(address: CUdeviceptr, handle: u64, driver: impl Fn() -> Outcome) -> Outcome {
    driver().map(|()| ledger::share(Holder::Handle(handle), Holder::Mapping(address)))
}

/// `cuMemUnmap`.
pub fn unmap(address: CUdeviceptr, len: usize, driver: impl Fn() -> Outcome) -> Outcome {
    ledger::end(Holder::Mapping, address..address.saturating_add(len as u64), driver)
}

/// `cuMemRetainAllocationHandle`. For a block it fails as for the driver's own allocations: a library
/// that got a chunk's handle would take it for the whole block, and share the wrong bytes.
///
/// # Safety
/// `handle` is the pointer that `driver` passes.
pub unsafe fn retain(
    handle: *const u64,
    address: CUdeviceptr,
    driver: impl Fn() -> Outcome,
) -> Outcome {
    if blocks::containing(address).is_some() || guest::containing(address).is_some() {
        return Err(CUresult::INVALID_VALUE);
    }
    driver()?;
    if let Some(mapping) = ledger::mapping_at(address) {
        // SAFETY: the driver has just written it.
        ledger::share(mapping, Holder::Handle(unsafe { *handle }));
    }
    Ok(())
}
