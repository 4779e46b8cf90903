//! `vmpool._extension`: the Python package's only way to the pool.
//!
//! It links vmpool's C interface in, and exports that interface's symbols. The PyTorch shim links
//! against this module, so PyTorch and Python share one pool for each device.

mod block;
mod cupy;
mod dlpack;
mod exit;
mod graph;
mod pool;
mod status;
mod vector;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Reads a size such as "8GiB", as the `vmpool` command does.
#[pyfunction]
fn parse_size(text: &str) -> PyResult<u64> {
    vmpool_settings::parse_size(text).map_err(PyValueError::new_err)
}

#[pymodule]
mod _extension {
    #[pymodule_export]
    #[allow(non_upper_case_globals, reason = "it is Python's name")]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    use crate::{
        block::Block,
        cupy::{CupyAllocator, retype::retype},
        graph::GraphMemory,
        parse_size,
        pool::{RawPool, complete_trims, swap_tag},
        status::Error,
        vector::RawVector,
    };
}
