//! One attempt to take an edit, or a catch-up, through the steps of a commit on several servers.

use std::sync::Arc;
use std::time::Duration;

use oarlock_base::{Error, Result};

use crate::commit::{Apply, Decided, Followers, LARGE_BYTES_MIN, Outcome, Position};
use crate::edit::Decision;
use crate::job::{Job, Outgoing};
use crate::message::{Answer, Request, lost_changes, unexpected};

pub(crate) struct Round {
    client: u64,
    /// The incarnation that the followers are told.
    leader: u64,
    /// What was known to be settled before the round began.
    settled: u64,
    phase: Phase,
    /// By server, its answer to the staging.
    positions: Vec<Position>,
    /// How many answers the phase waits for.
    awaited: usize,
}

enum Phase {
    Staging {
        is_in_order: bool,
    },
    Deciding,
    /// Asking a follower for the decisions that the leader has lost.
    Fetching,
    /// Passing those to the leader.
    Adopting,
    /// With `ends` false, another round follows.
    Applying {
        decisions: Vec<Arc<Decision>>,
        discard: Option<u64>,
        ends: bool,
    },
}

pub(crate) enum Next {
    Send(Vec<Outgoing>),
    Restart,
    /// An error comes with its server.
    End(Result<(), (usize, Error)>),
}

impl Round {
    pub fn begin<C>(
        job: &mut Job<C>,
        (client, servers): (u64, usize),
        leader: u64,
        settled: u64,
    ) -> (Round, Vec<Outgoing>) {
        let shares = job.edit().map_or(&[][..], |it| &it.shares);
        let is_in_order = shares.iter().any(|(_, payload)| payload.bytes() >= LARGE_BYTES_MIN);
        let (phase, positions) =
            (Phase::Staging { is_in_order }, vec![Position::default(); servers]);
        let round = Round { client, leader, settled, phase, positions, awaited: servers };
        let requests = (0..if is_in_order { 1 } else { servers }).map(|it| round.stage(job, it));
        let requests = requests.collect();
        (round, requests)
    }

    pub fn handle_answer<C>(
        &mut self,
        job: &mut Job<C>,
        server: usize,
        answer: Result<Answer>,
        waited: Duration,
    ) -> Next {
        match (&self.phase, answer) {
            (_, Err(error)) => Next::End(Err((server, error))),
            (&Phase::Staging { is_in_order }, Ok(Answer::Position(mut position))) => {
                if position.lacks_edit {
                    return Next::Restart;
                } else if position.seq < self.settled {
                    return Next::End(Err((server, lost_changes())));
                }
                if let (Some(edit), Some(failure)) = (job.edit_mut(), position.refusal.take()) {
                    edit.refusal.get_or_insert((server, Error::of(failure)));
                }
                self.positions[server] = position;
                self.awaited -= 1;
                match self.awaited {
                    0 => self.decide(job, waited),
                    _ => {
                        Next::Send(Vec::from_iter(is_in_order.then(|| self.stage(job, server + 1))))
                    }
                }
            }
            (Phase::Deciding, Ok(Answer::Decided(decided))) => self.follow(job, decided, waited),
            // The follower has forgotten them, so the leader had them on disk once.
            (Phase::Fetching, Ok(Answer::Decisions(decisions))) if decisions.is_empty() => {
                Next::End(Err((0, lost_changes())))
            }
            (Phase::Fetching, Ok(Answer::Decisions(decisions))) => {
                self.phase = Phase::Adopting;
                let apply = Apply { token: self.leader, decisions, discard: None, waited };
                Next::Send(vec![Outgoing::new(0, Request::Apply(apply))])
            }
            (Phase::Adopting, Ok(Answer::Position(_))) => Next::Restart,
            (Phase::Applying { decisions, ends, .. }, Ok(Answer::Position(position))) => {
                if position.lacks_edit || position.token != self.positions[server].token {
                    return Next::Restart;
                } else if decisions.last().is_some_and(|last| position.seq < last.seq) {
                    return Next::Send(self.applies(server..server + 1, waited));
                }
                self.awaited -= 1;
                match (self.awaited, ends) {
                    (0, true) => Next::End(Ok(())),
                    (0, false) => Next::Restart,
                    _ => Next::Send(Vec::new()),
                }
            }
            _ => Next::End(Err((server, unexpected()))),
        }
    }

    fn stage<C>(&self, job: &mut Job<C>, server: usize) -> Outgoing {
        let (edit, payload) = job.share(server);
        Outgoing { server, request: Request::Stage { edit, leader: self.leader }, payload }
    }

    fn decide<C>(&mut self, job: &mut Job<C>, waited: Duration) -> Next {
        let all = || self.positions[1..].iter();
        let mut orphans = Vec::from_iter(all().flat_map(|it| it.orphans.iter().copied()));
        orphans.sort_unstable();
        orphans.dedup();
        let followers = Followers {
            leader: self.leader,
            behind: all().map(|it| it.seq).min().unwrap_or(0),
            ahead: all().map(|it| it.seq).max().unwrap_or(0),
            synced: all().map(|it| it.synced).min().unwrap_or(0),
            orphans,
            waited,
        };
        self.phase = Phase::Deciding;
        Next::Send(vec![Outgoing::new(0, Request::Decide { proposal: job.proposal(), followers })])
    }

    fn follow<C>(&mut self, job: &mut Job<C>, decided: Decided, waited: Duration) -> Next {
        let servers = self.positions.len();
        match decided.outcome {
            Outcome::Waiting => self.decide(job, waited),
            Outcome::Behind(after) => {
                let server = (1..servers).max_by_key(|&it| self.positions[it].seq).unwrap_or(0);
                self.phase = Phase::Fetching;
                Next::Send(vec![Outgoing::new(server, Request::Decisions { after })])
            }
            Outcome::Outdated => self.apply(decided.decisions, None, false),
            Outcome::Applied | Outcome::Refused(_) => {
                job.note_decided(self.client, &decided);
                let is_refused = matches!(decided.outcome, Outcome::Refused(_));
                let discard = job.edit().map(|it| it.number).filter(|_| is_refused);
                job.began_at = None;
                self.apply(decided.decisions, discard, true)
            }
        }
    }

    fn apply(&mut self, decisions: Vec<Arc<Decision>>, discard: Option<u64>, ends: bool) -> Next {
        self.phase = Phase::Applying { decisions, discard, ends };
        self.awaited = self.positions.len();
        Next::Send(self.applies(0..self.awaited, Duration::ZERO))
    }

    /// The leader gets one too, and answers once its rows have changed.
    fn applies(&self, servers: std::ops::Range<usize>, waited: Duration) -> Vec<Outgoing> {
        let Phase::Applying { decisions, discard, .. } = &self.phase else { return Vec::new() };
        let apply = |server: usize| {
            let Position { seq, token, .. } = self.positions[server];
            let is_needed = |it: &&Arc<Decision>| it.seq > seq && server > 0;
            let decisions = decisions.iter().filter(is_needed).cloned().collect();
            Outgoing::new(
                server,
                Request::Apply(Apply { token, decisions, discard: *discard, waited }),
            )
        };
        servers.map(apply).collect()
    }
}
