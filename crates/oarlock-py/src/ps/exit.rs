//! Ending the clients that are still open when the interpreter exits.

use std::sync::Arc;

use oarlock_ps::Client;
use pyo3::prelude::*;

use crate::exit::Opened;
use crate::interrupt;

static CLIENTS: Opened<Client> = Opened::new();

pub fn leave_at_exit(py: Python<'_>, client: &Arc<Client>) {
    CLIENTS.add(py, client);
}

/// After an uncaught exception the clients are aborted, so that other workers name this one.
pub fn leave_all(py: Python<'_>) -> PyResult<()> {
    let sys = py.import("sys")?;
    // At a prompt, an exception does not end the program.
    let has_failed = sys.hasattr("last_value")? && !sys.hasattr("ps1")?;
    let clients = CLIENTS.take(py);
    interrupt::in_core(py, || {
        for client in clients {
            // `close` has logged the error that it returns.
            if has_failed { client.abort() } else { _ = client.close() }
        }
        Ok(())
    })
}
