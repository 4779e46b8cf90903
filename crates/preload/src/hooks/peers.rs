//! The hooks that open memory to other devices, which the driver's switches do not do for mappings.
//!
//! A grant opens the whole pool of the device, and the pool is never closed again.

use vmpool_sys::{self as sys, CUmemAccessDesc, CUresult};

use crate::driver::{Context, Device, MemPoolHandle, Outcome};
use crate::report::say;
use crate::state::{self, Grant, pools};

/// `cuCtxEnablePeerAccess`.
pub fn enable(owner: Context, driver: impl Fn() -> Outcome) -> Outcome {
    driver()?;
    let context = Context::current()?;
    grant(Grant { owner: owner.device()?, peer: context.device()?, context: Some(context) })
}

/// `cuMemPoolSetAccess`.
///
/// # Safety
/// The list and its length are those that `driver` passes.
pub unsafe fn set_access(
    mempool: MemPoolHandle,
    list: *const CUmemAccessDesc,
    count: usize,
    driver: impl Fn() -> Outcome,
) -> Outcome {
    driver()?;
    let served = state::mempool(mempool).filter(|it| it.is_ordinary);
    let Some(owner) = served.map(|it| it.device) else { return Ok(()) };
    // SAFETY: the driver has just read that many.
    (0..count)
        .map(|index| unsafe { *list.add(index) })
        .filter(|it| it.location.type_ == sys::CU_MEM_LOCATION_TYPE_DEVICE && it.flags != 0)
        .try_for_each(|it| grant(Grant { owner, peer: Device(it.location.id), context: None }))
}

/// Opens the owner's pools to the peer, and has their plain frees wait for its context.
pub fn grant(grant: Grant) -> Outcome {
    // Two threads may both list it, which costs only a second wait.
    if !state::read().grants.contains(&grant) {
        state::write().grants.push(grant);
    }
    // Each copy may grant again, and should then wait for no context's lock.
    let mut owners =
        pools::lock_each(|pool| pool.device == grant.owner && !pool.has_peer(grant.peer));
    owners.try_for_each(|pool| pool.allow_peer(grant.peer)).map_err(|error| {
        state::write().grants.retain(|&it| it != grant);
        say(format_args!("cannot open the pool to another device: {error}"));
        error.driver_call().map_or(CUresult::PEER_ACCESS_UNSUPPORTED, |(_, code)| CUresult(code))
    })
}
