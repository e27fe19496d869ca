//! The cost model, which picks an algorithm and a chunk size.
//!
//! A round of messages costs latency + messages x overhead + bytes / bandwidth. The first segment
//! takes the whole of its critical *path*. Each later one overlaps with it, and adds only the time
//! for which it keeps the *busiest* rank or link occupied.

use std::ops::{Add, Mul};

use crate::phase::tree::Shape;
use crate::schedule::Schedule;
use crate::tuning::{
    CHUNK_BYTES, LANES, MEMORY_BYTES_PER_US, MEMORY_STEP_US, NETWORK, PIPE, Transport, WINDOW,
};
use crate::{Algorithm, Collective, Fold, Request, Topology};

/// The schedule with the least estimated time among those whose scratch fits.
pub(crate) fn cheapest(request: &Request, topology: &Topology, longest_part: usize) -> Schedule {
    let mut best: Option<((bool, f64), Schedule)> = None;
    for &algorithm in Algorithm::candidates(request, topology) {
        // A pairwise chunk must not depend on counts, so there is no choice of it.
        let skipped = if algorithm == Algorithm::Pairwise { CHUNK_BYTES.len() - 1 } else { 0 };
        for &chunk_bytes in &CHUNK_BYTES[skipped..] {
            let schedule = Schedule::new(request, topology, longest_part, algorithm, chunk_bytes);
            let time_us = estimate_us(request, topology, longest_part, &schedule);
            let key = (!schedule.fits(request.element_bytes), time_us);
            if best.is_none_or(|(best_key, _)| key < best_key) {
                best = Some((key, schedule));
            }
            if schedule.segments == schedule.columns {
                break;
            }
        }
    }
    best.expect("every request has a candidate").1
}

fn estimate_us(request: &Request, topology: &Topology, longest: usize, schedule: &Schedule) -> f64 {
    // Averaged, because a pairwise chunk is not trimmed to the message.
    let block_len = match schedule.algorithm {
        Algorithm::Pairwise => longest.div_ceil(schedule.segments),
        _ => schedule.block_len,
    };
    let block = block_len as f64 * request.element_bytes as f64;
    let segment = Model { topology }.segment(request, schedule.algorithm, block);
    segment.path_us + (schedule.segments - 1) as f64 * segment.busiest_us
}

/// The cost of each phase on a topology. Sizes are in bytes.
struct Model<'a> {
    topology: &'a Topology,
}

impl Model<'_> {
    fn segment(&self, request: &Request, algorithm: Algorithm, block: f64) -> Cost {
        use Algorithm::*;
        use Collective::*;
        let (size, hosts) = (self.topology.size(), self.topology.hosts());
        let packed = size as f64 * block;
        match (&request.collective, algorithm) {
            (Barrier | Gather { .. } | Scatter { .. }, _) => Cost::default(),
            (AllReduce { .. }, RecursiveDoubling) => {
                let swaps = (NETWORK.round(1, block) + memory(1, block)) * hosts.ilog2() as usize;
                swaps + self.guests(block, block) + self.within_host(block) * 2
            }
            (AllReduce { .. }, HalvingDoubling) => {
                let slice = 2.0 * block;
                let (halves, folds) = self.halving(slice);
                halves * 2 + folds + self.guests(slice, slice) + self.within_host(slice) * 2
            }
            (AllReduce { .. }, Ring) => self.ring(block) * 2 + memory(1, block) * (hosts - 1),
            (AllReduce { .. }, Direct) => self.direct(block) + self.ring(block),
            (AllReduce { .. } | AllGather { .. }, Bruck) => {
                let rounds = ceil_log2(hosts);
                let foreign = packed * (hosts - 1) as f64 / hosts as f64;
                NETWORK.rounds(rounds, rounds, foreign)
                    + self.within_host(packed)
                    + memory(size + 1, block)
            }
            (Reduce { .. }, Direct) => self.direct(block) + windowed(NETWORK, hosts - 1, block),
            (Reduce { .. }, _) if request.fold == Fold::RankOrder => {
                let rounds = ceil_log2(size);
                NETWORK.rounds(rounds, rounds, packed - block) + memory(size, block)
            }
            (Reduce { .. } | Broadcast { .. }, _) => {
                tree(NETWORK, algorithm.shape(), hosts, block) + self.within_host(block)
            }
            (AllGather { .. }, _) => self.ring(block) + memory(1, block),
            (ReduceScatter { .. }, Ring) => self.ring(block) + memory(1, block) * (hosts - 1),
            (ReduceScatter { .. }, Direct) => self.direct(block),
            (ReduceScatter { .. }, HalvingDoubling) => {
                let (halves, folds) = self.halving(packed);
                let guests = self.guests(packed, packed / hosts as f64);
                halves + folds + guests + self.within_host(packed) + memory(size + 1, block)
            }
            (_, Pairwise) => windowed(self.crowded(), size - 1, block),
            _ => {
                let hop = self.crowded().round(1, packed / 2.0) + memory(2, packed / 2.0);
                hop * ceil_log2(size) + memory(2 * size, block)
            }
        }
    }

    /// One pass up or down the tree within a host. Its ranks share the work by leading in turn.
    fn within_host(&self, bytes: f64) -> Cost {
        let widest = self.topology.widest();
        let pass = tree(PIPE, Shape::HOST, widest, bytes);
        Cost { busiest_us: pass.busiest_us / widest.min(LANES) as f64, ..pass }
    }

    fn ring(&self, block: f64) -> Cost {
        let hosts = self.topology.hosts();
        NETWORK.round(1, block) * (hosts - 1) + self.within_host(block) * hosts
    }

    /// The messages and the folds.
    fn halving(&self, bytes: f64) -> (Cost, Cost) {
        let rounds = self.topology.hosts().ilog2() as usize;
        let given = bytes - bytes / (1_usize << rounds) as f64;
        (NETWORK.rounds(rounds, rounds, given), memory(1, given))
    }

    fn guests(&self, handed_in: f64, handed_back: f64) -> Cost {
        let cost = NETWORK.rounds(2, 2, handed_in + handed_back) + memory(1, handed_in);
        cost * usize::from(!self.topology.hosts().is_power_of_two())
    }

    fn direct(&self, block: f64) -> Cost {
        let (size, hosts) = (self.topology.size(), self.topology.hosts());
        let foreign = size - size / hosts;
        NETWORK.rounds((hosts - 1).div_ceil(WINDOW), foreign, foreign as f64 * block)
            + self.within_host(block)
            + memory(size - 1, block)
    }

    /// The links as one rank finds them when all ranks send at once.
    fn crowded(&self) -> Transport {
        let bytes_per_us = NETWORK.bytes_per_us / self.topology.widest() as f64;
        if self.topology.hosts() == 1 { PIPE } else { Transport { bytes_per_us, ..NETWORK } }
    }
}

fn tree(link: Transport, shape: Shape, members: usize, bytes: f64) -> Cost {
    let children = shape.children_max(members);
    let level = link.round(children, children as f64 * bytes);
    let path = match shape {
        // The child with the most to do is served first, so sends at different levels overlap.
        Shape::Binomial => link.rounds(shape.depth(members), children, children as f64 * bytes),
        Shape::Fan(_) => level * shape.depth(members),
    };
    Cost { path_us: path.path_us, busiest_us: level.busiest_us }
}

fn windowed(link: Transport, peers: usize, bytes_each: f64) -> Cost {
    link.rounds(peers.div_ceil(WINDOW), peers, peers as f64 * bytes_each)
}

/// Copies, or operands folded in.
fn memory(steps: usize, bytes_each: f64) -> Cost {
    let time_us = steps as f64 * (MEMORY_STEP_US + bytes_each / MEMORY_BYTES_PER_US);
    Cost { path_us: time_us, busiest_us: time_us }
}

fn ceil_log2(count: usize) -> usize {
    count.next_power_of_two().ilog2() as usize
}

impl Transport {
    fn round(self, messages: usize, bytes: f64) -> Cost {
        self.rounds(1, messages, bytes)
    }

    /// `messages` and `bytes` are totals over the rounds.
    fn rounds(self, rounds: usize, messages: usize, bytes: f64) -> Cost {
        let busiest_us = messages as f64 * self.message_us + bytes / self.bytes_per_us;
        Cost { path_us: rounds as f64 * self.latency_us + busiest_us, busiest_us }
    }
}

#[derive(Clone, Copy, Default)]
struct Cost {
    path_us: f64,
    busiest_us: f64,
}

impl Add for Cost {
    type Output = Cost;

    fn add(self, next: Cost) -> Cost {
        Cost { path_us: self.path_us + next.path_us, busiest_us: self.busiest_us + next.busiest_us }
    }
}

impl Mul<usize> for Cost {
    type Output = Cost;

    fn mul(self, times: usize) -> Cost {
        Cost { path_us: self.path_us * times as f64, busiest_us: self.busiest_us * times as f64 }
    }
}
