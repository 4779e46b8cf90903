//! Sets an attribute through its descriptor, which spares each call the search by name.

use std::ffi::c_void;
use std::mem;

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;

/// A writable attribute that a class defines for its instances.
pub struct Field {
    descriptor: Py<PyAny>,
    set: ffi::descrsetfunc,
}

impl Field {
    pub fn of(class: &Bound<'_, PyAny>, name: &str) -> PyResult<Self> {
        let descriptor = class.getattr(name)?;
        // SAFETY: the argument is a type, and this slot of it is null or such a function.
        let set = unsafe {
            let slot = ffi::PyType_GetSlot(descriptor.get_type_ptr(), ffi::Py_tp_descr_set);
            mem::transmute::<*mut c_void, Option<ffi::descrsetfunc>>(slot)
        };
        let set = set.ok_or_else(|| PyTypeError::new_err(format!("cannot set {class}.{name}")))?;
        Ok(Self { descriptor: descriptor.unbind(), set })
    }

    #[inline]
    pub fn set(&self, instance: &Bound<'_, PyAny>, value: &Bound<'_, PyAny>) -> PyResult<()> {
        // SAFETY: all three are live, and a descriptor checks the types of the other two.
        match unsafe { (self.set)(self.descriptor.as_ptr(), instance.as_ptr(), value.as_ptr()) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(instance.py())),
        }
    }
}
