//! A server's side of a load.
//!
//! The checkpoint's rows are written to a new segment of the log, and nothing changes until all are
//! checked and that is appended. A server reads the parts that it has, and gives the client the rows
//! of other servers.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use oarlock_base::{Error, Result, random_id};
use oarlock_ps_proto::{
    Buffer, ChunkInfo, Membership, Part, Record, State, blocked, connection_lost,
};
use oarlock_table::{Header, Payload, SHARDS, Section, batch, hash};

use super::connection::Connection;
use crate::checkpoint::reader::Reader;
use crate::data_dir::{DataDir, TempFile};
use crate::journal::write_error;
use crate::log::reader;
use crate::log::replay::Replay;
use crate::log::writer::{SEGMENT_HEADER_BYTES, Writer};
use crate::store::{Store, WriteState};

pub(super) struct Load<'a> {
    store: &'a Store,
    membership: Membership,
    /// The checkpoint's tables without their rows, which are checked against them.
    staged: State,
    segment: Writer,
    path: PathBuf,
    temp_file: TempFile,
    /// The memory that the tables will take.
    bytes: u64,
    reading: Option<(Part, Reader)>,
}

impl<'a> Load<'a> {
    pub fn begin(
        connection: &mut Connection<'a>,
        membership: Membership,
        tables: BTreeMap<String, Header>,
        drops_others: bool,
    ) -> Result<Self> {
        let store = connection.store;
        store.checkpoints()?;
        let temporary = env::temp_dir().join(format!("oarlock-load-{:016x}", random_id()?));
        let path = store.dir.as_ref().map_or(temporary, DataDir::new_log);
        let mut writer = connection.wait_until(|it| it.rules.poll_no_load())?.0;
        let state = &writer.journal.state;
        let kept = state.tables.keys().filter(|it| !drops_others && !tables.contains_key(*it));
        let bytes = kept.map(|it| store.shards.sum(it, |_, table| table.bytes().1)).sum();
        let (record, mut staged) = (Record::Load { tables, drops_others }, State::default());
        state.check(&record, Payload::EMPTY)?;
        state.check(&Record::SetMembership(membership.clone()), Payload::EMPTY)?;
        let temp_file = TempFile::new(path.clone());
        let segment = Writer::create(&path).and_then(|mut segment| {
            segment.write_bytes(&[0; SEGMENT_HEADER_BYTES as usize])?;
            segment.append(&record, Payload::EMPTY).map(|()| segment)
        });
        let segment = segment.map_err(|it| unwritable(&path, it))?;
        staged.apply(record, &(Arc::new(Payload::EMPTY) as Buffer), 0);
        writer.rules.is_loading = true;
        Ok(Load { store, membership, staged, segment, path, temp_file, bytes, reading: None })
    }

    /// Reads a part's next chunk, stages this server's rows, and puts the others in `reply`.
    pub fn read_chunk(
        &mut self,
        part: Part,
        server_index: usize,
        reply: &mut Payload,
    ) -> Result<Option<ChunkInfo>> {
        let mut reader = match self.reading.take() {
            Some((current, reader)) if current == part => reader,
            _ => self.store.checkpoints()?.open(&part)?,
        };
        let is_wanted = |table: &str| self.staged.tables.contains_key(table);
        let Some((table, section, chunk)) = reader.next(is_wanted)? else { return Ok(None) };
        self.reading = Some((part, reader));
        self.staged.check(&Record::Restore { table: table.clone(), section }, &chunk)?;
        let (dim, bytes) = (self.staged.table(&table)?.widths(section).0, chunk.bytes() as u64);
        let servers = self.membership.server_ids.len();
        let is_foreign = |key| usize::from(hash::server_of(key, servers) != server_index);
        let mut shares = batch::split_chunk(chunk, dim, 2, is_foreign);
        *reply = shares.remove(1);
        self.stage_chunk(table.clone(), section, &shares[0])?;
        Ok(Some(ChunkInfo { table, section, bytes }))
    }

    pub fn stage_chunk(&mut self, table: String, section: Section, chunk: &Payload) -> Result<()> {
        self.bytes += self.staged.table(&table)?.bytes_for(section, chunk.words.len() / 2);
        let record = Record::Restore { table, section };
        self.staged.check(&record, chunk)?;
        if self.bytes > self.store.memory.tables_max() {
            return Err(self.store.memory.no_room_for_load());
        }
        self.segment.append(&record, chunk).map_err(|it| unwritable(&self.path, it))
    }

    /// Call it before the leader is frozen, since it may take long.
    pub fn sync(&self) -> Result<()> {
        self.segment.file.sync_data().map_err(|it| unwritable(&self.path, it))
    }

    /// Appends the segment to the log, and applies it. If the wait for a save fails, `load` is kept.
    pub fn install(load: &mut Option<Load>, seq: u64, connection: &mut Connection) -> Result<()> {
        load.as_ref().ok_or_else(connection_lost)?.sync()?;
        // A save would keep the old tables in memory beside the new ones.
        let is_saving =
            |it: &WriteState| it.journal.saves.values().any(|it| it.outcome.get().is_none());
        let poll = |it: &mut WriteState| {
            if is_saving(it) { blocked("a checkpoint to be saved") } else { Ok(()) }
        };
        let mut writer = connection.wait_until(poll)?.0;
        let Some(load) = load.take() else { return Ok(()) };
        let (client, generation) = (connection.client, load.membership.generation);
        writer.rules.is_loading = false;
        writer.rules.freezer.take_if(|it| *it == client);
        let installed = load.append_to_log(&mut writer, seq, connection);
        drop(writer);
        connection.store.notify();
        installed?;

        // The load is done, even if this wait times out.
        let began_at = Instant::now();
        drop(
            connection.wait_until(|it| it.rules.poll_acks(client, generation, began_at.elapsed())),
        );
        Ok(())
    }

    fn append_to_log(
        self,
        writer: &mut WriteState,
        seq: u64,
        connection: &mut Connection,
    ) -> Result<()> {
        let Load { store, membership, staged, mut segment, mut path, temp_file, .. } = self;
        let WriteState { rules, journal, .. } = writer;
        let mut records =
            rules.slots_after_load(staged.tables.keys(), &journal.state, Instant::now());
        records.extend(rules.begin_sequence(membership, seq.max(journal.state.seq)));
        // The tables may have become more since the load began.
        let mut first = reader::Reader::open(&path)?;
        first.seek(SEGMENT_HEADER_BYTES)?;
        let (record, _) = first.next()?.ok_or_else(|| first.damage(0, "it is cut short"))?;
        journal.state.check(&record, Payload::EMPTY)?;
        let appended = records.iter().try_for_each(|it| segment.append(it, Payload::EMPTY));
        appended.map_err(|it| unwritable(&path, it))?;
        store.drain()?;

        let (start, total_bytes) = (journal.end(), segment.len);
        let mut _temp_file = None;
        store.or_fail(journal.sync(store.synced_position()))?;
        if let (Some(stored), Some(dir)) = (&mut journal.stored, &store.dir) {
            let number = stored.log.next_number();
            let sealed = stored.log.seal_as_next(&segment.file);
            sealed
                .and_then(|()| temp_file.rename(&dir.segment(number)))
                .map_err(|it| unwritable(&path, it))?;
            stored.log.push(number, segment);
            (stored.disk.last_change_end, path) = (stored.log.end(), dir.segment(number));
            store.or_fail(dir.sync())?;
        } else {
            _temp_file = Some(temp_file);
        }
        let (mut membership, mut done_bytes) = (store.membership_mut(), 0);
        let on_record = &mut |bytes| {
            done_bytes += bytes;
            let _ = connection.report_progress(done_bytes, total_bytes);
            Ok(())
        };
        let mut replay = Replay {
            state: &mut journal.state,
            shards: &store.shards,
            tables_max: store.memory.tables_max(),
            starts: [0; SHARDS],
            checked: 0,
            on_record,
        };
        let replayed = reader::Reader::open(&path).and_then(|mut reader| {
            reader.seek(SEGMENT_HEADER_BYTES)?;
            replay.file(&mut reader, start, &mut true)?;
            if reader.offset == total_bytes {
                Ok(())
            } else {
                Err(reader.damage(reader.offset, "a checksum is wrong"))
            }
        });
        replayed.map_err(|fault| store.fail(fault))?;
        store.publish(&mut membership, journal);
        Ok(())
    }
}

fn unwritable(path: &std::path::Path, cause: std::io::Error) -> Error {
    write_error(&path.parent().unwrap_or(path).display().to_string(), cause)
}
