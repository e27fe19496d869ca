//! Seeded calls: a placement of ranks, and a request for each rank.

use std::sync::Arc;

use oarlock_plan::{Algorithm, Collective, Counts, Fold, Plan, Request, Topology};

use crate::checker::{self, Traffic};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Barrier,
    AllReduce(Fold),
    Reduce(Fold),
    Broadcast,
    AllGather,
    ReduceScatter(Fold),
    AllToAll,
    Gather,
    Scatter,
}

pub const KINDS: [Kind; 12] = [
    Kind::Barrier,
    Kind::AllReduce(Fold::Any),
    Kind::AllReduce(Fold::RankOrder),
    Kind::Reduce(Fold::Any),
    Kind::Reduce(Fold::RankOrder),
    Kind::Broadcast,
    Kind::AllGather,
    Kind::ReduceScatter(Fold::Any),
    Kind::ReduceScatter(Fold::RankOrder),
    Kind::AllToAll,
    Kind::Gather,
    Kind::Scatter,
];

/// The lengths of a call's parts.
#[derive(Clone, Copy, Debug)]
pub enum Parts {
    Even(usize),
    /// Each is drawn from zero up to this.
    UpTo(usize),
}

pub struct Call {
    pub topology: Arc<Topology>,
    pub requests: Vec<Request>,
}

impl Call {
    /// Of four-byte elements, none in place. The root and uneven counts are drawn from `random`.
    pub fn new(hosts: &[usize], kind: Kind, parts: Parts, random: &mut Random) -> Call {
        let size = hosts.len();
        let root = random.below(size);
        let mut draw = || match parts {
            Parts::Even(count) => Counts::Even(count),
            Parts::UpTo(max) => Counts::Uneven((0..size).map(|_| random.below(max + 1)).collect()),
        };
        let counts = draw();
        let rows: Vec<Counts> =
            (0..size).filter(|_| kind == Kind::AllToAll).map(|_| draw()).collect();
        let column = |rank| match parts {
            Parts::Even(count) => Counts::Even(count),
            Parts::UpTo(_) => Counts::Uneven(rows.iter().map(|row| row.of(rank)).collect()),
        };
        let request = |rank| {
            let (count, own) = (counts.of(root), counts.of(rank));
            let known = || if rank == root { counts.clone() } else { Counts::Uneven(vec![]) };
            let collective = match kind {
                Kind::Barrier => Collective::Barrier,
                Kind::AllReduce(_) => Collective::AllReduce { count },
                Kind::Reduce(_) => Collective::Reduce { count, root },
                Kind::Broadcast => Collective::Broadcast { count, root },
                Kind::AllGather => Collective::AllGather { counts: counts.clone() },
                Kind::ReduceScatter(_) => Collective::ReduceScatter { counts: counts.clone() },
                Kind::AllToAll => {
                    Collective::AllToAll { send: rows[rank].clone(), recv: column(rank) }
                }
                Kind::Gather => Collective::Gather { count: own, root, counts: known() },
                Kind::Scatter => Collective::Scatter { count: own, root, counts: known() },
            };
            let fold = match kind {
                Kind::AllReduce(fold) | Kind::Reduce(fold) | Kind::ReduceScatter(fold) => fold,
                _ => Fold::Any,
            };
            Request { collective, element_bytes: 4, fold, in_place: false }
        };
        Call {
            topology: Arc::new(Topology::new(hosts)),
            requests: (0..size).map(request).collect(),
        }
    }

    pub fn even(hosts: &[usize], kind: Kind, count: usize) -> Call {
        Call::new(hosts, kind, Parts::Even(count), &mut Random(0))
    }

    pub fn element_bytes(mut self, bytes: usize) -> Call {
        self.requests.iter_mut().for_each(|request| request.element_bytes = bytes);
        self
    }

    /// Asks `choose` for each rank whose input and output can be the same memory.
    pub fn in_place(mut self, mut choose: impl FnMut() -> bool) -> Call {
        for request in &mut self.requests {
            let lopsided =
                matches!(&request.collective, Collective::AllToAll { send, recv } if send != recv);
            request.in_place = !lopsided && choose();
        }
        self
    }

    pub fn candidates(&self) -> &'static [Algorithm] {
        Algorithm::candidates(&self.requests[0], &self.topology)
    }

    /// The plans that the cost model picks.
    pub fn chosen(&self) -> Vec<Plan> {
        let plan =
            |(rank, request): (_, &Request)| Plan::new(request.clone(), &self.topology, rank);
        self.requests.iter().enumerate().map(plan).collect()
    }

    pub fn forced(&self, algorithm: Algorithm, chunk_len: usize) -> Vec<Plan> {
        let plan = |(rank, request): (_, &Request)| {
            let chunk_bytes = chunk_len * request.element_bytes;
            Plan::forced(request.clone(), &self.topology, rank, algorithm, chunk_bytes).unwrap()
        };
        self.requests.iter().enumerate().map(plan).collect()
    }

    /// Panics, with the plan of the rank at fault, unless the checker passes the plans.
    pub fn prove(&self, plans: &[Plan]) -> Traffic {
        checker::check(&self.topology, &self.requests, plans)
            .unwrap_or_else(|fault| panic!("{fault:?} in {:?}", plans[fault.rank]))
    }
}

/// The host of each rank, for hosts of the given widths filled in turn.
pub fn hosts_of(widths: &[usize]) -> Vec<usize> {
    widths.iter().enumerate().flat_map(|(host, &width)| vec![host; width]).collect()
}

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((bits ^ (bits >> 31)) % end as u64) as usize
    }

    pub fn coin(&mut self) -> bool {
        self.below(2) == 1
    }

    /// Ranks strewn over at most `hosts` hosts, which come out uneven and interleaved.
    pub fn placement(&mut self, size: usize, hosts: usize) -> Vec<usize> {
        (0..size).map(|_| self.below(hosts)).collect()
    }
}
