//! Asking for cache lines before they are needed.
//!
//! A line that another core has written takes about as long to come as one from memory, and the
//! processor's own prefetcher does not ask for the right to write it. Hints double the speed of a
//! copy through shared memory.

use oarlock_sys::Span;

pub(crate) const LINE_BYTES: usize = 64;

/// How far the hints run ahead of the work. Work on fewer bytes is done before they could help.
pub(crate) const AHEAD_BYTES: usize = 2048;

#[derive(Clone, Copy)]
pub(crate) enum Intent {
    Read,
    Write,
}

/// Hints at the line at `offset`. Its address need not be valid.
#[inline(always)]
pub(crate) fn line(span: Span, offset: usize, intent: Intent) {
    let address = span.as_ptr().wrapping_add(offset);
    #[allow(unused_macros)]
    macro_rules! hint {
        ($instruction:literal) => {
            // SAFETY: a hint changes no memory and can't fault.
            unsafe {
                std::arch::asm!($instruction, in(reg) address, options(nostack, readonly, preserves_flags))
            }
        };
    }
    match intent {
        #[cfg(target_arch = "x86_64")]
        Intent::Read => hint!("prefetcht0 [{}]"),
        #[cfg(target_arch = "x86_64")]
        Intent::Write => hint!("prefetchw [{}]"),
        #[cfg(target_arch = "aarch64")]
        Intent::Read => hint!("prfm pldl1keep, [{}]"),
        #[cfg(target_arch = "aarch64")]
        Intent::Write => hint!("prfm pstl1keep, [{}]"),
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        _ => _ = address,
    }
}

/// Hints at the first lines of a span, which the hints that run ahead never reach.
#[inline(always)]
pub(crate) fn start(span: Span, intent: Intent) {
    if span.len() >= AHEAD_BYTES {
        for index in 0..AHEAD_BYTES / LINE_BYTES {
            line(span, index * LINE_BYTES, intent);
        }
    }
}
