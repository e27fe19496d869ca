//! Hints to the cache, and vector instructions that are chosen at run time.

use std::arch::asm;
use std::sync::LazyLock;

use crate::Span;

/// The size of a cache line.
pub const LINE_BYTES: usize = 64;

/// The hardware prefetcher takes over after this many bytes.
const HINTED_BYTES_MAX: usize = 4 * LINE_BYTES;

/// Why a line is prefetched.
#[derive(Clone, Copy)]
pub enum Intent {
    /// To read it soon.
    Read,
    /// To write it soon.
    Write,
}

/// Prefetches the first lines of `bytes` at an address, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(start: *const T, bytes: usize) {
    let Some(last) = bytes.min(HINTED_BYTES_MAX).checked_sub(1) else { return };
    let (start, mut offset) = (start.cast::<u8>(), 0);
    while offset <= last {
        hint(start.wrapping_add(offset), Intent::Read);
        offset += LINE_BYTES;
    }
    if !bytes.is_power_of_two() && !bytes.is_multiple_of(LINE_BYTES) {
        hint(start.wrapping_add(last), Intent::Read);
    }
}

/// Prefetches the line at an address, which need not be valid.
#[inline(always)]
pub fn hint(line: *const u8, intent: Intent) {
    macro_rules! hint {
        ($x86:literal, $arm:literal) => {
            // SAFETY: a hint changes no memory and can't fault.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!($x86, in(reg) line, options(nostack, readonly, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!($arm, in(reg) line, options(nostack, readonly, preserves_flags));
            }
        };
    }
    match intent {
        Intent::Read => hint!("prefetcht0 [{}]", "prfm pldl1keep, [{}]"),
        Intent::Write => hint!("prefetchw [{}]", "prfm pstl1keep, [{}]"),
    }
}

/// Prepares bytes that only this core has read for another core to refill. It may overwrite them.
///
/// An AMD core takes four to six times as long to write lines that another has read as lines that
/// another has written. So on AMD this writes a byte to each line.
#[inline]
pub fn hand_back(bytes: Span) {
    /// Fewer lines are not worth a pass, and may share one with a flag.
    const BYTES_MIN: usize = 2048;
    static IS_AMD: LazyLock<bool> = LazyLock::new(is_amd);
    if bytes.len() >= BYTES_MIN && *IS_AMD {
        for offset in (0..bytes.len()).step_by(LINE_BYTES) {
            bytes.slice(offset, 1).write(&[0]);
        }
    }
}

fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ecx.to_le_bytes() == *b"cAMD";
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Runs `work` with the widest vectors that this processor has. They are used only by what is
/// inlined, so the closure and its callees need `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512dq,avx512vl")]
        fn with_avx512<T>(work: impl FnOnce() -> T) -> T {
            work()
        }

        #[target_feature(enable = "avx2")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }

        if is_x86_feature_detected!("avx512dq") && is_x86_feature_detected!("avx512vl") {
            // SAFETY: the processor has these, each of which implies the foundation.
            return unsafe { with_avx512(work) };
        } else if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has it.
            return unsafe { with_avx2(work) };
        }
    }
    work()
}
