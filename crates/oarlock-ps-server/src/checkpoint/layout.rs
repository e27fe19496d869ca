//! Where each tensor of a part lies. Parts are larger than any buffer, so they are written and read
//! chunk by chunk, at these offsets.

use oarlock_ps_proto::Contents;
use oarlock_table::{Payload, Section};
use serde_json::{Value, json};

pub(crate) const FORMAT: &str = "oarlock-checkpoint";
pub(crate) const VERSION: &str = "2";

/// The rows of one section of a table.
pub(crate) struct Run {
    pub(crate) table: String,
    pub(crate) section: Section,
    pub(crate) rows: u64,
    /// The keys, the stamps, the values and the state.
    pub(crate) columns: [Column; 4],
}

#[derive(Default)]
pub(crate) struct Column {
    /// From the start of the data.
    pub(crate) offset: u64,
    pub(crate) row_bytes: usize,
    hasher: crc32fast::Hasher,
}

/// Offsets count from the start of the data.
pub(crate) struct Layout {
    pub(crate) runs: Vec<Run>,
    /// Of the header, of `meta`, and of the four columns of each run.
    pub(crate) checksums_offset: u64,
    pub(crate) meta_offset: u64,
    pub(crate) len: u64,
    tensors: serde_json::Map<String, Value>,
}

impl Layout {
    /// Wider types come first, so that all are aligned. Absurd counts make `len` `u64::MAX`.
    pub fn new(contents: &Contents) -> Layout {
        let mut runs = Vec::new();
        for (table, share) in &contents.tables {
            for (section, rows) in Section::ALL.into_iter().zip([share.candidates, share.rows]) {
                let (dim, state_width) = share.header.widths(section);
                let column = |row_bytes| Column { row_bytes, ..Column::default() };
                let columns = [8, 8, 4 * dim, 4 * state_width].map(column);
                runs.push(Run { table: table.clone(), section, rows, columns });
            }
        }
        let (mut tensors, mut len) = (serde_json::Map::new(), 0_u64);
        let mut add = |name: Option<String>, dtype: &str, shape: Value, bytes: u64| {
            let start = len;
            len = len.saturating_add(bytes);
            let tensor = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, len]});
            tensors.extend(name.map(|name| (name, tensor)));
            start
        };
        for (dtype, indexes) in [("U64", 0..2), ("F32", 2..4)] {
            for Run { table, section, rows, columns } in &mut runs {
                for index in indexes.clone() {
                    let row_bytes = columns[index].row_bytes as u64;
                    let is_matrix = index >= 2 && *section == Section::Rows;
                    let shape =
                        if is_matrix { json!([rows, row_bytes / 4]) } else { json!([rows]) };
                    let name = tensor_name(*section, index).map(|name| format!("{table}.{name}"));
                    columns[index].offset = add(name, dtype, shape, rows.saturating_mul(row_bytes));
                }
            }
        }
        let (checksums, meta_bytes) = (2 + 4 * runs.len() as u64, contents.meta_bytes as u64);
        let checksums_offset =
            add(Some("checksums".into()), "U32", json!([checksums]), 4 * checksums);
        let meta_offset = add(Some("meta".into()), "U8", json!([meta_bytes]), meta_bytes);
        Layout { runs, checksums_offset, meta_offset, len, tensors }
    }

    /// The bytes of the file before its data.
    pub fn header(&self, contents: &Contents) -> Vec<u8> {
        let mut header = self.tensors.clone();
        let contents = serde_json::to_string(contents).expect("contents are plain data");
        let metadata = json!({"format": FORMAT, "version": VERSION, "contents": contents});
        header.insert("__metadata__".into(), metadata);
        let mut header = Value::Object(header).to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        [&(header.len() as u64).to_le_bytes()[..], &header].concat()
    }
}

impl Run {
    /// Passes each column of the next chunk, and its offset, to what reads or writes it.
    pub fn transfer<E>(
        &mut self,
        chunk: &mut Payload,
        mut io: impl FnMut(&mut [u8], u64) -> Result<(), E>,
    ) -> Result<(), E> {
        let rows = chunk.words.len() / 2;
        let (keys, stamps) = bytemuck::cast_slice_mut(&mut chunk.words).split_at_mut(8 * rows);
        let floats = bytemuck::cast_slice_mut(&mut chunk.floats);
        let (values, state) = floats.split_at_mut(rows * self.columns[2].row_bytes);
        for (bytes, column) in [keys, stamps, values, state].into_iter().zip(&mut self.columns) {
            io(bytes, column.offset)?;
            column.hasher.update(bytes);
            column.offset += bytes.len() as u64;
        }
        Ok(())
    }

    pub fn checksums(&self) -> [u32; 4] {
        self.columns.each_ref().map(|column| column.hasher.clone().finalize())
    }
}

fn tensor_name(section: Section, column: usize) -> Option<&'static str> {
    let names: &[&str] = match section {
        Section::Candidates => &["candidate_keys", "candidate_stamps", "candidate_counts"],
        Section::Rows => &["keys", "stamps", "values", "state"],
    };
    names.get(column).copied()
}
