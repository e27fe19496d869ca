//! A batch of many features' bags. Each call does the work of all features, without the GIL.

use std::borrow::Cow;
use std::iter::zip;

use oarlock_base::errors::require;
use oarlock_ps::Result;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::input::{self, Input};
use super::keys::check_count;
use super::pooling::{self, Feature, Gradient, Mode};
use crate::array;
use crate::interrupt::in_core;

type Tensor<'py> = Bound<'py, PyAny>;
type Array = Py<PyAny>;
/// A name, keys and offsets.
type FeatureInput<'py> = (String, Tensor<'py>, Tensor<'py>);
/// A matrix as all values from its first to its last, and how far apart its rows start.
type Strided<'py> = (Tensor<'py>, usize);
type Weights<'a> = Option<Input<'a, f32>>;
/// The gradient of a feature's pooled rows, if it has one.
type Pooled<'a> = Option<(Input<'a, f32>, usize)>;
/// Keys, and a row for each.
type Part = (Vec<u64>, Vec<f32>);

/// What `EmbeddingBagCollection` calls. Lists of features run through the tables in order.
#[pyclass(frozen, module = "oarlock._native")]
pub struct Bags(Vec<Table>);

/// The features over one table.
struct Table {
    dim: usize,
    distinct: Vec<u64>,
    features: Vec<Feature>,
}

#[pymethods]
impl Bags {
    /// Finds the distinct keys of each table, which is given as its `dim` and its features.
    #[new]
    fn new(
        py: Python<'_>,
        tables: Vec<(usize, Vec<FeatureInput<'_>>)>,
        mode: &str,
    ) -> PyResult<Self> {
        let mode = match mode {
            "sum" => Mode::Sum,
            "mean" => Mode::Mean,
            "max" => Mode::Max,
            _ => return Err(PyValueError::new_err(format!("{mode:?} is not a mode of pooling"))),
        };
        let mut inputs = Vec::new();
        for (dim, features) in &tables {
            let mut own = Vec::new();
            for (name, keys, offsets) in features {
                own.push((name.as_str(), input::keys(keys)?, input::keys(offsets)?));
            }
            check_count(own.iter().map(|(_, keys, _)| keys.len()).sum())?;
            inputs.push((*dim, own));
        }
        let find = || inputs.iter().map(|(dim, own)| Table::new(mode, *dim, own)).collect();
        in_core(py, find).map(Bags)
    }

    /// Each table's distinct keys, in the order that its matrix must have.
    fn distinct_keys(&self, py: Python<'_>) -> PyResult<Vec<Array>> {
        self.0.iter().map(|table| array::of_keys(py, table.distinct.clone())).collect()
    }

    /// Each feature's pooled rows, from each table's matrix and each feature's weights.
    fn pool(
        &self,
        py: Python<'_>,
        matrices: Vec<Tensor<'_>>,
        weights: Vec<Option<Tensor<'_>>>,
    ) -> PyResult<Vec<Array>> {
        let (matrices, weights) = (self.matrices(&matrices)?, self.weights(&weights)?);
        let pooled: Vec<_> = in_core(py, || {
            let inputs = zip(self.features(), &weights);
            inputs.map(|((table, it), own)| it.pool(&matrices[table], own.as_deref())).collect()
        })?;
        let arrays = zip(self.features(), pooled);
        arrays.map(|((table, _), rows)| of_rows(py, rows, self.0[table].dim)).collect()
    }

    /// Each table's keys and their gradients, from those of the pooled rows. It is None for a table
    /// whose features all have None.
    fn gradients(
        &self,
        py: Python<'_>,
        matrices: Vec<Tensor<'_>>,
        weights: Vec<Option<Tensor<'_>>>,
        pooled: Vec<Option<Strided<'_>>>,
    ) -> PyResult<Vec<Option<(Array, Array)>>> {
        let (matrices, weights) = (self.matrices(&matrices)?, self.weights(&weights)?);
        let pooled = self.pooled(&pooled)?;
        let parts: Vec<_> = in_core(py, || {
            let mut end = 0;
            let of_table = |(table, matrix): (&Table, &Input<'_, f32>)| {
                let own = end..end + table.features.len();
                end = own.end;
                table.gradient(matrix, &weights[own.clone()], &pooled[own])
            };
            zip(&self.0, &matrices).map(of_table).collect()
        })?;
        let to_arrays =
            |(keys, rows): Part, dim| Ok((array::of_keys(py, keys)?, of_rows(py, rows, dim)?));
        let parts = zip(&self.0, parts);
        parts.map(|(table, part)| part.map(|it| to_arrays(it, table.dim)).transpose()).collect()
    }

    /// The gradient of each feature's weights, from that of its pooled rows, or None from None.
    fn weights_gradients(
        &self,
        py: Python<'_>,
        matrices: Vec<Tensor<'_>>,
        pooled: Vec<Option<Strided<'_>>>,
    ) -> PyResult<Vec<Option<Array>>> {
        let (matrices, pooled) = (self.matrices(&matrices)?, self.pooled(&pooled)?);
        let gradients = py.detach(|| {
            Vec::from_iter(zip(self.features(), &pooled).map(|((table, feature), own)| {
                gradient_of(own).map(|own| feature.weights_gradient(&matrices[table], own))
            }))
        });
        let to_array = |values: Vec<f32>| {
            let shape = PyTuple::new(py, [values.len()])?;
            array::of_floats(values, &shape)
        };
        gradients.into_iter().map(|it| it.map(to_array).transpose()).collect()
    }
}

impl Bags {
    /// Each with the index of its table.
    fn features(&self) -> impl Iterator<Item = (usize, &Feature)> {
        self.0.iter().enumerate().flat_map(|(at, it)| it.features.iter().map(move |it| (at, it)))
    }

    fn matrices<'a>(&self, tensors: &'a [Tensor<'_>]) -> PyResult<Vec<Input<'a, f32>>> {
        check_len("matrices", tensors.len(), self.0.len())?;
        let read = |(it, table): (_, &Table)| floats("rows", it, table.distinct.len() * table.dim);
        zip(tensors, &self.0).map(read).collect()
    }

    fn weights<'a>(&self, tensors: &'a [Option<Tensor<'_>>]) -> PyResult<Vec<Weights<'a>>> {
        check_len("weights", tensors.len(), self.features().count())?;
        let inputs = zip(tensors, self.features()).map(|(tensor, (_, feature))| {
            tensor.as_ref().map(|it| floats("weights", it, feature.places().len())).transpose()
        });
        inputs.collect()
    }

    fn pooled<'a>(&self, tensors: &'a [Option<Strided<'_>>]) -> PyResult<Vec<Pooled<'a>>> {
        check_len("gradients", tensors.len(), self.features().count())?;
        let inputs = zip(tensors, self.features()).map(|(strided, (table, feature))| {
            let Some((tensor, stride)) = strided else { return Ok(None) };
            let last = feature.bag_count().checked_sub(1);
            let len = last.map_or(0, |last| last * stride + self.0[table].dim);
            Ok(Some((floats("gradients", tensor, len)?, *stride)))
        });
        inputs.collect()
    }
}

impl Table {
    fn new(
        mode: Mode,
        dim: usize,
        inputs: &[(&str, Input<'_, u64>, Input<'_, u64>)],
    ) -> Result<Table> {
        require(dim > 0, || "dim is 0, but must be 1 or more".into())?;
        let keys = match inputs {
            [(_, keys, _)] => Cow::Borrowed(&**keys),
            _ => inputs.iter().flat_map(|(_, keys, _)| keys.iter().copied()).collect(),
        };
        let (distinct, places) = oarlock_ps::distinct_keys(&keys);
        let mut places = places.into_iter().map(|it| it as u32);
        let features = inputs.iter().map(|(name, keys, offsets)| {
            Feature::new(name, mode, dim, places.by_ref().take(keys.len()).collect(), offsets)
        });
        Ok(Table { dim, distinct, features: features.collect::<Result<_>>()? })
    }

    fn gradient(
        &self,
        matrix: &[f32],
        weights: &[Weights<'_>],
        pooled: &[Pooled<'_>],
    ) -> Result<Option<Part>> {
        if pooled.iter().all(Option::is_none) {
            return Ok(None);
        }
        let mut sums = pooling::room_for(self.distinct.len(), self.dim)?;
        sums.resize(matrix.len(), 0.0);
        for (feature, (weights, gradient)) in zip(&self.features, zip(weights, pooled)) {
            if let Some(gradient) = gradient_of(gradient) {
                feature.add_gradient(&mut sums, matrix, weights.as_deref(), gradient);
            }
        }
        if pooled.iter().all(Option::is_some) {
            return Ok(Some((self.distinct.clone(), sums)));
        }
        // Under Adam even a gradient of zeros moves a row, so the other features' keys are left out.
        let mut is_used = vec![false; self.distinct.len()];
        for (feature, _) in zip(&self.features, pooled).filter(|(_, it)| it.is_some()) {
            feature.places().iter().for_each(|&place| is_used[place as usize] = true);
        }
        let mut part = Part::default();
        for (at, row) in sums.chunks_exact(self.dim).enumerate().filter(|(at, _)| is_used[*at]) {
            part.0.push(self.distinct[at]);
            part.1.extend_from_slice(row);
        }
        Ok(Some(part))
    }
}

fn gradient_of<'a>(pooled: &'a Pooled<'_>) -> Option<Gradient<'a>> {
    pooled.as_ref().map(|(values, stride)| Gradient { values, stride: *stride })
}

fn floats<'a>(name: &'static str, tensor: &'a Tensor<'_>, len: usize) -> PyResult<Input<'a, f32>> {
    let values = input::floats(name, tensor)?;
    check_len(name, values.len(), len).map(|()| values)
}

fn check_len(name: &str, len: usize, expected: usize) -> PyResult<()> {
    if len == expected {
        return Ok(());
    }
    Err(PyValueError::new_err(format!("the bags need {name} of length {expected}, not {len}")))
}

fn of_rows(py: Python<'_>, values: Vec<f32>, dim: usize) -> PyResult<Array> {
    let shape = PyTuple::new(py, [values.len() / dim, dim])?;
    array::of_floats(values, &shape)
}
