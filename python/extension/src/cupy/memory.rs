//! A subclass of CuPy's `BaseMemory` with a [`Block`] inside.
//!
//! An `UnownedMemory` that points to a block would do, but a second object for each array makes the
//! pool slower than CuPy's own. PyO3 cannot extend a class that is found at run time, so this one
//! is made with Python's C interface. It does not depend on how the base lays out its fields.

use std::ffi::c_int;
use std::ptr;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyType};

use super::field::Field;
use super::slow_path::SlowPath;
use super::usage::Counted;
use crate::block::Block;
use crate::exit;

static CLASS: PyOnceLock<MemoryClass> = PyOnceLock::new();

pub struct MemoryClass {
    class: Py<PyType>,
    /// Where an instance has its [`Tail`].
    offset: usize,
    ptr: Field,
    size: Field,
    device_id: Field,
}

/// What an instance has after the fields of its base. Python fills a new one with zeros.
#[repr(u8)]
enum Tail {
    Empty = 0,
    Full(Contents),
}

pub struct Contents {
    pub block: Block,
    pub counted: Counted,
    pub slow_path: &'static SlowPath,
}

impl MemoryClass {
    /// The process's one such class, which the first call derives from `base`.
    pub fn get(base: &Bound<'_, PyAny>) -> PyResult<&'static Self> {
        CLASS.get_or_try_init(base.py(), || Self::derive(base))
    }

    fn derive(base: &Bound<'_, PyAny>) -> PyResult<Self> {
        let base_size: usize = base.getattr("__basicsize__")?.extract()?;
        let offset = base_size.next_multiple_of(align_of::<Tail>());
        let mut slots = [
            ffi::PyType_Slot { slot: ffi::Py_tp_finalize, pfunc: finalize as *mut _ },
            ffi::PyType_Slot::default(),
        ];
        let mut spec = ffi::PyType_Spec {
            name: c"vmpool._extension.Memory".as_ptr(),
            basicsize: c_int::try_from(offset + size_of::<Tail>())?,
            itemsize: 0,
            flags: ffi::Py_TPFLAGS_DEFAULT as _,
            slots: slots.as_mut_ptr(),
        };
        // SAFETY: the name is static, the slots end with an empty one, and the result is a new
        // reference or null.
        let class = unsafe {
            let class = ffi::PyType_FromSpecWithBases(&mut spec, base.as_ptr());
            Bound::from_owned_ptr_or_err(base.py(), class)
        }?;
        // As on the memory of CuPy's own pool.
        class.setattr("identity", "Memory")?;
        class.setattr("free", class.getattr("__del__")?)?;
        Ok(Self {
            class: class.cast_into()?.unbind(),
            offset,
            ptr: Field::of(base, "ptr")?,
            size: Field::of(base, "size")?,
            device_id: Field::of(base, "device_id")?,
        })
    }

    /// An instance that describes the block to CuPy, and frees it when it goes.
    pub fn wrap<'py>(
        &self,
        contents: Contents,
        size: &Bound<'py, PyAny>,
        device: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = size.py();
        let memory = exit::create(self.class.bind(py))?;
        self.ptr.set(&memory, contents.block.address().into_pyobject(py)?.as_any())?;
        self.size.set(&memory, size)?;
        self.device_id.set(&memory, device)?;
        // SAFETY: this is a new instance of the class, which has room for a tail.
        unsafe { self.tail(memory.as_ptr()).write(Tail::Full(contents)) };
        Ok(memory)
    }

    fn tail(&self, instance: *mut ffi::PyObject) -> *mut Tail {
        instance.wrapping_byte_add(self.offset).cast()
    }
}

/// # Safety
/// Python calls it, with an instance of [`CLASS`] that is about to go.
unsafe extern "C" fn finalize(instance: *mut ffi::PyObject) {
    // SAFETY: Python runs finalizers on an attached thread.
    let py = unsafe { Python::assume_attached() };
    let Some(class) = CLASS.get(py) else { return };
    // SAFETY: the tail is all zeros, which is `Empty`, or else was written by `wrap`.
    let tail = unsafe { ptr::replace(class.tail(instance), Tail::Empty) };
    match tail {
        Tail::Empty => {}
        Tail::Full(contents) if contents.slow_path.is_watching() => {
            // SAFETY: an object is whole while its finalizer runs.
            let memory = unsafe { Borrowed::from_ptr(py, instance) };
            free_watched(contents, &memory);
        }
        Tail::Full(contents) => contents.block.free(py),
    }
}

/// Gives the block to the slow path, in a list that holds the only reference to it.
#[cold]
fn free_watched(Contents { block, counted, slow_path }: Contents, memory: &Bound<'_, PyAny>) {
    let bytes = counted.bytes();
    drop(counted);
    // Once Python is exiting this runs nothing, and the block is simply dropped.
    Python::try_attach(|py| {
        let in_flight = PyErr::take(py);
        let outcome = PyList::new(py, [block])
            .and_then(|holder| slow_path.call(py, "watch_free", (memory, bytes, holder)));
        if let Err(error) = outcome {
            error.write_unraisable(py, None);
        }
        if let Some(error) = in_flight {
            error.restore(py);
        }
    });
}
