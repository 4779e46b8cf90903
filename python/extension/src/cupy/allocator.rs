//! The function that CuPy calls for each array.

use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::exceptions::{PyIndexError, PyMemoryError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use vmpool_c::vmpool_pool;

use super::memory::{Contents, MemoryClass};
use super::slow_path::SlowPath;
use super::usage::Usage;
use crate::block::{self, Block};
use crate::exit;
use crate::pool::RawPool;

/// Serves CuPy from the pool of its current device, in the order of its current stream.
#[pyclass(frozen, module = "vmpool._extension")]
pub struct CupyAllocator {
    // Never freed, since arrays go until the very end of the process.
    devices: &'static [Device],
    slow_path: &'static SlowPath,
    memory_class: &'static MemoryClass,
    // CuPy's own functions and class, looked up once.
    get_device: Py<PyAny>,
    get_current_stream: Py<PyAny>,
    memory_pointer: Py<PyAny>,
}

struct Device {
    pool: &'static vmpool_pool,
    /// Its number alone, ready to be the arguments of a call.
    number: Py<PyTuple>,
    usage: Usage,
    is_prepared: AtomicBool,
}

#[pymethods]
impl CupyAllocator {
    /// `cuda` is the module `cupy.cuda`, and `pools` are in device order.
    #[new]
    fn new(
        cuda: &Bound<'_, PyAny>,
        pools: Vec<Py<RawPool>>,
        slow_path: Py<PyAny>,
    ) -> PyResult<Self> {
        let device = |(number, pool): (usize, Py<RawPool>)| {
            let number = PyTuple::new(cuda.py(), [number])?.unbind();
            let usage = Usage::new(cuda.py())?;
            Ok(Device { pool: pool.get().0, number, usage, is_prepared: false.into() })
        };
        let devices = pools.into_iter().enumerate().map(device);
        Ok(Self {
            devices: devices.collect::<PyResult<Vec<_>>>()?.leak(),
            slow_path: Box::leak(Box::new(SlowPath::new(slow_path))),
            memory_class: MemoryClass::get(&cuda.getattr("BaseMemory")?)?,
            get_device: cuda.getattr("runtime")?.getattr("getDevice")?.unbind(),
            get_current_stream: cuda.getattr("get_current_stream")?.unbind(),
            memory_pointer: cuda.getattr("MemoryPointer")?.unbind(),
        })
    }

    /// Gives a `MemoryPointer` to `size` new bytes, as the `malloc` of CuPy's own pool does.
    fn malloc<'py>(&self, size: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        match self.slow_path.is_watching() {
            true => self.slow_path.call(size.py(), "watch_malloc", (size,)),
            false => self.take(size),
        }
    }

    /// As `malloc`, but never through the slow path.
    fn take<'py>(&self, size: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = size.py();
        let device = self.current_device(py)?;
        let stream = exit::call(self.get_current_stream.bind(py), device.number.bind(py))?;
        let handle = stream.getattr(intern!(py, "ptr"))?.extract()?;
        let number = device.number.bind(py).get_borrowed_item(0)?;

        let alloc = || {
            let bytes = block::bytes(size)?;
            let over = || PyMemoryError::new_err("CuPy's arrays would pass the limit set for them");
            let counted = device.usage.count(bytes).ok_or_else(over)?;
            let block = Block::new(device.pool, bytes, handle, &stream)?;
            Ok(Contents { block, counted, slow_path: self.slow_path })
        };
        let contents = alloc().or_else(|error| self.retry(error, alloc, &number, size))?;
        let memory = self.memory_class.wrap(contents, size, &number)?;
        exit::call(self.memory_pointer.bind(py), (memory, 0))
    }

    /// Sends each allocation and free through the slow path, or stops doing so.
    fn set_watching(&self, is_watching: bool) {
        self.slow_path.set_watching(is_watching);
    }

    /// The size of the arrays on `device`, each rounded up to 512 bytes.
    fn used_bytes(&self, device: usize) -> PyResult<usize> {
        Ok(self.device(device)?.usage.used())
    }

    /// Bounds `used_bytes`, unless `bytes` is zero.
    fn set_limit(&self, device: usize, bytes: usize) -> PyResult<()> {
        self.device(device).map(|device| device.usage.set_limit(bytes))
    }
}

impl CupyAllocator {
    fn device(&self, number: usize) -> PyResult<&'static Device> {
        let missing = || PyIndexError::new_err(format!("vmpool has no pool for device {number}"));
        self.devices.get(number).ok_or_else(missing)
    }

    fn current_device(&self, py: Python<'_>) -> PyResult<&'static Device> {
        let device = match self.devices {
            [only] => only,
            _ => self.device(exit::call(self.get_device.bind(py), ())?.extract()?)?,
        };
        // Two threads may both come here, which does no harm.
        if !device.is_prepared.load(Ordering::Acquire) {
            self.slow_path.call(py, "prepare_device", device.number.bind(py))?;
            device.is_prepared.store(true, Ordering::Release);
        }
        Ok(device)
    }

    /// After running out of memory, frees garbage and deleted graphs and tries once more.
    #[cold]
    fn retry(
        &self,
        error: PyErr,
        alloc: impl FnOnce() -> PyResult<Contents>,
        device: &Bound<'_, PyAny>,
        size: &Bound<'_, PyAny>,
    ) -> PyResult<Contents> {
        let py = size.py();
        let is_shortage = |error: &PyErr| error.is_instance_of::<PyMemoryError>(py);
        if !is_shortage(&error) {
            return Err(error);
        }
        self.slow_path.call(py, "make_room", (device,))?;
        match alloc() {
            Err(cause) if is_shortage(&cause) => {
                let exception = self.slow_path.call(py, "out_of_memory", (device, size))?;
                let error = PyErr::from_value(exception);
                error.set_cause(py, Some(cause));
                Err(error)
            }
            outcome => outcome,
        }
    }
}
