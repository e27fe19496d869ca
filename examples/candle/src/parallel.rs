//! All that a candle model with `f32` weights needs to train on several ranks.

use anyhow::{Context, Result};
use candle_core::backprop::GradStore;
use candle_core::{Tensor, Var};
use candle_nn::VarMap;
use oarlock::{Communicator, Op};

/// The weights, in the same order on every rank. That of `VarMap::all_vars` differs by process.
pub fn in_name_order(variables: &VarMap) -> Vec<Var> {
    let mut named = Vec::from_iter(variables.data().lock().unwrap().clone());
    named.sort_by(|(a, _), (b, _)| a.cmp(b));
    named.into_iter().map(|(_, weight)| weight).collect()
}

/// Gives every rank the weights of rank 0.
pub fn broadcast_weights(comm: &Communicator, weights: &[Var]) -> Result<()> {
    for weight in weights {
        let mut values = weight.flatten_all()?.to_vec1::<f32>()?;
        comm.broadcast(&mut values, 0)?;
        weight.set(&Tensor::from_vec(values, weight.shape(), weight.device())?)?;
    }
    Ok(())
}

/// Replaces each gradient with its mean over the ranks. All get the same bits, so their weights
/// never drift apart.
pub fn average_gradients(
    comm: &Communicator,
    weights: &[Var],
    gradients: &mut GradStore,
) -> Result<()> {
    for weight in weights {
        let gradient = gradients.get(weight).context("the loss must depend on every weight")?;
        let mut values = gradient.flatten_all()?.to_vec1::<f32>()?;
        comm.all_reduce(&mut values, Op::Avg)?;
        gradients.insert(weight, Tensor::from_vec(values, weight.shape(), weight.device())?);
    }
    Ok(())
}
