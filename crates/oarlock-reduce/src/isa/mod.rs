//! Instruction sets: what each must supply, and the choice among them at run time.

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use crate::kernel::{Entry, Job, Kernel};
use crate::{DType, Op, table};

/// An instruction set. A value of the type proves that the CPU has it.
pub(crate) trait Isa: Copy {
    /// Runs a kernel compiled for this set.
    ///
    /// # Safety
    /// The CPU must have the set.
    unsafe fn run<K: Kernel>(job: &Job);

    fn widen_f16<const N: usize>(self, block: [u16; N]) -> [f32; N];

    /// Rounds to nearest, ties to even. A NaN keeps its sign and the top of its payload.
    fn narrow_f16<const N: usize>(self, block: [f32; N]) -> [u16; N];
}

/// An instruction set that this CPU has.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct InstructionSet(&'static Set);

#[derive(Debug)]
struct Set {
    name: &'static str,
    is_present: fn() -> bool,
    entry: fn(DType, Op) -> Option<Entry>,
}

/// Best first.
const SETS: &[Set] = &[
    #[cfg(target_arch = "x86_64")]
    Set { name: "avx512", is_present: x86::has_avx512, entry: table::entry::<x86::Avx512> },
    #[cfg(target_arch = "x86_64")]
    Set { name: "avx2", is_present: x86::has_avx2, entry: table::entry::<x86::Avx2> },
    #[cfg(target_arch = "aarch64")]
    Set { name: "neon", is_present: || true, entry: table::entry::<neon::Neon> },
    Set { name: "portable", is_present: || true, entry: table::entry::<portable::Portable> },
];

impl InstructionSet {
    /// The sets that this CPU has, best first.
    pub fn present() -> impl Iterator<Item = InstructionSet> {
        SETS.iter().filter(|set| (set.is_present)()).map(InstructionSet)
    }

    /// The names of the sets that were compiled, but that this CPU lacks.
    pub fn absent() -> impl Iterator<Item = &'static str> {
        SETS.iter().filter(|set| !(set.is_present)()).map(|set| set.name)
    }

    /// The name, in lower case.
    pub fn name(self) -> &'static str {
        self.0.name
    }

    /// Not `#[inline]`, or every crate that uses it would compile the kernels again.
    #[inline(never)]
    pub(crate) fn best() -> InstructionSet {
        InstructionSet::present().next().expect("the portable set is always present")
    }

    #[inline]
    pub(crate) fn entry(self, dtype: DType, op: Op) -> Option<Entry> {
        (self.0.entry)(dtype, op)
    }
}

/// Converts a block with an instruction that takes `$width` lanes, padding a shorter one.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! convert {
    ($block:ident: [$from:ty; $n:ident] by $width:literal, |$vector:ident| $converted:expr) => {{
        let mut result = [Default::default(); $n];
        for index in 0..$n.div_ceil($width) {
            let (start, len) = (index * $width, $n.min($width));
            let mut $vector = [<$from>::default(); $width];
            $vector[..len].copy_from_slice(&$block[start..start + len]);
            let converted: [_; $width] = $converted;
            result[start..start + len].copy_from_slice(&converted[..len]);
        }
        result
    }};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use convert;
