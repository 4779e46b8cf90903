//! Large copies by the pool's kernel.

use std::ffi::c_void;

use super::pool::vmpool_pool;
use crate::status::guard;

/// Queues a copy of `size` bytes on `stream` with the pool's kernel, which is faster than
/// `cudaMemcpyAsync` over memory of many small chunks, and returns true. It never waits, and may be
/// captured. The memory need not be the pool's, and its use on `stream` is not noted.
///
/// It returns false, with nothing queued, for a copy that is better left to `cudaMemcpyAsync`: one
/// that is short, whose addresses differ modulo 16, or whose memory or stream is not of the pool's
/// device and context. So it does if `pool` is NULL, not yet open, or without the kernel.
///
/// # Safety
/// `stream` must be NULL or a stream, and work on it must be allowed to use both ranges.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_try_copy(
    pool: Option<&vmpool_pool>,
    to: *mut c_void,
    from: *const c_void,
    size: usize,
    stream: *mut c_void,
) -> bool {
    let (to, from) = (to.addr() as u64, from.addr() as u64);
    let Some(pool) = pool.and_then(|pool| pool.opened()) else { return false };
    // SAFETY: passed on to the caller.
    guard(|| Ok(unsafe { pool.try_copy_raw(to, from, size, stream) })).unwrap_or(false)
}
