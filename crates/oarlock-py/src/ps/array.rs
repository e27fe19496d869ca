//! The core's vectors as NumPy arrays, with no copy.

use std::ffi::c_int;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

/// A vector that lends its bytes through the buffer protocol.
#[pyclass(frozen, module = "oarlock._native")]
struct OwnedBytes {
    /// The address of the vector's elements, which only Python touches from now on.
    start: usize,
    len: usize,
    _vector: Box<dyn Send + Sync>,
}

#[pymethods]
impl OwnedBytes {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let start = std::ptr::with_exposed_provenance_mut(this.get().start);
        let len = this.get().len as isize;
        // SAFETY: Python passes a view to fill, and the view keeps `this`, and so the bytes, alive.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

pub fn of_floats(values: Vec<f32>, shape: &Bound<'_, PyTuple>) -> PyResult<Py<PyAny>> {
    static FLOAT32: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    array(values, shape, FLOAT32.import(shape.py(), "numpy", "float32")?)
}

pub fn of_keys(py: Python<'_>, keys: Vec<u64>) -> PyResult<Py<PyAny>> {
    static UINT64: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let shape = PyTuple::new(py, [keys.len()])?;
    array(keys, &shape, UINT64.import(py, "numpy", "uint64")?)
}

fn array<T: Send + Sync + 'static>(
    mut values: Vec<T>,
    shape: &Bound<'_, PyTuple>,
    dtype: &Bound<'_, PyAny>,
) -> PyResult<Py<PyAny>> {
    static NDARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let len = size_of_val(values.as_slice());
    let start = values.as_mut_ptr().expose_provenance();
    let bytes = OwnedBytes { start, len, _vector: Box::new(values) };
    Ok(NDARRAY.import(shape.py(), "numpy", "ndarray")?.call1((shape, dtype, bytes))?.unbind())
}
