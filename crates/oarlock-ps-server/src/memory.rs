//! The memory limit, which covers the tables and the requests under way.
//!
//! A request gets *room* before its payload is read, and keeps it until that has been applied. A
//! push also reserves the rows that it may add, before it is logged.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::Duration;

use oarlock_base::progress::size;
use oarlock_base::{Error, Result, errors, lock, log};
use oarlock_ps_proto::{LARGE_BYTES_MIN, Poll, blocked};
use oarlock_sys::memory::Allowance;
use oarlock_table::Payload;

/// What a server needs besides tables and requests: this, or a sixteenth of what it may use.
const OWN_BYTES_MIN: u64 = 96 << 20;

/// A smaller request is not counted. A connection's own buffers take as much.
const COUNTED_BYTES_MIN: u64 = 64 << 10;

/// How long a small request waits for staged edits, which may be waiting for it.
const STAGED_WAIT_MAX: Duration = Duration::from_millis(200);

const REUSED_BYTES_MAX: u64 = 16 << 20;

pub(crate) struct Memory {
    pub(crate) limit: u64,
    pub(crate) sessions: AtomicU64,
    /// "its memory limit of 8 GiB"
    name: String,
    cure: &'static str,
    allowance: Option<Allowance>,
    usage: Mutex<Usage>,
    /// Wakes the requests that wait.
    changed: Arc<Condvar>,
}

#[derive(Default)]
struct Usage {
    /// Of the requests that are being read or served, and so will end or be staged by themselves.
    active_bytes: u64,
    /// Of the staged edits, which may wait for other clients.
    staged_bytes: u64,
    /// Of the rows that requests may add.
    reserved_bytes: u64,
    /// The clients that wait with a large request, in their order.
    queue: VecDeque<u64>,
    has_waiters: bool,
}

/// A request's share of the memory. Dropping it frees that.
pub(crate) struct Room {
    memory: Arc<Memory>,
    bytes: u64,
    is_staged: bool,
    reserved_bytes: u64,
}

/// A payload with its room. When it is dropped, its session gets the buffer back for another.
pub(crate) struct Held {
    pub(crate) payload: Payload,
    pub(crate) room: Room,
    pub(crate) owner: Weak<Mutex<Payload>>,
}

impl Memory {
    pub fn new(wanted: Option<u64>, allowance: Option<Allowance>, changed: Arc<Condvar>) -> Memory {
        let usable = |bytes: u64| bytes - (bytes / 16).max(OWN_BYTES_MIN).min(bytes / 2);
        let system = allowance.as_ref().map(|it| (usable(it.bytes), it.source));
        let (limit, name) = match (wanted, system) {
            (_, Some((limit, source))) if wanted.is_none_or(|wanted| wanted > limit) => {
                let name =
                    format!("its memory limit of {}, which follows from {source}", size(limit));
                if wanted.is_some() {
                    log::warn(format_args!(
                        "--memory-limit is too high: the server keeps to {name}"
                    ));
                }
                (limit, name + ",")
            }
            (limit, _) => limit.map_or((u64::MAX, String::new()), |it| {
                (it, format!("its memory limit of {}", size(it)))
            }),
        };
        let cure =
            if wanted == Some(limit) { "Raise --memory-limit" } else { "Give it more memory" };
        Memory {
            limit,
            sessions: 0.into(),
            name,
            cure,
            allowance,
            usage: Mutex::default(),
            changed,
        }
    }

    /// The rest is for requests, so that existing rows can always be trained.
    pub fn tables_max(&self) -> u64 {
        self.limit - self.limit / 8
    }

    /// The largest buffer that a session keeps for its next request. Each has three.
    pub fn reused_bytes_max(&self) -> usize {
        (self.limit / 48 / self.sessions.load(Relaxed).max(1)).min(REUSED_BYTES_MAX) as usize
    }

    pub fn reserved_bytes(&self) -> u64 {
        lock(&self.usage).reserved_bytes
    }

    /// Tables may pass a `--memory-limit` that has been lowered, but not what the system allows.
    pub fn check_replay(&self, tables_bytes: u64) -> Result<()> {
        let is_short =
            |it: &&Allowance| tables_bytes > it.bytes - (it.bytes / 2).min(OWN_BYTES_MIN);
        let Some(Allowance { bytes, source }) = self.allowance.as_ref().filter(is_short) else {
            return Ok(());
        };
        Err(errors::system(format!(
            "its tables and its connections don't fit in the {} that {source} leaves. Nothing was \
             changed. Give the server more memory",
            size(*bytes)
        )))
    }

    pub fn no_room_for_rows(&self, table: &str) -> Error {
        errors::system(format!(
            "{} leaves no room for new keys of {table:?}. {}, add servers, or remove rows. The rows \
             that it has still work",
            self.name, self.cure
        ))
    }

    pub fn no_room_for_load(&self) -> Error {
        errors::system(format!(
            "{} leaves no room for its share of the checkpoint, beside the tables that are kept. \
             Nothing was changed. {}, or add servers",
            self.name, self.cure
        ))
    }

    /// Room for a request that is too small to be counted.
    pub fn uncounted(self: &Arc<Self>, bytes: u64) -> Option<Room> {
        (bytes < COUNTED_BYTES_MIN).then(|| self.room(0))
    }

    /// `step_bytes` are those of the staged pushes that wait for this one. Call `leave_queue` after
    /// the last poll.
    pub fn poll_room(
        self: &Arc<Self>,
        client: u64,
        bytes: u64,
        step_bytes: u64,
        tables_bytes: u64,
        waited: Duration,
    ) -> Poll<Room> {
        let mut usage = lock(&self.usage);
        let spare = self.limit.saturating_sub(tables_bytes);
        let free =
            spare.saturating_sub(usage.reserved_bytes + usage.staged_bytes + usage.active_bytes);
        let is_large = bytes >= LARGE_BYTES_MIN as u64;
        let step_rows_bytes =
            if step_bytes > 0 && usage.active_bytes == 0 { usage.reserved_bytes } else { 0 };
        if is_large && bytes + step_bytes + step_rows_bytes > spare {
            let step =
                if step_bytes > 0 { ", with the other workers' pushes of its step," } else { "" };
            return Err(errors::system(format!(
                "a request of {}{step} can never fit: {} leaves {} beside the tables. {}, split it, \
                 or add servers",
                size(bytes),
                self.name,
                size(spare),
                self.cure
            ))
            .into());
        }
        // Until its keys are known, it may all be new rows, which take more than they do in a request.
        let wanted = 5 * bytes / 2;
        let may_exceed = !is_large && (usage.staged_bytes == 0 || waited >= STAGED_WAIT_MAX);
        let is_alone = usage.active_bytes == 0;
        // The pushes of a step go first, since none of them ends before all have come.
        let is_next =
            !is_large || step_bytes > 0 || usage.queue.front().is_none_or(|it| *it == client);
        if is_next && (wanted <= free || is_alone && (bytes <= free || may_exceed)) {
            usage.active_bytes += wanted;
            return Ok(self.room(wanted));
        } else if is_large && !usage.queue.contains(&client) {
            usage.queue.push_back(client);
        }
        usage.has_waiters = true;
        blocked("memory, which other requests hold")
    }

    pub fn leave_queue(&self, client: u64) {
        let mut usage = lock(&self.usage);
        usage.queue.retain(|it| *it != client);
        if !usage.queue.is_empty() {
            self.changed.notify_all();
        }
    }

    /// It is not counted against what is free.
    pub fn room(self: &Arc<Self>, bytes: u64) -> Room {
        Room { memory: Arc::clone(self), bytes, is_staged: false, reserved_bytes: 0 }
    }
}

impl Room {
    /// From now on it has a payload of these bytes, and may add rows of those.
    pub fn stage(&mut self, bytes: u64, reserved_bytes: u64) {
        self.release();
        (self.bytes, self.reserved_bytes, self.is_staged) = (bytes, reserved_bytes, true);
        let mut usage = lock(&self.memory.usage);
        usage.staged_bytes += bytes;
        usage.reserved_bytes += reserved_bytes;
    }

    fn release(&self) {
        if self.bytes > 0 || self.reserved_bytes > 0 {
            let usage = &mut *lock(&self.memory.usage);
            *if self.is_staged { &mut usage.staged_bytes } else { &mut usage.active_bytes } -=
                self.bytes;
            usage.reserved_bytes -= self.reserved_bytes;
            if std::mem::take(&mut usage.has_waiters) {
                self.memory.changed.notify_all();
            }
        }
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.release();
    }
}

impl Deref for Held {
    type Target = Payload;

    fn deref(&self) -> &Payload {
        &self.payload
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let is_small = self.payload.bytes() <= self.room.memory.reused_bytes_max();
        if let Some(owner) = self.owner.upgrade().filter(|_| is_small) {
            std::mem::swap(&mut *lock(&owner), &mut self.payload);
        }
    }
}
