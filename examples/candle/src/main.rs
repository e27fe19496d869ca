//! Trains a classifier of Fashion-MNIST with candle, on any number of ranks.
//!
//!     apt-get install dataset-fashion-mnist
//!     cargo build --release
//!     oarlock run -n 2 -- target/release/train [DATA_FOLDER [WEIGHTS_FOLDER]]

mod data;
mod parallel;

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use candle_core::{D, DType, Device, Module, Tensor, Var};
use candle_nn::{Activation, Optimizer, SGD, Sequential, VarBuilder, VarMap, linear, loss, seq};
use fastrand::Rng;
use oarlock::{Communicator, Op};

use crate::data::{CLASSES, DEBIAN_FOLDER, Data, PIXELS};

const EPOCHS: usize = 3;
/// The images in a step, on all ranks together.
const BATCH: usize = 60;
const HIDDEN: usize = 64;
const LEARNING_RATE: f64 = 0.2;

fn main() -> Result<()> {
    let mut folders = env::args_os().skip(1).map(PathBuf::from);
    let data_folder = folders.next().unwrap_or(DEBIAN_FOLDER.into());
    let (train, test) = (Data::load(&data_folder, "train")?, Data::load(&data_folder, "t10k")?);

    let comm = Communicator::from_env()?;
    let (rank, size) = (comm.rank(), comm.size());
    ensure!(BATCH.is_multiple_of(size), "use a number of ranks that divides the batch of {BATCH}");

    let variables = VarMap::new();
    let model = make_model(VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu))?;
    let weights = parallel::in_name_order(&variables);
    if rank == 0 {
        draw_from_seed(&weights)?;
    }
    parallel::broadcast_weights(&comm, &weights)?;

    let mut optimizer = SGD::new(weights.clone(), LEARNING_RATE)?;
    let mut order = Vec::from_iter(0..train.len());
    for epoch in 1..=EPOCHS {
        // All ranks shuffle alike, and each takes its share of every batch.
        Rng::with_seed(epoch as u64).shuffle(&mut order);
        for batch in order.chunks_exact(BATCH) {
            let (images, labels) = train.select(batch.iter().copied().skip(rank).step_by(size))?;
            let mut gradients =
                loss::cross_entropy(&model.forward(&images)?, &labels)?.backward()?;
            parallel::average_gradients(&comm, &weights, &mut gradients)?;
            optimizer.step(&gradients)?;
        }
        optimizer.set_learning_rate(optimizer.learning_rate() / 2.0);
    }

    let percent = 100.0 * accuracy(&comm, &model, &test)?;
    if rank == 0 {
        println!("Held-out accuracy: {percent:.1}%");
    }
    if let Some(folder) = folders.next() {
        fs::create_dir_all(&folder).with_context(|| format!("can't make {}", folder.display()))?;
        variables.save(folder.join(format!("rank{rank}.safetensors")))?;
    }
    Ok(())
}

fn make_model(variables: VarBuilder) -> Result<Sequential> {
    Ok(seq()
        .add(linear(PIXELS, HIDDEN, variables.pp("hidden"))?)
        .add(Activation::Silu)
        .add(linear(HIDDEN, CLASSES, variables.pp("output"))?))
}

/// Makes runs repeatable: candle's own generator takes no seed on a CPU.
fn draw_from_seed(weights: &[Var]) -> Result<()> {
    let mut rng = Rng::with_seed(0);
    for weight in weights {
        let bound = (weight.dim(D::Minus1)? as f32).sqrt().recip();
        let values = (0..weight.elem_count()).map(|_| (2.0 * rng.f32() - 1.0) * bound);
        weight.set(&Tensor::from_iter(values, weight.device())?.reshape(weight.shape())?)?;
    }
    Ok(())
}

/// Each rank classifies its share of the images.
fn accuracy(comm: &Communicator, model: &Sequential, data: &Data) -> Result<f64> {
    let (images, labels) = data.select((comm.rank()..data.len()).step_by(comm.size()))?;
    let is_right = model.forward(&images)?.argmax(D::Minus1)?.eq(&labels)?;
    let mut right = [is_right.to_dtype(DType::U32)?.sum_all()?.to_scalar::<u32>()?];
    comm.all_reduce(&mut right, Op::Sum)?;
    Ok(f64::from(right[0]) / data.len() as f64)
}
