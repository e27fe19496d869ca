//! Each collective as a composition of phases.
//!
//! Most go up the tree within each host, across the leaders, and down the tree again. Where each
//! rank is its own host, the trees have one member and write no steps.

use crate::group::{Group, Levels};
use crate::packing::Packing;
use crate::phase::butterfly::Butterfly;
use crate::phase::pairwise::{Pair, Pairwise};
use crate::phase::tree::{Shape, Tree};
use crate::phase::{bruck, direct, ring};
use crate::schedule::pairwise_window;
use crate::script::Script;
use crate::{Algorithm, Buffer, Collective, Counts, Fold, Operand, Plan, Region, Step, Topology};

pub(crate) fn steps(plan: &Plan, index: usize) -> Vec<Step> {
    let (topology, rank, algorithm) = (&*plan.topology, plan.rank, plan.algorithm());
    let segment = Segment { plan, topology, rank, algorithm, index };
    let mut written = Script::new();
    let script = &mut written;
    match plan.request.collective {
        Collective::Barrier => segment.barrier(script),
        Collective::AllReduce { count } => segment.all_reduce(script, count),
        Collective::Reduce { count, root } => segment.reduce(script, count, root),
        Collective::Broadcast { count, root } => segment.broadcast(script, count, root),
        Collective::AllGather { ref counts } => segment.all_gather(script, counts),
        Collective::ReduceScatter { ref counts } => segment.reduce_scatter(script, counts),
        Collective::AllToAll { ref send, ref recv } => segment.all_to_all(script, send, recv),
        Collective::Gather { count, root, ref counts } => {
            let own = Region::whole(Buffer::Input(0), count);
            segment.star(script, root, |peer| Pair {
                peer,
                send: (peer == root).then_some(own),
                recv: (rank == root).then(|| Region::whole(Buffer::Output(peer), counts.of(peer))),
            });
        }
        Collective::Scatter { count, root, ref counts } => {
            let own = Region::whole(Buffer::Output(0), count);
            segment.star(script, root, |peer| Pair {
                peer,
                send: (rank == root).then(|| Region::whole(Buffer::Input(peer), counts.of(peer))),
                recv: (peer == root).then_some(own),
            });
        }
    }
    written.finish()
}

struct Segment<'a> {
    plan: &'a Plan,
    topology: &'a Topology,
    rank: usize,
    algorithm: Algorithm,
    index: usize,
}

impl<'a> Segment<'a> {
    fn barrier(&self, script: &mut Script) {
        let levels = self.fixed_levels();
        let host = Tree::within_host(levels.local);
        host.gather(script, |_| Region::EMPTY);
        if levels.leads() {
            bruck::all_gather(script, levels.leaders, |_| Region::EMPTY);
        }
        host.broadcast(script, Region::EMPTY);
    }

    fn all_reduce(&self, script: &mut Script, count: usize) {
        let (input, output) = (self.input(0, count), self.output(0, count));
        match self.algorithm {
            Algorithm::Ring | Algorithm::Direct => {
                let levels = self.levels(None);
                let hosts = levels.leaders.len;
                let own = output.block(levels.leaders.me, hosts);
                self.reduce_blocks(script, &levels, |host| input.block(host, hosts), own);
                ring::all_gather(script, &levels, |host| output.block(host, hosts));
            }
            Algorithm::Bruck => {
                let levels = self.fixed_levels();
                let packing = self.pack_on_leaders(script, &levels, input, |_| input.len);
                if levels.leads() {
                    self.fold_in_rank_order(script, |rank| packing.part(rank), output);
                }
                Tree::within_host(levels.local).broadcast(script, output);
            }
            _ => {
                let levels = self.levels(None);
                let host = Tree::within_host(levels.local);
                if let Some(held) = host.reduce(script, input, output) {
                    let butterfly = Butterfly::new(levels.leaders);
                    match self.algorithm {
                        Algorithm::HalvingDoubling => {
                            butterfly.halving_doubling(script, held, output)
                        }
                        _ => butterfly.recursive_doubling(script, held, output),
                    }
                }
                host.broadcast(script, output);
            }
        }
    }

    fn reduce(&self, script: &mut Script, count: usize, root: usize) {
        let (input, output) = (self.input(0, count), self.output(0, count));
        let levels = self.levels(Some(root));
        if self.algorithm == Algorithm::Direct {
            let (me, hosts) = (levels.leaders.me, levels.leaders.len);
            let own = output.block(me, hosts);
            let own = if self.rank == root { own } else { script.scratch(own.len) };
            direct::reduce_scatter(script, &levels, |host| input.block(host, hosts), own);
            if levels.leads() {
                let block = |host| if host == me { own } else { output.block(host, hosts) };
                direct::gather(script, levels.leaders, block);
            }
        } else if self.plan.request.fold == Fold::RankOrder {
            let packing = Packing::new(script, self.topology, root, |_| input.len);
            script.copy(input, packing.part(self.rank));
            let everyone = Group::everyone(self.topology, self.rank, root);
            Tree::new(everyone, Shape::Binomial).gather(script, |run| packing.places(root, run));
            if self.rank == root {
                self.fold_in_rank_order(script, |rank| packing.part(rank), output);
            }
        } else {
            let across = Tree::new(levels.leaders, self.algorithm.shape());
            let operands = Tree::within_host(levels.local)
                .collect(script, vec![Operand::raw(input)])
                .and_then(|operands| across.collect(script, operands));
            if let Some(operands) = operands {
                script.reduce(operands, output);
            }
        }
    }

    fn broadcast(&self, script: &mut Script, count: usize, root: usize) {
        let (data, levels) = (self.output(0, count), self.levels(Some(root)));
        if levels.leads() {
            Tree::new(levels.leaders, self.algorithm.shape()).broadcast(script, data);
        }
        Tree::within_host(levels.local).broadcast(script, data);
    }

    fn all_gather(&self, script: &mut Script, counts: &Counts) {
        let input = self.input(0, counts.of(self.rank));
        let output = |rank| self.output(rank, counts.of(rank));
        if self.algorithm == Algorithm::Ring {
            let levels = self.levels(None);
            if self.owner(levels.leaders.me) == Some(self.rank) && !self.plan.request.in_place {
                script.copy(input, output(self.rank));
            }
            ring::all_gather(script, &levels, |host| {
                self.owner(host).map_or(Region::EMPTY, output)
            });
        } else {
            let levels = self.fixed_levels();
            let packing = self.pack_on_leaders(script, &levels, input, |rank| output(rank).len);
            Tree::within_host(levels.local).broadcast(script, packing.all);
            for rank in 0..self.topology.size() {
                script.copy(packing.part(rank), output(rank));
            }
        }
    }

    fn reduce_scatter(&self, script: &mut Script, counts: &Counts) {
        let input = |rank| self.input(rank, counts.of(rank));
        let output = self.output(0, counts.of(self.rank));
        match self.algorithm {
            Algorithm::Ring | Algorithm::Direct => {
                let levels = self.levels(None);
                let own = self.owner(levels.leaders.me).map_or(Region::EMPTY, |_| output);
                let block = |host| self.owner(host).map_or(Region::EMPTY, input);
                self.reduce_blocks(script, &levels, block, own);
            }
            Algorithm::Bruck => {
                let arrived = self.bruck_all_to_all(script, input);
                self.fold_in_rank_order(script, |rank| arrived(rank).slice(0..output.len), output);
            }
            _ => {
                let levels = self.fixed_levels();
                let host = Tree::within_host(levels.local);
                let packing = Packing::new(script, self.topology, 0, |rank| input(rank).len);
                for rank in 0..self.topology.size() {
                    script.copy(input(rank), packing.part(rank));
                }
                if let Some(held) = host.reduce(script, packing.all, packing.all) {
                    let butterfly = Butterfly::new(levels.leaders);
                    butterfly.reduce_scatter(script, held, |run| packing.hosts(run));
                }
                host.scatter(script, |run| packing.places(levels.local.rank(0), run));
                script.copy(packing.part(self.rank), output);
            }
        }
    }

    fn all_to_all(&self, script: &mut Script, send: &Counts, recv: &Counts) {
        let size = self.topology.size();
        if self.algorithm == Algorithm::Bruck {
            let arrived = self.bruck_all_to_all(script, |rank| self.input(rank, send.of(rank)));
            for rank in 0..size {
                let output = self.output(rank, recv.of(rank));
                script.copy(arrived(rank).slice(0..output.len), output);
            }
        } else {
            // Ranks meet in the round that is their sum, so both ways of a pair share a window.
            let peers = (0..size).map(|round| (round + size - self.rank) % size);
            let pair = |peer| Pair {
                peer,
                send: Some(Region::whole(Buffer::Input(peer), send.of(peer))),
                recv: Some(Region::whole(Buffer::Output(peer), recv.of(peer))),
            };
            self.pairwise().exchange(script, peers.map(pair));
        }
    }

    /// Pairs the root with every rank, and every other rank with the root.
    fn star(&self, script: &mut Script, root: usize, pair: impl Fn(usize) -> Pair) {
        let size = self.topology.size();
        // The root's own copy comes last, while its transfers are under way.
        let offsets = if self.rank == root { 1..=size } else { 0..=0 };
        self.pairwise().exchange(script, offsets.map(|offset| pair((root + offset) % size)));
    }

    /// Leaves the fold of all ranks' `block(h)` in `into` on the leader of host h.
    fn reduce_blocks(
        &self,
        script: &mut Script,
        levels: &Levels,
        block: impl Fn(usize) -> Region,
        into: Region,
    ) {
        if self.algorithm == Algorithm::Ring {
            ring::reduce_scatter(script, levels, self.plan.schedule.block_len, block, into);
        } else {
            direct::reduce_scatter(script, levels, block, into);
        }
    }

    /// Gives every leader every rank's `input`.
    fn pack_on_leaders(
        &self,
        script: &mut Script,
        levels: &Levels,
        input: Region,
        len_of_rank: impl Fn(usize) -> usize,
    ) -> Packing<'a> {
        let leader = levels.local.rank(0);
        let packing = Packing::new(script, self.topology, leader, len_of_rank);
        script.copy(input, packing.part(self.rank));
        Tree::within_host(levels.local).gather(script, |run| packing.places(leader, run));
        if levels.leads() {
            bruck::all_gather(script, levels.leaders, |run| packing.hosts(run));
        }
        packing
    }

    /// Returns a function that finds the padded part from a rank.
    fn bruck_all_to_all<Input: Fn(usize) -> Region>(
        &self,
        script: &mut Script,
        input: Input,
    ) -> impl Fn(usize) -> Region + use<'a, Input> {
        let (topology, slot_len) = (self.topology, self.plan.schedule.block_len);
        let everyone = Group::everyone(topology, self.rank, 0);
        let slots = bruck::all_to_all(script, everyone, slot_len, input);
        move |rank| slots.chunk(everyone.behind(topology.position(rank)), slot_len)
    }

    fn fold_in_rank_order(&self, script: &mut Script, raw: impl Fn(usize) -> Region, into: Region) {
        script.reduce((0..self.topology.size()).map(raw).map(Operand::raw).collect(), into);
    }

    fn pairwise(&self) -> Pairwise {
        Pairwise {
            rank: self.rank,
            segment: self.index,
            chunk_len: self.plan.schedule.block_len,
            window: pairwise_window(self.plan.request.element_bytes),
            in_place: self.plan.request.in_place,
        }
    }

    fn turn(&self) -> usize {
        self.index % self.topology.widest()
    }

    fn levels(&self, root: Option<usize>) -> Levels<'a> {
        Levels::new(self.topology, self.rank, self.turn(), root)
    }

    /// Each host's lowest rank leads, as a [`Packing`] needs.
    fn fixed_levels(&self) -> Levels<'a> {
        Levels::new(self.topology, self.rank, 0, None)
    }

    /// The rank whose part is a host's block in this column. It is the host's leader, so the part
    /// needs no hop within the host. A narrow host has none in the later columns.
    fn owner(&self, host: usize) -> Option<usize> {
        self.topology.ranks_on(host).get(self.turn()).copied()
    }

    fn input(&self, part: usize, count: usize) -> Region {
        self.slice(Buffer::Input(part), count)
    }

    fn output(&self, part: usize, count: usize) -> Region {
        self.slice(Buffer::Output(part), count)
    }

    /// This segment's share of a part.
    fn slice(&self, buffer: Buffer, count: usize) -> Region {
        let schedule = &self.plan.schedule;
        Region::whole(buffer, count).chunk(self.index / schedule.columns, schedule.slice_len)
    }
}
