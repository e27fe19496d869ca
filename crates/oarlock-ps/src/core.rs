//! What a client, its tables and its calls have in common: making calls, and waiting for them.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use oarlock_base::wait::SpinBudget;
use oarlock_base::{ErrorKind, Result, errors, lock, log};
use oarlock_ps_proto::{Answer, Request, Shares, unexpected};
use oarlock_sys::fork::ParentOnly;
use oarlock_table::{Mode, Payload};

use crate::call::{Call, Response, ServerRequest};
use crate::connection::Connection;
use crate::shared::Shared;
use crate::unfinished::{self, Caller, Committer};

/// How many times a save or a load is tried, when a server restarts or a save replaces the files.
pub(crate) const ATTEMPTS_MAX: usize = 100;

/// How often a waiting caller looks for Ctrl-C.
pub(crate) const TICK: Duration = Duration::from_millis(50);

/// How long a close waits for the servers: if other workers may wait for this one, and if not.
const LEAVE_LIMIT: Duration = Duration::from_secs(10);
const IDLE_LEAVE_LIMIT: Duration = Duration::from_secs(1);

pub(crate) type InterruptCheck = Arc<dyn Fn() -> bool + Send + Sync>;

/// Dropping it closes the client.
pub(crate) struct Core {
    pub(crate) shared: ParentOnly<Arc<Shared>>,
    /// Whether other workers may wait for this one, at any table.
    is_awaited: AtomicBool,
    /// Held while an edit starts, and throughout a load or a close.
    edits: Mutex<()>,
    interrupt_check: Option<InterruptCheck>,
}

impl Core {
    pub fn start(shared: Shared, interrupt_check: Option<InterruptCheck>) -> Result<Core> {
        let core = Core {
            shared: ParentOnly::new(Arc::new(shared)),
            is_awaited: AtomicBool::default(),
            edits: Mutex::default(),
            interrupt_check,
        };
        for server in 0..core.servers() {
            let shared = Arc::clone(&core.shared);
            let run = move || Connection::new(&shared, server).run();
            let thread = thread::Builder::new().name("oarlock-client".into()).spawn(run);
            thread.map_err(errors::could_not("start a thread"))?;
        }
        Ok(core)
    }

    pub fn servers(&self) -> usize {
        self.shared.addresses.len()
    }

    pub fn check_process(&self) -> Result<()> {
        let why = "a forked child can't use its parent's client: let the child connect by itself";
        if self.shared.is_inherited() { Err(errors::new(ErrorKind::Aborted, why)) } else { Ok(()) }
    }

    /// A close then makes sure that the servers hear of it, unless the mode is `Async`.
    pub fn note_mode(&self, mode: Mode) {
        self.is_awaited.fetch_or(mode != Mode::Async, Relaxed);
    }

    /// Starts a call that is no edit. Like all, it waits while many are under way.
    pub fn submit(&self, call: Call) -> Result<Arc<Call>> {
        self.start_call(call, Committer::submit_other)
    }

    /// Starts an edit, with a share for each server.
    pub fn edit(&self, subject: String, shares: Shares, generation: u64) -> Result<Arc<Call>> {
        // Not under the lock, which a signal handler that runs during this wait may need.
        self.check_process().and_then(|()| self.await_room().map(drop))?;
        let (_edits, mut call) = (self.hold_edits()?, self.committer_call(subject));
        call.unreported = Some(Arc::clone(&self.shared.unreported));
        self.start_call(call, |it, caller, now| {
            if let Some(raised) = unfinished::take_raised(|| self.shared.owner(), &shares) {
                it.expect_repeat(raised);
            }
            it.submit_edit(caller, shares, generation, now)
        })
    }

    /// See `Committer::final_edit`. Neither a full disk nor a load may keep the next client out.
    pub fn make_final_edit(&self, subject: &str) -> Result<()> {
        let Some(shares) = self.shared.committer().final_edit() else { return Ok(()) };
        let generation = || self.shared.generations[0].load(Relaxed);
        let (earlier, call) = (generation(), self.committer_call(subject.into()));
        let call =
            self.start_call(call, |it, caller, now| it.submit_edit(caller, shares, earlier, now))?;
        match self.finish(&call) {
            Err(error) if error.kind() == ErrorKind::System || generation() != earlier => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// Returns once all servers have applied every edit that any has.
    pub fn catch_up(&self, subject: &str) -> Result<()> {
        let call = self.committer_call(subject.into());
        let call =
            self.start_call(call, |it, caller, now| it.submit_catch_up(Some(caller), now))?;
        self.finish(&call).map(drop)
    }

    /// As `ask_all`, for what another client's edit may have changed on some servers only so far.
    pub fn ask_all_in_step(&self, subject: &str, request: &Request) -> Result<Vec<Answer>> {
        if self.servers() > 1 {
            self.catch_up(subject)?;
        }
        self.ask_all(subject, request)
    }

    /// A call with no requests of its own, whose one answer comes from the committer.
    fn committer_call(&self, subject: String) -> Call {
        let mut call = self.shared.new_call(subject, Vec::new());
        call.count = 1;
        call
    }

    fn start_call(
        &self,
        call: Call,
        submit: impl FnOnce(&mut Committer, Caller, Instant),
    ) -> Result<Arc<Call>> {
        self.check_process()?;
        let (call, committer) = (Arc::new(call), self.await_room()?);
        let caller = Caller { call: Arc::clone(&call), only: None };
        self.shared.drive(committer, |it, now| submit(it, caller, now)).map(|()| call)
    }

    fn await_room(&self) -> Result<MutexGuard<'_, Committer>> {
        loop {
            match self.shared.await_committer(TICK, |it| self.shared.has_room(it)) {
                Some(committer) => return Ok(committer),
                None => self.sleep(Duration::ZERO)?,
            }
        }
    }

    /// No other thread of this client starts an edit while the result lives.
    pub fn hold_edits(&self) -> Result<MutexGuard<'_, ()>> {
        self.check_process()?;
        let (began_at, mut budget) = (Instant::now(), SpinBudget::default());
        loop {
            match self.edits.try_lock() {
                Ok(edits) => return Ok(edits),
                Err(TryLockError::Poisoned(poisoned)) => return Ok(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) if budget.yield_within(TICK / 10) => {}
                Err(TryLockError::WouldBlock) => self.sleep(began_at.elapsed().min(TICK / 10))?,
            }
        }
    }

    pub fn ask(&self, subject: &str, requests: Vec<ServerRequest>) -> Result<Vec<Response>> {
        self.finish(&*self.submit(self.shared.new_call(subject.into(), requests))?)
    }

    pub fn ask_one(&self, subject: &str, server: usize, request: &Request) -> Result<Response> {
        let request = ServerRequest::new(server, request, Payload::default());
        self.ask(subject, vec![request])?.pop().ok_or_else(unexpected)
    }

    pub fn ask_all(&self, subject: &str, request: &Request) -> Result<Vec<Answer>> {
        Ok(self.ask(subject, self.to_all(request))?.into_iter().map(|(answer, _)| answer).collect())
    }

    /// Nobody waits for the answers.
    pub fn tell_all(&self, request: &Request) {
        let _ = self.submit(self.shared.new_call(String::new(), self.to_all(request)));
    }

    /// Begins a save or a load again whenever a server has forgotten it.
    pub fn retry_on_disconnect<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        for _ in 1..ATTEMPTS_MAX {
            match attempt() {
                Err(error)
                    if error.kind() == ErrorKind::LinkFailed && self.shared.fault().is_none() => {}
                outcome => return outcome,
            }
        }
        attempt()
    }

    pub fn to_all(&self, request: &Request) -> Vec<ServerRequest> {
        let to = |server| ServerRequest::new(server, request, Payload::default());
        (0..self.servers()).map(to).collect()
    }

    pub fn finish(&self, call: &Call) -> Result<Vec<Response>> {
        self.check_process()?;
        call.spin(TICK);
        self.poll_until(|| call.wait(TICK))?;
        call.take_answers()
    }

    fn wait_for(&self, call: &Call, limit: Duration) -> Result<bool> {
        self.check_process()?;
        let began_at = Instant::now();
        let left = || limit.saturating_sub(began_at.elapsed());
        call.spin(limit);
        self.poll_until(|| call.wait(TICK.min(left())) || left().is_zero())?;
        Ok(call.wait(Duration::ZERO))
    }

    /// `has_ended` should take about a tick.
    pub fn poll_until(&self, mut has_ended: impl FnMut() -> bool) -> Result<()> {
        while !has_ended() {
            self.sleep(Duration::ZERO)?;
        }
        Ok(())
    }

    pub fn sleep(&self, time: Duration) -> Result<()> {
        thread::sleep(time);
        match self.interrupt_check.as_ref().is_some_and(|is_interrupted| is_interrupted()) {
            true => Err(errors::new(ErrorKind::Aborted, "the wait was interrupted")),
            false => Ok(()),
        }
    }

    pub fn close(&self) -> Result<()> {
        if self.check_process().is_err() {
            return Ok(());
        }
        let left = self.leave();
        self.abort();
        left.and(lock(&self.shared.unreported).take().map_or(Ok(()), Err))
    }

    pub fn abort(&self) {
        if self.check_process().is_ok() {
            self.shared.end(errors::new(ErrorKind::Aborted, "the client is closed"), None);
        }
    }

    fn leave(&self) -> Result<()> {
        let _edits = self.hold_edits()?;
        self.await_calls()?;
        if self.shared.fault().is_some() || self.shared.server_ids.get().is_none() {
            return Ok(());
        }
        self.await_disks()?;
        // The servers forget which edits they have applied, so none may be sent again.
        self.shared.committer().forget_edits();
        let is_awaited = self.is_awaited.load(Relaxed);
        let mut requests = self.to_all(&Request::Leave);
        requests.retain(|request| is_awaited || self.shared.queue(request.server).waker.is_some());
        let has_left = match is_awaited {
            true => self.ask_before_leaving(requests, LEAVE_LIMIT, true)?,
            false => self.ask_before_leaving(requests, IDLE_LEAVE_LIMIT, false)?,
        };
        if is_awaited && !has_left {
            log::warn(
                "a server could not be told that this worker leaves, and may take it for dead",
            );
        }
        Ok(())
    }

    /// Waits until all edits have ended, and all other calls have been sent.
    fn await_calls(&self) -> Result<()> {
        self.poll_until(|| self.shared.await_committer(TICK, |it| it.calls() == 0).is_some())?;
        // Those that are sent again after a power loss have no timeout until a call waits behind them.
        let is_restoring = self.shared.committer().is_editing();
        if is_restoring { self.catch_up("closing") } else { Ok(()) }
    }

    /// Waits until a power loss can take none of this client's edits, or else warns.
    pub fn await_disks(&self) -> Result<()> {
        while self.shared.committer().keeps_edits() {
            // A server that has ended, on a host that has not, has left its log to the kernel.
            if !self.ask_before_leaving(self.to_all(&Request::Sync), IDLE_LEAVE_LIMIT, true)? {
                log::warn(format_args!(
                    "not all of the servers {:?} could confirm that this client's last changes are on disk. They are lost only if such a host loses power",
                    self.shared.addresses
                ));
                break;
            }
            // A restart may have made it send some again.
            self.await_calls()?;
        }
        Ok(())
    }

    /// Returns whether all have answered within the `limit`. If it `is_patient`, it waits on for
    /// servers that have not ended, up to the peer timeout.
    fn ask_before_leaving(
        &self,
        requests: Vec<ServerRequest>,
        limit: Duration,
        is_patient: bool,
    ) -> Result<bool> {
        let (call, began_at) =
            (Arc::new(self.shared.new_call("leaving".into(), requests)), Instant::now());
        self.shared.enqueue(&call, None);
        let may_answer = |server| {
            let queue = self.shared.queue(server);
            !queue.requests.is_empty() && !queue.was_refused
        };
        while !self.wait_for(&call, limit)? {
            let has_time = is_patient && began_at.elapsed() < self.shared.settings.peer_timeout;
            if !has_time || !(0..self.servers()).any(may_answer) {
                return Ok(false);
            }
        }
        Ok(call.take_answers().is_ok())
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        // An error has been logged.
        if thread::panicking() { self.abort() } else { _ = self.close() }
    }
}

/// A pull or a push that is under way. Dropping it cancels nothing. If a push then fails,
/// [`Client::close`](crate::Client::close) returns its error.
pub struct Work<T> {
    pub(crate) core: Arc<Core>,
    pub(crate) call: Arc<Call>,
    pub(crate) finish: Box<dyn FnOnce(&Call) -> T + Send + Sync>,
}

impl<T> Work<T> {
    /// Waits for the call to end, and returns what it gave.
    pub fn wait(self) -> Result<T> {
        self.core.finish(&self.call)?;
        Ok((self.finish)(&self.call))
    }

    /// Waits for at most `limit`, and returns whether the call has ended. A call's own error
    /// comes from `wait`: this fails only if it is interrupted, or made in a forked child.
    pub fn wait_for(&self, limit: Duration) -> Result<bool> {
        self.core.wait_for(&self.call, limit)
    }

    /// Whether the call has succeeded or failed, so that `wait` returns at once.
    pub fn done(&self) -> bool {
        self.core.check_process().is_err() || self.call.wait(Duration::ZERO)
    }
}

impl<T> fmt::Debug for Work<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Work").field("done", &self.done()).finish_non_exhaustive()
    }
}
