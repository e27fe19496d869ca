//! One shard of a table. Every change is a pure function of the shard and its arguments.

use std::io;

use oarlock_sys::cpu;

use crate::arena::Arena;
use crate::batch::Payload;
use crate::definition::Optimizer;
use crate::hash::SHARDS;
use crate::header::{Header, Section};
use crate::index::{ABSENT, BURST, Index};
use crate::rows::Rows;
use crate::share::Share;
use crate::slab::FREE;
use crate::snapshot::Sink;
use crate::update::Step;

pub struct Table {
    /// Each shard has a copy, and counts every step.
    pub header: Header,
    rows: Rows,
    candidates: Rows,
}

impl Table {
    pub fn new(header: Header, shard: usize, arena: &Arena) -> io::Result<Table> {
        let salt = header.id ^ shard as u64;
        let [candidates, rows] =
            Section::ALL.map(|section| Rows::new(header.widths(section), salt, arena.clone()));
        Ok(Table { header, rows: rows?, candidates: candidates? })
    }

    pub fn dim(&self) -> usize {
        self.rows.slab.dim
    }

    pub fn section(&self, section: Section) -> &Rows {
        if section == Section::Rows { &self.rows } else { &self.candidates }
    }

    pub fn section_mut(&mut self, section: Section) -> &mut Rows {
        if section == Section::Rows { &mut self.rows } else { &mut self.candidates }
    }

    /// The memory that the rows take, and that with the freed ones, which only this shard can reuse.
    pub fn bytes(&self) -> (u64, u64) {
        let [rows, candidates] = [&self.rows, &self.candidates].map(Rows::bytes);
        (rows.0 + candidates.0, rows.1 + candidates.1)
    }

    /// The memory that giving rows to `keys` would take. A push may add only candidates.
    pub fn bytes_for_keys(&self, keys: &[u64], is_push: bool) -> u64 {
        let mut missing = self.rows.missing(keys, 0);
        missing.sort_unstable();
        missing.dedup();
        let needed = if is_push { self.header.definition.admit_after } else { 1 };
        let found = self.candidates.find_all(&missing, self.cutoff());
        let count = |row| if row == ABSENT { 0.0 } else { self.candidates.slab.row(row).values[0] };
        let admitted = found.iter().filter(|&&row| count(row) + 1.0 >= needed as f32).count();
        let counted = found.iter().filter(|&&row| row == ABSENT && needed > 1).count();
        self.header.bytes_for(Section::Candidates, counted)
            + self.header.bytes_for(Section::Rows, admitted)
    }

    /// Copies the rows of `keys` from a table's shards, all at once so that their cache misses
    /// overlap. A key with no row gets its initial values, and joins `missing`.
    pub fn pull(shards: &[&Table; SHARDS], keys: &[u64], into: &mut [f32], missing: &mut Vec<u64>) {
        let (dim, init) = (shards[0].dim(), shards[0].header.definition.init);
        let (cutoffs, shards) = (shards.map(Table::cutoff), shards.map(|it| &it.rows));
        let (views, is_evicting) =
            (shards.map(|it| it.index.view()), cutoffs.iter().any(|&it| it > 0));
        // Each key's values, and its stamp with its shard's cutoff.
        let mut found: [(&[f32], &u64, u64); BURST] = [(&[], &0, 0); BURST];
        cpu::vectorized(
            #[inline(always)]
            || {
                for (keys, into) in keys.chunks(BURST).zip(into.chunks_mut(BURST * dim)) {
                    Index::find_burst(
                        #[inline(always)]
                        |shard| views[shard],
                        keys,
                        #[inline(always)]
                        |at, shard, row| {
                            if row == ABSENT {
                                return found[at].0 = &[];
                            }
                            let row = shards[shard].slab.row(row);
                            cpu::prefetch(row.values.as_ptr(), 4 * dim);
                            found[at].0 = row.values;
                            if is_evicting {
                                cpu::prefetch(row.stamp, size_of::<u64>());
                                (found[at].1, found[at].2) = (row.stamp, cutoffs[shard]);
                            }
                        },
                    );
                    for ((into, &(values, stamp, cutoff)), &key) in
                        into.chunks_exact_mut(dim).zip(&found).zip(keys)
                    {
                        if values.is_empty() || *stamp < cutoff {
                            init.fill(key, into);
                            missing.push(key);
                        } else {
                            copy_row(values, into);
                        }
                    }
                }
            },
        )
    }

    /// Gives a row to each key that has none, and returns all their rows.
    pub fn create_rows(&mut self, share: Share) -> io::Result<Vec<u32>> {
        let keys = share.keys;
        let found = self.rows.find_or_insert_all(keys, self.cutoff(), self.header.steps)?;
        let (rows, fresh): (Vec<u32>, Vec<u32>) =
            found.into_iter().map(|(row, is_new)| (row, if is_new { row } else { ABSENT })).unzip();
        let (init, state) = (self.header.definition.init, self.initial_state());
        self.rows.slab.update_rows(
            &fresh,
            (share, 0),
            #[inline(always)]
            |at, row, _| {
                init.fill(keys[at], row.values);
                row.state.fill(state);
            },
        );
        self.forget_candidates(keys);
        Ok(rows)
    }

    /// Takes one step.
    pub fn push(&mut self, gradients: Share, lr_factor: f64) -> io::Result<()> {
        let Some(optimizer) = self.header.definition.optimizer else { return Ok(()) };
        let (keys, number) = (gradients.keys, self.header.steps.saturating_add(1));
        let rows = if keys.is_empty() { Vec::new() } else { self.admit(gradients, number)? };
        self.header.count_step(lr_factor);
        let (lr, is_dense) = (self.header.lr, self.header.definition.is_dense());
        if !rows.is_empty() {
            self.rows.preserve(keys, &rows);
            let step = Step { optimizer, lr, number, is_dense, rows: &rows, gradients };
            step.apply(&mut self.rows.slab);
        }
        if let Some(age) = self.header.definition.evict_after {
            self.sweep(self.cutoff(), (age / 4).max(1));
        }
        Ok(())
    }

    pub fn assign(&mut self, values: Share) -> io::Result<()> {
        let rows = self.rows.claim_all(values.keys)?;
        let (dim, state, steps) = (self.dim(), self.initial_state(), self.header.steps);
        self.rows.slab.update_rows(&rows, (values, dim), |_, row, values| {
            row.values.copy_from_slice(values);
            row.state.fill(state);
            *row.stamp = steps;
        });
        self.forget_candidates(values.keys);
        Ok(())
    }

    pub fn remove(&mut self, keys: &[u64]) {
        keys.iter().for_each(|&key| self.rows.remove(key));
        self.forget_candidates(keys);
    }

    /// Removes the rows and the candidates with an earlier stamp.
    pub fn evict_before(&mut self, stamp: u64) {
        self.sweep(stamp, 1);
    }

    /// A chunk of a section, and the next cursor unless that was all. The first cursor is 0.
    pub fn export(&self, section: Section, cursor: u64) -> (Payload, Option<u64>) {
        self.section(section).export(cursor, self.cutoff())
    }

    /// Sets a share of the rows of an exported chunk, which has these `stamps`.
    pub fn import(&mut self, section: Section, share: Share, stamps: &[u64]) -> io::Result<()> {
        if section == Section::Rows {
            self.forget_candidates(share.keys);
        }
        self.section_mut(section).import(share, stamps)?;
        if section == Section::Candidates && self.rows.len() > 0 {
            let admitted = share.keys.iter().zip(self.contains(share.keys)).filter(|it| it.1);
            admitted.for_each(|(&key, _)| self.candidates.remove(key));
        }
        Ok(())
    }

    /// From now on, each section's sink gets the rows as they are now.
    pub fn begin_snapshot(&mut self, id: u64, sink: impl Fn(Section) -> Sink) {
        let cutoff = self.cutoff();
        for section in Section::ALL {
            self.section_mut(section).begin_snapshot(id, sink(section), cutoff);
        }
    }

    pub fn end_snapshot(&mut self, id: u64) {
        for section in Section::ALL {
            self.section_mut(section).snapshots.retain(|it| it.id != id);
        }
    }

    /// The ids of the snapshots that have not ended.
    pub fn snapshots(&self) -> impl Iterator<Item = u64> {
        self.rows.snapshots.iter().map(|it| it.id)
    }

    /// Whether each key has a row.
    pub fn contains(&self, keys: &[u64]) -> impl Iterator<Item = bool> + use<> {
        self.rows.find_all(keys, self.cutoff()).into_iter().map(|row| row != ABSENT)
    }

    /// The row of each key of a push, or `ABSENT` for one that is not admitted yet.
    fn admit(&mut self, gradients: Share, step: u64) -> io::Result<Vec<u32>> {
        let mut rows = self.rows.find_all(gradients.keys, self.cutoff());
        let (mut positions, mut keys) = (Vec::new(), Vec::new());
        for ((at, &key), _) in (0..).zip(gradients.keys).zip(&rows).filter(|it| *it.1 == ABSENT) {
            if self.count(key, step)? {
                positions.push(at);
                keys.push(key);
            }
        }
        if keys.is_empty() {
            return Ok(rows);
        }
        let made = self.create_rows(Share { keys: &keys, positions: &positions, floats: &[] })?;
        positions.into_iter().zip(made).for_each(|(at, row)| rows[at as usize] = row);
        Ok(rows)
    }

    fn sweep(&mut self, cutoff: u64, steps: u64) {
        self.rows.sweep(cutoff, steps);
        self.candidates.sweep(cutoff, steps);
    }

    /// Counts a push of a key that has no row, and returns whether the key is now admitted.
    fn count(&mut self, key: u64, step: u64) -> io::Result<bool> {
        let needed = self.header.definition.admit_after;
        if needed == 1 {
            return Ok(true);
        }
        let (row, is_new) = self.candidates.find_or_insert(key, self.cutoff(), step)?;
        let candidate = self.candidates.slab.row_mut(row);
        candidate.values[0] = if is_new { 1.0 } else { candidate.values[0] + 1.0 };
        *candidate.stamp = step;
        Ok(candidate.values[0] >= needed as f32)
    }

    fn forget_candidates(&mut self, keys: &[u64]) {
        if self.candidates.len() > 0 {
            keys.iter().for_each(|&key| self.candidates.remove(key));
        }
    }

    /// The earliest stamp of a row that has not expired.
    fn cutoff(&self) -> u64 {
        let Header { definition, steps, .. } = &self.header;
        definition.evict_after.map_or(0, |age| steps.saturating_sub(age - 1).min(FREE))
    }

    fn initial_state(&self) -> f32 {
        self.header.definition.optimizer.map_or(0.0, Optimizer::initial_state)
    }
}

/// A call of `memcpy` would take longer than the copy of a short row.
#[inline(always)]
fn copy_row(from: &[f32], into: &mut [f32]) {
    match (from.as_array::<16>(), into.as_mut_array::<16>()) {
        (Some(from), Some(into)) => *into = *from,
        _ => into.copy_from_slice(from),
    }
}
