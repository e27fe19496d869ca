//! Measures what it costs to make a plan and its steps for a small message.
//!
//!     cargo run --release -p oarlock-plan --example overhead

use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use oarlock_plan::{Collective, Counts, Fold, Plan, Request, Topology};

const BATCHES: usize = 200;
const CALLS: u32 = 200;

fn main() {
    let (count, counts) = (16, Counts::Even(16));
    let collectives = [
        ("barrier", Collective::Barrier),
        ("all_reduce", Collective::AllReduce { count }),
        ("broadcast", Collective::Broadcast { count, root: 0 }),
        ("all_gather", Collective::AllGather { counts: counts.clone() }),
        ("reduce_scatter", Collective::ReduceScatter { counts: counts.clone() }),
        ("all_to_all", Collective::AllToAll { send: counts.clone(), recv: counts }),
    ];
    let placements: [&[usize]; 4] =
        [&[0, 1], &[0, 0, 1, 1], &[0, 0, 0, 0, 1, 1, 1, 1], &[0, 1, 2, 3, 4, 5, 6, 7]];

    println!("| Nanoseconds on rank 0 | 2 hosts of 1 | 2 of 2 | 2 of 4 | 8 of 1 |");
    println!("|---|--:|--:|--:|--:|");
    for (name, collective) in collectives {
        let request = Request { collective, element_bytes: 4, fold: Fold::Any, in_place: false };
        let times = placements.map(|hosts| least_ns(&request, hosts).to_string());
        println!("| {name} | {} |", times.join(" | "));
    }
}

/// The mean of the fastest batch, which other processes have disturbed least.
fn least_ns(request: &Request, hosts: &[usize]) -> u128 {
    let topology = Arc::new(Topology::new(hosts));
    let batch = |_| {
        let start = Instant::now();
        for _ in 0..CALLS {
            let plan = Plan::new(black_box(request).clone(), &topology, 0);
            (0..plan.segments()).for_each(|segment| _ = black_box(plan.steps(segment)));
        }
        (start.elapsed() / CALLS).as_nanos()
    };
    (0..BATCHES).map(batch).min().unwrap()
}
