//! Copying rows as they were at one moment, while they go on changing.
//!
//! A row is copied when the walk over the index reaches it, or just before its first change if that
//! comes sooner. Either way it goes to the snapshot's sink, so no second table builds up.

use std::mem;
use std::sync::Arc;

use crate::batch::Payload;
use crate::index::ABSENT;
use crate::slab::{Row, Slab};

/// The rows that changes have copied are passed on in chunks of this size.
const BUFFER_BYTES: usize = 32 << 10;

/// Gets exported chunks. It is called under the shard's lock, so it must not wait.
pub type Sink = Arc<dyn Fn(Payload) + Send + Sync>;

pub(crate) struct Snapshot {
    pub(crate) id: u64,
    /// Where the walk goes on. `None` once it has ended.
    pub(crate) cursor: Option<u64>,
    sink: Sink,
    cutoff: u64,
    /// The rows that were in use, less those that have been found expired.
    len: usize,
    /// No later row was in use.
    end: u32,
    /// A bit for each row that has been copied, or need not be.
    is_done: Vec<u64>,
    buffer: Columns,
}

/// An exported chunk that is being built.
#[derive(Default)]
pub(crate) struct Columns {
    keys: Vec<u64>,
    stamps: Vec<u64>,
    values: Vec<f32>,
    state: Vec<f32>,
}

impl Snapshot {
    pub fn new(id: u64, sink: Sink, cutoff: u64, len: usize, slab: &Slab) -> Snapshot {
        let (end, buffer) = (slab.high_water, Columns::default());
        let is_done = vec![0; (end as usize).div_ceil(64)];
        Snapshot { id, cursor: Some(0), sink, cutoff, len, end, is_done, buffer }
    }

    /// How many rows the sink gets in all.
    pub fn count(&self, slab: &Slab) -> usize {
        let is_expired = |row: &u32| self.is_due(*row) && *slab.row(*row).stamp < self.cutoff;
        self.len - if self.cutoff > 0 { (0..self.end).filter(is_expired).count() } else { 0 }
    }

    #[inline]
    pub fn is_due(&self, row: u32) -> bool {
        row < self.end && self.is_done[row as usize / 64] >> (row % 64) & 1 == 0
    }

    /// For a row that was free.
    #[inline]
    pub fn skip(&mut self, row: u32) {
        if let Some(bits) = self.is_done.get_mut(row as usize / 64) {
            *bits |= 1 << (row % 64);
        }
    }

    /// Copies those of the keys' rows that have not been copied.
    pub fn copy(&mut self, slab: &Slab, entries: impl Iterator<Item = (u64, u32)>) {
        let due = Vec::from_iter(entries.filter(|&(_, row)| row != ABSENT && self.is_due(row)));
        self.buffer.reserve(slab, due.len());
        slab.for_each_row(&due, |key, number, row| {
            if !self.is_due(number) {
                return;
            }
            self.skip(number);
            match *row.stamp >= self.cutoff {
                true => self.buffer.push(key, row),
                false => self.len -= 1,
            }
        });
        if self.buffer.keys.len() * slab.row_bytes() >= BUFFER_BYTES {
            self.flush();
        }
    }

    pub fn flush(&mut self) {
        if !self.buffer.keys.is_empty() {
            (self.sink)(mem::take(&mut self.buffer).into_chunk());
        }
    }
}

impl Columns {
    /// With room to join the columns in place.
    pub fn reserve(&mut self, slab: &Slab, rows: usize) {
        self.keys.reserve(2 * rows);
        self.stamps.reserve(rows);
        self.values.reserve(rows * (slab.dim + slab.state_width));
        self.state.reserve(rows * slab.state_width);
    }

    #[inline]
    pub fn push(&mut self, key: u64, row: Row) {
        self.keys.push(key);
        self.stamps.push(*row.stamp);
        self.values.extend_from_slice(row.values);
        self.state.extend_from_slice(row.state);
    }

    /// The keys and then the stamps, and the values and then the state.
    pub fn into_chunk(mut self) -> Payload {
        self.keys.append(&mut self.stamps);
        self.values.append(&mut self.state);
        Payload { words: self.keys, floats: self.values }
    }
}
