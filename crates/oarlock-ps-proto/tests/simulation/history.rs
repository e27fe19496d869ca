//! What the trainers did and were told, for the checks.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use oarlock_table::hash::shard_of;

pub const TABLES: [&str; 3] = ["a", "b", "c"];

/// The mean over 1 to 4 workers is exact.
pub const GRADIENT: f32 = 12.0;

/// Each push has its own key on all servers. They are of one shard, so that a server needs no other.
pub static KEYS: LazyLock<Vec<u64>> =
    LazyLock::new(|| (0..).filter(|&key| shard_of(key) == 0).take(1 << 14).collect());

#[derive(Default)]
pub struct History {
    pub pushes: Vec<Push>,
    /// The rare paths that were reached.
    pub paths: BTreeSet<&'static str>,
    /// The first check that has failed.
    pub fault: Option<String>,
}

/// One push, however often it is repeated.
#[derive(Debug, Default)]
pub struct Push {
    pub worker: usize,
    pub tables: Vec<usize>,
    /// `None` if its worker can't know, after a restart or a pipelined push that raised.
    pub step: Option<u64>,
    pub is_acknowledged: bool,
    /// Whether its last attempt was refused.
    pub is_refused: bool,
    /// Whether an error has said that it, or a part of it, may have been applied.
    pub is_in_doubt: bool,
    pub has_trainer_died: bool,
    /// Whether a power loss has cut one of its records from a log.
    pub was_cut: bool,
}

impl History {
    pub fn reach(&mut self, path: &'static str) {
        self.paths.insert(path);
    }

    pub fn fail(&mut self, fault: String) {
        self.fault.get_or_insert(fault);
    }
}

pub fn push_of(key: u64) -> usize {
    KEYS.binary_search(&key).expect("it is a push's key")
}
