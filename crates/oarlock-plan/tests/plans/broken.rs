//! The checker catches plans that are broken on purpose, and names what is wrong.

use oarlock_plan::{Algorithm, Buffer, Fold, Operand, Region, Step};

use crate::call::{Call, KINDS, Kind, hosts_of};
use crate::checker::{Flaw, check, check_edited};

const ALL_REDUCE: Kind = Kind::AllReduce(Fold::Any);

/// Four hosts of one rank.
fn flat(kind: Kind, count: usize) -> Call {
    Call::even(&[0, 1, 2, 3], kind, count)
}

/// What the checker finds once `edit` has been at the steps, in blocks of four elements.
fn flaw(call: &Call, algorithm: Algorithm, edit: impl FnMut(usize, usize, &mut Vec<Step>)) -> Flaw {
    let plans = call.forced(algorithm, 4);
    call.prove(&plans);
    check_edited(&call.topology, &call.requests, &plans, edit).unwrap_err().flaw
}

/// Edits rank 1 of a recursive doubling, whose steps are twice Recv, Send, Wait, Reduce.
fn doubling_flaw(edit: impl Fn(&mut Vec<Step>)) -> Flaw {
    flaw(&flat(ALL_REDUCE, 4), Algorithm::RecursiveDoubling, |rank, _, steps| {
        if rank == 1 {
            edit(steps);
        }
    })
}

fn operands(step: &mut Step) -> &mut Vec<Operand> {
    let Step::Reduce { from, .. } = step else { panic!("{step:?} folds nothing") };
    from
}

/// The region that a step writes, or else sends.
fn region(step: &mut Step) -> Option<&mut Region> {
    match step {
        Step::Send { from, .. } => Some(from),
        Step::Recv { into, .. } | Step::Reduce { into, .. } | Step::Copy { into, .. } => Some(into),
        Step::Wait => None,
    }
}

#[test]
fn an_input_left_out() {
    let flaw = doubling_flaw(|steps| operands(&mut steps[7]).truncate(1));
    assert_eq!(flaw, Flaw::WrongResult { part: 0, offset: 0 });
}

#[test]
fn one_input_twice_in_place_of_another() {
    let flaw = doubling_flaw(|steps| operands(&mut steps[3])[0] = operands(&mut steps[3])[1]);
    assert_eq!(flaw, Flaw::WrongResult { part: 0, offset: 0 });
}

#[test]
fn partners_that_fold_in_different_orders() {
    let flaw = doubling_flaw(|steps| operands(&mut steps[7]).reverse());
    assert_eq!(flaw, Flaw::OtherBits { offset: 0 });
}

#[test]
fn an_operand_that_miscounts_its_ranks() {
    let flaw = doubling_flaw(|steps| operands(&mut steps[7])[1].ranks = 1);
    assert!(matches!(flaw, Flaw::WrongWeight(_)), "{flaw:?}");
}

#[test]
fn a_fold_before_its_operand_has_arrived() {
    assert!(matches!(doubling_flaw(|steps| steps.swap(2, 3)), Flaw::InUse(_)));
    assert!(matches!(doubling_flaw(|steps| steps[..4].rotate_right(1)), Flaw::FoldsGarbage(_)));
}

#[test]
fn a_write_to_the_input() {
    let flaw = doubling_flaw(|steps| region(&mut steps[3]).unwrap().buffer = Buffer::Input(0));
    assert!(matches!(flaw, Flaw::WritesInput(_)), "{flaw:?}");
}

#[test]
fn more_scratch_than_declared() {
    let flaw = doubling_flaw(|steps| region(&mut steps[0]).unwrap().offset = 1);
    assert!(matches!(flaw, Flaw::NoSuchRegion(_)), "{flaw:?}");
}

#[test]
fn a_send_shorter_than_its_receive() {
    let flaw = doubling_flaw(|steps| region(&mut steps[1]).unwrap().len -= 1);
    assert_eq!(flaw, Flaw::LengthsDiffer { peer: 0 });
}

#[test]
fn an_empty_send_that_nobody_receives() {
    let from = Region { buffer: Buffer::Scratch, offset: 0, len: 0 };
    let send =
        |peer| move |steps: &mut Vec<_>| steps.extend([Step::Send { peer, from }, Step::Wait]);
    assert_eq!(doubling_flaw(send(2)), Flaw::Deadlock { peer: 2 });
    assert_eq!(doubling_flaw(send(1)), Flaw::NoSuchPeer(1));
}

#[test]
fn a_ring_that_needs_buffers() {
    let flaw = flaw(&flat(Kind::AllGather, 4), Algorithm::Ring, |_, _, steps| {
        let recv = steps.iter().position(|step| matches!(step, Step::Recv { .. })).unwrap();
        steps.swap(recv, recv + 1);
        steps.insert(recv + 1, Step::Wait);
    });
    assert_eq!(flaw, Flaw::Deadlock { peer: 1 });
}

#[test]
fn a_segment_that_ends_with_a_transfer_open() {
    let flaw = flaw(&flat(Kind::Gather, 2), Algorithm::Pairwise, |_, _, steps| _ = steps.pop());
    assert_eq!(flaw, Flaw::TransferLeftOpen);
}

#[test]
fn segments_that_race_for_the_same_elements() {
    let flaw = flaw(&flat(Kind::Broadcast, 8), Algorithm::Chain, |_, _, steps| {
        steps.iter_mut().filter_map(region).for_each(|region| region.offset = 0);
    });
    assert!(matches!(flaw, Flaw::SharedBySegments(_)), "{flaw:?}");
}

#[test]
fn a_plan_that_forgets_that_it_is_in_place() {
    let plans_apart = flat(Kind::AllToAll, 2).forced(Algorithm::Pairwise, 4);
    let call = flat(Kind::AllToAll, 2).in_place(|| true);
    let flaw = check(&call.topology, &call.requests, &plans_apart).unwrap_err().flaw;
    assert!(matches!(flaw, Flaw::InUse(_) | Flaw::Misfit(_)), "{flaw:?}");
}

#[test]
fn a_rank_order_fold_in_another_order() {
    let call = flat(Kind::ReduceScatter(Fold::RankOrder), 2);
    let flaw = flaw(&call, Algorithm::Direct, |_, _, steps| {
        operands(steps.last_mut().unwrap()).swap(1, 2);
    });
    assert_eq!(flaw, Flaw::NotRankOrder);
}

#[test]
fn a_barrier_that_is_a_round_short() {
    let call = flat(Kind::Barrier, 0);
    let flaw = flaw(&call, Algorithm::Dissemination, |_, _, steps| steps.truncate(3));
    assert_eq!(flaw, Flaw::NeverHeardFrom(2));
}

#[test]
fn an_empty_all_reduce_that_skips_its_messages() {
    let flaw = flaw(&flat(ALL_REDUCE, 0), Algorithm::Ring, |_, _, steps| steps.clear());
    assert_eq!(flaw, Flaw::NeverHeardFrom(1));
}

#[test]
fn the_loss_of_any_one_step_that_moves_data() {
    let moves_data = |step: &mut Step| region(step).is_some_and(|region| region.len > 0);
    for kind in KINDS {
        let call = Call::even(&hosts_of(&[2, 1, 3]), kind, 5);
        for &algorithm in call.candidates() {
            let plans = call.forced(algorithm, 8);
            for (victim, plan) in plans.iter().enumerate() {
                for (index, mut step) in plan.steps(0).into_iter().enumerate() {
                    let drop_it = |rank, segment, steps: &mut Vec<Step>| {
                        if (rank, segment) == (victim, 0) {
                            steps.remove(index);
                        }
                    };
                    let passed =
                        check_edited(&call.topology, &call.requests, &plans, drop_it).is_ok();
                    assert!(!(passed && moves_data(&mut step)), "{step:?} of {plan:?}");
                }
            }
        }
    }
}
