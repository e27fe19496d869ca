//! The checker passes every algorithm of every collective.

use oarlock_plan::{Algorithm, Collective, Counts, Fold};

use crate::call::{Call, KINDS, Kind, Parts, Random, hosts_of};

/// Proves every algorithm for every collective, with drawn counts, roots, chunks and aliasing.
fn prove_all(hosts: &[usize], random: &mut Random) {
    for kind in KINDS {
        // A tensor that is cut into a block for each host must be long enough to fill them.
        let whole = matches!(kind, Kind::AllReduce(_) | Kind::Reduce(_) | Kind::Broadcast);
        let longest = if whole { hosts.len() + 5 } else { 3 };
        let chunk_len = if whole { longest.div_ceil(4) } else { 2 };
        let even = Parts::Even(1 + random.below(longest));
        let parts = match kind {
            // Which algorithms serve an all-to-all depends on this.
            Kind::AllToAll => vec![even, Parts::UpTo(longest)],
            _ if whole || random.coin() => vec![even],
            _ => vec![Parts::UpTo(longest)],
        };
        for parts in parts {
            let call = Call::new(hosts, kind, parts, random).in_place(|| random.coin());
            for &algorithm in call.candidates() {
                call.prove(&call.forced(algorithm, 1 + random.below(chunk_len)));
            }
        }
    }
}

#[test]
fn one_to_64_ranks_on_a_host_each() {
    for size in 1..=64 {
        prove_all(&hosts_of(&vec![1; size]), &mut Random(size as u64));
    }
}

#[test]
fn one_to_64_ranks_on_one_host() {
    for size in 1..=64 {
        prove_all(&hosts_of(&[size]), &mut Random(size as u64));
    }
}

#[test]
fn two_to_64_ranks_strewn_over_hosts() {
    for size in 2..=64 {
        let random = &mut Random(size as u64);
        let hosts = 2 + random.below(size / 2);
        prove_all(&random.placement(size, hosts), random);
    }
}

#[test]
fn odd_topologies() {
    let widths: [&[usize]; 7] = [
        &[1, 63],
        &[63, 1],
        &[8, 9],
        &[1, 1, 1, 20, 1, 1],
        &[1, 2, 3, 4, 5, 6, 7],
        &[3; 11],
        &[8; 8],
    ];
    let random = &mut Random(1);
    for widths in widths {
        prove_all(&hosts_of(widths), random);
    }
    prove_all(&(0..23).map(|rank| rank % 5).collect::<Vec<_>>(), random);
    prove_all(&[usize::MAX, 7, 7, usize::MAX, 0, 7], random);
}

#[test]
fn every_placement_of_up_to_five_ranks_at_every_small_count() {
    let random = &mut Random(2);
    for hosts in (1..=5).flat_map(placements) {
        for (kind, count) in KINDS.into_iter().flat_map(|kind| (0..=7).map(move |n| (kind, n))) {
            for in_place in [false, true] {
                let call =
                    Call::new(&hosts, kind, Parts::Even(count), random).in_place(|| in_place);
                for &algorithm in call.candidates() {
                    call.prove(&call.forced(algorithm, 1));
                    call.prove(&call.forced(algorithm, 3));
                }
            }
        }
    }
}

/// Every way to share out `size` ranks among hosts.
fn placements(size: usize) -> Vec<Vec<usize>> {
    if size == 1 {
        return vec![vec![0]];
    }
    let extend = |hosts: Vec<usize>| {
        (0..=hosts.iter().max().unwrap() + 1).map(move |host| [&hosts[..], &[host]].concat())
    };
    placements(size - 1).into_iter().flat_map(extend).collect()
}

#[test]
fn uneven_all_to_all_in_place() {
    for size in [2, 7, 20] {
        let mut call = Call::even(&hosts_of(&vec![1; size]), Kind::AllToAll, 0);
        for (rank, request) in call.requests.iter_mut().enumerate() {
            let counts =
                Counts::Uneven((0..size).map(|peer| (rank + 1) * (peer + 1) % 13).collect());
            request.collective = Collective::AllToAll { send: counts.clone(), recv: counts };
            request.in_place = rank % 3 != 2;
        }
        call.prove(&call.forced(Algorithm::Pairwise, 2));
    }
}

/// Huge elements make the cost model see up to 64 MiB where the checker sees few symbols.
#[test]
fn the_chosen_plans_from_bytes_to_many_megabytes() {
    let random = &mut Random(3);
    for _ in 0..100 {
        let size = 1 + random.below(20);
        let hosts = 1 + random.below(2 * size);
        let hosts = random.placement(size, hosts);
        for kind in KINDS {
            let longest = 1 << random.below(9);
            let parts = if random.coin() { Parts::Even(longest) } else { Parts::UpTo(longest) };
            let call = Call::new(&hosts, kind, parts, random).element_bytes(1 << random.below(18));
            let call = call.in_place(|| random.coin());
            call.prove(&call.chosen());
        }
    }
}

/// Proves each algorithm that `wanted` lets through, on one element for each block.
fn prove_at_scale(hosts: &[usize], wanted: impl Fn(Kind, Algorithm) -> bool) {
    let random = &mut Random(hosts.len() as u64);
    for kind in KINDS {
        for &algorithm in Call::even(hosts, kind, 1).candidates() {
            if wanted(kind, algorithm) {
                let in_blocks = matches!(kind, Kind::AllReduce(_) | Kind::Reduce(_))
                    && matches!(
                        algorithm,
                        Algorithm::Ring | Algorithm::Direct | Algorithm::HalvingDoubling
                    );
                let count = if in_blocks { hosts.iter().max().unwrap() + 1 } else { 1 };
                let call = Call::new(hosts, kind, Parts::Even(count), random);
                let call = call.in_place(|| random.coin());
                call.prove(&call.forced(algorithm, count));
            }
        }
    }
}

#[test]
fn reductions_on_a_thousand_ranks_strewn_over_hosts() {
    prove_at_scale(&Random(4).placement(1000, 12), |kind, _| reduces(kind));
}

#[test]
fn copies_on_a_thousand_ranks_strewn_over_hosts() {
    prove_at_scale(&Random(5).placement(1000, 12), |kind, _| !reduces(kind));
}

fn reduces(kind: Kind) -> bool {
    matches!(kind, Kind::AllReduce(_) | Kind::Reduce(_) | Kind::ReduceScatter(_))
}

/// The collectives whose data does not grow with the square of the group.
#[test]
fn four_thousand_and_96_ranks() {
    prove_at_scale(&hosts_of(&[64; 64]), |kind, algorithm| {
        !matches!(kind, Kind::AllGather | Kind::ReduceScatter(_) | Kind::AllToAll)
            && (kind, algorithm) != (Kind::AllReduce(Fold::RankOrder), Algorithm::Bruck)
    });
    prove_at_scale(&hosts_of(&[1; 4096]), |kind, algorithm| {
        matches!(kind, Kind::Barrier | Kind::Broadcast | Kind::Reduce(Fold::Any))
            || algorithm == Algorithm::RecursiveDoubling
    });
}

#[test]
#[ignore = "takes minutes and gigabytes"]
fn everything_at_a_thousand_and_at_4096_ranks() {
    prove_at_scale(&hosts_of(&[1; 1000]), |_, _| true);
    prove_at_scale(&hosts_of(&[16; 256]), |_, _| true);
}
