//! One of a client's calls, as its `Committer` holds it.

use std::sync::Arc;
use std::time::Instant;

use oarlock_base::{Error, ErrorKind, Result, errors};
use oarlock_table::Payload;

use crate::commit::{Decided, Outcome, Proposal};
use crate::dedup::EditId;
use crate::edit::{Decision, EditRequest, Piece};
use crate::message::Request;

/// By server, an edit's pieces and their payload.
pub type Shares = Arc<[(Vec<Piece>, Arc<Payload>)]>;

/// A request for a server.
pub struct Outgoing {
    pub server: usize,
    pub request: Request,
    pub payload: Arc<Payload>,
}

pub(crate) struct Job<C> {
    pub(crate) caller: Option<C>,
    pub(crate) task: Task,
    /// With one server, that of its request.
    pub(crate) tag: Option<u64>,
    /// With several, when its wait for a decision began, or its wait for the followers.
    pub(crate) began_at: Option<Instant>,
}

pub(crate) enum Task {
    Edit(PendingEdit),
    CatchUp,
    Other,
}

#[derive(Clone)]
pub(crate) struct PendingEdit {
    pub(crate) number: u64,
    pub(crate) generation: u64,
    pub(crate) shares: Shares,
    pub(crate) was_sent: bool,
    /// Whether the leader has been asked to decide it.
    pub(crate) was_proposed: bool,
    /// Whether its caller got an error before the outcome was known.
    pub(crate) is_in_doubt: bool,
    /// Why a server has not staged it.
    pub(crate) refusal: Option<(usize, Error)>,
    /// As the leader has last said.
    pub(crate) outcome: Option<Result<(), (usize, Error)>>,
    pub(crate) decisions: Vec<Arc<Decision>>,
    /// How many of its pieces have been applied.
    pub(crate) taken: usize,
    /// All servers have it on disk once they have synced this sequence number.
    pub(crate) seq: u64,
    /// Whether it has been through its rounds once, so that any others only restore it.
    pub(crate) has_ended: bool,
    /// Whether the leader has ever said that it was applied.
    was_applied: bool,
}

impl Outgoing {
    pub(crate) fn new(server: usize, request: Request) -> Outgoing {
        Outgoing { server, request, payload: Arc::default() }
    }
}

impl<C> Job<C> {
    pub fn unawaited(task: Task) -> Job<C> {
        Job { caller: None, task, tag: None, began_at: None }
    }

    pub fn edit(&self) -> Option<&PendingEdit> {
        if let Task::Edit(edit) = &self.task { Some(edit) } else { None }
    }

    pub fn edit_mut(&mut self) -> Option<&mut PendingEdit> {
        if let Task::Edit(edit) = &mut self.task { Some(edit) } else { None }
    }

    /// What a server stages.
    pub fn share(&mut self, server: usize) -> (Option<Arc<EditRequest>>, Arc<Payload>) {
        let Some(edit) = self.edit_mut() else { return Default::default() };
        edit.was_sent = true;
        let (PendingEdit { number, generation, .. }, (pieces, payload)) =
            (&*edit, &edit.shares[server]);
        let (pieces, is_decided) = (pieces.clone(), edit.was_applied || !edit.decisions.is_empty());
        let request = EditRequest { number: *number, generation: *generation, pieces, is_decided };
        (Some(request.into()), Arc::clone(payload))
    }

    pub fn proposal(&mut self) -> Proposal {
        let Some(edit) = self.edit_mut() else { return Proposal::default() };
        edit.was_proposed = true;
        let is_refused =
            edit.refusal.is_some() || edit.outcome.as_ref().is_some_and(Result::is_err);
        let withdraws = is_refused || edit.is_in_doubt;
        Proposal { number: Some(edit.number), withdraws, restores: edit.decisions.clone() }
    }

    /// The one request for a server that has no followers, and its tag.
    pub fn send_alone(&mut self, last_tag: &mut u64) -> (u64, Outgoing) {
        *last_tag += 1;
        let ((edit, payload), proposal) = (self.share(0), self.proposal());
        let request = Request::Edit { edit, proposal };
        (*self.tag.insert(*last_tag), Outgoing { server: 0, request, payload })
    }

    /// Notes that the leader has applied or refused the edit.
    pub fn note_decided(&mut self, client: u64, decided: &Decided) {
        let Some(edit) = self.edit_mut() else { return };
        let id = EditId { client, number: edit.number };
        edit.decisions =
            decided.decisions.iter().filter(|it| it.source(id).is_some()).cloned().collect();
        // It has none if they were all settled when the client asked.
        edit.seq = edit.decisions.last().map_or(0, |it| it.seq);
        edit.was_applied |= matches!(decided.outcome, Outcome::Applied);
        edit.taken =
            if edit.was_applied { edit.pieces() } else { decided.taken.min(edit.pieces()) };
        let (earlier, refusal) = (edit.outcome.take().and_then(Result::err), edit.refusal.take());
        edit.outcome = Some(match &decided.outcome {
            Outcome::Refused(failure) => Err(earlier.unwrap_or_else(|| {
                let (server, error) = refusal.unwrap_or_else(|| (0, Error::of(failure.clone())));
                (server, edit.explain(error))
            })),
            _ => Ok(()),
        });
    }
}

impl PendingEdit {
    pub fn new(number: u64, generation: u64, shares: Shares) -> PendingEdit {
        PendingEdit {
            number,
            generation,
            shares,
            was_sent: false,
            was_proposed: false,
            is_in_doubt: false,
            refusal: None,
            outcome: None,
            decisions: Vec::new(),
            taken: 0,
            seq: 0,
            has_ended: false,
            was_applied: false,
        }
    }

    pub fn pieces(&self) -> usize {
        self.shares[0].0.len()
    }

    /// Adds to a refusal which pieces were applied before it, if any were.
    fn explain(&self, error: Error) -> Error {
        let tables = Vec::from_iter(self.shares[0].0[..self.taken].iter().map(|it| &it.table));
        if tables.is_empty() || self.was_applied {
            return error;
        }
        let words = format!(
            "{error}. Only {tables:?} took this step. Repeating the push unchanged does the rest"
        );
        errors::reworded(&error, words)
    }

    /// The error, if it was applied once and has now been refused. A load's refusal loses nothing.
    pub fn loss(&self) -> Option<(usize, Error)> {
        let (server, error) = self.outcome.clone()?.err().filter(|_| self.was_applied)?;
        let why = format!(
            "a power loss has taken a change that it had acknowledged, and it can't be applied \
             again: {error}. Connect again and load a checkpoint"
        );
        (error.kind() != ErrorKind::Aborted).then(|| (server, errors::mismatch(why)))
    }
}
