//! Tables of one array. The servers keep it as rows whose keys count from 0, the last one padded.

use oarlock_base::Result;
use oarlock_base::errors::require;
use oarlock_ps_proto::Edit;
use oarlock_table::{Definition, Layout, Payload, batch, hash};

use crate::batches;
use crate::core::Work;
use crate::handle::{Handle, common_methods};

/// One array, spread over the servers. Its values lie in a slice with the last axis innermost.
#[derive(Clone, Debug)]
pub struct DenseTable(pub(crate) Handle);

impl DenseTable {
    common_methods!();

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        shape_of(&self.0.definition)
    }

    /// All its values.
    pub fn pull(&self) -> Result<Vec<f32>> {
        self.start_pull()?.wait()
    }

    /// Takes a step with this gradient, and returns once it is applied. If any value is NaN or
    /// infinite, all are refused.
    pub fn push(&self, gradient: &[f32]) -> Result<()> {
        self.start_push(gradient)?.wait()
    }

    /// Starts a `pull`.
    pub fn start_pull(&self) -> Result<Work<Vec<f32>>> {
        let len: usize = self.shape().iter().product();
        let keys = Vec::from_iter(0..len.div_ceil(self.0.dim) as u64);
        batches::start_pull(&self.0.core, &[self.0.pull(&keys, false)], len)
    }

    /// Starts a `push`. It waits while 64 calls are under way.
    pub fn start_push(&self, gradient: &[f32]) -> Result<Work<()>> {
        let locate = |key, column| format!("at flat index {}", key as usize * self.0.dim + column);
        let push = self.0.push(Edit::Push, self.shares(gradient)?, locate)?;
        batches::start_edit(&self.0.core, "the push to", vec![push])
    }

    /// Sets all values, and resets the optimizer's state.
    pub fn assign(&self, values: &[f32]) -> Result<()> {
        self.0.start_edit("assigning to", Edit::Assign, self.shares(values)?)?.wait()
    }

    fn shares(&self, values: &[f32]) -> Result<Vec<Payload>> {
        shares(&self.0.definition, values, self.0.core.servers())
    }
}

/// Each server's rows of a whole array.
pub(crate) fn shares(
    definition: &Definition,
    values: &[f32],
    servers: usize,
) -> Result<Vec<Payload>> {
    let (shape, dim) = (shape_of(definition), definition.dim());
    let len: usize = shape.iter().product();
    require(values.len() == len, || {
        format!("the shape {shape:?} takes {len} values, not {}", values.len())
    })?;
    let mut shares = batch::with_capacity(len.div_ceil(dim), dim, servers);
    for (key, row) in (0..).zip(values.chunks(dim)) {
        let Payload { words, floats } = &mut shares[hash::server_of(key, servers)];
        words.push(key);
        floats.extend_from_slice(row);
        floats.resize(words.len() * dim, 0.0);
    }
    Ok(shares)
}

fn shape_of(definition: &Definition) -> &[usize] {
    match &definition.layout {
        Layout::Dense(shape) => shape,
        Layout::Sparse(_) => &[],
    }
}
