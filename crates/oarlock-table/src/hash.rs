//! The hash functions that stored data depends on. No release may change them.

/// Each server's keys are divided into this many shards.
pub const SHARDS: usize = 16;

/// The key for a string or for bytes: their XXH3-64 with the seed 0. No release will change it.
///
/// ```
/// # use oarlock_table as oarlock_ps;
/// assert_eq!(oarlock_ps::hash_key(""), 0x2d06_8005_38d3_94c2);
/// ```
pub fn hash_key(bytes: impl AsRef<[u8]>) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes.as_ref())
}

/// SplitMix64's finalizer. Stored rows depend on it.
#[inline(always)]
pub fn mix(bits: u64) -> u64 {
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// Maps a hash to a number below `count`, in order.
#[inline(always)]
pub fn scale(hash: u64, count: usize) -> usize {
    ((u128::from(hash) * count as u128) >> 64) as usize
}

#[inline(always)]
pub fn server_of(key: u64, servers: usize) -> usize {
    scale(mix(key), servers)
}

/// Places a key within its server. It is unrelated to the hash that picks the server.
#[inline(always)]
pub(crate) fn place(key: u64) -> u64 {
    mix(key.wrapping_mul(0xd6e8_feb8_6659_fd93) ^ 0x2545_f491_4f6c_dd1d)
}

/// An index uses the high bits.
#[inline(always)]
pub fn shard_of(key: u64) -> usize {
    place(key) as usize % SHARDS
}
