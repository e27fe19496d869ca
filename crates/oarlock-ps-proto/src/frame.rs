//! The layout of a request, a reply or a log record: its sizes, a *head* in JSON, and then the
//! payload's arrays as they lie in memory.

use std::io::{self, ErrorKind};

use bytemuck::{Pod, Zeroable};
use oarlock_table::Payload;
use serde::Serialize;
use serde::de::DeserializeOwned;

const HEAD_BYTES_MAX: usize = 32 << 20;
pub const PAYLOAD_BYTES_MAX: usize = 1 << 30;

/// A buffer grows by at most this much beyond what has really arrived.
const READ_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Sizes {
    pub head_bytes: u32,
    pub words: u32,
    pub floats: u32,
}

impl Sizes {
    pub fn of(head: &[u8], payload: &Payload) -> Sizes {
        let count = |len: usize| len.try_into().unwrap_or(u32::MAX);
        let (words, floats) = (count(payload.words.len()), count(payload.floats.len()));
        Sizes { head_bytes: count(head.len()), words, floats }
    }

    pub fn payload_bytes(self) -> usize {
        8 * self.words as usize + 4 * self.floats as usize
    }

    pub fn check(self) -> io::Result<Sizes> {
        let fits =
            self.head_bytes as usize <= HEAD_BYTES_MAX && self.payload_bytes() <= PAYLOAD_BYTES_MAX;
        let why = "it is longer than 1 GiB, or its head than 32 MiB";
        if fits { Ok(self) } else { Err(malformed(why)) }
    }

    /// Reads the rest of the frame with `fill`, and returns its head.
    pub fn read(
        self,
        payload: &mut Payload,
        mut fill: impl FnMut(&mut [u8]) -> io::Result<()>,
    ) -> io::Result<Vec<u8>> {
        let head = self.read_head(&mut fill)?;
        self.read_payload(payload, fill).map(|()| head)
    }

    pub fn read_head(
        self,
        mut fill: impl FnMut(&mut [u8]) -> io::Result<()>,
    ) -> io::Result<Vec<u8>> {
        let mut head = Vec::new();
        read_values(&mut head, self.check()?.head_bytes, &mut fill).map(|()| head)
    }

    pub fn read_payload(
        self,
        payload: &mut Payload,
        mut fill: impl FnMut(&mut [u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        read_values(&mut payload.words, self.words, &mut fill)?;
        read_values(&mut payload.floats, self.floats, &mut fill)
    }

    /// Makes room for the whole payload at once, if it is known to be wanted.
    pub fn reserve(self, Payload { words, floats }: &mut Payload) -> io::Result<()> {
        words.try_reserve_exact((self.words as usize).saturating_sub(words.len()))?;
        Ok(floats.try_reserve_exact((self.floats as usize).saturating_sub(floats.len()))?)
    }
}

fn read_values<T: Pod>(
    values: &mut Vec<T>,
    count: u32,
    fill: &mut impl FnMut(&mut [u8]) -> io::Result<()>,
) -> io::Result<()> {
    let (count, step) = (count as usize, READ_BYTES / size_of::<T>());
    values.truncate(count);
    for start in (0..count).step_by(step) {
        let end = count.min(start + step);
        values.try_reserve(end.saturating_sub(values.len()))?;
        values.resize(values.len().max(end), T::zeroed());
        fill(bytemuck::cast_slice_mut(&mut values[start..end]))?;
    }
    Ok(())
}

pub fn encode(head: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(head).expect("heads are plain data")
}

pub fn decode<T: DeserializeOwned>(head: &[u8]) -> io::Result<T> {
    serde_json::from_slice(head).map_err(malformed)
}

pub fn malformed(why: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("a message makes no sense: {why}"))
}

/// A frame's sizes and head.
pub fn header(head: &impl Serialize, payload: &Payload) -> Vec<u8> {
    let head = encode(head);
    [bytemuck::bytes_of(&Sizes::of(&head, payload)), &head].concat()
}

/// Reads a whole frame with `fill`, and returns its head.
pub fn receive<T: DeserializeOwned>(
    mut fill: impl FnMut(&mut [u8]) -> io::Result<()>,
) -> io::Result<T> {
    let mut sizes = Sizes::default();
    fill(bytemuck::bytes_of_mut(&mut sizes))?;
    decode(&sizes.read(&mut Payload::default(), fill)?)
}
