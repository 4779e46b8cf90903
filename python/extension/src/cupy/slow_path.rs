//! The Python object that handles all but a plain allocation or free:
//! `vmpool._cupy.allocator.Allocator`.

use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::exit;

pub struct SlowPath {
    object: Py<PyAny>,
    /// Whether it must see each allocation and free, as it does for hooks and captures.
    is_watching: AtomicBool,
}

impl SlowPath {
    pub fn new(object: Py<PyAny>) -> Self {
        Self { object, is_watching: false.into() }
    }

    #[inline]
    pub fn is_watching(&self) -> bool {
        self.is_watching.load(Ordering::Acquire)
    }

    pub fn set_watching(&self, is_watching: bool) {
        self.is_watching.store(is_watching, Ordering::Release);
    }

    #[cold]
    pub fn call<'py>(
        &self,
        py: Python<'py>,
        method: &str,
        arguments: impl IntoPyObject<'py, Target = PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        exit::call(&self.object.bind(py).getattr(method)?, arguments)
    }
}
