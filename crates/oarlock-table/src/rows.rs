//! Rows by key, each with the step of its last update.
//!
//! A row whose stamp is before its table's `cutoff` has *expired*. It counts as gone at once,
//! so a table's contents don't depend on when a sweep frees it.

use std::io;

use oarlock_sys::cpu;

use crate::arena::Arena;
use crate::batch::Payload;
use crate::index::{ABSENT, BURST, Index};
use crate::share::Share;
use crate::slab::Slab;
use crate::snapshot::{Columns, Sink, Snapshot};

/// The most that a row's stamp and its part of the index take.
const OVERHEAD_BYTES: usize = 32;

/// A step sweeps at least this many buckets, which is all of a small shard.
const SWEPT_BUCKETS_MIN: usize = 128;

/// A change waits for at most one chunk of a snapshot or a scan.
pub const CHUNK_BYTES: usize = 256 << 10;

pub struct Rows {
    pub(crate) index: Index,
    pub(crate) slab: Slab,
    pub(crate) snapshots: Vec<Snapshot>,
    len: usize,
    sweep_cursor: u64,
}

/// What `count` rows count against a memory limit.
pub(crate) fn memory_bytes(count: usize, (dim, state_width): (usize, usize)) -> u64 {
    (count as u64).saturating_mul((4 * (dim + state_width) + OVERHEAD_BYTES) as u64)
}

impl Rows {
    pub fn new((dim, state_width): (usize, usize), salt: u64, arena: Arena) -> io::Result<Rows> {
        let (index, slab) = (Index::new(salt)?, Slab::new(dim, state_width, arena));
        Ok(Rows { index, slab, snapshots: Vec::new(), len: 0, sweep_cursor: 0 })
    }

    /// With those that have expired, but have not been swept.
    pub fn len(&self) -> usize {
        self.len
    }

    /// The values in a row, and in its state.
    pub fn widths(&self) -> (usize, usize) {
        (self.slab.dim, self.slab.state_width)
    }

    /// The memory that the rows take, and that with the freed ones.
    pub(crate) fn bytes(&self) -> (u64, u64) {
        [self.len, self.slab.high_water as usize].map(|it| memory_bytes(it, self.widths())).into()
    }

    /// The bytes of all exported chunks.
    pub fn exported_bytes(&self) -> u64 {
        (self.len * (self.slab.row_bytes() + 8)) as u64
    }

    /// The row of each key, or `ABSENT`.
    pub fn find_all(&self, keys: &[u64], cutoff: u64) -> Vec<u32> {
        let mut rows = vec![ABSENT; keys.len()];
        let view = self.index.view();
        for (keys, rows) in keys.chunks(BURST).zip(rows.chunks_mut(BURST)) {
            cpu::vectorized(
                #[inline(always)]
                || {
                    Index::find_burst(
                        |_| view,
                        keys,
                        #[inline(always)]
                        |at, _, row| rows[at] = row,
                    )
                },
            );
            if cutoff > 0 {
                rows.iter().for_each(|&row| self.slab.prefetch_stamp(row));
                rows.iter_mut()
                    .filter(|row| !self.is_live(**row, cutoff))
                    .for_each(|row| *row = ABSENT);
            }
        }
        rows
    }

    pub fn missing(&self, keys: &[u64], cutoff: u64) -> Vec<u64> {
        let rows = self.find_all(keys, cutoff);
        keys.iter().zip(rows).filter(|(_, row)| *row == ABSENT).map(|(key, _)| *key).collect()
    }

    /// The key's row, and whether it is new. A new row's contents are undefined.
    pub fn find_or_insert(&mut self, key: u64, cutoff: u64, stamp: u64) -> io::Result<(u32, bool)> {
        let mut row = self.index.find(key);
        self.preserve(&[key], &[row]);
        if self.is_live(row, cutoff) {
            return Ok((row, false));
        } else if row == ABSENT {
            row = self.slab.allocate()?;
            self.snapshots.iter_mut().for_each(|it| it.skip(row));
            self.index.insert(key, row)?;
            self.len += 1;
        }
        *self.slab.row_mut(row).stamp = stamp;
        Ok((row, true))
    }

    /// Calls `find_or_insert` for each key.
    pub fn find_or_insert_all(
        &mut self,
        keys: &[u64],
        cutoff: u64,
        stamp: u64,
    ) -> io::Result<Vec<(u32, bool)>> {
        let mut rows = Vec::with_capacity(keys.len());
        for keys in keys.chunks(BURST) {
            keys.iter().for_each(|&key| self.index.prefetch(key));
            for &key in keys {
                rows.push(self.find_or_insert(key, cutoff, stamp)?);
            }
        }
        Ok(rows)
    }

    pub fn remove(&mut self, key: u64) {
        if let Some(row) = self.index.remove(key) {
            self.preserve(&[key], &[row]);
            self.slab.free(row);
            self.len -= 1;
        }
    }

    /// Frees expired rows, in enough of the table that `steps` calls cover all of it.
    pub fn sweep(&mut self, cutoff: u64, steps: u64) {
        let buckets = self.index.buckets();
        let mut left = buckets.div_ceil(steps as usize).max(SWEPT_BUCKETS_MIN);
        if left >= buckets {
            (self.sweep_cursor, left) = (0, usize::MAX);
        }
        let mut found = Vec::new();
        while left > 0 && cutoff > 0 && self.len > 0 {
            let count = left.min(SWEPT_BUCKETS_MIN);
            let next = self.index.walk(self.sweep_cursor, count, &mut found);
            for (key, row) in found.drain(..) {
                if !self.is_live(row, cutoff) {
                    self.remove(key);
                }
            }
            self.sweep_cursor = next.unwrap_or(0);
            left = next.map_or(0, |_| left - count);
        }
    }

    /// Moves the last rows to where others were freed, and gives their memory back.
    pub fn shrink(&mut self) {
        let (len, Rows { index, slab, snapshots, .. }) = (self.len as u32, self);
        if len == slab.high_water {
            return;
        }
        let mut free = slab.take_free_below(len);
        index.renumber(|key, row| {
            if *row >= len {
                let to = free.pop().expect("as many are free below as are used above");
                for snapshot in snapshots.iter_mut() {
                    snapshot.copy(slab, [(key, *row)].into_iter());
                    snapshot.skip(to);
                }
                slab.copy(std::mem::replace(row, to), to);
            }
        });
        snapshots.iter_mut().for_each(|it| (len..slab.high_water).for_each(|row| it.skip(row)));
        slab.truncate(len);
    }

    /// The stamps of some hundred rows, whichever they are.
    pub fn sample_stamps(&self) -> Vec<u64> {
        let mut found = Vec::new();
        self.index.walk(0, SWEPT_BUCKETS_MIN, &mut found);
        found.into_iter().map(|(_, row)| *self.slab.row(row).stamp).collect()
    }

    /// A chunk of the rows from `cursor` on, and the next cursor unless that was all.
    pub fn export(&self, cursor: u64, cutoff: u64) -> (Payload, Option<u64>) {
        let (found, next) = self.walk_chunk(cursor);
        let mut columns = Columns::default();
        columns.reserve(&self.slab, found.len());
        self.slab.for_each_row(&found, |key, _, row| {
            if *row.stamp >= cutoff {
                columns.push(key, row);
            }
        });
        (columns.into_chunk(), next)
    }

    /// Sets a share of the rows of an exported chunk, which has these `stamps`.
    pub fn import(&mut self, share: Share, stamps: &[u64]) -> io::Result<()> {
        let (dim, state_width) = self.widths();
        let state = Share { floats: &share.floats[stamps.len() * dim..], ..share };
        let rows = self.claim_all(share.keys)?;
        self.slab.update_rows(&rows, (share, dim), |at, row, values| {
            row.values.copy_from_slice(values);
            row.state.copy_from_slice(state.row(at, state_width));
            *row.stamp = stamps[share.positions[at] as usize];
        });
        Ok(())
    }

    pub fn begin_snapshot(&mut self, id: u64, sink: Sink, cutoff: u64) {
        self.snapshots.push(Snapshot::new(id, sink, cutoff, self.len, &self.slab));
    }

    /// How many rows a snapshot has. `None` if there is no such snapshot.
    pub fn snapshot_len(&self, id: u64) -> Option<usize> {
        self.snapshots.iter().find(|it| it.id == id).map(|it| it.count(&self.slab))
    }

    /// Passes a snapshot's next chunk to its sink, and returns whether more are to come.
    pub fn advance_snapshot(&mut self, id: u64) -> bool {
        let Some(at) = self.snapshots.iter().position(|it| it.id == id) else { return false };
        let Some(cursor) = self.snapshots[at].cursor else { return false };
        let ((found, next), snapshot) = (self.walk_chunk(cursor), &mut self.snapshots[at]);
        snapshot.copy(&self.slab, found.into_iter());
        snapshot.flush();
        snapshot.cursor = next;
        next.is_some()
    }

    /// Call it before these rows of these keys are changed.
    #[inline]
    pub fn preserve(&mut self, keys: &[u64], rows: &[u32]) {
        for snapshot in self.snapshots.iter_mut().filter(|it| it.cursor.is_some()) {
            snapshot.copy(&self.slab, keys.iter().copied().zip(rows.iter().copied()));
        }
    }

    /// Rows for the caller to overwrite.
    pub fn claim_all(&mut self, keys: &[u64]) -> io::Result<Vec<u32>> {
        Ok(self.find_or_insert_all(keys, 0, 0)?.into_iter().map(|(row, _)| row).collect())
    }

    fn walk_chunk(&self, cursor: u64) -> (Vec<(u64, u32)>, Option<u64>) {
        let (mut found, buckets) = (Vec::new(), (CHUNK_BYTES / self.slab.row_bytes() / 4).max(1));
        let next = self.index.walk(cursor, buckets, &mut found);
        (found, next)
    }

    #[inline]
    fn is_live(&self, row: u32, cutoff: u64) -> bool {
        row != ABSENT && (cutoff == 0 || *self.slab.row(row).stamp >= cutoff)
    }
}
