//! The messages with which a client commits an edit on all servers, or on none.
//!
//! 1. It *stages* each server's share, which goes to that server's log.
//! 2. It asks the leader to *decide*. The leader waits as the tables' modes say, and then either logs
//!    a `Decision` or refuses.
//! 3. It has the followers *apply* all decisions that they lack, other clients' too. So one that dies
//!    after step 2 leaves nothing half done for long.
//!
//! With one server, steps 1 and 2 are one request.

use std::sync::Arc;
use std::time::Duration;

use oarlock_base::Failure;
use oarlock_table::{Header, Mode};
use serde::{Deserialize, Serialize};

use crate::dedup::EditId;
use crate::edit::{Decision, Rest};

/// Larger shares are staged on one server after another. Two clients could otherwise each hold the
/// memory on one server that the other waits for.
pub const LARGE_BYTES_MIN: usize = 8 << 20;

/// What a client asks the leader.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Proposal {
    /// Of its staged edit. With none, it only asks for the decisions so far.
    pub number: Option<u64>,
    /// Whether to refuse the edit, unless it has been decided.
    pub withdraws: bool,
    /// The edit's decisions, if the client has had them, in case a power loss has taken them.
    pub restores: Vec<Arc<Decision>>,
}

impl Proposal {
    /// How many of the edit's pieces may be applied, which is fewer if the rest has been refused before.
    pub(crate) fn end(&self, id: EditId) -> usize {
        let last = self.restores.last().and_then(|it| it.source(id));
        last.filter(|it| it.then == Rest::Refused).map_or(usize::MAX, |it| it.first)
    }
}

/// What the followers answered when the edit was staged.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Followers {
    /// The leader's incarnation that they were told.
    pub leader: u64,
    /// The least and the greatest of their sequence numbers.
    pub behind: u64,
    pub ahead: u64,
    /// The least that is on disk.
    pub synced: u64,
    pub orphans: Vec<EditId>,
    /// The time that earlier requests have waited for this decision.
    pub waited: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Apply {
    /// From the server's `Position`, which must have been asked before these decisions were.
    pub token: u64,
    pub decisions: Vec<Arc<Decision>>,
    /// The number of the client's edit, if the leader has refused it.
    pub discard: Option<u64>,
    pub waited: Duration,
}

/// How far a server has come.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Position {
    pub seq: u64,
    /// The last sequence number that is on its disk, or that it will never promise to be.
    pub synced: u64,
    /// It changes when the server restarts, or hears that the leader has. That shuts out decisions
    /// which are still on their way, and which the leader may have lost.
    pub token: u64,
    /// Its staged edits whose clients are gone.
    pub orphans: Vec<EditId>,
    /// Why it has not staged the edit.
    pub refusal: Option<Failure>,
    /// Whether it needs an edit of this client's that it no longer has.
    pub lacks_edit: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Decided {
    pub outcome: Outcome,
    /// If the edit was refused, how many of its pieces had been applied by then.
    pub taken: usize,
    /// Those that the followers may lack, and at least the edit's own unless they are settled.
    pub decisions: Vec<Arc<Decision>>,
    pub settled: u64,
    pub synced: u64,
    /// Of the edit's tables.
    pub summaries: Vec<TableSummary>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Outcome {
    Applied,
    Refused(Failure),
    /// Ask again. A wait is cut into short ones, so that the client can see to a restart.
    Waiting,
    /// Apply the decisions, and stage the edit again.
    Outdated,
    /// The leader has lost the decisions after this one. Bring them from a follower.
    Behind(u64),
}

/// What a client caches about a table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableSummary {
    pub table: String,
    pub mode: Mode,
    pub id: u64,
    pub generation: u64,
}

impl TableSummary {
    pub fn of(table: &str, header: &Header, generation: u64) -> TableSummary {
        TableSummary {
            table: table.into(),
            mode: header.definition.mode,
            id: header.id,
            generation,
        }
    }
}
