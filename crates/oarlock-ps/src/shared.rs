//! The state that callers share with the threads that talk to the servers: the committer, which
//! orders the calls, and a queue of requests for each server. Its lock is taken before theirs.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};
use std::{iter, mem};

use oarlock_base::settings::Settings;
use oarlock_base::{Error, ErrorKind, Result, errors, lock};
use oarlock_ps_proto::{
    Answer, Fate, Hello, Outgoing, Output, TableSummary, WINDOW, Welcome, connection_lost,
};
use oarlock_table::Payload;
use oarlock_transport::{Fabric, Waker};

use crate::call::{Call, Response, ServerRequest};
use crate::queue::{Owner, ServerQueue};
use crate::unfinished::{self, Caller, Committer};

pub(crate) struct Shared {
    pub(crate) settings: Arc<Settings>,
    pub(crate) addresses: Arc<[String]>,
    pub(crate) hello: Hello,
    pub(crate) fabric: OnceLock<Result<Arc<Fabric>, String>>,
    /// The servers' ids, once the client has joined.
    pub(crate) server_ids: OnceLock<Vec<u64>>,
    /// The latest load generation that each server has reported.
    pub(crate) generations: Box<[AtomicU64]>,
    /// Whether the servers' tables may be inconsistent, which only a load can cure.
    pub(crate) may_be_inconsistent: AtomicBool,
    /// The error of an edit that nobody waited for.
    pub(crate) unreported: Arc<Mutex<Option<Error>>>,
    /// Set after `fault`, once the queues have failed. A thread that gave up sooner could give its
    /// server's calls the general error instead of their own.
    pub(crate) has_failed: AtomicBool,
    fault: OnceLock<Error>,
    committer: Mutex<Committer>,
    /// Signals that a call has ended, or has left the committer.
    progressed: Condvar,
    queues: Box<[Mutex<ServerQueue>]>,
    /// The latest summary of each table, which all its handles share.
    summaries: Mutex<HashMap<String, Weak<Mutex<TableSummary>>>>,
}

impl Shared {
    pub fn new(
        settings: Arc<Settings>,
        addresses: Arc<[String]>,
        hello: Hello,
        committer: Committer,
    ) -> Shared {
        Shared {
            settings,
            hello: Hello { client: committer.client(), ..hello },
            queues: addresses.iter().map(|_| Default::default()).collect(),
            generations: addresses.iter().map(|_| AtomicU64::default()).collect(),
            addresses,
            fabric: OnceLock::new(),
            server_ids: OnceLock::new(),
            may_be_inconsistent: AtomicBool::default(),
            unreported: Arc::default(),
            has_failed: AtomicBool::default(),
            fault: OnceLock::new(),
            committer: Mutex::new(committer),
            progressed: Condvar::new(),
            summaries: Mutex::default(),
        }
    }

    pub fn new_call(&self, subject: String, requests: Vec<ServerRequest>) -> Call {
        Call::new(subject, requests, Arc::clone(&self.addresses))
    }

    /// `None` until the client has joined.
    pub fn owner(&self) -> Option<unfinished::Owner> {
        Some(unfinished::Owner::new(self.server_ids.get()?, self.hello.worker))
    }

    pub fn fault(&self) -> Option<&Error> {
        self.fault.get()
    }

    pub fn queue(&self, server: usize) -> MutexGuard<'_, ServerQueue> {
        lock(&self.queues[server])
    }

    pub fn committer(&self) -> MutexGuard<'_, Committer> {
        lock(&self.committer)
    }

    /// Waits for at most `limit` until the committer `is_ready`, and returns it if it is.
    pub fn await_committer(
        &self,
        limit: Duration,
        is_ready: impl Fn(&Committer) -> bool,
    ) -> Option<MutexGuard<'_, Committer>> {
        let is_ready = |it: &Committer| is_ready(it) || self.fault().is_some();
        let waited =
            self.progressed.wait_timeout_while(self.committer(), limit, |it| !is_ready(it));
        Some(waited.unwrap_or_else(PoisonError::into_inner).0).filter(|it| is_ready(it))
    }

    /// Whether another call may start.
    pub fn has_room(&self, committer: &Committer) -> bool {
        committer.calls() < WINDOW && self.queues.iter().all(|it| lock(it).requests.len() < WINDOW)
    }

    /// Tells the committer of an event, and does what it then asks for. Fails if the client has.
    pub fn drive(
        &self,
        mut committer: MutexGuard<Committer>,
        event: impl FnOnce(&mut Committer, Instant),
    ) -> Result<()> {
        self.fault().cloned().map_or(Ok(()), Err)?;
        event(&mut committer, Instant::now());
        let request = |Outgoing { server, request, payload }| {
            Arc::new(ServerRequest::new(server, &request, payload))
        };
        let mut failure = None;
        for output in committer.take_outputs() {
            match output {
                Output::Send(tag, outgoing) => self.push(request(outgoing), Owner::Committer(tag)),
                Output::SendFirst(sends) => {
                    let sends =
                        sends.into_iter().map(|(tag, it)| (request(it), Owner::Committer(tag)));
                    self.queue(0).push_first(sends)
                }
                Output::Release(Caller { call, only }) => self.enqueue(&call, only),
                Output::Finish(caller, outcome) => self.finish(caller, outcome),
                Output::Fail(server, error) => failure = failure.or(Some((server, error))),
            }
        }
        drop(committer);
        failure.into_iter().for_each(|(server, error)| self.fail(server, error));
        Ok(())
    }

    /// Queues a call's requests, or just one, ahead of the calls that wait for their turn.
    pub fn enqueue(&self, call: &Arc<Call>, only: Option<usize>) {
        for (index, request) in
            call.requests.iter().enumerate().filter(|it| only.is_none_or(|only| only == it.0))
        {
            self.push(Arc::clone(request), Owner::Call(Arc::clone(call), index));
        }
    }

    /// Answers a server's oldest request, unless its queue has failed meanwhile.
    pub fn answer(&self, server: usize, outcome: Result<Response>) {
        if let Ok((answer, _)) = &outcome {
            answer.summaries().iter().for_each(|summary| _ = self.update_summary(summary));
        }
        let mut committer = self.committer();
        let Some(queued) = self.queue(server).requests.pop_front() else { return };
        if let Owner::Committer(tag) = queued.owner {
            let _ = self.drive(committer, |it, now| {
                it.handle_answer(tag, server, outcome.map(|it| it.0), now)
            });
        } else {
            if let Ok((Answer::Position(position), _)) = &outcome {
                committer.note_synced(server, position.synced);
            }
            drop(committer);
            queued.answer_call(outcome.map_err(|it| self.advise(&it)));
        }
        self.progressed.notify_all();
    }

    /// Call it before a new connection sends anything.
    pub fn welcome(&self, server: usize, welcome: &Welcome) -> Result<()> {
        let take_reads = || {
            let reads = self
                .queue(server)
                .extract(|it| it.request.is_read || it.call().is_none())
                .into_iter();
            let caller = |owner| match owner {
                Owner::Call(call, index) => Some(Caller { call, only: Some(index) }),
                Owner::Committer(_) => None,
            };
            reads.filter_map(|it| caller(it.owner)).collect()
        };
        let mut outcome = Ok(());
        self.drive(self.committer(), |it, now| {
            outcome = it.handle_welcome(server, welcome, take_reads, now)
        })?;
        outcome
    }

    /// Fails the requests that rely on what the server has forgotten with the connection.
    pub fn disconnect(&self, server: usize) {
        let mut queue = self.queue(server);
        queue.waker = None;
        let forgotten = queue.extract(|it| it.request.needs_connection);
        forgotten.into_iter().for_each(|queued| queued.answer_call(Err(connection_lost())));
    }

    /// Records a table's summary, and returns where its later ones will be.
    pub fn remember(&self, summary: TableSummary) -> Arc<Mutex<TableSummary>> {
        let mut summaries = lock(&self.summaries);
        if let Some(last) = summaries.get(&summary.table).and_then(Weak::upgrade) {
            *lock(&last) = summary;
            return last;
        }
        let (table, last) = (summary.table.clone(), Arc::new(Mutex::new(summary)));
        summaries.retain(|_, it| it.strong_count() > 0);
        summaries.insert(table, Arc::downgrade(&last));
        last
    }

    /// Ends the client, because of one server.
    pub fn fail(&self, server: usize, fault: Error) {
        let fault = self.advise(&fault);
        let words =
            format!("the client has given up on the server {}: {fault}", self.addresses[server]);
        self.end(errors::reworded(&fault, words), Some((server, fault)));
    }

    /// Fails what is unanswered, and all that comes later. One server's calls may get its own `cause`.
    pub fn end(&self, fault: Error, cause: Option<(usize, Error)>) {
        let mut committer = self.committer();
        if self.fault.set(fault.clone()).is_err() {
            return;
        }
        let callers = committer.abandon();
        let left = mem::replace(&mut *committer, Committer::new(0, self.queues.len()));
        if let Some(owner) = self.owner().filter(|_| fault.kind() == ErrorKind::Timeout) {
            owner.keep(left);
        }
        let (server, cause) = cause.unwrap_or((0, fault.clone()));
        for (caller, fate) in callers {
            let outcome = match fate {
                Fate::Known(outcome) => outcome,
                Fate::NotApplied => Err((server, cause.clone())),
                Fate::Unknown => Err((server, in_doubt(&cause))),
            };
            self.finish(caller, outcome);
        }
        let mut wakers = Vec::new();
        for (index, queue) in self.queues.iter().enumerate() {
            let (mut queue, fault) = (lock(queue), if index == server { &cause } else { &fault });
            queue.fault = Some(fault.clone());
            wakers.extend(queue.waker.take());
            queue.requests.drain(..).for_each(|queued| queued.answer_call(Err(fault.clone())));
        }
        drop(committer);
        self.has_failed.store(true, Relaxed);
        wakers.iter().for_each(Waker::wake);
        self.progressed.notify_all();
    }

    /// The same error, with advice that names this client's options where it has them.
    fn advise(&self, error: &Error) -> Error {
        self.settings.overrides.reword_error(error)
    }

    fn push(&self, request: Arc<ServerRequest>, owner: Owner) {
        let mut queue = self.queue(request.server);
        queue.push(request, owner);
        let waker = queue.waker.clone();
        drop(queue);
        waker.iter().for_each(Waker::wake);
    }

    /// Call it under the committer's lock: the last holder of a call reports its error, and a close
    /// must not see the edits ended before that.
    fn finish(&self, Caller { call, only }: Caller, outcome: Result<(), (usize, Error)>) {
        let (server, outcome) = match outcome {
            Ok(()) => (0, Ok(())),
            Err((server, error)) => (server, Err(self.advise(&error))),
        };
        let indexes = only.map_or(0..call.count, |index| index..index + 1);
        for (index, outcome) in indexes.zip(iter::repeat(outcome)) {
            call.answer(index, server, outcome.map(|()| (Answer::Nothing, Payload::default())));
        }
    }

    fn update_summary(&self, summary: &TableSummary) -> Option<()> {
        let last = lock(&self.summaries).get(&summary.table)?.upgrade()?;
        lock(&last).clone_from(summary);
        Some(())
    }
}

fn in_doubt(cause: &Error) -> Error {
    let cure = "The change may have been applied. If this process connects again and repeats it \
                unchanged, it counts once";
    if cause.kind() == ErrorKind::Timeout {
        errors::reworded(cause, format!("{cause}. {cure}"))
    } else {
        cause.clone()
    }
}
