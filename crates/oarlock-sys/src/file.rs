//! Large files, and the room for them.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::FallocateFlags;

/// What an ordinary user may still write on a path's file system.
pub fn free_bytes(path: &Path) -> io::Result<u64> {
    let status = rustix::fs::statvfs(path)?;
    // Some file systems count no blocks.
    Ok(if status.f_blocks == 0 {
        u64::MAX
    } else {
        status.f_bavail.saturating_mul(status.f_frsize)
    })
}

/// Makes a file this long, and takes the disk's room for it without writing.
pub fn allocate(file: &File, bytes: u64) -> io::Result<()> {
    Ok(rustix::fs::fallocate(file, FallocateFlags::empty(), 0, bytes)?)
}

/// Begins to write a file's cached pages, and frees those that have been written. Later writes then
/// reuse that memory, and push nothing else out of the cache.
#[cfg_attr(target_os = "macos", expect(unused_variables))]
pub fn uncache(file: &File) {
    return_on_linux!(_ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed));
}
