//! Memory for the allocations of a CUDA graph capture.

use std::mem::{self, ManuallyDrop};
use std::sync::Arc;

use pyo3::prelude::*;
use vmpool_c::{destroy, vmpool_capture_scope, vmpool_graph_memory};

use crate::pool::RawPool;
use crate::status::{Error, call};

/// Part of a pool that stays reserved for a graph's replays, until `destroy`.
///
/// Dropping the object releases nothing, since the graph may still run. Its user must keep threads
/// from calling it at the same time.
#[pyclass(module = "vmpool._extension")]
pub struct GraphMemory {
    memory: ManuallyDrop<Option<vmpool_graph_memory>>,
    scopes: ManuallyDrop<Vec<vmpool_capture_scope>>,
    /// Each claim is another reference.
    claims: Arc<()>,
}

#[pymethods]
impl GraphMemory {
    #[new]
    fn new(py: Python<'_>, pool: &RawPool) -> PyResult<Self> {
        let memory = call(py, || vmpool_graph_memory::new(pool.0))?;
        let (scopes, claims) = Default::default();
        Ok(Self { memory: ManuallyDrop::new(Some(memory)), scopes, claims })
    }

    /// Serves `stream` from this memory. The stream must stay valid until `destroy`.
    fn open_scope(&mut self, py: Python<'_>, stream: usize) -> PyResult<()> {
        let memory = self.memory.as_ref().ok_or_else(|| Error::new_err("it has been destroyed"))?;
        // SAFETY: the caller keeps the stream valid.
        self.scopes.push(call(py, || unsafe { memory.scope(stream as _) })?);
        Ok(())
    }

    /// Makes a claim. Returns it, and the address of a C function that ends it on any thread.
    fn claim(&self) -> (usize, usize) {
        /// # Safety
        /// `claim` comes from this method, and is not used again.
        unsafe extern "C" fn end(claim: *const ()) {
            // SAFETY: it is a reference that `into_raw` gave up.
            drop(unsafe { Arc::from_raw(claim) });
        }
        let claim = Arc::into_raw(Arc::clone(&self.claims));
        (claim.expose_provenance(), (end as *const ()).expose_provenance())
    }

    fn is_claimed(&self) -> bool {
        Arc::strong_count(&self.claims) > 1
    }

    fn close_scopes(&mut self, py: Python<'_>) {
        py.detach(|| mem::take(&mut *self.scopes).into_iter().rev().for_each(destroy));
    }

    fn destroy(&mut self, py: Python<'_>) {
        self.close_scopes(py);
        py.detach(|| destroy(self.memory.take()));
    }
}
