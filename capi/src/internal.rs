//! The calls that only the Python package, its PyTorch shim and `vmpool run` make. The header
//! leaves them out, and any release may change them. `shim/internal.h` declares the shim's.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use vmpool::Pool;

use crate::blocks::user_data::{self, UserData};
use crate::calls::{fill_stats, pool_of, vmpool_pool, vmpool_stats};
use crate::pool::LazyPool;
use crate::put_off;
use crate::status::{PROCESS, required, run, vmpool_status};
use crate::streams::Streams;

impl vmpool_pool {
    /// A handle to a pool that Rust code has built.
    #[doc(hidden)]
    pub fn around(pool: Pool) -> Box<Self> {
        Box::new(Self(Streams::new(LazyPool::already_open(pool))))
    }
}

/// Whether this process was forked from one that had opened a pool.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_is_forked() -> bool {
    PROCESS.is_inherited()
}

/// Trims the pool now, or later if the last calls from `place` have proved needless.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_request_trim(pool: Option<&vmpool_pool>, place: u64) -> vmpool_status {
    run(|| {
        let pool = pool_of(pool)?;
        pool.opened().map(|opened| pool.put_off.request(opened, place)).transpose()?;
        Ok(())
    })
}

/// Completes every pool's trim, since the caller is about to read the card's figures, allocate from
/// the driver, or start a process.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_complete_trims() {
    put_off::complete_all();
}

/// Stores in `*count` how many calls of [`vmpool_request_trim`] were put off.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_count_put_off(
    pool: Option<&vmpool_pool>,
    count: Option<&mut MaybeUninit<u64>>,
) -> vmpool_status {
    run(|| {
        let put_off = pool_of(pool)?.put_off.count();
        required("count", count)?.write(put_off);
        Ok(())
    })
}

/// As `vmpool_get_stats`, for figures that the program will not see: it completes no trim.
///
/// # Safety
/// `stats` must be NULL or point to `struct_size` writable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_peek_stats(
    pool: Option<&vmpool_pool>,
    stats: *mut vmpool_stats,
) -> vmpool_status {
    // SAFETY: passed on to the caller.
    run(|| unsafe { fill_stats(pool_of(pool)?, stats) })
}

/// [`user_data::set`], for data that is not NULL.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_set_user_data(address: *mut c_void, data: *mut c_void) -> vmpool_status {
    run(|| required("data", NonNull::new(data)).map(|data| user_data::set(address.addr(), data)))
}

/// [`user_data::get`]. A forked child finds none.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_get_user_data(address: *mut c_void) -> Option<UserData> {
    or_default(|| user_data::get(address.addr()))
}

/// [`user_data::take`]. A forked child finds none.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_take_user_data(address: *mut c_void) -> Option<UserData> {
    or_default(|| user_data::take(address.addr()))
}

/// Stores all user data in `list`, as far as its `capacity` goes, and returns how many it stored.
///
/// # Safety
/// `list` must have room for `capacity` pointers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_list_user_data(list: *mut UserData, capacity: usize) -> usize {
    or_default(|| {
        let mut stored = 0;
        user_data::for_each(|data| {
            if stored < capacity {
                // SAFETY: the caller has room for it.
                unsafe { list.add(stored).write(data) };
                stored += 1;
            }
        });
        stored
    })
}

/// Runs the body of a function that has no status. A forked child, or a panic, gets the default.
#[inline(always)]
fn or_default<R: Default>(body: impl FnOnce() -> R) -> R {
    let mut result = R::default();
    run(|| {
        result = body();
        Ok(())
    });
    result
}
