//! The client's side of a commit, with no socket, lock or clock. `commit.rs` describes the steps.
//!
//! With several servers, a client's calls take their turns: an edit goes through its rounds, and only
//! then is the next call sent. With one server, all are sent at once.
//!
//! An edit is kept until all servers have it on disk. If one comes back without it, the edit goes
//! through the same rounds again.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oarlock_base::{Error, ErrorKind, Result};
use oarlock_table::Layout;

use crate::commit::{Decided, Outcome};
use crate::edit::{Edit, Piece};
use crate::job::{Job, Outgoing, PendingEdit, Shares, Task};
use crate::message::{Answer, Welcome, lost_changes, unexpected};
use crate::repeats::{Raised, Repeats};
use crate::round::{Next, Round};

/// `C` stands for whoever waits for a call.
pub struct Committer<C> {
    client: u64,
    /// By server, from its last welcome.
    incarnations: Vec<Option<u64>>,
    /// By server, the last sequence number that it has on disk.
    synced: Vec<u64>,
    /// No server can be behind this, unless it has lost what it had on disk.
    settled: u64,
    last_number: u64,
    /// The number of the last edit that was applied, and is no longer kept.
    released: u64,
    /// The first is under way. With one server, all are.
    jobs: VecDeque<Job<C>>,
    round: Option<Round>,
    last_tag: u64,
    /// Edits that were applied, oldest first.
    kept: VecDeque<PendingEdit>,
    repeats: Repeats,
    /// How many jobs have a caller, and since when the first has had its turn.
    callers: (usize, Option<Instant>),
    has_failed: bool,
    outputs: Vec<Output<C>>,
}

/// What the owner must do, in order.
pub enum Output<C> {
    /// Queue the request, and pass its answer to `handle_answer` with this tag.
    Send(u64, Outgoing),
    /// The same, but ahead of all that is queued for the server.
    SendFirst(Vec<(u64, Outgoing)>),
    /// The turn of a call that is no edit has come: send its requests.
    Release(C),
    /// An error comes with its server.
    Finish(C, Result<(), (usize, Error)>),
    /// The client can't go on. Call `abandon`.
    Fail(usize, Error),
}

/// What has become of a call that is given up.
pub enum Fate {
    Known(Result<(), (usize, Error)>),
    NotApplied,
    Unknown,
}

impl<C> Committer<C> {
    pub fn new(client: u64, servers: usize) -> Committer<C> {
        Committer {
            client,
            incarnations: vec![None; servers],
            synced: vec![0; servers],
            settled: 0,
            last_number: 0,
            released: 0,
            jobs: VecDeque::new(),
            round: None,
            last_tag: 0,
            kept: VecDeque::new(),
            repeats: Repeats::default(),
            callers: (0, None),
            has_failed: false,
            outputs: Vec::new(),
        }
    }

    pub fn client(&self) -> u64 {
        self.client
    }

    pub fn take_outputs(&mut self) -> Vec<Output<C>> {
        mem::take(&mut self.outputs)
    }

    /// How many calls have yet to be sent or to end.
    pub fn calls(&self) -> usize {
        self.callers.0
    }

    /// Since when a caller has been waiting. Work that nobody waits for has no timeout.
    pub fn awaited_since(&self) -> Option<Instant> {
        self.callers.1
    }

    /// Whether any edit has yet to end.
    pub fn is_editing(&self) -> bool {
        self.jobs.iter().any(|it| it.edit().is_some())
    }

    /// Whether a power loss could take an edit.
    pub fn keeps_edits(&self) -> bool {
        !self.kept.is_empty() || self.is_editing()
    }

    /// For a hello: the least number that may be sent again, and the last that is known to be decided
    /// and may be lost.
    pub fn open_numbers(&self) -> (u64, u64) {
        let edits = || self.kept.iter().chain(self.jobs.iter().filter_map(Job::edit));
        let first = edits().next().map_or(self.last_number + 1, |it| it.number);
        (first, edits().rfind(|it| !it.decisions.is_empty()).map_or(0, |it| it.number))
    }

    /// The edit that a client must end with if its last one was refused or withdrawn, which no log
    /// shows. A worker that restores a step with that one would wait for it, and then go on without it.
    pub fn final_edit(&self) -> Option<Shares> {
        let piece =
            Piece { table: String::new(), layout: Layout::Sparse(0), edit: Edit::Noop, keys: 0 };
        let last_applied = self.kept.back().map_or(self.released, |it| it.number);
        (last_applied < self.last_number)
            .then(|| vec![(vec![piece], Arc::default()); self.synced.len()].into())
    }

    /// The pushes that raised and yet were applied, for the client that takes this one's place.
    pub fn take_raised(&mut self) -> Vec<Raised> {
        self.repeats.take_all()
    }

    /// The next edit repeats one of an earlier client's.
    pub fn expect_repeat(&mut self, raised: Raised) {
        self.repeats.insert(raised, self.last_number + 1);
    }

    pub fn submit_edit(&mut self, caller: C, shares: Shares, generation: u64, now: Instant) {
        let mut edit = PendingEdit::new(self.last_number + 1, generation, shares);
        let is_under_way = |number| {
            self.jobs.iter().filter_map(Job::edit).any(|it| it.number == number && !it.has_ended)
        };
        if !self.repeats.trim(&mut edit, is_under_way) {
            return self.outputs.push(Output::Finish(caller, Ok(())));
        }
        self.last_number = edit.number;
        self.submit(Some(caller), Task::Edit(edit), now);
    }

    /// Brings all servers up to the leader's last decision.
    pub fn submit_catch_up(&mut self, caller: Option<C>, now: Instant) {
        let is_queued = self.jobs.iter().any(|it| matches!(it.task, Task::CatchUp));
        if caller.is_some() || !is_queued {
            self.submit(caller, Task::CatchUp, now);
        }
    }

    /// For a call that is no edit, and must follow the earlier ones.
    pub fn submit_other(&mut self, caller: C, now: Instant) {
        match self.is_alone() {
            true => self.outputs.push(Output::Release(caller)),
            false => self.submit(Some(caller), Task::Other, now),
        }
    }

    /// Notes what a server has on disk.
    pub fn note_synced(&mut self, server: usize, synced: u64) {
        self.synced[server] = synced;
        let all = self.synced.iter().copied().min().unwrap_or(0);
        while let Some(edit) = self.kept.pop_front_if(|it| it.seq <= all) {
            self.released = edit.number;
        }
    }

    /// If the server has restarted, `take_reads` must give the unanswered reads that were sent to
    /// it. They wait until it has all that this client has seen. It must also drop this committer's
    /// requests to that server, which could replace an earlier edit whose decision was lost there.
    pub fn handle_welcome(
        &mut self,
        server: usize,
        welcome: &Welcome,
        take_reads: impl FnOnce() -> Vec<C>,
        now: Instant,
    ) -> Result<()> {
        let earlier = self.incarnations[server].replace(welcome.incarnation);
        if earlier == Some(welcome.incarnation) || earlier.is_none() && self.last_number == 0 {
            self.advance(now);
            return Ok(());
        } else if welcome.last_applied < self.released {
            return Err(lost_changes());
        }
        let first_lost = self.kept.partition_point(|it| it.number <= welcome.last_applied);
        if server == 0 {
            // Another worker of its step may have restored an edit, under a later sequence number.
            self.kept.iter_mut().take(first_lost).for_each(|it| it.seq = it.seq.max(welcome.seq));
        }
        let mut jobs =
            Vec::from_iter(self.kept.drain(first_lost..).map(Task::Edit).map(Job::unawaited));
        if self.is_alone() {
            // The catch-up only holds back the reads. It must not overtake an edit that is being restored.
            if !self.jobs.iter().filter_map(Job::edit).any(|it| it.has_ended) {
                jobs.push(Job::unawaited(Task::CatchUp));
            }
            let sends = jobs.iter_mut().map(|job| job.send_alone(&mut self.last_tag));
            self.outputs.push(Output::SendFirst(sends.collect()));
        } else {
            // A catch-up may need any edit that has been proposed, so those come first.
            let begun = self.jobs.iter().take_while(|it| it.edit().is_some_and(|it| it.was_sent));
            jobs.extend(self.jobs.drain(..begun.count()));
            jobs.push(Job::unawaited(Task::CatchUp));
            let reads = take_reads().into_iter();
            jobs.extend(reads.map(|caller| self.job(Some(caller), Task::Other, now)));
            self.round = None;
        }
        jobs.into_iter().rev().for_each(|job| self.jobs.push_front(job));
        self.advance(now);
        Ok(())
    }

    pub fn handle_answer(&mut self, tag: u64, server: usize, answer: Result<Answer>, now: Instant) {
        let synced = match &answer {
            Ok(Answer::Position(it)) => Some(it.synced),
            Ok(Answer::Decided(it)) => Some(it.synced),
            _ => None,
        };
        if let Ok(Answer::Decided(decided)) = &answer {
            self.settled = self.settled.max(decided.settled);
        }
        if self.is_alone() {
            self.handle_alone(tag, answer, now);
        } else if tag == self.last_tag
            && let (Some(round), Some(job)) = (&mut self.round, self.jobs.front_mut())
        {
            let since = self.callers.1.map(|since| since.max(*job.began_at.get_or_insert(now)));
            let waited = since.map_or(Duration::ZERO, |since| now - since);
            match round.handle_answer(job, server, answer, waited) {
                Next::Send(requests) => self.send(requests),
                Next::Restart => self.round = None,
                Next::End(outcome) => {
                    self.round = None;
                    self.end(0, outcome, now);
                }
            }
        }
        synced.into_iter().for_each(|synced| self.note_synced(server, synced));
        self.advance(now);
    }

    /// Gives up all calls, and returns each caller with its call's fate. What is left is
    /// for a later client that takes this one's id: it finishes the edits that were decided, and
    /// withdraws those that were only sent.
    pub fn abandon(&mut self) -> Vec<(C, Fate)> {
        let mut callers = Vec::new();
        for mut job in mem::take(&mut self.jobs) {
            let mut fate = Fate::NotApplied;
            if let Some(edit) = job.edit_mut() {
                edit.is_in_doubt |= edit.outcome.is_none();
                let if_unknown = if edit.was_proposed { Fate::Unknown } else { Fate::NotApplied };
                fate = edit.outcome.clone().map_or(if_unknown, Fate::Known);
            }
            callers.extend(job.caller.take().map(|caller| (caller, fate)));
            self.jobs.extend(Some(job).filter(|it| it.edit().is_some_and(|it| it.was_sent)));
        }
        (self.round, self.callers, self.has_failed) = (None, (0, None), false);
        self.jobs.iter_mut().for_each(|job| (job.tag, job.began_at) = (None, None));
        // Each server then counts as restarted, which it may have.
        self.incarnations.fill(None);
        callers
    }

    /// For a client that leaves.
    pub fn forget_edits(&mut self) {
        (self.released, self.kept) = (0, VecDeque::new());
        self.jobs.retain(|it| it.edit().is_none());
        self.round = None;
    }

    fn is_alone(&self) -> bool {
        self.synced.len() == 1
    }

    fn job(&mut self, caller: Option<C>, task: Task, now: Instant) -> Job<C> {
        if caller.is_some() {
            self.callers = (self.callers.0 + 1, self.callers.1.or(Some(now)));
        }
        Job { caller, ..Job::unawaited(task) }
    }

    fn submit(&mut self, caller: Option<C>, task: Task, now: Instant) {
        let job = self.job(caller, task, now);
        self.jobs.push_back(job);
        self.advance(now);
    }

    /// Begins what may begin.
    fn advance(&mut self, now: Instant) {
        if self.has_failed {
            return;
        } else if self.is_alone() {
            let first_unsent = self.jobs.partition_point(|it| it.tag.is_some());
            for job in self.jobs.range_mut(first_unsent..) {
                let (tag, request) = job.send_alone(&mut self.last_tag);
                self.outputs.push(Output::Send(tag, request));
            }
            return;
        }
        while let (None, Some(job)) = (&self.round, self.jobs.front_mut()) {
            if let Task::Other = job.task {
                let caller = self.remove(0, now).caller;
                self.outputs.extend(caller.map(Output::Release));
                continue;
            }
            // The leader refuses an incarnation that is not its own, and the round is then repeated.
            let (leader, servers) = (self.incarnations[0].unwrap_or(0), self.synced.len());
            job.began_at.get_or_insert(now);
            let (round, requests) = Round::begin(job, (self.client, servers), leader, self.settled);
            (self.round, self.last_tag) = (Some(round), self.last_tag + 1);
            self.send(requests);
        }
    }

    fn send(&mut self, requests: Vec<Outgoing>) {
        self.outputs.extend(requests.into_iter().map(|it| Output::Send(self.last_tag, it)));
    }

    fn handle_alone(&mut self, tag: u64, answer: Result<Answer>, now: Instant) {
        let Some(at) = self.jobs.iter().position(|it| it.tag == Some(tag)) else { return };
        let outcome = match answer {
            Ok(Answer::Decided(
                decided @ Decided { outcome: Outcome::Applied | Outcome::Refused(_), .. },
            )) => {
                self.jobs[at].note_decided(self.client, &decided);
                Ok(())
            }
            Ok(_) => Err((0, unexpected())),
            Err(error) => Err((0, error)),
        };
        self.end(at, outcome, now);
    }

    fn remove(&mut self, at: usize, now: Instant) -> Job<C> {
        let job = self.jobs.remove(at).expect("the job exists");
        self.callers.0 -= usize::from(job.caller.is_some());
        self.callers.1 = self
            .callers
            .1
            .filter(|_| self.callers.0 > 0)
            .map(|it| if job.caller.is_some() { now } else { it });
        job
    }

    /// `rounds` is an error if the job could not be taken to its end.
    fn end(&mut self, at: usize, rounds: Result<(), (usize, Error)>, now: Instant) {
        let edit = self.jobs[at].edit();
        let fault = match (&rounds, edit) {
            // Only a load cures a mismatch, and this client may be the one to make it.
            (Err((_, error)), _)
                if error.kind() == ErrorKind::Mismatch
                    && edit.is_none_or(|it| !it.was_proposed) =>
            {
                None
            }
            (Err(fault), _) => Some(fault.clone()),
            (Ok(()), edit) => edit.and_then(PendingEdit::loss),
        };
        if let Some((server, error)) = fault {
            self.has_failed = true;
            return self.outputs.push(Output::Fail(server, error));
        }
        let Job { caller, task, .. } = self.remove(at, now);
        let mut outcome = rounds;
        if let Task::Edit(edit) = task {
            outcome = outcome.and_then(|()| edit.outcome.clone().unwrap_or(Ok(())));
            self.keep(edit, outcome.is_err());
        }
        self.outputs.extend(caller.map(|caller| Output::Finish(caller, outcome)));
    }

    fn keep(&mut self, mut edit: PendingEdit, has_failed: bool) {
        let has_raised = mem::take(&mut edit.is_in_doubt) || has_failed;
        if !mem::replace(&mut edit.has_ended, true) {
            self.repeats.note_end(&edit, has_raised);
        }
        if !has_failed || !edit.decisions.is_empty() {
            self.kept.push_back(edit);
        }
    }
}
