//! What orders a server's changes: the log, and all that a restart may forget.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crate::Result;
use crate::frame::Bulk;
use crate::log::{Draft, Log};
use crate::protocol::Hello;
use crate::state::Receipt;

/// How many lost clients are remembered, to name them.
const LOST_MAX: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Desk {
    pub(super) log: Option<Log>,
    /// Every record also goes here.
    pub(super) compaction: Option<Draft>,
    /// A load needs the file that a compaction would use.
    pub(super) is_loading: bool,
    pub(super) pause: Option<Pause>,
    /// Those that are connected.
    pub(super) clients: HashMap<u64, Presence>,
    /// When each client's connection ended, unless it had left.
    pub(super) lost: HashMap<u64, Instant>,
    /// The pushes that wait for their step, by table and worker.
    pub(super) offers: HashMap<String, BTreeMap<usize, Offer>>,
}

pub(super) struct Presence {
    pub(super) hello: Hello,
    /// Set when the same client connects again.
    pub(super) is_superseded: Arc<AtomicBool>,
    /// A worker that was lost before this is only late, as far as this client knows.
    pub(super) since: Instant,
    /// The number of its last edit that was applied or refused.
    pub(super) handled: u64,
    /// The era that it stamps on its edits.
    pub(super) era: u64,
    /// The tables to which it has pushed as a worker.
    pub(super) pushed: BTreeSet<String>,
}

pub(super) struct Offer {
    pub(super) receipt: Receipt,
    pub(super) era: u64,
    pub(super) dim: usize,
    pub(super) bulk: Bulk,
    /// Whoever takes the step leaves its outcome here.
    pub(super) outcome: Arc<OnceLock<Result<()>>>,
}

/// A save under way.
pub(super) struct Pause {
    pub(super) client: u64,
    /// The last edit of each client that the checkpoint holds. Empty until that is known.
    pub(super) cut: HashMap<u64, u64>,
    pub(super) is_writing: bool,
    /// When it ends by itself, unless the writing has begun: its client may have been stopped.
    pub(super) lapses_at: Instant,
}

impl Desk {
    pub(super) fn new(log: Option<Log>) -> Desk {
        Desk { log, ..Desk::default() }
    }

    pub(super) fn pause(&self) -> Option<&Pause> {
        self.pause.as_ref().filter(|pause| pause.is_writing || Instant::now() < pause.lapses_at)
    }

    /// Whether a change may be made now. One with no receipts may be ahead of an edit of the cut.
    pub(super) fn admits(&self, receipts: &[Receipt]) -> bool {
        let Some(pause) = self.pause() else { return true };
        let is_within =
            |it: &Receipt| pause.cut.get(&it.client).is_some_and(|last| it.number <= *last);
        !pause.is_writing && (receipts.is_empty() || receipts.iter().any(is_within))
    }

    pub(super) fn record_loss(&mut self, client: u64) {
        if self.lost.len() >= LOST_MAX {
            self.lost.clear();
        }
        self.lost.insert(client, Instant::now());
    }
}
