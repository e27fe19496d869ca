//! Writing a part's bytes.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use oarlock_ps_proto::{Contents, Part, State, TableShare};
use oarlock_table::{Section, Table};

use super::layout::Layout;

/// Gets the bytes written and the total, and may cancel by failing.
type OnProgress<'a> = &'a mut dyn FnMut(u64, u64) -> io::Result<()>;

pub(crate) fn fill(
    file: &File,
    state: &State,
    part: &Part,
    meta: &[u8],
    on_progress: OnProgress,
) -> io::Result<()> {
    let share = |(name, table): (&String, &Table)| {
        let [candidates, rows] = Section::ALL.map(|section| table.count_live(section) as u64);
        (name.clone(), TableShare { header: table.header.clone(), rows, candidates })
    };
    let tables = state.tables.iter().map(share).collect();
    let contents =
        Contents { index: part.index, count: part.count, meta_bytes: meta.len(), tables };
    let mut layout = Layout::new(&contents);
    let header = layout.header(&contents);
    let write_at = |bytes: &[u8], offset| file.write_all_at(bytes, header.len() as u64 + offset);
    file.write_all_at(&header, 0)?;

    let (mut checksums, mut done_bytes) =
        (vec![crc32fast::hash(&header), crc32fast::hash(meta)], 0);
    for run in &mut layout.runs {
        for mut chunk in state.tables[&run.table].chunks(run.section) {
            done_bytes += chunk.bytes() as u64;
            run.transfer(&mut chunk, |bytes, offset| write_at(bytes, offset))?;
            on_progress(done_bytes, layout.len)?;
        }
        checksums.extend(run.checksums());
    }
    write_at(bytemuck::cast_slice(&checksums), layout.checksums_offset)?;
    write_at(meta, layout.meta_offset)
}
