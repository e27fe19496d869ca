//! Pulls and pushes of many tables of one client, as one call.

use oarlock_ps::{Result, SparseTable};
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
) -> PyResult<Pipeline> {
    let first = &pulls.first().ok_or_else(no_tables)?.0.get().0;
    let mut inputs = Vec::new();
    for (table, keys, creates_rows) in &pulls {
        inputs.push((table.get().sparse()?, input::keys(keys)?, *creates_rows));
    }
    let pulls = Vec::from_iter(inputs.iter().map(|(table, keys, flag)| (*table, &**keys, *flag)));
    let works = in_core(py, || start_each_pull(&pulls))?;
    let calls = pulls.iter().zip(works).map(|((table, keys, _), work)| {
        let shape = PyTuple::new(py, [keys.len() * table.dim()])?;
        Ok(TableCall::pull(first, work, shape.unbind()).into())
    });
    Ok(Pipeline { works: calls.collect::<PyResult<_>>()?, has_rows: true })
}

/// Starts to push each table's keys and gradients, at a factor of its declared rate.
#[pyfunction]
pub fn start_steps(
    py: Python<'_>,
    steps: Vec<(Bound<'_, PsTable>, Tensor<'_>, Tensor<'_>, f64)>,
) -> PyResult<Pipeline> {
    let first = &steps.first().ok_or_else(no_tables)?.0.get().0;
    let mut inputs = Vec::new();
    for (table, keys, grads, lr_factor) in &steps {
        let (keys, grads) = (input::keys(keys)?, input::floats("grads", grads)?);
        inputs.push((table.get().sparse()?, keys, grads, *lr_factor));
    }
    let steps = Vec::from_iter(inputs.iter().map(|it| (it.0, &*it.1, &*it.2, it.3)));
    let works = in_core(py, || start_each_step(&steps))?;
    let works = Vec::from_iter(works.into_iter().map(|it| TableCall::push(first, it).into()));
    Ok(Pipeline { works, has_rows: false })
}

fn no_tables() -> PyErr {
    PyValueError::new_err("the call needs at least one table")
}

fn start_each_pull(
    pulls: &[(&SparseTable, &[u64], bool)],
) -> Result<Vec<oarlock_ps::Work<Vec<f32>>>> {
    let start = |&(table, keys, creates_rows): &(&SparseTable, _, bool)| match creates_rows {
        true => table.start_pull(keys),
        false => table.start_pull_read_only(keys),
    };
    pulls.iter().map(start).collect()
}

fn start_each_step(
    steps: &[(&SparseTable, &[u64], &[f32], f64)],
) -> Result<Vec<oarlock_ps::Work<()>>> {
    steps
        .iter()
        .map(|&(table, keys, grads, factor)| table.start_step(keys, grads, factor))
        .collect()
}

/// A call for each table, all of them under way at once.
#[pyclass(frozen, module = "oarlock._native")]
pub struct Pipeline {
    works: Vec<Work>,
    has_rows: bool,
}

#[pymethods]
impl Pipeline {
    /// Waits for all, and raises the first error.
    fn wait(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let mut results = Vec::new();
        for work in &self.works {
            match work.finish(py, None) {
                Err(error) if !error.is_instance_of::<pyo3::exceptions::PyException>(py) => {
                    return Err(error);
                }
                result => results.push(result),
            }
        }
        let results = results.into_iter().collect::<PyResult<Vec<_>>>()?;
        if !self.has_rows {
            return Ok(py.None());
        }
        Ok(crate::modules::get(py, "numpy", "concatenate")?.call1((results,))?.unbind())
    }
}
