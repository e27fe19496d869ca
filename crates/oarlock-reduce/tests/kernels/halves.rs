//! Every value of the 16-bit floats.

use oarlock_reduce::{DType, Op};

use crate::reference::{BF16, F16, Format};
use crate::support::{Random, assert_same, fold, sets};

const HALVES: [(DType, Format); 2] = [(DType::F16, F16), (DType::BF16, BF16)];

/// Checks the fold of every value with a partner, in long spans and in ones too short for a vector.
fn check(op: Op, mut partner: impl FnMut(u16) -> u16, meaning: fn(f32, f32) -> f32) {
    let every: Vec<u16> = (0..=u16::MAX).collect();
    let partners: Vec<u16> = every.iter().map(|&bits| partner(bits)).collect();
    for (dtype, format) in HALVES {
        let widen = |bits: u16| format.decode(bits.into()) as f32;
        let result = |(&a, &b)| format.encode(meaning(widen(a), widen(b)).into()) as u16;
        let want: Vec<u16> = every.iter().zip(&partners).map(result).collect();
        for (set, len) in sets().flat_map(|set| [(set, 15), (set, 1 << 16)]) {
            let pieces = every.chunks(len).zip(partners.chunks(len));
            let got: Vec<u16> =
                pieces.flat_map(|(a, b)| fold(set, dtype, op, &[a.to_vec(), b.to_vec()])).collect();
            assert_same(&got, &want, &format!("{} {dtype} {op}, {len} at a time", set.name()));
        }
    }
}

#[test]
fn every_value_survives_widening_and_narrowing() {
    const NEGATIVE_ZERO: u16 = 0x8000;
    check(Op::Sum, |_| NEGATIVE_ZERO, |a, _| a);
}

#[test]
fn every_tie_rounds_to_even() {
    let mean = |a, b| ((f64::from(a) + f64::from(b)) / 2.0) as f32;
    check(Op::Avg, |bits| bits.wrapping_add(1), mean);
}

#[test]
fn every_value_adds_and_multiplies_with_one_rounding() {
    let mut random = Random(5);
    check(Op::Sum, |bits| bits.wrapping_add(random.below(4096) as u16), |a, b| a + b);
    check(Op::Prod, |_| random.bits() as u16, |a, b| a * b);
}

#[test]
fn sums_accumulate_in_float32() {
    for (set, (dtype, format)) in sets().flat_map(|set| HALVES.map(|half| (set, half))) {
        let ones = vec![vec![format.encode(1.0) as u16; 83]; 4096];
        assert_eq!(fold(set, dtype, Op::Sum, &ones), [format.encode(4096.0) as u16; 83]);
    }
}
