//! AVX2 and AVX-512.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Isa, convert};
use crate::kernel::{Job, Kernel};
use crate::{Move, copy};

pub(super) fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

pub(super) fn has_avx512() -> bool {
    is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

#[derive(Clone, Copy)]
pub(super) struct Avx2(());

impl Isa for Avx2 {
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn run<K: Kernel>(job: &Job) {
        job.run::<K>(Avx2(()));
    }

    #[target_feature(enable = "avx2")]
    unsafe fn stream(moves: &[Move]) {
        copy::stream(moves);
    }

    #[inline(always)]
    fn widen_f16<const N: usize>(self, block: [u16; N]) -> [f32; N] {
        // SAFETY: `self` proves that the CPU has F16C.
        unsafe { convert!(block: [u16; N] by 8, |halves| cast(_mm256_cvtph_ps(cast(halves)))) }
    }

    #[inline(always)]
    fn narrow_f16<const N: usize>(self, block: [f32; N]) -> [u16; N] {
        // SAFETY: `self` proves that the CPU has F16C.
        unsafe {
            convert!(block: [f32; N] by 8, |floats| {
                cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(floats)))
            })
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Avx512(());

impl Isa for Avx512 {
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn run<K: Kernel>(job: &Job) {
        job.run::<K>(Avx512(()));
    }

    #[target_feature(enable = "avx512f")]
    unsafe fn stream(moves: &[Move]) {
        copy::stream(moves);
    }

    #[inline(always)]
    fn widen_f16<const N: usize>(self, block: [u16; N]) -> [f32; N] {
        // SAFETY: `self` proves that the CPU has AVX-512.
        unsafe { convert!(block: [u16; N] by 16, |halves| cast(_mm512_cvtph_ps(cast(halves)))) }
    }

    #[inline(always)]
    fn narrow_f16<const N: usize>(self, block: [f32; N]) -> [u16; N] {
        // SAFETY: `self` proves that the CPU has AVX-512.
        unsafe {
            convert!(block: [f32; N] by 16, |floats| {
                cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(floats)))
            })
        }
    }
}
