//! Which clients are connected, and which may still come back.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use oarlock_base::{Error, RETURN_LIMIT, Result};

use crate::dedup::EditId;
use crate::message::Hello;
use crate::state::State;

/// The least time that the clients of a server that has just started have to reconnect.
const RESTART_GRACE_MIN: Duration = Duration::from_secs(15);

const DISCONNECTED_MAX: usize = 1 << 16;

pub struct Clients {
    pub(super) connected: HashMap<u64, ClientState>,
    disconnected: HashMap<u64, Absence>,
    pub(super) started_at: Instant,
    restart_grace: Duration,
    last_joined_at: Instant,
}

#[derive(Clone, Copy)]
struct Absence {
    began_at: Instant,
    grace: Duration,
    joined_at: Instant,
}

/// A client sends its lost edits in order, and before any other request for a decision.
#[derive(Clone, Copy)]
pub(super) enum Asking {
    Nothing,
    /// To restore the edit of this number. With the lost decision's sequence number, unless it waits for
    /// another source of that.
    Restore(u64, Option<u64>),
    /// For a new decision on this edit, or with none for a catch-up.
    Decision(Option<u64>),
}

pub struct ClientState {
    pub hello: Hello,
    /// The number of its last edit that was applied or refused.
    handled: u64,
    /// The number of its staged edit, while it waits for that to be decided.
    waiting: Option<u64>,
    /// How many of that edit's pieces may be applied.
    pub(super) end: usize,
    /// With one server, the number of the edit that it has sent to be restored, until that ends.
    restoring: Option<u64>,
    /// What it has last asked the leader on this connection.
    pub(super) asking: Asking,
    /// The load generation that it puts on its edits.
    pub generation: u64,
    /// When it joined. A worker that was lost earlier counts as late for it, not as dead.
    pub(super) since: Instant,
    /// When it was last known to live. Its connection and its requests may outlast its host.
    pub(super) heard_at: Instant,
    /// When its kernel closed its heartbeat's connection.
    closed_at: Option<Instant>,
    /// Whether its heartbeat's connection reaches this server.
    has_heartbeat: bool,
}

impl Clients {
    pub(super) fn new(peer_timeout: Duration, started_at: Instant) -> Clients {
        let restart_grace = peer_timeout.max(RESTART_GRACE_MIN);
        Clients {
            connected: HashMap::new(),
            disconnected: HashMap::new(),
            started_at,
            restart_grace,
            last_joined_at: started_at,
        }
    }

    /// Replaces the client's earlier connection, if it has one.
    pub(super) fn connect(&mut self, hello: &Hello, state: &State, now: Instant) -> Result<()> {
        let earlier = self.connected.get(&hello.client);
        if earlier.is_some_and(|it| it.hello.server_index != hello.server_index) {
            return Err(Error::argument("it is in the list of servers twice: list each once"));
        }
        let absence = self.disconnected.remove(&hello.client);
        let joined_at = earlier.map(|it| it.since).or(absence.map(|it| it.joined_at));
        // A client that has a list of servers, and yet is unknown, joined before a restart.
        let is_new = hello.server_ids.is_empty();
        let client = ClientState {
            hello: hello.clone(),
            handled: hello.first_open.saturating_sub(1),
            waiting: None,
            end: 0,
            restoring: None,
            asking: Asking::Nothing,
            generation: state.membership.generation,
            since: joined_at.unwrap_or(if is_new { now } else { self.started_at }),
            heard_at: now,
            closed_at: None,
            has_heartbeat: false,
        };
        self.last_joined_at = self.last_joined_at.max(client.since);
        self.connected.insert(hello.client, client);
        Ok(())
    }

    /// The client is gone unless it reconnects within `grace` of `since`, when it was cut off.
    pub fn disconnect(&mut self, client: u64, grace: Duration, since: Instant) {
        let earlier = self.connected.remove(&client);
        let joined_at = earlier.as_ref().map_or(self.started_at, |it| it.since);
        if self.disconnected.len() >= DISCONNECTED_MAX {
            self.disconnected.clear();
        }
        self.disconnected.insert(client, Absence { began_at: since, grace, joined_at });
        if let Some(closed_at) = earlier.and_then(|it| it.closed_at) {
            self.note_closed(client, closed_at);
        }
    }

    /// Notes that a client lived at this time. Returns whether a step may have waited to hear that.
    pub fn note_life(&mut self, client: u64, at: Instant) -> bool {
        let was_in_doubt = self.is_in_doubt(client);
        if let Some(it) = self.connected.get_mut(&client) {
            it.heard_at = it.heard_at.max(at);
        }
        was_in_doubt
    }

    /// As `note_life`, for a heartbeat. It shows that an earlier close was not the client's end.
    pub fn note_beat(&mut self, client: u64, at: Instant) -> bool {
        if let Some(it) = self.connected.get_mut(&client) {
            (it.closed_at, it.has_heartbeat) = (None, true);
        }
        self.note_life(client, at)
    }

    /// Notes that a client's heartbeat's connection has ended, in any way.
    pub fn note_no_heartbeat(&mut self, client: u64) {
        self.connected.entry(client).and_modify(|it| it.has_heartbeat = false);
    }

    pub fn has_heartbeat(&self, client: u64) -> bool {
        self.connected.get(&client).is_some_and(|it| it.has_heartbeat)
    }

    /// Notes that a client's own kernel has closed its heartbeat's connection. Unless the client
    /// connects again at once, that proves its death.
    pub fn note_closed(&mut self, client: u64, at: Instant) {
        if let Some(it) = self.connected.get_mut(&client) {
            it.closed_at = Some(at);
        } else if let Some(it) = self.disconnected.get_mut(&client) {
            it.grace = it.grace.min((at + RETURN_LIMIT).saturating_duration_since(it.began_at));
        }
    }

    /// Whether a connected client has shown no life since the last new one joined.
    pub fn is_in_doubt(&self, client: u64) -> bool {
        self.connected.get(&client).is_some_and(|it| it.heard_at < self.last_joined_at)
    }

    /// Whether a client is connected, and has shown life at this time or later.
    pub fn was_heard_since(&self, client: u64, at: Instant) -> bool {
        self.connected.get(&client).is_some_and(|it| it.heard_at >= at)
    }

    pub(super) fn joined_at(&self, client: u64) -> Instant {
        self.connected.get(&client).map_or(self.started_at, |it| it.since)
    }

    pub fn is_connected(&self, client: u64) -> bool {
        self.connected.contains_key(&client)
    }

    /// The number of the edit for whose decision a client waits.
    pub fn waiting(&self, client: u64) -> Option<u64> {
        self.connected.get(&client)?.waiting
    }

    /// Returns whether it was waiting for this edit before.
    pub(super) fn note_waiting(&mut self, client: u64, number: u64, end: usize) -> bool {
        let Some(it) = self.connected.get_mut(&client) else { return false };
        it.end = end;
        it.waiting.replace(number) == Some(number)
    }

    pub(super) fn stop_waiting(&mut self, client: u64) {
        self.connected.entry(client).and_modify(|it| it.waiting = None);
    }

    pub(super) fn note_handled(&mut self, EditId { client, number }: EditId) {
        if let Some(it) = self.connected.get_mut(&client) {
            (it.handled, it.waiting) =
                (it.handled.max(number), it.waiting.filter(|it| *it > number));
            it.restoring.take_if(|it| *it == number);
        }
    }

    /// Notes that a client has sent an edit to be restored, with later ones behind it.
    pub(super) fn note_restoring(&mut self, EditId { client, number }: EditId) {
        self.connected.entry(client).and_modify(|it| it.restoring = Some(number));
    }

    /// Whether an earlier edit on this connection has timed out unrestored. It would pass for refused
    /// once this one had ended.
    pub(super) fn overtakes(&self, EditId { client, number }: EditId) -> bool {
        self.connected.get(&client).and_then(|it| it.restoring).is_some_and(|it| it < number)
    }

    pub(super) fn note_asking(&mut self, client: u64, asking: Asking) {
        self.connected.entry(client).and_modify(|it| it.asking = asking);
    }

    /// Whether an edit's client will not send it again, although it lives.
    pub(super) fn has_given_up(&self, EditId { client, number }: EditId, state: &State) -> bool {
        let handled = self.connected.get(&client).map_or(0, |it| it.handled);
        handled.max(state.dedup.last(client)) >= number
    }

    /// The clients that have decided edits which the log lacks, and have yet to restore them.
    pub(super) fn owing<'a>(&'a self, state: &'a State) -> impl Iterator<Item = &'a ClientState> {
        self.connected.values().filter(|ClientState { hello, asking, .. }| {
            let id = EditId { client: hello.client, number: hello.last_decided };
            !matches!(asking, Asking::Decision(_))
                && hello.is_member(&state.membership)
                && !self.has_given_up(id, state)
        })
    }

    pub fn count(&self) -> usize {
        self.connected.len()
    }

    pub fn get_mut(&mut self, client: u64) -> Option<&mut ClientState> {
        self.connected.get_mut(&client)
    }

    /// Since when a client has been gone. `None` if it is connected, or within its grace period.
    pub fn gone_since(&self, client: u64, now: Instant) -> Option<Instant> {
        self.absence(client).filter(|it| now - it.began_at >= it.grace).map(|it| it.began_at)
    }

    /// Whether a client can't be expected to send an edit again. That it has closed its connections
    /// proves nothing here, since its process may connect again after a timeout.
    pub(super) fn is_lost(&self, client: u64, now: Instant) -> bool {
        self.absence(client).is_some_and(|it| now - it.began_at >= self.restart_grace)
    }

    fn absence(&self, client: u64) -> Option<Absence> {
        let (began_at, grace) = (self.started_at, self.restart_grace);
        let unseen = Absence { began_at, grace, joined_at: began_at };
        let absence = *self.disconnected.get(&client).unwrap_or(&unseen);
        (!self.connected.contains_key(&client)).then_some(absence)
    }

    /// Whether any connected client has this worker number, as a restarted worker does.
    pub(super) fn has_worker(&self, worker: usize) -> bool {
        self.connected.values().any(|it| it.hello.worker == Some(worker))
    }
}
