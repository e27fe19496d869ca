//! Functions on keys and rows that need no server.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::marker::Ungil;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyString, PyTuple};

use super::input;
use crate::array;

/// Work on fewer values takes less time than getting the GIL back may.
const DETACH_VALUES_MIN: usize = 1 << 14;

/// Returns each key once, in the order first seen, and the index among those of each of `keys`.
#[pyfunction]
pub fn distinct_keys(keys: &Bound<'_, PyAny>) -> PyResult<(Py<PyAny>, Py<PyAny>)> {
    let (py, keys) = (keys.py(), input::keys(keys)?);
    check_count(keys.len())?;
    let (distinct, indexes) = detach_if_large(py, keys.len(), || oarlock_ps::distinct_keys(&keys));
    Ok((array::of_keys(py, distinct)?, array::of_integers(py, indexes)?))
}

/// Returns each key of the parts once, in the order first seen, and the sum of its rows.
#[pyfunction]
pub fn sum_rows(
    py: Python<'_>,
    parts: Vec<(Bound<'_, PyAny>, Bound<'_, PyAny>)>,
    dim: usize,
) -> PyResult<(Py<PyAny>, Py<PyAny>)> {
    if dim == 0 {
        return Err(PyValueError::new_err("dim is 0, but must be 1 or more"));
    }
    let mut inputs = Vec::new();
    for (keys, rows) in &parts {
        let (keys, rows) = (input::keys(keys)?, input::floats("rows", rows)?);
        let (count, values) = (keys.len(), rows.len());
        if count.checked_mul(dim) != Some(values) {
            return Err(PyValueError::new_err(format!(
                "{count} keys need {count} rows of {dim} values, not {values} values"
            )));
        }
        inputs.push((keys, rows));
    }
    let batches = Vec::from_iter(inputs.iter().map(|(keys, rows)| (&**keys, &**rows)));
    let count = batches.iter().map(|(keys, _)| keys.len()).sum();
    check_count(count)?;
    let (keys, rows) = detach_if_large(py, count * dim, || oarlock_ps::sum_rows(&batches, dim));
    let shape = PyTuple::new(py, [keys.len(), dim])?;
    Ok((array::of_keys(py, keys)?, array::of_floats(rows, &shape)?))
}

/// Returns whether each tensor is free of NaN and infinity.
#[pyfunction]
pub fn are_finite(py: Python<'_>, tensors: Vec<Bound<'_, PyAny>>) -> PyResult<Vec<bool>> {
    let inputs: Vec<_> =
        tensors.iter().map(|it| input::floats("rows", it)).collect::<PyResult<_>>()?;
    // A loop with no early exit can be vectorized.
    let is_finite = |values: &[f32]| {
        oarlock_sys::cpu::vectorized(
            #[inline(always)]
            || values.iter().fold(true, |all, it| all & it.is_finite()),
        )
    };
    let count = inputs.iter().map(|it| it.len()).sum();
    Ok(detach_if_large(py, count, || inputs.iter().map(|it| is_finite(it)).collect()))
}

/// Returns the key of each str or bytes, as int64.
#[pyfunction]
pub fn hash_keys(strings: &Bound<'_, PyList>) -> PyResult<Py<PyAny>> {
    let mut keys = Vec::with_capacity(strings.len());
    for string in strings {
        let bytes = if let Ok(string) = string.cast::<PyString>() {
            string.to_str()?.as_bytes()
        } else if let Ok(bytes) = string.cast::<PyBytes>() {
            bytes.as_bytes()
        } else {
            return Err(PyTypeError::new_err("only str and bytes can be hashed"));
        };
        keys.push(oarlock_ps::hash_key(bytes) as i64);
    }
    array::of_integers(strings.py(), keys)
}

pub fn check_count(count: usize) -> PyResult<()> {
    let too_many = |_| PyValueError::new_err(format!("{count} keys are too many: split them"));
    u32::try_from(count).map(drop).map_err(too_many)
}

fn detach_if_large<T: Ungil>(py: Python<'_>, values: usize, work: impl Ungil + FnOnce() -> T) -> T {
    if values < DETACH_VALUES_MIN { work() } else { py.detach(work) }
}
