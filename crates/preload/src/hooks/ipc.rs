//! The hooks on legacy IPC. The handle of a block is its ticket, and any other is the driver's.

use std::ffi::{CStr, c_uint};
use std::mem::MaybeUninit;
use std::ptr::without_provenance_mut;

use vmpool::Ticket;
use vmpool_c::vmpool_status::VMPOOL_OK;
use vmpool_c::{Exporter, vmpool_ticket};
use vmpool_sys::{CUdeviceptr, CUresult};

use super::shortage::retry;
use crate::driver::{Context, Outcome};
use crate::report::say_once;
use crate::state::{self, blocks, guest, pools};

/// A `CUipcMemHandle`, which is 64 bytes too.
pub type Handle = vmpool_ticket;

/// The one flag that there is. The pool opens what it imports to its own device in any case.
const LAZY_ENABLE_PEER_ACCESS: c_uint = 1;

/// `cuIpcGetMemHandle`. As with the driver's small allocations, an importer maps the neighbours too.
///
/// # Safety
/// `to` is null or writable.
pub unsafe fn get(to: *mut Handle, address: CUdeviceptr, driver: impl Fn() -> Outcome) -> Outcome {
    // SAFETY: passed on to the caller.
    let to = unsafe { to.cast::<MaybeUninit<Handle>>().as_mut() };
    let Some(block) = blocks::containing(address) else {
        let Some((range, exporter)) = guest::containing(address) else { return driver() };
        return export(exporter, range.start, to);
    };
    // The driver has no handle for a stream-ordered block either.
    let context = block.context.filter(|_| block.mempool.is_none());
    let _pool = context.and_then(pools::lock).ok_or(CUresult::INVALID_VALUE)?;
    export(&Exporter::OWN, block.start, to)
}

fn export(
    exporter: &Exporter,
    start: CUdeviceptr,
    to: Option<&mut MaybeUninit<Handle>>,
) -> Outcome {
    if (exporter.export)(without_provenance_mut(start as usize), to) == VMPOOL_OK {
        return Ok(());
    }
    // SAFETY: it is a C string until this thread's next failure.
    let why = unsafe { CStr::from_ptr((exporter.last_error)()) }.to_string_lossy();
    say_once!("cannot make an IPC handle: {why}");
    Err(CUresult::INVALID_VALUE)
}

/// `cuIpcOpenMemHandle`, in either version.
///
/// # Safety
/// `to` is null or writable.
pub unsafe fn open(
    to: *mut CUdeviceptr,
    handle: Handle,
    flags: c_uint,
    driver: impl Fn() -> Outcome,
) -> Outcome {
    let Ok(ticket) = Ticket::from_bytes(&handle.bytes) else { return retry(driver) };
    if to.is_null() || flags > LAZY_ENABLE_PEER_ACCESS {
        return Err(CUresult::INVALID_VALUE);
    }
    let pool = pools::lock_or_open(Context::current()?).ok_or(CUresult::NOT_SUPPORTED)?;
    let address = pool.import(ticket).map_err(|error| {
        say_once!("cannot open an IPC handle: {error}");
        error.driver_call().map_or(CUresult::INVALID_VALUE, |(_, code)| CUresult(code))
    })?;
    // SAFETY: it is not null, and the rest is passed on to the caller.
    unsafe { to.write(address) };
    Ok(())
}

/// `cuIpcCloseMemHandle`.
pub fn close(address: CUdeviceptr, driver: impl Fn() -> Outcome) -> Outcome {
    let found = pools::lock_each(|pool| pool.imports().containing(address).is_some()).next();
    let Some(pool) = found else { return driver() };
    if !pool.imports().close(address) {
        return Err(CUresult::INVALID_VALUE);
    }
    // Unmapping waits for the context, which would ruin a capture. A later close does it then.
    if !state::has_capture() {
        let closed = pool.imports().take_closed();
        drop(closed);
    }
    Ok(())
}
