//! An operation together with the watch that is kept on it.

use std::sync::Arc;

use oarlock_control::Claim;
use oarlock_link::Topics;

use super::Group;
use super::pending::Ticket;
use super::vigil::{Stall, Subject, Vigil};
use crate::arena::{Arena, ArenaRun};
use crate::call::{Collective, Message};
use crate::operation::{Fault, Idle, MessageRun, PlanRun, Scratch};
use crate::trace::Slice;
use crate::wait::{Look, Progress};
use crate::{Error, Result};

/// What a group's collectives use, one at a time.
#[derive(Default)]
pub(super) struct Turn {
    /// How many have succeeded, which is the number of the next. Number 0 forms the group.
    pub(super) calls: u64,
    pub(super) arena: Option<Arena>,
    scratch: Scratch,
    /// The started collective that is under way.
    pub(super) current: Option<Box<(Collective, CollectiveTask, Arc<Ticket>)>>,
}

impl Turn {
    /// Frees the memory, and returns how many collectives succeeded.
    pub(super) fn close(&mut self, dead: &[usize]) -> u64 {
        let Turn { calls, arena, .. } = std::mem::take(self);
        if let Some(arena) = arena {
            arena.leave(dead);
        }
        calls
    }
}

pub(super) struct CollectiveTask {
    path: Path,
    vigil: Vigil,
    slice: Slice,
}

enum Path {
    Arena(ArenaRun),
    Plan(Box<PlanRun>),
}

impl CollectiveTask {
    #[inline]
    pub(super) fn begin(group: &Group, turn: &mut Turn, call: &Collective) -> CollectiveTask {
        group.board.journal.note_collective(turn.calls, call.fingerprint);
        let slice = Slice::of_collective(&group.party, turn.calls, call);
        let path = match turn.arena {
            Some(_) => Path::Arena(ArenaRun::default()),
            None => Path::Plan(Box::new(PlanRun::new(
                &group.party,
                call,
                turn.calls,
                &mut turn.scratch,
            ))),
        };
        CollectiveTask { path, vigil: Vigil::default(), slice }
    }

    /// Begins a blocking call, and returns its task unless it has already ended.
    #[inline(always)]
    pub(super) fn sprint(group: &Group, turn: &mut Turn, call: &Collective) -> Option<Self> {
        let (Some(arena), None) = (&mut turn.arena, group.party.job.trace.get()) else {
            return Some(Self::begin(group, turn, call));
        };
        let mut run = ArenaRun::default();
        group.board.journal.note_collective(turn.calls, call.fingerprint);
        if arena.sprint(call, &mut run) {
            turn.calls += 1;
            return None;
        }
        Some(CollectiveTask { path: Path::Arena(run), vigil: Vigil::default(), slice: Slice::NONE })
    }

    /// After an error, nothing uses the call's memory any more.
    #[inline]
    pub(super) fn poll(
        &mut self,
        group: &Group,
        turn: &mut Turn,
        call: &Collective,
        look: Look,
    ) -> Result<Progress> {
        let polled = match self.step(group, turn, call, look) {
            Ok(Progress::Blocked)
                if look == Look::Thorough || group.board.failure.get().is_some() =>
            {
                self.attend(group, turn, call)
            }
            Ok(progress) => Ok(progress),
            Err(fault) => Err(self.fail(group, turn, call, fault)),
        };
        self.slice.follow_collective(&polled);
        polled
    }

    #[inline]
    fn step(
        &mut self,
        group: &Group,
        turn: &mut Turn,
        call: &Collective,
        look: Look,
    ) -> std::result::Result<Progress, Fault> {
        if look == Look::Thorough {
            // Before any look: another thread may end one of a plan's transfers.
            let is_in_arena = matches!(self.path, Path::Arena(_));
            group.party.job.host.doorbell().arm(if is_in_arena {
                Topics::ARENA
            } else {
                Topics::LINK
            });
        }
        let progress = match (&mut self.path, &mut turn.arena) {
            (Path::Plan(run), _) => run.poll(&group.party, call, &mut turn.scratch, look)?,
            (Path::Arena(run), arena) => {
                arena.as_mut().expect("an arena outlasts its calls").poll(call, run)?
            }
        };
        turn.calls += u64::from(progress == Progress::Done);
        Ok(progress)
    }

    #[cold]
    fn attend(&mut self, group: &Group, turn: &mut Turn, call: &Collective) -> Result<Progress> {
        let (milestone, awaited) = match (&self.path, &turn.arena) {
            (Path::Plan(run), _) => (run.steps_taken(), run.awaited()),
            (Path::Arena(run), arena) => {
                (run.steps_taken(), arena.iter().flat_map(Arena::absent).collect())
            }
        };
        let is_in_arena = matches!(self.path, Path::Arena(_));
        let stall = Stall {
            subject: self.subject(turn, call),
            milestone,
            awaited,
            is_in_arena,
            is_idle: false,
        };
        let Err(claim) = self.vigil.inspect(group, &stall) else { return Ok(Progress::Blocked) };
        // What the call waits for may have come just before the bad news.
        match self.step(group, turn, call, Look::Quick) {
            Ok(Progress::Blocked) => Err(self.give_up(group, turn, call, *claim)),
            Ok(progress) => Ok(progress),
            Err(fault) => Err(self.fail(group, turn, call, fault)),
        }
    }

    fn subject(&self, turn: &Turn, call: &Collective) -> Subject {
        let fingerprint = match &self.path {
            Path::Plan(run) => run.fingerprint,
            Path::Arena(_) => call.fingerprint,
        };
        Subject::Collective { number: turn.calls, fingerprint }
    }

    #[cold]
    fn fail(&self, group: &Group, turn: &Turn, call: &Collective, fault: Fault) -> Error {
        self.give_up(group, turn, call, group.blame(self.subject(turn, call), fault))
    }

    #[cold]
    fn give_up(&self, group: &Group, turn: &Turn, call: &Collective, claim: Claim) -> Error {
        let error = group.fail(claim);
        if let (Path::Arena(run), Some(arena)) = (&self.path, &turn.arena) {
            arena.abandon(call, run);
        }
        group.party.withdraw();
        error
    }
}

pub(super) struct MessageTask {
    run: MessageRun,
    vigil: Vigil,
    slice: Slice,
    pub(super) has_waiter: bool,
}

impl MessageTask {
    pub(super) fn begin(group: &Group, message: Message) -> MessageTask {
        group.board.journal.note_message(&message);
        let slice = Slice::of_message(&group.party, &message);
        let run = MessageRun::post(&group.party, message);
        MessageTask { run, vigil: Vigil::default(), slice, has_waiter: true }
    }

    /// After an error, nothing uses the call's memory any more.
    pub(super) fn poll(
        &mut self,
        group: &Group,
        look: Look,
        idle: Option<&mut Idle>,
    ) -> Result<Progress> {
        let (party, subject) = (&group.party, Subject::Message(self.run.message));
        let step = |look, idle| {
            self.run.poll(party, look, idle).map_err(|fault| Box::new(group.blame(subject, fault)))
        };
        let mut polled = step(look, idle);
        if polled == Ok(Progress::Blocked)
            && (look == Look::Thorough || group.board.failure.get().is_some())
        {
            let (milestone, awaited) = (self.run.pieces_moved(), self.run.peers(party).collect());
            let stall = Stall {
                subject,
                milestone,
                awaited,
                is_in_arena: false,
                is_idle: !self.has_waiter,
            };
            if let Err(claim) = self.vigil.inspect(group, &stall) {
                // What the call waits for may have come just before the bad news.
                polled = step(Look::Quick, None)
                    .and_then(|it| if it == Progress::Blocked { Err(claim) } else { Ok(it) });
            }
        }
        let polled = polled.map_err(|claim| group.fail(*claim)).inspect_err(|_| party.withdraw());
        self.slice.follow_message(&polled, &self.run, party);
        polled
    }

    pub(super) fn sender(&self, group: &Group) -> usize {
        self.run.sender(&group.party)
    }
}
