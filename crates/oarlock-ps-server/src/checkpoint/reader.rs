//! Reading a part.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use oarlock_base::{Error, Result, errors};
use oarlock_ps_proto::{Contents, META_BYTES_MAX, Part, TABLES_MAX, name};
use oarlock_table::{CHUNK_BYTES, Payload, Section};
use serde::Deserialize;

use super::layout::{FORMAT, Layout, VERSION};

const HEADER_BYTES_MAX: u64 = 32 << 20;

/// A part with a checked header and `meta`. A table's rows are checked after their last chunk.
pub(crate) struct Reader {
    pub(crate) contents: Contents,
    pub(crate) meta: Vec<u8>,
    source: Source,
    layout: Layout,
    data_offset: u64,
    checksums: Vec<u32>,
    run: usize,
    row: u64,
}

/// Fills a buffer with a part's bytes at an offset.
type ReadAt = Box<dyn FnMut(&mut [u8], u64) -> io::Result<()> + Send>;

struct Source {
    read_at: ReadAt,
    /// Its path or address, for messages.
    name: String,
}

#[derive(Deserialize)]
struct Header {
    #[serde(rename = "__metadata__")]
    metadata: BTreeMap<String, String>,
}

impl Reader {
    pub fn open(path: PathBuf, part: &Part) -> Result<Reader> {
        let unreadable = errors::could_not(format!("read {}", path.display()));
        let file = File::open(&path).map_err(&unreadable)?;
        let len = file.metadata().map_err(&unreadable)?.len();
        let read_at = Box::new(move |into: &mut [u8], offset| file.read_exact_at(into, offset));
        Reader::new(read_at, len, path.display().to_string(), part)
    }

    pub fn new(read_at: ReadAt, len: u64, name: String, part: &Part) -> Result<Reader> {
        let mut source = Source { read_at, name };
        let header = source.header(len)?;
        let contents = source.contents(&header, part)?;
        let (layout, data_offset) = (Layout::new(&contents), header.len() as u64);
        let expected = layout.len.saturating_add(data_offset);
        if len != expected {
            return Err(source.damage(format_args!("it has {len} bytes, not {expected}")));
        }
        let mut checksums = vec![0_u32; 2 + 4 * layout.runs.len()];
        let offset = data_offset + layout.checksums_offset;
        source.read(bytemuck::cast_slice_mut(&mut checksums), offset)?;
        let mut meta = vec![0; contents.meta_bytes];
        source.read(&mut meta, data_offset + layout.meta_offset)?;
        if checksums[..2] != [crc32fast::hash(&header), crc32fast::hash(&meta)] {
            return Err(source.damage("the checksum of its header or its meta is wrong"));
        }
        Ok(Reader { contents, meta, source, layout, data_offset, checksums, run: 0, row: 0 })
    }

    /// The next chunk of a table that `is_wanted`, with that table and its section.
    pub fn next(
        &mut self,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Option<(String, Section, Payload)>> {
        while let Some(run) = self.layout.runs.get_mut(self.run) {
            let row_bytes: usize = run.columns.iter().map(|column| column.row_bytes).sum();
            let rows = (run.rows - self.row).min((4 * CHUNK_BYTES / row_bytes) as u64) as usize;
            if !is_wanted(&run.table) {
                // It is neither read nor checked.
            } else if rows > 0 {
                let floats = vec![0.0; rows * (row_bytes - 16) / 4];
                let mut chunk = Payload { words: vec![0; 2 * rows], floats };
                run.transfer(&mut chunk, |into, at| self.source.read(into, self.data_offset + at))?;
                self.row += rows as u64;
                return Ok(Some((run.table.clone(), run.section, chunk)));
            } else if self.checksums[2 + 4 * self.run..][..4] != run.checksums() {
                let table = &run.table;
                return Err(self.source.damage(format_args!("a checksum of {table:?} is wrong")));
            }
            (self.run, self.row) = (self.run + 1, 0);
        }
        Ok(None)
    }
}

impl Source {
    /// The bytes before the data, in a file of `len` bytes.
    fn header(&mut self, len: u64) -> Result<Vec<u8>> {
        let mut header_bytes = [0; 8];
        self.read(&mut header_bytes[..len.min(8) as usize], 0)?;
        let header_bytes = u64::from_le_bytes(header_bytes);
        if header_bytes > HEADER_BYTES_MAX || 8 + header_bytes > len {
            return Err(self.damage(format_args!("its {len} bytes don't hold a whole header")));
        }
        let mut header = vec![0; 8 + header_bytes as usize];
        self.read(&mut header, 0).map(|()| header)
    }

    fn contents(&self, header: &[u8], part: &Part) -> Result<Contents> {
        let Header { metadata } =
            serde_json::from_slice(&header[8..]).map_err(|it| self.damage(it))?;
        let field = |name| metadata.get(name).map_or("", String::as_str);
        if field("format") != FORMAT {
            return Err(self.damage("it does not say that it is a checkpoint"));
        } else if !["1", VERSION].contains(&field("version")) {
            return Err(errors::system(format!(
                "{} has format version {:.20}, and this oarlock reads only 1 to {VERSION}: \
                 install the release that wrote it, or a later one",
                self.name,
                field("version")
            )));
        }
        let contents: Contents =
            serde_json::from_str(field("contents")).map_err(|it| self.damage(it))?;
        for (table, share) in &contents.tables {
            name::check("table", table).and(share.header.check()).map_err(|it| self.damage(it))?;
        }
        if contents.tables.len() > TABLES_MAX || contents.meta_bytes > META_BYTES_MAX {
            return Err(self.damage("it holds more than a server may"));
        } else if (contents.index, contents.count) != (part.index, part.count) {
            return Err(self.damage("it is another part than its name says"));
        }
        Ok(contents)
    }

    fn read(&mut self, into: &mut [u8], offset: u64) -> Result<()> {
        let unreadable = |cause| errors::could_not(format!("read {}", self.name))(cause);
        (self.read_at)(into, offset).map_err(unreadable)
    }

    fn damage(&self, why: impl Display) -> Error {
        errors::system(format!(
            "{} is damaged: {why}. Restore a copy of it, or load another checkpoint",
            self.name
        ))
    }
}
