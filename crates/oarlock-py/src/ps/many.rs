//! Pulls and pushes of many tables of one client, as one call.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::{PsTable, input};
use crate::interrupt::in_core;
use crate::table_call::TableCall;
use crate::work::Work;

type Tensor<'py> = Bound<'py, PyAny>;

/// Starts to pull each table's keys, and to make missing rows where its flag says so. The result
/// is one flat array of all tables' rows.
#[pyfunction]
pub fn start_pulls(
    py: Python<'_>,
    pulls: Vec<(Bound<'_, PsTable>, Tensor<'_>, bool)>,
) -> PyResult<Work> {
    let first = &pulls.first().ok_or_else(no_tables)?.0.get().0;
    let mut inputs = Vec::new();
    for (table, keys, creates_rows) in &pulls {
        inputs.push((table.get().sparse()?, input::keys(keys)?, *creates_rows));
    }
    let pulls = Vec::from_iter(inputs.iter().map(|(table, keys, flag)| (*table, &**keys, *flag)));
    let work = in_core(py, || oarlock_ps::start_pulls(&pulls))?;
    let len: usize = pulls.iter().map(|(table, keys, _)| keys.len() * table.dim()).sum();
    Ok(TableCall::pull(first, work, PyTuple::new(py, [len])?.unbind()).into())
}

/// Starts to push each table's keys and gradients, at a factor of its declared rate.
#[pyfunction]
pub fn start_steps(
    py: Python<'_>,
    steps: Vec<(Bound<'_, PsTable>, Tensor<'_>, Tensor<'_>, f64)>,
) -> PyResult<Work> {
    let first = &steps.first().ok_or_else(no_tables)?.0.get().0;
    let mut inputs = Vec::new();
    for (table, keys, grads, lr_factor) in &steps {
        let (keys, grads) = (input::keys(keys)?, input::floats("grads", grads)?);
        inputs.push((table.get().sparse()?, keys, grads, *lr_factor));
    }
    let steps = Vec::from_iter(inputs.iter().map(|it| (it.0, &*it.1, &*it.2, it.3)));
    Ok(TableCall::push(first, in_core(py, || oarlock_ps::start_steps(&steps))?).into())
}

fn no_tables() -> PyErr {
    PyValueError::new_err("the call needs at least one table")
}
