//! Values that other libraries have got wrong, and the extremes of each type.

use std::fmt::Debug;

use bytemuck::Pod;
use half::{bf16, f16};
use oarlock_reduce::{DType, Op, Reducer};

use crate::reference::{Kind, kind};
use crate::support::{Random, assert_same, fold, fold_partials, fold_tree, sets};

/// Each rank holds copies of its value; the result must be copies of `want`, in body and tail.
#[track_caller]
fn check<T: Pod + Debug>(dtype: DType, op: Op, ranks: &[T], want: T) {
    for (set, len) in sets().flat_map(|set| [1, 67, 4099].map(|len| (set, len))) {
        let inputs: Vec<_> = ranks.iter().map(|&value| vec![value; len]).collect();
        assert_same(&fold(set, dtype, op, &inputs), &vec![want; len], set.name());
    }
}

#[test]
fn any_byte_but_zero_is_true_and_results_are_0_or_1() {
    check(DType::Bool, Op::Sum, &[1u8, 1], 1);
    check(DType::Bool, Op::Sum, &[128u8, 128], 1);
    check(DType::Bool, Op::Max, &[7u8], 1);
    check(DType::Bool, Op::And, &[1u8, 2], 1);
    check(DType::Bool, Op::Prod, &[255u8, 0], 0);
    check(DType::Bool, Op::Xor, &[1u8, 2], 0);
}

#[test]
fn integers_wrap() {
    check(DType::I16, Op::Sum, &[20000i16, 20000], -25536);
    check(DType::U8, Op::Prod, &[16u8, 17], 16);
}

#[test]
fn integer_means_round_toward_zero_and_never_overflow() {
    check(DType::I64, Op::Avg, &[7i64, 2], 4);
    check(DType::I64, Op::Avg, &[-7i64, -2], -4);
    check(DType::I64, Op::Avg, &[i64::MIN; 3], i64::MIN);
    check(DType::U64, Op::Avg, &[u64::MAX, u64::MAX - 1], u64::MAX - 1);
    check(DType::I8, Op::Avg, &[i8::MAX; 300], i8::MAX);
    for set in sets() {
        let reducer = Reducer::with_instructions(set, DType::I64, Op::Avg, 2).unwrap();
        assert_eq!(fold_partials(reducer, vec![(vec![7i64, -7], 1), (vec![2, -2], 1)]), [4, -4]);
    }
}

#[test]
fn float_means_never_overflow() {
    check(DType::F16, Op::Avg, &[f16::from_f32(60000.0); 2], f16::from_f32(60000.0));
    check(DType::BF16, Op::Avg, &[bf16::MAX; 3], bf16::MAX);
    check(DType::F32, Op::Avg, &[f32::MAX; 2], f32::MAX);
    check(DType::F32, Op::Avg, &[f32::MAX, f32::MAX, f32::MIN, f32::MIN], 0.0);
    check(DType::F64, Op::Avg, &[f64::MIN; 2], f64::MIN);
    check(DType::Complex64, Op::Avg, &[[f32::MAX, 1.0]; 2], [f32::MAX, 1.0]);
}

#[test]
fn no_tree_of_partials_overflows() {
    let mut random = Random(6);
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        let (Kind::Float(format), size) = kind(dtype) else { unreachable!() };
        let input = format.encode(format.max()).to_le_bytes()[..size].to_vec();
        for (set, ranks) in sets().flat_map(|set| [3, 7, 64, 513, 2049].map(|ranks| (set, ranks))) {
            let reducer = Reducer::with_instructions(set, dtype, Op::Avg, ranks).unwrap();
            let mut got = fold_tree(&mut random, reducer, &vec![input.clone(); ranks], |_, _| ());
            got.resize(8, 0);
            let share = format.decode(u64::from_le_bytes(got.try_into().unwrap())) / format.max();
            assert!((0.9..=1.0).contains(&share), "{} {dtype} {ranks}: {share}", set.name());
        }
    }
}

#[test]
fn means_keep_subnormals_and_infinities() {
    check(DType::F32, Op::Avg, &[f32::from_bits(1); 5], f32::from_bits(1));
    check(DType::F64, Op::Avg, &[f64::from_bits(1); 8], f64::from_bits(1));
    check(DType::BF16, Op::Avg, &[bf16::from_bits(1); 3], bf16::from_bits(1));
    check(DType::F32, Op::Avg, &[f32::MIN, f32::MIN, f32::INFINITY], f32::INFINITY);
}

#[test]
fn complex_numbers_multiply() {
    check(DType::Complex64, Op::Prod, &[[1f32, 2.0], [3.0, 4.0]], [-5.0, 10.0]);
}

#[test]
fn zeros_are_ordered_by_sign() {
    for zeros in [[0f32, -0.0], [-0.0, 0.0]] {
        check(DType::F32, Op::Min, &zeros, -0.0);
        check(DType::F32, Op::Max, &zeros, 0.0);
    }
}

#[test]
fn min_and_max_keep_a_nan_from_any_rank() {
    for (set, op) in sets().flat_map(|set| [(set, Op::Min), (set, Op::Max)]) {
        for (rank, index) in (0..3).flat_map(|rank| [(rank, 0), (rank, 66)]) {
            let mut inputs = [vec![1f32; 67], vec![2.0; 67], vec![3.0; 67]];
            inputs[rank][index] = f32::NAN;
            let got = fold(set, DType::F32, op, &inputs);
            assert!((0..67).all(|i| got[i].is_nan() == (i == index)), "{} {op}", set.name());
        }
    }
}
