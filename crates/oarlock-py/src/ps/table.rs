//! The calls on a table. Python has checked the tensors' shapes.

use std::sync::Mutex;

use oarlock_base::lock;
use oarlock_ps::{DenseTable, Scan, SparseTable, Table};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::input;
use crate::array;
use crate::client_handle::ClientHandle;
use crate::interrupt::{in_core, to_python};
use crate::table_call::TableCall;
use crate::work::Work;

/// What `oarlock.ps.SparseTable` and `DenseTable` call.
#[pyclass(frozen, module = "oarlock._native")]
pub struct PsTable(pub ClientHandle<Table>);

/// Evaluates a call that both kinds of table have.
macro_rules! on_either {
    ($this:ident, $table:ident => $call:expr) => {
        match &*$this.0 {
            Table::Sparse($table) => $call,
            Table::Dense($table) => $call,
            _ => unreachable!("the binding is built with its core, and knows all its tables"),
        }
    };
}

#[pymethods]
impl PsTable {
    fn name(&self) -> &str {
        on_either!(self, table => table.name())
    }

    fn definition(&self) -> PyResult<String> {
        serde_json::to_string(on_either!(self, table => table.definition())).map_err(out_of_range)
    }

    fn id(&self, py: Python<'_>) -> PyResult<u64> {
        in_core(py, || on_either!(self, table => table.id()))
    }

    fn mode(&self, py: Python<'_>) -> PyResult<String> {
        let mode = in_core(py, || on_either!(self, table => table.mode()))?;
        serde_json::to_string(&mode).map_err(out_of_range)
    }

    /// It keeps the GIL, since it waits for nothing.
    fn last_mode(&self, py: Python<'_>) -> PyResult<String> {
        let mode = on_either!(self, table => table.last_mode());
        serde_json::to_string(&mode.map_err(|it| to_python(py, &it))?).map_err(out_of_range)
    }

    fn lr(&self, py: Python<'_>) -> PyResult<f64> {
        in_core(py, || on_either!(self, table => table.lr()))
    }

    fn set_lr(&self, py: Python<'_>, lr: f64) -> PyResult<()> {
        in_core(py, || on_either!(self, table => table.set_lr(lr)))
    }

    fn set_mode(&self, py: Python<'_>, mode: &str) -> PyResult<()> {
        let mode = serde_json::from_str(mode).map_err(out_of_range)?;
        in_core(py, || on_either!(self, table => table.set_mode(mode)))
    }

    fn steps(&self, py: Python<'_>) -> PyResult<u64> {
        in_core(py, || on_either!(self, table => table.steps()))
    }

    fn pull_rows(
        &self,
        keys: &Bound<'_, PyAny>,
        shape: Bound<'_, PyTuple>,
        read_only: bool,
        wait: bool,
    ) -> PyResult<Py<PyAny>> {
        let py = keys.py();
        let (table, keys) = (self.sparse()?, input::keys(keys)?);
        if wait {
            let pull = if read_only { SparseTable::pull_read_only } else { SparseTable::pull };
            return array::of_floats(in_core(py, || pull(table, &keys))?, &shape);
        }
        let start =
            if read_only { SparseTable::start_pull_read_only } else { SparseTable::start_pull };
        let work = in_core(py, || start(table, &keys))?;
        Work::from(TableCall::pull(&self.0, work, shape.unbind())).into_py_any(py)
    }

    fn push_rows(
        &self,
        keys: &Bound<'_, PyAny>,
        grads: &Bound<'_, PyAny>,
        wait: bool,
    ) -> PyResult<Option<Work>> {
        let (py, table) = (keys.py(), self.sparse()?);
        let (keys, grads) = (input::keys(keys)?, input::floats("grads", grads)?);
        if wait {
            return in_core(py, || table.push(&keys, &grads)).map(|()| None);
        }
        let work = in_core(py, || table.start_push(&keys, &grads))?;
        Ok(Some(TableCall::push(&self.0, work).into()))
    }

    fn start_step(
        &self,
        keys: &Bound<'_, PyAny>,
        grads: &Bound<'_, PyAny>,
        lr_factor: f64,
    ) -> PyResult<Work> {
        let (py, table) = (keys.py(), self.sparse()?);
        let (keys, grads) = (input::keys(keys)?, input::floats("grads", grads)?);
        let work = in_core(py, || table.start_step(&keys, &grads, lr_factor))?;
        Ok(TableCall::push(&self.0, work).into())
    }

    fn contains(&self, keys: &Bound<'_, PyAny>, shape: Bound<'_, PyTuple>) -> PyResult<Py<PyAny>> {
        let (table, keys) = (self.sparse()?, input::keys(keys)?);
        array::of_bools(in_core(shape.py(), || table.contains(&keys))?, &shape)
    }

    fn assign_rows(&self, keys: &Bound<'_, PyAny>, rows: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, table) = (keys.py(), self.sparse()?);
        let (keys, rows) = (input::keys(keys)?, input::floats("rows", rows)?);
        in_core(py, || table.assign(&keys, &rows))
    }

    fn remove(&self, py: Python<'_>, keys: &Bound<'_, PyAny>) -> PyResult<()> {
        let (table, keys) = (self.sparse()?, input::keys(keys)?);
        in_core(py, || table.remove(&keys))
    }

    fn scan(&self) -> PyResult<Batches> {
        let table = self.sparse()?;
        let scan = Mutex::new(table.scan());
        Ok(Batches { scan: self.0.with_value(scan), dim: table.dim() })
    }

    fn rows(&self, py: Python<'_>) -> PyResult<u64> {
        let table = self.sparse()?;
        in_core(py, || table.len())
    }

    fn rows_by_server(&self, py: Python<'_>) -> PyResult<Vec<u64>> {
        let table = self.sparse()?;
        in_core(py, || table.rows_by_server())
    }

    fn pull(&self, py: Python<'_>, shape: Bound<'_, PyTuple>, wait: bool) -> PyResult<Py<PyAny>> {
        let table = self.dense()?;
        if wait {
            return array::of_floats(in_core(py, || table.pull())?, &shape);
        }
        let work = in_core(py, || table.start_pull())?;
        Work::from(TableCall::pull(&self.0, work, shape.unbind())).into_py_any(py)
    }

    fn push(&self, py: Python<'_>, grad: &Bound<'_, PyAny>, wait: bool) -> PyResult<Option<Work>> {
        let (table, grad) = (self.dense()?, input::floats("grad", grad)?);
        if wait {
            return in_core(py, || table.push(&grad)).map(|()| None);
        }
        let work = in_core(py, || table.start_push(&grad))?;
        Ok(Some(TableCall::push(&self.0, work).into()))
    }

    fn assign(&self, py: Python<'_>, values: &Bound<'_, PyAny>) -> PyResult<()> {
        let (table, values) = (self.dense()?, input::floats("values", values)?);
        in_core(py, || table.assign(&values))
    }
}

impl PsTable {
    pub fn sparse(&self) -> PyResult<&SparseTable> {
        match &*self.0 {
            Table::Sparse(table) => Ok(table),
            _ => Err(PyTypeError::new_err("this call needs a sparse table")),
        }
    }

    fn dense(&self) -> PyResult<&DenseTable> {
        match &*self.0 {
            Table::Dense(table) => Ok(table),
            _ => Err(PyTypeError::new_err("this call needs a dense table")),
        }
    }
}

/// An iterator over a sparse table's keys and rows.
#[pyclass(frozen, module = "oarlock._native")]
struct Batches {
    scan: ClientHandle<Mutex<Scan>>,
    dim: usize,
}

#[pymethods]
impl Batches {
    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<(Py<PyAny>, Py<PyAny>)>> {
        self.scan.refuse_if_inherited(py)?;
        let next = || lock(&self.scan).next().transpose();
        let Some((keys, rows)) = in_core(py, next)? else { return Ok(None) };
        let shape = PyTuple::new(py, [keys.len(), self.dim])?;
        Ok(Some((array::of_keys(py, keys)?, array::of_floats(rows, &shape)?)))
    }
}

/// Python has checked a definition's types, so only a number can be too large for its field.
pub fn out_of_range(error: serde_json::Error) -> PyErr {
    let text = error.to_string();
    let cause = text.split(" at line ").next().unwrap_or_default();
    PyValueError::new_err(format!("a table's setting is out of range: {cause}"))
}
