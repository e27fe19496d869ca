//! Which client is which worker of a table, and which workers are late or lost.

use std::collections::HashMap;
use std::time::Instant;

use oarlock_base::{Error, ErrorKind, errors, format};

use super::clients::Clients;
use super::handover::{Handover, Newcomers};
use crate::dedup::DedupTable;
use crate::edit::{WorkerSlot, WorkerSlots};
use crate::message::{Hello, NotReady, Poll};
use crate::record::Record;
use crate::state::State;

/// A view of one table's workers at one time.
pub(super) struct Workers<'a> {
    table: &'a str,
    /// 0 in the mode `Async`.
    pub(super) count: usize,
    pub(super) slots: &'a WorkerSlots,
    generation: u64,
    dedup: &'a DedupTable,
    clients: &'a Clients,
    handover: &'a mut Handover,
    now: Instant,
}

impl<'a> Workers<'a> {
    pub fn of(
        table: &'a str,
        state: &'a State,
        clients: &'a Clients,
        handovers: &'a mut HashMap<String, Handover>,
        now: Instant,
    ) -> Workers<'a> {
        let count = state.tables.get(table).and_then(|it| it.definition.mode.workers());
        let (slots, generation) = (state.slots(table), state.membership.generation);
        // `entry` would copy the name in each poll.
        if !handovers.contains_key(table) {
            handovers.insert(table.into(), Handover::default());
        }
        let handover = handovers.get_mut(table).expect("it was inserted");
        let (count, dedup) = (count.unwrap_or(0), &state.dedup);
        Workers { table, count, slots, generation, dedup, clients, handover, now }
    }

    /// Gives a client its slot, if it has a worker number and that slot is vacant.
    ///
    /// Only a push displaces a worker that is cut off, or ends its job. A client that just opens the
    /// table may be that worker's data loader.
    pub fn register(&mut self, hello: &Hello) -> Vec<Record> {
        let may_take = |worker: &usize| match self.slots.get(worker) {
            Some(_) if self.is_deserted() => self.slots.values().all(|it| self.is_vacant(it)),
            slot => slot.is_none_or(|it| self.is_vacant(it)),
        };
        let worker = hello.worker.filter(|it| *it < self.count && may_take(it));
        let Some(worker) = worker.filter(|_| !self.handover.replaced.contains(&hello.client))
        else {
            let wanted = hello.worker.filter(|it| {
                self.slots.get(it).is_some_and(|slot| slot.client != hello.client)
                    && !self.handover.replaced.contains(&hello.client)
            });
            self.handover.next_in_line.extend(wanted.map(|worker| (worker, hello.client)));
            return Vec::new();
        };
        self.end_job(worker).into_iter().chain([self.assign(worker, hello)]).collect()
    }

    /// The worker number of a client that pushes, and the next record towards giving it that slot
    /// unless it has it. If another client pushes as that worker, it fails unless it `may_wait`.
    pub fn claim(&mut self, hello: &Hello, may_wait: bool) -> Poll<(usize, Option<Record>)> {
        let is_ours = |slot: &WorkerSlot| slot.client == hello.client && !slot.has_left;
        // A client with no number takes the highest that is free, so as to displace none with one.
        let highest = |test: &dyn Fn(Option<&WorkerSlot>) -> bool| {
            (0..self.count).rfind(|it| test(self.slots.get(it)))
        };
        let is_replaced = self.handover.replaced.contains(&hello.client);
        let is_dead = |slot: &WorkerSlot| !slot.has_left && self.is_vacant(slot);
        let worker = (hello.worker)
            .or_else(|| highest(&|slot| slot.is_some_and(is_ours)))
            .or_else(|| highest(&|slot| slot.is_none() && !is_replaced))
            .or_else(|| highest(&|slot| slot.is_some_and(is_dead)))
            .or_else(|| highest(&|slot| slot.is_some_and(|slot| slot.has_left)))
            .or_else(|| highest(&|slot| slot.is_some_and(|slot| self.is_free(slot))))
            .unwrap_or(0);
        errors::require(worker < self.count, || {
            format!(
                "this is worker {worker}, but the table's workers are 0 to {}: connect with \
                 another `worker`, or set another mode",
                self.count - 1
            )
        })?;
        let has_pushed =
            |slot: &WorkerSlot| self.handover.pushers.get(&worker) == Some(&slot.client);
        // A server that restarts forgets who has pushed, and whom that has replaced.
        let may_be_successor = |slot: &WorkerSlot| {
            self.clients.joined_at(hello.client) == self.clients.started_at
                && [hello.client, slot.client].iter().all(|it| self.dedup.is_writer(*it))
                && !self.is_vacant(slot)
        };
        match self.slots.get(&worker) {
            Some(slot) if is_ours(slot) => {
                let sender = self.clients.connected.get(&hello.client);
                let heard_at = sender.map_or(self.clients.started_at, |it| it.heard_at);
                self.handover.note_push(worker, hello.client, heard_at);
                Ok((worker, None))
            }
            // With no number, the client that took its slot may have been that dead worker's restart.
            slot if is_replaced && !(hello.worker.is_none() && slot.is_some_and(is_dead)) => {
                let why = "a new job or a restarted worker has taken this worker's place while it \
                           was cut off. End this process, or connect again";
                Err(errors::new(ErrorKind::Aborted, why).into())
            }
            Some(slot) if !self.is_free(slot) && has_pushed(slot) || may_be_successor(slot) => {
                let holder = self.name(worker);
                if may_wait || self.is_free(slot) {
                    return Err(NotReady::Blocked(
                        format!("another {holder} to end"),
                        vec![worker],
                    ));
                }
                let why = format!(
                    "another client is {holder}. Give each worker its own `worker`, and the mode \
                     their count"
                );
                Err(Error::new(ErrorKind::Mismatch, vec![worker], why).into())
            }
            _ => Ok((worker, self.end_job(worker).or_else(|| Some(self.assign(worker, hello))))),
        }
    }

    /// A worker's slot, unless it is an incumbent's while there are newcomers.
    pub fn seen(&self, worker: usize) -> Option<&WorkerSlot> {
        let newcomers = self.handover.newcomers.last();
        self.slots.get(&worker).filter(|_| newcomers.is_none_or(|it| it.workers.contains(&worker)))
    }

    pub fn has_changed_hands(&self) -> bool {
        self.handover.has_had_newcomers
    }

    /// The workers that have not left and are `steps` or more pushes behind this one.
    pub fn lagging(&self, pusher: usize, steps: u64) -> Vec<usize> {
        let is_behind = |clock| self.slots[&pusher].clock.saturating_sub(clock) >= steps;
        let lags = |worker: &usize| match self.seen(*worker) {
            // An incumbent that has not been heard since the newcomers came may be of an old job.
            _ if *worker == pusher => self.seen(pusher).is_none(),
            Some(slot) => !slot.has_left && is_behind(slot.clock),
            None => is_behind(self.start_clock()),
        };
        (0..self.count).filter(lags).collect()
    }

    /// Blocks a client until the senders of a step's pushes have all lived at one time. A push may
    /// wait on a connection that has outlasted its host, while the next job starts.
    pub fn begin_step(
        &mut self,
        senders: impl Iterator<Item = (usize, u64)> + Clone,
        client: u64,
    ) -> Poll<()> {
        let joined_at = senders.clone().map(|(_, it)| self.clients.joined_at(it)).max();
        let is_unheard = |it| joined_at.is_some_and(|at| !self.clients.was_heard_since(it, at));
        let unheard = senders.clone().filter(|(_, it)| is_unheard(*it)).map(|(worker, _)| worker);
        self.wait_for(unheard.collect(), client)?;
        if senders.into_iter().any(|(worker, _)| self.seen(worker).is_none()) {
            self.handover.newcomers.clear();
        }
        Ok(())
    }

    /// Blocks a client on the `awaited` workers, if any. Fails if one was lost after that client joined.
    pub fn wait_for(&self, awaited: Vec<usize>, client: u64) -> Poll<()> {
        if awaited.is_empty() {
            return Ok(());
        }
        let since = self.clients.joined_at(client);
        let is_lost = |worker: &usize| self.lost_since(*worker).is_some_and(|lost| since <= lost);
        let names = |workers| format::name_all_as("worker", workers, |it| self.name(it));
        let lost = Vec::from_iter(awaited.iter().copied().filter(is_lost));
        if lost.is_empty() {
            return Err(NotReady::Blocked(names(&awaited), awaited));
        }
        let why = format!(
            "{} died, or lost its connection for longer than the server's OARLOCK_PEER_TIMEOUT. \
             Start it again with the same `worker` and repeat this push, or resume the job from \
             a checkpoint",
            names(&lost)
        );
        Err(Error::new(ErrorKind::PeerLost, lost, why).into())
    }

    /// Marks a client's slots as left. If the workers have all given up on one that never came, it
    /// clears them. The next job's worker of that number would otherwise pass for the latecomer.
    ///
    /// A client that has never pushed may be an evaluator, so its leaving excuses no worker that has
    /// its number, and none that has yet to come.
    pub fn leave(&self, client: u64) -> Option<Record> {
        let mut slots = self.slots.clone();
        slots.retain(|_, slot| slot.client == client);
        slots.values_mut().for_each(|slot| slot.has_left = true);
        let (&worker, any) = slots.first_key_value()?;
        let is_reader = !self.dedup.is_writer(client);
        let next = self.handover.next_in_line.get(&worker).filter(|it| is_reader && **it != client);
        if let Some(next) = next.and_then(|it| self.clients.connected.get(it)) {
            let (client, process) = (next.hello.client, next.hello.process.clone());
            let slot = WorkerSlot { client, process, has_left: false, ..any.clone() };
            return Some(self.record([(worker, slot)].into()));
        }
        let is_over = self.slots.len() < self.count
            && (self.handover.has_timed_out || is_reader && self.slots.len() == 1)
            && self.slots.values().all(|slot| slot.client == client || self.is_free(slot));
        Some(if is_over { self.clear(any) } else { self.record(slots) })
    }

    /// A client that takes over a slot while no worker is present begins a new job, which must wait
    /// for those that have left too. Unlike what `Handover` knows, that outlasts a restart. It is not
    /// done sooner, since a worker that is only cut off may come back to finish the old job.
    fn end_job(&mut self, taken: usize) -> Option<Record> {
        let any = self.slots.get(&taken).filter(|_| self.is_deserted())?;
        let missing = self.slots.values().filter(|slot| !slot.has_left);
        self.handover.replace(missing.map(|slot| slot.client));
        self.slots = const { &WorkerSlots::new() };
        Some(self.clear(any))
    }

    /// Whether a worker has left, and none is connected.
    fn is_deserted(&self) -> bool {
        self.slots.values().any(|it| it.has_left) && self.slots.values().all(|it| self.is_free(it))
    }

    /// Marking all slots as left clears them.
    fn clear(&self, any: &WorkerSlot) -> Record {
        let left = WorkerSlot { has_left: true, ..any.clone() };
        self.record((0..self.count).map(|worker| (worker, left.clone())).collect())
    }

    /// A load keeps the slots of the connected workers, and resets their clocks.
    pub fn after_load(&self) -> Record {
        let mut slots = self.slots.clone();
        slots.retain(|_, slot| !self.is_free(slot));
        slots.values_mut().for_each(|slot| slot.clock = 0);
        self.record(slots)
    }

    /// The client is a newcomer if it takes over a slot, or if a worker of the table is missing.
    fn assign(&mut self, worker: usize, hello: &Hello) -> Record {
        let (earlier, joined_at) = (self.slots.get(&worker), self.clients.joined_at(hello.client));
        let is_missing = |slot: &WorkerSlot| !slot.has_left && self.is_free(slot);
        let is_newcomer = earlier.is_some() || self.slots.values().any(is_missing);
        let was_missing = earlier.is_some_and(is_missing);
        let Handover { newcomers, pushers, has_timed_out, .. } = &mut *self.handover;
        match earlier {
            None => {
                pushers.remove(&worker);
                *has_timed_out = false;
            }
            // It may have pushed before the server restarted.
            Some(slot) if was_missing => _ = pushers.entry(worker).or_insert(slot.client),
            Some(_) => {}
        }
        if self.slots.is_empty() {
            newcomers.clear();
        } else if is_newcomer && newcomers.last().is_none_or(|it| it.workers.contains(&worker)) {
            newcomers.push(Newcomers::new(self.slots, self.generation, joined_at));
        }
        let clock = self.start_clock();
        self.handover.add_newcomer(worker, joined_at, self.count);
        let (client, process) = (hello.client, hello.process.clone());
        self.record([(worker, WorkerSlot { client, process, clock, has_left: false })].into())
    }

    fn start_clock(&self) -> u64 {
        self.handover.newcomers.last().map_or(0, |it| it.start_clock(self.generation))
    }

    fn record(&self, slots: WorkerSlots) -> Record {
        Record::SetSlots { table: self.table.into(), slots }
    }

    fn is_free(&self, slot: &WorkerSlot) -> bool {
        slot.has_left || !self.clients.connected.contains_key(&slot.client)
    }

    /// Unlike a slot that is just free, its holder is not expected back.
    fn is_vacant(&self, slot: &WorkerSlot) -> bool {
        slot.has_left || self.clients.gone_since(slot.client, self.now).is_some()
    }

    /// Since when a worker's client has been gone, unless the worker has been restarted.
    fn lost_since(&self, worker: usize) -> Option<Instant> {
        let slot = self.slots.get(&worker).filter(|slot| !slot.has_left)?;
        let since = self.clients.gone_since(slot.client, self.now);
        since.filter(|_| !self.clients.has_worker(worker))
    }

    fn name(&self, worker: usize) -> String {
        let slot = self.slots.get(&worker).filter(|slot| !slot.has_left);
        let process = slot.map_or("not seen yet", |slot| &slot.process);
        format!("worker {worker} ({process})")
    }
}
