//! Memory for the allocations of a CUDA graph capture.

use std::ffi::c_void;
use std::mem::{self, ManuallyDrop};

use pyo3::prelude::*;
use vmpool_c::{self as c, vmpool_capture_scope, vmpool_graph_memory};

use crate::pool::RawPool;
use crate::status::output;

/// Part of a pool that stays reserved for a graph's replays, until `destroy`.
///
/// Dropping the object releases nothing, since the graph may still run. Its user must keep threads
/// from calling it at the same time.
#[pyclass(module = "vmpool._extension")]
pub struct GraphMemory {
    memory: ManuallyDrop<Option<Box<vmpool_graph_memory>>>,
    #[allow(clippy::vec_box, reason = "the C interface takes each back as a box")]
    scopes: ManuallyDrop<Vec<Box<vmpool_capture_scope>>>,
}

#[pymethods]
impl GraphMemory {
    #[new]
    fn new(py: Python<'_>, pool: &RawPool) -> PyResult<Self> {
        let memory = output(py, |memory| c::vmpool_graph_memory_create(Some(pool.0), memory))?;
        // SAFETY: the call succeeded, so this is a box that is now ours.
        let memory = ManuallyDrop::new(Some(unsafe { Box::from_raw(memory) }));
        Ok(Self { memory, scopes: ManuallyDrop::default() })
    }

    /// Serves `stream` from this memory. The stream must stay valid until `destroy`.
    fn open_scope(&mut self, py: Python<'_>, stream: usize) -> PyResult<()> {
        let memory = self.memory.as_deref();
        // SAFETY: the caller keeps the stream valid.
        let scope = output(py, |scope| unsafe {
            c::vmpool_capture_scope_open(memory, stream as *mut c_void, scope)
        })?;
        // SAFETY: the call succeeded, so this is a box that is now ours.
        self.scopes.push(unsafe { Box::from_raw(scope) });
        Ok(())
    }

    fn close_scopes(&mut self, py: Python<'_>) {
        for scope in mem::take(&mut *self.scopes).into_iter().rev() {
            py.detach(|| c::vmpool_capture_scope_close(Some(scope)));
        }
    }

    fn destroy(&mut self, py: Python<'_>) {
        self.close_scopes(py);
        let memory = self.memory.take();
        py.detach(|| c::vmpool_graph_memory_destroy(memory));
    }
}
