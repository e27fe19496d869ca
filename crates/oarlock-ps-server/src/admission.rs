//! Whether the server has the memory and the disk for a change, and how long its client should then
//! wait so that the disk keeps up.

use std::collections::BTreeMap;
use std::time::Duration;

use oarlock_base::{Result, errors};
use oarlock_ps_proto::{Edit, LARGE_BYTES_MIN, NotReady, Piece, Poll, Record, blocked};
use oarlock_sys::file;
use oarlock_table::{ByShard, Header, Payload, Section};

use crate::disk::pressure;
use crate::eviction;
use crate::journal::{Journal, Stored};
use crate::store::Store;

/// The most of the log that is not on disk, and so the most that a client keeps for this server.
const UNSYNCED_BYTES_MAX: u64 = 128 << 20;

/// The most rows that changes may have copied for snapshots, unless that is much of the memory.
const BACKLOG_BYTES_MAX: u64 = 64 << 20;

/// At a pressure of a half, a change waits as long as it would take at this rate.
const PACE_BYTES_PER_S: f64 = 1e9;

/// Keys that get rows unless they have some.
struct NewRows<'a> {
    table: &'a str,
    /// If the change makes the table.
    header: Option<&'a Header>,
    keys: &'a [u64],
    is_push: bool,
}

pub(crate) struct Demand<'a> {
    rows: Vec<NewRows<'a>>,
    /// Of its record.
    bytes: u64,
    /// Whether other servers may have applied it, so that only a real lack can hold it back.
    pub(crate) is_decided: bool,
}

pub(crate) struct Grant {
    /// The memory that its new rows may take.
    pub(crate) rows_bytes: u64,
    pub(crate) delay: Duration,
}

impl<'a> Demand<'a> {
    /// The payload must fit the record.
    pub fn of(record: &'a Record, payload: &'a Payload) -> Demand<'a> {
        let of_piece = |(piece, keys, _): (&'a Piece, _, _)| {
            let header =
                if let Edit::Define(header) = &piece.edit { Some(&**header) } else { None };
            let rows = NewRows { table: &piece.table, header, keys, is_push: piece.edit.is_push() };
            piece.edit.has_rows().then_some(rows)
        };
        let (rows, is_decided) = match record {
            Record::Stage { edit, .. } => {
                (edit.split(payload).filter_map(of_piece).collect(), edit.is_decided)
            }
            Record::CreateRows { table } => {
                (vec![NewRows { table, header: None, keys: &payload.words, is_push: false }], false)
            }
            _ => (Vec::new(), false),
        };
        Demand { rows, bytes: payload.bytes() as u64, is_decided }
    }

    /// `None` if it has begun to make room. Drain the shards then, and poll again.
    pub fn poll(&self, store: &Store, journal: &mut Journal) -> Poll<Option<Grant>> {
        let backlog_max = BACKLOG_BYTES_MAX.min(store.memory.limit / 16).max(1 << 20);
        let loads = [
            (journal.snapshots.backlog_bytes(), backlog_max, "a save or a compaction to keep up"),
            (store.unsynced_bytes(journal.end()), UNSYNCED_BYTES_MAX, "its disk to keep up"),
        ];
        let mut load = 0_f64;
        for (bytes, limit, awaited) in loads {
            if bytes >= limit {
                return blocked(awaited);
            }
            load = load.max(2.0 * bytes as f64 / limit as f64 - 1.0);
        }
        // Counting the new keys takes a lookup of each, so far from any limit all count as new.
        let mut rows_bytes = self.rows.iter().map(|it| it.bytes_at_most(journal)).sum();
        let taken = store.shards.bytes() + store.memory.reserved_bytes();
        let is_ample = self.bytes < LARGE_BYTES_MIN as u64
            && taken + rows_bytes <= store.memory.tables_max() / 2
            && journal.stored.as_ref().is_none_or(|it| self.fits(store, it, 4 * rows_bytes));
        if !is_ample && !self.is_decided {
            let Some(exact) = self.make_room(store, journal)? else { return Ok(None) };
            rows_bytes = exact;
        }
        if let Some(stored) = &mut journal.stored {
            load = load.max(self.poll_disk(store, stored, rows_bytes)?);
        }
        let load = load.min(0.95);
        let delay =
            Duration::from_secs_f64(self.bytes as f64 / PACE_BYTES_PER_S * load / (1.0 - load));
        Ok(Some(Grant { rows_bytes, delay }))
    }

    /// Returns the memory that the new rows take, or `None` after beginning to make room.
    fn make_room(&self, store: &Store, journal: &mut Journal) -> Result<Option<u64>> {
        store.drain()?;
        let (mut added, mut fresh, mut growing) = (0, 0, BTreeMap::new());
        self.rows
            .iter()
            .for_each(|it| *growing.entry(it.table).or_insert(0) += it.bytes(store, journal));
        for (table, bytes) in growing.iter().filter(|it| *it.1 > 0) {
            added += bytes;
            fresh += bytes.saturating_sub(store.shards.freed_bytes(table));
        }
        let taken = store.shards.bytes() + store.memory.reserved_bytes();
        let excess = (taken + fresh).saturating_sub(store.memory.tables_max());
        // Freed rows are reused by their own shard alone, so a table grows a little even while it has some.
        if added == 0 || excess == 0 || fresh == 0 && excess <= store.memory.limit / 64 {
            return Ok(Some(added));
        }
        let needs = growing.iter().max_by_key(|it| it.1).map_or("", |it| it.0);
        eviction::make_room(store, journal, needs, excess).map(|()| None)
    }

    /// Returns the pressure on the log.
    fn poll_disk(&self, store: &Store, stored: &mut Stored, rows_bytes: u64) -> Poll<f64> {
        // Somebody may have made room since the last measurement.
        if let (Some(dir), false) = (&store.dir, self.fits(store, stored, rows_bytes)) {
            let Stored { log, disk, .. } = stored;
            let free = file::free_bytes(dir.path()).unwrap_or(0);
            disk.capacity = disk.capacity.max(free + log.bytes() + disk.files_bytes());
        }
        let (fits, tables_bytes) =
            (self.fits(store, stored, rows_bytes), store.shards.exported_bytes());
        let Stored { log, disk, folder } = stored;
        let limits = disk.limits(tables_bytes);
        let can_compact = disk.can_compact();
        // Others' changes may keep the log from ever being empty, so a large one must not wait for that.
        let is_over = log.bytes() + self.bytes.min(limits.log_bytes / 2) > limits.log_bytes;
        let could_fit = self.bytes <= disk.room_once_compact(tables_bytes + rows_bytes);
        let must_wait = can_compact && (is_over || !fits && (could_fit || disk.is_compacting));
        disk.is_urgent |= must_wait;
        if disk.is_due(log.bytes() + self.bytes, log.end() + self.bytes, tables_bytes) {
            store.compaction_due.raise();
        }
        if must_wait {
            blocked("its log to be compacted")
        } else if !fits && !self.is_decided && !self.rows.is_empty() {
            // A change with no rows passes, since it may be the removal that makes room.
            Err(NotReady::Failed(errors::system(format!(
                "the disk of {folder} is full, and compacting the log can't help. Make room there, or \
                 remove rows; the server then takes changes again, and has lost nothing"
            ))))
        } else {
            Ok(if can_compact { pressure(log.bytes(), limits.least()) } else { 0.0 })
        }
    }

    /// Whether the disk has room for the record, and for the shards' files with these new rows.
    fn fits(&self, store: &Store, Stored { log, disk, .. }: &Stored, rows_bytes: u64) -> bool {
        log.bytes() + self.bytes
            <= disk.limits(store.shards.exported_bytes() + rows_bytes).free_log_bytes
    }
}

impl NewRows<'_> {
    fn bytes_at_most(&self, journal: &Journal) -> u64 {
        let header = journal.state.tables.get(self.table).or(self.header);
        let of = |it: &Header, section| it.bytes_for(section, self.keys.len());
        header.map_or(0, |it| of(it, Section::Rows).max(of(it, Section::Candidates)))
    }

    fn bytes(&self, store: &Store, journal: &Journal) -> u64 {
        match (journal.state.tables.contains_key(self.table), self.header) {
            (true, Some(_)) => 0,
            (false, _) => self.bytes_at_most(journal),
            (true, None) => {
                let by_shard = ByShard::new(self.keys);
                let keys_of = |shard| by_shard.share(shard, &[]).keys;
                store
                    .shards
                    .sum(self.table, |shard, it| it.bytes_for_keys(keys_of(shard), self.is_push))
            }
        }
    }
}
