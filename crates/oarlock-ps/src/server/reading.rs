//! Finding tables, and reading their rows.

use std::sync::atomic::Ordering::Relaxed;

use super::session::Session;
use crate::Result;
use crate::definition::Layout;
use crate::frame::Bulk;
use crate::protocol::{Answer, Status};
use crate::state::{Record, State};
use crate::table::{Section, Table};

/// A pull is gathered and sent in pieces that stay in the cache. The client copies one while the
/// next is gathered, and a slow client holds no lock.
const PULL_PIECE_BYTES: usize = 64 << 10;

impl Session<'_> {
    pub(super) fn list(&self) -> Result<Vec<String>> {
        let state = self.store.read();
        self.check_roster(&state.membership)?;
        Ok(state.tables.keys().cloned().collect())
    }

    pub(super) fn inspect(&self, name: &str, is_new: bool) -> Result<Status> {
        let state = self.store.read();
        self.check_roster(&state.membership)?;
        let table = state.table(name)?;
        let rows = table.section(Section::Rows).len() as u64;
        Ok(Status { header: table.header.clone(), rows, is_new })
    }

    pub(super) fn pull(
        &mut self,
        name: String,
        layout: &Layout,
        keys: &[u64],
        makes_rows: bool,
    ) -> Result<()> {
        let store = self.store;
        let is_admitted =
            self.table(&store.read(), &name, layout)?.header.definition.admit_after == 1;
        let dim = layout.dim();
        let (keys_per_piece, mut missing) = ((PULL_PIECE_BYTES / 4 / dim).max(1), Vec::new());
        self.scratch.resize(self.scratch.len().max(keys_per_piece * dim), 0.0);
        for keys in keys.chunks(keys_per_piece) {
            let state = store.read();
            let table = self.table(&state, &name, layout)?;
            table.pull(keys, &mut self.scratch[..keys.len() * dim], &mut missing);
            drop(state);
            self.send_rows(keys.len() * dim)?;
        }
        store.counters.pulled_rows.fetch_add(keys.len() as u64, Relaxed);
        if missing.is_empty() || !makes_rows || !is_admitted {
            return Ok(());
        }
        let mut desk = self.await_turn()?;
        let missing = self.table(&store.read(), &name, layout)?.missing(&missing);
        store.commit(&mut desk, Record::Make { table: name }, &Bulk::of_keys(missing))
    }

    pub(super) fn scan(
        &self,
        name: &str,
        layout: &Layout,
        cursor: u64,
        reply: &mut Bulk,
    ) -> Result<Answer> {
        let next;
        (*reply, next) =
            self.table(&self.store.read(), name, layout)?.export(Section::Rows, cursor);
        let rows = reply.words.len() / 2;
        reply.words.truncate(rows);
        reply.floats.truncate(rows * layout.dim());
        Ok(Answer::Piece { next })
    }

    /// The table that a client knows by this name and layout.
    pub(super) fn table<'s>(
        &self,
        state: &'s State,
        name: &str,
        layout: &Layout,
    ) -> Result<&'s Table> {
        self.check_roster(&state.membership)?;
        state.table_as(name, layout)
    }
}
