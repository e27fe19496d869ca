//! A shard's file: its rows, and the server's state, as of one position in the log.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex};

use oarlock_base::{Result, errors, lock};
use oarlock_ps_proto::{Buffer, Op, Record, State};
use oarlock_table::{Arena, Payload};
use serde::{Deserialize, Serialize};

use super::reader::Reader;
use super::writer::Writer;
use crate::data_dir::{DataDir, TempFile};
use crate::shards::Shards;
use crate::snapshot::Snapshot;

/// The file's first record.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct ShardHead {
    pub(crate) server_id: u64,
    pub(crate) shard: usize,
    /// Of the first record that the file does not include.
    pub(crate) position: u64,
    /// For each staged edit, the position of its record and how many of its pieces are done.
    pub(crate) staged: Vec<(u64, usize)>,
}

/// What is known of a shard's file. The default stands for none, and needs all of the log.
#[derive(Clone, Default)]
pub(crate) struct ShardFile {
    pub(crate) head: ShardHead,
    pub(crate) bytes: u64,
    /// Those that are not rows.
    pub(crate) metadata_bytes: u64,
}

/// By table, its name and its id.
pub(crate) type Arenas = Mutex<HashMap<(String, u64), Arena>>;

impl ShardHead {
    /// The first position that it needs of the log.
    pub fn needs(&self) -> u64 {
        self.staged.iter().map(|it| it.0).fold(self.position, u64::min)
    }
}

/// The file has yet to be synced and renamed.
pub(crate) fn write(
    dir: &DataDir,
    head: ShardHead,
    metadata: &[Record],
    snapshot: Snapshot,
    is_wanted: impl Fn() -> bool,
) -> io::Result<(Arc<File>, TempFile, ShardFile)> {
    let path = &dir.new_shards()[head.shard];
    let (path, mut writer) = (TempFile::new(path.clone()), Writer::create(path)?);
    writer.write_preamble()?;
    writer.append(&head, Payload::EMPTY)?;
    metadata.iter().try_for_each(|record| writer.append(record, Payload::EMPTY))?;
    let (metadata_bytes, file) = (writer.len, Arc::clone(&writer.file));
    snapshot.write_to(&file, |table, section, chunk| {
        is_wanted().then_some(()).ok_or(io::ErrorKind::Interrupted)?;
        writer.append(&Record::Restore { table: table.into(), section }, chunk)
    })?;
    writer.append(&Record::Installed, Payload::EMPTY)?;
    // This starts the writing, so that one round's syncs overlap.
    oarlock_sys::file::uncache(&file);
    Ok((file, path, ShardFile { head, bytes: writer.len, metadata_bytes }))
}

/// Fills the shard, and returns the file's state. `on_record` gets the size of each, and may fail.
pub(crate) fn read(
    mut reader: Reader,
    index: usize,
    (shards, arenas): (&Shards, &Arenas),
    on_record: impl Fn(u64) -> Result<()>,
) -> Result<(ShardFile, State)> {
    const CUT: &str = "it is cut short, or a checksum is wrong";
    reader.check_preamble()?;
    let head = reader.next::<ShardHead>()?.ok_or_else(|| reader.damage(reader.offset, CUT))?.0;
    if head.shard != index {
        return Err(reader.damage(0, "it is another shard than its name says"));
    } else if head.position == 0 || head.staged.iter().any(|it| it.0 >= head.position) {
        return Err(reader.damage(0, "its positions are out of order"));
    }
    let (mut state, mut metadata_bytes) = (State::default(), reader.offset);
    loop {
        let offset = reader.offset;
        let (record, payload) = reader.next()?.ok_or_else(|| reader.damage(offset, CUT))?;
        state.check(&record, &payload).map_err(|why| reader.damage(offset, why))?;
        match record {
            Record::Installed => break,
            Record::Restore { .. } => {}
            _ => metadata_bytes = reader.offset,
        }
        let payload: Buffer = Arc::new(Box::new(payload));
        for mut op in state.apply(record, &payload, 0) {
            if let Op::Define { table, header, arena } = &mut op {
                *arena = lock(arenas).entry((table.clone(), header.id)).or_default().clone();
            }
            let applied = shards.change(index, |shard| shard.apply(index, &op));
            applied.map_err(errors::could_not("find memory for the tables"))?;
        }
        on_record(reader.offset - offset)?;
    }
    Ok((ShardFile { head, bytes: reader.len, metadata_bytes }, state))
}
