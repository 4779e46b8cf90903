//! What the Python package's pools offer to the library that the launcher preloads.
//!
//! That has its own copy of this crate, so the two meet only through C functions.

use std::ffi::{c_char, c_int, c_void};
use std::mem::{self, MaybeUninit};
use std::sync::{Mutex, Once};

use vmpool::Pool;
use vmpool::internal::is_in_driver_call;
use vmpool_lock::sync::Unpoisoned;

use crate::blocks;
use crate::calls::{vmpool_export_with_neighbours, vmpool_pool, vmpool_ticket};
use crate::put_off::vmpool_complete_trims;
use crate::status::{guard, vmpool_last_error, vmpool_status};

static OFFERED: Mutex<Vec<&vmpool_pool>> = Mutex::new(Vec::new());

/// The pools of another library, as the preloaded one sees them.
///
/// The two may be of different releases. With any change here, raise the number in the name of
/// `vmpool_run_subscribe_v2`, so that they then do not meet.
#[repr(C)]
pub struct Guest {
    /// Completes the trims that have been put off.
    pub complete_trims: extern "C" fn(),
    /// Trims every pool, and says whether the driver got anything back. It waits for queued work
    /// only on the device that is named, so -1 waits for none.
    pub trim: extern "C" fn(c_int) -> bool,
    /// Parts the pools of a device from its primary context, which is about to be reset.
    pub end_context: extern "C" fn(c_int),
    /// Stores the start and the size of the block that an address lies in, and says whether there is one.
    pub find_block: extern "C" fn(usize, &mut [usize; 2]) -> bool,
    /// Exports such a block.
    pub exporter: Exporter,
}

/// What it takes to export the blocks of one copy of this crate.
#[repr(C)]
pub struct Exporter {
    /// `vmpool_export_with_neighbours`.
    pub export:
        extern "C" fn(*mut c_void, Option<&mut MaybeUninit<vmpool_ticket>>) -> vmpool_status,
    /// `vmpool_last_error`.
    pub last_error: extern "C" fn() -> *const c_char,
}

impl Exporter {
    /// That of the copy which the caller has linked in.
    pub const OWN: Self =
        Self { export: vmpool_export_with_neighbours, last_error: vmpool_last_error };
}

impl vmpool_pool {
    /// Lets the preloaded library, if it is there, have this pool's cache for other libraries.
    pub fn offer_to_launcher(&'static self) {
        static SUBSCRIBED: Once = Once::new();
        OFFERED.lock().unpoisoned().push(self);
        SUBSCRIBED.call_once(subscribe);
    }
}

fn subscribe() {
    static GUEST: Guest = Guest {
        complete_trims: vmpool_complete_trims,
        trim,
        end_context,
        find_block,
        exporter: Exporter::OWN,
    };
    // SAFETY: `crates/preload` defines the symbol with this signature, and is never unloaded.
    let subscribe = unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"vmpool_run_subscribe_v2".as_ptr());
        mem::transmute::<*mut c_void, Option<extern "C" fn(&'static Guest)>>(symbol)
    };
    subscribe.inspect(|subscribe| subscribe(&GUEST));
}

fn offered() -> Vec<&'static vmpool_pool> {
    OFFERED.lock().unpoisoned().clone()
}

extern "C" fn trim(waits_on: c_int) -> bool {
    let trim = |pool: &Pool| {
        let (before, waits) = (pool.stats().held, u32::try_from(waits_on) == Ok(pool.device()));
        // One that fails may still have released some.
        _ = if waits { pool.trim() } else { pool.try_trim() };
        before.saturating_sub(pool.stats().held)
    };
    // A pool that is itself short of memory holds its locks, and has tried all that it can.
    let trim_all = || offered().into_iter().flat_map(|it| it.all()).map(trim).sum::<usize>();
    !is_in_driver_call() && guard(|| Ok(trim_all() > 0)).unwrap_or(false)
}

extern "C" fn end_context(device: c_int) {
    _ = guard(|| {
        let is_on_device = |pool: &Pool| u32::try_from(device) == Ok(pool.device());
        for handle in offered().into_iter().filter(|it| it.opened().is_some_and(is_on_device)) {
            handle.end_context();
            let released = handle.0.forget_all();
            blocks::forget_streams(&handle.0);
            drop(released);
        }
        Ok(())
    });
}

extern "C" fn find_block(address: usize, extent: &mut [usize; 2]) -> bool {
    let found = guard(|| Ok(blocks::extent_around(address))).ok().flatten();
    found.map(|found| *extent = found).is_some()
}
