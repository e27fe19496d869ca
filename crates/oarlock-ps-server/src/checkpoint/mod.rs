//! Checkpoints. Each server writes its *part* as one safetensors file: see `docs/formats.md`.
//!
//! A save is whole once all its parts exist, in whichever folders. Their names hold the save's id,
//! so a new save of a name stands beside the old one until it is whole.

mod folder;
pub(crate) mod layout;
pub(crate) mod reader;
pub(crate) mod writer;

use std::fs::File;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use oarlock_base::Result;
use oarlock_ps_proto::Part;

use self::folder::Folder;
use self::reader::Reader;
use crate::options::Options;

/// Where a server keeps its checkpoints. Threads and servers may use it at the same time.
pub(crate) struct Checkpoints {
    folder: Folder,
    is_stopping: AtomicBool,
}

impl Checkpoints {
    /// `None` if the server has no place for them.
    pub fn new(options: &Options) -> Result<Option<Checkpoints>> {
        let folder = options.dir.as_ref().map(|dir| Folder(dir.join("checkpoints")));
        Ok(folder.map(|folder| Checkpoints { folder, is_stopping: AtomicBool::new(false) }))
    }

    pub fn list(&self) -> Result<Vec<Part>> {
        self.folder.list()
    }

    pub fn open(&self, part: &Part) -> Result<Reader> {
        Reader::open(self.folder.path(part)?, part)
    }

    /// `fill` gets an empty file. The part appears only once it is whole and durable.
    pub fn write(&self, part: &Part, fill: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        self.folder.write(part, fill)
    }

    /// Deletes a checkpoint's parts, of the saves whose ids pass the test.
    pub fn delete(&self, checkpoint: &str, is_doomed: impl Fn(u64) -> bool) -> Result<()> {
        self.folder.delete(checkpoint, is_doomed)
    }

    /// Makes the transfers that are under way fail soon, so that the server can stop.
    pub fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
    }
}
