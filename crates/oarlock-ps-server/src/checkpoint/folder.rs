//! Checkpoints in a folder, which servers may share.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use oarlock_base::{Result, errors};
use oarlock_ps_proto::{Part, name};
use oarlock_sys::machine;

use crate::data_dir::{TempFile, sync_folder};

const UNFINISHED: &str = ".unfinished-";

/// Some file systems don't show one host's locks to another. So another host's unfinished file must
/// also have been left alone for this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(15 * 60);

pub(super) struct Folder(PathBuf);

impl Folder {
    pub fn open(path: PathBuf) -> Folder {
        let folder = Folder(path);
        folder.remove_abandoned();
        folder
    }

    pub fn path(&self, part: &Part) -> Result<PathBuf> {
        Ok(self.folder_of(&part.checkpoint)?.join(part.file_name()))
    }

    pub fn list(&self) -> Result<Vec<Part>> {
        let mut parts = Vec::new();
        for checkpoint in names_in(&self.0)? {
            if let Ok(folder) = self.folder_of(&checkpoint) {
                parts.extend(
                    names_in(&folder)?.iter().filter_map(|it| Part::parse(&checkpoint, it)),
                );
            }
        }
        Ok(parts)
    }

    /// The file gets its name only once it is whole and synced.
    pub fn write(&self, part: &Part, fill: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        let (root, path) = (self.0.as_path(), self.path(part)?);
        let folder = path.parent().unwrap_or(root);
        let attempt = || {
            fs::create_dir_all(root)?;
            self.remove_abandoned();
            let (file, unfinished) = self.create_unfinished()?;
            let _cleanup = TempFile::new(unfinished.clone());
            fill(&file)?;
            file.sync_data()?;
            move_into_folder(&unfinished, folder, &path)?;
            [Some(folder), Some(root), root.parent()]
                .into_iter()
                .flatten()
                .try_for_each(sync_folder)
        };
        attempt().map_err(|cause| {
            errors::system(format!(
                "it could not write {}: {cause}. Make room on that disk, and save again. The \
                 earlier checkpoints are unchanged",
                path.display()
            ))
        })
    }

    /// Deletes a checkpoint's parts, of the saves whose ids pass the test.
    pub fn delete(&self, checkpoint: &str, is_doomed: impl Fn(u64) -> bool) -> Result<()> {
        let folder = self.folder_of(checkpoint)?;
        for file_name in names_in(&folder)? {
            if Part::parse(checkpoint, &file_name).is_some_and(|part| is_doomed(part.id)) {
                let path = folder.join(file_name);
                // Another server may share this directory, and have been first.
                if let Err(cause) = fs::remove_file(&path)
                    && cause.kind() != io::ErrorKind::NotFound
                {
                    return Err(errors::could_not(format!("delete {}", path.display()))(cause));
                }
            }
        }
        // The folder stays if it holds anything else.
        let _ = fs::remove_dir(folder);
        Ok(())
    }

    /// Deletes the unfinished files of saves that were killed. A live save holds its file's lock.
    fn remove_abandoned(&self) {
        let (names, of_this_host) = (names_in(&self.0).unwrap_or_default(), unfinished_prefix());
        for name in names.iter().filter(|name| name.starts_with(UNFINISHED)) {
            let path = self.0.join(name);
            let Ok(file) = File::options().write(true).open(&path) else { continue };
            let idle = file.metadata().and_then(|it| it.modified()).map(|it| it.elapsed());
            let is_old = matches!(idle, Ok(Ok(idle)) if idle > ABANDONED_AFTER);
            let is_abandoned = match file.try_lock() {
                Ok(()) => is_old || name.starts_with(&of_this_host),
                Err(TryLockError::WouldBlock) => false,
                Err(TryLockError::Error(_)) => is_old,
            };
            if is_abandoned {
                let _ = fs::remove_file(path);
            }
        }
    }

    /// A new file, locked if its file system has locks.
    fn create_unfinished(&self) -> io::Result<(File, PathBuf)> {
        loop {
            let id = u64::from_le_bytes(oarlock_sys::random()?);
            let path = self.0.join(format!("{}{id:016x}", unfinished_prefix()));
            let file = File::create_new(&path)?;
            // Until it was locked, another save could take it for abandoned.
            if !matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && path.try_exists()? {
                return Ok((file, path));
            }
        }
    }

    fn folder_of(&self, checkpoint: &str) -> Result<PathBuf> {
        name::check("checkpoint", checkpoint).map(|()| self.0.join(checkpoint))
    }
}

/// A server that deletes a save removes the folder if it is empty, so this may have to make it again.
fn move_into_folder(from: &Path, folder: &Path, to: &Path) -> io::Result<()> {
    let attempt = || fs::create_dir_all(folder).and_then(|()| fs::rename(from, to));
    attempt().or_else(|_| attempt()).or_else(|_| attempt())
}

fn unfinished_prefix() -> String {
    format!("{UNFINISHED}{:08x}-", crc32fast::hash(machine::hostname().as_bytes()))
}

fn names_in(folder: &Path) -> Result<Vec<String>> {
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().display().to_string());
    match fs::read_dir(folder).and_then(|entries| entries.map(name).collect()) {
        Err(cause)
            if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) =>
        {
            Ok(Vec::new())
        }
        outcome => outcome.map_err(errors::could_not(format!("list {}", folder.display()))),
    }
}
