//! One client's connection: its requests, one after another.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use oarlock::raw::{self, Failure, words};
use oarlock_link::Stream;

use super::desk::{Desk, Presence};
use super::loading::Load;
use super::store::{DeskGuard, Store};
use crate::frame::{self, Bulk};
use crate::protocol::{Answer, Greeting, Hello, Reply, Request, Standing, VERSION, Welcome};
use crate::state::{Membership, Record};
use crate::{ErrorKind, Result, error};

/// How often a client hears from a request that takes long.
const NOTE_PERIOD: Duration = Duration::from_millis(200);

const PROCESS_BYTES_MAX: usize = 512;

pub(super) struct Session<'a> {
    pub(super) store: &'a Store,
    pub(super) hello: Hello,
    pub(super) load: Option<Load>,
    pub(super) is_pausing: bool,
    /// For the rows of a pull.
    pub(super) scratch: Vec<f32>,
    stream: Stream,
    is_superseded: Arc<AtomicBool>,
    told_era: u64,
    noted_at: Instant,
    has_left: bool,
    /// Why the connection has ended in the midst of a request.
    broken: Option<io::Error>,
}

/// What came of looking at the desk.
pub(super) enum Look<T> {
    Ready(T),
    /// What is waited for, and the workers among that.
    Blocked(String, Vec<usize>),
}

pub(super) fn serve(
    store: &Store,
    mut stream: Stream,
    is_wanted: &dyn Fn() -> bool,
) -> io::Result<()> {
    let greeting = Greeting { version: VERSION, transport: store.service.transport() };
    frame::send(&mut stream, &greeting, Bulk::EMPTY, is_wanted)?;
    let hello: Hello = frame::receive(&mut stream, is_wanted)?;
    if hello.process.len() > PROCESS_BYTES_MAX {
        return Err(frame::nonsense("a name is too long"));
    }
    let is_superseded = Arc::default();
    let welcome = admit(store, &hello, &is_superseded);
    let mut session = Session {
        store,
        hello,
        load: None,
        is_pausing: false,
        scratch: Vec::new(),
        stream,
        is_superseded,
        told_era: welcome.as_ref().map_or(0, |welcome| welcome.membership.era),
        noted_at: Instant::now(),
        has_left: false,
        broken: None,
    };
    session.send(&welcome, Bulk::EMPTY)?;
    welcome.map_or(Ok(()), |_| session.run())
}

fn admit(
    store: &Store,
    hello: &Hello,
    is_superseded: &Arc<AtomicBool>,
) -> Result<Welcome, Failure> {
    let mut desk = store.desk();
    if let Some(earlier) = desk.clients.get(&hello.client) {
        if earlier.hello.place != hello.place {
            is_superseded.store(true, Relaxed);
            let why = "it is in the list of servers twice: list each once";
            return Err(raw::failure(&error::argument(why)));
        }
        earlier.is_superseded.store(true, Relaxed);
    }
    let state = store.read();
    let (membership, last_applied) = (state.membership.clone(), state.ledger.last(hello.client));
    let presence = Presence {
        hello: hello.clone(),
        is_superseded: Arc::clone(is_superseded),
        since: if hello.roster.is_empty() { Instant::now() } else { store.started_at },
        handled: last_applied,
        era: membership.era,
        pushed: Default::default(),
    };
    desk.clients.insert(hello.client, presence);
    desk.lost.remove(&hello.client);
    store.notify();
    Ok(Welcome { store: state.store, membership, last_applied })
}

impl<'a> Session<'a> {
    fn run(&mut self) -> io::Result<()> {
        let mut bulk = Bulk::default();
        while self.is_wanted() {
            let era = self.store.era.load(Relaxed);
            if std::mem::replace(&mut self.told_era, era) != era {
                self.send(&Reply::Era(era), Bulk::EMPTY)?;
            }
            let (stream, is_wanted) = self.parts();
            let Some(sizes) = frame::poll(stream, &is_wanted)? else {
                stream.rest()?;
                continue;
            };
            let head = sizes.read(&mut bulk, |into| stream.read_all(into, &is_wanted))?;
            drop(is_wanted);
            let mut reply = Bulk::default();
            let outcome = match frame::decode(&head) {
                Ok(request) => self.handle(request, &mut bulk, &mut reply),
                Err(why) => Err(error::argument(why.to_string())),
            };
            self.broken.take().map_or(Ok(()), Err)?;
            self.store.counters.count(outcome.is_ok());
            // A server that fails may yet have the change in its log. The client will ask again.
            if outcome.is_ok() || !self.store.is_stopping() {
                self.send(&Reply::Done(outcome.map_err(|it| raw::failure(&it))), &reply)?;
            }
            bulk.free_if_large();
        }
        Ok(())
    }

    fn handle(&mut self, request: Request, bulk: &mut Bulk, reply: &mut Bulk) -> Result<Answer> {
        let done = |()| Answer::Nothing;
        match request {
            Request::Survey => Ok(Answer::Standing(self.standing(&self.store.desk()))),
            Request::Join { roster, enlists } => self.join(roster, enlists).map(Answer::Standing),
            Request::Adopt { era } => {
                self.update_presence(|presence| presence.era = era);
                Ok(Answer::Nothing)
            }
            Request::Leave => self.leave().map(done),
            Request::List => self.list().map(Answer::Tables),
            Request::Inspect { table } => self.inspect(&table, false).map(Answer::Status),
            Request::Declare { table, definition } => {
                self.declare(table, definition, bulk).map(Answer::Status)
            }
            Request::Pull { table, dim, makes_rows } => {
                self.pull(table, dim, &bulk.words, makes_rows).map(done)
            }
            Request::Scan { table, dim, cursor } => self.scan(&table, dim, cursor, reply),
            Request::Edit { table, dim, edit, number, era } => {
                self.edit(super::editing::Order { table, dim, edit, number, era }, bulk).map(done)
            }
            Request::Shelf => self.shelf().map(Answer::Parts),
            Request::Pause => self.pause(),
            Request::Write { part, cut, meta_bytes } => {
                self.write(&part, cut, bulk, meta_bytes).map(done)
            }
            Request::Delete { checkpoint, id, and_earlier } => {
                self.delete(&checkpoint, id, and_earlier).map(done)
            }
            Request::Describe { part } => self.describe(&part, reply),
            Request::Stage { membership, tables } => self.stage(membership, tables).map(done),
            Request::Feed { part } => self.feed(part, reply).map(Answer::Fed),
            Request::Take { table, section } => self.take(table, section, bulk).map(done),
            Request::Install => self.install().map(done),
            Request::Cancel => {
                self.cancel();
                Ok(Answer::Nothing)
            }
        }
    }

    fn standing(&self, desk: &Desk) -> Standing {
        let state = self.store.read();
        let (membership, has_tables) = (state.membership.clone(), !state.tables.is_empty());
        let is_user = |hello: &&Hello| {
            hello.client != self.hello.client
                && !hello.roster.is_empty()
                && hello.roster == membership.roster
        };
        let user = desk.clients.values().map(|it| &it.hello).find(is_user);
        Standing {
            user: user.map(|it| it.process.clone()),
            store: state.store,
            membership,
            has_tables,
        }
    }

    /// A server takes a new roster only while nothing depends on its old one.
    fn join(&mut self, roster: Vec<u64>, enlists: bool) -> Result<Standing> {
        let (store, mut desk) = (self.store, self.await_turn()?);
        let Standing { membership, has_tables, user, .. } = self.standing(&desk);
        if enlists && membership.roster != roster && !has_tables && user.is_none() {
            let membership = Membership { roster: roster.clone(), era: 0 };
            store.commit(&mut desk, Record::Enlist(membership), Bulk::EMPTY)?;
        }
        self.hello.roster = roster;
        self.presence(&mut desk).into_iter().for_each(|it| it.hello = self.hello.clone());
        Ok(self.standing(&desk))
    }

    /// Refuses a client whose keys would go to other servers than those of the tables did.
    pub(super) fn check_roster(&self, membership: &Membership) -> Result<()> {
        if !self.hello.roster.is_empty() && self.hello.roster == membership.roster {
            return Ok(());
        }
        Err(error::mismatch(
            "its tables are now shared among other servers than this client lists. Connect again, \
             with the list of the client that loaded a checkpoint",
        ))
    }

    fn leave(&mut self) -> Result<()> {
        let mut desk = self.await_turn()?;
        self.vacate_seats(&mut desk)?;
        let client = self.hello.client;
        if self.store.read().ledger.last(client) > 0 {
            self.store.commit(&mut desk, Record::Forget { client }, Bulk::EMPTY)?;
        }
        // Its client may connect again at once, with another list.
        self.presence(&mut desk).into_iter().for_each(|presence| presence.hello.roster.clear());
        self.has_left = true;
        Ok(())
    }

    /// Takes the desk, at a time when no checkpoint is being written.
    pub(super) fn await_turn(&mut self) -> Result<DeskGuard<'a>> {
        let look =
            |desk: &mut Desk| Ok(if desk.admits(&[]) { Look::Ready(()) } else { Look::saving() });
        Ok(self.wait_until(look)?.0)
    }

    /// Looks again whenever the desk changes, and meanwhile tells the client what holds it up.
    pub(super) fn wait_until<T>(
        &mut self,
        mut look: impl FnMut(&mut Desk) -> Result<Look<T>>,
    ) -> Result<(DeskGuard<'a>, T)> {
        let (store, began_at) = (self.store, Instant::now());
        let (mut desk, mut noted_at) = (store.desk(), began_at);
        while self.is_wanted() {
            let (awaited, workers) = match look(&mut desk)? {
                Look::Ready(value) => return Ok((desk, value)),
                Look::Blocked(awaited, workers) => (awaited, workers),
            };
            if began_at.elapsed() >= self.hello.timeout {
                let limit = words::seconds(self.hello.timeout);
                let why = format!(
                    "it waited {limit} for {awaited}. Raise OARLOCK_TIMEOUT to wait longer"
                );
                return Err(error::blaming(ErrorKind::Timeout, workers, why));
            } else if noted_at.elapsed() >= NOTE_PERIOD {
                drop(desk);
                self.note(&Reply::Waiting(awaited))?;
                (desk, noted_at) = (store.desk(), Instant::now());
            } else {
                desk = store.wait(desk, NOTE_PERIOD.min(self.hello.timeout));
            }
        }
        Err(self.break_off(io::ErrorKind::ConnectionAborted.into()))
    }

    pub(super) fn report_progress(&mut self, done_bytes: u64, total_bytes: u64) -> Result<()> {
        let is_due = self.noted_at.elapsed() >= NOTE_PERIOD;
        if is_due { self.note(&Reply::Progress { done_bytes, total_bytes }) } else { Ok(()) }
    }

    /// Sends the first `count` values of the scratch, as rows of a pull.
    pub(super) fn send_rows(&mut self, count: usize) -> Result<()> {
        let sizes = frame::Sizes { floats: count as u32, ..Default::default() };
        let rows = std::mem::take(&mut self.scratch);
        let (stream, is_wanted) = self.parts();
        let parts = [bytemuck::bytes_of(&sizes), bytemuck::cast_slice(&rows[..count])];
        let sent = stream.write_all(parts, &is_wanted);
        drop(is_wanted);
        self.scratch = rows;
        sent.map_err(|cause| self.break_off(cause))
    }

    /// `None` once the client has connected again.
    pub(super) fn presence<'d>(&self, desk: &'d mut Desk) -> Option<&'d mut Presence> {
        desk.clients.get_mut(&self.hello.client).filter(|_| !self.is_superseded.load(Relaxed))
    }

    pub(super) fn update_presence(&self, update: impl FnOnce(&mut Presence)) {
        self.presence(&mut self.store.desk())
            .into_iter()
            .zip([update])
            .for_each(|(it, update)| update(it));
        self.store.notify();
    }

    fn note(&mut self, reply: &Reply) -> Result<()> {
        self.noted_at = Instant::now();
        let sent = if self.is_wanted() {
            self.stream.examine()
        } else {
            Err(io::ErrorKind::ConnectionAborted.into())
        };
        sent.and_then(|()| self.send(reply, Bulk::EMPTY)).map_err(|cause| self.break_off(cause))
    }

    fn break_off(&mut self, cause: io::Error) -> crate::Error {
        error::system(self.broken.insert(cause).to_string())
    }

    fn send(&mut self, head: &impl serde::Serialize, bulk: &Bulk) -> io::Result<()> {
        let (stream, is_wanted) = self.parts();
        frame::send(stream, head, bulk, &is_wanted)
    }

    fn is_wanted(&self) -> bool {
        !self.store.is_stopping() && !self.is_superseded.load(Relaxed)
    }

    fn parts(&mut self) -> (&mut Stream, impl Fn() -> bool) {
        (&mut self.stream, || !self.store.is_stopping() && !self.is_superseded.load(Relaxed))
    }
}

impl<T> Look<T> {
    pub(super) fn saving() -> Look<T> {
        Look::Blocked("a checkpoint to be saved".into(), Vec::new())
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.cancel();
        let (mut desk, client) = (self.store.desk(), self.hello.client);
        if self.presence(&mut desk).is_some() {
            desk.clients.remove(&client);
            if !self.has_left {
                desk.record_loss(client);
            }
        }
        self.store.notify();
    }
}
