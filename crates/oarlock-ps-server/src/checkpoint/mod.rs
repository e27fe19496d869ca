//! Checkpoints. Each server writes its *part* as one safetensors file: see `docs/formats.md`.
//!
//! A save is whole once all its parts exist, in whichever places. Their names hold the save's id,
//! so a new save of a name stands beside the old one until it is whole.

mod folder;
pub(crate) mod layout;
pub(crate) mod reader;
mod s3;
pub(crate) mod writer;

use std::fs::{self, File};
use std::{env, io};

use oarlock_base::{Result, errors};
use oarlock_ps_proto::Part;

use self::folder::Folder;
use self::reader::Reader;
use self::s3::S3;
use crate::checkpoint_place::CheckpointPlace;
use crate::options::Options;

/// Where a server keeps its checkpoints. Threads and servers may use it at the same time.
///
/// Any call may wait for the network, so hold no lock that training needs.
pub(crate) struct Checkpoints(Storage);

enum Storage {
    Folder(Folder),
    S3(S3),
}

impl Checkpoints {
    /// `None` if the server has no place for them.
    pub fn new(options: &Options) -> Result<Option<Checkpoints>> {
        let storage = match (&options.checkpoints, &options.dir) {
            (Some(CheckpointPlace::S3 { bucket, prefix }), dir) => {
                let spool = dir.clone().unwrap_or_else(env::temp_dir);
                Storage::S3(S3::connect(bucket, prefix, spool)?)
            }
            (Some(CheckpointPlace::Folder(path)), _) => {
                let attempt = format!("keep checkpoints in {}", path.display());
                fs::create_dir_all(path).map_err(errors::could_not(attempt))?;
                Storage::Folder(Folder::open(path.clone()))
            }
            (None, Some(dir)) => Storage::Folder(Folder::open(dir.join("checkpoints"))),
            (None, None) => return Ok(None),
        };
        Ok(Some(Checkpoints(storage)))
    }

    pub fn list(&self) -> Result<Vec<Part>> {
        match &self.0 {
            Storage::Folder(folder) => folder.list(),
            Storage::S3(s3) => s3.list(),
        }
    }

    pub fn open(&self, part: &Part) -> Result<Reader> {
        match &self.0 {
            Storage::Folder(folder) => Reader::open(folder.path(part)?, part),
            Storage::S3(s3) => {
                let (mut object, address) = s3.open(part)?;
                let len = object.len;
                Reader::new(
                    Box::new(move |into, at| object.read_exact_at(into, at)),
                    len,
                    address,
                    part,
                )
            }
        }
    }

    /// `fill` gets an empty file. The part appears only once it is whole and durable.
    pub fn write(&self, part: &Part, fill: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        match &self.0 {
            Storage::Folder(folder) => folder.write(part, fill),
            Storage::S3(s3) => s3.write(part, fill),
        }
    }

    /// Deletes a checkpoint's parts, of the saves whose ids pass the test.
    pub fn delete(&self, checkpoint: &str, is_doomed: impl Fn(u64) -> bool) -> Result<()> {
        match &self.0 {
            Storage::Folder(folder) => folder.delete(checkpoint, is_doomed),
            Storage::S3(s3) => s3.delete(checkpoint, is_doomed),
        }
    }

    /// Makes the transfers that are under way fail soon, so that the server can stop.
    pub fn stop(&self) {
        if let Storage::S3(s3) = &self.0 {
            s3.stop();
        }
    }
}
