//! A server's side of a load.
//!
//! The checkpoint's rows are *staged* in a new log, and nothing changes until all are checked. A
//! server reads the parts in its folder, and gives the client the rows of other servers.

use std::collections::BTreeMap;
use std::time::Instant;

use oarlock_base::Result;
use oarlock_ps_proto::{ChunkInfo, Membership, Part, Record, State, connection_lost};
use oarlock_table::{Header, Payload, Section, batch, hash};

use super::connection::Connection;
use crate::checkpoint::reader::Reader;
use crate::log::NewLog;
use crate::store::Store;

pub(super) struct Load<'a> {
    store: &'a Store,
    new_log: NewLog,
    /// The new state without its rows, which are checked against it.
    staged: State,
    /// The memory that the staged rows will take.
    bytes: u64,
    reading: Option<(Part, Reader)>,
}

impl<'a> Load<'a> {
    pub fn begin(
        connection: &mut Connection<'a>,
        membership: Membership,
        tables: BTreeMap<String, Header>,
    ) -> Result<Self> {
        let (store, dir) = (connection.store, connection.store.dir()?);
        let mut writer = connection.wait_until(|it| it.rules.poll_no_load())?.0;
        let staged = store.read().for_load(membership, tables)?;
        // A compaction uses the same file.
        writer.compaction = None;
        let new_log = NewLog::new(dir, &staged.metadata()).map_err(|it| store.write_error(it))?;
        writer.rules.is_loading = true;
        Ok(Load { store, new_log, staged, bytes: 0, reading: None })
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
        let Some((table, section, chunk)) = reader.next()? else { return Ok(None) };
        self.reading = Some((part, reader));
        self.staged.check(&Record::Restore { table: table.clone(), section }, &chunk)?;
        let (dim, bytes) =
            (self.staged.table(&table)?.header.widths(section).0, chunk.bytes() as u64);
        let servers = self.staged.membership.server_ids.len();
        let is_foreign = |key| usize::from(hash::server_of(key, servers) != server_index);
        let mut shares = batch::split_chunk(chunk, dim, 2, is_foreign);
        *reply = shares.remove(1);
        self.stage_chunk(table.clone(), section, &shares[0])?;
        Ok(Some(ChunkInfo { table, section, bytes }))
    }

    pub fn stage_chunk(&mut self, table: String, section: Section, chunk: &Payload) -> Result<()> {
        self.bytes += self.staged.table(&table)?.header.bytes_for(section, chunk.words.len() / 2);
        let record = Record::Restore { table, section };
        self.staged.check(&record, chunk)?;
        self.store.check_room(self.bytes)?;
        self.new_log.log.append(&record, chunk).map_err(|it| self.store.write_error(it))
    }

    /// Switches the server to the staged log. If the wait for a save fails, `load` is kept.
    pub fn install(load: &mut Option<Load>, connection: &mut Connection) -> Result<()> {
        let Load { store, ref new_log, .. } = *load.as_ref().ok_or_else(connection_lost)?;
        new_log.log.file.sync_data().map_err(|it| store.write_error(it))?;
        let mut writer = connection.lock_with_no_save()?;
        let Some(Load { mut new_log, staged, .. }) = load.take() else { return Ok(()) };
        writer.rules.is_loading = false;
        let records = writer.rules.finish_load(&staged, &store.read(), Instant::now());
        for record in records {
            new_log.log.append(&record, Payload::EMPTY).map_err(|it| store.write_error(it))?;
        }
        let report = &mut |done, total| _ = connection.report_progress(done, total);
        store.install(&mut writer, new_log, report)?;
        drop(writer);

        // The load is done, even if this wait times out.
        let (client, generation, began_at) =
            (connection.client, staged.membership.generation, Instant::now());
        drop(
            connection.wait_until(|it| it.rules.poll_acks(client, generation, began_at.elapsed())),
        );
        Ok(())
    }
}
