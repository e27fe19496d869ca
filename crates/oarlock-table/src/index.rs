//! The hash index from keys to row numbers.
//!
//! A bucket is one cache line, so most keys cost one cache miss. Buckets lie in hash order, in
//! partitions of at most 10 MiB that each grow or split alone, so no request waits for more than
//! one partition's rehash. A hash is therefore also a cursor that stays valid across any change.

use std::hint::select_unpredictable;
use std::{io, ptr};

use bytemuck::{Pod, Zeroable};
use oarlock_sys::{HUGE_PAGE_BYTES, Pages, cpu};

use crate::hash::{SHARDS, mix, place as hash, scale, shard_of};

/// The row number of a key that has no row.
pub(crate) const ABSENT: u32 = u32::MAX;

/// How many keys' cache misses overlap.
pub(crate) const BURST: usize = 128;

const SLOTS: usize = 5;
const BUCKET_BYTES: usize = size_of::<Bucket>();
const HUGE_PAGE_BUCKETS: usize = HUGE_PAGE_BYTES / BUCKET_BYTES;
const BUCKETS_MIN: usize = 2;

/// Fewer buckets lie on the heap, since a mapping takes a page and a system call.
const MAPPED_BUCKETS_MIN: usize = 1024;
const BUCKETS_MAX: usize = 5 * HUGE_PAGE_BUCKETS;
const BUCKETS_AFTER_SPLIT: usize = 3 * HUGE_PAGE_BUCKETS;

/// Ample for 2^32 rows. Only keys that were chosen to collide go further.
const DEPTH_MAX: u32 = 16;

/// Random keys never probe this far. Those of an export do, since they come in the order of their
/// hashes and crowd one end of a partition that is still nearly empty.
const PROBES_CROWDED: usize = 256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Bucket {
    keys: [u64; SLOTS],
    rows: [u32; SLOTS],
    len: u16,
    /// How many keys found it full and probed further. It saturates, and then never falls.
    overflows: u16,
}

const EMPTY: Bucket = Bucket { keys: [0; SLOTS], rows: [0; SLOTS], len: 0, overflows: 0 };

pub(crate) struct Index {
    /// The partition for each value of a hash's first `depth` bits.
    directory: Vec<u32>,
    depth: u32,
    partitions: Vec<Partition>,
    /// Differs between the indexes that fill at one pace.
    salt: u64,
}

/// A shortcut to the buckets of an index that has one partition, as most have.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    index: &'a Index,
    /// Empty if it has more.
    only: &'a [Bucket],
}

enum Storage {
    Heap(Box<[Bucket]>),
    Mapped(Pages),
}

/// The keys whose hashes share their first `depth` bits with `first_hash`.
struct Partition {
    storage: Storage,
    first_hash: u64,
    depth: u32,
    len: usize,
    len_max: usize,
}

impl Index {
    pub fn new(salt: u64) -> io::Result<Index> {
        let partitions = vec![Partition::new(0, 0, BUCKETS_MIN, salt)?];
        Ok(Index { directory: vec![0], depth: 0, partitions, salt })
    }

    #[inline(always)]
    pub fn find(&self, key: u64) -> u32 {
        let (buckets, home) = self.home(key);
        locate(buckets, home, key).map_or(ABSENT, |(at, slot)| buckets[at].rows[slot])
    }

    #[inline(always)]
    pub fn prefetch(&self, key: u64) {
        cpu::prefetch(self.view().home(hash(key)), BUCKET_BYTES);
    }

    #[inline(always)]
    pub fn view(&self) -> View<'_> {
        View { index: self, only: if self.depth == 0 { self.partitions[0].buckets() } else { &[] } }
    }

    /// Calls `found` with the index of each key of a burst, its shard, and its row or `ABSENT`.
    ///
    /// All their buckets are asked for before any is read. Keys that are not in their home bucket
    /// come last, so that their further cache misses don't delay the others.
    #[inline(always)]
    pub fn find_burst<'a>(
        view_of: impl Fn(usize) -> View<'a>,
        keys: &[u64],
        mut found: impl FnMut(usize, usize, u32),
    ) {
        let (mut homes, mut shards) = ([&EMPTY; BURST], [0; BURST]);
        for ((home, shard), &key) in homes.iter_mut().zip(&mut shards).zip(keys) {
            *shard = shard_of(key) as u8;
            *home = view_of(shard_of(key)).home(hash(key));
            cpu::prefetch(*home, BUCKET_BYTES);
        }
        let (mut displaced, mut count) = ([0_u8; BURST], 0);
        for (at, (home, &key)) in homes.iter().zip(keys).enumerate() {
            let slot = home.slot_of(key);
            let is_here = slot < usize::from(home.len);
            if !is_here & (home.overflows > 0) {
                cpu::prefetch(ptr::from_ref(*home).wrapping_add(1), 2 * BUCKET_BYTES);
                displaced[count % BURST] = at as u8;
                count += 1;
            } else {
                let row = select_unpredictable(is_here, home.rows[slot.min(SLOTS - 1)], ABSENT);
                found(at, usize::from(shards[at]) % SHARDS, row);
            }
        }
        for at in displaced[..count].iter().map(|&at| usize::from(at)) {
            let shard = usize::from(shards[at]) % SHARDS;
            found(at, shard, view_of(shard).index.find(keys[at]));
        }
    }

    /// The key must have no row yet.
    pub fn insert(&mut self, key: u64, row: u32) -> io::Result<()> {
        let number = self.partition_of(hash(key));
        let partition = &mut self.partitions[number];
        let is_crowded = partition.insert(key, row) > PROBES_CROWDED && partition.depth < DEPTH_MAX;
        if is_crowded || partition.len > partition.len_max { self.grow(number) } else { Ok(()) }
    }

    pub fn remove(&mut self, key: u64) -> Option<u32> {
        let number = self.partition_of(hash(key));
        self.partitions[number].remove(key)
    }

    /// Calls `change` with each key and its row number.
    pub fn renumber(&mut self, mut change: impl FnMut(u64, &mut u32)) {
        for bucket in self.partitions.iter_mut().flat_map(|it| it.storage.buckets_mut()) {
            let entries = bucket.keys.into_iter().zip(&mut bucket.rows).take(bucket.len.into());
            entries.for_each(|(key, row)| change(key, row));
        }
    }

    /// How many buckets a walk over all keys takes.
    pub fn buckets(&self) -> usize {
        self.partitions.iter().map(|partition| partition.buckets().len()).sum()
    }

    /// Lists the keys of about `count` buckets, from the hash `cursor` on, with their rows. Returns
    /// the next cursor, unless that was the end.
    pub fn walk(&self, cursor: u64, count: usize, found: &mut Vec<(u64, u32)>) -> Option<u64> {
        let partition = &self.partitions[self.partition_of(cursor)];
        let (buckets, span) = (partition.buckets(), u64::MAX >> partition.depth);
        let reach = (span / buckets.len() as u64).saturating_mul(count as u64);
        let last = cursor.saturating_add(reach).min(partition.first_hash + span);
        for at in (partition.home(cursor)..).take(buckets.len()) {
            let bucket = &buckets[at % buckets.len()];
            found.extend(bucket.entries().filter(|(key, _)| (cursor..=last).contains(&hash(*key))));
            if at >= partition.home(last) && bucket.overflows == 0 {
                break;
            }
        }
        last.checked_add(1)
    }

    #[inline(always)]
    fn partition_of(&self, hash: u64) -> usize {
        self.directory[(hash >> 1 >> (63 - self.depth)) as usize] as usize
    }

    #[inline(always)]
    fn home(&self, key: u64) -> (&[Bucket], usize) {
        let hash = hash(key);
        let partition = &self.partitions[self.partition_of(hash)];
        (partition.buckets(), partition.home(hash))
    }

    /// Small steps keep a partition at least three fifths full.
    fn grow(&mut self, number: usize) -> io::Result<()> {
        let old = &self.partitions[number];
        let count = match old.buckets().len() * 5 / 4 + BUCKETS_MIN {
            count if count < BUCKETS_AFTER_SPLIT * 4 / 5 => count,
            count => count.next_multiple_of(HUGE_PAGE_BUCKETS),
        };
        if count > BUCKETS_MAX && old.depth < DEPTH_MAX {
            return self.split(number);
        }
        let mut new = Partition::new(old.first_hash, old.depth, count, self.salt)?;
        old.entries().for_each(|(key, row)| _ = new.insert(key, row));
        self.partitions[number] = new;
        Ok(())
    }

    fn split(&mut self, number: usize) -> io::Result<()> {
        let old = &self.partitions[number];
        let (depth, middle) = (old.depth + 1, old.first_hash | 1 << (63 - old.depth));
        let mut lower = Partition::new(old.first_hash, depth, BUCKETS_AFTER_SPLIT, self.salt)?;
        let mut upper = Partition::new(middle, depth, BUCKETS_AFTER_SPLIT, self.salt)?;
        for (key, row) in old.entries() {
            if hash(key) < middle { &mut lower } else { &mut upper }.insert(key, row);
        }
        if depth > self.depth {
            self.directory = self.directory.iter().flat_map(|&partition| [partition; 2]).collect();
            self.depth = depth;
        }
        let first = (middle >> (64 - self.depth)) as usize;
        self.directory[first..][..1 << (self.depth - depth)].fill(self.partitions.len() as u32);
        self.partitions[number] = lower;
        self.partitions.push(upper);
        Ok(())
    }
}

impl<'a> View<'a> {
    #[inline(always)]
    fn home(self, hash: u64) -> &'a Bucket {
        if let Some(bucket) = self.only.get(scale(hash, self.only.len())) {
            return bucket;
        }
        let partition = &self.index.partitions[self.index.partition_of(hash)];
        &partition.buckets()[partition.home(hash)]
    }
}

impl Partition {
    fn new(first_hash: u64, depth: u32, buckets: usize, salt: u64) -> io::Result<Partition> {
        // Partitions fill at one pace. With one limit, all would grow within a few requests.
        let load_per_mille = 780 + scale(mix(first_hash ^ salt), 80);
        let len_max = buckets * SLOTS * load_per_mille / 1000;
        let storage = match buckets {
            ..MAPPED_BUCKETS_MIN => Storage::Heap(vec![EMPTY; buckets].into()),
            _ => Storage::Mapped(Pages::new(buckets * BUCKET_BYTES, true)?),
        };
        Ok(Partition { storage, first_hash, depth, len: 0, len_max })
    }

    #[inline(always)]
    fn buckets(&self) -> &[Bucket] {
        match &self.storage {
            Storage::Heap(buckets) => buckets,
            Storage::Mapped(pages) => bytemuck::cast_slice(pages),
        }
    }

    #[inline(always)]
    fn home(&self, hash: u64) -> usize {
        scale(hash << self.depth, self.buckets().len())
    }

    fn entries(&self) -> impl Iterator<Item = (u64, u32)> {
        self.buckets().iter().flat_map(Bucket::entries)
    }

    /// Returns how many buckets were full.
    #[inline]
    fn insert(&mut self, key: u64, row: u32) -> usize {
        let (mut at, mut probes) = (self.home(hash(key)), 0);
        let buckets = self.storage.buckets_mut();
        while usize::from(buckets[at].len) == SLOTS {
            buckets[at].overflows = buckets[at].overflows.saturating_add(1);
            (at, probes) = (after(at, buckets), probes + 1);
        }
        let bucket = &mut buckets[at];
        let slot = usize::from(bucket.len);
        (bucket.keys[slot], bucket.rows[slot], bucket.len) = (key, row, bucket.len + 1);
        self.len += 1;
        probes
    }

    fn remove(&mut self, key: u64) -> Option<u32> {
        let mut at = self.home(hash(key));
        let (found_at, slot) = locate(self.buckets(), at, key)?;
        let buckets = self.storage.buckets_mut();
        while at != found_at {
            buckets[at].overflows -= u16::from(buckets[at].overflows < u16::MAX);
            at = after(at, buckets);
        }
        let bucket = &mut buckets[at];
        bucket.len -= 1;
        bucket.keys.swap(slot, bucket.len.into());
        bucket.rows.swap(slot, bucket.len.into());
        self.len -= 1;
        Some(bucket.rows[usize::from(bucket.len)])
    }
}

impl Storage {
    #[inline(always)]
    fn buckets_mut(&mut self) -> &mut [Bucket] {
        match self {
            Storage::Heap(buckets) => buckets,
            Storage::Mapped(pages) => bytemuck::cast_slice_mut(pages),
        }
    }
}

impl Bucket {
    /// `len` or more if it does not hold the key.
    #[inline(always)]
    fn slot_of(&self, key: u64) -> usize {
        // Which slot matches is random, so a branch on each would be mispredicted.
        let bit = |slot: usize| u32::from(self.keys[slot] == key) << slot;
        (bit(0) | bit(1) | bit(2) | bit(3) | bit(4)).trailing_zeros() as usize
    }

    fn entries(&self) -> impl Iterator<Item = (u64, u32)> {
        self.keys.into_iter().zip(self.rows).take(self.len.into())
    }
}

/// The bucket and the slot that hold a key.
#[inline(always)]
fn locate(buckets: &[Bucket], home: usize, key: u64) -> Option<(usize, usize)> {
    let mut at = home;
    loop {
        let bucket = &buckets[at];
        let slot = bucket.slot_of(key);
        if slot < usize::from(bucket.len) {
            return Some((at, slot));
        }
        at = after(at, buckets);
        if bucket.overflows == 0 || at == home {
            return None;
        }
    }
}

#[inline(always)]
fn after(at: usize, buckets: &[Bucket]) -> usize {
    if at + 1 == buckets.len() { 0 } else { at + 1 }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    fn walk_all(index: &Index, count: usize) -> Vec<(u64, u32)> {
        let (mut found, mut cursor) = (Vec::new(), Some(0));
        while let Some(from) = cursor {
            cursor = index.walk(from, count, &mut found);
        }
        found
    }

    #[test]
    fn it_agrees_with_a_map() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut index, mut map) = (Index::new(0).unwrap(), HashMap::new());
            for row in 0..5000 {
                let key = random.u64(..100 << (seed % 7)).wrapping_sub(5);
                assert_eq!(index.find(key), map.get(&key).copied().unwrap_or(ABSENT));
                assert_eq!(index.remove(key), map.remove(&key));
                if random.u8(..4) > 0 {
                    index.insert(key, row).unwrap();
                    map.insert(key, row);
                }
            }
            let found = walk_all(&index, random.usize(1..40));
            assert_eq!((found.len(), HashMap::from_iter(found)), (map.len(), map));
        }
    }

    #[test]
    fn parts_stay_small_and_full_even_for_keys_in_their_own_order() {
        let mut indexes = [Index::new(0).unwrap(), Index::new(0).unwrap()];
        (0..1_500_000).for_each(|row| indexes[0].insert(u64::from(row) << 20, row).unwrap());
        for (key, row) in walk_all(&indexes[0], 1000) {
            assert_eq!(key, u64::from(row) << 20);
            indexes[1].insert(key, row).unwrap();
        }
        for index in indexes {
            assert!(
                index.partitions.iter().all(|partition| partition.buckets().len() <= BUCKETS_MAX)
            );
            assert!(index.buckets() * BUCKET_BYTES <= 22 * 1_500_000);
            assert!((0..1_500_000).all(|row| index.find(u64::from(row) << 20) == row));
        }
    }
}
