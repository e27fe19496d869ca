//! Parts whose headers say anything, mostly under checksums that are right.

use std::fs;
use std::path::Path;

use oarlock_base::Result;
use oarlock_ps_proto::{Contents, Part, Record, State};
use oarlock_table::Payload;
use serde::Deserialize;

use super::input::{Corruption, apply, digest, exercise};
use crate::checkpoint::layout::Layout;
use crate::checkpoint::reader::Reader;
use crate::shards::Shards;

/// A file that should be longer ends here.
const DATA_BYTES_MAX: u64 = 1 << 20;

/// A part.
#[derive(Deserialize)]
pub struct FuzzedPart {
    contents: Contents,
    /// What the header's tensors are made for, if not for the contents.
    other_contents: Option<Contents>,
    /// Repeated, as the data.
    words: Vec<u64>,
    /// Before its checksum is taken.
    header_corruption: Corruption,
    file_corruption: Corruption,
}

/// Writes the part to a directory, and reads it into tables as a load does.
pub fn load(fuzzed: FuzzedPart, root: &Path) {
    let Contents { index, count, .. } = fuzzed.contents;
    let part = Part { id: 1, checkpoint: "a".into(), count, index };
    let path = root.join("part");
    fs::create_dir_all(root).unwrap();
    fs::write(&path, fuzzed.bytes()).unwrap();
    read(&path, &part).into_iter().for_each(exercise);
}

fn read(path: &Path, part: &Part) -> Result<Shards> {
    let mut reader = Reader::open(path.into(), part)?;
    let (mut state, shards) = (State::default(), Shards::default());
    let tables = reader.contents.tables.iter().map(|(name, it)| (name.clone(), it.header.clone()));
    let mut next =
        Some((Record::Load { tables: tables.collect(), drops_others: true }, Payload::default()));
    while let Some((record, payload)) = next {
        let ops = apply(&mut state, record, payload, 0).expect("the reader gives only what fits");
        shards.enqueue(ops, |_| true);
        shards.drain().expect("there is memory");
        next = reader
            .next(|_| true)?
            .map(|(table, section, it)| (Record::Restore { table, section }, it));
    }
    digest(&state, &shards);
    Ok(shards)
}

impl FuzzedPart {
    fn bytes(&self) -> Vec<u8> {
        // No layout can be made for a table whose rows have no bound.
        let mut laid_out = self.other_contents.as_ref().unwrap_or(&self.contents).clone();
        laid_out.tables.retain(|_, share| share.header.check().is_ok());
        let layout = Layout::new(&laid_out);
        let mut file = layout.header(&self.contents);
        self.header_corruption.apply(&mut file);

        let len = if layout.len <= DATA_BYTES_MAX { layout.len as usize } else { 8 };
        let pattern = [&self.words[..], &[1]].concat();
        let mut data =
            bytemuck::cast_slice::<_, u8>(&pattern).repeat(len.div_ceil(8 * pattern.len()));
        data.truncate(len);
        if len as u64 == layout.len {
            let sum = |offset: u64, len| crc32fast::hash(&data[offset as usize..][..len]);
            let mut sums =
                vec![crc32fast::hash(&file), sum(layout.meta_offset, laid_out.meta_bytes)];
            for run in &layout.runs {
                let rows = run.rows as usize;
                sums.extend(run.columns.iter().map(|it| sum(it.offset, rows * it.row_bytes)));
            }
            data[layout.checksums_offset as usize..layout.meta_offset as usize]
                .copy_from_slice(bytemuck::cast_slice(&sums));
        }
        file.extend(data);
        self.file_corruption.apply(&mut file);
        file
    }
}
