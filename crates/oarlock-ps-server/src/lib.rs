//! Internal to oarlock: the parameter server that `oarlock serve` runs.
//!
//! Each client has a thread, its *session*. Sessions read the tables concurrently. A change takes
//! the write lock, goes to the log, and is then applied by a thread pool. When a request may go
//! ahead is decided by `oarlock_ps_proto::rules`.

#![forbid(unsafe_code)]

mod acceptor;
mod checkpoint;
mod checkpoint_place;
mod data_dir;
#[cfg(fuzzing)]
pub mod fuzzing;
mod kept;
mod liveness;
mod log;
mod maintenance;
mod metrics;
mod options;
mod server;
mod session;
mod store;

pub use checkpoint_place::CheckpointPlace;
pub use oarlock_ps_proto::SERVERS_MAX;
pub use options::{Options, SyncPolicy};
pub use server::Server;
