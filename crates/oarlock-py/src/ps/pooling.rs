//! Pooling the rows of bags of keys, and its backward pass. It knows nothing of Python.
//!
//! A *feature* is a list of keys, which offsets divide into *bags*. The distinct keys of a table's
//! features have their rows in a *matrix*, and a key's *place* is the number of its row there.

use std::iter::zip;
use std::ops::Range;

use oarlock_base::errors::{self, require};
use oarlock_ps::Result;

/// How the rows of a bag become one. An empty bag gives zeros.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Sum,
    Mean,
    Max,
}

/// The gradient of a feature's pooled rows. It is often some columns of a wider matrix.
#[derive(Clone, Copy)]
pub struct Gradient<'a> {
    pub values: &'a [f32],
    /// How far apart its rows start.
    pub stride: usize,
}

/// One feature's bags. Its methods panic if a slice has the wrong length.
pub struct Feature {
    mode: Mode,
    dim: usize,
    places: Vec<u32>,
    /// Where each bag starts among the places, and where the last one ends.
    bounds: Vec<usize>,
}

impl Feature {
    /// Checks the offsets. `name` is for errors.
    pub fn new(
        name: &str,
        mode: Mode,
        dim: usize,
        places: Vec<u32>,
        offsets: &[u64],
    ) -> Result<Self> {
        let count = places.len();
        let bounds = Vec::from_iter(offsets.iter().map(|&it| it as usize).chain([count]));
        let refusal = |why: String| {
            format!(
                "the offsets of the feature '{name}' {why}. They say where each bag starts among \
                 its {count} keys, so they rise from 0 to at most {count}"
            )
        };
        require(bounds[0] == 0, || match offsets.first() {
            Some(&first) => refusal(format!("start at {}", first as i64)),
            None => refusal("are empty".into()),
        })?;
        let is_wrong = |&at: &usize| bounds[at] > count || bounds[at] < bounds[at - 1];
        let wrong = (1..offsets.len()).find(is_wrong);
        require(wrong.is_none(), || {
            let at = wrong.unwrap_or_default();
            refusal(format!("go from {} to {} at index {at}", bounds[at - 1], bounds[at] as i64))
        })?;
        Ok(Feature { mode, dim, places, bounds })
    }

    pub fn places(&self) -> &[u32] {
        &self.places
    }

    pub fn bag_count(&self) -> usize {
        self.bounds.len() - 1
    }

    /// A row for each bag. `weights` has one for each key, and counts only in a sum.
    pub fn pool(&self, matrix: &[f32], weights: Option<&[f32]>) -> Result<Vec<f32>> {
        let mut pooled = room_for(self.bag_count(), self.dim)?;
        for mut bag in self.bags() {
            let (start, count) = (pooled.len(), bag.len());
            // Many bags have one key, so the first row is copied, and not added to zeros.
            let Some(first) = bag.next() else {
                pooled.resize(start + self.dim, 0.0);
                continue;
            };
            pooled.extend_from_slice(&matrix[self.row(first)]);
            let result = &mut pooled[start..];
            match (self.mode, weights) {
                (Mode::Sum, None) => bag.for_each(|at| add(result, &matrix[self.row(at)], 1.0)),
                (Mode::Sum, Some(weights)) => {
                    result.iter_mut().for_each(|it| *it *= weights[first]);
                    bag.for_each(|at| add(result, &matrix[self.row(at)], weights[at]));
                }
                (Mode::Mean, _) => {
                    bag.for_each(|at| add(result, &matrix[self.row(at)], 1.0));
                    result.iter_mut().for_each(|it| *it /= count as f32);
                }
                (Mode::Max, _) => bag.for_each(|at| {
                    for (most, &value) in zip(&mut *result, &matrix[self.row(at)]) {
                        *most = if value > *most { value } else { *most };
                    }
                }),
            }
        }
        Ok(pooled)
    }

    /// Adds to `sums` the matrix's gradient, given that of the pooled rows.
    pub fn add_gradient(
        &self,
        sums: &mut [f32],
        matrix: &[f32],
        weights: Option<&[f32]>,
        gradient: Gradient<'_>,
    ) {
        for (bag, gradient) in zip(self.bags(), self.rows_of(gradient)) {
            match self.mode {
                Mode::Sum => bag.for_each(|at| {
                    add(&mut sums[self.row(at)], gradient, weights.map_or(1.0, |it| it[at]));
                }),
                Mode::Mean => {
                    let share = 1.0 / bag.len() as f32;
                    bag.for_each(|at| add(&mut sums[self.row(at)], gradient, share));
                }
                // Of equal values the first takes the gradient, as in PyTorch.
                Mode::Max => gradient.iter().enumerate().for_each(|(column, value)| {
                    let cells = bag.clone().map(|at| self.row(at).start + column);
                    let larger = |most, it| if matrix[it] > matrix[most] { it } else { most };
                    if let Some(most) = cells.reduce(larger) {
                        sums[most] += value;
                    }
                }),
            }
        }
    }

    /// The gradient of a sum's weights, given that of the pooled rows.
    pub fn weights_gradient(&self, matrix: &[f32], gradient: Gradient<'_>) -> Vec<f32> {
        let mut products = Vec::with_capacity(self.places.len());
        for (bag, gradient) in zip(self.bags(), self.rows_of(gradient)) {
            let dot = |at| zip(gradient, &matrix[self.row(at)]).map(|(a, b)| a * b).sum::<f32>();
            products.extend(bag.map(dot));
        }
        products
    }

    fn bags(&self) -> impl Iterator<Item = Range<usize>> {
        self.bounds.windows(2).map(|it| it[0]..it[1])
    }

    fn rows_of<'a>(&self, gradient: Gradient<'a>) -> impl Iterator<Item = &'a [f32]> {
        (0..self.bag_count()).map(move |bag| &gradient.values[bag * gradient.stride..][..self.dim])
    }

    /// Where the matrix has the row of the key at this index.
    fn row(&self, at: usize) -> Range<usize> {
        let start = self.places[at] as usize * self.dim;
        start..start + self.dim
    }
}

/// An empty vector that can take this many rows.
pub fn room_for(rows: usize, dim: usize) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    values.try_reserve_exact(rows.saturating_mul(dim)).map_err(|_| {
        errors::system(format!("there is no memory for {rows} rows of {dim}: use smaller batches"))
    })?;
    Ok(values)
}

#[inline(always)]
fn add(sums: &mut [f32], row: &[f32], factor: f32) {
    zip(sums, row).for_each(|(sum, value)| *sum += factor * value);
}
