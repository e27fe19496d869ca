//! A server's rows, in shards that each have their own lock and their own sequence of changes.
//!
//! A commit only queues its work for each shard, in the log's order. Whoever needs to see it then
//! *drains* the queues, one shard at a time and outside the log's lock. So several pushes are applied
//! at once, and a pull waits only for a shard that is being changed.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard};

use oarlock_base::{Result, lock};
use oarlock_ps_proto::{Op, Shard};
use oarlock_table::{ByShard, Layout, SHARDS, Table, ThreadPool};

/// Shrinking takes a walk over a whole table, so it must gain at least one in so many rows.
const SHRUNK_PARTS_MAX: u64 = 64;

/// About what changing a row costs, in bytes of memory that are read.
const BYTES_PER_KEY: usize = 128;

#[derive(Default)]
pub(crate) struct Shards {
    pub(crate) pool: ThreadPool,
    cells: [Cell; SHARDS],
    /// Of what has been queued since the last drain began.
    work_bytes: AtomicUsize,
}

#[derive(Default)]
#[repr(align(128))]
struct Cell {
    shard: RwLock<Shard>,
    queue: Mutex<VecDeque<Arc<[Op]>>>,
    /// The sequence numbers of the last records that were queued, and applied.
    queued: AtomicU64,
    applied: AtomicU64,
    /// Copies of the shard's, to be read with no lock.
    bytes: AtomicU64,
    exported_bytes: AtomicU64,
}

impl Shards {
    pub fn new(pool: ThreadPool) -> Shards {
        Shards { pool, ..Shards::default() }
    }

    /// The memory that the rows take.
    pub fn bytes(&self) -> u64 {
        self.cells.iter().map(|it| it.bytes.load(Relaxed)).sum()
    }

    /// What the rows take in files.
    pub fn exported_bytes(&self) -> u64 {
        self.cells.iter().map(|it| it.exported_bytes.load(Relaxed)).sum()
    }

    pub fn read(&self, index: usize) -> RwLockReadGuard<'_, Shard> {
        self.cells[index].shard.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn change<T>(&self, index: usize, change: impl FnOnce(&mut Shard) -> T) -> T {
        let cell = &self.cells[index];
        let mut shard = cell.shard.write().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut shard);
        cell.bytes.store(shard.bytes, Relaxed);
        cell.exported_bytes.store(shard.exported_bytes, Relaxed);
        result
    }

    /// Adds up something about a table's shards.
    pub fn sum(&self, table: &str, of: impl Fn(usize, &Table) -> u64) -> u64 {
        (0..SHARDS).map(|it| self.read(it).tables.get(table).map_or(0, |table| of(it, table))).sum()
    }

    /// The memory of a table's freed rows.
    pub fn freed_bytes(&self, table: &str) -> u64 {
        self.sum(table, |_, it| it.bytes().1 - it.bytes().0)
    }

    /// Queues the shrinking of those tables for which it pays, and returns whether there are any.
    pub fn shrink<'a>(&self, tables: impl Iterator<Item = &'a String>) -> bool {
        let is_sparse = |table: &&String| {
            self.freed_bytes(table) > self.sum(table, |_, it| it.bytes().0) / SHRUNK_PARTS_MAX
        };
        let ops =
            Vec::from_iter(tables.filter(is_sparse).map(|it| Op::Shrink { table: it.clone() }));
        let has_any = !ops.is_empty();
        self.enqueue(ops, |_| true);
        has_any
    }

    /// Queues one record's work. Call it under the log's lock.
    pub fn enqueue(&self, ops: Vec<Op>, is_for: impl Fn(usize) -> bool) {
        if ops.is_empty() {
            return;
        }
        let keys: usize = ops.iter().flat_map(Op::inputs).map(|it| it.keys().len()).sum();
        let floats: usize = ops.iter().flat_map(Op::inputs).map(|it| it.floats().len()).sum();
        let is_sweep = ops.iter().any(|it| matches!(it, Op::Evict { .. } | Op::Shrink { .. }));
        let swept_bytes = if is_sweep { self.bytes() as usize } else { 0 };
        self.work_bytes.fetch_add(BYTES_PER_KEY * keys + 4 * floats + swept_bytes, Relaxed);
        let ops = Arc::from(ops);
        for (_, cell) in self.cells.iter().enumerate().filter(|it| is_for(it.0)) {
            lock(&cell.queue).push_back(Arc::clone(&ops));
            cell.queued.fetch_add(1, Release);
        }
    }

    /// Returns once all that has been queued so far is applied. It fails only if the system has no
    /// memory, and may then have applied a part.
    pub fn drain(&self) -> io::Result<()> {
        let targets = self.cells.each_ref().map(|it| it.queued.load(Acquire));
        let is_behind = |index: &usize| self.cells[*index].applied.load(Acquire) < targets[*index];
        let (threads, fault) =
            (self.pool.threads_for(self.work_bytes.swap(0, Relaxed)), OnceLock::new());
        self.pool.for_each(threads.min(SHARDS), (0..SHARDS).filter(is_behind), |index| {
            // Freeing a large payload takes long, so that waits until the lock is released.
            let (cell, mut applied) = (&self.cells[index], Vec::new());
            self.change(index, |shard| {
                while is_behind(&index) {
                    let ops = lock(&cell.queue).pop_front().expect("it was counted");
                    if let Err(cause) = ops.iter().try_for_each(|op| shard.apply(index, op)) {
                        let _ = fault.set(cause);
                    }
                    cell.applied.fetch_add(1, Release);
                    applied.push(ops);
                }
            });
        });
        fault.into_inner().map_or(Ok(()), Err)
    }

    /// Copies the rows of `keys`. A key with no row gets its initial values, and joins `missing`.
    pub fn pull(
        &self,
        (table, layout): (&str, &Layout),
        keys: &[u64],
        rows: &mut [f32],
        missing: &mut Vec<u64>,
    ) -> Result<()> {
        let guards = self.cells.each_ref().map(|it| it.shard.try_read().ok());
        let tables = guards.each_ref().map(|it| it.as_ref()?.table(table, layout).ok());
        if tables.iter().all(Option::is_some) {
            Table::pull(&tables.map(Option::unwrap), keys, rows, missing);
            return Ok(());
        }
        // The shards that are being changed come last, and only if they have any of the keys.
        let mut order: [usize; SHARDS] = std::array::from_fn(|it| it);
        order.sort_by_key(|&it| guards[it].is_none());
        drop(guards);
        let (by_shard, dim, mut gathered) = (ByShard::new(keys), layout.dim(), Vec::new());
        for (index, share) in order.map(|it| (it, by_shard.share(it, &[]))) {
            if !share.keys.is_empty() {
                gathered.resize(share.keys.len() * dim, 0.0);
                let shard = self.read(index);
                Table::pull(
                    &[shard.table(table, layout)?; SHARDS],
                    share.keys,
                    &mut gathered,
                    missing,
                );
                for (&position, row) in share.positions.iter().zip(gathered.chunks_exact(dim)) {
                    rows[position as usize * dim..][..dim].copy_from_slice(row);
                }
            }
        }
        Ok(())
    }

    /// Whether each key has a row.
    pub fn contains(&self, (table, layout): (&str, &Layout), keys: &[u64]) -> Result<Vec<bool>> {
        let (by_shard, mut found) = (ByShard::new(keys), vec![false; keys.len()]);
        for (index, share) in (0..SHARDS).map(|it| (it, by_shard.share(it, &[]))) {
            let has_rows = self.read(index).table(table, layout)?.contains(share.keys);
            share
                .positions
                .iter()
                .zip(has_rows)
                .for_each(|(&at, has_row)| found[at as usize] = has_row);
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use oarlock_table::hash::shard_of;
    use oarlock_table::{Definition, Header, Init};

    use super::*;

    #[test]
    fn a_pull_does_not_wait_for_a_shard_that_has_none_of_its_keys() {
        let (shards, definition) =
            (Shards::default(), Definition::sparse(1).init(Init::uniform(1.0, 2.0, 7)));
        let header = Header::new(definition.clone(), 1);
        shards.enqueue(
            vec![Op::Define { table: "a".into(), header, arena: Default::default() }],
            |_| true,
        );
        shards.drain().unwrap();
        let keys = Vec::from_iter((0..100).filter(|&key| shard_of(key) != 3));
        let pull = || {
            let mut rows = vec![0.0; keys.len()];
            shards.pull(("a", &definition.layout), &keys, &mut rows, &mut Vec::new()).map(|()| rows)
        };
        assert_eq!(shards.change(3, |_| pull()).unwrap(), pull().unwrap());
    }
}
