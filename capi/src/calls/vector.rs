//! Vectors of bytes, which grow without copying.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};

use vmpool::DeviceVec;
use vmpool_lock::sync::Unpoisoned;

use super::pool::vmpool_pool;
use crate::status::{Outcome, create, destroy, required, run, vmpool_status};
use crate::streams::{StreamRef, Streams};

/// Bytes that grow by mapping more memory after them. In the statistics it is one block, of its
/// capacity, but no call on blocks takes its address.
pub struct vmpool_vector(Mutex<Vector>);

struct Vector {
    bytes: DeviceVec<u8>,
    /// Its own stream and those that have used it. Dropped after `bytes`, whose free touches them.
    users: Vec<StreamRef>,
    streams: Arc<Streams>,
}

impl Drop for Vector {
    fn drop(&mut self) {
        self.streams.pool.usage.change_vector(Some(self.bytes.capacity()), None);
    }
}

/// Each is described at its C function.
#[allow(missing_docs)]
impl vmpool_vector {
    /// # Safety
    /// `stream` must stay valid until the vector is dropped.
    pub unsafe fn new(pool: &vmpool_pool, max_size: usize, stream: *mut c_void) -> Outcome<Self> {
        // SAFETY: passed on to the caller.
        let stream = unsafe { pool.0.acquire(stream) }?;
        let bytes = stream.with_tag(|stream| match max_size {
            0 => Ok(DeviceVec::new(stream)),
            max => DeviceVec::with_max_capacity(stream, max),
        })?;
        pool.usage.change_vector(None, Some(bytes.capacity()));
        Ok(Self(Mutex::new(Vector { bytes, users: vec![stream], streams: Arc::clone(&pool.0) })))
    }

    /// Its address, size and capacity.
    pub fn get(&self) -> (usize, usize, usize) {
        let bytes = &self.0.lock().unpoisoned().bytes;
        (bytes.address() as usize, bytes.len(), bytes.capacity())
    }

    pub fn resize(&self, size: usize) -> Outcome {
        self.edit(|bytes| {
            bytes.reserve(size.saturating_sub(bytes.len()))?;
            bytes.set_len(size)
        })
    }

    pub fn reserve(&self, capacity: usize) -> Outcome {
        self.edit(|bytes| bytes.reserve_exact(capacity.saturating_sub(bytes.len())))
    }

    pub fn shrink_to_fit(&self) -> Outcome {
        self.edit(DeviceVec::shrink_to_fit)
    }

    /// # Safety
    /// `stream` must stay valid until the vector is dropped, even if the wait fails.
    pub unsafe fn use_on(&self, stream: *mut c_void) -> Outcome {
        let Vector { bytes, users, streams } = &mut *self.0.lock().unpoisoned();
        // SAFETY: passed on to the caller.
        let stream = unsafe { streams.acquire(stream) }?;
        // First, since a wait that fails leaves the use recorded.
        stream.add_to(users);
        bytes.on(stream.get())?;
        Ok(())
    }

    /// Runs a `step` that may change the capacity.
    fn edit(&self, step: impl FnOnce(&mut DeviceVec<u8>) -> vmpool::Result<()>) -> Outcome {
        let Vector { bytes, streams, .. } = &mut *self.0.lock().unpoisoned();
        let before = bytes.capacity();
        let outcome = step(bytes);
        if bytes.capacity() != before {
            streams.pool.usage.change_vector(Some(before), Some(bytes.capacity()));
        }
        Ok(outcome?)
    }
}

/// Makes an empty vector for work queued on `stream`, and stores it in `*vector`.
///
/// With a `max_size` it can grow that far, and its address never changes: it takes the addresses
/// now, and memory as it grows. With zero it has no bound, and may move when its capacity changes.
///
/// # Safety
/// `stream` must stay valid until the vector is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_vector_create(
    pool: Option<&vmpool_pool>,
    max_size: usize,
    stream: *mut c_void,
    vector: Option<&mut MaybeUninit<*mut vmpool_vector>>,
) -> vmpool_status {
    // SAFETY: passed on to the caller.
    create("vector", vector, || unsafe {
        vmpool_vector::new(required("pool", pool)?, max_size, stream)
    })
}

/// Frees the vector, after the work queued so far on its stream. It may come after
/// `vmpool_destroy`. NULL is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_vector_destroy(vector: Option<Box<vmpool_vector>>) {
    destroy(vector);
}

/// Stores the vector's address, size and capacity, each unless its pointer is NULL. The address is
/// aligned to 256, and may be NULL while the capacity is zero. A failure stores NULL and zeros.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_vector_get(
    vector: Option<&vmpool_vector>,
    address: Option<&mut MaybeUninit<*mut c_void>>,
    size: Option<&mut MaybeUninit<usize>>,
    capacity: Option<&mut MaybeUninit<usize>>,
) -> vmpool_status {
    let mut found = (0, 0, 0);
    let status = run(|| required("vector", vector).map(|vector| found = vector.get()));
    address.map(|slot| slot.write(ptr::with_exposed_provenance_mut(found.0)));
    size.map(|slot| slot.write(found.1));
    capacity.map(|slot| slot.write(found.2));
    status
}

/// Sets the size, and grows with a little to spare if it must. Bytes within both the old size and
/// the new are kept, and the rest are unspecified. A failure changes nothing.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_vector_resize(
    vector: Option<&vmpool_vector>,
    size: usize,
) -> vmpool_status {
    run(|| required("vector", vector)?.resize(size))
}

/// Makes the capacity at least `capacity`, and leaves the size. A failure changes nothing.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_vector_reserve(
    vector: Option<&vmpool_vector>,
    capacity: usize,
) -> vmpool_status {
    run(|| required("vector", vector)?.reserve(capacity))
}

/// Gives the pool as much of the capacity past the size as it can. It does nothing while the vector's
/// stream captures, and fails while another stream that has used it does.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_vector_shrink_to_fit(vector: Option<&vmpool_vector>) -> vmpool_status {
    run(|| required("vector", vector)?.shrink_to_fit())
}

/// Queues a copy of `size` bytes of host memory to `offset` in the vector, on its stream. They must
/// fit within its size. The host memory may be changed as soon as this returns.
///
/// # Safety
/// `from` must point to `size` readable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_vector_write(
    vector: Option<&vmpool_vector>,
    offset: usize,
    from: *const c_void,
    size: usize,
) -> vmpool_status {
    run(|| {
        let from = host_bytes("from", from.cast_mut(), size)?;
        required("vector", vector)?.edit(|bytes| {
            let mut to = bytes.slice_mut(range(offset, size))?;
            // SAFETY: passed on to the caller.
            to.upload(unsafe { from.as_ref() })
        })
    })
}

/// Copies `size` bytes at `offset` in the vector to host memory, and waits for that. The copy comes
/// after the work queued so far on the vector's stream, and on the others that have used it.
///
/// # Safety
/// `to` must point to `size` writable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_vector_read(
    vector: Option<&vmpool_vector>,
    offset: usize,
    to: *mut c_void,
    size: usize,
) -> vmpool_status {
    run(|| {
        let mut to = host_bytes("to", to, size)?;
        let bytes = &required("vector", vector)?.0.lock().unpoisoned().bytes;
        // SAFETY: passed on to the caller.
        Ok(bytes.slice(range(offset, size))?.download(unsafe { to.as_mut() })?)
    })
}

/// One that overflows ends past any vector.
fn range(offset: usize, size: usize) -> Range<usize> {
    offset..offset.saturating_add(size)
}

/// The memory at the parameter `name`, which may be null if it has no bytes.
fn host_bytes(name: &str, start: *mut c_void, size: usize) -> Outcome<NonNull<[u8]>> {
    let start = NonNull::new(start.cast()).or((size == 0).then(NonNull::dangling));
    Ok(NonNull::slice_from_raw_parts(required(name, start)?, size))
}

/// As `vmpool_record_use`, for a vector. Call it again whenever the vector's address has changed.
///
/// # Safety
/// `stream` must stay valid until the vector is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_vector_record_use(
    vector: Option<&vmpool_vector>,
    stream: *mut c_void,
) -> vmpool_status {
    run(|| {
        let Vector { bytes, users, streams } =
            &mut *required("vector", vector)?.0.lock().unpoisoned();
        // SAFETY: passed on to the caller.
        let stream = unsafe { streams.acquire(stream) }?;
        bytes.record_use(stream.get())?;
        stream.add_to(users);
        Ok(())
    })
}

/// As `vmpool_vector_record_use`, and makes `stream` wait for the work queued so far on the vector's
/// stream and on the others that have used it. The host does not wait.
///
/// Call it again after the capacity has grown: earlier work on the vector's stream may still be
/// using the new memory. A `stream` in a capture can wait only for streams of the same capture,
/// and one in none joins the capture of the vector's stream.
///
/// # Safety
/// `stream` must stay valid until the vector is destroyed, even if the wait fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_vector_use_on(
    vector: Option<&vmpool_vector>,
    stream: *mut c_void,
) -> vmpool_status {
    // SAFETY: passed on to the caller.
    run(|| unsafe { required("vector", vector)?.use_on(stream) })
}
