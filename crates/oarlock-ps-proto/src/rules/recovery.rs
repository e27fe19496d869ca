//! Taking back what a power loss has cut from the log.
//!
//! Clients keep their edits until they are on disk, and send them again with their decisions. The
//! leader puts those in their old order, and decides nothing new meanwhile.

use std::time::{Duration, Instant};

use super::clients::{Asking, Clients};
use crate::dedup::EditId;
use crate::edit::{Decision, Source};
use crate::message::{Poll, blocked};
use crate::state::State;

/// How long after an unclean start a server waits for the clients that were making edits. One that
/// comes later loses nothing, but its edits then follow newer ones.
const RETURN_WINDOW: Duration = Duration::from_secs(1);

const AWAITED: &str = "other clients to send again what a power loss has taken";

pub struct Recovery {
    /// `None` once that wait is over, and after a clean stop.
    window_ends_at: Option<Instant>,
    /// Whether a client may have edits that the log lacks.
    has_loss: bool,
}

impl Recovery {
    pub fn new(was_stopped: bool, now: Instant) -> Recovery {
        Recovery { window_ends_at: (!was_stopped).then(|| now + RETURN_WINDOW), has_loss: false }
    }

    pub fn note_loss(&mut self) {
        self.has_loss = true;
    }

    /// Ready once the leader may make new decisions.
    pub fn poll_done(&mut self, clients: &Clients, state: &State, now: Instant) -> Poll<()> {
        if self.has_loss && clients.owing(state).next().is_some() {
            return blocked(AWAITED);
        }
        let is_away = |client| !clients.is_connected(client);
        if self.is_open(now) && (self.has_loss || state.dedup.clients().any(is_away)) {
            return blocked("the clients from before its restart");
        }
        (self.window_ends_at, self.has_loss) = (None, false);
        Ok(())
    }

    /// A lost decision, once it is its turn. `None` if its edits must be decided anew, since another
    /// worker of the step has given its push up, and may repeat it.
    pub fn poll_restore(
        &mut self,
        lost: &Decision,
        id: EditId,
        clients: &mut Clients,
        state: &State,
        now: Instant,
    ) -> Poll<Option<Decision>> {
        self.has_loss = true;
        clients.note_asking(id.client, Asking::Restore(id.number, Some(lost.seq)));
        let is_earlier = |asking| match asking {
            Asking::Restore(_, seq) => seq.is_some_and(|seq| seq < lost.seq),
            Asking::Nothing | Asking::Decision(_) => true,
        };
        let has_earlier = self.is_open(now) || clients.owing(state).any(|it| is_earlier(it.asking));
        if Some(lost.seq) != state.seq.checked_add(1) && has_earlier {
            return blocked(AWAITED);
        }
        let (mut sources, mut is_complete) = (Vec::new(), true);
        for source in &lost.sources {
            match fate(source, clients, state, now) {
                Fate::Staged => sources.push(*source),
                Fate::Awaited => is_complete = false,
                Fate::Lost => {}
                Fate::GivenUp => return Ok(None),
            }
        }
        if !is_complete {
            clients.note_asking(id.client, Asking::Restore(id.number, None));
            return blocked(AWAITED);
        }
        // Another client may have taken this one's place meanwhile.
        let mut slots = lost.slots.clone();
        slots.retain(|table, slots| {
            let holder = |worker| state.slots(table).get(worker).map(|it| it.client);
            slots.keys().all(|worker| holder(worker) == Some(id.client))
        });
        Ok(Some(Decision { sources, slots, ..lost.clone() }))
    }

    fn is_open(&self, now: Instant) -> bool {
        self.window_ends_at.is_some_and(|end| now < end)
    }
}

/// What has become of a lost decision's source.
enum Fate {
    Staged,
    Awaited,
    /// With its client.
    Lost,
    /// Its client never heard of the decision, and has gone on in another way.
    GivenUp,
}

/// An edit counts as staged only while its client asks for it, since it may be one that was refused, and
/// that a restart has brought back.
fn fate(source: &Source, clients: &Clients, state: &State, now: Instant) -> Fate {
    let (EditId { client, number }, done) = (source.id, state.staged(source.id).map(|it| it.done));
    let is_staged = done == Some(source.first);
    match clients.connected.get(&client).map(|it| it.asking) {
        _ if clients.has_given_up(source.id, state) => Fate::GivenUp,
        None if !clients.is_lost(client, now) => Fate::Awaited,
        None if is_staged => Fate::Staged,
        None => Fate::Lost,
        Some(Asking::Nothing) => Fate::Awaited,
        Some(Asking::Restore(its, _)) if (its, done) < (number, Some(source.first)) => {
            Fate::Awaited
        }
        Some(Asking::Restore(its, _) | Asking::Decision(Some(its)))
            if its == number && is_staged =>
        {
            Fate::Staged
        }
        Some(_) => Fate::GivenUp,
    }
}

/// Ready once the client of an edit that is missing can't be expected to send it again.
pub(super) fn poll_gone(source: &Source, clients: &Clients, now: Instant) -> Poll<()> {
    if clients.is_lost(source.id.client, now) { Ok(()) } else { blocked(AWAITED) }
}
