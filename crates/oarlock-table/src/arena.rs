//! The memory that all shards of a table share, so that together they leave only one huge page
//! partly used.

use std::sync::{Arc, Mutex};
use std::{io, ptr};

use oarlock_base::lock;
use oarlock_sys::cpu::LINE_BYTES;
use oarlock_sys::{HUGE_PAGE_BYTES, Pages};

const REGION_BYTES_MIN: usize = 32 << 10;
const REGION_BYTES_MAX: usize = 32 << 20;

/// Huge pages would make a smaller table large.
const HUGE_TABLE_BYTES_MIN: usize = 4 << 20;

#[derive(Clone, Default)]
pub struct Arena(Arc<Mutex<Regions>>);

#[derive(Default)]
struct Regions {
    last: Option<Arc<Pages>>,
    /// Of the last.
    used_bytes: usize,
    total_bytes: usize,
}

/// Zeroed bytes that begin a cache line, and that no other segment has.
pub(crate) struct Segment {
    region: Arc<Pages>,
    /// Every access of a row needs it, so it is not computed from the region.
    address: usize,
}

impl Arena {
    pub(crate) fn allocate(&self, bytes: usize) -> io::Result<Segment> {
        let (regions, bytes) = (&mut *lock(&self.0), bytes.next_multiple_of(LINE_BYTES));
        let region = match &regions.last {
            Some(last) if regions.used_bytes + bytes <= last.size_bytes() => Arc::clone(last),
            _ => {
                let len = (regions.total_bytes / 8)
                    .clamp(REGION_BYTES_MIN, REGION_BYTES_MAX)
                    .max(4 * bytes);
                let is_huge = regions.total_bytes >= HUGE_TABLE_BYTES_MIN;
                let len = if is_huge { len.next_multiple_of(HUGE_PAGE_BYTES) } else { len };
                let pages = Pages::new(len, is_huge)?;
                (regions.used_bytes, regions.total_bytes) = (0, regions.total_bytes + len);
                Arc::clone(regions.last.insert(Arc::new(pages)))
            }
        };
        let address = region.start().expose_provenance() + regions.used_bytes;
        regions.used_bytes += bytes;
        Ok(Segment { region, address })
    }
}

impl Segment {
    /// Frees its memory, which dropping does only with the last segment of a region.
    pub fn release(self, bytes: usize) {
        // SAFETY: the bytes are this segment's alone, and it ends here.
        unsafe { self.region.release(self.address - self.region.start().addr(), bytes) }
    }

    #[inline(always)]
    pub fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }
}
