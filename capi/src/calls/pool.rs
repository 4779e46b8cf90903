//! The pool's handle: making, opening and releasing it, and the calls on the pool as a whole.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use vmpool::Pool;

use crate::blocks;
use crate::options::vmpool_options;
use crate::pool::LazyPool;
use crate::status::{Outcome, create, destroy, required, run, vmpool_status};
use crate::streams::Streams;
use crate::versioned::Versioned;

/// A pool of one device's memory.
pub struct vmpool_pool(pub(crate) Arc<Streams>);

impl vmpool_pool {
    /// # Safety
    /// As for [`vmpool_create`].
    pub unsafe fn new(options: vmpool_options) -> Outcome<Self> {
        let is_lazy = options.lazy;
        // SAFETY: passed on to the caller.
        let pool = LazyPool::new(options.limit_bytes, unsafe { options.recipe() });
        if !is_lazy {
            pool.open()?;
        }
        Ok(Self(Streams::new(pool)))
    }

    /// A handle to a pool that Rust code has built.
    pub fn around(pool: Pool) -> Self {
        Self(Streams::new(LazyPool::new(0, move |_| Ok(pool.clone()))))
    }
}

impl Deref for vmpool_pool {
    type Target = LazyPool;

    fn deref(&self) -> &LazyPool {
        &self.0.pool
    }
}

impl Drop for vmpool_pool {
    fn drop(&mut self) {
        self.0.close().iter().for_each(blocks::forget_released);
    }
}

/// Makes a pool and stores it in `*pool`. With NULL for `options`, every setting is the default.
///
/// # Safety
/// `options` must be NULL or point to `struct_size` readable bytes. Its `trace_path` must be NULL
/// or a C string. If its `compact` is set, the program must keep to that field's terms.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_create(
    options: *const vmpool_options,
    pool: Option<&mut MaybeUninit<*mut vmpool_pool>>,
) -> vmpool_status {
    create("pool", pool, || {
        stay_loaded();
        // SAFETY: passed on to the caller.
        let options = NonNull::new(options.cast_mut()).map(|it| unsafe { Versioned::read(it) });
        // SAFETY: as above.
        unsafe { vmpool_pool::new(options.transpose()?.unwrap_or_default()) }
    })
}

/// Makes `dlclose` leave this code in place, since a pool's threads may outlast its handle.
fn stay_loaded() {
    let mut library = MaybeUninit::uninit();
    let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
    // SAFETY: a `dladdr` that succeeds fills in a file's name. With these flags nothing is loaded.
    unsafe {
        if libc::dladdr(stay_loaded as *const c_void, library.as_mut_ptr()) != 0 {
            libc::dlopen(library.assume_init().dli_fname, flags);
        }
    }
}

/// Releases the handle and its retained streams. Live blocks stay valid until they are freed.
/// NULL is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_destroy(pool: Option<Box<vmpool_pool>>) {
    destroy(pool);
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
        let streams = &required("pool", pool)?.0;
        // SAFETY: passed on to the caller.
        streams.retain(&unsafe { streams.acquire(stream) }?);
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
        required("pool", pool)?.0.release(stream).inspect(blocks::forget_released);
        Ok(())
    })
}

/// Gives cached memory back to the driver. It waits for the work queued before its frees.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_trim(pool: Option<&vmpool_pool>) -> vmpool_status {
    run(|| required("pool", pool)?.trim())
}

/// Changes the most that the pool may hold, up to the limit that it was made with. Zero restores
/// that. If it holds more, it trims. Live blocks are left alone.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_set_limit(pool: Option<&vmpool_pool>, bytes: usize) -> vmpool_status {
    run(|| required("pool", pool)?.set_limit(bytes))
}

/// Fails if a line of the pool's trace could not be written. Each is written at once.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_flush_trace(pool: Option<&vmpool_pool>) -> vmpool_status {
    run(|| required("pool", pool)?.if_open(Pool::flush_trace))
}

/// Lets kernels on `device` use all of the pool's memory, now and later.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_allow_peer(pool: Option<&vmpool_pool>, device: u32) -> vmpool_status {
    run(|| required("pool", pool)?.allow_peer(device))
}
