//! Hints to the cache, and vector instructions that are chosen at run time.

const LINE_BYTES: usize = 64;

/// The processor follows a longer run of lines by itself.
const HINTED_BYTES_MAX: usize = 4 * LINE_BYTES;

/// Asks for the first cache lines of some values, ahead of their use.
#[inline(always)]
pub fn prefetch<T>(values: *const [T]) {
    let start = values.cast::<u8>();
    let end = start.wrapping_add((values.len() * size_of::<T>()).min(HINTED_BYTES_MAX));
    let mut line = start.map_addr(|address| address & !(LINE_BYTES - 1));
    while line < end {
        // SAFETY: a hint changes no memory and can't fault.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
        line = line.wrapping_add(LINE_BYTES);
    }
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
