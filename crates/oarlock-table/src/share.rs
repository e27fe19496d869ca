//! Dividing a batch among the shards, without moving its rows.

use crate::batch::{self, Payload};
use crate::hash::{SHARDS, shard_of};

/// A batch's keys, sorted by shard and otherwise in their order.
#[derive(Default)]
pub struct ByShard {
    keys: Vec<u64>,
    positions: Vec<u32>,
    starts: [usize; SHARDS + 1],
}

/// One shard's keys of a batch.
#[derive(Clone, Copy, Default)]
pub struct Share<'a> {
    pub keys: &'a [u64],
    /// Where each is in the batch.
    pub positions: &'a [u32],
    /// Of the whole batch.
    pub floats: &'a [f32],
}

impl ByShard {
    pub fn new(batch: &[u64]) -> ByShard {
        let shards = Vec::from_iter(batch.iter().map(|&key| shard_of(key) as u8));
        let mut starts = [0; SHARDS + 1];
        shards.iter().for_each(|&shard| starts[usize::from(shard) + 1] += 1);
        (0..SHARDS).for_each(|shard| starts[shard + 1] += starts[shard]);
        let (mut keys, mut positions) = (vec![0; batch.len()], vec![0; batch.len()]);
        let mut next = starts;
        for ((position, &key), shard) in (0..).zip(batch).zip(shards) {
            let at = &mut next[usize::from(shard)];
            (keys[*at], positions[*at]) = (key, position);
            *at += 1;
        }
        ByShard { keys, positions, starts }
    }

    pub fn share<'a>(&'a self, shard: usize, floats: &'a [f32]) -> Share<'a> {
        let range = self.starts[shard]..self.starts[shard + 1];
        Share { keys: &self.keys[range.clone()], positions: &self.positions[range], floats }
    }
}

impl<'a> Share<'a> {
    /// The floats that go with the key at this index of `keys`.
    #[inline(always)]
    pub fn row(&self, at: usize, width: usize) -> &'a [f32] {
        &self.floats[self.positions[at] as usize * width..][..width]
    }

    /// Passes the mean of several shares' rows to `take`. They are summed in order, so that a rerun
    /// gives the same bits.
    pub fn with_mean<T>(shares: &[Share], dim: usize, take: impl FnOnce(Share) -> T) -> T {
        if let [only] = shares {
            return take(*only);
        }
        let count = shares.iter().map(|it| it.keys.len()).sum();
        let pairs = shares
            .iter()
            .flat_map(|it| it.keys.iter().enumerate().map(move |(at, key)| (key, it.row(at, dim))));
        let Payload { words, mut floats } = batch::sum_pairs(pairs, count, dim, 1).remove(0);
        floats.iter_mut().for_each(|sum| *sum /= shares.len() as f32);
        let positions = Vec::from_iter(0..words.len() as u32);
        take(Share { keys: &words, positions: &positions, floats: &floats })
    }
}
