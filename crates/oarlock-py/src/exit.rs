//! Closing communicators when the interpreter exits, which delivers what they have sent.

use std::process;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use pyo3::prelude::*;

static COMMUNICATORS: Opened<oarlock::Communicator> = Opened::new();

/// What this process has opened, each with its id: a forked child inherits the list, but not those.
pub struct Opened<T>(Mutex<Vec<(u32, Weak<T>)>>);

impl<T> Opened<T> {
    pub const fn new() -> Opened<T> {
        Opened(Mutex::new(Vec::new()))
    }

    pub fn add(&self, py: Python<'_>, opened: &Arc<T>) {
        let mut entries = self.entries(py);
        entries.retain(|(_, it)| it.strong_count() > 0);
        entries.push((process::id(), Arc::downgrade(opened)));
    }

    /// Those that are still open, last first. Iterate without the GIL, since an item may be the last
    /// reference.
    pub fn take(&self, py: Python<'_>) -> impl Iterator<Item = Arc<T>> + use<T> {
        let entries = std::mem::take(&mut *self.entries(py));
        let own = entries.into_iter().rev().filter(|(pid, _)| *pid == process::id());
        own.filter_map(|(_, it)| it.upgrade())
    }

    /// Locked only under the GIL, so that a fork never copies it locked.
    fn entries(&self, _: Python<'_>) -> MutexGuard<'_, Vec<(u32, Weak<T>)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn install(py: Python<'_>) -> PyResult<()> {
    // Exit functions run last to first, and `logging` must outlast this one.
    py.import("logging")?;
    py.import("atexit")?.call_method1("register", (wrap_pyfunction!(close_all, py)?,))?;
    Ok(())
}

pub fn close_at_exit(py: Python<'_>, communicator: &Arc<oarlock::Communicator>) {
    COMMUNICATORS.add(py, communicator);
}

#[pyfunction]
fn close_all(py: Python<'_>) -> PyResult<()> {
    let communicators = COMMUNICATORS.take(py);
    py.detach(|| communicators.for_each(|open| open.close()));
    let left = crate::ps::leave_all(py);
    crate::log::close(py);
    left
}
