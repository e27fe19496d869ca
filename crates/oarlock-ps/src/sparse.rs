//! Tables of rows under 64-bit keys.

use std::collections::VecDeque;
use std::sync::Arc;

use oarlock_base::errors::require;
use oarlock_base::{Error, ErrorKind, Result};
use oarlock_ps_proto::{Answer, Cursor, Edit, Request, unexpected};
use oarlock_table::{Init, Mode, Payload, batch};

use crate::batches::{self, Spread, TableEdit, check_count};
use crate::call::ServerRequest;
use crate::core::{Core, Work};
use crate::handle::{Handle, common_methods};
use crate::membership::check_consistency;

/// An import goes in chunks, so that it has no limit and others' calls pass between.
const IMPORT_CHUNK_BYTES: usize = 4 << 20;
const IMPORT_CHUNKS_IN_FLIGHT: usize = 4;

/// Rows under 64-bit keys, spread over the servers. Rows lie one after another in a slice, in the
/// order of their keys.
#[derive(Clone, Debug)]
pub struct SparseTable(pub(crate) Handle);

/// A table's keys and rows, batch by batch, in no order. A row that exists all the while comes
/// exactly once.
#[derive(Debug)]
pub struct Scan {
    table: Handle,
    server: usize,
    cursor: Cursor,
}

impl SparseTable {
    common_methods!();

    /// The values in a row.
    pub fn dim(&self) -> usize {
        self.0.dim
    }

    /// How a new row gets its values, with the table's real seed.
    pub fn init(&self) -> Init {
        self.0.definition.init
    }

    /// The rows of `keys`. Those that don't exist are made.
    pub fn pull(&self, keys: &[u64]) -> Result<Vec<f32>> {
        self.start_pull(keys)?.wait()
    }

    /// Like `pull`, but it makes no rows: a key that has none gives its initial values.
    pub fn pull_read_only(&self, keys: &[u64]) -> Result<Vec<f32>> {
        self.start_pull_read_only(keys)?.wait()
    }

    /// Takes a step with these gradients, and returns once it is applied. Those of a key that
    /// repeats are summed. If any is NaN or infinite, all are refused.
    pub fn push(&self, keys: &[u64], gradients: &[f32]) -> Result<()> {
        self.start_push(keys, gradients)?.wait()
    }

    /// Starts a `pull`.
    pub fn start_pull(&self, keys: &[u64]) -> Result<Work<Vec<f32>>> {
        start_pulls(&[(self, keys, true)])
    }

    /// Starts a `pull_read_only`.
    pub fn start_pull_read_only(&self, keys: &[u64]) -> Result<Work<Vec<f32>>> {
        start_pulls(&[(self, keys, false)])
    }

    /// Starts a `push`. It waits while 64 calls are under way.
    pub fn start_push(&self, keys: &[u64], gradients: &[f32]) -> Result<Work<()>> {
        batches::start_edit(
            &self.0.core,
            "the push to",
            vec![self.push_as(Edit::Push, keys, gradients)?],
        )
    }

    /// Starts a `push` at `lr_factor` times the declared rate, unless a program has set the rate.
    #[doc(hidden)]
    pub fn start_step(&self, keys: &[u64], gradients: &[f32], lr_factor: f64) -> Result<Work<()>> {
        start_steps(&[(self, keys, gradients, lr_factor)])
    }

    fn push_as(&self, edit: Edit, keys: &[u64], gradients: &[f32]) -> Result<TableEdit<'_>> {
        check_count(keys.len())?;
        self.check_rows(keys, gradients)?;
        let shares = batch::sum(&[(keys, gradients)], self.dim(), self.0.core.servers());
        self.0.push(edit, shares, |key, _| format!("of the key {key}"))
    }

    /// Sets rows, and resets their optimizer's state. Of a key that repeats, the last row stays.
    pub fn assign(&self, keys: &[u64], rows: &[f32]) -> Result<()> {
        self.check_rows(keys, rows)?;
        self.edit_in_chunks("assigning to", Edit::Assign, keys, rows, self.dim())
    }

    /// Deletes the rows of those keys that have any.
    pub fn remove(&self, keys: &[u64]) -> Result<()> {
        self.edit_in_chunks("removing from", Edit::Remove, keys, &[], 0)
    }

    /// Whether each key has a row. It makes none.
    pub fn contains(&self, keys: &[u64]) -> Result<Vec<bool>> {
        let Handle { core, name, definition, .. } = &self.0;
        check_count(keys.len())?;
        check_consistency(core)?;
        let request = Request::Contains { table: name.clone(), layout: definition.layout.clone() };
        let mut spread = Spread::new(keys.len(), core.servers());
        spread.add(keys);
        let (shares, positions): (Vec<_>, Vec<_>) = spread.0.into_iter().unzip();
        let request = |(server, keys)| ServerRequest::new(server, &request, Payload::of_keys(keys));
        let requests = shares.into_iter().enumerate().map(request).collect();
        let mut found = vec![false; keys.len()];
        for (positions, (answer, payload)) in
            positions.iter().zip(core.ask(&format!("looking for keys in {name:?}"), requests)?)
        {
            let (count, bytes) = (
                if core.servers() == 1 { keys.len() } else { positions.len() },
                payload.parts()[0],
            );
            if !matches!(answer, Answer::Found) || bytes.len() < count {
                return Err(unexpected());
            }
            (0..count).for_each(|at| {
                found[positions.get(at).map_or(at, |&it| it as usize)] = bytes[at] == 1
            });
        }
        Ok(found)
    }

    /// Exports all rows.
    pub fn scan(&self) -> Scan {
        Scan { table: self.0.clone(), server: 0, cursor: (0, 0) }
    }

    /// How many rows it has.
    #[expect(clippy::len_without_is_empty, reason = "each asks all servers")]
    pub fn len(&self) -> Result<u64> {
        Ok(self.rows_by_server()?.iter().sum())
    }

    /// How many rows each server has.
    #[doc(hidden)]
    pub fn rows_by_server(&self) -> Result<Vec<u64>> {
        Ok(self.0.statuses()?.iter().map(|status| status.rows).collect())
    }

    fn check_rows(&self, keys: &[u64], rows: &[f32]) -> Result<()> {
        let (count, dim) = (keys.len(), self.dim());
        require(count.checked_mul(dim) == Some(rows.len()), || {
            format!("{count} keys need {count} rows of {dim} values, not {} values", rows.len())
        })
    }

    fn edit_in_chunks(
        &self,
        action: &str,
        edit: Edit,
        keys: &[u64],
        rows: &[f32],
        dim: usize,
    ) -> Result<()> {
        let (step, mut works) = (IMPORT_CHUNK_BYTES / (8 + 4 * dim), VecDeque::new());
        let outcome = keys.chunks(step).enumerate().try_for_each(|(index, keys)| {
            let rows = &rows[index * step * dim..][..keys.len() * dim];
            let shares = batch::split(keys, rows, dim, self.0.core.servers());
            works.push_back(self.0.start_edit(action, edit.clone(), shares)?);
            let is_full = works.len() >= IMPORT_CHUNKS_IN_FLIGHT;
            works.pop_front_if(|_| is_full).map_or(Ok(()), Work::wait)
        });
        match outcome {
            // It was interrupted, and waiting would undo that.
            Err(error) if error.kind() == ErrorKind::Aborted => Err(error),
            outcome => works.into_iter().map(Work::wait).fold(outcome, Result::and),
        }
    }
}

/// Starts one pull from several tables of a client, each with its keys and whether to make missing
/// rows. The result has the tables' rows one after another.
#[doc(hidden)]
pub fn start_pulls(pulls: &[(&SparseTable, &[u64], bool)]) -> Result<Work<Vec<f32>>> {
    let core = core_of(pulls.iter().map(|it| it.0))?;
    let pulls = Vec::from_iter(
        pulls.iter().map(|&(table, keys, creates_rows)| table.0.pull(keys, creates_rows)),
    );
    batches::start_pull(core, &pulls, usize::MAX)
}

/// Starts one push to several tables of a client, each with its keys, its gradients and its factor for
/// the declared rate.
#[doc(hidden)]
pub fn start_steps(steps: &[(&SparseTable, &[u64], &[f32], f64)]) -> Result<Work<()>> {
    let (core, mut pushes) = (core_of(steps.iter().map(|it| it.0))?, Vec::new());
    for &(table, keys, gradients, lr_factor) in steps {
        let edit = match table.optimizer() {
            Some(optimizer) => {
                optimizer.check_lr_factor(lr_factor).map(|()| Edit::ScaledPush(lr_factor))?
            }
            // The servers refuse it, as they do any push.
            None => Edit::Push,
        };
        pushes.push((
            matches!(table.last_mode()?, Mode::Sync { .. }),
            table.push_as(edit, keys, gradients)?,
        ));
    }
    // Those that may time out come first, so that the others are then not applied.
    pushes.sort_by_key(|(is_sync, _)| !is_sync);
    batches::start_edit(core, "the push to", pushes.into_iter().map(|it| it.1).collect())
}

fn core_of<'a>(mut tables: impl Iterator<Item = &'a SparseTable>) -> Result<&'a Arc<Core>> {
    let core = tables
        .next()
        .map(|it| &it.0.core)
        .filter(|core| tables.all(|it| Arc::ptr_eq(core, &it.0.core)));
    core.ok_or_else(|| Error::argument("a call needs one or more tables, all of one client"))
}

impl Scan {
    fn fetch(&mut self) -> Result<Payload> {
        let Handle { core, name, dim, definition, .. } = &self.table;
        check_consistency(core)?;
        if core.servers() > 1 && (self.server, self.cursor) == (0, (0, 0)) {
            core.catch_up(&format!("the scan of {name:?}"))?;
        }
        let (table, layout) = (name.clone(), definition.layout.clone());
        let request = Request::Scan { table, layout, cursor: self.cursor };
        match core.ask_one(&format!("the scan of {name:?}"), self.server, &request)? {
            (Answer::Chunk { next }, chunk) if chunk.floats.len() == chunk.words.len() * dim => {
                (self.server, self.cursor) =
                    next.map_or((self.server + 1, (0, 0)), |it| (self.server, it));
                Ok(chunk)
            }
            _ => Err(unexpected()),
        }
    }
}

/// It ends after an error.
impl Iterator for Scan {
    type Item = Result<(Vec<u64>, Vec<f32>)>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.server < self.table.core.servers() {
            match self.fetch() {
                Ok(Payload { words, .. }) if words.is_empty() => {}
                Ok(Payload { words, floats }) => return Some(Ok((words, floats))),
                Err(error) => {
                    self.server = usize::MAX;
                    return Some(Err(error));
                }
            }
        }
        None
    }
}
