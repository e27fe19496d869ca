//! One client's requests to a server, handled as in `oarlock-ps-server`'s `session`.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oarlock_base::errors;
use oarlock_ps_proto::rules::{Ask, Coordinator, Journal};
use oarlock_ps_proto::{
    Answer, EditRequest, Followers, Hello, NotReady, Outcome, Poll, Position, Proposal, Record,
    Reply, Request, blocked,
};
use oarlock_table::Payload;

use crate::history::History;
use crate::journal::Log;
use crate::network::{Event, Message, Network, Node};

const POLL_LIMIT: Duration = Duration::from_secs(1);

/// What a server's sessions share.
pub struct Store {
    pub rules: Coordinator,
    pub log: Log,
    pub syncs_always: bool,
    pub memory_full_until: Instant,
    pub stalls: u64,
}

pub struct Session {
    pub hello: Hello,
    pub inbox: VecDeque<(Request, Arc<Payload>)>,
    pub has_left: bool,
    connection: usize,
    sent_stalls: u64,
    unsynced_seq: Option<u64>,
    current: Progress,
}

/// How far the first request has come.
#[derive(Default)]
struct Progress {
    began_at: Option<Instant>,
    /// Once its edit has been staged or refused, whether it was refused.
    is_refused: Option<bool>,
    awaits_sync: bool,
    /// It is sent after that sync.
    answer: Option<Poll<Answer>>,
    found: Vec<bool>,
}

impl Session {
    pub fn new(connection: usize, hello: Hello, sent_stalls: u64) -> Session {
        let (unsynced_seq, (inbox, has_left, current)) =
            ((hello.last_decided > 0).then_some(0), Default::default());
        Session { hello, inbox, has_left, connection, sent_stalls, unsynced_seq, current }
    }

    pub fn note_synced(&mut self) {
        self.current.awaits_sync = false;
    }

    /// Returns whether the other sessions should be polled again.
    pub fn poll(
        &mut self,
        store: &mut Store,
        network: &mut Network,
        history: &mut History,
    ) -> bool {
        let (node, connection) = (Node::Server(self.hello.server_index), self.connection);
        let Some((request, payload)) = self.inbox.pop_front() else {
            let mut tell =
                |reply| network.send(connection, Message::Reply(reply, Vec::new()), node);
            if mem::replace(&mut self.sent_stalls, store.stalls) != store.stalls {
                tell(Reply::Stalled);
            }
            if self.unsynced_seq.take_if(|it| *it <= store.log.synced()).is_some() {
                tell(Reply::Synced(store.log.synced()));
            }
            return false;
        };
        let seq = store.log.state.seq;
        if self.current.answer.is_none() {
            match self.handle(&request, &payload, store, network.now, history) {
                Err(NotReady::Blocked(awaited, _)) => {
                    network.trace(format_args!("{node:?} on {connection} waits for {awaited}"))
                }
                answer => self.current.answer = Some(answer),
            }
            if self.current.awaits_sync {
                let delay = network.millis(0..10);
                network.schedule(node, delay, Event::Synced);
            }
        }
        let Some(answer) = self.current.answer.take_if(|_| !self.current.awaits_sync) else {
            self.inbox.push_front((request, payload));
            return store.log.state.seq != seq;
        };
        let answer = match answer {
            Ok(Answer::Position(it))
                if matches!(request, Request::Stage { .. } | Request::Sync) =>
            {
                if let Request::Stage { leader, .. } = request {
                    store.rules.note_leader(&self.hello, leader);
                }
                let position = store.rules.position(&store.log, network.now);
                Ok(Answer::Position(Position {
                    refusal: it.refusal,
                    lacks_edit: it.lacks_edit,
                    ..position
                }))
            }
            Ok(Answer::Decided(mut decided)) => {
                decided.synced = store.log.synced();
                Ok(Answer::Decided(decided))
            }
            Ok(answer) => Ok(answer),
            Err(NotReady::Failed(error)) => Err(error.failure().clone()),
            Err(NotReady::Blocked(..)) => unreachable!("it was not kept"),
        };
        let found = mem::take(&mut self.current).found;
        network.send(connection, Message::Reply(Reply::Done(answer), found), node);
        true
    }

    fn handle(
        &mut self,
        request: &Request,
        payload: &Arc<Payload>,
        store: &mut Store,
        now: Instant,
        history: &mut History,
    ) -> Poll<Answer> {
        let waited = now - *self.current.began_at.get_or_insert(now);
        if let Request::Stage { edit: Some(edit), .. } = request
            && store.log.state.needs_payload(self.hello.client, edit, payload)
        {
            history.reach("a server lacked a payload that was left out");
            return Ok(Answer::Position(Position { lacks_edit: true, ..Position::default() }));
        }
        if let (Some(edit), None) = (request.edit(), self.current.is_refused) {
            self.current.is_refused = Some(match self.stage(edit, payload, store, now) {
                Err(it) if edit.is_decided => return Err(it.at_most(waited, self.hello.timeout)),
                staged => staged.inspect_err(|_| history.reach("a stage was refused")).is_err(),
            });
        }
        let (is_refused, Store { rules, log, .. }) =
            (self.current.is_refused == Some(true), &mut *store);
        Ok(match request {
            Request::Stage { .. } => {
                self.current.awaits_sync = store.syncs_always && self.hello.server_index > 0;
                let refusal = is_refused.then(|| errors::system("it is full").failure().clone());
                Answer::Position(Position { refusal, ..Position::default() })
            }
            Request::Edit { proposal, .. } => {
                let withdraws = proposal.withdraws || is_refused;
                self.decide(
                    (&Proposal { withdraws, ..proposal.clone() }, None),
                    store,
                    now,
                    history,
                )?
            }
            Request::Decide { proposal, followers } => {
                self.decide((proposal, Some(followers)), store, now, history)?
            }
            Request::Apply(apply) => {
                let position =
                    match rules.poll_apply((&self.hello, apply, apply.waited + waited), log, now) {
                        Err(NotReady::Blocked(..)) if waited >= POLL_LIMIT => {
                            history.reach("a server waited to apply a decision");
                            rules.position(log, now)
                        }
                        position => position?,
                    };
                if position.token != apply.token {
                    history.reach("a token shut out old decisions");
                } else if position.lacks_edit {
                    history.reach("a server lacked the carrier's edit");
                }
                self.unsynced_seq = Some(log.state.seq).filter(|&seq| seq > log.synced());
                Answer::Position(position)
            }
            Request::Decisions { after } => {
                history.reach("the leader took decisions from a follower");
                Answer::Decisions(log.state.decisions_after(*after).cloned().collect())
            }
            Request::Join { server_ids, .. } => {
                self.hello.server_ids.clone_from(server_ids);
                rules.clients.get_mut(self.hello.client).unwrap().hello = self.hello.clone();
                Answer::Nothing
            }
            Request::Declare { table, definition } => {
                let exists =
                    Coordinator::declared(table, definition.clone(), &log.state)?.is_some();
                if exists && self.hello.server_index == 0 {
                    let records = rules.register(&self.hello, table, &log.state, now);
                    records.into_iter().try_for_each(|record| log.commit(record))?;
                }
                self.current.found = vec![exists];
                Answer::Found
            }
            Request::Contains { table, layout } => {
                self.current.found =
                    log.shard.table(table, layout)?.contains(&payload.words).collect();
                Answer::Found
            }
            Request::Sync => {
                self.current.awaits_sync = true;
                Answer::Position(Position::default())
            }
            Request::Leave => {
                let records = rules.leave(self.hello.client, &log.state, now);
                records.into_iter().try_for_each(|record| log.commit(record))?;
                self.has_left = true;
                Answer::Nothing
            }
            other => unreachable!("no client asks {other:?}"),
        })
    }

    fn stage(
        &self,
        edit: &Arc<EditRequest>,
        payload: &Arc<Payload>,
        store: &mut Store,
        now: Instant,
    ) -> Poll<()> {
        if !store.rules.should_stage(&self.hello, edit, &store.log.state)? {
            return Ok(());
        }
        edit.check(payload)?;
        if store.log.is_full || now < store.memory_full_until && !edit.is_decided {
            return blocked("room");
        }
        let record = Record::Stage { client: self.hello.client, edit: Arc::clone(edit) };
        Ok(store.log.append(record, Arc::clone(payload))?)
    }

    fn decide(
        &mut self,
        (proposal, followers): (&Proposal, Option<&Followers>),
        Store { rules, log, syncs_always, .. }: &mut Store,
        now: Instant,
        history: &mut History,
    ) -> Poll<Answer> {
        let (here, seq) = (now - self.current.began_at.unwrap_or(now), log.state.seq);
        let waited = here + followers.map_or(Duration::ZERO, |it| it.waited);
        let ask = Ask { hello: &self.hello, proposal, followers, waited };
        let outcome = rules.poll_decide(&ask, log, now);
        if log.state.seq > seq && !proposal.restores.is_empty() {
            let last = log.state.decisions.back().unwrap();
            history.reach(match proposal.restores.iter().find(|it| it.sources == last.sources) {
                Some(lost) if lost.seq == last.seq => "a lost decision was restored in its place",
                Some(_) => "a lost decision was restored in another place",
                None => "a lost decision was made anew with other sources",
            });
        } else if log.state.last_void > seq {
            history.reach("an orphan was voided");
        }
        let outcome = match outcome {
            Err(NotReady::Blocked(..)) if followers.is_some() && here >= POLL_LIMIT => {
                Outcome::Waiting
            }
            outcome => outcome?,
        };
        self.unsynced_seq = Some(log.state.seq).filter(|&seq| seq > log.synced());
        self.current.awaits_sync = *syncs_always || rules.must_sync(log);
        Ok(Answer::Decided(rules.decided(&ask, outcome, log)))
    }
}
