//! Changes an object's class where Python will not: away from one that is written in C.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyType;

/// Makes `object` an instance of `class`, whose base it is an instance of. Neither class may add a
/// field to that base.
#[pyfunction]
pub fn retype(object: &Bound<'_, PyAny>, class: Bound<'_, PyType>) -> PyResult<()> {
    const HAS_COLLECTOR: u64 = 1 << 14;
    let layout = |class: &Bound<'_, PyAny>| {
        let sizes = ["__basicsize__", "__itemsize__", "__dictoffset__", "__weakrefoffset__"];
        let sizes = sizes.into_iter().map(|name| class.getattr(name)?.extract::<isize>());
        let flags: u64 = class.getattr("__flags__")?.extract()?;
        PyResult::Ok((sizes.collect::<PyResult<Vec<_>>>()?, flags & HAS_COLLECTOR))
    };
    let (old, base) = (object.get_type(), class.getattr("__base__")?);
    let wanted = layout(&base)?;
    if !old.is_subclass(&base)? || layout(&old)? != wanted || layout(&class)? != wanted {
        return Err(PyTypeError::new_err(format!("{old} and {class} differ in layout")));
    }
    // SAFETY: both classes lay an instance out as their common base does. The object gets our
    // reference to the new one, and any that it had to the old one is leaked.
    unsafe { (*object.as_ptr()).ob_type = class.into_ptr().cast() };
    Ok(())
}
