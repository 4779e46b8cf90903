//! The Python package's pools, which serve PyTorch and CuPy from another library.
//!
//! They reach the driver through the hooks, as the program does. So the limit binds them, and they
//! get our pools' caches. These functions give the same in return.

use std::sync::OnceLock;

use vmpool_c::Guest;

use crate::driver::Device;

static GUEST: OnceLock<&Guest> = OnceLock::new();

/// That library calls this as it makes its first pool, and is never unloaded.
#[unsafe(no_mangle)]
extern "C" fn vmpool_run_subscribe(guest: &'static Guest) {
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
