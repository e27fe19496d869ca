//! Collective communication for distributed training.
//!
//! Every process of a job makes a [`Communicator`], and all make the same calls in the same order.
//! oarlock finds the fastest path between them: shared memory on a host, TCP between hosts.
//!
//! ```
//! use oarlock::{Communicator, Op};
//!
//! let comm = Communicator::from_env()?; // With no launcher, a group of one.
//! let mut gradient = vec![1.0_f32; 1000];
//! comm.all_reduce(&mut gradient, Op::Sum)?;
//! assert_eq!(gradient[0], comm.size() as f32);
//! # Ok::<(), oarlock::Error>(())
//! ```

mod arena;
mod buffer;
mod builder;
mod call;
mod communicator;
mod control;
mod error;
#[cfg(fuzzing)]
pub mod fuzzing;
mod group;
mod job;
mod join;
mod log;
mod operation;
mod parts;
#[doc(hidden)]
pub mod raw;
mod settings;
mod shared;
mod trace;
mod wait;
mod work;

pub use buffer::{Buffer, Element};
pub use builder::{Builder, Store, StoreError, Transport};
pub use communicator::Communicator;
pub use error::{Error, ErrorKind, Result};
pub use log::LogLevel;
pub use oarlock_reduce::Op;
pub use parts::{InputParts, OutputParts, OwnedParts};
pub use shared::Shared;
pub use work::Work;

/// Locks a mutex. A panic on another thread must not become a second one here.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
