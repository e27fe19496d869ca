//! What each collective means, written without regard to any algorithm.

use std::ops::Range;

use oarlock_plan::Buffer::{self, Input, Output};
use oarlock_plan::Collective::{self, *};
use oarlock_plan::Counts;

/// The shape of a rank's input or output.
#[derive(Clone, Copy)]
pub enum Tensor<'a> {
    Absent,
    Whole(usize),
    PerRank(&'a Counts),
}

/// The input part from which an output part comes, element by element.
pub enum Source {
    Copy { rank: usize, part: usize },
    Fold { part: usize },
}

impl Tensor<'_> {
    pub fn parts(self, size: usize) -> usize {
        match self {
            Tensor::Absent => 0,
            Tensor::Whole(_) => 1,
            Tensor::PerRank(_) => size,
        }
    }

    pub fn len(self, part: usize) -> usize {
        match self {
            Tensor::Absent => 0,
            Tensor::Whole(len) => len,
            Tensor::PerRank(counts) => counts.of(part),
        }
    }
}

/// A rank's input and output. The root of a broadcast has its data as both.
pub fn tensors(collective: &Collective, rank: usize) -> (Tensor<'_>, Tensor<'_>) {
    use Tensor::*;
    let on = |root: &usize, tensor| if rank == *root { tensor } else { Absent };
    match collective {
        Barrier => (Absent, Absent),
        AllReduce { count } => (Whole(*count), Whole(*count)),
        Reduce { count, root } => (Whole(*count), on(root, Whole(*count))),
        Broadcast { count, root } => (on(root, Whole(*count)), Whole(*count)),
        AllGather { counts } => (Whole(counts.of(rank)), PerRank(counts)),
        ReduceScatter { counts } => (PerRank(counts), Whole(counts.of(rank))),
        AllToAll { send, recv } => (PerRank(send), PerRank(recv)),
        Gather { count, root, counts } => (Whole(*count), on(root, PerRank(counts))),
        Scatter { count, root, counts } => (on(root, PerRank(counts)), Whole(*count)),
    }
}

/// One name for the two buffers that are the same memory in place.
pub fn alias(collective: &Collective, rank: usize, buffer: Buffer) -> Buffer {
    match (collective, buffer) {
        (AllReduce { .. } | Reduce { .. } | Broadcast { .. } | AllToAll { .. }, Output(part)) => {
            Input(part)
        }
        (AllGather { .. } | Gather { .. }, Input(_)) => Output(rank),
        (ReduceScatter { .. } | Scatter { .. }, Output(_)) => Input(rank),
        _ => buffer,
    }
}

pub fn source(collective: &Collective, rank: usize, part: usize) -> Source {
    match *collective {
        Barrier => unreachable!("a barrier has no output"),
        AllReduce { .. } | Reduce { .. } => Source::Fold { part: 0 },
        ReduceScatter { .. } => Source::Fold { part: rank },
        Broadcast { root, .. } => Source::Copy { rank: root, part: 0 },
        AllGather { .. } | Gather { .. } => Source::Copy { rank: part, part: 0 },
        AllToAll { .. } => Source::Copy { rank: part, part: rank },
        Scatter { root, .. } => Source::Copy { rank: root, part: rank },
    }
}

/// The ranks on which this rank's result depends, even where their parts are empty.
pub fn contributors(collective: &Collective, rank: usize, size: usize) -> Range<usize> {
    match *collective {
        Broadcast { root, .. } | Scatter { root, .. } => root..root + 1,
        Reduce { root, .. } | Gather { root, .. } if rank != root => 0..0,
        _ => 0..size,
    }
}
