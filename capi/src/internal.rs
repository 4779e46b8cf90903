//! The C functions that only the PyTorch shim calls, which `shim/internal.h` declares. The header
//! leaves them out, and any release may change them.

use std::ffi::c_void;
use std::ptr::NonNull;

use crate::blocks::user_data::{self, UserData};
use crate::calls::vmpool_pool;
use crate::status::{PROCESS, guard, required, run, vmpool_status};
use crate::tag::current_tag;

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

/// Whether this thread's allocations would be refused, since the pool or their tag is asleep.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_is_own_tag_asleep(pool: &vmpool_pool) -> bool {
    guard(|| pool.is_asleep(current_tag().map(|name| name.c_text))).unwrap_or(false)
}

/// Whether the pool has any overflow. Unlike the statistics, it completes no trim.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_is_overflowing(pool: &vmpool_pool) -> bool {
    guard(|| Ok(pool.stats().overflow_bytes > 0)).unwrap_or(false)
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
