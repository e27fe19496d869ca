//! A server's options.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::checkpoint_place::CheckpointPlace;

/// When the log is forced to the disk. Only a loss of power can take what has not been.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyncPolicy {
    /// Before each change is acknowledged.
    Always,
    /// In the background.
    Every(Duration),
    /// Only when the kernel chooses.
    Never,
}

/// The rest comes from the `OARLOCK_*` variables. There is no `Debug`, which would show the secret.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Options {
    pub listen: SocketAddr,
    /// In place of `OARLOCK_SECRET`. An empty one lets anyone in.
    pub secret: Option<String>,
    pub dir: Option<PathBuf>,
    /// By default, `checkpoints` in `dir`.
    pub checkpoints: Option<CheckpointPlace>,
    pub sync: SyncPolicy,
    /// The bytes that rows and requests may take. By default, what the system allows.
    pub memory_limit: Option<u64>,
    /// The threads that share a large pull or change. By default, one for each core.
    pub threads: Option<usize>,
    /// The folder may take this much, or four times the tables if that is more.
    pub compact_after_bytes: u64,
    /// In place of `OARLOCK_ENCRYPT`.
    pub encrypt: Option<bool>,
}

impl Options {
    /// A server in memory only.
    pub fn new(listen: SocketAddr) -> Options {
        let (sync, compact_after_bytes) = (SyncPolicy::Every(Duration::from_secs(1)), 64 << 20);
        Options {
            listen,
            secret: None,
            dir: None,
            checkpoints: None,
            sync,
            memory_limit: None,
            threads: None,
            compact_after_bytes,
            encrypt: None,
        }
    }
}
