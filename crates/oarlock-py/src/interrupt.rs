//! Waiting in the core without the GIL, and the exceptions that end such a wait.

use std::cell::Cell;

use pyo3::marker::Ungil;
use pyo3::prelude::*;

use crate::error;

thread_local! {
    /// An exception from Python code that the core ran, kept until the core returns.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs `body` with the GIL released. An exception that interrupted it wins over its result.
#[inline]
pub fn in_core<T>(py: Python<'_>, body: impl Ungil + FnOnce() -> oarlock::Result<T>) -> PyResult<T>
where
    oarlock::Result<T>: Ungil,
{
    let result = py.detach(body);
    match RAISED.take() {
        Some(exception) => Err(exception),
        None => result.map_err(|error| error::to_python(py, &error)),
    }
}

/// Makes the [`in_core`] that this thread is in raise `exception`.
pub fn raise_on_return(exception: PyErr) {
    RAISED.set(Some(exception));
}

/// Makes a function that runs Python's signal handlers, and tells whether one raised.
pub fn signal_check(py: Python<'_>) -> PyResult<impl Fn() -> bool + Send + Sync + use<>> {
    let main_thread: std::ffi::c_ulong =
        py.import("threading")?.call_method0("main_thread")?.getattr("ident")?.extract()?;
    Ok(move || {
        // Only the main thread runs handlers. Any other could hang on the GIL at exit.
        // SAFETY: this needs neither the GIL nor an interpreter.
        let this_thread = unsafe { pyo3::ffi::PyThread_get_thread_ident() };
        this_thread == main_thread
            && Python::try_attach(|py| py.check_signals().map_err(raise_on_return).is_err())
                .unwrap_or(false)
    })
}
