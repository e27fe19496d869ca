//! Reading shards as they were at one position in the log, while they go on changing.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};

use oarlock_ps_proto::{Op, Sinks, State};
use oarlock_table::{Payload, Section, Sink};

use crate::shards::Shards;

/// A file is synced as it grows, or the log's next sync would wait behind all of it.
const SYNC_AFTER_BYTES: usize = 8 << 20;

/// Makes snapshots.
#[derive(Default)]
pub(crate) struct Snapshots {
    last_id: u64,
    /// Of the rows that changes have copied, and that have yet to be written.
    backlog_bytes: Arc<AtomicU64>,
}

/// Dropping it ends it.
pub(crate) struct Snapshot {
    shards: Arc<Shards>,
    id: u64,
    range: Range<usize>,
    tables: Vec<String>,
    chunks: Receiver<Chunk>,
}

struct Chunk {
    table: Arc<str>,
    section: Section,
    rows: Payload,
    backlog_bytes: Arc<AtomicU64>,
}

impl Snapshots {
    pub fn backlog_bytes(&self) -> u64 {
        self.backlog_bytes.load(Relaxed)
    }

    /// Call it under the log's lock, with all earlier work queued. Drain the shards before using it.
    pub fn begin(&mut self, shards: &Arc<Shards>, range: Range<usize>, state: &State) -> Snapshot {
        let ((sender, chunks), backlog_bytes) = (mpsc::channel(), Arc::clone(&self.backlog_bytes));
        let sinks: Sinks = Box::new(move |table, section| -> Sink {
            let (sender, table, backlog_bytes) =
                (sender.clone(), Arc::from(table), Arc::clone(&backlog_bytes));
            Arc::new(move |rows| {
                backlog_bytes.fetch_add(rows.bytes() as u64, Relaxed);
                let (table, backlog_bytes) = (Arc::clone(&table), Arc::clone(&backlog_bytes));
                let _ = sender.send(Chunk { table, section, rows, backlog_bytes });
            })
        });
        self.last_id += 1;
        let (id, tables) = (self.last_id, state.tables.keys().cloned().collect());
        shards.enqueue(vec![Op::Snapshot { id, sinks }], |shard| range.contains(&shard));
        Snapshot { shards: Arc::clone(shards), id, range, tables, chunks }
    }
}

impl Snapshot {
    /// How many rows it has of a section.
    pub fn len(&self, table: &str, section: Section) -> u64 {
        let of = |index| self.shards.read(index).snapshot_len(self.id, table, section);
        self.range.clone().map(of).sum::<usize>() as u64
    }

    /// Passes each row to `write` once, in chunks and in no order. That should add them to `file`.
    pub fn write_to(
        self,
        file: &File,
        mut write: impl FnMut(&str, Section, &mut Payload) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut unsynced_bytes = 0;
        let runs = self.tables.iter().flat_map(|table| Section::ALL.map(|it| (table, it)));
        for ((table, section), index) in
            runs.flat_map(|run| self.range.clone().map(move |it| (run, it)))
        {
            let mut has_more = true;
            while has_more {
                has_more =
                    self.shards.change(index, |it| it.advance_snapshot(self.id, table, section));
                for mut chunk in self.chunks.try_iter() {
                    write(&chunk.table, chunk.section, &mut chunk.rows)?;
                    unsynced_bytes += chunk.rows.bytes();
                    if unsynced_bytes >= SYNC_AFTER_BYTES {
                        unsynced_bytes = file.sync_data().map(|()| 0)?;
                        oarlock_sys::file::uncache(file);
                    }
                }
            }
        }
        Ok(())
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        // Its beginning may still be queued. A failure there has stopped the server.
        let _ = self.shards.drain();
        self.range
            .clone()
            .for_each(|index| self.shards.change(index, |it| it.end_snapshot(self.id)));
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        self.backlog_bytes.fetch_sub(self.rows.bytes() as u64, Relaxed);
    }
}
