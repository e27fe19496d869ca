//! All that a server knows besides its `State`, and so may forget in a restart.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use oarlock_base::{Result, errors};
use oarlock_table::{Definition, Header, hash_key};

use super::clients::Clients;
use super::handover::Handover;
use super::recovery::Recovery;
use super::workers::Workers;
use crate::dedup::EditId;
use crate::message::{Hello, Poll, ServerInfo, Welcome, blocked};
use crate::record::{Membership, Record};
use crate::state::State;

/// How long a load waits for the other clients to hear of it. A stopped client may take longer, and
/// then has one push refused needlessly.
const GENERATION_ACK_LIMIT: Duration = Duration::from_secs(2);

/// The silence after which a server drops a client's connection. The client may still come back.
pub const SILENCE_MAX: Duration = Duration::from_secs(4);

/// A server's state and its log.
pub trait Journal {
    fn state(&self) -> &State;

    /// The last sequence number that is on disk, or that will never be promised to be.
    fn synced(&self) -> u64;

    /// Logs a record that has no payload and applies it, or does neither.
    fn commit(&mut self, record: Record) -> Result<()>;

    /// Forgets a staged edit, even if that can't be logged. One that a restart brings back is
    /// decided only if its client asks again.
    fn discard(&mut self, id: EditId);
}

pub struct Coordinator {
    pub clients: Clients,
    /// Whether a client is staging a checkpoint. Only one may at a time.
    pub is_loading: bool,
    /// The client for whose load the leader decides nothing.
    pub freezer: Option<u64>,
    pub(super) recovery: Recovery,
    pub(super) incarnation: u64,
    /// The leader's incarnation, as a follower has last been told.
    pub(super) leader: u64,
    /// See `Position::token`.
    pub(super) token: u64,
    /// Whether this incarnation has made a decision.
    pub(super) has_decided: bool,
    /// The sequence number of the decision that changes, or follows a change of, the tables or slots.
    pub(super) last_alteration: u64,
    /// By table.
    pub(super) handovers: HashMap<String, Handover>,
    /// How long a push waits for another client to release its worker's slot.
    pub(super) slot_timeout: Duration,
}

impl Coordinator {
    /// `incarnation` must be random. `was_stopped` says that the log was synced when it last ended.
    pub fn new(peer_timeout: Duration, incarnation: u64, was_stopped: bool, now: Instant) -> Self {
        Coordinator {
            clients: Clients::new(peer_timeout, now),
            is_loading: false,
            freezer: None,
            recovery: Recovery::new(was_stopped, now),
            incarnation,
            leader: 0,
            token: incarnation,
            has_decided: false,
            last_alteration: 0,
            handovers: HashMap::new(),
            slot_timeout: peer_timeout.min(SILENCE_MAX) + Duration::from_secs(2),
        }
    }

    /// Replaces the client's earlier connection, if it has one.
    pub fn connect(&mut self, hello: &Hello, state: &State, now: Instant) -> Result<Welcome> {
        self.clients.connect(hello, state, now)?;
        let last_applied = state.dedup.last(hello.client);
        if last_applied < hello.last_decided {
            self.recovery.note_loss();
        }
        Ok(Welcome {
            server_id: state.server_id,
            membership: state.membership.clone(),
            last_applied,
            seq: state.seq,
            staged: state.staged.get(&hello.client).map(|it| it.edit.number),
            incarnation: self.incarnation,
            kept: None,
        })
    }

    pub fn server_info(&self, client: u64, state: &State) -> ServerInfo {
        let mut others = self.clients.connected.values().filter(|it| it.hello.client != client);
        ServerInfo {
            server_id: state.server_id,
            membership: state.membership.clone(),
            tables: state.tables.keys().cloned().collect(),
            seq: state.seq,
            user: others
                .find(|it| it.hello.is_member(&state.membership))
                .map(|it| it.hello.process.clone()),
            is_loading: self.is_loading,
            is_frozen: self.freezer == Some(client),
        }
    }

    /// A server takes a new list of servers only while nothing depends on its old one.
    pub fn assign_servers(
        &mut self,
        client: u64,
        ids: &[u64],
        seq: u64,
        state: &State,
    ) -> Vec<Record> {
        let info = self.server_info(client, state);
        if info.membership.server_ids == ids || !info.is_free() {
            return Vec::new();
        }
        self.begin_sequence(Membership { server_ids: ids.into(), generation: 0 }, seq).into()
    }

    /// The records with which a server goes on from `seq`, among these servers.
    pub fn begin_sequence(&mut self, membership: Membership, seq: u64) -> [Record; 2] {
        // It may have been a follower.
        (self.token, self.last_alteration) = (self.incarnation, 0);
        [
            Record::Sequence { seq, last_void: 0, unsettled: Vec::new() },
            Record::SetMembership(membership),
        ]
    }

    /// The declared table, if it exists. It is an error if its definition is another.
    pub fn declared<'a>(
        table: &str,
        mut definition: Definition,
        state: &'a State,
    ) -> Result<Option<&'a Header>> {
        let Some(existing) = state.tables.get(table) else { return Ok(None) };
        definition.init = definition
            .init
            .or_seed(existing.definition.init.seed().unwrap_or_else(|| hash_key(table)));
        if existing.definition == definition {
            return Ok(Some(existing));
        }
        Err(errors::mismatch(format!(
            "the table exists, and {}. Give all clients the same definition, open it by its name \
             alone, or drop it",
            existing.definition.differences(&definition).join("; ")
        )))
    }

    /// Forgets the workers of the tables that were dropped. Call it before a table is defined.
    pub(super) fn forget_dropped(&mut self, state: &State) {
        self.handovers.retain(|table, _| state.tables.contains_key(table));
    }

    /// Gives a worker that has declared a table its slot. Others then see it leave or die, even
    /// before its first push.
    pub fn register(
        &mut self,
        hello: &Hello,
        table: &str,
        state: &State,
        now: Instant,
    ) -> Vec<Record> {
        let records = self.workers(table, state, now).register(hello);
        if !records.is_empty() {
            self.note_alteration(state);
        }
        records
    }

    /// The next decision must be on disk before anybody hears of it.
    pub(super) fn note_alteration(&mut self, state: &State) {
        self.last_alteration = state.seq.saturating_add(1);
    }

    /// Notes that an edit of this table has waited until its timeout.
    pub(super) fn note_timeout(&mut self, table: &str) {
        self.handovers.get_mut(table).into_iter().for_each(|it| it.has_timed_out = true);
    }

    /// The records of a client's leaving.
    pub fn leave(&mut self, client: u64, state: &State, now: Instant) -> Vec<Record> {
        let leave = |table: &String| self.workers(table, state, now).leave(client);
        let forget = (state.dedup.last(client) > 0).then_some(Record::ForgetClient { client });
        state.tables.keys().filter_map(leave).chain(forget).collect()
    }

    pub fn poll_no_load(&self) -> Poll<()> {
        if self.is_loading { blocked("another client's load") } else { Ok(()) }
    }

    /// The workers' slots, as the last records of a load of these tables.
    pub fn slots_after_load<'a>(
        &mut self,
        tables: impl Iterator<Item = &'a String>,
        state: &State,
        now: Instant,
    ) -> Vec<Record> {
        tables.map(|table| self.workers(table, state, now).after_load()).collect()
    }

    /// Ready once all clients but the `loader` have acknowledged its load, or it has `waited` enough.
    pub fn poll_acks(&self, loader: u64, generation: u64, waited: Duration) -> Poll<()> {
        let mut others = self.clients.connected.values().filter(|it| it.hello.client != loader);
        let is_over =
            others.all(|it| it.generation == generation) || waited >= GENERATION_ACK_LIMIT;
        if is_over { Ok(()) } else { blocked("the other clients to hear of the load") }
    }

    pub(super) fn workers<'a>(
        &'a mut self,
        table: &'a str,
        state: &'a State,
        now: Instant,
    ) -> Workers<'a> {
        Workers::of(table, state, &self.clients, &mut self.handovers, now)
    }
}
