//! A round robin: every pair meets once, and no rank is in two pairs of a round.

pub type Pair = [usize; 2];

/// `size - 1` rounds, or `size` if that is odd. A pair has its lower rank first.
pub fn all(size: usize) -> impl Iterator<Item = Vec<Pair>> {
    // An odd number of ranks sit in a circle. The one left over meets the last rank, if any.
    let circle = (size - 1) | 1;
    (0..circle).map(move |round| {
        let across = |step| [(round + step) % circle, (round + circle - step) % circle];
        let pairs = (1..=circle / 2).map(across).chain([[round, circle]]);
        pairs.map(|[a, b]| [a.min(b), a.max(b)]).filter(|pair| pair[1] < size).collect()
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn every_pair_meets_once_and_no_rank_twice_in_a_round() {
        for size in 2..40 {
            let rounds = Vec::from_iter(super::all(size));
            assert_eq!(rounds.len(), size - 1 + size % 2);
            for round in &rounds {
                assert_eq!(BTreeSet::from_iter(round.as_flattened()).len(), size / 2 * 2);
            }
            let mut pairs = rounds.concat();
            pairs.sort_unstable();
            let expected = (0..size).flat_map(|a| (a + 1..size).map(move |b| [a, b]));
            assert_eq!(pairs, Vec::from_iter(expected));
        }
    }
}
