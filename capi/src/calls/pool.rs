//! The pool's handle: making, opening and releasing it, and the calls on the pool as a whole.

use std::ffi::c_void;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use vmpool::Pool;

use crate::blocks;
use crate::options::{Settings, vmpool_options};
use crate::pool::LazyPool;
use crate::status::{Result, required, run, vmpool_status};
use crate::streams::Streams;

/// A pool of one device's memory.
pub struct vmpool_pool(pub(crate) Arc<Streams>);

/// The streams behind the parameter `pool`.
#[inline(always)]
pub(crate) fn streams_of(pool: Option<&vmpool_pool>) -> Result<&Arc<Streams>> {
    Ok(&required("pool", pool)?.0)
}

/// The pool behind the parameter `pool`.
pub(crate) fn pool_of(pool: Option<&vmpool_pool>) -> Result<&LazyPool> {
    Ok(&streams_of(pool)?.pool)
}

/// Makes a pool and stores it in `*pool`.
///
/// # Safety
/// `options` must be NULL or point to `struct_size` readable bytes. Its `trace_path` must be NULL
/// or a C string. If its `compact` is set, the program must keep to that field's terms.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_create(
    options: *const vmpool_options,
    pool: Option<&mut MaybeUninit<*mut vmpool_pool>>,
) -> vmpool_status {
    let pool = pool.map(|slot| slot.write(std::ptr::null_mut()));
    run(|| {
        let pool = required("pool", pool)?;
        let options = required("options", NonNull::new(options.cast_mut()))?;
        // SAFETY: passed on to the caller.
        let options = unsafe { vmpool_options::read(options) }?;
        // SAFETY: passed on to the caller.
        let made = LazyPool::new(unsafe { Settings::new(&options) });
        if !options.lazy {
            made.open()?;
        }
        *pool = Box::into_raw(Box::new(vmpool_pool(Streams::new(made))));
        Ok(())
    })
}

/// Releases the handle and its retained streams. Live blocks stay valid until they are freed.
/// NULL is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_destroy(pool: Option<Box<vmpool_pool>>) {
    destroy(pool, |pool| pool.0.close().iter().for_each(blocks::forget_released));
}

/// Drops a handle after `finish`. A forked child leaks it instead.
pub(super) fn destroy<T>(handle: Option<Box<T>>, finish: impl FnOnce(&T)) {
    let handle = handle.map(ManuallyDrop::new);
    run(|| {
        handle.map(ManuallyDrop::into_inner).inspect(|handle| finish(handle));
        Ok(())
    });
}

/// Promises that `stream` stays valid even with no block on it, which saves an event record each
/// time that its last block is freed. Retaining it again changes nothing. The NULL stream needs no
/// such call.
///
/// # Safety
/// `stream` must stay valid until `vmpool_release_stream` or `vmpool_destroy`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_retain_stream(
    pool: Option<&vmpool_pool>,
    stream: *mut c_void,
) -> vmpool_status {
    run(|| {
        let streams = streams_of(pool)?;
        // SAFETY: passed on to the caller.
        streams.retain(unsafe { streams.acquire(stream) }?);
        Ok(())
    })
}

/// Undoes `vmpool_retain_stream`, if it was called. The stream may be destroyed once the blocks
/// that were allocated or used on it are freed, and each graph memory that has served it is
/// destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_release_stream(
    pool: Option<&vmpool_pool>,
    stream: *mut c_void,
) -> vmpool_status {
    run(|| {
        streams_of(pool)?.release(stream).inspect(blocks::forget_released);
        Ok(())
    })
}

/// Gives cached memory back to the driver. It waits for the work queued before its frees.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_trim(pool: Option<&vmpool_pool>) -> vmpool_status {
    run(|| {
        let pool = pool_of(pool)?;
        pool.put_off.supersede();
        pool.opened().map(Pool::trim).transpose()?;
        Ok(())
    })
}

/// Changes the most that the pool may hold, up to the limit that it was made with. Zero restores
/// that. If it holds more, it trims. Live blocks are left alone.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_set_limit(pool: Option<&vmpool_pool>, bytes: usize) -> vmpool_status {
    run(|| {
        let pool = pool_of(pool)?;
        let least = [bytes, pool.settings.limit].into_iter().filter(|&it| it != 0).min();
        let opened = pool.open()?;
        pool.limit.store(least.unwrap_or(0), Relaxed);
        Ok(opened.set_limit(least.unwrap_or(usize::MAX))?)
    })
}

/// Fails if a line of the pool's trace could not be written. Each is written at once.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_flush_trace(pool: Option<&vmpool_pool>) -> vmpool_status {
    if_open(pool, Pool::flush_trace)
}

/// Lets kernels on `device` use all of the pool's memory, now and later.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_allow_peer(pool: Option<&vmpool_pool>, device: u32) -> vmpool_status {
    run(|| Ok(pool_of(pool)?.open()?.allow_peer(device)?))
}

/// Runs an `action` that means nothing to a pool whose device is still untouched.
pub(super) fn if_open<T>(
    pool: Option<&vmpool_pool>,
    action: impl FnOnce(&Pool) -> vmpool::Result<T>,
) -> vmpool_status {
    run(|| {
        pool_of(pool)?.opened().map(action).transpose()?;
        Ok(())
    })
}
