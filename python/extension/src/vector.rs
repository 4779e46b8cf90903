//! A vector of bytes at a fixed address, which lasts until its array and all DLPack views are gone.

use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{mem, ptr};

use pyo3::prelude::*;
use vmpool_c::{self as c, vmpool_vector};

use crate::dlpack::{Plain, Versioned, View};
use crate::exit;
use crate::pool::RawPool;
use crate::status::{call, output};

/// The array's reference to a vector on the legacy default stream. Each view has another.
#[pyclass(frozen, module = "vmpool._extension")]
pub struct RawVector {
    shared: Arc<Shared>,
    address: usize,
    /// Dropped after `shared`, so that it releases this vector's streams too.
    _release: ReleaseStreamsOnDrop,
}

#[pymethods]
impl RawVector {
    /// An empty one. `streams` is kept alive until the vector has been destroyed.
    #[new]
    fn new(py: Python<'_>, pool: &RawPool, max_size: usize, streams: Py<PyAny>) -> PyResult<Self> {
        // SAFETY: the legacy default stream is always valid.
        let vector = output(py, |vector| unsafe {
            c::vmpool_vector_create(Some(pool.0), max_size, ptr::null_mut(), vector)
        })?;
        // SAFETY: the call succeeded, so this is a box that is now ours.
        let vector = Some(unsafe { Box::from_raw(vector) });
        let shared = Arc::new(Shared { vector, streams: Some(streams) });
        release_unused_streams(py);
        let address =
            output(py, |address| c::vmpool_vector_get(shared.get(), address, None, None))?;
        Ok(Self { shared, address: address.addr(), _release: ReleaseStreamsOnDrop })
    }

    fn capacity(&self, py: Python<'_>) -> PyResult<usize> {
        output(py, |capacity| c::vmpool_vector_get(self.shared.get(), None, None, capacity))
    }

    fn resize(&self, py: Python<'_>, size: usize) -> PyResult<()> {
        call(py, || c::vmpool_vector_resize(self.shared.get(), size))
    }

    fn reserve(&self, py: Python<'_>, capacity: usize) -> PyResult<()> {
        call(py, || c::vmpool_vector_reserve(self.shared.get(), capacity))
    }

    fn shrink_to_fit(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || c::vmpool_vector_shrink_to_fit(self.shared.get()))
    }

    /// Records `stream` as a user of the vector, and makes it wait for the other users.
    fn use_on(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        // SAFETY: `GrowableArray.__dlpack__` asks that its stream outlive the array and its views.
        call(py, || unsafe { c::vmpool_vector_use_on(self.shared.get(), stream as *mut c_void) })
    }

    /// How many capsules, or tensors made from them, are alive.
    fn views(&self) -> usize {
        Arc::strong_count(&self.shared) - 1
    }

    /// A new view. `device` and `dtype` are in DLPack's numbers.
    fn capsule<'py>(
        &self,
        py: Python<'py>,
        device: (i32, i32),
        dtype: (u8, u8),
        shape: Vec<i64>,
        is_versioned: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let _owner = Box::new(Arc::clone(&self.shared));
        let view = View { address: self.address, device, dtype, shape, _owner };
        match is_versioned {
            true => view.into_capsule::<Versioned>(py),
            false => view.into_capsule::<Plain>(py),
        }
    }
}

/// A DLPack deleter may drop it on any thread, so its drop never touches Python. The fields are
/// `None` only during that drop.
struct Shared {
    vector: Option<Box<vmpool_vector>>,
    /// Hidden from the garbage collector, which might otherwise destroy a stream too early.
    streams: Option<Py<PyAny>>,
}

impl Shared {
    fn get(&self) -> Option<&vmpool_vector> {
        self.vector.as_deref()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        c::vmpool_vector_destroy(self.vector.take());
        unused_streams().extend(self.streams.take());
    }
}

/// The streams of destroyed vectors, which wait here until an array is next made or dropped.
///
/// A deleter cannot release them. Taking the GIL could deadlock, or come after Python's end. Nor
/// can PyO3 tell whether the thread has it: PyTorch lets it go unseen, maybe under a call of ours.
fn unused_streams() -> MutexGuard<'static, Vec<Py<PyAny>>> {
    static UNUSED: Mutex<Vec<Py<PyAny>>> = Mutex::new(Vec::new());
    UNUSED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn release_unused_streams(py: Python<'_>) {
    // Taken out first, since a release can run any code.
    let all = mem::take(&mut *unused_streams());
    all.into_iter().for_each(|streams| exit::release(streams.into_bound(py)));
}

/// Only a thread that is attached to Python drops one.
struct ReleaseStreamsOnDrop;

impl Drop for ReleaseStreamsOnDrop {
    fn drop(&mut self) {
        Python::try_attach(release_unused_streams);
    }
}
