//! Internal to oarlock: the parameter server that `oarlock serve` runs.
//!
//! Each client has a thread, its *session*. A change goes to the `journal` under the log's lock,
//! and is then applied to the `shards` under theirs. When a request may go ahead is decided by
//! `oarlock_ps_proto::rules`, and by `admission`.

#![forbid(unsafe_code)]

mod acceptor;
mod admission;
mod background;
mod checkpoint;
mod checkpoint_place;
mod data_dir;
mod disk;
mod eviction;
#[cfg(fuzzing)]
pub mod fuzzing;
mod journal;
mod kept;
mod log;
mod memory;
mod metrics;
mod options;
mod save;
mod server;
mod session;
mod shards;
mod signal;
mod snapshot;
mod store;

pub use checkpoint_place::CheckpointPlace;
pub use oarlock_ps_proto::SERVERS_MAX;
pub use options::{Options, SyncPolicy};
pub use server::Server;
