//! The algorithms, and which of them can serve a request.

use std::fmt;

use crate::phase::tree::Shape;
use crate::{Collective, Counts, Fold, Request, Topology};

/// How data moves between hosts. Within a host, a wide tree joins the ranks to their leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// A barrier in which each host signals those 1, 2, 4... places away.
    Dissemination,
    /// Partners swap and fold the whole message.
    RecursiveDoubling,
    /// Partners swap and fold ever smaller halves; an all-reduce then retraces its steps.
    HalvingDoubling,
    /// Blocks travel round a ring.
    Ring,
    /// The tree with the fewest rounds.
    BinomialTree,
    /// A pipelined tree in which a host has two children.
    BinaryTree,
    /// A pipelined line.
    Chain,
    /// Packed parts hop 1, 2, 4... places.
    Bruck,
    /// Raw inputs go straight to the rank that folds them.
    Direct,
    /// Each part goes straight to the rank that wants it.
    Pairwise,
}

impl Algorithm {
    /// The algorithms that can serve a request. Of equally cheap ones, the first is chosen.
    pub fn candidates(request: &Request, topology: &Topology) -> &'static [Algorithm] {
        use Algorithm::*;
        use Collective::*;
        // A lone rank's fold is always in rank order.
        let fold = if topology.size() == 1 { Fold::RankOrder } else { request.fold };
        match (&request.collective, fold) {
            (Barrier, _) => &[Dissemination],
            // Bruck sends raw inputs, which is once per host only if no ranks share one.
            (AllReduce { .. }, Fold::Any) if topology.widest() == 1 => {
                &[RecursiveDoubling, Ring, HalvingDoubling, Bruck]
            }
            (AllReduce { .. }, Fold::Any) => &[RecursiveDoubling, Ring, HalvingDoubling],
            (ReduceScatter { .. }, Fold::Any) => &[Ring, HalvingDoubling],
            (AllReduce { .. } | ReduceScatter { .. }, Fold::RankOrder) => &[Direct, Bruck],
            (Reduce { .. }, Fold::RankOrder) => &[Direct, BinomialTree],
            (Reduce { .. } | Broadcast { .. }, _) => &[BinomialTree, Chain, BinaryTree],
            (AllGather { .. }, _) => &[Ring, Bruck],
            (AllToAll { send: send @ Counts::Even(_), recv }, _) if send == recv => {
                &[Pairwise, Bruck]
            }
            (AllToAll { .. } | Gather { .. } | Scatter { .. }, _) => &[Pairwise],
        }
    }

    /// The tree that a rooted algorithm lays over the hosts.
    pub(crate) fn shape(self) -> Shape {
        match self {
            Algorithm::Chain => Shape::Fan(1),
            Algorithm::BinaryTree => Shape::Fan(2),
            _ => Shape::Binomial,
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Algorithm::Dissemination => "dissemination",
            Algorithm::RecursiveDoubling => "recursive doubling",
            Algorithm::HalvingDoubling => "halving and doubling",
            Algorithm::Ring => "ring",
            Algorithm::BinomialTree => "binomial tree",
            Algorithm::BinaryTree => "binary tree",
            Algorithm::Chain => "chain",
            Algorithm::Bruck => "Bruck",
            Algorithm::Direct => "direct",
            Algorithm::Pairwise => "pairwise",
        })
    }
}
