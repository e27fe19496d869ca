//! A server's process: its connections and its background work, as in `oarlock-ps-server`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use oarlock_ps_proto::rules::{Coordinator, Journal, SILENCE_MAX};
use oarlock_ps_proto::{EditId, Membership, Record, Reply};

use crate::history::History;
use crate::journal::Log;
use crate::network::{Ending, Event, Message, Network, Node, TICK};
use crate::session::{Session, Store};

pub struct Server {
    pub store: Store,
    pub is_up: bool,
    node: Node,
    peer_timeout: Duration,
    /// By connection.
    sessions: BTreeMap<usize, Session>,
    /// The edits that were staged at the last sweep, and at how many before it.
    staged: BTreeMap<EditId, u64>,
    ticks: u64,
    sync_ticks: u64,
    disk_full_until: Instant,
}

impl Server {
    pub fn new(
        (index, server_ids): (usize, Vec<u64>),
        peer_timeout: Duration,
        syncs_always: bool,
        network: &mut Network,
    ) -> Server {
        let (mut log, now, server_id) = (Log::default(), network.now, server_ids[index]);
        let membership = Membership { server_ids, generation: 0 };
        log.commit(Record::Identity { server_id, membership, dedup: Default::default() }).unwrap();
        log.sync();
        let rules = Coordinator::new(peer_timeout, 0, true, now);
        network.schedule(Node::Server(index), Duration::ZERO, Event::Start);
        Server {
            store: Store { rules, log, syncs_always, memory_full_until: now, stalls: 0 },
            is_up: false,
            node: Node::Server(index),
            peer_timeout,
            sessions: BTreeMap::new(),
            staged: BTreeMap::new(),
            ticks: 0,
            sync_ticks: [1, 2, 10][network.rng.usize(..3)],
            disk_full_until: now,
        }
    }

    pub fn kill(&mut self) {
        (self.is_up, self.sessions, self.staged) = Default::default();
    }

    pub fn fill_disk(&mut self, until: Instant) {
        self.disk_full_until = until;
    }

    pub fn handle(&mut self, event: Event, network: &mut Network, history: &mut History) {
        self.store.log.is_full = network.now < self.disk_full_until;
        match event {
            Event::Start => {
                self.store.log.replay(network.rng.bool());
                let (incarnation, is_new) = (network.rng.u64(1..), self.ticks == 0);
                self.store.rules =
                    Coordinator::new(self.peer_timeout, incarnation, is_new, network.now);
                (self.is_up, self.ticks) = (true, self.ticks + 1);
                network.schedule(self.node, TICK, Event::Tick);
            }
            Event::Tick => self.tick(network),
            Event::Synced => {
                self.store.log.sync();
                self.sessions.values_mut().for_each(Session::note_synced);
            }
            Event::Message(connection, message) => self.receive(connection, message, network),
            Event::Wake | Event::Dial(_) => unreachable!("they are a trainer's"),
        }
        let mut has_moved = true;
        while std::mem::take(&mut has_moved) {
            for session in self.sessions.values_mut() {
                has_moved |= session.poll(&mut self.store, network, history);
            }
        }
    }

    fn receive(&mut self, connection: usize, message: Message, network: &mut Network) {
        let (Store { rules, log, stalls, .. }, now) = (&mut self.store, network.now);
        match (message, self.sessions.get_mut(&connection)) {
            (Message::Hello(hello), _) if self.is_up => {
                let welcome = rules.connect(&hello, &log.state, now).unwrap();
                for (old, _) in
                    self.sessions.extract_if(.., |_, it| it.hello.client == hello.client)
                {
                    network.send(old, Message::End(Ending::Break), self.node);
                }
                network.send(connection, Message::Welcome(welcome), self.node);
                self.sessions.insert(connection, Session::new(connection, hello, *stalls));
            }
            (_, None) => network.send(connection, Message::End(Ending::Break), self.node),
            (Message::Request(request, payload), Some(it)) => {
                it.inbox.push_back((request, payload))
            }
            (Message::Beat, Some(it)) => _ = rules.clients.note_beat(it.hello.client, now),
            (Message::End(ending), Some(session)) => {
                let (client, silence) = (session.hello.client, self.peer_timeout.min(SILENCE_MAX));
                let (grace, since) = match ending {
                    _ if session.has_left => (Duration::ZERO, now),
                    Ending::Silence => (self.peer_timeout, now - silence),
                    Ending::Break | Ending::Close => (self.peer_timeout, now),
                };
                rules.clients.disconnect(client, grace, since);
                if ending == Ending::Close {
                    rules.clients.note_closed(client, now);
                }
                *stalls += u64::from(log.state.staged.contains_key(&client));
                self.sessions.remove(&connection);
            }
            (other, _) => unreachable!("a server got {other:?}"),
        }
    }

    fn tick(&mut self, network: &mut Network) {
        network.schedule(self.node, TICK, Event::Tick);
        self.ticks += 1;
        if self.ticks.is_multiple_of(self.sync_ticks) {
            self.store.log.sync();
        }
        for (&connection, _) in self.sessions.iter().filter(|it| !it.1.inbox.is_empty()) {
            let waiting = Message::Reply(Reply::Waiting(String::new()), Vec::new());
            network.send(connection, waiting, self.node);
        }
        if self.ticks.is_multiple_of(2) {
            self.sweep(network.now);
        }
    }

    fn sweep(&mut self, now: Instant) {
        let Store { rules, log, stalls, .. } = &mut self.store;
        if log.state.membership.server_ids.len() == 1 {
            return rules.discard_orphans(log, now);
        }
        let staged = log.state.staged.iter();
        let staged = staged.map(|(&client, it)| EditId { client, number: it.edit.number });
        self.staged = staged.map(|id| (id, self.staged.get(&id).map_or(0, |it| it + 1))).collect();
        let is_stalled =
            self.node != Node::Server(0) && self.staged.values().any(|it| it.is_power_of_two());
        *stalls += u64::from(is_stalled || !rules.orphans(&log.state, now).is_empty());
    }
}
