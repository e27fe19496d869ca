//! Connecting, and the calls that are not about one table.

use std::sync::Arc;
use std::time::Duration;

use oarlock_ps::{Builder, Client, Others, Table};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use super::input;
use super::table::{PsTable, out_of_range};
use crate::argument::{self, Optional, duration, named};
use crate::client_handle::ClientHandle;
use crate::{exit, init, interrupt};

/// What `oarlock.ps.Client` calls.
#[pyclass(frozen, module = "oarlock._native")]
pub struct PsClient(ClientHandle<()>);

#[pymethods]
impl PsClient {
    #[new]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    fn connect(
        py: Python<'_>,
        servers: Option<Vec<String>>,
        worker: Option<usize>,
        #[pyo3(from_py_with = argument::seconds)] timeout: Option<f64>,
        #[pyo3(from_py_with = argument::seconds)] peer_timeout: Option<f64>,
        transport: Option<&str>,
        secret: Option<&str>,
        #[pyo3(from_py_with = argument::encrypt)] encrypt: Option<bool>,
    ) -> PyResult<PsClient> {
        let builder = Client::builder()
            .interrupt_check(interrupt::signal_check(py, Duration::ZERO)?)
            .maybe(Builder::servers, servers)
            .maybe(Builder::worker, worker)
            .maybe(Builder::timeout, timeout.map(|it| duration("timeout", it)).transpose()?)
            .maybe(
                Builder::peer_timeout,
                peer_timeout.map(|it| duration("peer_timeout", it)).transpose()?,
            )
            .maybe(Builder::transport, transport.map(named).transpose()?)
            .maybe(Builder::secret, secret)
            .maybe(Builder::encrypt, encrypt);
        let client = Arc::new(init::open(py, || builder.connect())?);
        exit::CLIENTS.add(py, &client);
        Ok(PsClient(ClientHandle::new(client)))
    }

    fn worker(&self) -> Option<usize> {
        self.0.client().worker()
    }

    fn addresses(&self) -> Vec<String> {
        self.0.client().addresses().to_vec()
    }

    fn servers_id(&self) -> u64 {
        self.0.client().servers_id()
    }

    fn is_open(&self) -> bool {
        self.0.client().is_open()
    }

    fn transports(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.call(py, |client| Ok(client.transports().iter().map(ToString::to_string).collect()))
    }

    fn declare(
        &self,
        py: Python<'_>,
        name: &str,
        definition: &str,
        initial: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<PsTable> {
        let definition = serde_json::from_str(definition).map_err(out_of_range)?;
        let initial = initial.map(|initial| input::floats("initial", initial)).transpose()?;
        let initial = initial.as_deref();
        let table = self.call(py, |client| match initial {
            Some(initial) => client.dense_table(name, definition, initial).map(Table::Dense),
            None => client.sparse_table(name, definition).map(Table::Sparse),
        })?;
        Ok(PsTable(self.0.with_value(table)))
    }

    fn table(&self, py: Python<'_>, name: &str) -> PyResult<PsTable> {
        Ok(PsTable(self.0.with_value(self.call(py, |client| client.table(name))?)))
    }

    fn tables(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.call(py, Client::tables)
    }

    fn drop_table(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        self.call(py, |client| client.drop_table(name))
    }

    fn save(&self, py: Python<'_>, name: &str, meta: PyBackedBytes) -> PyResult<()> {
        self.call_on_helper_thread(py, |client| client.save(name, &meta))
    }

    /// `keeps_others` is `None` to refuse them.
    fn load(&self, py: Python<'_>, name: &str, keeps_others: Option<bool>) -> PyResult<Vec<u8>> {
        let others = match keeps_others {
            None => Others::Refuse,
            Some(true) => Others::Keep,
            Some(false) => Others::Drop,
        };
        self.call_on_helper_thread(py, |client| client.load_with(name, others))
    }

    fn load_tables(&self, py: Python<'_>, name: &str, tables: Vec<String>) -> PyResult<Vec<u8>> {
        let tables = Vec::from_iter(tables.iter().map(String::as_str));
        self.call_on_helper_thread(py, |client| client.load_tables(name, &tables))
    }

    fn checkpoints(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.call(py, Client::checkpoints)
    }

    fn delete_checkpoint(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        self.call(py, |client| client.delete_checkpoint(name))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let client = self.0.client();
        interrupt::on_helper_thread(py, || client.close())
    }

    fn abort(&self, py: Python<'_>) {
        py.detach(|| self.0.client().abort());
    }
}

impl PsClient {
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl Send + FnOnce(&Client) -> oarlock_ps::Result<T>,
    ) -> PyResult<T> {
        self.0.refuse_if_inherited(py)?;
        interrupt::in_core(py, || call(self.0.client()))
    }

    /// For a call that blocks the client's other calls, one of which a signal handler may be making.
    fn call_on_helper_thread<T: Send>(
        &self,
        py: Python<'_>,
        call: impl Sync + Fn(&Client) -> oarlock_ps::Result<T>,
    ) -> PyResult<T> {
        self.0.refuse_if_inherited(py)?;
        let client = self.0.client();
        interrupt::on_helper_thread(py, || call(client))
    }
}
