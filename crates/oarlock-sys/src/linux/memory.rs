//! Files in memory that never have a name, and whose pages can be given back.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};

use crate::memory::allowed_len;

/// So large that no offset need ever be used twice. Only the pages in use take memory.
const FILE_BYTES: u64 = 1 << 60;

pub(crate) fn create() -> io::Result<OwnedFd> {
    let file = fs::memfd_create("oarlock", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, allowed_len(FILE_BYTES))?;
    // A file that can't shrink can't raise SIGBUS. Some sandboxes have no seals.
    let _ = fs::fcntl_add_seals(&file, SealFlags::SHRINK);
    Ok(file)
}

pub(crate) fn punch_hole(file: BorrowedFd, offset: u64, len: usize) {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    // If this fails, the memory goes back when the job ends.
    let _ = fs::fallocate(file, flags, offset, len as u64);
}
