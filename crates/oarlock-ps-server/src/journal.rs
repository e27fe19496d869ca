//! A server's state and its log, through which every change goes.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Sender;

use oarlock_base::{Error, Result, errors};
use oarlock_ps_proto::{Buffer, Edit, EditId, Op, Part, Record, State, rules};
use oarlock_table::{Payload, SHARDS};

use crate::disk::Disk;
use crate::log::{Log, writer};
use crate::save::{Save, SaveStatus};
use crate::shards::Shards;
use crate::snapshot::Snapshots;

pub(crate) struct Journal {
    pub(crate) state: State,
    /// `None` without a folder.
    pub(crate) stored: Option<Stored>,
    pub(crate) snapshots: Snapshots,
    /// By id, until their clients have asked for their outcomes.
    pub(crate) saves: HashMap<u64, Arc<SaveStatus>>,
    /// To the thread that starts them. `None` once the server stops.
    pub(crate) save_sender: Option<Sender<Save>>,
    /// `None` if nothing is ever promised to be on disk.
    synced_seq: Option<Arc<AtomicU64>>,
    shards: Arc<Shards>,
    no_payload: Buffer,
}

pub(crate) struct Stored {
    pub(crate) log: Log,
    pub(crate) disk: Disk,
    /// For messages.
    pub(crate) folder: String,
}

impl Journal {
    pub fn new(
        state: State,
        stored: Option<Stored>,
        shards: Arc<Shards>,
        synced_seq: Option<Arc<AtomicU64>>,
    ) -> Journal {
        let (snapshots, saves, save_sender) = Default::default();
        let no_payload = Arc::new(Payload::EMPTY);
        Journal { state, stored, snapshots, saves, save_sender, synced_seq, shards, no_payload }
    }

    /// Where the log ends.
    pub fn end(&self) -> u64 {
        self.stored.as_ref().map_or(0, |it| it.log.end())
    }

    /// Forces the log after a position to disk, with the log's lock held.
    pub fn sync(&self, position: u64) -> io::Result<()> {
        let files = self.stored.iter().flat_map(|it| it.log.files_after(position));
        files.into_iter().try_for_each(|file| file.sync_data())
    }

    /// Checks a record, and adds it to the log. Returns its position, for `apply`.
    pub fn append(
        &mut self,
        record: &Record,
        payload: &Payload,
        checksum: Option<&crc32fast::Hasher>,
    ) -> Result<u64> {
        self.state.check(record, payload)?;
        let Some(Stored { log, disk, folder }) = &mut self.stored else { return Ok(0) };
        let position = log.end();
        let header = writer::header(record, payload, checksum);
        header
            .and_then(|it| log.writer().write(&it, payload))
            .map_err(|it| write_error(folder, it))?;
        disk.last_change_end = log.end();
        Ok(position)
    }

    /// Applies a record to the state, and queues its work for the shards.
    pub fn apply(&mut self, record: Record, payload: &Buffer, position: u64) {
        let saver = self.saver(&record);
        let mut ops = self.state.apply(record, payload, position);
        let save = ops.pop_if(|it| matches!(it, Op::Edit { edit: Edit::Save { .. }, .. }));
        self.shards.enqueue(ops, |_| true);
        if let (
            Some(client),
            Some(Op::Edit { table, edit: Edit::Save { id, meta_bytes }, inputs }),
        ) = (saver, save)
        {
            let bytes = inputs.first().map_or(&[][..], |it| bytemuck::cast_slice(it.keys()));
            bytes
                .get(..meta_bytes)
                .into_iter()
                .for_each(|meta| self.begin_save(client, id, &table, meta));
        }
    }

    /// The client that a decision is for, unless it has been made before and taken by a power loss.
    fn saver(&self, record: &Record) -> Option<u64> {
        let Record::Decide(decision) = record else { return None };
        let id = decision.sources.first()?.id;
        self.state.staged(id).filter(|it| !it.edit.is_decided).map(|_| id.client)
    }

    fn begin_save(&mut self, client: u64, id: u64, checkpoint: &str, meta: &[u8]) {
        let (state, servers) = (&self.state, &self.state.membership.server_ids);
        let index = servers.iter().position(|it| *it == state.server_id);
        let (Some(index), Some(sender), false) =
            (index, &self.save_sender, self.saves.contains_key(&id))
        else {
            return;
        };
        let status = Arc::new(SaveStatus::new(client));
        let save = Save {
            part: Part { id, checkpoint: checkpoint.into(), count: servers.len(), index },
            meta: meta.into(),
            tables: state.tables.clone(),
            snapshot: self.snapshots.begin(&self.shards, 0..SHARDS, state),
            status: Arc::clone(&status),
        };
        if sender.send(save).is_ok() {
            self.saves.insert(id, status);
        }
    }
}

impl rules::Journal for Journal {
    fn state(&self) -> &State {
        &self.state
    }

    fn synced(&self) -> u64 {
        self.synced_seq.as_ref().map_or(self.state.seq, |it| it.load(Relaxed))
    }

    fn commit(&mut self, record: Record) -> Result<()> {
        let position = self.append(&record, Payload::EMPTY, None)?;
        self.apply(record, &Arc::clone(&self.no_payload), position);
        Ok(())
    }

    fn discard(&mut self, id: EditId) {
        if self.state.staged(id).is_some() && self.commit(Record::Discard(id)).is_err() {
            self.state.discard(id);
        }
    }
}

pub(crate) fn write_error(folder: &str, cause: io::Error) -> Error {
    errors::system(format!(
        "it could not write its log in {folder}: {cause}. Make room on that disk; the server then \
         takes changes again, and has lost nothing"
    ))
}
