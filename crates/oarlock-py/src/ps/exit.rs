//! Ending the clients that are still open when the interpreter exits.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use oarlock_ps::Client;
use oarlock_sys::fork::Generation;
use pyo3::prelude::*;

use crate::interrupt;

type Entry = (Generation, Weak<Client>);

pub fn leave_at_exit(py: Python<'_>, client: &Arc<Client>) {
    let mut entries = entries(py);
    entries.retain(|(_, client)| client.strong_count() > 0);
    entries.push((Generation::current(), Arc::downgrade(client)));
}

/// After an uncaught exception the clients are aborted, so that other workers name this one.
pub fn leave_all(py: Python<'_>) -> PyResult<()> {
    let sys = py.import("sys")?;
    // At a prompt, an exception does not end the program.
    let has_failed = sys.hasattr("last_value")? && !sys.hasattr("ps1")?;
    let entries = std::mem::take(&mut *entries(py));
    interrupt::in_core(py, || {
        let own = entries.iter().rev().filter(|(generation, _)| !generation.is_inherited());
        for client in own.filter_map(|(_, client)| client.upgrade()) {
            // `close` has logged the error that it returns.
            if has_failed { client.abort() } else { _ = client.close() }
        }
        Ok(())
    })
}

/// Locked only under the GIL, so that a fork never copies it locked.
fn entries(_: Python<'_>) -> MutexGuard<'static, Vec<Entry>> {
    static ENTRIES: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
    ENTRIES.lock().unwrap_or_else(PoisonError::into_inner)
}
