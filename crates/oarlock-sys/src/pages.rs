//! Page sizes, and private memory for large tables.

use std::io;
use std::ops::{Deref, DerefMut};

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};

/// Random reads of huge pages seldom miss the TLB.
pub const HUGE_PAGE_BYTES: usize = 2 << 20;

/// What every mapped offset is a multiple of: the largest page size of any platform.
pub const MAP_ALIGN: usize = 64 << 10;

/// The size of a page: a power of two.
#[inline]
pub fn page_bytes() -> usize {
    rustix::param::page_size()
}

/// Zeroed bytes that begin a page, and that take memory only once they are touched.
#[derive(Debug)]
pub struct Pages {
    mapping: MmapRaw,
    offset: usize,
    len: usize,
}

impl Pages {
    /// `is_huge` asks for huge pages, as many as fit whole.
    pub fn new(len: usize, is_huge: bool) -> io::Result<Pages> {
        let align = if is_huge && len >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { 1 };
        let map = |len| MmapOptions::new().len(len).map_anon().map(MmapRaw::from);
        let mut mapping = map(len)?;
        // Slack would count against `ulimit -d`, and newer kernels align a mapping by themselves.
        if !mapping.as_ptr().addr().is_multiple_of(align) {
            drop(mapping);
            mapping = map(len.checked_add(align).ok_or(io::ErrorKind::OutOfMemory)?)?;
        }
        let offset = mapping.as_ptr().addr().wrapping_neg() % align;
        #[cfg(target_os = "linux")]
        if align > 1 {
            // Without huge pages the memory still works, only more slowly.
            let _ = mapping.advise_range(memmap2::Advice::HugePage, offset, len);
        }
        Ok(Pages { mapping, offset, len })
    }

    /// Unlike the length of its slice, it may be asked while another thread writes.
    pub fn size_bytes(&self) -> usize {
        self.len
    }

    /// Gives the whole pages of a range back to the system.
    ///
    /// # Safety
    /// Nothing may use those bytes meanwhile, or rely on their contents afterwards.
    pub unsafe fn release(&self, offset: usize, len: usize) {
        let start = (self.offset + offset).next_multiple_of(page_bytes());
        let end = (self.offset + self.len.min(offset + len)) / page_bytes() * page_bytes();
        if start < end {
            // SAFETY: the range is within the mapping, and the caller promises the rest.
            let _ = unsafe {
                self.mapping.unchecked_advise_range(UncheckedAdvice::DontNeed, start, end - start)
            };
        }
    }

    /// The first byte. It may be written through this while no reference to it lives.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.mapping.as_mut_ptr().wrapping_add(self.offset)
    }
}

impl Deref for Pages {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped for as long as `self`, and no other process has them.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for Pages {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and they are borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_length_that_would_wrap_around_is_refused() {
        assert!(Pages::new(usize::MAX - 4095, true).is_err());
    }
}
