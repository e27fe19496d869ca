//! A batch of keys and rows: its arrays, splitting it among the servers, and summing the rows of
//! repeated keys.

use oarlock_sys::cpu;

use crate::hash::{mix, server_of};

/// An empty slot of a hash table of indexes.
const VACANT: u32 = u32::MAX;

/// The arrays that go with a request, a reply or a log record: mostly keys, and their rows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Payload {
    pub words: Vec<u64>,
    pub floats: Vec<f32>,
}

impl Payload {
    pub const EMPTY: &Payload = &Payload { words: Vec::new(), floats: Vec::new() };

    #[inline]
    pub fn of_keys(words: Vec<u64>) -> Payload {
        Payload { words, floats: Vec::new() }
    }

    /// Pads the bytes to whole words. Their count travels in the frame's head.
    pub fn of_bytes(bytes: &[u8]) -> Payload {
        let mut words = vec![0; bytes.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        Payload::of_keys(words)
    }

    #[inline]
    pub fn parts(&self) -> [&[u8]; 2] {
        [bytemuck::cast_slice(&self.words), bytemuck::cast_slice(&self.floats)]
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        8 * self.words.len() + 4 * self.floats.len()
    }

    /// Adds another's arrays to these.
    pub fn append(&mut self, mut other: Payload) {
        if self.words.capacity() == 0 && self.floats.capacity() == 0 {
            return *self = other;
        }
        self.words.append(&mut other.words);
        self.floats.append(&mut other.floats);
    }
}

/// Each server's keys and rows, in their order.
pub fn split(keys: &[u64], rows: &[f32], dim: usize, servers: usize) -> Vec<Payload> {
    if servers == 1 {
        return vec![Payload { words: keys.to_vec(), floats: rows.to_vec() }];
    }
    let mut shares = with_capacity(keys.len(), dim, servers);
    for (index, &key) in keys.iter().enumerate() {
        let share = &mut shares[server_of(key, servers)];
        share.words.push(key);
        share.floats.extend_from_slice(&rows[index * dim..][..dim]);
    }
    shares
}

/// Divides an exported chunk into `count`, by key.
pub fn split_chunk(
    chunk: Payload,
    dim: usize,
    count: usize,
    share_of: impl Fn(u64) -> usize,
) -> Vec<Payload> {
    let mut shares = vec![Payload::default(); count];
    let (keys, stamps) = chunk.words.split_at(chunk.words.len() / 2);
    let (values, state) = chunk.floats.split_at(keys.len() * dim);
    let owners = Vec::from_iter(keys.iter().map(|&key| share_of(key)));
    if let Some(&owner) = owners.first().filter(|first| owners.iter().all(|it| it == *first)) {
        shares[owner] = chunk;
        return shares;
    }
    for (words, floats) in [(keys, values), (stamps, state)] {
        let width = floats.len() / keys.len().max(1);
        for (at, &owner) in owners.iter().enumerate() {
            shares[owner].words.push(words[at]);
            shares[owner].floats.extend_from_slice(&floats[at * width..][..width]);
        }
    }
    shares
}

/// Like `split`, for the keys and rows of several batches, with each key once and its rows summed.
pub fn sum(batches: &[(&[u64], &[f32])], dim: usize, servers: usize) -> Vec<Payload> {
    let count = batches.iter().map(|(keys, _)| keys.len()).sum();
    let pairs = batches.iter().flat_map(|(keys, rows)| keys.iter().zip(rows.chunks_exact(dim)));
    sum_pairs(pairs, count, dim, servers)
}

/// As `sum`, for `count` keys with their rows.
pub(crate) fn sum_pairs<'a>(
    pairs: impl Iterator<Item = (&'a u64, &'a [f32])>,
    count: usize,
    dim: usize,
    servers: usize,
) -> Vec<Payload> {
    let mut shares = with_capacity(count, dim, servers);
    // Where each key is in its server's share, by linear probing.
    let mut slots = vec![VACANT; (4 * count).next_power_of_two()];
    let mask = slots.len() - 1;
    pairs.for_each(|(&key, row)| {
        let Payload { words, floats } = &mut shares[server_of(key, servers)];
        let mut slot = mix(key) as usize & mask;
        while slots[slot] != VACANT && words.get(slots[slot] as usize) != Some(&key) {
            slot = (slot + 1) & mask;
        }
        if slots[slot] == VACANT {
            slots[slot] = words.len() as u32;
            words.push(key);
            floats.extend_from_slice(row);
        } else {
            let sums = &mut floats[slots[slot] as usize * dim..][..dim];
            sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
        }
    });
    shares
}

/// Each key once, in the order first seen, and the sum of its rows. It takes fewer than 2^32 keys.
#[doc(hidden)]
pub fn sum_rows(batches: &[(&[u64], &[f32])], dim: usize) -> (Vec<u64>, Vec<f32>) {
    let Payload { words, floats } = sum(batches, dim, 1).remove(0);
    (words, floats)
}

/// Each key once, in the order first seen, and the index among those of each of `keys`. It takes
/// fewer than 2^32 keys.
#[doc(hidden)]
pub fn distinct_keys(keys: &[u64]) -> (Vec<u64>, Vec<i64>) {
    let mut distinct = Vec::with_capacity(keys.len());
    let mut slots = vec![VACANT; (4 * keys.len()).next_power_of_two()];
    let mask = slots.len() - 1;
    let indexes = Vec::from_iter(keys.iter().map(|&key| {
        let mut slot = mix(key) as usize & mask;
        while slots[slot] != VACANT && distinct[slots[slot] as usize] != key {
            slot = (slot + 1) & mask;
        }
        if slots[slot] == VACANT {
            slots[slot] = distinct.len() as u32;
            distinct.push(key);
        }
        i64::from(slots[slot])
    }));
    (distinct, indexes)
}

/// The index of the first NaN or infinity.
pub fn first_not_finite(values: &[f32]) -> Option<usize> {
    // A loop with no early exit can be vectorized.
    let has_any = cpu::vectorized(
        #[inline(always)]
        || values.iter().fold(false, |any, value| any | !value.is_finite()),
    );
    has_any.then(|| values.iter().position(|value| !value.is_finite()))?
}

/// Empty shares that will seldom have to grow.
pub fn with_capacity(keys: usize, dim: usize, servers: usize) -> Vec<Payload> {
    let capacity = keys.min(keys / servers * 9 / 8 + 16);
    let share = |_| Payload {
        words: Vec::with_capacity(capacity),
        floats: Vec::with_capacity(capacity * dim),
    };
    (0..servers).map(share).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn each_key_goes_once_to_its_server_with_its_sum() {
        let mut random = fastrand::Rng::with_seed(1);
        for servers in 1..5 {
            let keys = Vec::from_iter((0..2000).map(|_| random.u64(..700).wrapping_sub(9)));
            let mut expected = BTreeMap::new();
            keys.iter().for_each(|&key| *expected.entry(key).or_insert(0.0) += 1.0);
            for (server, share) in sum(&[(&keys, &[1.0; 2000])], 1, servers).iter().enumerate() {
                for (key, &value) in share.words.iter().zip(&share.floats) {
                    assert_eq!(
                        (server_of(*key, servers), expected.remove(key)),
                        (server, Some(value))
                    );
                }
            }
            assert!(expected.is_empty());
        }
    }
}
