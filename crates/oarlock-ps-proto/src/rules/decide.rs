//! The leader's side of a commit: when a staged edit is decided, and when it is refused.

use std::sync::Arc;
use std::time::{Duration, Instant};

use oarlock_base::{ErrorKind, Result, errors};

use super::clients::Asking;
use super::coordinator::{Coordinator, Journal};
use crate::commit::{Decided, Followers, Outcome, Proposal, TableSummary};
use crate::dedup::EditId;
use crate::edit::{Decision, Edit, Rest, Source};
use crate::message::{Hello, NotReady, Poll, blocked, lost_changes};
use crate::record::Record;
use crate::state::State;

const FROZEN: &str = "a checkpoint to be loaded";

/// One request for a decision.
pub struct Ask<'a> {
    pub hello: &'a Hello,
    pub proposal: &'a Proposal,
    /// `None` if the leader is the only server.
    pub followers: Option<&'a Followers>,
    /// How long the edit has waited, in all.
    pub waited: Duration,
}

impl Ask<'_> {
    fn id(&self) -> Option<EditId> {
        self.proposal.number.map(|number| EditId { client: self.hello.client, number })
    }
}

impl Coordinator {
    /// A refusal is an outcome. After an error, it is unknown whether the edit will be applied.
    pub fn poll_decide(
        &mut self,
        ask: &Ask,
        log: &mut impl Journal,
        now: Instant,
    ) -> Poll<Outcome> {
        let outcome = self.poll_outcome(ask, log, now);
        outcome.map_err(|it| it.at_most(ask.waited, ask.hello.timeout))
    }

    /// The answer, with the decisions that the client must pass on or keep.
    pub fn decided(&self, ask: &Ask, outcome: Outcome, log: &impl Journal) -> Decided {
        let state = log.state();
        let mut own = Vec::new();
        if let Some(id) = ask.id().filter(|id| state.dedup.outcome(*id).is_some()) {
            for decision in state.decisions.iter().rev() {
                let Some(source) = decision.source(id) else { continue };
                own.insert(0, Arc::clone(decision));
                if source.first == 0 {
                    break;
                }
            }
        }
        let summary = |table: &String| {
            Some(TableSummary::of(table, state.tables.get(table)?, state.membership.generation))
        };
        let summaries = own.iter().flat_map(|it| &it.changes).filter_map(|it| summary(&it.0));
        let summaries = summaries.collect();
        let decisions = match (ask.followers, &outcome) {
            (_, Outcome::Waiting | Outcome::Behind(_)) => Vec::new(),
            (None, _) => own,
            // A later decision may need this client's next edit, which it can't stage before this ends.
            (Some(followers), _)
                if ask.id().is_some_and(|id| state.dedup.outcome(id).is_some()) =>
            {
                let first = own.first().map_or(0, |it| it.seq.saturating_sub(1));
                let last = own.last().map_or(0, |it| it.seq);
                let needed = state.decisions_after(followers.behind.min(first));
                needed.take_while(|it| it.seq <= last).cloned().collect()
            }
            (Some(followers), _) => state.decisions_after(followers.behind).cloned().collect(),
        };
        let taken = ask.id().map_or(0, |id| state.dedup.taken(id));
        Decided {
            outcome,
            taken,
            decisions,
            settled: state.settled,
            synced: log.synced(),
            summaries,
        }
    }

    /// Whether the log must be synced before that answer is sent. Other clients' edits depend on the
    /// tables, their modes and their workers' slots, so those must not be lost with the power.
    pub fn must_sync(&self, log: &impl Journal) -> bool {
        self.last_alteration.min(log.state().seq) > log.synced()
    }

    /// For a server that has no followers. With some, the next request for a decision does this.
    pub fn discard_orphans(&mut self, log: &mut impl Journal, now: Instant) {
        let Some(void) = self.void(self.orphans(log.state(), now), log.state(), now) else {
            return;
        };
        void.voided.iter().for_each(|id| log.discard(*id));
        if !void.sources.is_empty() {
            // If the disk is full, the next sweep tries again.
            let _ = self.commit(Decision { voided: Vec::new(), ..void }, None, log);
        }
    }

    /// The decision that ends these staged edits. One that is half applied can't be staged again, so it
    /// is refused, and only once its client can't be expected to come back and restore the rest.
    fn void(&self, mut orphans: Vec<EditId>, state: &State, now: Instant) -> Option<Decision> {
        orphans.sort_unstable();
        orphans.dedup();
        let mut void = Decision::default();
        for id in orphans {
            match state.staged(id).map_or(0, |it| it.done) {
                0 => void.voided.push(id),
                first if self.clients.is_lost(id.client, now) => {
                    void.sources.push(Source { id, first, then: Rest::Refused })
                }
                _ => {}
            }
        }
        Some(void).filter(|it| self.freezer.is_none() && *it != Decision::default())
    }

    fn poll_outcome(&mut self, ask: &Ask, log: &mut impl Journal, now: Instant) -> Poll<Outcome> {
        let (state, client) = (log.state(), ask.hello.client);
        if !ask.hello.is_member(&state.membership) {
            return match ask.id() {
                Some(_) => Ok(Outcome::Refused(loaded_meanwhile().failure().clone())),
                None => ask
                    .hello
                    .check_member(&state.membership)
                    .map(|()| Outcome::Applied)
                    .map_err(Into::into),
            };
        }
        if ask.followers.is_some_and(|it| it.leader != self.incarnation) {
            return Ok(Outcome::Outdated);
        } else if ask.id().is_some_and(|id| self.clients.overtakes(id)) {
            return Err(out_of_turn().into());
        }
        let is_behind = ask.followers.is_some_and(|it| it.ahead > state.seq);
        if is_behind && self.has_decided {
            return Err(lost_changes().into());
        }
        // The decisions that it lacks may need this client's next edit, so this one must end first.
        if let Some(outcome) = ask.id().and_then(|id| self.known_outcome(id, ask, state)) {
            return Ok(outcome);
        } else if is_behind {
            return Ok(Outcome::Behind(state.seq));
        } else if ask.proposal.restores.is_empty() {
            self.clients.note_asking(client, Asking::Decision(ask.proposal.number));
            self.recovery.poll_done(&self.clients, state, now)?;
        }
        if let Some(followers) = ask.followers {
            let is_waiting = self.clients.waiting(client).is_some();
            // The void may have taken this edit from a follower since it was staged.
            if followers.behind < state.last_void
                || !is_waiting && !state.remembers(followers.behind)
            {
                return Ok(Outcome::Outdated);
            }
            let orphans = [&followers.orphans[..], &self.orphans(state, now)].concat();
            let void = self.void(orphans, state, now).filter(|_| ask.proposal.restores.is_empty());
            if void.is_some_and(|it| self.commit(it, Some(followers), log).is_ok()) {
                return Ok(Outcome::Outdated);
            }
        }
        let Some(id) = ask.id() else { return Ok(Outcome::Applied) };
        let is_owed = !ask.proposal.restores.is_empty();
        let refusal = match self.poll_edit(id, ask, log, now) {
            Ok(outcome) => return Ok(outcome),
            // Its caller has been told what was applied, so it waits for workers and disks.
            Err(NotReady::Failed(error))
                if is_owed && matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::System) =>
            {
                return blocked(format!("a change to be restored, since {error}"));
            }
            Err(blocked @ NotReady::Blocked(..)) if is_owed => return Err(blocked),
            Err(not_ready) => match not_ready.at_most(ask.waited, ask.hello.timeout) {
                NotReady::Failed(error) => error,
                blocked => return Err(blocked),
            },
        };
        self.refuse(id, refusal, ask, log)
    }

    /// Commits decisions until the edit has been applied, or must wait. An error refuses it.
    fn poll_edit(
        &mut self,
        id: EditId,
        ask: &Ask,
        log: &mut impl Journal,
        now: Instant,
    ) -> Poll<Outcome> {
        // Each is tried once, so that one which takes no piece can't make this endless.
        let mut restores = &ask.proposal.restores[..];
        loop {
            let state = log.state();
            if let Some(outcome) = self.known_outcome(id, ask, state) {
                return Ok(outcome);
            } else if ask.proposal.withdraws && ask.proposal.restores.is_empty() {
                return Err(errors::new(ErrorKind::Aborted, "it was withdrawn").into());
            }
            let Some(staged) = state.staged(id) else { return Ok(Outcome::Outdated) };
            if staged.edit.generation != state.membership.generation {
                return Err(loaded_meanwhile().into());
            } else if self.freezer.is_some() {
                return blocked(FROZEN);
            }
            let is_next =
                |it: &Arc<Decision>| it.source(id).is_some_and(|it| it.first == staged.done);
            let restored = match restores.iter().position(is_next) {
                Some(at) => {
                    let lost = &restores[at];
                    restores = &restores[at + 1..];
                    self.recovery.poll_restore(lost, id, &mut self.clients, state, now)?
                }
                None => None,
            };
            let decision = match restored {
                Some(decision) => decision,
                None => {
                    self.clients.note_asking(id.client, Asking::Decision(Some(id.number)));
                    let end = ask.proposal.end(id);
                    errors::require(staged.done < end, || "its decisions are out of order".into())?;
                    self.poll_step(ask, end, log, now)?
                }
            };
            self.commit(decision, ask.followers, log)?;
        }
    }

    fn known_outcome(&mut self, id: EditId, ask: &Ask, state: &State) -> Option<Outcome> {
        let why = "it refused this change, and the reason was lost with the connection. Repeat it";
        // A client keeps more edits than the table remembers, and knows how those ended.
        let is_done = |it: &Arc<Decision>| it.source(id).is_some_and(|it| it.then == Rest::Done);
        let was_applied = state.dedup.outcome(id)?
            || state.dedup.taken(id) == 0 && ask.proposal.restores.iter().any(is_done);
        self.clients.note_handled(id);
        Some(match was_applied {
            true => Outcome::Applied,
            false => Outcome::Refused(errors::system(why).failure().clone()),
        })
    }

    fn refuse(
        &mut self,
        id: EditId,
        error: oarlock_base::Error,
        ask: &Ask,
        log: &mut impl Journal,
    ) -> Poll<Outcome> {
        if let Some(staged) = log.state().staged(id).cloned() {
            let (applied, refused) =
                staged.edit.pieces.split_at(staged.done.min(staged.edit.pieces.len()));
            if error.kind() == ErrorKind::Timeout {
                refused.iter().for_each(|piece| self.note_timeout(&piece.table));
            }
            if applied.is_empty() {
                log.discard(id);
            } else if self.freezer.is_some() {
                return blocked(FROZEN);
            } else {
                // Unless this is logged, a request that is sent again applies the first pieces again.
                let sources = vec![Source { id, first: staged.done, then: Rest::Refused }];
                self.commit(Decision { sources, ..Decision::default() }, ask.followers, log)
                    .or_else(|error| blocked(format!("its disk, since {error}")))?;
            }
        }
        self.clients.note_handled(id);
        Ok(Outcome::Refused(error.failure().clone()))
    }

    fn commit(
        &mut self,
        decision: Decision,
        followers: Option<&Followers>,
        log: &mut impl Journal,
    ) -> Result<()> {
        let settled = followers.map_or(u64::MAX, |it| it.synced).min(log.synced());
        let decision = Decision { seq: log.state().seq.saturating_add(1), settled, ..decision };
        let edits = || decision.changes.iter().map(|it| &it.1);
        if edits().any(|it| matches!(it, Edit::Define(_) | Edit::Drop | Edit::SetMode(_))) {
            self.note_alteration(log.state());
        }
        if edits().any(|it| matches!(it, Edit::Define(_))) {
            self.forget_dropped(log.state());
        }
        log.commit(Record::Decide(Arc::new(decision))).inspect(|()| self.has_decided = true)
    }
}

pub(super) fn out_of_turn() -> oarlock_base::Error {
    errors::system("an earlier change of this client's has yet to end")
}

pub(super) fn loaded_meanwhile() -> oarlock_base::Error {
    let why = "a checkpoint was loaded after this call began. Go on from that checkpoint";
    errors::new(ErrorKind::Aborted, why)
}
