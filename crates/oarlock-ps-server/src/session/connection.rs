//! A session's connection: frames in and out, and waiting while the client is kept informed.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use oarlock_base::{Error, Result, errors};
use oarlock_ps_proto::frame::Sizes;
use oarlock_ps_proto::rules::ClientState;
use oarlock_ps_proto::{Answer, Greeting, Hello, NotReady, Poll, Reply, VERSION, Welcome, frame};
use oarlock_table::Payload;
use oarlock_transport::{Ending, Stream};
use serde::Serialize;

use crate::kept::KeptRequest;
use crate::store::{SessionFlags, Store, WriteGuard, WriteState};

const PROCESS_BYTES_MAX: usize = 512;

/// How often a client hears from a request that takes long.
const UPDATE_PERIOD: Duration = Duration::from_millis(200);

/// How often a blocked request is polled, besides after changes. Time alone may end its wait.
const POLL_PERIOD: Duration = Duration::from_millis(50);

/// How often a session looks whether the client's earlier one has ended.
const HANDOVER_PERIOD: Duration = Duration::from_millis(2);

/// How long after its stream a client's heartbeat may arrive, before the server does without it.
const HEARTBEAT_DELAY_MAX: Duration = Duration::from_secs(1);

/// Dropping it tells the rules that the client has disconnected.
pub(super) struct Connection<'a> {
    pub(super) store: &'a Store,
    /// Whether the client has said that it won't come back.
    pub(super) has_left: bool,
    /// Why the connection ended during a request.
    pub(super) broken: Option<io::Error>,
    pub(super) client: u64,
    stream: Stream,
    timeout: Duration,
    flags: Arc<SessionFlags>,
    opened_at: Instant,
    sent_generation: u64,
    sent_stalls: u64,
    /// The client keeps edits up to this sequence number, until it hears that they are on disk.
    pub(super) unsynced_seq: Option<u64>,
    updated_at: Instant,
}

impl<'a> Connection<'a> {
    /// Exchanges the greeting and the hello. `None` if the client was refused.
    pub fn open(
        store: &'a Store,
        mut stream: Stream,
        is_wanted: &dyn Fn() -> bool,
    ) -> io::Result<Option<(Connection<'a>, Hello, Welcome)>> {
        let greeting = Greeting { version: VERSION, transport: store.settings.transport };
        send(&mut stream, &greeting, Payload::EMPTY, is_wanted)?;
        let hello: Hello = frame::receive(|into| stream.read_all(into, is_wanted))?;
        if hello.process.len() > PROCESS_BYTES_MAX {
            return Err(frame::malformed("a name is too long"));
        }
        let (mut writer, now) = (store.writer(), Instant::now());
        let WriteState { rules, journal, .. } = &mut *writer;
        let welcome = rules.connect(&hello, &journal.state, now);
        let welcome = match welcome {
            Ok(welcome) => welcome,
            Err(error) => {
                drop(writer);
                let refusal = Err::<(), _>(error.failure());
                return send(&mut stream, &refusal, Payload::EMPTY, is_wanted).map(|()| None);
            }
        };
        let flags = Arc::default();
        if let Some(earlier) = writer.sessions.insert(hello.client, Arc::clone(&flags)) {
            earlier.is_superseded.store(true, Relaxed);
        }
        store.notify();
        drop(writer);
        let connection = Connection {
            store,
            has_left: false,
            broken: None,
            stream,
            client: hello.client,
            timeout: hello.timeout,
            flags,
            opened_at: now,
            sent_generation: welcome.membership.generation,
            unsynced_seq: (hello.last_decided > 0).then_some(0),
            sent_stalls: store.stalls.load(Relaxed),
            updated_at: now,
        };
        Ok(Some((connection, hello, welcome)))
    }

    /// What the rules know of the client. `None` once it has connected again.
    pub fn client<'w>(&self, writer: &'w mut WriteState) -> Option<&'w mut ClientState> {
        writer
            .rules
            .clients
            .get_mut(self.client)
            .filter(|_| !self.flags.is_superseded.load(Relaxed))
    }

    /// Waits for the client's earlier session to end, and sends the welcome with what that has kept.
    pub fn welcome<'k>(
        &mut self,
        welcome: Welcome,
        kept: &'k Mutex<Option<KeptRequest>>,
    ) -> io::Result<MutexGuard<'k, Option<KeptRequest>>> {
        let kept = loop {
            match kept.try_lock() {
                Ok(kept) => break kept,
                Err(_) if self.is_wanted() => thread::sleep(HANDOVER_PERIOD),
                Err(_) => return Err(io::ErrorKind::ConnectionAborted.into()),
            }
        };
        let welcome = Welcome { kept: kept.as_ref().map(|it| it.transferred), ..welcome };
        self.send(&Ok::<_, ()>(welcome), Payload::EMPTY).map(|()| kept)
    }

    /// Waits for a frame to begin. `None` if the session should end.
    pub fn await_frame(&mut self) -> io::Result<Option<Sizes>> {
        while self.is_wanted() {
            self.send_generation()?;
            let stalls = self.store.stalls.load(Relaxed);
            if mem::replace(&mut self.sent_stalls, stalls) != stalls {
                self.send(&Reply::Stalled, Payload::EMPTY)?;
            }
            let synced = self.store.synced_seq();
            if self.unsynced_seq.take_if(|it| *it <= synced).is_some() {
                self.send(&Reply::Synced(synced), Payload::EMPTY)?;
            }
            let ((stream, is_wanted), mut sizes) = (self.stream(), Sizes::default());
            if stream.try_read_all(bytemuck::bytes_of_mut(&mut sizes), &is_wanted)? {
                return Ok(Some(sizes));
            }
            stream.wait()?;
        }
        Ok(None)
    }

    /// Fills `into` from `filled` on. After a failure too, that says how far it has come.
    pub fn read_rest(&mut self, into: &mut [u8], filled: &mut usize) -> io::Result<()> {
        while *filled < into.len() {
            match self.stream.read(&mut into[*filled..])? {
                0 if self.is_wanted() => self.stream.wait()?,
                0 => return Err(io::ErrorKind::ConnectionAborted.into()),
                len => {
                    *filled += len;
                    self.flags.has_moved.store(true, Relaxed);
                }
            }
        }
        Ok(())
    }

    pub fn answer(&mut self, outcome: Result<Answer>, payload: &Payload) -> io::Result<()> {
        self.send_generation()?;
        self.send(&Reply::Done(outcome.map_err(|it| it.failure().clone())), payload)
    }

    pub fn send_rows(&mut self, rows: &[f32]) -> Result<()> {
        let sizes = Sizes { floats: rows.len() as u32, ..Default::default() };
        let (stream, is_wanted) = self.stream();
        let sent =
            stream.write_all([bytemuck::bytes_of(&sizes), bytemuck::cast_slice(rows)], &is_wanted);
        drop(is_wanted);
        self.flags.has_moved.store(true, Relaxed);
        sent.map_err(|cause| self.break_off(cause))
    }

    pub fn report_progress(&mut self, done_bytes: u64, total_bytes: u64) -> Result<()> {
        let is_due = self.updated_at.elapsed() >= UPDATE_PERIOD;
        if is_due { self.send_update(&Reply::Progress { done_bytes, total_bytes }) } else { Ok(()) }
    }

    /// Polls until the client's timeout.
    pub fn wait_until<T>(
        &mut self,
        mut poll: impl FnMut(&mut WriteState) -> Poll<T>,
    ) -> Result<(WriteGuard<'a>, T)> {
        let (began_at, timeout) = (Instant::now(), self.timeout);
        let poll =
            |it: &mut WriteState| poll(it).map_err(|it| it.at_most(began_at.elapsed(), timeout));
        let (writer, value) = self.poll_for(Duration::MAX, poll)?;
        Ok((writer, value.expect("it has no limit")))
    }

    /// Polls under the log's lock after each change, and tells the client what it waits for. The value
    /// is `None` if the `limit` ends first.
    pub fn poll_for<T>(
        &mut self,
        limit: Duration,
        mut poll: impl FnMut(&mut WriteState) -> Poll<T>,
    ) -> Result<(WriteGuard<'a>, Option<T>)> {
        let (store, began_at) = (self.store, Instant::now());
        let (mut writer, mut updated_at) = (store.writer(), began_at);
        let mut was_in_doubt = false;
        loop {
            self.check_wanted()?;
            let (awaited, workers) = match poll(&mut writer) {
                Ok(value) => return Ok((writer, Some(value))),
                Err(NotReady::Failed(error)) => return Err(error),
                Err(NotReady::Blocked(awaited, workers)) => (awaited, workers),
            };
            // A step needs to know that a waiting push's sender lives.
            let is_in_doubt = !workers.is_empty() && writer.rules.clients.is_in_doubt(self.client);
            // A client answers an update with a beat.
            let asks_for_beat = !mem::replace(&mut was_in_doubt, is_in_doubt) && is_in_doubt;
            if began_at.elapsed() >= limit {
                return Ok((writer, None));
            } else if is_in_doubt && self.stream.shows_life() {
                self.stream.check_peer().map_err(|cause| self.break_off(cause))?;
                writer.rules.clients.note_life(self.client, Instant::now());
                store.notify();
            } else if is_in_doubt
                && !writer.rules.clients.has_heartbeat(self.client)
                && self.opened_at.elapsed() >= HEARTBEAT_DELAY_MAX
            {
                // It shows life by connecting again.
                return Err(self.break_off(io::Error::other("its heartbeat does not arrive")));
            } else if asks_for_beat || updated_at.elapsed() >= UPDATE_PERIOD {
                drop(writer);
                self.send_update(&Reply::Waiting(awaited))?;
                (writer, updated_at) = (store.writer(), Instant::now());
            } else {
                writer = store.wait(writer, POLL_PERIOD.min(self.timeout));
            }
        }
    }

    /// Tells the client of a load that it has not heard of.
    fn send_generation(&mut self) -> io::Result<()> {
        let generation = self.store.generation.load(Relaxed);
        let is_new = mem::replace(&mut self.sent_generation, generation) != generation;
        if is_new { self.send(&Reply::Generation(generation), Payload::EMPTY) } else { Ok(()) }
    }

    /// Fails if the client has gone.
    fn send_update(&mut self, reply: &Reply) -> Result<()> {
        self.updated_at = Instant::now();
        self.check_wanted()?;
        let sent = self.stream.check_peer().and_then(|()| self.send(reply, Payload::EMPTY));
        sent.map_err(|cause| self.break_off(cause))
    }

    fn send(&mut self, head: &impl Serialize, payload: &Payload) -> io::Result<()> {
        let (stream, is_wanted) = self.stream();
        send(stream, head, payload, &is_wanted)
    }

    fn check_wanted(&mut self) -> Result<()> {
        match self.is_wanted() {
            true => Ok(()),
            false => Err(self.break_off(io::ErrorKind::ConnectionAborted.into())),
        }
    }

    fn break_off(&mut self, cause: io::Error) -> Error {
        errors::system(self.broken.insert(cause).to_string())
    }

    fn is_wanted(&mut self) -> bool {
        self.stream().1()
    }

    /// The stream, and a test of whether to go on waiting for it.
    fn stream(&mut self) -> (&mut Stream, impl Fn() -> bool) {
        (&mut self.stream, || !self.store.is_stopping() && !self.flags.is_superseded.load(Relaxed))
    }
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        let mut writer = self.store.writer();
        if !self.flags.is_superseded.load(Relaxed) {
            let ending = if self.has_left { Ending::Exit } else { self.stream.ending() };
            self.store.disconnect(&mut writer, self.client, ending);
        }
        self.store.notify();
    }
}

fn send(
    stream: &mut Stream,
    head: &impl Serialize,
    payload: &Payload,
    is_wanted: &dyn Fn() -> bool,
) -> io::Result<()> {
    let [words, floats] = payload.parts();
    stream.write_all([&frame::header(head, payload), words], is_wanted)?;
    stream.write_all([floats, &[]], is_wanted)
}
