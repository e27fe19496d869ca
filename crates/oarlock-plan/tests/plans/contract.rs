//! What the executor and the user may rely on, beyond a right result.

use oarlock_plan::{Algorithm, Buffer, Collective, Counts, Fold, Plan, Step};

use crate::call::{Call, KINDS, Kind, Parts, Random, hosts_of};
use crate::checker::{Flaw, check};

const MIB: usize = 1 << 20;

/// The direction, peer and length of each transfer, by segment.
fn messages(plan: &Plan) -> Vec<Vec<(bool, usize, usize)>> {
    let message = |step| match step {
        Step::Send { peer, from } => Some((true, peer, from.len)),
        Step::Recv { peer, into } => Some((false, peer, into.len)),
        _ => None,
    };
    let of_segment = |segment| plan.steps(segment).into_iter().filter_map(message).collect();
    (0..plan.segments()).map(of_segment).collect()
}

#[test]
fn in_place_changes_no_message() {
    for kind in KINDS {
        for count in [0, 3, 40_000, MIB] {
            let call = || Call::even(&hosts_of(&[3, 1, 2, 5]), kind, count);
            let [apart, in_place] = [false, true].map(|choice| call().in_place(|| choice).chosen());
            for (apart, in_place) in apart.iter().zip(&in_place) {
                assert_eq!(messages(apart), messages(in_place), "{apart:?}");
                assert_eq!(apart.lanes(), in_place.lanes(), "{apart:?}");
            }
        }
    }
}

#[test]
fn scratch_is_bounded_whatever_the_size() {
    let placements = [vec![1], vec![2, 2], vec![1; 7], vec![64, 3], vec![1; 4096], vec![64; 64]];
    for (widths, kind) in placements.iter().flat_map(|widths| KINDS.map(|kind| (widths, kind))) {
        let hosts = hosts_of(widths);
        for (count, element_bytes) in [(1, 16), (50_000, 4), (MIB + 1, 1), (1 << 34, 16)] {
            let call =
                Call::even(&hosts, kind, count).element_bytes(element_bytes).in_place(|| true);
            let plan = Plan::new(call.requests[0].clone(), &call.topology, 0);
            assert!((1..=8).contains(&plan.lanes()), "{plan:?}");
            assert!(plan.lanes() * plan.scratch_len() * element_bytes <= 8 * MIB, "{plan:?}");
            for step in plan.steps(0) {
                if let Step::Recv { into, .. } | Step::Copy { into, .. } = step {
                    let fits = into.offset + into.len <= plan.scratch_len();
                    assert!(fits || into.buffer != Buffer::Scratch, "{step:?} of {plan:?}");
                }
            }
        }
    }
}

#[test]
fn large_plans_are_pipelined() {
    for widths in [&[1, 1][..], &[2, 2], &[1; 5], &[3, 1, 4]] {
        for kind in KINDS.into_iter().filter(|&kind| kind != Kind::Barrier) {
            for plan in Call::even(&hosts_of(widths), kind, 4 * MIB).chosen() {
                assert!(plan.lanes() >= 4, "{plan:?}");
            }
        }
    }
}

#[test]
fn each_byte_crosses_the_network_once_per_host() {
    const COUNT: usize = 960;
    for widths in [&[2, 2][..], &[1, 7], &[9, 3], &[4, 1, 2], &[8, 3, 5, 1, 2]] {
        let (hosts, size) = (widths.len(), widths.iter().sum::<usize>());
        // 60 MiB, in plans of the cost model's choosing.
        let traffic = |kind| {
            let call = Call::even(&hosts_of(widths), kind, COUNT).element_bytes(64 << 10);
            call.prove(&call.chosen())
        };
        let foreign: Vec<usize> = widths.iter().map(|width| (size - width) * COUNT).collect();
        assert_eq!(traffic(Kind::AllGather).received, foreign);
        assert_eq!(traffic(Kind::ReduceScatter(Fold::Any)).sent, foreign);

        let mut once_but_for_the_root = vec![COUNT; hosts];
        once_but_for_the_root[0] = 0;
        for mut lens in [traffic(Kind::Broadcast).received, traffic(Kind::Reduce(Fold::Any)).sent] {
            lens.sort();
            assert_eq!(lens, once_but_for_the_root);
        }

        // All but a host's own share goes out to be reduced, and again reduced. For two hosts
        // that is the message once each way.
        let least = vec![2 * COUNT * (hosts - 1) / hosts; hosts];
        let all_reduce = traffic(Kind::AllReduce(Fold::Any));
        assert_eq!((&all_reduce.sent, &all_reduce.received), (&least, &least), "{widths:?}");
    }
}

#[test]
fn network_traffic_does_not_grow_with_the_ranks_on_a_host() {
    for kind in [Kind::AllReduce(Fold::Any), Kind::Reduce(Fold::Any), Kind::Broadcast] {
        let [thin, wide] =
            [[1; 5], [6, 1, 11, 2, 3]].map(|at| Call::even(&hosts_of(&at), kind, 120));
        for &algorithm in wide.candidates() {
            let total =
                |call: &Call| call.prove(&call.forced(algorithm, 8)).sent.iter().sum::<usize>();
            assert_eq!(total(&wide), total(&thin), "{kind:?} by {algorithm}");
        }
    }
}

#[test]
fn a_pair_that_disagrees_on_a_count_meets_with_different_lengths() {
    for (sent, expected) in (0..10).flat_map(|sent| (0..10).map(move |other| (sent, other))) {
        let mut call = Call::even(&[0, 1], Kind::AllToAll, 0);
        let counts = |to_0, to_1| Counts::Uneven(vec![to_0, to_1]);
        call.requests[0].collective =
            Collective::AllToAll { send: counts(1, sent), recv: counts(1, 2) };
        call.requests[1].collective =
            Collective::AllToAll { send: counts(2, 1), recv: counts(expected, 1) };
        let plans = call.forced(Algorithm::Pairwise, 3);
        match check(&call.topology, &call.requests, &plans) {
            Ok(_) => assert_eq!(sent, expected),
            Err(fault) => assert!(
                sent != expected && matches!(fault.flaw, Flaw::LengthsDiffer { .. }),
                "{sent} sent, {expected} expected: {fault:?}"
            ),
        }
    }
}

#[test]
fn counts_that_only_a_pair_knows_travel_pairwise() {
    let hosts = hosts_of(&[1; 64]);
    for kind in [Kind::AllToAll, Kind::Gather, Kind::Scatter] {
        let plans = Call::new(&hosts, kind, Parts::UpTo(1), &mut Random(6)).chosen();
        assert!(plans.iter().all(|plan| plan.algorithm() == Algorithm::Pairwise));
    }
}

#[test]
fn the_cost_model_trades_rounds_for_bytes_as_messages_grow() {
    use Algorithm::*;
    let chosen = |kind, hosts, bytes: usize| {
        Call::even(&hosts_of(&vec![2; hosts]), kind, bytes / 4).chosen()[0].algorithm()
    };
    let all_reduce = Kind::AllReduce(Fold::Any);
    assert_eq!(chosen(all_reduce, 64, 64), RecursiveDoubling);
    assert_eq!(chosen(all_reduce, 64, MIB), HalvingDoubling);
    assert_eq!(chosen(all_reduce, 6, 64 * MIB), Ring);
    assert_eq!(chosen(Kind::Broadcast, 64, 64), BinomialTree);
    assert_eq!(chosen(Kind::Broadcast, 8, 64 * MIB), Chain);
    assert_eq!(chosen(Kind::AllGather, 64, 64), Bruck);
    assert_eq!(chosen(Kind::AllGather, 6, 4 * MIB), Ring);
    assert_eq!(chosen(Kind::AllToAll, 64, 4), Bruck);
    assert_eq!(chosen(Kind::AllToAll, 64, MIB), Pairwise);
}
