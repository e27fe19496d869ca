//! Memory that processes share, and how much this one may use.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use memmap2::{MmapOptions, MmapRaw};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use rustix::shm::{self, Mode, OFlags};

pub use crate::allowance::{Allowance, allowed};
#[cfg(target_os = "linux")]
use crate::linux;
use crate::mapping::Mapping;
use crate::pages::MAP_ALIGN;
use crate::random::random;
use crate::{darwin, limits, machine};

/// So large that no offset need ever be used twice. Only the pages in use take memory.
const ENDLESS_BYTES: u64 = 1 << 60;

/// A file whose ranges are used again is this many times the machine's memory. Only the pages in
/// use take any, but macOS's tables for paging a file out grow with its size.
const FILE_PER_MEMORY: u64 = 16;

/// A sparse file in memory. It has no name, so it ends with the last process that holds it.
#[derive(Debug)]
pub struct SharedFile {
    /// `None` for [`private`](Self::private) memory.
    descriptor: Option<OwnedFd>,
    len: u64,
}

impl SharedFile {
    /// A new file, all zeros.
    pub fn create() -> io::Result<SharedFile> {
        return_on_linux!(SharedFile::adopt(linux::memory::create(|has_holes| {
            allowed_len(if has_holes { ENDLESS_BYTES } else { bounded_len() })
        })?));
        let name = name_of(&random()?);
        let object = SharedFile::create_named(&name)?;
        shm::unlink(name)?;
        SharedFile::size(object)
    }

    /// Stands in for a file in a process that shares no memory, so neither `ulimit -f` nor a
    /// sandbox can refuse it. Each mapping is new memory, which only forked children share.
    pub fn private() -> SharedFile {
        SharedFile { descriptor: None, len: ENDLESS_BYTES }
    }

    /// What a sandbox must allow for a file to be made.
    pub fn made_by() -> &'static str {
        return_on_linux!("memfd_create");
        "shm_open"
    }

    /// An object with no size yet, which only this user can open.
    pub(crate) fn create_named(name: &str) -> io::Result<OwnedFd> {
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR;
        Ok(darwin::shm_open(name, flags, Mode::RUSR | Mode::WUSR)?)
    }

    pub(crate) fn size(object: OwnedFd) -> io::Result<SharedFile> {
        darwin::ftruncate(&object, allowed_len(bounded_len()))?;
        SharedFile::adopt(object)
    }

    pub(crate) fn adopt(descriptor: OwnedFd) -> io::Result<SharedFile> {
        let len = rustix::fs::fstat(&descriptor)?.st_size as u64;
        Ok(SharedFile { descriptor: Some(descriptor), len })
    }

    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.descriptor.as_ref().map(AsFd::as_fd)
    }

    /// Maps `len` bytes from `offset`, a multiple of [`MAP_ALIGN`].
    pub fn map(&self, offset: u64, len: usize) -> io::Result<Mapping> {
        if offset.checked_add(len as u64).is_none_or(|end| end > self.len) {
            return Err(io::Error::other(format!(
                "the host's shared memory ends at {} bytes: raise `ulimit -f`, or hold fewer \
                 groups and buffers from `empty`",
                self.len
            )));
        }
        let mapping = match self.descriptor() {
            Some(file) => MmapOptions::new().offset(offset).len(len).map_raw(&file),
            None => map_anonymous(len),
        };
        mapping.map(Mapping).map_err(limits::explain)
    }

    /// Where the file ends.
    pub fn end(&self) -> u64 {
        self.len
    }

    /// Whether the file is so large, and [`release`](Self::release) so reliable, that no range need
    /// be used twice. All processes that hold the file get the same answer.
    pub fn is_endless(&self) -> bool {
        self.len == ENDLESS_BYTES
    }

    /// Offers the system the memory of a range that will never be used again.
    pub fn release(&self, offset: u64, len: usize) {
        return_on_linux!(self.clear(offset, len));
        if let Ok(pages) = self.map(offset, len) {
            darwin::discard(&pages);
        }
    }

    /// Gives back the memory of a range that may be used again, where the system can do that.
    #[cfg_attr(target_os = "macos", expect(unused_variables))]
    pub fn clear(&self, offset: u64, len: usize) {
        return_on_linux!(if let Some(file) = self.descriptor() {
            // If this fails, the memory goes back when the job ends.
            let _ = linux::memory::punch_hole(file, offset, len);
        });
    }
}

/// New memory that forked children share, as they do a file's.
fn map_anonymous(len: usize) -> io::Result<MmapRaw> {
    // memmap2 makes only private ones.
    let mapping = MmapRaw::from(MmapOptions::new().len(len.max(1)).map_anon()?);
    let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
    // SAFETY: the pages are this mapping's, which nothing uses yet.
    unsafe { mm::mmap_anonymous(mapping.as_mut_ptr().cast(), mapping.len(), access, flags) }?;
    Ok(mapping)
}

/// The length of a file whose pages can't be given back.
fn bounded_len() -> u64 {
    FILE_PER_MEMORY * machine::memory_bytes() as u64
}

/// Going past `ulimit -f` would raise a signal.
fn allowed_len(wanted: u64) -> u64 {
    let len = getrlimit(Resource::Fsize).current.map_or(wanted, |max| max.min(wanted));
    len - len % MAP_ALIGN as u64
}

/// The name of a shared memory object. It is as long as macOS allows.
pub(crate) fn name_of(secret: &[u8; 32]) -> String {
    secret[..11].iter().fold("/oarlock-".into(), |name, byte| format!("{name}{byte:02x}"))
}
