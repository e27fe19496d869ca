//! Internal to oarlock: the errors, logs, settings and waiting policy that collectives and the
//! parameter server share.

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "only the items that other crates publish need them")]

pub mod errors;
pub mod format;
pub mod log;
pub mod progress;
pub mod settings;
mod timeouts;
mod transport;
pub mod wait;

pub use errors::{Error, ErrorKind, Failure, Result};
pub use log::LogLevel;
pub use timeouts::{RETURN_LIMIT, SILENCE_WARNING_DELAY, Timeouts, WARNING_DELAY};
pub use transport::Transport;

/// Locks a mutex. A panic on another thread must not become a second one here.
#[inline]
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// A unique id for a parameter server, a client, a table or a load.
pub fn random_id() -> Result<u64> {
    oarlock_sys::random().map(u64::from_le_bytes).map_err(errors::could_not("draw a random number"))
}
