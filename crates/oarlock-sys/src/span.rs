//! A view of memory that may alias other views, or be shared with another process.

use std::ptr::NonNull;

/// A run of bytes that something else owns.
///
/// Rust's references can't describe an in-place collective, whose input is its output, nor a
/// buffer that a resumable operation holds between polls. A span can. Making one is the only
/// unsafe step: every use of it is bounds-checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: whoever makes a span promises that no two threads race on its bytes.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

impl Span {
    /// No bytes.
    pub const EMPTY: Span = Span { start: NonNull::dangling(), len: 0 };

    /// Views `len` bytes at `start`, which needs no alignment and may be null if `len` is 0.
    ///
    /// # Safety
    /// For as long as this span or any part of it is used, the bytes must stay allocated, and be
    /// writable if they are written. No reference or other thread may conflict with such a use.
    #[inline]
    pub unsafe fn new(start: *mut u8, len: usize) -> Span {
        NonNull::new(start).map_or(Span::EMPTY, |start| Span { start, len })
    }

    /// The address of the first byte.
    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The length in bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The `len` bytes from `offset` on, which must lie within this span.
    #[inline]
    #[track_caller]
    pub fn slice(self, offset: usize, len: usize) -> Span {
        assert!(offset <= self.len && len <= self.len - offset, "slice outside its span");
        // SAFETY: the offset is within the span.
        Span { start: unsafe { self.start.add(offset) }, len }
    }

    /// At most `len` bytes from `offset` on: fewer, or none, where this span ends first.
    #[inline]
    pub fn window(self, offset: usize, len: usize) -> Span {
        let offset = offset.min(self.len);
        self.slice(offset, len.min(self.len - offset))
    }

    /// Whether the two spans have a byte in common.
    #[inline]
    pub fn overlaps(self, other: Span) -> bool {
        let (a, b) = (self.start.addr().get(), other.start.addr().get());
        a.max(b) < (a + self.len).min(b + other.len)
    }

    /// Fills this span from `source`, which has the same length and may overlap it.
    #[inline]
    #[track_caller]
    pub fn copy_from(self, source: Span) {
        assert_eq!(self.len, source.len);
        if self.start != source.start {
            // SAFETY: both spans are live, and as long as the copy.
            unsafe { self.start.copy_from(source.start, self.len) }
        }
    }

    /// Fills this span from a slice of the same length.
    #[inline]
    #[track_caller]
    pub fn write(self, bytes: &[u8]) {
        // SAFETY: the slice outlives the copy, which only reads it.
        self.copy_from(unsafe { Span::new(bytes.as_ptr().cast_mut(), bytes.len()) });
    }

    /// Copies this span to a slice of the same length.
    #[inline]
    #[track_caller]
    pub fn read(self, bytes: &mut [u8]) {
        // SAFETY: the slice outlives the copy, and is borrowed exclusively.
        unsafe { Span::new(bytes.as_mut_ptr(), bytes.len()) }.copy_from(self);
    }

    /// Lends the bytes to `read`, which must not write them through another span.
    #[inline]
    pub fn with_bytes<T>(self, read: impl FnOnce(&[u8]) -> T) -> T {
        // SAFETY: the span is live, and nothing else writes it while it is in use.
        read(unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) })
    }

    /// Lends the bytes to `write`, which must not use them through another span.
    #[inline]
    pub fn with_bytes_mut<T>(self, write: impl FnOnce(&mut [u8]) -> T) -> T {
        // SAFETY: the span is live, and nothing else uses it while it is in use.
        write(unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len) })
    }
}
