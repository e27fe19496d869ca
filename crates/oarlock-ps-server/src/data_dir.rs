//! A server's data directory, which it locks against other servers, and replacing a file there so
//! that a crash leaves the old one or the new one.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, process, thread};

use oarlock_base::{Result, errors};
use oarlock_sys::machine;

/// A server that was killed holds its lock until the system has freed its memory.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct DataDir {
    path: PathBuf,
    _lock: File,
}

impl DataDir {
    /// Makes the folder if there is none.
    pub fn take(path: &Path) -> Result<DataDir> {
        let shown = path.display();
        let unusable = errors::could_not(format!("use the folder {shown}"));
        fs::create_dir_all(path).map_err(&unusable)?;
        let lock_path = path.join("lock");
        let mut lock =
            File::options().append(true).create(true).open(&lock_path).map_err(&unusable)?;
        let deadline = Instant::now() + LOCK_TIMEOUT;
        loop {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(cause)) => return Err(unusable(cause)),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    thread::sleep(Duration::from_millis(10))
                }
                Err(TryLockError::WouldBlock) => {
                    let holder = fs::read_to_string(lock_path).unwrap_or_default();
                    return Err(errors::system(format!(
                        "another server ({holder:.200}) is using the folder {shown}: stop it, or \
                         give this one a folder of its own"
                    )));
                }
            }
        }
        // A failed write is ignored: the disk may be full, and only the error above needs this.
        let holder = format!("host {}, pid {}", machine::hostname(), process::id());
        let _ = lock.set_len(0).and_then(|()| lock.write_all(holder.as_bytes()));
        let dir = DataDir { path: path.into(), _lock: lock };
        let _ = fs::remove_file(dir.new_log());
        Ok(dir)
    }

    pub fn log(&self) -> PathBuf {
        self.path.join("log")
    }

    pub fn new_log(&self) -> PathBuf {
        self.path.join("log.new")
    }

    pub fn sync(&self) -> io::Result<()> {
        sync_folder(&self.path)
    }
}

/// A file that is deleted unless it is renamed.
pub(crate) struct TempFile(Option<PathBuf>);

impl TempFile {
    pub fn new(path: PathBuf) -> TempFile {
        TempFile(Some(path))
    }

    pub fn rename(mut self, to: &Path) -> io::Result<()> {
        self.0.iter().try_for_each(|path| fs::rename(path, to))?;
        self.0 = None;
        Ok(())
    }
}

impl Drop for TempFile {
    fn drop(&mut self) {
        self.0.iter().for_each(|path| _ = fs::remove_file(path));
    }
}

/// Makes a directory's entries survive a loss of power, if its file system can.
pub(crate) fn sync_folder(path: &Path) -> io::Result<()> {
    match File::open(path)?.sync_all() {
        Err(cause)
            if matches!(cause.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) =>
        {
            Ok(())
        }
        outcome => outcome,
    }
}
