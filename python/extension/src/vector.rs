//! A vector of bytes at a fixed address, which lasts until its array and all DLPack views are gone.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::{mem, ptr};

use pyo3::prelude::*;
use vmpool_c::{vmpool_is_forked, vmpool_status, vmpool_vector, vmpool_vector_record_use};

use crate::dlpack::{Plain, Versioned, View};
use crate::exit;
use crate::pool::RawPool;
use crate::status::call;

/// The array's reference to a vector on the legacy default stream. Each view has another.
#[pyclass(frozen, module = "vmpool._extension")]
pub struct RawVector {
    shared: Arc<Shared>,
    /// Dropped after `shared`, so that it releases this vector's streams too.
    _release: ReleaseStreamsOnDrop,
}

#[pymethods]
impl RawVector {
    /// An empty one. `streams` is kept alive until the vector has been destroyed.
    #[new]
    fn new(py: Python<'_>, pool: &RawPool, max_size: usize, streams: Py<PyAny>) -> PyResult<Self> {
        // SAFETY: the legacy default stream is always valid.
        let vector = call(py, || unsafe { vmpool_vector::new(pool.0, max_size, ptr::null_mut()) })?;
        let (address, ..) = vector.get();
        let shared = Arc::new(Shared { address, vector: Some(vector), streams: Some(streams) });
        vectors().map(|mut all| all.live.insert(address, Arc::downgrade(&shared)));
        release_unused_streams(py);
        Ok(Self { shared, _release: ReleaseStreamsOnDrop })
    }

    fn capacity(&self, py: Python<'_>) -> PyResult<usize> {
        call(py, || Ok(self.shared.vector().get().2))
    }

    fn resize(&self, py: Python<'_>, size: usize) -> PyResult<()> {
        call(py, || self.shared.vector().resize(size))
    }

    fn reserve(&self, py: Python<'_>, capacity: usize) -> PyResult<()> {
        call(py, || self.shared.vector().reserve(capacity))
    }

    fn shrink_to_fit(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.shared.vector().shrink_to_fit())
    }

    /// Records `stream` as a user of the vector, and makes it wait for the other users.
    fn use_on(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        // SAFETY: `GrowableArray.__dlpack__` asks that its stream outlive the array and its views.
        call(py, || unsafe { self.shared.vector().use_on(stream as _) })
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
        let view = View { address: self.shared.address, device, dtype, shape, _owner };
        match is_versioned {
            true => view.into_capsule::<Versioned>(py),
            false => view.into_capsule::<Plain>(py),
        }
    }
}

/// A DLPack deleter may drop it on any thread, so its drop never touches Python. The options are
/// `None` only during that drop.
struct Shared {
    address: usize,
    vector: Option<vmpool_vector>,
    /// Hidden from the garbage collector, which might otherwise destroy a stream too early.
    streams: Option<Py<PyAny>>,
}

impl Shared {
    fn vector(&self) -> &vmpool_vector {
        self.vector.as_ref().expect("only the drop takes it")
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        vectors().map(|mut all| all.live.remove(&self.address));
        vmpool_c::destroy(self.vector.take());
        match vectors() {
            Some(mut all) => all.unused_streams.extend(self.streams.take()),
            None => mem::forget(self.streams.take()),
        }
    }
}

/// For the PyTorch shim: notes that `stream` uses the vector at `address`, if there is one.
///
/// # Safety
/// `stream` must stay valid until that vector is destroyed.
#[unsafe(no_mangle)]
unsafe extern "C" fn vmpool_record_view_use(address: usize, stream: *mut c_void) -> vmpool_status {
    let shared = vectors().and_then(|all| all.live.get(&address)?.upgrade());
    let Some(shared) = shared else { return vmpool_status::VMPOOL_OK };
    // SAFETY: passed on to the caller.
    unsafe { vmpool_vector_record_use(shared.vector.as_ref(), stream) }
}

struct Vectors {
    /// By address.
    live: BTreeMap<usize, Weak<Shared>>,
    /// The streams of destroyed vectors, which wait here until an array is next made or dropped.
    ///
    /// A deleter cannot release them. Taking the GIL could deadlock, or come after Python's end.
    /// Nor can PyO3 tell whether the thread has it: PyTorch lets it go unseen, maybe under a call
    /// of ours.
    unused_streams: Vec<Py<PyAny>>,
}

/// `None` in a forked child, where the lock may be held for ever.
fn vectors() -> Option<MutexGuard<'static, Vectors>> {
    static ALL: Mutex<Vectors> =
        Mutex::new(Vectors { live: BTreeMap::new(), unused_streams: Vec::new() });
    (!vmpool_is_forked()).then(|| ALL.lock().unwrap_or_else(PoisonError::into_inner))
}

fn release_unused_streams(py: Python<'_>) {
    // Taken out first, since a release can run any code.
    let all = vectors().map(|mut all| mem::take(&mut all.unused_streams)).unwrap_or_default();
    all.into_iter().for_each(|streams| exit::release(streams.into_bound(py)));
}

/// Only a thread that is attached to Python drops one.
struct ReleaseStreamsOnDrop;

impl Drop for ReleaseStreamsOnDrop {
    fn drop(&mut self) {
        Python::try_attach(release_unused_streams);
    }
}
