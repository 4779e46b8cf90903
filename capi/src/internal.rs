//! The C functions that only the PyTorch shim calls, which `shim/internal.h` declares. The header
//! leaves them out, and any release may change them.

use std::ffi::c_void;
use std::ptr::NonNull;

use crate::blocks::user_data::{self, UserData};
use crate::calls::vmpool_pool;
use crate::status::{PROCESS, guard, required, run, vmpool_status};

/// Whether this process was forked from one that had opened a pool.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_is_forked() -> bool {
    PROCESS.is_inherited()
}

/// `LazyPool::request_trim`, for a pool that is never destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_request_trim(
    pool: Option<&'static vmpool_pool>,
    place: u64,
) -> vmpool_status {
    run(|| required("pool", pool)?.request_trim(place))
}

/// [`user_data::set`], for data that is not NULL.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_set_user_data(address: *mut c_void, data: *mut c_void) -> vmpool_status {
    run(|| required("data", NonNull::new(data)).map(|data| user_data::set(address.addr(), data)))
}

/// The user data at `address`. A forked child finds none.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_get_user_data(address: *mut c_void) -> Option<UserData> {
    guard(|| Ok(user_data::get(address.addr()))).ok()?
}

/// Removes the user data at `address`, if there is any.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_clear_user_data(address: *mut c_void) {
    _ = guard(|| Ok(user_data::take_if(address.addr(), |_| true)));
}
