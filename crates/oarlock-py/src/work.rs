//! The `Work` class, and the last step of a started call: unpacking its strided outputs.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use oarlock::raw::Pending;
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;

use crate::operands::Memory;
use crate::{argument, interrupt};

/// A call that is under way. Dropping it cancels nothing, and its tensors stay alive.
#[pyclass(frozen, weakref, module = "oarlock")]
pub struct Work {
    call: Arc<Started>,
    has_sender: bool,
}

struct Started {
    pending: Pending,
    memory: Arc<Memory>,
    unpacked: Once,
}

impl Work {
    pub fn new(py: Python<'_>, pending: Pending, memory: Arc<Memory>, has_sender: bool) -> Work {
        let call = Arc::new(Started { pending, memory, unpacked: Once::new() });
        if call.memory.has_packed_outputs() {
            unsettled(py).push(Arc::clone(&call));
            ANY_UNSETTLED.store(true, Ordering::Relaxed);
        }
        Work { call, has_sender }
    }
}

#[pymethods]
impl Work {
    /// Waits for the call to end, and raises its error if it failed. Returns the sender of a
    /// `recv`, or None. After `timeout` seconds it raises TimeoutError, which harms nothing.
    /// Any thread may call it, any number of times.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<usize>> {
        let limit = argument::wait_limit(timeout)?;
        let pending = &self.call.pending;
        let result = match pending.result() {
            Some(Ok(sender)) => Ok(Some(sender)),
            _ => interrupt::in_core(py, || pending.wait(limit).transpose()),
        };
        settle(py);
        let sender = result?.ok_or_else(|| {
            let limit = limit.unwrap_or_default();
            PyTimeoutError::new_err(format!("the call is still under way after {limit:?}"))
        })?;
        Ok(self.has_sender.then_some(sender))
    }

    /// Whether the call has ended, well or badly, so that `wait` returns at once.
    fn done(&self, py: Python<'_>) -> bool {
        let done = self.call.has_ended();
        if done {
            settle(py);
        }
        done
    }

    fn __repr__(&self) -> &'static str {
        if self.call.has_ended() { "<oarlock.Work: done>" } else { "<oarlock.Work: under way>" }
    }
}

impl Started {
    fn has_ended(&self) -> bool {
        self.pending.result().is_some()
    }

    /// Returns only when the outputs are in place, even if another thread puts them there.
    fn unpack(&self) {
        self.unpacked.call_once(|| {
            if let Some(Ok(_)) = self.pending.result() {
                self.memory.unpack_outputs();
            }
        });
    }
}

/// Unpacks the outputs of all calls that have ended. Calls end in order, so a caller who has seen
/// one end may read the outputs of earlier ones, even if their `Work` is long gone.
#[inline]
pub fn settle(py: Python<'_>) {
    if ANY_UNSETTLED.load(Ordering::Relaxed) {
        unpack_ended(py);
    }
}

fn unpack_ended(py: Python<'_>) {
    let ended: Vec<_> = unsettled(py).iter().filter(|call| call.has_ended()).cloned().collect();
    if ended.is_empty() {
        return;
    }
    py.detach(|| ended.iter().for_each(|call| call.unpack()));
    // Freeing a tensor can run Python code, so the last references go after the lock does.
    let mut calls = unsettled(py);
    let settled: Vec<_> = calls.extract_if(.., |call| call.unpacked.is_completed()).collect();
    ANY_UNSETTLED.store(!calls.is_empty(), Ordering::Relaxed);
    drop(calls);
    drop(settled);
}

static ANY_UNSETTLED: AtomicBool = AtomicBool::new(false);

/// The started calls that have outputs to unpack, oldest first. Locked only under the GIL, so
/// that a fork never copies it locked.
fn unsettled(_: Python<'_>) -> MutexGuard<'static, Vec<Arc<Started>>> {
    static CALLS: Mutex<Vec<Arc<Started>>> = Mutex::new(Vec::new());
    CALLS.lock().unwrap_or_else(PoisonError::into_inner)
}
