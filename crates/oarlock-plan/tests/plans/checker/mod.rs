//! Runs every rank's plan on symbols in place of numbers, and compares the outputs with what the
//! collective means.
//!
//! One order of execution stands for all. Within a segment, a receive names its sender and no
//! region is used while a transfer on it is open, so timing can't change a value. Segments share
//! no memory and no messages, so they may overlap in any way if each one finishes alone.

mod exchange;
mod meaning;
mod memory;
mod terms;

use oarlock_plan::{Collective, Plan, Region, Request, Step, Topology};

use exchange::{Exchange, RankSet};
use meaning::Source;
use memory::Memory;
use terms::Terms;

const LANES_MAX: usize = 8;
const SCRATCH_BYTES_MAX: usize = 8 << 20;

/// What is wrong with a plan, and the rank on which it showed.
#[derive(Debug, PartialEq, Eq)]
pub struct Fault {
    pub rank: usize,
    pub flaw: Flaw,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// No segment, no lane, too many lanes or too much scratch.
    OutOfLimits,
    NoSuchPeer(usize),
    NoSuchRegion(Region),
    WritesInput(Region),
    /// Used while a transfer on it is open.
    InUse(Region),
    SharedBySegments(Region),
    /// A source of another length than its destination, or partly over it.
    Misfit(Region),
    /// An operand that nothing has written.
    FoldsGarbage(Region),
    /// An operand that holds another number of ranks than it claims.
    WrongWeight(Region),
    NotRankOrder,
    LengthsDiffer {
        peer: usize,
    },
    LanesDiffer {
        peer: usize,
    },
    /// Waits for ever for a transfer with this peer.
    Deadlock {
        peer: usize,
    },
    TransferLeftOpen,
    /// An output element that does not hold each of its inputs exactly once.
    WrongResult {
        part: usize,
        offset: usize,
    },
    /// An element of an all-reduce that is associated otherwise than on rank 0.
    OtherBits {
        offset: usize,
    },
    /// No chain of messages leads here from a rank that contributes to the result.
    NeverHeardFrom(usize),
}

/// The elements that each host put on the network and took off it.
#[derive(Debug)]
pub struct Traffic {
    pub sent: Vec<usize>,
    pub received: Vec<usize>,
}

/// One rank's part in the call, and all that has happened to it.
struct Rank<'a> {
    request: &'a Request,
    plan: &'a Plan,
    memory: Memory<'a>,
    heard: RankSet,
}

/// Checks one call, given a request and a plan for each rank.
pub fn check(topology: &Topology, requests: &[Request], plans: &[Plan]) -> Result<Traffic, Fault> {
    check_edited(topology, requests, plans, |_, _, _| {})
}

/// Like [`check`], but first passes each rank's steps for each segment to `edit`.
pub fn check_edited(
    topology: &Topology,
    requests: &[Request],
    plans: &[Plan],
    mut edit: impl FnMut(usize, usize, &mut Vec<Step>),
) -> Result<Traffic, Fault> {
    let (size, hosts) = (topology.size(), topology.hosts());
    let mut terms = Terms::default();
    let mut ranks = Vec::new();
    for (rank, (request, plan)) in requests.iter().zip(plans).enumerate() {
        within_limits(request, plan).map_err(|flaw| Fault { rank, flaw })?;
        let memory = Memory::new(request, rank, size, plan.scratch_len(), &mut terms);
        ranks.push(Rank { request, plan, memory, heard: RankSet::only(rank, size) });
    }

    let mut traffic = Traffic { sent: vec![0; hosts], received: vec![0; hosts] };
    for segment in 0..plans.iter().map(Plan::segments).max().unwrap() {
        let steps = plans.iter().enumerate().map(|(rank, plan)| {
            let mut steps = if segment < plan.segments() { plan.steps(segment) } else { vec![] };
            edit(rank, segment, &mut steps);
            steps
        });
        Exchange::new(topology, segment, &mut ranks, &mut terms, &mut traffic, steps).run()?;
    }

    for rank in 0..size {
        verify(&ranks, rank, &terms).map_err(|flaw| Fault { rank, flaw })?;
    }
    Ok(traffic)
}

fn within_limits(request: &Request, plan: &Plan) -> Result<(), Flaw> {
    let scratch_bytes = plan.lanes() * plan.scratch_len() * request.element_bytes;
    let lanes_fit = (1..=LANES_MAX).contains(&plan.lanes());
    ensure(
        plan.segments() > 0 && lanes_fit && scratch_bytes <= SCRATCH_BYTES_MAX,
        Flaw::OutOfLimits,
    )
}

fn verify(ranks: &[Rank], rank: usize, terms: &Terms) -> Result<(), Flaw> {
    let Rank { request, memory, heard, .. } = &ranks[rank];
    let collective = &request.collective;
    let mirrors_rank_0 = rank > 0 && matches!(collective, Collective::AllReduce { .. });
    for (part, offset, term) in memory.outputs() {
        if mirrors_rank_0 && term == ranks[0].memory.output(part, offset) {
            continue;
        }
        let right = match meaning::source(collective, rank, part) {
            Source::Copy { rank, part } => term == ranks[rank].memory.input(part, offset),
            Source::Fold { part } => {
                let inputs = ranks.iter().map(|rank| rank.memory.input(part, offset));
                terms.sorted_inputs(term).into_iter().eq(inputs)
            }
        };
        ensure(right, Flaw::WrongResult { part, offset })?;
        ensure(!mirrors_rank_0, Flaw::OtherBits { offset })?;
    }
    let mut contributors = meaning::contributors(collective, rank, ranks.len());
    contributors.try_for_each(|peer| ensure(heard.contains(peer), Flaw::NeverHeardFrom(peer)))
}

fn ensure(holds: bool, flaw: Flaw) -> Result<(), Flaw> {
    if holds { Ok(()) } else { Err(flaw) }
}
