//! A save that has been decided, and how far it has come.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use oarlock_base::Result;
use oarlock_ps_proto::Part;
use oarlock_table::Header;

use crate::snapshot::Snapshot;

pub(crate) struct Save {
    pub(crate) part: Part,
    pub(crate) meta: Vec<u8>,
    pub(crate) tables: BTreeMap<String, Header>,
    pub(crate) snapshot: Snapshot,
    pub(crate) status: Arc<SaveStatus>,
}

#[derive(Default)]
pub(crate) struct SaveStatus {
    pub(crate) client: u64,
    pub(crate) done_bytes: AtomicU64,
    pub(crate) total_bytes: AtomicU64,
    pub(crate) is_cancelled: AtomicBool,
    pub(crate) outcome: OnceLock<Result<()>>,
}

impl SaveStatus {
    pub fn new(client: u64) -> SaveStatus {
        SaveStatus { client, ..SaveStatus::default() }
    }
}
