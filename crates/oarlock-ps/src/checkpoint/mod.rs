//! Checkpoints. Each server writes its *part* as one safetensors file: see `docs/formats.md`.
//!
//! A save is whole once all its parts exist, in whichever folders. Their names hold the save's id,
//! so a new save of a name stands beside the old one until it is whole.

#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod layout;
mod reader;
mod writer;

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

pub(crate) use layout::{Contents, META_BYTES_MAX};
pub(crate) use reader::Reader;
pub(crate) use writer::write;

use crate::state::SERVERS_MAX;
use crate::{Result, error, name};

const EXTENSION: &str = "safetensors";

/// Names a file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Part {
    /// A later save has a greater one.
    pub(crate) id: u64,
    pub(crate) checkpoint: String,
    pub(crate) count: usize,
    pub(crate) index: usize,
}

impl Part {
    pub(crate) fn file_name(&self) -> String {
        format!("{:016x}-{}-of-{}.{EXTENSION}", self.id, self.index, self.count)
    }

    fn path(&self, shelf: &Path) -> Result<PathBuf> {
        Ok(folder_of(shelf, &self.checkpoint)?.join(self.file_name()))
    }

    fn parse(checkpoint: &str, file_name: &str) -> Option<Part> {
        let (id, rest) = file_name.strip_suffix(EXTENSION)?.strip_suffix('.')?.split_once('-')?;
        let (index, count) = rest.split_once("-of-")?;
        let (id, checkpoint) = (u64::from_str_radix(id, 16).ok()?, checkpoint.into());
        let part = Part { id, checkpoint, count: count.parse().ok()?, index: index.parse().ok()? };
        let is_sound = part.index < part.count && part.count <= SERVERS_MAX;
        (is_sound && part.file_name() == file_name).then_some(part)
    }
}

/// The parts in a `shelf`, the folder of a server's checkpoints.
pub(crate) fn list(shelf: &Path) -> Result<Vec<Part>> {
    let mut parts = Vec::new();
    for checkpoint in names_in(shelf)? {
        if let Ok(folder) = folder_of(shelf, &checkpoint) {
            parts.extend(names_in(&folder)?.iter().filter_map(|it| Part::parse(&checkpoint, it)));
        }
    }
    Ok(parts)
}

/// Deletes the parts of a checkpoint whose ids are `doomed`.
pub(crate) fn delete(shelf: &Path, checkpoint: &str, doomed: impl Fn(u64) -> bool) -> Result<()> {
    let folder = folder_of(shelf, checkpoint)?;
    for file_name in names_in(&folder)? {
        if Part::parse(checkpoint, &file_name).is_some_and(|part| doomed(part.id)) {
            let path = folder.join(file_name);
            match fs::remove_file(&path) {
                // Servers may share a shelf.
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                outcome => outcome.map_err(error::to(format!("delete {}", path.display())))?,
            }
        }
    }
    // It stays if it holds anything else.
    let _ = fs::remove_dir(folder);
    Ok(())
}

fn folder_of(shelf: &Path, checkpoint: &str) -> Result<PathBuf> {
    name::check("checkpoint", checkpoint).map(|()| shelf.join(checkpoint))
}

fn names_in(folder: &Path) -> Result<Vec<String>> {
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().display().to_string());
    match fs::read_dir(folder).and_then(|entries| entries.map(name).collect()) {
        Err(cause)
            if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) =>
        {
            Ok(Vec::new())
        }
        outcome => outcome.map_err(error::to(format!("list {}", folder.display()))),
    }
}
