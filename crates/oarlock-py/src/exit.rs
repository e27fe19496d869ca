//! Closing communicators when the interpreter exits, which delivers what they have sent.

use std::process;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use pyo3::prelude::*;

struct Entry {
    /// A forked child inherits the list, but not the communicators.
    pid: u32,
    communicator: Weak<oarlock::Communicator>,
}

pub fn install(py: Python<'_>) -> PyResult<()> {
    // Exit functions run last to first, and `logging` must outlast this one.
    py.import("logging")?;
    py.import("atexit")?.call_method1("register", (wrap_pyfunction!(close_all, py)?,))?;
    Ok(())
}

pub fn close_at_exit(py: Python<'_>, communicator: &Arc<oarlock::Communicator>) {
    let mut entries = entries(py);
    entries.retain(|entry| entry.communicator.strong_count() > 0);
    entries.push(Entry { pid: process::id(), communicator: Arc::downgrade(communicator) });
}

#[pyfunction]
fn close_all(py: Python<'_>) -> PyResult<()> {
    let entries = std::mem::take(&mut *entries(py));
    py.detach(|| {
        let own = entries.iter().rev().filter(|entry| entry.pid == process::id());
        own.filter_map(|entry| entry.communicator.upgrade()).for_each(|open| open.close());
    });
    let left = crate::ps::leave_all(py);
    crate::log::close(py);
    left
}

/// Locked only under the GIL, so that a fork never copies it locked.
fn entries(_: Python<'_>) -> MutexGuard<'static, Vec<Entry>> {
    static ENTRIES: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
    ENTRIES.lock().unwrap_or_else(PoisonError::into_inner)
}
