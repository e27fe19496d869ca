//! Sending the rows of a pull.
//!
//! Rows are gathered in chunks, and the shards are released after each, so a slow client blocks no
//! change. Gathering is bound by memory latency, so the pool shares it while the session sends.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock, Weak};

use oarlock_base::wait::SpinBudget;
use oarlock_base::{Error, ErrorKind, Result, lock};
use oarlock_ps_proto::{Hello, PullPiece, Record, TableSummary};
use oarlock_table::Payload;
use oarlock_table::hash::shard_of;

use super::commit::commit_with_room;
use super::connection::Connection;
use crate::memory::Held;

const CHUNK_BYTES: usize = 64 << 10;

/// How far the gathering may be ahead of the sending. It is less if many clients share the memory.
const ROUND_CHUNKS_MAX: usize = 64;

pub(super) struct Pull<'a> {
    pub(super) hello: &'a Hello,
    pub(super) pieces: &'a [PullPiece],
    /// The rows that the client has from an earlier connection.
    pub(super) rows_sent: usize,
}

/// Some keys of the piece with this index.
type Chunk<'a> = (usize, &'a [u64]);

impl Pull<'_> {
    pub fn run(
        &self,
        connection: &mut Connection,
        mut keys: &[u64],
        scratch: &mut Vec<f32>,
    ) -> Result<Vec<TableSummary>> {
        let store = connection.store;
        let (mut summaries, mut chunks, mut missing) = (Vec::new(), Vec::new(), Vec::new());
        let (membership, mut rows_sent) = (store.membership(), self.rows_sent);
        self.hello.check_member(&membership)?;
        for (index, PullPiece { table, layout, creates_rows, keys: count }) in
            self.pieces.iter().enumerate()
        {
            let own =
                keys.split_off(..*count).ok_or_else(|| Error::argument("keys are missing"))?;
            let (sent, own) = own.split_at(rows_sent.min(own.len()));
            rows_sent -= sent.len();
            // A shard that it needs anyway, so that it waits for no other.
            let shard = store.shards.read(own.first().map_or(0, |&key| shard_of(key)));
            let header = &shard.table(table, layout)?.header;
            summaries.push(TableSummary::of(table, header, membership.generation));
            missing
                .push((*creates_rows && header.definition.admit_after == 1).then(|| sent.to_vec()));
            let keys_per_chunk = (CHUNK_BYTES / size_of::<f32>() / layout.dim()).max(1);
            chunks.extend(own.chunks(keys_per_chunk).map(|keys| (index, keys)));
            store.counters.pulled_rows.fetch_add(own.len() as u64, Relaxed);
        }
        let generation = membership.generation;
        drop(membership);
        for round in chunks
            .chunks((store.memory.reused_bytes_max() / CHUNK_BYTES).clamp(1, ROUND_CHUNKS_MAX))
        {
            self.send_round(connection, round, scratch, &mut missing)?;
        }
        if size_of_val(&scratch[..]) > store.memory.reused_bytes_max() {
            *scratch = Vec::new();
        }
        let mut has_created = false;
        for (piece, keys) in self.pieces.iter().zip(missing) {
            if let Some(keys) = keys.filter(|it| !it.is_empty()) {
                let (payload, owner) = (Payload::of_keys(keys), Weak::new());
                let held = Held { payload, room: store.memory.room(0), owner };
                let record = Record::CreateRows { table: piece.table.clone() };
                match commit_with_room(connection, record, held, Some(generation)) {
                    // The pull then counts as made before that load.
                    Err(error) if error.kind() == ErrorKind::Aborted => break,
                    outcome => outcome?,
                }
                has_created = true;
            }
        }
        if has_created {
            store.drain()?;
        }
        Ok(summaries)
    }

    /// Adds the keys that have no row to `missing`, for the pieces that make rows.
    fn send_round(
        &self,
        connection: &mut Connection,
        chunks: &[Chunk],
        scratch: &mut Vec<f32>,
        missing: &mut [Option<Vec<u64>>],
    ) -> Result<()> {
        let (store, len_of) =
            (connection.store, |&(at, keys): &Chunk| keys.len() * self.pieces[at].layout.dim());
        let len = chunks.iter().map(len_of).sum();
        scratch.resize(scratch.len().max(len), 0.0);
        let (mut rows, results) =
            (&mut scratch[..], Vec::from_iter(chunks.iter().map(|_| OnceLock::new())));
        let with_rows = |chunk| (chunk, rows.split_off_mut(..len_of(chunk)).expect("it has all"));
        let unclaimed = Mutex::new(chunks.iter().map(with_rows).zip(&results));
        let gather_next = || {
            let Some(((&(at, keys), rows), result)) = lock(&unclaimed).next() else { return false };
            let (PullPiece { table, layout, .. }, mut missing) = (&self.pieces[at], Vec::new());
            // A load may have given the keys to other servers meanwhile.
            let membership = store.membership();
            let pulled = self.hello.check_member(&membership);
            let pulled =
                pulled.and_then(|()| store.shards.pull((table, layout), keys, rows, &mut missing));
            result.set(pulled.map(|()| (&*rows, missing))).is_ok()
        };
        let (pool, help) = (&store.shards.pool, || while gather_next() {});
        pool.run_with_helpers(pool.threads_for(4 * len), &help, || {
            for (result, (at, _)) in results.iter().zip(chunks) {
                while result.get().is_none() && gather_next() {}
                SpinBudget::yield_until(|| result.get().is_some());
                let (rows, not_found) = result.wait().as_ref().map_err(Clone::clone)?;
                connection.send_rows(rows)?;
                missing[*at].iter_mut().for_each(|it| it.extend(not_found));
            }
            Ok(())
        })
    }
}
