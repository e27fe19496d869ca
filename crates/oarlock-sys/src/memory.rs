//! Memory that processes share.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::Span;

/// What every mapped offset is a multiple of: the largest page size of any platform.
pub const MAP_ALIGN: usize = 64 << 10;

/// So large that no offset need ever be used twice. Only the pages in use take memory.
const FILE_BYTES: u64 = 1 << 60;

/// The size of a page: a power of two.
#[inline]
pub fn page_bytes() -> usize {
    rustix::param::page_size()
}

/// A sparse file in memory. It has no name, so it ends with the last process that holds it.
#[derive(Debug)]
pub struct SharedFile {
    descriptor: OwnedFd,
    len: u64,
}

impl SharedFile {
    /// A new file, all zeros.
    pub fn create() -> io::Result<SharedFile> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let descriptor = fs::memfd_create("oarlock", flags)?;
        // Going past `ulimit -f` would raise a signal.
        let len = getrlimit(Resource::Fsize).current.map_or(FILE_BYTES, |max| max.min(FILE_BYTES));
        fs::ftruncate(&descriptor, len)?;
        // A file that can't shrink can't raise SIGBUS. Some sandboxes have no seals.
        let _ = fs::fcntl_add_seals(&descriptor, SealFlags::SHRINK);
        Ok(SharedFile { descriptor, len })
    }

    pub(crate) fn adopt(descriptor: OwnedFd) -> io::Result<SharedFile> {
        let len = fs::fstat(&descriptor)?.st_size as u64;
        Ok(SharedFile { descriptor, len })
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }

    /// Maps `len` bytes from `offset`, a multiple of [`MAP_ALIGN`].
    pub fn map(&self, offset: u64, len: usize) -> io::Result<Mapping> {
        if offset.checked_add(len as u64).is_none_or(|end| end > self.len) {
            return Err(io::Error::other("the limit on file size is too low: raise `ulimit -f`"));
        }
        MmapOptions::new().offset(offset).len(len).map_raw(&self.descriptor).map(Mapping)
    }

    /// Gives a range's memory back to the system. It then reads as zeros.
    pub fn release(&self, offset: u64, len: usize) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // If this fails, the memory goes back when the job ends.
        let _ = fs::fallocate(&self.descriptor, flags, offset, len as u64);
    }
}

/// A part of a [`SharedFile`] in this process's address space.
#[derive(Debug)]
pub struct Mapping(MmapRaw);

impl Mapping {
    /// The mapped bytes.
    ///
    /// # Safety
    /// The span must not be used after the mapping is dropped, and the processes must take turns
    /// with any bytes that are written.
    #[inline]
    pub unsafe fn span(&self) -> Span {
        // SAFETY: the caller's promise.
        unsafe { Span::new(self.0.as_mut_ptr(), self.0.len()) }
    }

    /// Gives the pages that hold `len` bytes from `offset`, which begins a page, private copies.
    /// Whatever other processes do to the file then has no effect on them.
    pub fn make_private(&self, offset: usize, len: usize) -> io::Result<()> {
        assert!(
            offset.is_multiple_of(page_bytes())
                && offset <= self.0.len()
                && len <= self.0.len() - offset
        );
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
        let mut saved = Vec::new();
        // A piece at a time, so that the saved bytes take little memory.
        for start in (offset..offset + len).step_by(16 * MAP_ALIGN) {
            // SAFETY: the span is used at once.
            let piece =
                unsafe { self.span() }.slice(start, (offset + len - start).min(16 * MAP_ALIGN));
            saved.resize(piece.len(), 0);
            piece.read(&mut saved);
            // SAFETY: the pages are this mapping's, and get their contents back.
            unsafe { mm::mmap_anonymous(piece.as_ptr().cast(), piece.len(), access, flags) }?;
            piece.write(&saved);
        }
        Ok(())
    }

    /// The `N` words from `offset` on.
    #[inline]
    #[track_caller]
    pub fn words<const N: usize>(&self, offset: usize) -> &[AtomicU64; N] {
        assert!(
            offset.is_multiple_of(8) && offset <= self.0.len() && 8 * N <= self.0.len() - offset
        );
        // SAFETY: they are aligned and mapped for as long as `self`, and any bits are an atomic.
        unsafe { &*self.0.as_ptr().add(offset).cast() }
    }

    /// The 32-bit word at `offset`.
    #[inline]
    #[track_caller]
    pub fn half_word(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4) && offset < self.0.len() && 4 <= self.0.len() - offset);
        // SAFETY: as in `words`.
        unsafe { &*self.0.as_ptr().add(offset).cast() }
    }
}
