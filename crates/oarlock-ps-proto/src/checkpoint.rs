//! The names and the metadata of a checkpoint's files, which clients and servers exchange.

use std::collections::BTreeMap;

use oarlock_table::Header;
use serde::{Deserialize, Serialize};

/// The most servers that can share tables.
pub const SERVERS_MAX: usize = 1024;
pub const META_BYTES_MAX: usize = 64 << 20;
const EXTENSION: &str = "safetensors";

/// Identifies one server's file of one save.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Part {
    /// The save's id. A later save has a greater one.
    pub id: u64,
    pub checkpoint: String,
    pub count: usize,
    pub index: usize,
}

impl Part {
    pub fn file_name(&self) -> String {
        format!("{:016x}-{}-of-{}.{EXTENSION}", self.id, self.index, self.count)
    }

    pub fn parse(checkpoint: &str, file_name: &str) -> Option<Part> {
        let (id, rest) = file_name.strip_suffix(EXTENSION)?.strip_suffix('.')?.split_once('-')?;
        let (index, count) = rest.split_once("-of-")?;
        let (id, checkpoint) = (u64::from_str_radix(id, 16).ok()?, checkpoint.into());
        let part = Part { id, checkpoint, count: count.parse().ok()?, index: index.parse().ok()? };
        let is_sound = part.index < part.count && part.count <= SERVERS_MAX;
        (is_sound && part.file_name() == file_name).then_some(part)
    }
}

/// A part's metadata.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contents {
    pub index: usize,
    pub count: usize,
    pub meta_bytes: usize,
    pub tables: BTreeMap<String, TableShare>,
}

/// A part's share of a table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableShare {
    pub header: Header,
    pub rows: u64,
    pub candidates: u64,
}
