//! The records of the log. As JSON each is a record's head, so no spelling may change, here or in the
//! types that it holds: see `docs/formats.md`.

use std::collections::BTreeMap;
use std::sync::Arc;

use oarlock_table::{Header, Section};
use serde::{Deserialize, Serialize};

use crate::dedup::{DedupTable, EditId};
use crate::edit::{Decision, Edit, EditRequest, WorkerSlots};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    /// With the edit's payload, which is held until a decision takes it. It replaces the client's
    /// earlier one.
    Stage {
        client: u64,
        edit: Arc<EditRequest>,
    },
    Decide(Arc<Decision>),
    /// Forgets a staged edit that was refused.
    Discard(EditId),
    /// With the keys that a pull found no rows for.
    #[serde(rename = "make")]
    CreateRows {
        table: String,
    },
    /// Makes room by removing the rows with an earlier stamp.
    Evict {
        table: String,
        before: u64,
    },
    /// Sets these slots, and keeps the others.
    #[serde(rename = "seat")]
    SetSlots {
        table: String,
        #[serde(rename = "seats")]
        slots: WorkerSlots,
    },
    /// A client has left, and will send nothing again.
    #[serde(rename = "forget")]
    ForgetClient {
        client: u64,
    },
    #[serde(rename = "enlist")]
    SetMembership(Membership),
    /// Goes on from this sequence number, with these as the decisions that are not settled.
    Sequence {
        seq: u64,
        last_void: u64,
        unsettled: Vec<Arc<Decision>>,
    },
    /// Begins a load: it replaces these tables by empty ones, and perhaps drops all others.
    Load {
        tables: BTreeMap<String, Header>,
        drops_others: bool,
    },
    /// With an exported chunk.
    Restore {
        table: String,
        section: Section,
    },

    /// Begins a log, or a shard's file.
    Identity {
        #[serde(rename = "store")]
        server_id: u64,
        membership: Membership,
        #[serde(rename = "ledger")]
        dedup: DedupTable,
    },
    /// In versions 1 and 2, with keys and their first values for a dense table.
    Define {
        table: String,
        header: Header,
    },
    /// Of versions 1 and 2: an edit with its payload, which is applied at once.
    Edit {
        table: String,
        edit: Edit,
        #[serde(rename = "receipts")]
        edit_ids: Vec<EditId>,
        #[serde(rename = "seats")]
        slots: WorkerSlots,
    },
    /// Ends the records that were synced before their file got its name. Those can't be torn.
    Installed,
    /// Ends the log of a server that stopped, so that damage to the record before is not taken for
    /// a torn write.
    Stop,
}

/// Which servers share the tables. The first is the *leader*, and the others are *followers*.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    /// Their ids, in order. Empty until a client has joined.
    #[serde(rename = "roster")]
    pub server_ids: Vec<u64>,
    /// The load generation: a random number that each load of a checkpoint replaces.
    #[serde(rename = "era")]
    pub generation: u64,
}
