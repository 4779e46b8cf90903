//! One device's pool, and the calls on it as a whole.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::ptr;

use pyo3::prelude::*;
use vmpool_c::{self as c, vmpool_options, vmpool_pool, vmpool_stats};

use crate::block::{self, Block};
use crate::status::{call, output};

/// The attributes of `vmpool._settings.Settings` that a pool takes as they are.
#[derive(FromPyObject)]
struct Settings {
    limit: usize,
    headroom: usize,
    max_chunk: usize,
    host_card: usize,
    compact: bool,
    overflow: usize,
}

/// A pool that touches its device at its first allocation.
///
/// It is never destroyed, since frameworks free memory until the very end of the process.
#[pyclass(frozen, subclass, module = "vmpool._extension")]
pub struct RawPool(pub &'static vmpool_pool);

#[pymethods]
impl RawPool {
    #[new]
    fn new(
        py: Python<'_>,
        device: u32,
        settings: Settings,
        trace: Option<&[u8]>,
    ) -> PyResult<Self> {
        let trace = trace.map(CString::new).transpose()?;
        let pool = output(py, |pool| {
            let options = vmpool_options {
                struct_size: size_of::<vmpool_options>(),
                device,
                lazy: true,
                limit_bytes: settings.limit,
                headroom_bytes: settings.headroom,
                max_chunk_bytes: settings.max_chunk,
                host_card_bytes: settings.host_card,
                trace_path: trace.as_deref().map_or(ptr::null(), CStr::as_ptr),
                compact: settings.compact,
                overflow_bytes: settings.overflow,
            };
            // SAFETY: the options are whole, and the path is null or a C string. `vmpool.install`
            // passes the terms of `compact` on to its caller.
            unsafe { c::vmpool_create(&options, pool) }
        })?;
        // SAFETY: the call succeeded, so this is a pool, and nothing destroys it.
        Ok(Self(unsafe { &*pool }))
    }

    /// The address of the `vmpool_pool`, for the PyTorch shim.
    #[getter]
    fn handle(&self) -> usize {
        ptr::from_ref(self.0).expose_provenance()
    }

    /// Allocates on `stream`, and keeps its `owner` alive until the block is freed.
    fn alloc(
        &self,
        size: &Bound<'_, PyAny>,
        stream: usize,
        owner: &Bound<'_, PyAny>,
    ) -> PyResult<Block> {
        Block::new(self.0, block::bytes(size)?, stream, owner)
    }

    /// The fields of `vmpool.Stats`. Unless this is a `peek`, it completes a trim that was put off.
    fn raw_stats(&self, py: Python<'_>, peek: bool) -> PyResult<BTreeMap<&str, Option<usize>>> {
        let mut stats =
            vmpool_stats { struct_size: size_of::<vmpool_stats>(), ..Default::default() };
        // SAFETY: the structure has `struct_size` writable bytes.
        call(py, || unsafe {
            match peek {
                true => c::vmpool_peek_stats(Some(self.0), &mut stats),
                false => c::vmpool_get_stats(Some(self.0), &mut stats),
            }
        })?;
        let trims_put_off = output(py, |count| c::vmpool_count_put_off(Some(self.0), count))?;
        Ok(BTreeMap::from([
            ("live_bytes", Some(stats.live_bytes)),
            ("peak_live_bytes", Some(stats.peak_live_bytes)),
            ("held_bytes", Some(stats.held_bytes)),
            ("peak_held_bytes", Some(stats.peak_held_bytes)),
            ("live_blocks", Some(stats.live_blocks)),
            ("limit_bytes", Some(stats.limit_bytes).filter(|&bytes| bytes != 0)),
            ("overflow_bytes", Some(stats.overflow_bytes)),
            ("peak_overflow_bytes", Some(stats.peak_overflow_bytes)),
            ("trims_put_off", Some(trims_put_off as usize)),
        ]))
    }

    fn report(&self, py: Python<'_>) -> PyResult<String> {
        let text = output(py, |text| c::vmpool_report(Some(self.0), text))?;
        // SAFETY: it is a C string until this thread's next report, and is copied at once.
        Ok(unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
    }

    fn reset_peaks(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || c::vmpool_reset_peaks(Some(self.0)))
    }

    fn allow_peer(&self, py: Python<'_>, device: u32) -> PyResult<()> {
        call(py, || c::vmpool_allow_peer(Some(self.0), device))
    }

    /// Lowers the limit, or with zero restores the one that the pool was made with.
    fn set_limit(&self, py: Python<'_>, bytes: usize) -> PyResult<()> {
        call(py, || c::vmpool_set_limit(Some(self.0), bytes))
    }

    fn trim(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || c::vmpool_trim(Some(self.0)))
    }

    /// Trims now, or later if the last calls from `place`, a hash of the stack, were needless.
    fn request_trim(&self, py: Python<'_>, place: u64) -> PyResult<()> {
        call(py, || c::vmpool_request_trim(Some(self.0), place))
    }

    #[pyo3(signature = (*, keep_contents))]
    fn sleep(&self, py: Python<'_>, keep_contents: &Bound<'_, PyAny>) -> PyResult<()> {
        let keep_contents = keep_contents.is_truthy()?;
        // SAFETY: `vmpool.sleep` passes this call's terms on to its caller.
        call(py, || unsafe { c::vmpool_sleep(Some(self.0), keep_contents) })
    }

    fn wake(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || c::vmpool_wake(Some(self.0)))
    }

    fn is_asleep(&self, py: Python<'_>) -> PyResult<bool> {
        output(py, |asleep| c::vmpool_is_asleep(Some(self.0), asleep))
    }

    fn flush_trace(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || c::vmpool_flush_trace(Some(self.0)))
    }
}

/// Completes the trims that any pool has put off.
#[pyfunction]
pub fn complete_trims(py: Python<'_>) {
    py.detach(|| c::vmpool_complete_trims());
}
