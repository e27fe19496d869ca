//! Seeded inputs, and folds over plain slices.

use std::io::Write;
use std::sync::Once;

use bytemuck::{Pod, cast_slice};
use oarlock_reduce::{DType, InstructionSet, Op, Reducer};
use oarlock_sys::Span;

use crate::reference::{Kind, kind};

/// The sets to test. Says once which are skipped, past the harness's capture of output.
pub fn sets() -> impl Iterator<Item = InstructionSet> {
    static NOTICE: Once = Once::new();
    NOTICE.call_once(|| {
        for name in InstructionSet::absent() {
            let _ = writeln!(std::io::stderr(), "skipping {name}: this CPU lacks it");
        }
    });
    InstructionSet::present()
}

/// Every type with every op that it takes.
pub fn pairs() -> impl Iterator<Item = (DType, Op)> {
    let all = DType::ALL.into_iter().flat_map(|dtype| Op::ALL.map(|op| (dtype, op)));
    all.filter(|&(dtype, op)| Reducer::new(dtype, op, 1).is_ok())
}

pub fn span<T: Pod>(values: &mut [T]) -> Span {
    // SAFETY: every test leaves the slice alone until its last use of the span.
    unsafe { Span::new(values.as_mut_ptr().cast(), size_of_val(values)) }
}

pub fn fold<T: Pod>(set: InstructionSet, dtype: DType, op: Op, inputs: &[Vec<T>]) -> Vec<T> {
    let reducer = Reducer::with_instructions(set, dtype, op, inputs.len()).unwrap();
    let mut result = vec![T::zeroed(); inputs[0].len()];
    let mut inputs = inputs.to_vec();
    let sources: Vec<_> = inputs.iter_mut().map(|input| span(input)).collect();
    reducer.fold(&sources, span(&mut result));
    result
}

pub fn fold_partials<T: Pod>(reducer: Reducer, mut parts: Vec<(Vec<T>, usize)>) -> Vec<T> {
    let mut result = vec![T::zeroed(); parts[0].0.len()];
    let sources: Vec<_> = parts.iter_mut().map(|(values, ranks)| (span(values), *ranks)).collect();
    reducer.fold_partials(&sources, span(&mut result));
    result
}

/// Joins random runs of neighbours until one is left, showing `check` each step's sources and result.
pub fn fold_tree<T: Pod>(
    random: &mut Random,
    reducer: Reducer,
    inputs: &[Vec<T>],
    check: impl Fn(&[(Vec<T>, usize)], &[T]),
) -> Vec<T> {
    let mut parts: Vec<_> = inputs.iter().map(|input| (input.clone(), 1)).collect();
    loop {
        let count = (1 + random.below(4)).min(parts.len());
        let start = random.below(parts.len() - count + 1);
        let run: Vec<_> = parts.drain(start..start + count).collect();
        let result = fold_partials(reducer, run.clone());
        check(&run, &result);
        if parts.is_empty() {
            return result;
        }
        parts.insert(start, (result, run.iter().map(|part| part.1).sum()));
    }
}

/// Compares bits, and names the first value that differs.
#[track_caller]
pub fn assert_same<T: Pod + std::fmt::Debug>(got: &[T], want: &[T], case: &str) {
    assert_eq!(got.len(), want.len(), "{case}");
    let mut bytes = cast_slice::<T, u8>(got).iter().zip(cast_slice::<T, u8>(want));
    if let Some(byte) = bytes.position(|(a, b)| a != b) {
        let index = byte / size_of::<T>();
        panic!("{case}: value {index} is {:?}, not {:?}", got[index], want[index]);
    }
}

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ z >> 31
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() % limit as u64) as usize
    }

    /// One input per rank. Values at one index are of one sort, or NaN would swamp large groups.
    pub fn inputs(&mut self, dtype: DType, ranks: usize, len: usize) -> Vec<Vec<u8>> {
        let (kind, size) = kind(dtype);
        let mut inputs = vec![Vec::new(); ranks];
        for _ in 0..len * dtype.size() / size {
            let sort = self.below(8);
            for input in &mut inputs {
                input.extend(&self.value(kind, size, sort).to_le_bytes()[..size]);
            }
        }
        inputs
    }

    fn value(&mut self, kind: Kind, size: usize, sort: usize) -> u64 {
        let top = 1 << (8 * size - 1);
        let (bits, sign) = (self.bits(), self.bits() & top);
        let Kind::Float(format) = kind else {
            return match sort {
                0 => 0,
                1 => bits & 1,
                2 => bits | 1,
                3 => top - (bits & 1),
                4 => !(bits & 3),
                _ => bits,
            };
        };
        let infinity = format.encode(f64::INFINITY);
        sign | match sort {
            0 => bits,
            1 => 0,
            2 => bits & 31,
            3 => infinity - 1 - (bits & 31),
            4 => [infinity, infinity + 1, 0, format.encode(1.0)][bits as usize & 3],
            _ => format.encode(0.5 + bits as f64 / u64::MAX as f64),
        }
    }
}
