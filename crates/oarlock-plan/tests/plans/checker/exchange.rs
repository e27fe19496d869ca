//! Runs one segment on all ranks with no buffering: data moves only once both ends have posted.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::rc::Rc;

use oarlock_plan::{Region, Step, Topology};

use super::memory::Access;
use super::terms::Terms;
use super::{Fault, Flaw, Rank, Traffic, ensure};

pub struct Exchange<'a, 'r> {
    topology: &'a Topology,
    segment: usize,
    ranks: &'a mut [Rank<'r>],
    terms: &'a mut Terms,
    traffic: &'a mut Traffic,
    runners: Vec<Runner>,
    runnable: VecDeque<usize>,
}

/// One rank's progress through the segment.
struct Runner {
    steps: Vec<Step>,
    next: usize,
    /// The transfers since the last wait.
    open: Vec<Transfer>,
    unmet: usize,
    /// The ranks from which a chain of messages leads here. A message counts once it is waited for.
    heard: RankSet,
    arrived: Vec<RankSet>,
}

struct Transfer {
    peer: usize,
    access: Access,
    cells: Range<usize>,
    met: bool,
}

impl<'a, 'r> Exchange<'a, 'r> {
    pub(super) fn new(
        topology: &'a Topology,
        segment: usize,
        ranks: &'a mut [Rank<'r>],
        terms: &'a mut Terms,
        traffic: &'a mut Traffic,
        steps: impl Iterator<Item = Vec<Step>>,
    ) -> Self {
        ranks.iter_mut().for_each(|rank| rank.memory.begin_segment(segment));
        let runners = steps.enumerate().map(|(rank, steps)| {
            let heard = RankSet::only(rank, ranks.len());
            Runner { steps, next: 0, open: vec![], unmet: 0, heard, arrived: vec![] }
        });
        let (runners, runnable) = (runners.collect(), (0..ranks.len()).collect());
        Exchange { topology, segment, ranks, terms, traffic, runners, runnable }
    }

    pub fn run(mut self) -> Result<(), Fault> {
        while let Some(rank) = self.runnable.pop_front() {
            let steps = mem::take(&mut self.runners[rank].steps);
            self.advance(rank, &steps).map_err(|flaw| Fault { rank, flaw })?;
            self.runners[rank].steps = steps;
        }
        for (rank, runner) in self.runners.iter().enumerate() {
            if let Some(&Transfer { peer, .. }) = runner.open.iter().find(|open| !open.met) {
                return Err(Fault { rank, flaw: Flaw::Deadlock { peer } });
            }
            self.ranks[rank].heard.extend(&runner.heard);
        }
        Ok(())
    }

    /// Runs a rank until it must wait for a peer, or has finished.
    fn advance(&mut self, rank: usize, steps: &[Step]) -> Result<(), Flaw> {
        while let Some(step) = steps.get(self.runners[rank].next) {
            let (runner, memory) = (&mut self.runners[rank], &mut self.ranks[rank].memory);
            match *step {
                Step::Send { peer, from } => self.post(rank, peer, from, Access::Read)?,
                Step::Recv { peer, into } => self.post(rank, peer, into, Access::Write)?,
                Step::Wait if runner.unmet > 0 => return Ok(()),
                Step::Wait => {
                    runner.open.drain(..).for_each(|transfer| memory.close(transfer.cells));
                    runner.arrived.drain(..).for_each(|news| runner.heard.extend(&news));
                }
                Step::Reduce { ref from, into } => memory.reduce(from, into, self.terms)?,
                Step::Copy { from, into } => memory.copy(from, into)?,
            }
            self.runners[rank].next += 1;
        }
        ensure(self.runners[rank].open.is_empty(), Flaw::TransferLeftOpen)
    }

    fn post(
        &mut self,
        rank: usize,
        peer: usize,
        region: Region,
        access: Access,
    ) -> Result<(), Flaw> {
        let ends = self.runners.get_disjoint_mut([rank, peer]);
        let [ours, theirs] = ends.map_err(|_| Flaw::NoSuchPeer(peer))?;
        let cells = self.ranks[rank].memory.open(region, access)?;
        let other_end = (theirs.open.iter_mut())
            .find(|open| !open.met && open.peer == rank && open.access != access);
        ours.open.push(Transfer { peer, access, cells: cells.clone(), met: other_end.is_some() });
        let Some(other_end) = other_end else {
            ours.unmet += 1;
            return Ok(());
        };

        let lane = |rank: usize| self.segment % self.ranks[rank].plan.lanes();
        ensure(lane(rank) == lane(peer), Flaw::LanesDiffer { peer })?;
        ensure(other_end.cells.len() == cells.len(), Flaw::LengthsDiffer { peer })?;
        other_end.met = true;
        let (our_end, their_end) = ((rank, cells), (peer, other_end.cells.clone()));
        theirs.unmet -= 1;
        if theirs.unmet == 0 {
            self.runnable.push_back(peer);
        }
        match access {
            Access::Read => self.deliver(our_end, their_end),
            Access::Write => self.deliver(their_end, our_end),
        }
        Ok(())
    }

    fn deliver(
        &mut self,
        (sender, from): (usize, Range<usize>),
        (receiver, into): (usize, Range<usize>),
    ) {
        let (source, target) = (self.topology.host(sender), self.topology.host(receiver));
        if source != target {
            self.traffic.sent[source] += from.len();
            self.traffic.received[target] += from.len();
        }
        // The sender has not passed a wait since it posted, so it knows no more than it did then.
        let news = self.runners[sender].heard.clone();
        self.runners[receiver].arrived.push(news);
        let [sender, receiver] = self.ranks.get_disjoint_mut([sender, receiver]).unwrap();
        receiver.memory.deliver(into, &sender.memory, from);
    }
}

/// A set of ranks that is cheap to clone.
#[derive(Clone)]
pub struct RankSet {
    words: Rc<[u64]>,
    missing: usize,
}

impl RankSet {
    pub fn only(rank: usize, size: usize) -> RankSet {
        let word = |index| u64::from(index == rank / 64) << (rank % 64);
        RankSet { words: (0..size.div_ceil(64)).map(word).collect(), missing: size - 1 }
    }

    pub fn contains(&self, rank: usize) -> bool {
        self.words[rank / 64] >> (rank % 64) & 1 == 1
    }

    fn extend(&mut self, other: &RankSet) {
        if self.missing == 0 {
            return;
        }
        for (ours, theirs) in Rc::make_mut(&mut self.words).iter_mut().zip(&*other.words) {
            self.missing -= (theirs & !*ours).count_ones() as usize;
            *ours |= theirs;
        }
    }
}
