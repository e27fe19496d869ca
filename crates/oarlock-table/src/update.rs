//! The optimizers' arithmetic.
//!
//! It is written for blocks of a fixed size, which the compiler turns into vectors. No operation is
//! fused or reordered, so all processors give the same bits, as the replay of a log needs.
//!
//! A value whose new weight would not be finite skips the step: it keeps its weight and its state.
//! So a formula must give such a weight whenever its new state would spoil later steps. Adagrad's
//! sum may become infinite, which only holds the weight still.

use std::hint::select_unpredictable;

use crate::definition::Optimizer;
use crate::share::Share;
use crate::slab::{RowMut, Slab};

const LANES: usize = 16;

/// One step of a table.
pub(crate) struct Step<'a> {
    pub(crate) optimizer: Optimizer,
    pub(crate) lr: f64,
    /// From 1.
    pub(crate) number: u64,
    pub(crate) is_dense: bool,
    pub(crate) rows: &'a [u32],
    pub(crate) gradients: Share<'a>,
}

impl Step<'_> {
    /// The formulas name a weight `w` and its gradient `g`.
    pub(crate) fn apply(&self, slab: &mut Slab) {
        let lr = self.lr as f32;
        match self.optimizer {
            Optimizer::Sgd(it) if it.momentum == 0.0 => {
                let decay = it.weight_decay as f32;
                self.each_value(slab, move |w, [], g| (w - lr * decayed(g, decay, w), []))
            }
            Optimizer::Sgd(it) => {
                let (momentum, decay) = (it.momentum as f32, it.weight_decay as f32);
                self.each_value(slab, move |w, [velocity], g| {
                    let g = decayed(g, decay, w);
                    let velocity = momentum * velocity + g;
                    let direction = if it.nesterov { g + momentum * velocity } else { velocity };
                    (w - lr * direction, [velocity])
                })
            }
            Optimizer::Adagrad(it) => {
                let lr = (self.lr / (1.0 + (self.number - 1) as f64 * it.lr_decay)) as f32;
                let (decay, eps) = (it.weight_decay as f32, it.eps as f32);
                self.each_value(slab, move |w, [sum], g| {
                    let g = decayed(g, decay, w);
                    let sum = sum + g * g;
                    (w - lr * (g / (sum.sqrt() + eps)), [sum])
                })
            }
            Optimizer::RowwiseAdagrad(it) => self.each_row(
                slab,
                #[inline(always)]
                |row, gradient| {
                    row.state[0] += sum_of_squares(gradient) / gradient.len() as f32;
                    let rate = lr / (row.state[0].sqrt() + it.eps as f32);
                    update(row, gradient, |w, [], g| (w - rate * g, []))
                },
            ),
            Optimizer::Adam(it) => {
                let (beta1, beta2) = it.betas;
                let root = (1.0 - power(beta2, self.number)).sqrt();
                let rate = (self.lr * root / (1.0 - power(beta1, self.number))) as f32;
                // Adam adds eps after it corrects the bias, and SparseAdam before.
                let eps = if self.is_dense { it.eps * root } else { it.eps } as f32;
                let (gain1, gain2) = ((1.0 - beta1) as f32, (1.0 - beta2) as f32);
                let decay = it.weight_decay as f32;
                self.each_value(slab, move |w, [mean, square], g| {
                    let g = decayed(g, decay, w);
                    let mean = mean + gain1 * (g - mean);
                    let square = square + gain2 * (g * g - square);
                    let w = w - rate * (mean / (square.sqrt() + eps));
                    // This takes away +0, or NaN if the square has overflowed.
                    (w - square * 0.0, [mean, square])
                })
            }
            // FTRL divides by the rate. The rows still get their stamps, or they would be evicted.
            Optimizer::Ftrl(_) if !lr.is_normal() => self.each_row(slab, |_, _| {}),
            Optimizer::Ftrl(it) => {
                let (beta, l1, l2) = (it.beta as f32, it.l1 as f32, it.l2 as f32);
                self.each_value(slab, move |w, [z, n], g| {
                    let (before, n) = (n.sqrt(), n + g * g);
                    let z = z + g - (n.sqrt() - before) / lr * w;
                    let scale = (beta + n.sqrt()) / lr + l2;
                    let is_zero = (z.abs() <= l1) | (scale == 0.0);
                    (if is_zero { 0.0 } else { (l1.copysign(z) - z) / scale }, [z, n])
                })
            }
        }
    }

    fn each_value<const N: usize>(
        &self,
        slab: &mut Slab,
        formula: impl Fn(f32, [f32; N], f32) -> (f32, [f32; N]) + Copy,
    ) {
        self.each_row(
            slab,
            #[inline(always)]
            |row, gradient| update(row, gradient, formula),
        )
    }

    fn each_row(&self, slab: &mut Slab, change: impl Fn(RowMut, &[f32])) {
        slab.update_rows(
            self.rows,
            (self.gradients, slab.dim),
            #[inline(always)]
            |_, row, gradient| {
                *row.stamp = self.number;
                change(row, gradient)
            },
        )
    }
}

/// Applies a formula to each value of a row and its `N` values of state.
#[inline(always)]
fn update<const N: usize>(
    mut row: RowMut,
    gradient: &[f32],
    formula: impl Fn(f32, [f32; N], f32) -> (f32, [f32; N]) + Copy,
) {
    let rest = update_blocks::<N, LANES>(&mut row, gradient, 0, formula);
    let rest = update_blocks::<N, 4>(&mut row, gradient, rest, formula);
    update_blocks::<N, 1>(&mut row, gradient, rest, formula);
}

/// Takes as many blocks from `start` on as fit, and returns where they end.
#[inline(always)]
fn update_blocks<const N: usize, const WIDTH: usize>(
    row: &mut RowMut,
    gradient: &[f32],
    mut start: usize,
    formula: impl Fn(f32, [f32; N], f32) -> (f32, [f32; N]),
) -> usize {
    let dim = gradient.len();
    while start + WIDTH <= dim {
        let gradients = *gradient[start..].first_chunk::<WIDTH>().expect("the block fits");
        let mut weights = *block::<WIDTH>(row.values, start);
        let mut state = [[0.0; WIDTH]; N];
        for (slot, old) in state.iter_mut().enumerate() {
            *old = *block(row.state, slot * dim + start);
        }
        for lane in 0..WIDTH {
            let old = std::array::from_fn(|slot| state[slot][lane]);
            let (weight, new) = formula(weights[lane], old, gradients[lane]);
            let is_finite = weight.abs() < f32::INFINITY;
            // Without the sum this becomes a masked store, which takes AMD three times as long.
            weights[lane] = if is_finite { weight } else { weights[lane] + 0.0 };
            (0..N)
                .for_each(|slot| state[slot][lane] = if is_finite { new[slot] } else { old[slot] });
        }
        *block(row.values, start) = weights;
        for (slot, new) in state.into_iter().enumerate() {
            *block(row.state, slot * dim + start) = new;
        }
        start += WIDTH;
    }
    start
}

#[inline(always)]
fn block<const WIDTH: usize>(values: &mut [f32], start: usize) -> &mut [f32; WIDTH] {
    values[start..].first_chunk_mut().expect("the block fits")
}

/// An assigned weight may be infinite, and zero times that is NaN.
#[inline(always)]
fn decayed(gradient: f32, decay: f32, weight: f32) -> f32 {
    select_unpredictable(decay == 0.0, gradient, gradient + decay * weight)
}

#[inline(always)]
fn sum_of_squares(values: &[f32]) -> f32 {
    let (blocks, rest) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for block in blocks {
        (0..LANES).for_each(|lane| sums[lane] += block[lane] * block[lane]);
    }
    sums.iter().sum::<f32>() + rest.iter().map(|value| value * value).sum::<f32>()
}

/// Unlike `powi`, the same on every platform.
fn power(base: f64, exponent: u64) -> f64 {
    let square_and_multiply =
        |result: f64, bit: u32| result * result * if exponent >> bit & 1 == 1 { base } else { 1.0 };
    (0..u64::BITS).rev().fold(1.0, square_and_multiply)
}
