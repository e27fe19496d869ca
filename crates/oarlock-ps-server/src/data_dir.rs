//! A server's data directory, which it locks against other servers, and replacing a file there so
//! that a crash leaves the old one or the new one.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, process, thread};

use oarlock_base::{Result, errors};
use oarlock_sys::machine;
use oarlock_table::SHARDS;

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
        dir.new_shards().into_iter().chain([dir.new_log()]).for_each(|it| _ = fs::remove_file(it));
        Ok(dir)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn segment(&self, number: u64) -> PathBuf {
        self.path.join(if number == 0 { "log".into() } else { format!("log-{number:010}") })
    }

    /// The numbers of the segments after the first, in order.
    pub fn segments(&self) -> io::Result<Vec<u64>> {
        let mut numbers = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let path = entry?.path();
            let number =
                path.file_name().and_then(|it| it.to_str()?.strip_prefix("log-")?.parse().ok());
            numbers.extend(number.filter(|&it| it < 1 << 62 && self.segment(it) == path));
        }
        numbers.sort_unstable();
        Ok(numbers)
    }

    pub fn shards(&self) -> [PathBuf; SHARDS] {
        std::array::from_fn(|index| self.path.join(format!("shard-{index:02}")))
    }

    pub fn new_log(&self) -> PathBuf {
        self.path.join("log.new")
    }

    pub fn new_shards(&self) -> [PathBuf; SHARDS] {
        self.shards().map(|path| path.with_extension("new"))
    }

    pub fn reserve(&self) -> PathBuf {
        self.path.join("reserve")
    }

    /// A position up to which the log has been on disk. No power loss explains a gap before it.
    pub fn synced(&self) -> u64 {
        let bytes = fs::read(self.path.join("synced")).unwrap_or_default();
        bytes.try_into().map_or(0, u64::from_le_bytes)
    }

    /// It is not synced itself, and a failure is ignored, since an older position is true as well.
    pub fn note_synced(&self, position: u64) {
        let file =
            File::options().write(true).create(true).truncate(false).open(self.path.join("synced"));
        let _ = file.and_then(|mut file| file.write_all(&position.to_le_bytes()));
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
