//! The messages between a client and a server. A `serde` rename gives a name's spelling on the
//! wire.
//!
//! After a `Hello` and its `Welcome`, the server takes requests in order, and ends each with a
//! `Done`. A pull's rows come before that, in frames with no head.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use oarlock_base::{Error, ErrorKind, Failure, Result, Transport, errors, format};
use oarlock_table::{Definition, Header, Layout, Section};
use serde::{Deserialize, Serialize};

use crate::checkpoint::{Contents, Part};
use crate::commit::{Apply, Decided, Followers, Outcome, Position, Proposal, TableSummary};
use crate::edit::{Decision, EditRequest};
use crate::record::Membership;

/// Raised whenever a client and a server of two releases could not work together.
pub const VERSION: u32 = 2;

/// Tells a parameter server from a job in the handshake.
pub const SERVICE_NAME: &[u8] = b"oarlock parameter server";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub client: u64,
    pub worker: Option<usize>,
    /// "host node1, pid 4711"
    pub process: String,
    /// The server's index in the client's list.
    #[serde(rename = "place")]
    pub server_index: usize,
    /// Empty until the client has joined, so a hello with ids is a reconnection.
    #[serde(rename = "roster")]
    pub server_ids: Vec<u64>,
    /// How long a request may wait for other clients.
    pub timeout: Duration,
    /// It will send no edit with a lower number again.
    pub first_open: u64,
    /// The number of its last edit that was decided, if it still keeps that, and otherwise 0.
    pub last_decided: u64,
}

impl Hello {
    /// Whether the client lists the servers over which the tables are spread.
    pub fn is_member(&self, membership: &Membership) -> bool {
        !self.server_ids.is_empty() && self.server_ids == membership.server_ids
    }

    /// Refuses a client that would send its keys to the wrong servers.
    pub fn check_member(&self, membership: &Membership) -> Result<()> {
        let why = "its tables are now shared among other servers than this client lists. Connect \
                   again, with the list of the client that loaded a checkpoint";
        if self.is_member(membership) { Ok(()) } else { Err(errors::mismatch(why)) }
    }
}

/// The server's first message, before the hello. Every release can read its version.
#[derive(Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub version: u32,
    pub transport: Transport,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    #[serde(rename = "store")]
    pub server_id: u64,
    pub membership: Membership,
    /// The number of the client's last edit that was applied.
    pub last_applied: u64,
    /// Of the server's last decision.
    pub seq: u64,
    /// The number of the client's edit that is staged.
    pub staged: Option<u64>,
    /// A random number, drawn when the server started.
    pub incarnation: u64,
    /// What it has of the request during which the client's last connection ended.
    pub kept: Option<Transferred>,
}

/// How much of a long request has got through, so that it can go on after a broken connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transferred {
    /// No two of a client's requests to a server have the same.
    pub id: u64,
    /// Of its payload.
    pub bytes: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Asks for the `ServerInfo`.
    #[serde(rename = "Survey")]
    GetInfo,
    /// Says which servers the client uses. With `assign`, a free server takes that list, and goes on
    /// from that sequence number.
    Join {
        #[serde(rename = "roster")]
        server_ids: Vec<u64>,
        assign: Option<u64>,
    },
    /// Answers `Reply::Generation`.
    #[serde(rename = "Adopt")]
    AckGeneration {
        #[serde(rename = "era")]
        generation: u64,
    },
    /// Forces the log to disk, and asks for the `Position`.
    Sync,
    /// The client will send nothing more, and no table should wait for it.
    Leave,
    /// Announces a long request, and gets no answer. That request's frame lacks the first `bytes` of
    /// its payload, which the server has kept. If it is a pull, the client has its first `rows`.
    Resumable {
        transferred: Transferred,
        rows: usize,
    },

    /// Asks for the `Tables`.
    #[serde(rename = "List")]
    ListTables,
    /// Asks for the `TableStatus`.
    Inspect {
        table: String,
    },
    /// Asks for the `TableStatus` if the table exists with this definition, and gives a worker its
    /// slot. The answer is `Nothing` if there is no such table.
    Declare {
        table: String,
        definition: Definition,
    },
    /// With each table's keys in turn. The answer is `Pulled`.
    Pull(Vec<PullPiece>),
    /// With keys. Asks which are `Found`.
    Contains {
        table: String,
        layout: Layout,
    },
    /// Asks for a `Chunk`.
    Scan {
        table: String,
        layout: Layout,
        cursor: Cursor,
    },

    /// With the edit's payload. Asks for the `Position`. `leader` is that server's incarnation.
    Stage {
        edit: Option<Arc<EditRequest>>,
        leader: u64,
    },
    /// The answer is `Decided`.
    Decide {
        proposal: Proposal,
        followers: Followers,
    },
    /// Asks for the `Position` afterwards.
    Apply(Apply),
    /// Asks for the `Decisions`.
    Decisions {
        after: u64,
    },
    /// `Stage` and `Decide` at once, for a server that has no followers.
    Edit {
        edit: Option<Arc<EditRequest>>,
        proposal: Proposal,
    },

    /// Asks for the `Parts`.
    #[serde(rename = "Shelf")]
    ListParts,
    /// Asks how far this client's save has come. The answer is `Saving`, or `Nothing` once it is done.
    AwaitSave {
        id: u64,
    },
    /// Gives up a save, and waits until it has ended.
    CancelSave {
        id: u64,
    },
    /// Deletes one save of a checkpoint, and perhaps all before it.
    Delete {
        checkpoint: String,
        id: u64,
        and_earlier: bool,
    },
    /// Asks for the `Contents`.
    Describe {
        part: Part,
    },
    /// Begins to write the segment of the log that a load will install.
    BeginLoad {
        membership: Membership,
        tables: BTreeMap<String, Header>,
        drops_others: bool,
    },
    /// Reads a part's next chunk, and stages this server's rows of it. Asks for the `ChunkInfo`.
    #[serde(rename = "Feed")]
    ReadChunk {
        part: Part,
    },
    /// With this server's rows of a chunk that another has read.
    #[serde(rename = "Take")]
    StageChunk {
        table: String,
        section: Section,
    },
    /// Has the leader decide nothing until the load ends, so that all servers install it at one point.
    Freeze,
    /// Appends the segment to the log, and goes on from this sequence number.
    Install {
        seq: u64,
    },
    CancelLoad,
}

impl Request {
    /// Whether its answer depends on all earlier edits.
    pub fn is_read(&self) -> bool {
        use Request::{Contains, Declare, Inspect, ListTables, Pull, Scan};
        matches!(
            self,
            ListTables | Inspect { .. } | Declare { .. } | Pull(_) | Contains { .. } | Scan { .. }
        )
    }

    /// The edit whose payload comes with it.
    pub fn edit(&self) -> Option<&Arc<EditRequest>> {
        match self {
            Request::Stage { edit, .. } | Request::Edit { edit, .. } => edit.as_ref(),
            _ => None,
        }
    }
}

/// A pull's part for one table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PullPiece {
    pub table: String,
    pub layout: Layout,
    pub creates_rows: bool,
    /// How many of the request's keys are its own.
    pub keys: usize,
}

/// Where a scan goes on: a shard, and a place in it.
pub type Cursor = (usize, u64);

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// Ends a request.
    Done(Result<Answer, Failure>),
    /// The request is blocked, and waits for this.
    Waiting(String),
    /// Of a load.
    Progress { done_bytes: u64, total_bytes: u64 },
    /// The log is on disk up to this sequence number. This belongs to no request.
    Synced(u64),
    /// A staged edit has waited long, and may have been decided. This belongs to no request.
    Stalled,
    /// A checkpoint was loaded. This belongs to no request, and comes before any later `Done`.
    #[serde(rename = "Era")]
    Generation(u64),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    /// Success, with no value.
    Nothing,
    #[serde(rename = "Standing")]
    ServerInfo(ServerInfo),
    /// Their names, in order.
    Tables(Vec<String>),
    #[serde(rename = "Status")]
    TableStatus(TableStatus),
    Pulled(Vec<TableSummary>),
    Position(Position),
    Decided(Decided),
    Decisions(Vec<Arc<Decision>>),
    /// With a byte for each key, which is 1 if the key has a row.
    Found,
    /// With keys and values.
    #[serde(rename = "Piece")]
    Chunk {
        next: Option<Cursor>,
    },
    /// All checkpoint files in the server's folder.
    Parts(Vec<Part>),
    Saving {
        done_bytes: u64,
        total_bytes: u64,
    },
    /// With the bytes of `meta`.
    Contents(Contents),
    /// With the rows that belong to other servers. `None` at the end of the part.
    #[serde(rename = "Fed")]
    ChunkInfo(Option<ChunkInfo>),
}

impl Answer {
    pub fn summaries(&self) -> &[TableSummary] {
        match self {
            Answer::Pulled(summaries) | Answer::Decided(Decided { summaries, .. }) => summaries,
            _ => &[],
        }
    }

    pub fn is_refusal(&self) -> bool {
        matches!(self, Answer::Decided(Decided { outcome: Outcome::Refused(_), .. }))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServerInfo {
    #[serde(rename = "store")]
    pub server_id: u64,
    pub membership: Membership,
    pub tables: Vec<String>,
    pub seq: u64,
    /// Another connected client that uses this server's list of servers.
    pub user: Option<String>,
    pub is_loading: bool,
    /// For this client's load.
    pub is_frozen: bool,
}

impl ServerInfo {
    /// Whether nothing depends on this server's list of servers.
    pub fn is_free(&self) -> bool {
        self.tables.is_empty() && self.user.is_none()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableStatus {
    pub header: Header,
    pub rows: u64,
    #[serde(rename = "era")]
    pub generation: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ChunkInfo {
    pub table: String,
    pub section: Section,
    pub bytes: u64,
}

/// The result of asking whether a request may go ahead.
pub type Poll<T> = Result<T, NotReady>;

#[derive(Debug)]
pub enum NotReady {
    /// What the request waits for, in words, and the workers to blame if it times out.
    Blocked(String, Vec<usize>),
    Failed(Error),
}

impl From<Error> for NotReady {
    fn from(error: Error) -> NotReady {
        NotReady::Failed(error)
    }
}

impl NotReady {
    /// A wait that has lasted for the `timeout` becomes an error.
    pub fn at_most(self, waited: Duration, timeout: Duration) -> NotReady {
        match self {
            NotReady::Blocked(awaited, workers) if waited >= timeout => {
                let limit = format::seconds(timeout);
                let why = format!(
                    "it waited {limit} for {awaited}. Raise OARLOCK_TIMEOUT to wait longer"
                );
                Error::new(ErrorKind::Timeout, workers, why).into()
            }
            other => other,
        }
    }
}

/// Blocks a request on something other than workers.
pub fn blocked<T>(awaited: impl Into<String>) -> Poll<T> {
    Err(NotReady::Blocked(awaited.into(), Vec::new()))
}

/// A server forgets a load with the connection, and a save when it restarts. The client then begins it again.
pub fn connection_lost() -> Error {
    errors::new(ErrorKind::LinkFailed, "the connection was lost")
}

pub fn lost_changes() -> Error {
    errors::mismatch(
        "it has lost changes that it had acknowledged, as when its folder is an older copy, or after \
         a loss of power under `--sync never`. Connect again and load a checkpoint",
    )
}

pub fn unexpected() -> Error {
    errors::new(ErrorKind::LinkFailed, "a server's answer does not fit the request")
}
