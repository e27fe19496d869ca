//! The ring: the fewest bytes and two network peers, at the price of a round for each host.
//!
//! A segment has one *block* for each host. In each round a leader sends one block to the next
//! leader while it receives another from the previous one. The ranks within a host contribute or
//! receive each block as it passes, so a leader holds only a few blocks at a time.

use super::tree::Tree;
use crate::group::Levels;
use crate::script::Script;
use crate::{Operand, Region};

/// Leaves the fold of all ranks' `input(h)` in `into` on the leader of host h.
pub(crate) fn reduce_scatter(
    script: &mut Script,
    levels: &Levels,
    block_len_max: usize,
    input: impl Fn(usize) -> Region,
    into: Region,
) {
    let (ring, host) = (levels.leaders, Tree::within_host(levels.local));
    // One slot fills while the other is being sent.
    let slots = [script.scratch(block_len_max), script.scratch(block_len_max)];
    let mut outgoing: Option<Operand> = None;
    let mut ranks_behind = 0;
    for round in 1..=ring.len {
        let block = input(ring.behind(round));
        let slot = slots[round % 2].slice(0..block.len);
        let incoming = outgoing.map(|outgoing| {
            script.recv(ring.rank(ring.behind(1)), slot);
            script.send(ring.rank(ring.ahead(1)), outgoing.region);
            Operand { region: slot, ranks: ranks_behind }
        });
        outgoing = script.scoped(|script| {
            let mut operands = host.collect(script, vec![Operand::raw(block)])?;
            operands.extend(incoming);
            Some(script.combine(operands, if round == ring.len { into } else { slot }))
        });
        ranks_behind += ring.ranks_of(ring.behind(round)).len();
    }
}

/// Spreads `block(h)` from the leader of host h to every rank.
pub(crate) fn all_gather(script: &mut Script, levels: &Levels, block: impl Fn(usize) -> Region) {
    let (ring, host) = (levels.leaders, Tree::within_host(levels.local));
    for round in 0..ring.len {
        let held = block(ring.behind(round));
        if levels.leads() && round + 1 < ring.len {
            script.recv(ring.rank(ring.behind(1)), block(ring.behind(round + 1)));
            script.send(ring.rank(ring.ahead(1)), held);
        }
        host.broadcast(script, held);
        script.wait();
    }
}
