//! Calls the pool, and turns a failure into an exception.

use pyo3::create_exception;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError};
use pyo3::prelude::*;
use vmpool_c::vmpool_status::VMPOOL_OUT_OF_MEMORY;
use vmpool_c::{Failure, Outcome};

use crate::exit;

create_exception!(
    vmpool,
    Error,
    PyRuntimeError,
    "vmpool could not do what was asked. The message says why."
);

/// Runs `function` without the GIL. It may wait for the GPU, and the GPU for a stream callback that
/// needs the GIL.
#[inline(always)]
pub fn call<T: Send>(py: Python<'_>, function: impl FnOnce() -> Outcome<T> + Send) -> PyResult<T> {
    py.detach(|| vmpool_c::guard(function)).map_err(|failure| exception(py, failure))
}

#[cold]
fn exception(py: Python<'_>, failure: Failure) -> PyErr {
    let (status, message) = *failure.0;
    let class = match status {
        VMPOOL_OUT_OF_MEMORY => py.get_type::<PyMemoryError>(),
        _ => py.get_type::<Error>(),
    };
    exit::call(&class, (message,)).map_or_else(|error| error, PyErr::from_value)
}
