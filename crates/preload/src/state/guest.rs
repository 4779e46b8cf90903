//! The Python package's pools, which serve PyTorch and CuPy from another library.
//!
//! They reach the driver through the hooks, as the program does. So the limit binds them, and they
//! get our pools' caches. These functions give the same in return.

use std::ops::Range;
use std::sync::OnceLock;

use vmpool_c::{Exporter, Guest};
use vmpool_sys::CUdeviceptr;

use crate::driver::Device;
use crate::entry::settings;

static GUEST: OnceLock<&Guest> = OnceLock::new();

/// That library calls this as it makes its first pool, and is never unloaded.
#[unsafe(no_mangle)]
extern "C" fn vmpool_run_subscribe_v2(guest: &'static Guest) {
    _ = GUEST.set(guest);
}

/// Completes the trims that it has put off. They wait for the GPU.
pub fn complete_trims() {
    GUEST.get().inspect(|guest| (guest.complete_trims)());
}

/// Says whether the driver got anything back.
pub fn trim(waits_on: Option<Device>) -> bool {
    GUEST.get().is_some_and(|guest| (guest.trim)(waits_on.map_or(-1, |device| device.0)))
}

/// Call before a reset, after which its threads must keep out of the context.
pub fn end_context(device: Device) {
    GUEST.get().inspect(|guest| (guest.end_context)(device.0));
}

/// Its block that `address` lies in, and the way to export that. Under `python -m vmpool` the program
/// sees that memory as the driver describes it, as it does after `install`.
pub fn containing(address: CUdeviceptr) -> Option<(Range<CUdeviceptr>, &'static Exporter)> {
    let (guest, mut extent) = (GUEST.get().filter(|_| !settings().no_pool)?, [0; 2]);
    let is_found = (guest.find_block)(address as usize, &mut extent);
    let [start, len] = extent.map(|it| it as u64);
    is_found.then_some((start..start + len, &guest.exporter))
}
