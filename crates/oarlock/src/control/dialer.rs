//! Agreeing on one connection to a peer, when either end may dial and any address may be wrong.
//!
//! Each end of a new line says who it is. The lower rank then chooses the first line that it has
//! for the purpose, and closes any other.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use oarlock_link::{Hangup, LineId, Switchboard};
use serde::{Deserialize, Serialize};

use super::news::Notice;

/// How long one address has before the next is dialed beside it.
const STAGGER: Duration = Duration::from_millis(200);

/// How long after a failure an address is dialed again.
const RETRY: Duration = Duration::from_millis(100);

/// How often an address may answer and hang up before it counts as wrong. A rank does that too,
/// to a caller that is slow, or when it has chosen another line.
const HANGUPS_MAX: usize = 10;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    Hello { from: usize, to: usize, purpose: Purpose },
    Chosen,
    Notices(Vec<Notice>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Purpose {
    Control,
    Data,
}

/// A peer, and what the connection to it is for.
pub(super) type Goal = (usize, Purpose);

pub(super) struct Dialer {
    rank: usize,
    addresses: Vec<Vec<SocketAddr>>,
    pub(super) attempts: HashMap<Goal, Attempt>,
    /// Lines that this rank dialed, or whose other end has said who it is.
    candidates: HashMap<LineId, Candidate>,
    reached: HashSet<Goal>,
}

pub(super) struct Attempt {
    pub(super) began_at: Instant,
    pub(super) has_asked_for_call: bool,
    /// One for each address.
    dials: Vec<Dial>,
}

struct Dial {
    address: SocketAddr,
    line: Option<LineId>,
    due_at: Instant,
    failure: Option<Hangup>,
    hangups: usize,
}

#[derive(Clone, Copy)]
struct Candidate {
    goal: Goal,
    is_ours: bool,
}

impl Dialer {
    pub(super) fn new(rank: usize, addresses: Vec<Vec<SocketAddr>>) -> Dialer {
        let (attempts, candidates, reached) = Default::default();
        Dialer { rank, addresses, attempts, candidates, reached }
    }

    /// Begins to dial, from `start` on, unless the goal is reached or being tried for.
    pub(super) fn want(&mut self, goal: Goal, start: Instant) {
        if self.reached.contains(&goal) {
            return;
        }
        let dial = |(index, &address)| Dial {
            address,
            line: None,
            due_at: start + STAGGER * index as u32,
            failure: None,
            hangups: 0,
        };
        let dials = || self.addresses[goal.0].iter().enumerate().map(dial).collect();
        self.attempts.entry(goal).or_insert_with(|| Attempt {
            began_at: start,
            has_asked_for_call: false,
            dials: dials(),
        });
    }

    /// Stops trying for a goal.
    pub(super) fn give_up(&mut self, goal: Goal, switchboard: &mut Switchboard<Message>) {
        self.attempts.remove(&goal);
        for (line, _) in self.candidates.extract_if(|_, candidate| candidate.goal == goal) {
            switchboard.close(line);
        }
    }

    /// Makes the dials that are due, and returns when the next is.
    pub(super) fn dial(
        &mut self,
        now: Instant,
        switchboard: &mut Switchboard<Message>,
    ) -> Option<Instant> {
        for (&goal, attempt) in &mut self.attempts {
            for dial in
                attempt.dials.iter_mut().filter(|dial| dial.line.is_none() && dial.due_at <= now)
            {
                match switchboard.dial(dial.address) {
                    Ok(line) => {
                        dial.line = Some(line);
                        self.candidates.insert(line, Candidate { goal, is_ours: true });
                    }
                    Err(error) => (dial.due_at, dial.failure) = (now + RETRY, Some(error.into())),
                }
            }
        }
        let dials = self.attempts.values().flat_map(|attempt| &attempt.dials);
        dials.filter(|dial| dial.line.is_none()).map(|dial| dial.due_at).min()
    }

    pub(super) fn handle_opened(&mut self, line: LineId, switchboard: &mut Switchboard<Message>) {
        if let Some(&Candidate { goal: (to, purpose), .. }) = self.candidates.get(&line) {
            switchboard.send([line], &Message::Hello { from: self.rank, to, purpose });
        }
    }

    pub(super) fn handle_closed(&mut self, line: LineId, hangup: Hangup, now: Instant) {
        let attempt = self.candidates.remove(&line).and_then(|it| self.attempts.get_mut(&it.goal));
        let mut dials = attempt.into_iter().flat_map(|attempt| &mut attempt.dials);
        if let Some(dial) = dials.find(|dial| dial.line == Some(line)) {
            (dial.line, dial.due_at, dial.failure) = (None, now + RETRY, Some(hangup));
            dial.hangups += 1;
        }
    }

    /// Takes a message on a line that has not been chosen, and returns its goal if it now is.
    pub(super) fn handle_message(
        &mut self,
        line: LineId,
        message: &Message,
        switchboard: &mut Switchboard<Message>,
    ) -> Option<Goal> {
        let (rank, known) = (self.rank, self.candidates.get(&line).copied());
        let goal = match (message, known) {
            (Message::Chosen, Some(Candidate { goal, .. })) if goal.0 < rank => goal,
            (&Message::Hello { from, to, purpose }, _)
                if to == rank
                    && from != rank
                    && from < self.addresses.len()
                    && known.is_none_or(|it| it.is_ours && it.goal == (from, purpose))
                    && !self.reached.contains(&(from, purpose)) =>
            {
                if known.is_none() {
                    self.candidates
                        .insert(line, Candidate { goal: (from, purpose), is_ours: false });
                    switchboard.send([line], &Message::Hello { from: rank, to: from, purpose });
                }
                if from < rank {
                    return None;
                }
                switchboard.send([line], &Message::Chosen);
                (from, purpose)
            }
            _ => {
                switchboard.close(line);
                self.handle_closed(
                    line,
                    io::Error::other("another rank answered").into(),
                    Instant::now(),
                );
                return None;
            }
        };
        self.candidates.remove(&line);
        self.reached.insert(goal);
        self.give_up(goal, switchboard);
        Some(goal)
    }
}

impl Attempt {
    /// Whether every address has failed, and none is being tried now.
    pub(super) fn is_failing(&self) -> bool {
        self.dials.iter().all(|dial| dial.line.is_none() && dial.has_failed())
    }

    /// Whether a host has said that nothing listens there.
    pub(super) fn was_refused(&self) -> bool {
        let is_refusal = |dial: &Dial| match &dial.failure {
            Some(Hangup::Broken(error)) => error.kind() == ErrorKind::ConnectionRefused,
            _ => false,
        };
        self.is_failing() && self.dials.iter().any(is_refusal)
    }

    /// What came of each address.
    pub(super) fn describe(&self) -> String {
        let outcome = |dial: &Dial| match &dial.failure {
            Some(failure) => format!("{}: {failure}", dial.address),
            None => format!("{}: no answer", dial.address),
        };
        let outcomes: Vec<String> = self.dials.iter().map(outcome).collect();
        if outcomes.is_empty() {
            "it has no address that is not also this host's".into()
        } else {
            outcomes.join("; ")
        }
    }
}

impl Dial {
    fn has_failed(&self) -> bool {
        self.failure.as_ref().is_some_and(|it| !it.is_by_peer() || self.hangups >= HANGUPS_MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_that_hangs_up_gets_more_tries_than_one_that_refuses() {
        let is_failing = |failure: Hangup, hangups| {
            let (address, now) = (([127, 0, 0, 1], 1).into(), Instant::now());
            let dial = Dial { address, line: None, due_at: now, failure: Some(failure), hangups };
            Attempt { began_at: now, has_asked_for_call: false, dials: vec![dial] }.is_failing()
        };
        let broken = |kind: ErrorKind| Hangup::Broken(kind.into());
        assert!(!is_failing(Hangup::Closed, 1));
        assert!(!is_failing(broken(ErrorKind::ConnectionReset), 1));
        assert!(is_failing(Hangup::Closed, HANGUPS_MAX));
        assert!(is_failing(broken(ErrorKind::ConnectionRefused), 1));
    }
}
