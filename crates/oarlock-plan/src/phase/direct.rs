//! Direct reduction, for folds in rank order: no partial result ever travels.
//!
//! A segment has one *block* for each host. Every rank sends its raw values for a block straight
//! to that host's leader, which folds them all in one step. A leader therefore needs scratch for
//! a block from every rank, and blocks shrink as the group grows.

use crate::group::{Group, Levels};
use crate::script::Script;
use crate::tuning::WINDOW;
use crate::{Operand, Region};

/// Leaves the fold of all ranks' `input(h)` in `into` on the leader of host h.
pub(crate) fn reduce_scatter(
    script: &mut Script,
    levels: &Levels,
    input: impl Fn(usize) -> Region,
    into: Region,
) {
    let leaders = levels.leaders;
    let me = levels.local.rank(levels.local.me);
    let own = input(leaders.me);
    let mut operands = vec![Operand::raw(own); leaders.weight(0..leaders.len)];
    for distance in 0..leaders.len {
        if levels.leads() {
            for &rank in leaders.ranks_of(leaders.behind(distance)) {
                if rank != me {
                    operands[rank].region = script.scratch(own.len);
                    script.recv(rank, operands[rank].region);
                }
            }
        }
        let host = leaders.ahead(distance);
        if leaders.rank(host) != me {
            script.send(leaders.rank(host), input(host));
        }
        close_window(script, distance);
    }
    script.wait();
    if levels.leads() {
        script.reduce(operands, into);
    }
}

/// Brings each member's `block` to member 0. Leaves transfers open.
pub(crate) fn gather(script: &mut Script, group: Group, block: impl Fn(usize) -> Region) {
    if group.me != 0 {
        return script.send(group.rank(0), block(group.me));
    }
    for member in 1..group.len {
        script.recv(group.rank(member), block(member));
        close_window(script, member);
    }
}

fn close_window(script: &mut Script, peers_served: usize) {
    if peers_served > 0 && peers_served.is_multiple_of(WINDOW) {
        script.wait();
    }
}
