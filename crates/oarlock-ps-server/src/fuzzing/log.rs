//! Folders whose records say anything, mostly under checksums that are right.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use oarlock_ps_proto::frame::Sizes;
use oarlock_ps_proto::{Record, State};
use oarlock_table::Payload;
use serde::Deserialize;

use super::input::{Corruption, Frame, apply, digest, exercise, first_table, identity, restart};
use crate::data_dir::DataDir;
use crate::log::shard_file::ShardHead;
use crate::log::writer::{MAGIC, Prefix, VERSION, body_checksum, header, segment_header};

/// Changes a folder.
#[derive(Deserialize)]
pub struct FolderWrite {
    change: Change,
    record: Frame<Record>,
    /// What the record's prefix claims in place of the truth, if the number is 0.
    claim: Option<(u8, [u32; 3])>,
    /// To one of the files so far.
    corruption: (usize, Corruption),
}

#[derive(Deserialize)]
enum Change {
    Append,
    /// Begins a segment, perhaps with a wrong position.
    Roll(Option<u64>),
    /// Writes these shards' files, perhaps with the record, and perhaps with a wrong head.
    Compact(usize, u8, bool, Option<ShardHead>),
    Sync,
    Delete,
}

/// Recovers from the folder, and then again as the server has left it.
pub fn replay(script: impl Iterator<Item = FolderWrite>, root: &Path) {
    let (dir, mut state) = (DataDir::take(root).unwrap(), State::default());
    let define = Record::Define { table: "a".into(), header: first_table() };
    let first = [identity(), define, Record::Installed];
    let mut files = BTreeMap::from([(dir.segment(0), file_of(&[], &first))]);
    first.into_iter().for_each(|it| _ = apply(&mut state, it, Payload::default(), 0));
    let (mut number, mut start) = (0, 0);
    for FolderWrite { change, record, claim, corruption: (victim, corruption) } in script {
        let (head, payload) = record.encode();
        let claim = claim.filter(|it| it.0 == 0).map(|it| it.1);
        let sizes = claim.map_or(Sizes::of(&head, &payload), bytemuck::cast);
        let prefix = Prefix::new(sizes, body_checksum(&head, &payload, None));
        let bytes = [bytemuck::bytes_of(&prefix), &head, &payload.parts().concat()].concat();
        let segment = files.entry(dir.segment(number)).or_default();
        let end = start + segment.len() as u64;
        let victim = |files: &BTreeMap<_, _>| files.keys().nth(victim % files.len()).cloned();
        match change {
            Change::Append => {
                segment.extend(bytes);
                let _ = apply(&mut state, record.head, payload, end);
            }
            Change::Roll(wrong) => {
                (number, start) = (number + 1, end);
                files.insert(dir.segment(number), segment_header(wrong.unwrap_or(end)).into());
            }
            Change::Compact(first, count, has_record, wrong) => {
                let staged = state.staged.values().map(|it| (it.position, it.done)).collect();
                let right = ShardHead { server_id: 1, shard: 0, position: end, staged };
                let (head, metadata) = (wrong.unwrap_or(right), records(&state.metadata()));
                let extra = if has_record { &bytes[..] } else { &[] };
                let rest = [&metadata, extra, &records(&[Record::Installed])].concat();
                let paths = dir.shards().into_iter().enumerate().skip(first).take(count.into());
                for (shard, path) in paths {
                    let head = ShardHead { shard: head.shard ^ shard, ..head.clone() };
                    let head = header(&head, Payload::EMPTY, None).unwrap();
                    files.insert(path, file_of(&[&head[..], &rest].concat(), &[]));
                }
            }
            Change::Sync => dir.note_synced(end),
            Change::Delete if files.len() > 1 => _ = files.remove(&victim(&files).unwrap()),
            Change::Delete => {}
        }
        corruption.apply(files.get_mut(&victim(&files).unwrap()).unwrap());
    }
    files.iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
    let Ok((state, shards)) = restart(&dir) else { return };
    let (again, same_shards) = restart(&dir).expect("only what is not needed is gone");
    assert_eq!(digest(&again, &same_shards), digest(&state, &shards));
    exercise(shards);
}

/// The file `log`, or a shard's.
pub(super) fn file_of(bytes: &[u8], then: &[Record]) -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes(), bytes, &records(then)].concat()
}

fn records(records: &[Record]) -> Vec<u8> {
    records.iter().flat_map(|it| header(it, Payload::EMPTY, None).unwrap()).collect()
}
