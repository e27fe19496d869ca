//! Random inputs for every type and op.

use oarlock_reduce::{DType, Op, Reducer};
use oarlock_sys::Span;

use crate::reference;
use crate::support::{Random, assert_same, fold, fold_tree, pairs, sets, span};

/// Bytes that take every size of block, whatever the element.
const ALL_BLOCKS: usize = 128 + 32 + 16;

fn expected(dtype: DType, op: Op, inputs: &[Vec<u8>]) -> Vec<u8> {
    let sources: Vec<_> = inputs.iter().map(|input| (input.clone(), 1)).collect();
    reference::fold(dtype, op, &sources, inputs.len())
}

#[test]
fn folds_match_the_reference_at_every_length() {
    let mut random = Random(1);
    for (dtype, op) in pairs() {
        for ranks in [1, 2, 3, 5, 8, 70] {
            let size = dtype.size();
            let inputs = random.inputs(dtype, ranks, 1024 / size + 1);
            let want = expected(dtype, op, &inputs);
            let edges = [size, 16, 32, 64, 128, 160, 256, 1024];
            for bytes in edges.into_iter().flat_map(|edge| [edge - size, edge, edge + size]) {
                let inputs: Vec<_> = inputs.iter().map(|input| input[..bytes].to_vec()).collect();
                for set in sets() {
                    let case = format!("{} {dtype} {op}, {ranks} x {bytes} B", set.name());
                    assert_same(&fold(set, dtype, op, &inputs), &want[..bytes], &case);
                }
            }
        }
    }
}

#[test]
fn destinations_may_be_unaligned_or_sources_and_nothing_else_is_written() {
    const SLOT: usize = ALL_BLOCKS + 80;
    let mut random = Random(2);
    for (dtype, op) in pairs() {
        for (set, ranks) in sets().flat_map(|set| [1, 2, 3, 8].map(|ranks| (set, ranks))) {
            let reducer = Reducer::with_instructions(set, dtype, op, ranks).unwrap();
            let inputs = random.inputs(dtype, ranks, ALL_BLOCKS / dtype.size());
            let result = expected(dtype, op, &inputs);
            for into in 0..=ranks {
                let starts: Vec<_> = (0..ranks + 2).map(|i| i * SLOT + random.below(64)).collect();
                let mut memory = vec![0xa5; (ranks + 2) * SLOT];
                for (input, &start) in inputs.iter().zip(&starts) {
                    memory[start..][..ALL_BLOCKS].copy_from_slice(input);
                }
                let mut want = memory.clone();
                let whole = span(&mut memory);
                let slots: Vec<Span> =
                    starts.iter().map(|&at| whole.slice(at, ALL_BLOCKS)).collect();

                let also = (random.below(2) == 0).then(|| random.below(ranks + 2));
                match also {
                    Some(also) => reducer.fold_twice(&slots[..ranks], slots[into], slots[also]),
                    None => reducer.fold(&slots[..ranks], slots[into]),
                }
                for slot in also.into_iter().chain([into]) {
                    want[starts[slot]..][..ALL_BLOCKS].copy_from_slice(&result);
                }
                let case = format!("{} {dtype} {op}, {ranks} into {into}, {also:?}", set.name());
                assert_same(&memory, &want, &case);
            }
        }
    }
}

#[test]
fn every_step_of_a_tree_of_partials_matches_the_reference() {
    let mut random = Random(3);
    for (dtype, op) in pairs() {
        for (set, ranks) in sets().flat_map(|set| [1, 2, 3, 5, 8, 70].map(|ranks| (set, ranks))) {
            let reducer = Reducer::with_instructions(set, dtype, op, ranks).unwrap();
            if reducer.has_partials() {
                let inputs = random.inputs(dtype, ranks, ALL_BLOCKS / dtype.size());
                let case = format!("{} {dtype} {op}, {ranks} ranks", set.name());
                fold_tree(&mut random, reducer, &inputs, |sources, result| {
                    assert_same(result, &reference::fold(dtype, op, sources, ranks), &case);
                });
            }
        }
    }
}

#[test]
fn any_tree_gives_the_true_mean_where_sums_are_exact() {
    let mut random = Random(4);
    for (set, ranks) in sets().flat_map(|set| (1..40).chain([3000]).map(move |ranks| (set, ranks)))
    {
        let mut input = || (0..43).map(|_| random.below(2001) as f32 - 1000.0).collect();
        let inputs: Vec<Vec<f32>> = (0..ranks).map(|_| input()).collect();
        let mean = |i: usize| inputs.iter().map(|input| input[i]).sum::<f32>() / ranks as f32;
        let reducer = Reducer::with_instructions(set, DType::F32, Op::Avg, ranks).unwrap();
        let got = fold_tree(&mut random, reducer, &inputs, |_, _| ());
        assert_eq!(got, (0..43).map(mean).collect::<Vec<_>>(), "{} {ranks}", set.name());
    }
}
