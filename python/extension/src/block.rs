//! A block of the pool, as a Python object that frees its memory when it goes.

use std::ffi::c_void;

use pyo3::exceptions::{PyMemoryError, PyOverflowError};
use pyo3::prelude::*;
use vmpool_c::{vmpool_free, vmpool_pool};

use crate::exit;
use crate::status::call;

/// As CuPy's own pool gives. A texture over a linear array needs it.
pub const ALIGNMENT: usize = 512;

/// Reads a size. One that no pool could ever serve is out of memory too.
#[inline(always)]
pub fn bytes(size: &Bound<'_, PyAny>) -> PyResult<usize> {
    match size.extract::<isize>().map(usize::try_from) {
        Ok(Ok(bytes)) => Ok(bytes),
        Err(error) if !error.is_instance_of::<PyOverflowError>(size.py()) => Err(error),
        _ => Err(PyMemoryError::new_err(format!("cannot allocate {size} bytes"))),
    }
}

/// Device memory that is freed with this object.
#[pyclass(frozen, module = "vmpool._extension")]
pub struct Block {
    /// The first field, so that it goes before the stream.
    memory: Allocation,
    /// Hidden from the garbage collector on purpose. In a cycle that it could see whole, it might
    /// destroy the stream before the block.
    stream_owner: Py<PyAny>,
}

#[pymethods]
impl Block {
    #[getter]
    pub fn address(&self) -> usize {
        self.memory.0
    }
}

impl Block {
    /// Allocates on `stream`, and keeps its `owner` alive until the block is freed.
    #[inline(always)]
    pub fn new(
        pool: &vmpool_pool,
        size: usize,
        stream: usize,
        owner: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        // SAFETY: `owner` keeps the stream valid until the block is freed.
        let address = call(owner.py(), || unsafe { pool.alloc(size, ALIGNMENT, stream as _) })?;
        Ok(Self { memory: Allocation(address), stream_owner: owner.clone().unbind() })
    }

    /// Frees it and releases the stream's owner at once. Outside a call that came through PyO3, a
    /// plain drop would only queue that release.
    pub fn free(self, py: Python<'_>) {
        drop(self.memory);
        exit::release(self.stream_owner.into_bound(py));
    }
}

/// The address of a live block, or zero for an empty one.
struct Allocation(usize);

impl Drop for Allocation {
    fn drop(&mut self) {
        // This never waits for the GPU, so it keeps the GIL.
        vmpool_free(self.0 as *mut c_void);
    }
}
