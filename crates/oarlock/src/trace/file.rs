//! The file to which all ranks that can see it append.
//!
//! It is a JSON array that is never closed, which the format allows. So it can be read at any time.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write as _};
use std::os::unix::fs::FileExt as _;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use oarlock_sys::fork::Uninherited;

use crate::log;

/// How long a rank waits for the file's lock, whose holder may be frozen.
const LOCK_LIMIT: Duration = Duration::from_millis(200);

pub(super) struct TraceFile {
    path: PathBuf,
    /// `None` once a write has failed. A forked child must not keep a dead parent's lock.
    file: Option<Uninherited<File>>,
}

impl TraceFile {
    /// No rank may append until all have opened the file.
    pub(super) fn open(path: &Path) -> io::Result<TraceFile> {
        path.parent().map(fs::create_dir_all).transpose().map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => ErrorKind::NotADirectory.into(),
            _ => error,
        })?;
        let open = |is_new| File::options().read(true).append(true).create_new(is_new).open(path);
        let file = match open(true) {
            Ok(file) => append(&file, b"[\n").map(|()| file)?,
            Err(error) if error.kind() == ErrorKind::AlreadyExists => open(false)?,
            Err(error) => return Err(error),
        };
        Ok(TraceFile { path: path.into(), file: Some(Uninherited::new(file)) })
    }

    pub(super) fn append(&mut self, lines: &[u8]) {
        if let Some(file) = self.file.as_ref().filter(|_| !lines.is_empty())
            && let Err(cause) = append(file, lines)
        {
            self.file = None;
            log::warn(format_args!(
                "could not write the trace {}: {cause}. The job goes on, and this rank's track ends \
                 here. For a full trace, set OARLOCK_TRACE to a folder with more room",
                self.path.display()
            ));
        }
    }
}

fn append(mut file: &File, lines: &[u8]) -> io::Result<()> {
    // Appending is atomic on a local file system. On NFS it takes the lock.
    if !lock(file) {
        return file.write_all(lines);
    }
    let written = drop_torn_line(file).and_then(|()| file.write_all(lines));
    if written.is_err() {
        let _ = drop_torn_line(file);
    }
    written.and(file.unlock())
}

fn lock(file: &File) -> bool {
    let deadline = Instant::now() + LOCK_LIMIT;
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(1));
            }
            outcome => return outcome.is_ok(),
        }
    }
}

/// A full disk, or a rank that is killed as it writes, leaves half a line that would spoil the rest.
fn drop_torn_line(file: &File) -> io::Result<()> {
    let len = file.metadata()?.len();
    let (mut end, mut block) = (len, [0; 512]);
    while end > 0 {
        let start = end.saturating_sub(block.len() as u64);
        let block = &mut block[..(end - start) as usize];
        file.read_exact_at(block, start)?;
        let newline = block.iter().rposition(|&byte| byte == b'\n');
        end = start + newline.map_or(0, |at| at as u64 + 1);
        if newline.is_some() {
            break;
        }
    }
    if end < len { file.set_len(end) } else { Ok(()) }
}
