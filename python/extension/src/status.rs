//! Calls a function of the C interface, and turns its status into an exception.

use std::ffi::CStr;
use std::mem::MaybeUninit;

use pyo3::create_exception;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError};
use pyo3::prelude::*;
use vmpool_c::vmpool_last_error;
use vmpool_c::vmpool_status::{self, VMPOOL_OK, VMPOOL_OUT_OF_MEMORY};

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
pub fn call(py: Python<'_>, function: impl FnOnce() -> vmpool_status + Send) -> PyResult<()> {
    match py.detach(function) {
        VMPOOL_OK => Ok(()),
        status => Err(exception(py, status)),
    }
}

/// As [`call`], for a function that stores a number, a flag or a pointer through its argument.
#[inline(always)]
pub fn output<T: Copy + Default>(
    py: Python<'_>,
    function: impl FnOnce(Option<&mut MaybeUninit<T>>) -> vmpool_status + Send,
) -> PyResult<T> {
    struct Slot<T>(MaybeUninit<T>);
    // SAFETY: it stays on this thread. PyO3 asks for `Send` only to keep Python's objects out of a
    // call that lacks the GIL, and none of those is both `Copy` and `Default`.
    unsafe impl<T: Copy + Default> Send for Slot<T> {}
    impl<T> Slot<T> {
        // A closure that named the field would capture that alone, which is not `Send`.
        fn get(&mut self) -> &mut MaybeUninit<T> {
            &mut self.0
        }
    }

    let mut slot = Slot(MaybeUninit::new(T::default()));
    call(py, || function(Some(slot.get())))?;
    // SAFETY: it had a value to begin with, and the C interface stores only whole values.
    Ok(unsafe { slot.0.assume_init() })
}

/// The exception for the call that has just failed on this thread.
#[cold]
fn exception(py: Python<'_>, status: vmpool_status) -> PyErr {
    // SAFETY: the text is a C string until this thread's next failure, and is copied at once.
    let message = unsafe { CStr::from_ptr(vmpool_last_error()) }.to_string_lossy().into_owned();
    let class = match status {
        VMPOOL_OUT_OF_MEMORY => py.get_type::<PyMemoryError>(),
        _ => py.get_type::<Error>(),
    };
    exit::call(&class, (message,)).map_or_else(|error| error, PyErr::from_value)
}
