//! What a server's threads share.
//!
//! Locks are taken in this order: `syncing`, `writer`, `membership`, a shard's.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{
    Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, RwLock, RwLockReadGuard,
    RwLockWriteGuard,
};
use std::time::{Duration, Instant};
use std::{io, panic, thread};

use oarlock_base::settings::Settings;
use oarlock_base::{Error, Result, errors, lock, random_id};
use oarlock_ps_proto::rules::{Coordinator, Journal as _, SILENCE_MAX};
use oarlock_ps_proto::{Membership, Record, State};
use oarlock_table::ThreadPool;
use oarlock_transport::Ending;

use crate::checkpoint::Checkpoints;
use crate::data_dir::DataDir;
use crate::disk::Disk;
use crate::journal::{Journal, Stored};
use crate::kept::KeptRequests;
use crate::log::replay::{self, Recovered};
use crate::memory::Memory;
use crate::options::{Options, SyncPolicy};
use crate::shards::Shards;
use crate::signal::Signal;

pub(crate) struct Store {
    pub(crate) options: Options,
    pub(crate) settings: Settings,
    pub(crate) dir: Option<DataDir>,
    pub(crate) shards: Arc<Shards>,
    pub(crate) memory: Arc<Memory>,
    pub(crate) counters: Counters,
    /// A copy of the state's load generation, to be read with no lock.
    pub(crate) generation: AtomicU64,
    /// How often a staged edit has been seen to wait long, or to lose its client.
    pub(crate) stalls: AtomicU64,
    pub(crate) compaction_due: Signal,
    checkpoints: Option<Checkpoints>,
    /// A copy of the state's. Readers of rows hold it, so that they see no load half done.
    membership: RwLock<Membership>,
    writer: Mutex<WriteState>,
    writer_changed: Arc<Condvar>,
    /// Held while the log is synced. Those that wait for it then share the next sync.
    syncing: Mutex<()>,
    synced_position: AtomicU64,
    synced_seq: Arc<AtomicU64>,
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
    pub(crate) early_evictions: AtomicU64,
}

/// What the log's lock guards. That lock gives all changes their order.
pub(crate) struct WriteState {
    pub(crate) rules: Coordinator,
    pub(crate) journal: Journal,
    /// By client.
    pub(crate) sessions: HashMap<u64, Arc<SessionFlags>>,
    pub(crate) kept: KeptRequests,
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
        let writer_changed = Arc::new(Condvar::new());
        let allowance = oarlock_sys::memory::allowed();
        let memory = Memory::new(options.memory_limit, allowance, Arc::clone(&writer_changed));
        let cores = || thread::available_parallelism().map_or(1, usize::from);
        let shards = Arc::new(Shards::new(ThreadPool::new(options.threads.unwrap_or_else(cores))?));
        let checkpoints = Checkpoints::new(&options)?;
        let (mut state, mut stored, mut is_whole) = (State::default(), None, true);
        state.server_id = random_id()?;
        if let Some(dir) = &dir {
            let Recovered { state: recovered, log, shard_files, was_stopped } =
                replay::recover(dir, &shards, &memory)?;
            let disk = Disk::new(shard_files, options.compact_after_bytes, log.end());
            // Under `never`, no client keeps anything to send again.
            (state, is_whole) = (recovered, was_stopped || options.sync == SyncPolicy::Never);
            stored = Some(Stored { log, disk, folder: dir.path().display().to_string() });
        }
        let synced_seq = Arc::new(AtomicU64::new(state.seq));
        let promised =
            (dir.is_some() && options.sync != SyncPolicy::Never).then(|| Arc::clone(&synced_seq));
        let membership = state.membership.clone();
        let journal = Journal::new(state, stored, Arc::clone(&shards), promised);
        let rules =
            Coordinator::new(settings.probing().timeout, random_id()?, is_whole, Instant::now());
        let (sessions, kept) = Default::default();
        Ok(Store {
            options,
            settings,
            dir,
            shards,
            memory: Arc::new(memory),
            counters: Counters::default(),
            generation: membership.generation.into(),
            stalls: AtomicU64::default(),
            compaction_due: Signal::default(),
            checkpoints,
            membership: RwLock::new(membership),
            synced_position: journal.end().into(),
            writer: Mutex::new(WriteState { rules, journal, sessions, kept }),
            writer_changed,
            syncing: Mutex::default(),
            synced_seq,
            is_stopping: AtomicBool::new(false),
            fault: OnceLock::new(),
        })
    }

    pub fn membership(&self) -> RwLockReadGuard<'_, Membership> {
        self.membership.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn membership_mut(&self) -> RwLockWriteGuard<'_, Membership> {
        self.membership.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Shows readers the state's membership. All of the log must be on disk.
    pub fn publish(&self, membership: &mut Membership, journal: &Journal) {
        membership.clone_from(&journal.state.membership);
        self.generation.store(membership.generation, Relaxed);
        self.synced_position.fetch_max(journal.end(), Relaxed);
        self.synced_seq.store(journal.state.seq, Relaxed);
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
        self.stalls.fetch_add(writer.journal.state.staged.contains_key(&client).into(), Relaxed);
    }

    /// Returns once the shards have applied all that has been committed.
    pub fn drain(&self) -> Result<()> {
        self.shards.drain().map_err(|cause| {
            self.fail(errors::system(format!(
                "the system has no more memory for the tables: {cause}. Give the server more, or \
                 a lower --memory-limit"
            )))
        })?;
        self.fault().map_or(Ok(()), Err)
    }

    /// Forces all of the log so far to disk.
    pub fn sync(&self) -> Result<()> {
        let end = self.writer().journal.end();
        self.sync_to(end)
    }

    /// Group commit: one sync serves all that was logged before it began.
    pub fn sync_to(&self, position: u64) -> Result<()> {
        let _syncing = lock(&self.syncing);
        let (synced, writer) = (self.synced_position(), self.writer());
        let Journal { stored: Some(Stored { log, .. }), state, .. } = &writer.journal else {
            return Ok(());
        };
        let (files, end, seq, list) =
            (log.files_after(synced), log.end(), state.seq, state.membership.clone());
        drop(writer);
        if synced < position {
            self.or_fail(files.iter().try_for_each(|file| file.sync_data()))?;
            let writer = self.writer();
            // A load or a new list of servers has synced more meanwhile, and may have changed `seq`.
            if writer.journal.state.membership == list {
                self.synced_position.fetch_max(end, Relaxed);
                self.synced_seq.store(seq, Relaxed);
            }
            drop(writer);
            self.notify();
            self.dir.iter().for_each(|dir| dir.note_synced(end));
        }
        self.fault().map_or(Ok(()), Err)
    }

    pub fn synced_seq(&self) -> u64 {
        self.synced_seq.load(Relaxed)
    }

    pub fn synced_position(&self) -> u64 {
        self.synced_position.load(Relaxed)
    }

    /// What clients keep, at most, of a log that ends here.
    pub fn unsynced_bytes(&self, end: u64) -> u64 {
        let is_promised = self.options.sync != SyncPolicy::Never;
        if is_promised { end.saturating_sub(self.synced_position()) } else { 0 }
    }

    pub fn checkpoints(&self) -> Result<&Checkpoints> {
        let why = "it keeps its tables in memory only: start it with --dir or --checkpoints";
        self.checkpoints.as_ref().ok_or_else(|| errors::system(why))
    }

    /// A failed sync ends the server, since what the disk then holds is unknown.
    pub fn or_fail(&self, synced: io::Result<()>) -> Result<()> {
        synced.map_err(|cause| {
            self.fail(errors::system(format!(
                "could not sync the log: {cause}. Check the disk, and start the server again"
            )))
        })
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
        // A failed write is ignored: the disk may be full, and the log is valid without this.
        let _ = self.writer().journal.commit(Record::Stop);
        self.sync()
    }

    /// Stops the server for good, and returns the first cause.
    pub fn fail(&self, fault: Error) -> Error {
        let fault = self.fault.get_or_init(|| fault).clone();
        self.stop();
        fault
    }
}
