//! What a server's threads share, and `commit`, through which every change goes.

use std::collections::HashMap;
use std::fs::File;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, RwLock, RwLockReadGuard};
use std::time::{Duration, Instant};
use std::{io, panic, thread};

use oarlock_base::log::warn;
use oarlock_base::progress::{Progress, size};
use oarlock_base::settings::Settings;
use oarlock_base::{Error, Result, errors, lock};
use oarlock_ps_proto::rules::{Coordinator, SILENCE_MAX};
use oarlock_ps_proto::{Record, State};
use oarlock_table::{Payload, ThreadPool};
use oarlock_transport::Ending;

use crate::checkpoint::Checkpoints;
use crate::data_dir::DataDir;
use crate::kept::KeptRequests;
use crate::log::replay::{self, OnProgress};
use crate::log::{self, Log, NewLog};
use crate::options::{Options, SyncPolicy};

pub(crate) struct Store {
    pub(crate) options: Options,
    pub(crate) settings: Settings,
    pub(crate) dir: Option<DataDir>,
    pub(crate) counters: Counters,
    /// A copy of the state's load generation, to be read with no lock.
    pub(crate) generation: AtomicU64,
    pub(crate) pool: ThreadPool,
    /// Held while the log is synced in the background.
    pub(crate) syncing: Mutex<()>,
    checkpoints: Option<Checkpoints>,
    /// Only the holder of `writer` writes it.
    state: RwLock<State>,
    writer: Mutex<WriteState>,
    writer_changed: Condvar,
    is_stopping: AtomicBool,
    fault: OnceLock<Error>,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) requests: AtomicU64,
    pub(crate) refusals: AtomicU64,
    pub(crate) pulled_rows: AtomicU64,
    pub(crate) pushed_rows: AtomicU64,
    pub(crate) compactions: AtomicU64,
}

/// What the write lock guards. That lock gives all changes their order.
pub(crate) struct WriteState {
    pub(crate) rules: Coordinator,
    /// By client.
    pub(crate) sessions: HashMap<u64, Arc<SessionFlags>>,
    pub(crate) kept: KeptRequests,
    pub(crate) log: Option<Log>,
    /// The log that a compaction is writing. Every record also goes there.
    pub(crate) compaction: Option<NewLog>,
    /// The failed write that ended the compaction, for its thread to report.
    pub(crate) compaction_error: Option<io::Error>,
}

#[derive(Default)]
pub(crate) struct SessionFlags {
    /// Set when the client connects again, or falls silent. The session then changes nothing more.
    pub(crate) is_superseded: AtomicBool,
    /// Set when a request's bytes arrive, or rows leave. Short replies go out to a lost host too.
    pub(crate) has_moved: AtomicBool,
}

pub(crate) type WriteGuard<'a> = MutexGuard<'a, WriteState>;

impl Store {
    pub fn open(options: Options, settings: Settings, dir: Option<DataDir>) -> Result<Store> {
        let cores = || thread::available_parallelism().map_or(1, usize::from);
        let pool = ThreadPool::new(options.threads.unwrap_or_else(cores))?;
        let checkpoints = Checkpoints::new(&options)?;
        let mut state = State::default();
        state.server_id = oarlock_base::random_id()?;
        let log = dir.as_ref().map(|dir| open_log(dir, &mut state, &pool)).transpose()?;
        let rules = Coordinator::new(settings.probing().timeout, Instant::now());
        let (sessions, kept) = Default::default();
        let writer =
            WriteState { rules, sessions, kept, log, compaction: None, compaction_error: None };
        Ok(Store {
            options,
            settings,
            dir,
            checkpoints,
            counters: Counters::default(),
            generation: state.membership.generation.into(),
            state: RwLock::new(state),
            writer: Mutex::new(writer),
            writer_changed: Condvar::new(),
            pool,
            syncing: Mutex::default(),
            is_stopping: AtomicBool::new(false),
            fault: OnceLock::new(),
        })
    }

    /// Don't take the write lock, or commit, while this lives.
    pub fn read(&self) -> RwLockReadGuard<'_, State> {
        self.state.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn try_read(&self) -> Option<RwLockReadGuard<'_, State>> {
        self.state.try_read().ok()
    }

    pub fn writer(&self) -> WriteGuard<'_> {
        lock(&self.writer)
    }

    /// Wakes the blocked requests, to be polled again.
    pub fn notify(&self) {
        self.writer_changed.notify_all();
    }

    pub fn wait<'a>(&self, writer: WriteGuard<'a>, limit: Duration) -> WriteGuard<'a> {
        self.writer_changed.wait_timeout(writer, limit).unwrap_or_else(PoisonError::into_inner).0
    }

    /// The silence after which a client's connection is dropped.
    pub fn silence_max(&self) -> Duration {
        self.settings.probing().timeout.min(SILENCE_MAX)
    }

    /// Ends a client's session, if it has one. Unless it has exited, it may come back.
    pub fn disconnect(&self, writer: &mut WriteState, client: u64, ending: Ending) {
        let Some(session) = writer.sessions.remove(&client) else { return };
        session.is_superseded.store(true, Relaxed);
        let (now, peer_timeout) = (Instant::now(), self.settings.probing().timeout);
        let (grace, since) = match ending {
            Ending::Exit => (Duration::ZERO, now),
            Ending::Silence => (peer_timeout, now - self.silence_max()),
            Ending::Break => (peer_timeout, now),
        };
        writer.rules.clients.disconnect(client, grace, since);
    }

    /// Logs a change and applies it, or does neither.
    pub fn commit(
        &self,
        writer: &mut WriteState,
        record: Record,
        payload: &Payload,
        payload_checksum: Option<&crc32fast::Hasher>,
    ) -> Result<()> {
        self.fault().map_or(Ok(()), Err)?;
        self.check(&record, payload)?;
        if writer.log.is_some() {
            let header = log::header(&record, payload, payload_checksum);
            header.and_then(|it| writer.append(&it, payload)).map_err(|it| self.write_error(it))?;
        }
        if let (Some(log), SyncPolicy::Always) = (&writer.log, self.options.sync) {
            self.or_fail(log.file.sync_data())?;
        }
        let mut state = self.state.write().unwrap_or_else(PoisonError::into_inner);
        let applied = state.apply(record, payload, &self.pool);
        self.generation.store(state.membership.generation, Relaxed);
        self.notify();
        applied.map_err(|cause| {
            self.fail(errors::system(format!(
                "the system has no more memory for the tables: {cause}. Set a --memory-limit"
            )))
        })
    }

    /// Commits records that have no payload.
    pub fn commit_all(
        &self,
        writer: &mut WriteState,
        records: impl IntoIterator<Item = Record>,
    ) -> Result<()> {
        records.into_iter().try_for_each(|record| self.commit(writer, record, Payload::EMPTY, None))
    }

    /// Refuses rows that would take `bytes` in all.
    pub fn check_room(&self, bytes: u64) -> Result<()> {
        let Some(limit) = self.options.memory_limit.filter(|&limit| bytes > limit) else {
            return Ok(());
        };
        Err(errors::system(format!(
            "its memory limit of {} leaves no room for new keys. Raise --memory-limit, add \
             servers, or remove rows. The rows that it has still work",
            size(limit)
        )))
    }

    /// Replaces the log for good, and then the state with the new log's.
    pub fn install(
        &self,
        writer: &mut WriteState,
        new_log: NewLog,
        report: OnProgress,
    ) -> Result<()> {
        let dir = self.dir()?;
        writer.log = Some(new_log.install(dir).map_err(|cause| self.write_error(cause))?);
        self.or_fail(dir.sync())?;
        let mut state = self.state.write().unwrap_or_else(PoisonError::into_inner);
        // The old tables go first, since both may not fit in memory.
        state.tables.clear();
        (*state, _) = replay(dir, &self.pool, report).map_err(|fault| self.fail(fault))?;
        self.generation.store(state.membership.generation, Relaxed);
        self.notify();
        Ok(())
    }

    pub fn checkpoints(&self) -> Result<&Checkpoints> {
        let why = "it keeps its tables in memory only: start it with --dir or --checkpoints";
        self.checkpoints.as_ref().ok_or_else(|| errors::system(why))
    }

    pub fn dir(&self) -> Result<&DataDir> {
        let why = "it keeps its tables in memory only: start it with --dir to have checkpoints";
        self.dir.as_ref().ok_or_else(|| errors::system(why))
    }

    /// A failed sync ends the server, since what the disk then holds is unknown.
    pub fn or_fail(&self, synced: io::Result<()>) -> Result<()> {
        synced.map_err(|cause| {
            self.fail(errors::system(format!(
                "could not sync the log: {cause}. Check the disk, and start the server again"
            )))
        })
    }

    pub fn write_error(&self, cause: io::Error) -> Error {
        let path = self.dir.as_ref().map(DataDir::log).unwrap_or_default();
        errors::system(format!(
            "it could not write its log {}: {cause}. Make room on that disk; the server then takes \
             changes again, and has lost nothing",
            path.display()
        ))
    }

    /// Runs a thread's work. A panic ends the server, since the state may then differ from the log.
    pub fn guard(&self, work: impl FnOnce()) {
        if panic::catch_unwind(AssertUnwindSafe(work)).is_err() {
            self.fail(errors::system("a thread of the server panicked. Please report this"));
        }
    }

    pub fn fault(&self) -> Option<Error> {
        self.fault.get().cloned()
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Relaxed)
    }

    pub fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
        self.checkpoints.iter().for_each(Checkpoints::stop);
        self.notify();
    }

    /// Ends and syncs the log. All threads must have ended.
    pub fn seal(&self) -> Result<()> {
        self.fault().map_or(Ok(()), Err)?;
        let Some(log) = &mut self.writer().log else { return Ok(()) };
        // A failed write is ignored: the disk may be full, and the log is valid without this.
        let _ = log.append(&Record::Stop, Payload::EMPTY);
        self.or_fail(log.file.sync_data())
    }

    fn fail(&self, fault: Error) -> Error {
        let fault = self.fault.get_or_init(|| fault).clone();
        self.stop();
        fault
    }

    fn check(&self, record: &Record, payload: &Payload) -> Result<()> {
        let state = self.read();
        state.check(record, payload)?;
        if self.options.memory_limit.is_none() {
            return Ok(());
        }
        let check = |is_exact| match state.bytes_for(record, payload, is_exact) {
            0 => Ok(()),
            more => self.check_room(state.bytes() + more),
        };
        check(false).or_else(|_| check(true))
    }
}

impl WriteState {
    /// Appends to both logs. A failed write ends the compaction, whose file may have filled the disk.
    fn append(&mut self, header: &[u8], payload: &Payload) -> io::Result<()> {
        let Some(log) = &mut self.log else { return Ok(()) };
        if let Err(cause) = log.write(header, payload) {
            if self.compaction.take().is_none() {
                return Err(cause);
            }
            self.compaction_error = Some(cause);
            return log.write(header, payload);
        }
        if let Some(Err(cause)) = self.compaction.as_mut().map(|new| new.log.write(header, payload))
        {
            (self.compaction, self.compaction_error) = (None, Some(cause));
        }
        Ok(())
    }
}

/// Replays the folder's log into `state`, or begins one for it.
fn open_log(dir: &DataDir, state: &mut State, pool: &ThreadPool) -> Result<Log> {
    let path = dir.log();
    let unwritable = errors::could_not(format!("write {}", path.display()));
    if !path.try_exists().map_err(&unwritable)? {
        let log = NewLog::new(dir, &state.metadata()).and_then(|new_log| new_log.install(dir));
        return log.and_then(|log| dir.sync().map(|()| log)).map_err(unwritable);
    }
    let (mut progress, mut total_bytes) = (Progress::new(format!("reading {}", path.display())), 0);
    let len;
    (*state, len) = replay(dir, pool, &mut |done, total| {
        total_bytes = total;
        progress.show(done, total);
    })?;
    if len < total_bytes {
        let torn = size(total_bytes - len);
        warn(format_args!("{} ends in a torn write of {torn}, which is dropped", path.display()));
    }
    Log::resume(&path, len).map_err(unwritable)
}

fn replay(dir: &DataDir, pool: &ThreadPool, report: OnProgress) -> Result<(State, u64)> {
    let path = dir.log();
    let file = File::open(&path).map_err(errors::could_not(format!("read {}", path.display())))?;
    replay::replay(file, &path, pool, report)
}
