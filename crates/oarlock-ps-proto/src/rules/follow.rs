//! Staging an edit, and applying the decisions that a client brings from another server.

use std::sync::Arc;
use std::time::{Duration, Instant};

use oarlock_base::{Result, log};

use super::coordinator::{Coordinator, Journal};
use super::decide::{loaded_meanwhile, out_of_turn};
use super::recovery::poll_gone;
use crate::commit::{Apply, Position};
use crate::dedup::EditId;
use crate::edit::{Decision, EditRequest};
use crate::message::{Hello, NotReady, Poll, lost_changes};
use crate::record::Record;
use crate::state::State;

impl Coordinator {
    /// Whether an edit must be logged, which it need not if the server has it or has applied it.
    pub fn should_stage(
        &mut self,
        hello: &Hello,
        edit: &EditRequest,
        state: &State,
    ) -> Result<bool> {
        let id = EditId { client: hello.client, number: edit.number };
        if state.dedup.outcome(id).is_some() {
            return Ok(false);
        }
        // The client of a half applied edit would never learn that it was replaced.
        let earlier = state.staged.get(&hello.client).filter(|it| it.edit.number != edit.number);
        if earlier.is_some_and(|it| it.done > 0) || self.clients.overtakes(id) {
            return Err(out_of_turn());
        } else if edit.is_decided && hello.server_ids.len() == 1 {
            self.clients.note_restoring(id);
        }
        // The followers' copies may be in doubt until the client asks again.
        self.clients.stop_waiting(hello.client);
        let is_current = edit.is_decided || edit.generation == state.membership.generation;
        if !is_current || !hello.is_member(&state.membership) {
            return Err(loaded_meanwhile());
        }
        Ok(state.staged(id).is_none())
    }

    /// Notes which incarnation of the leader a client is about to ask.
    pub fn note_leader(&mut self, hello: &Hello, leader: u64) {
        if hello.server_index > 0 && std::mem::replace(&mut self.leader, leader) != leader {
            self.token = self.token.wrapping_add(1);
        }
    }

    pub fn position(&self, log: &impl Journal, now: Instant) -> Position {
        let (state, token) = (log.state(), self.token);
        let orphans = self.orphans(state, now);
        Position { seq: state.seq, synced: log.synced(), token, orphans, ..Position::default() }
    }

    /// Ready once the decisions have been applied, or this client must do something else first.
    pub fn poll_apply(
        &mut self,
        (hello, apply, waited): (&Hello, &Apply, Duration),
        log: &mut impl Journal,
        now: Instant,
    ) -> Poll<Position> {
        hello
            .check_member(&log.state().membership)
            .or_else(|error| if apply.decisions.is_empty() { Ok(()) } else { Err(error) })?;
        // A leader takes decisions from a follower only until it has made one of its own.
        if apply.token != self.token || self.has_decided && hello.server_index == 0 {
            return Ok(self.position(log, now));
        }
        for decision in &apply.decisions {
            let applied = self.poll_decision(hello.client, decision, log, now);
            if !applied.map_err(|it| it.at_most(waited, hello.timeout))? {
                return Ok(Position { lacks_edit: true, ..self.position(log, now) });
            }
        }
        apply
            .discard
            .into_iter()
            .for_each(|number| log.discard(EditId { client: hello.client, number }));
        Ok(self.position(log, now))
    }

    /// Returns false if it needs an edit of the `carrier`'s.
    fn poll_decision(
        &mut self,
        carrier: u64,
        decision: &Arc<Decision>,
        log: &mut impl Journal,
        now: Instant,
    ) -> Poll<bool> {
        let state = log.state();
        if decision.seq <= state.seq {
            return Ok(true);
        } else if decision.seq - 1 > state.seq {
            return Err(lost_changes().into());
        }
        let missing = decision.sources.iter().filter(|it| state.staged(it.id).is_none());
        let missing =
            Vec::from_iter(missing.filter(|_| decision.changes.iter().any(|it| it.1.has_keys())));
        let mut awaited = missing.iter().filter(|it| !self.clients.has_given_up(it.id, state));
        if awaited.clone().any(|it| it.id.client == carrier) {
            return Ok(false);
        }
        awaited.try_for_each(|source| poll_gone(source, &self.clients, now))?;
        let is_lost = !missing.is_empty();
        // The other servers have applied it, so this one waits for room on its disk.
        let record = Record::Decide(Arc::clone(decision));
        log.commit(record)
            .map_err(|it| NotReady::Blocked(format!("its disk, since {it}"), Vec::new()))?;
        if is_lost {
            log::warn(
                "a power loss has taken this server's share of a push, and its client is gone. The \
                 other servers keep theirs. With `--sync always` none is lost",
            );
        }
        Ok(true)
    }

    /// The staged edits whose clients are gone.
    pub fn orphans(&self, state: &State, now: Instant) -> Vec<EditId> {
        let staged =
            state.staged.iter().map(|(&client, it)| EditId { client, number: it.edit.number });
        staged.filter(|id| self.clients.gone_since(id.client, now).is_some()).collect()
    }
}
