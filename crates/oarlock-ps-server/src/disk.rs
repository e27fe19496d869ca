//! How long the log may be, and when a shard's file should be written again.
//!
//! The log can be trimmed up to the oldest shard's file. So the shards take turns, each after a fixed
//! *stride* of the log, and a stride is freed each time. That needs room for only one more shard.

use std::ops::Range;

use oarlock_base::Error;
use oarlock_table::SHARDS;

use crate::log::shard_file::ShardFile;

/// How many times its tables a folder may take, in hundredths.
const FOLDER_PERCENT_MAX: u64 = 395;

/// The shards of smaller tables are all written in one round, which saves most of the syncs.
const SMALL_BYTES_MAX: u64 = 4 << 20;

pub(crate) const RESERVE_BYTES_MIN: u64 = 256 << 10;

/// Left to the file system, and to the records that can't be refused.
const MARGIN_BYTES: u64 = 512 << 10;

const LOG_BYTES_MIN: u64 = 32 << 10;

/// The log may hold a stride for each round, and this many for what comes while one is written.
const SPARE_STRIDES: f64 = 2.5;

/// Edits slow down once the log has this much of its limit.
const PACED_FROM: f64 = 0.92;

pub(crate) struct Disk {
    pub(crate) shard_files: [ShardFile; SHARDS],
    /// What the folder could take: its files, and the disk's free space.
    pub(crate) capacity: u64,
    /// Where the last record ends that a compaction could get rid of.
    pub(crate) last_change_end: u64,
    /// Whether an edit waits for a compaction.
    pub(crate) is_urgent: bool,
    /// Whether a round has begun, and the room that it frees has yet to be measured.
    pub(crate) is_compacting: bool,
    /// Why the last compaction failed.
    pub(crate) fault: Option<Error>,
    folder_bytes_min: u64,
}

/// The limits for tables of some size.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// What keeps the folder in proportion to its tables.
    pub(crate) log_bytes: u64,
    /// What the disk has room for.
    pub(crate) free_log_bytes: u64,
}

impl Disk {
    pub fn new(shard_files: [ShardFile; SHARDS], folder_bytes_min: u64, log_end: u64) -> Disk {
        let (capacity, last_change_end) = (u64::MAX, log_end);
        Disk {
            shard_files,
            capacity,
            last_change_end,
            is_urgent: false,
            is_compacting: false,
            fault: None,
            folder_bytes_min,
        }
    }

    /// The shards whose turn it is.
    pub fn next_round(&self, rows_bytes: u64) -> Range<usize> {
        if rounds(self.tables_bytes(rows_bytes)) == 1 {
            0..SHARDS
        } else {
            self.oldest()..self.oldest() + 1
        }
    }

    /// What their files take.
    pub fn round_bytes(&self, rows_bytes: u64) -> u64 {
        let tables = self.tables_bytes(rows_bytes);
        tables / rounds(tables)
    }

    fn oldest(&self) -> usize {
        (0..SHARDS).min_by_key(|&it| self.shard_files[it].head.position).unwrap_or(0)
    }

    /// The first position that any shard needs.
    pub fn needed(&self) -> u64 {
        self.shard_files.iter().map(|it| it.head.needs()).min().unwrap_or(0)
    }

    pub fn files_bytes(&self) -> u64 {
        self.shard_files.iter().map(|it| it.bytes).sum()
    }

    /// Whether waiting may bring more room.
    pub fn can_compact(&self) -> bool {
        self.is_compacting || !self.is_compact() && self.fault.is_none()
    }

    /// Whether no compaction could make the log shorter.
    fn is_compact(&self) -> bool {
        self.shard_files[self.oldest()].head.position >= self.last_change_end
    }

    /// What is set aside, so that all shards can be written even if others fill the disk.
    pub fn reserve_bytes(&self, rows_bytes: u64) -> u64 {
        let tables = self.tables_bytes(rows_bytes);
        tables.saturating_sub(self.files_bytes()) + self.round_bytes(rows_bytes) + RESERVE_BYTES_MIN
    }

    pub fn limits(&self, rows_bytes: u64) -> Limits {
        let tables = self.tables_bytes(rows_bytes);
        // For the files that are being written, and for the reserve with its slack.
        let headroom =
            2 * (self.round_bytes(rows_bytes) + RESERVE_BYTES_MIN) + tables / SHARDS as u64;
        let log_bytes = self.folder_bytes_max(tables).saturating_sub(tables + headroom);
        let taken = tables.max(self.files_bytes()) + headroom + MARGIN_BYTES;
        Limits {
            log_bytes: log_bytes.max(2 * tables + LOG_BYTES_MIN),
            free_log_bytes: self.capacity.saturating_sub(taken),
        }
    }

    /// For the log. The files may still hold rows that have been removed.
    pub fn room_once_compact(&self, rows_bytes: u64) -> u64 {
        let removed = self.files_bytes().saturating_sub(self.tables_bytes(rows_bytes));
        self.limits(rows_bytes).free_log_bytes.saturating_add(removed)
    }

    pub fn is_due(&self, log_bytes: u64, log_end: u64, rows_bytes: u64) -> bool {
        let limit = self.limits(rows_bytes).least();
        let newest = self.shard_files.iter().map(|it| it.head.position).max().unwrap_or(0);
        // The files may still hold tables that have been dropped.
        let is_too_large =
            self.files_bytes() + log_bytes > self.folder_bytes_max(self.tables_bytes(rows_bytes));
        let strides = rounds(self.tables_bytes(rows_bytes)) as f64 + SPARE_STRIDES;
        let has_strided = (log_end - newest) as f64 * strides >= limit as f64;
        !self.is_compact()
            && (self.is_urgent || has_strided || is_too_large || pressure(log_bytes, limit) > 0.0)
    }

    fn folder_bytes_max(&self, tables_bytes: u64) -> u64 {
        (tables_bytes / 100 * FOLDER_PERCENT_MAX).max(self.folder_bytes_min)
    }

    /// What the shards' files would take now. With many tables or clients, rows are the lesser part.
    fn tables_bytes(&self, rows_bytes: u64) -> u64 {
        let newest = self.shard_files.iter().max_by_key(|it| it.head.position);
        rows_bytes.saturating_add(SHARDS as u64 * newest.map_or(0, |it| it.metadata_bytes))
    }
}

impl Limits {
    pub fn least(self) -> u64 {
        self.log_bytes.min(self.free_log_bytes)
    }
}

/// How many rounds write all shards.
fn rounds(tables_bytes: u64) -> u64 {
    if tables_bytes <= SMALL_BYTES_MAX { 1 } else { SHARDS as u64 }
}

/// From 0, where edits begin to slow down, to 1 at the limit.
pub(crate) fn pressure(log_bytes: u64, limit: u64) -> f64 {
    ((log_bytes as f64 / limit.max(1) as f64 - PACED_FROM) / (1.0 - PACED_FROM)).clamp(0.0, 1.0)
}
