//! A client: its `Committer`, and a queue of requests for each server, as in `oarlock-ps`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oarlock_base::{Error, ErrorKind, Result, errors};
use oarlock_ps_proto::{Answer, Committer, Hello, Outgoing, Output, Reply, Request, Welcome};
use oarlock_table::Payload;

use crate::network::{Ending, Event, Message, Network, Node};

const ANSWER_GRACE: Duration = Duration::from_secs(1);

/// A call that waits in the committer, with its requests unless it is an edit or a catch-up.
pub struct Caller {
    pub call: u64,
    pub requests: Vec<Outgoing>,
}

pub struct Client {
    pub committer: Committer<Caller>,
    pub hello: Hello,
    /// Each with its call, and whether its keys were found. A call with requests gets one for each.
    pub answers: Vec<(u64, Result<Vec<bool>>)>,
    pub fault: Option<Error>,
    node: Node,
    links: Vec<Link>,
}

struct Link {
    queue: VecDeque<Queued>,
    connection: Option<usize>,
    /// `None` until the connection has had one.
    welcome: Option<Welcome>,
    /// How many of the queued requests the connection has had.
    sent: usize,
    heard_at: Instant,
}

struct Queued {
    outgoing: Outgoing,
    owner: Owner,
    made_at: Instant,
}

#[derive(Clone, Copy)]
enum Owner {
    Call(u64),
    Committer(u64),
}

impl Client {
    pub fn new(
        (node, servers): (Node, usize),
        hello: Hello,
        committer: Committer<Caller>,
        network: &mut Network,
    ) -> Client {
        let link = |server| {
            network.schedule(node, Duration::ZERO, Event::Dial(server));
            let (queue, connection, welcome, sent) = Default::default();
            Link { queue, connection, welcome, sent, heard_at: network.now }
        };
        let (links, hello) =
            ((0..servers).map(link).collect(), Hello { client: committer.client(), ..hello });
        Client { committer, hello, answers: Vec::new(), fault: None, node, links }
    }

    pub fn close(&self, network: &mut Network) {
        for connection in self.links.iter().filter_map(|it| it.connection) {
            network.send(connection, Message::End(Ending::Close), self.node);
        }
    }

    pub fn handle(&mut self, event: Event, network: &mut Network) {
        match event {
            Event::Dial(server) if self.links[server].connection.is_none() => {
                self.dial(server, network)
            }
            Event::Message(connection, message) => {
                if let Some(server) =
                    self.links.iter().position(|it| it.connection == Some(connection))
                {
                    self.receive(server, message, network);
                }
            }
            Event::Tick if self.links.iter().any(|it| self.has_timed_out(it, network.now)) => {
                self.fault = Some(errors::new(ErrorKind::Timeout, "a server does not answer"));
            }
            _ => {}
        }
        self.drive(network);
    }

    /// Does what the committer asks for, and sends what is queued.
    pub fn drive(&mut self, network: &mut Network) {
        let now = network.now;
        for output in self.committer.take_outputs() {
            match output {
                Output::Send(tag, outgoing) => self.push(outgoing, Owner::Committer(tag), now),
                Output::SendFirst(sends) => {
                    let later = std::mem::take(&mut self.links[0].queue);
                    sends
                        .into_iter()
                        .for_each(|(tag, it)| self.push(it, Owner::Committer(tag), now));
                    later.into_iter().for_each(|it| self.push(it.outgoing, it.owner, now));
                }
                Output::Release(Caller { call, requests }) => {
                    requests.into_iter().for_each(|it| self.push(it, Owner::Call(call), now))
                }
                Output::Finish(caller, outcome) => self
                    .answers
                    .push((caller.call, outcome.map(|()| Vec::new()).map_err(|it| it.1))),
                Output::Fail(_, error) => self.fault = Some(error),
            }
        }
        for link in &mut self.links {
            let (Some(connection), Some(welcome)) = (link.connection, &mut link.welcome) else {
                continue;
            };
            for Queued { outgoing: Outgoing { request, payload, .. }, .. } in
                link.queue.range(link.sent..)
            {
                // As the real client, it leaves out a payload that the server has said it has.
                let is_known = request.edit().is_some_and(|it| {
                    it.number <= welcome.last_applied || welcome.staged.take() == Some(it.number)
                });
                let payload: Arc<Payload> =
                    if is_known { Arc::default() } else { Arc::clone(payload) };
                network.send(connection, Message::Request(request.clone(), payload), self.node);
            }
            link.sent = link.queue.len();
        }
    }

    fn push(&mut self, outgoing: Outgoing, owner: Owner, made_at: Instant) {
        self.links[outgoing.server].queue.push_back(Queued { outgoing, owner, made_at });
    }

    fn dial(&mut self, server: usize, network: &mut Network) {
        let Some(connection) = network.dial([self.node, Node::Server(server)]) else {
            return self.redial(server, network);
        };
        let (first_open, last_decided) = self.committer.open_numbers();
        let hello = Hello { server_index: server, first_open, last_decided, ..self.hello.clone() };
        network.send(connection, Message::Hello(hello), self.node);
        self.links[server].connection = Some(connection);
    }

    fn redial(&mut self, server: usize, network: &mut Network) {
        let link = &mut self.links[server];
        (link.connection, link.welcome, link.sent) = (None, None, 0);
        let delay = network.millis(5..400);
        network.schedule(self.node, delay, Event::Dial(server));
    }

    fn receive(&mut self, server: usize, message: Message, network: &mut Network) {
        let (link, now) = (&mut self.links[server], network.now);
        match message {
            Message::End(_) => self.redial(server, network),
            Message::Welcome(welcome) => {
                let take_reads = || {
                    let is_taken = |it: &Queued| {
                        it.outgoing.request.is_read() || matches!(it.owner, Owner::Committer(_))
                    };
                    let taken: VecDeque<_>;
                    (taken, link.queue) = link.queue.drain(..).partition(is_taken);
                    let caller = |it: Queued| match it.owner {
                        Owner::Call(call) => Some(Caller { call, requests: vec![it.outgoing] }),
                        Owner::Committer(_) => None,
                    };
                    taken.into_iter().filter_map(caller).collect()
                };
                self.fault = self.committer.handle_welcome(server, &welcome, take_reads, now).err();
                link.welcome = Some(welcome);
            }
            Message::Reply(reply, found) => {
                link.heard_at = now;
                match reply {
                    Reply::Done(answer) => {
                        self.answer(server, answer.map_err(Error::of), found, now)
                    }
                    Reply::Waiting(_) => {
                        network.send(link.connection.unwrap(), Message::Beat, self.node)
                    }
                    Reply::Synced(seq) => self.committer.note_synced(server, seq),
                    Reply::Stalled
                        if self.links.len() > 1
                            && !self.hello.server_ids.is_empty()
                            && self.committer.calls() == 0 =>
                    {
                        self.committer.submit_catch_up(None, now)
                    }
                    _ => {}
                }
            }
            other => unreachable!("a client got {other:?}"),
        }
    }

    fn answer(&mut self, server: usize, answer: Result<Answer>, found: Vec<bool>, now: Instant) {
        self.links[server].sent -= 1;
        match self.links[server].queue.pop_front().expect("it was asked").owner {
            Owner::Committer(tag) => self.committer.handle_answer(tag, server, answer, now),
            Owner::Call(call) => {
                if let Ok(Answer::Position(position)) = &answer {
                    self.committer.note_synced(server, position.synced);
                }
                self.answers.push((call, answer.map(|_| found)));
            }
        }
    }

    fn has_timed_out(&self, link: &Link, now: Instant) -> bool {
        let Some(first) = link.queue.front() else { return false };
        let of_call = link.queue.iter().find(|it| matches!(it.owner, Owner::Call(_)));
        let of_committer = self.committer.awaited_since().map(|it| it.max(first.made_at));
        let since = match first.owner {
            Owner::Call(_) => Some(first.made_at),
            Owner::Committer(_) => of_committer.or(of_call.map(|it| it.made_at)),
        };
        let grace = if link.welcome.is_some() { ANSWER_GRACE } else { Duration::ZERO };
        since.is_some_and(|it| now - it.max(link.heard_at) >= self.hello.timeout + grace)
    }
}

pub fn to_all(servers: usize, request: &Request, keys: Vec<u64>) -> Vec<Outgoing> {
    let payload = Arc::new(Payload::of_keys(keys));
    let to = |server| Outgoing { server, request: request.clone(), payload: Arc::clone(&payload) };
    (0..servers).map(to).collect()
}
