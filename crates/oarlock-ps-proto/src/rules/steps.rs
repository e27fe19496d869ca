//! What a table's mode asks of a push: nothing, that its worker is not too far ahead, or that all
//! workers take the step together.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use oarlock_table::Mode;

use super::clients::Clients;
use super::coordinator::{Coordinator, Journal};
use super::decide::Ask;
use crate::dedup::EditId;
use crate::edit::{Decision, Piece, Rest, Source};
use crate::message::{NotReady, Poll};
use crate::state::{Staged, State};

/// Only a push that has waited this long is worth the search for a cycle.
const DEADLOCK_DELAY: Duration = Duration::from_secs(1);

impl Coordinator {
    /// The next decision for the asker's staged edit, up to the piece `end`. It takes as many pieces
    /// as wait for the same workers, which is all unless the tables' modes or the workers' calls differ.
    pub(super) fn poll_step(
        &mut self,
        ask: &Ask,
        end: usize,
        log: &mut impl Journal,
        now: Instant,
    ) -> Poll<Decision> {
        let client = ask.hello.client;
        let staged = log.state().staged[&client].clone();
        let pieces = staged
            .edit
            .pieces
            .get(staged.done..end.min(staged.edit.pieces.len()))
            .unwrap_or_default();
        pieces.iter().try_for_each(|piece| log.state().check_piece(piece))?;
        // The host of a slot's holder may be gone, which takes a while to show.
        let may_wait = ask.waited <= self.slot_timeout;
        let mut workers = Vec::new();
        for piece in pieces {
            workers.push(loop {
                if mode_of(piece, log.state()) == Mode::Async {
                    break 0;
                }
                match self.workers(&piece.table, log.state(), now).claim(ask.hello, may_wait)? {
                    (_, Some(registration)) => {
                        self.note_alteration(log.state());
                        log.commit(registration)?
                    }
                    (worker, None) => break worker,
                }
            });
        }
        let had_waited = self.clients.note_waiting(client, staged.edit.number, end);
        let (state, is_sync) = (log.state(), |mode| matches!(mode, Mode::Sync { .. }));
        let first_is_sync = pieces.first().is_some_and(|it| is_sync(mode_of(it, state)));
        let is_alike = |(at, piece): &(usize, &Piece)| match mode_of(piece, state) {
            Mode::Async => !first_is_sync,
            mode => {
                is_sync(mode) == first_is_sync
                    && pieces[..*at].iter().all(|it| it.table != piece.table)
            }
        };
        let pieces = &pieces[..pieces.iter().enumerate().take_while(is_alike).count()];
        if first_is_sync {
            return self.poll_sync(client, pieces, state, now);
        }
        // A new job's change of mode must not release the push of a worker that has died unseen.
        if had_waited && self.clients.is_in_doubt(client) {
            let worker = ask.hello.worker.unwrap_or(0);
            return Err(NotReady::Blocked("a sign of life from this client".into(), vec![worker]));
        }
        let mut decision = taking(pieces.len(), &[(client, &staged)]);
        for (piece, worker) in pieces.iter().zip(workers) {
            let Mode::Stale { steps, .. } = mode_of(piece, state) else { continue };
            let workers = self.workers(&piece.table, state, now);
            let turn = workers.wait_for(workers.lagging(worker, steps), client);
            let (mut slot, has_changed_hands) =
                (workers.slots[&worker].clone(), workers.has_changed_hands());
            // Workers that have taken over may be ahead on one table and behind on another. A push
            // that doesn't advance its clock brings them back in line.
            // A restart forgets who has taken over.
            let predates_restart = self.clients.joined_at(client) == self.clients.started_at;
            if matches!(turn, Err(NotReady::Blocked(..)))
                && ask.waited >= DEADLOCK_DELAY
                && (has_changed_hands || predates_restart)
                && self.waits_for_itself(client, state, now)
            {
                continue;
            }
            turn?;
            slot.clock = slot.clock.saturating_add(1);
            decision.slots.insert(piece.table.clone(), [(worker, slot)].into());
        }
        Ok(decision)
    }

    /// Whether a client's waiting push is too far ahead of one that is, in the end, too far ahead of it.
    fn waits_for_itself(&mut self, client: u64, state: &State, now: Instant) -> bool {
        let (mut seen, mut open) = (HashSet::new(), vec![client]);
        while let Some(client) = open.pop() {
            let staged = self
                .clients
                .waiting(client)
                .and_then(|number| state.staged(EditId { client, number }));
            for piece in staged.iter().flat_map(|it| it.edit.pieces.iter().skip(it.done)) {
                let Mode::Stale { steps, .. } = mode_of(piece, state) else { continue };
                let workers = self.workers(&piece.table, state, now);
                let Some((&own, _)) = workers.slots.iter().find(|it| it.1.client == client) else {
                    continue;
                };
                let lagging = workers.lagging(own, steps).into_iter().filter(|it| *it != own);
                let lagging = lagging.filter_map(|it| Some(workers.slots.get(&it)?.client));
                open.extend(lagging.filter(|it| seen.insert(*it)));
            }
        }
        seen.contains(&client)
    }

    /// The last worker to arrive takes the step for all.
    fn poll_sync(
        &mut self,
        client: u64,
        pieces: &[Piece],
        state: &State,
        now: Instant,
    ) -> Poll<Decision> {
        let (mut count, mut senders) = (0, Vec::new());
        for piece in pieces {
            let slots = state.slots(&piece.table).iter().filter(|(_, slot)| !slot.has_left);
            let has_pushed = |client| has_pushed(client, count, piece, &self.clients, state);
            let present = slots.map(|(worker, slot)| (*worker, slot.client));
            let present = Vec::from_iter(present.filter(|it| has_pushed(it.1)));
            let mut workers = self.workers(&piece.table, state, now);
            let is_awaited = |worker: &usize| {
                present.binary_search_by_key(worker, |it| it.0).is_err()
                    && workers.seen(*worker).is_none_or(|slot| !slot.has_left)
            };
            let awaited = Vec::from_iter((0..workers.count).filter(is_awaited));
            if count > 0 && (!awaited.is_empty() || present != senders) {
                break;
            }
            workers.wait_for(awaited, client)?;
            workers.begin_step(present.iter().copied(), client)?;
            (count, senders) = (count + 1, present);
        }
        let staged = |&(_, client): &(usize, u64)| (client, &state.staged[&client]);
        Ok(taking(count, &Vec::from_iter(senders.iter().map(staged))))
    }
}

/// Whether a client waits for a decision on a push like this one, `ahead` pieces after its next.
fn has_pushed(client: u64, ahead: usize, like: &Piece, clients: &Clients, state: &State) -> bool {
    let staged = clients.waiting(client).and_then(|number| state.staged(EditId { client, number }));
    // A push from before a load or a drop is about to be refused.
    let current = staged.filter(|it| it.edit.generation == state.membership.generation);
    current
        .filter(|it| it.done.saturating_add(ahead) < clients.connected[&client].end)
        .and_then(|it| it.edit.pieces.get(it.done.saturating_add(ahead)))
        .is_some_and(|it| it.edit.is_push() && it.table == like.table && it.layout == like.layout)
}

/// The decision for the next `count` pieces of these clients' edits. The first one's factor for the
/// learning rate counts.
fn taking(count: usize, senders: &[(u64, &Staged)]) -> Decision {
    let source = |&(client, staged): &(u64, &Staged)| Source {
        id: EditId { client, number: staged.edit.number },
        first: staged.done,
        then: if staged.edit.pieces.len().saturating_sub(staged.done) > count {
            Rest::Waits
        } else {
            Rest::Done
        },
    };
    let pieces = senders.iter().take(1).flat_map(|it| it.1.edit.pieces.iter().skip(it.1.done));
    let changes = pieces.take(count).map(|it| (it.table.clone(), it.edit.clone())).collect();
    Decision { changes, sources: senders.iter().map(source).collect(), ..Decision::default() }
}

/// Only a push waits for other workers.
fn mode_of(piece: &Piece, state: &State) -> Mode {
    let table = state.tables.get(&piece.table).filter(|_| piece.edit.is_push());
    table.map_or(Mode::Async, |it| it.definition.mode)
}
