//! Writing a part's bytes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use oarlock_ps_proto::{Contents, Part, TableShare};
use oarlock_table::{Header, Section};

use super::layout::Layout;
use crate::snapshot::Snapshot;

/// `on_progress` gets the bytes written and the total, and may cancel by failing.
pub(crate) fn fill(
    file: &File,
    (tables, snapshot): (BTreeMap<String, Header>, Snapshot),
    part: &Part,
    meta: &[u8],
    on_progress: impl Fn(u64, u64) -> io::Result<()>,
) -> io::Result<()> {
    let share = |(name, header): (String, Header)| {
        let [candidates, rows] = Section::ALL.map(|section| snapshot.len(&name, section));
        (name, TableShare { header, rows, candidates })
    };
    let tables = tables.into_iter().map(share).collect();
    let contents =
        Contents { index: part.index, count: part.count, meta_bytes: meta.len(), tables };
    let mut layout = Layout::new(&contents);
    let header = layout.header(&contents);
    let write_at = |bytes: &[u8], offset| file.write_all_at(bytes, header.len() as u64 + offset);
    file.write_all_at(&header, 0)?;

    let mut done_bytes = 0;
    snapshot.write_to(file, |table, section, chunk| {
        let first = layout.runs.partition_point(|run| *run.table < *table);
        let run = layout.runs[first..].iter_mut().find(|run| run.section == section);
        run.expect("each table has both")
            .transfer(chunk, |bytes, offset| write_at(bytes, offset))?;
        done_bytes += chunk.bytes() as u64;
        on_progress(done_bytes, layout.len)
    })?;
    assert_eq!(done_bytes, layout.checksums_offset, "a snapshot gives as many rows as it counts");
    let mut checksums = vec![crc32fast::hash(&header), crc32fast::hash(meta)];
    checksums.extend(layout.runs.iter().flat_map(|run| run.checksums()));
    write_at(bytemuck::cast_slice(&checksums), layout.checksums_offset)?;
    write_at(meta, layout.meta_offset)
}
