//! One device's pool, and the calls on it as a whole.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::ptr;

use pyo3::prelude::*;
use vmpool_c::{vmpool_options, vmpool_pool};

use crate::block::{self, Block};
use crate::status::call;

/// The attributes of `vmpool._settings.Settings` that a pool takes as they are.
#[derive(FromPyObject)]
struct Settings {
    limit: usize,
    headroom: usize,
    max_chunk: usize,
    host_card: usize,
    compact: bool,
    overflow: usize,
    share: bool,
}

type TagFigures = (String, bool, usize, usize, usize);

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
        let pool = call(py, || {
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
                // PyTorch and CuPy load their own kernels on first use, which waits in the same way.
                copy_kernel: 1,
                remote_control: 1,
                share: settings.share.into(),
            };
            // SAFETY: the path is null or a C string. `vmpool.install` passes the terms of
            // `compact` on to its caller.
            unsafe { vmpool_pool::new(options) }
        })?;
        let pool: &'static vmpool_pool = Box::leak(Box::new(pool));
        pool.offer_to_launcher();
        Ok(Self(pool))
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
        let (stats, trims_put_off) = call(py, || {
            if !peek {
                self.0.put_off.notice();
            }
            Ok((self.0.stats(), self.0.put_off.count()))
        })?;
        Ok(BTreeMap::from([
            ("live_bytes", Some(stats.live_bytes)),
            ("peak_live_bytes", Some(stats.peak_live_bytes)),
            ("held_bytes", Some(stats.held_bytes)),
            ("peak_held_bytes", Some(stats.peak_held_bytes)),
            ("live_blocks", Some(stats.live_blocks)),
            ("limit_bytes", Some(stats.limit_bytes).filter(|&bytes| bytes != 0)),
            ("overflow_bytes", Some(stats.overflow_bytes)),
            ("peak_overflow_bytes", Some(stats.peak_overflow_bytes)),
            ("asleep_bytes", Some(stats.asleep_bytes)),
            ("trims_put_off", Some(trims_put_off as usize)),
        ]))
    }

    fn report(&self, py: Python<'_>) -> PyResult<String> {
        call(py, || self.0.report())
    }

    fn reset_peaks(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.0.reset_peaks())
    }

    fn allow_peer(&self, py: Python<'_>, device: u32) -> PyResult<()> {
        call(py, || self.0.allow_peer(device))
    }

    /// Lowers the limit, or with zero restores the one that the pool was made with.
    fn set_limit(&self, py: Python<'_>, bytes: usize) -> PyResult<()> {
        call(py, || self.0.set_limit(bytes))
    }

    fn trim(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.0.trim())
    }

    /// Trims now, or later if the last calls from `place`, a hash of the stack, were needless.
    fn request_trim(&self, py: Python<'_>, place: u64) -> PyResult<()> {
        call(py, || self.0.request_trim(place))
    }

    /// The fields of `vmpool.TagStats` for each tag, after its name.
    fn raw_tags(&self, py: Python<'_>) -> PyResult<Vec<TagFigures>> {
        let tags = call(py, || Ok(self.0.opened().map(|pool| pool.tags()).unwrap_or_default()))?;
        Ok(tags
            .into_iter()
            .map(|it| (it.name, it.is_asleep, it.live, it.asleep, it.backup))
            .collect())
    }

    #[pyo3(signature = (tag=None, *, keep_contents, keep_backup=false))]
    fn sleep(
        &self,
        py: Python<'_>,
        tag: Option<CString>,
        keep_contents: &Bound<'_, PyAny>,
        keep_backup: bool,
    ) -> PyResult<()> {
        let keep_contents = keep_contents.is_truthy()?;
        // SAFETY: `vmpool.sleep` passes this call's terms on to its caller.
        call(py, || unsafe { self.0.sleep(tag.as_deref(), keep_contents, keep_backup) })
    }

    #[pyo3(signature = (tag=None))]
    fn wake(&self, py: Python<'_>, tag: Option<CString>) -> PyResult<()> {
        call(py, || self.0.wake(tag.as_deref()))
    }

    #[pyo3(signature = (tag=None))]
    fn is_asleep(&self, py: Python<'_>, tag: Option<CString>) -> PyResult<bool> {
        call(py, || self.0.is_asleep(tag.as_deref()))
    }

    fn flush_trace(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.0.if_open(|pool| pool.flush_trace()))
    }
}

/// Sets this thread's tag, and returns the one that it had.
#[pyfunction]
pub fn swap_tag(py: Python<'_>, tag: Option<CString>) -> PyResult<Option<&'static str>> {
    let before = vmpool_c::current_tag().map(|name| name.text);
    call(py, || vmpool_c::set_tag(tag.as_deref())).map(|()| before)
}

/// Completes the trims that any pool has put off.
#[pyfunction]
pub fn complete_trims(py: Python<'_>) {
    py.detach(|| vmpool_c::vmpool_complete_trims());
}
