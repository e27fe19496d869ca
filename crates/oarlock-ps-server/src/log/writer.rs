//! Writing records to a file: a segment of the log, or a shard's.

use std::fs::File;
use std::io::{self, IoSlice, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use crc32fast::Hasher;
use oarlock_ps_proto::frame::Sizes;
use oarlock_table::Payload;
use serde::Serialize;

pub(crate) const MAGIC: &[u8; 12] = b"oarlock log\n";
pub(crate) const VERSION: u32 = 3;
pub(crate) const PREAMBLE_BYTES: u64 = 16;
pub(crate) const SEGMENT_HEADER_BYTES: u64 = 12;
pub(crate) const PREFIX_BYTES: usize = size_of::<Prefix>();

/// Enough for the prefix and the head of a push.
const HEADER_CAPACITY: usize = 256;

/// Begins a record. It has its own checksum, or a damaged size would be taken for a torn tail.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Prefix {
    pub(crate) sizes: Sizes,
    pub(crate) body_checksum: u32,
    own_checksum: u32,
}

impl Prefix {
    pub fn new(sizes: Sizes, body_checksum: u32) -> Prefix {
        let prefix = Prefix { sizes, body_checksum, own_checksum: 0 };
        Prefix { own_checksum: prefix.checksum(), ..prefix }
    }

    /// `None` unless the bytes could begin a record.
    pub fn parse(bytes: &[u8]) -> Option<Prefix> {
        let prefix: Prefix = bytemuck::pod_read_unaligned(bytes);
        let is_plausible = prefix.sizes.head_bytes > 0 && prefix.sizes.check().is_ok();
        (is_plausible && prefix.checksum() == prefix.own_checksum).then_some(prefix)
    }

    fn checksum(&self) -> u32 {
        crc32fast::hash(&bytemuck::bytes_of(self)[..std::mem::offset_of!(Prefix, own_checksum)])
    }
}

pub(crate) fn body_checksum(head: &[u8], payload: &Payload, known: Option<&Hasher>) -> u32 {
    let mut hasher = Hasher::new();
    hasher.update(head);
    match known {
        Some(known) => hasher.combine(known),
        None => payload.parts().into_iter().for_each(|part| hasher.update(part)),
    }
    hasher.finalize()
}

/// A payload's share of `body_checksum`. It needs no record, and so no lock.
pub(crate) fn payload_checksum(payload: &Payload) -> Hasher {
    let mut hasher = Hasher::new();
    payload.parts().into_iter().for_each(|part| hasher.update(part));
    hasher
}

/// A record's prefix and head. `known` is the `payload_checksum`, if the caller has it.
pub(crate) fn header(
    record: &impl Serialize,
    payload: &Payload,
    known: Option<&Hasher>,
) -> io::Result<Vec<u8>> {
    let mut header = Vec::with_capacity(HEADER_CAPACITY);
    header.resize(PREFIX_BYTES, 0);
    serde_json::to_writer(&mut header, record)?;
    let (prefix, head) = header.split_at_mut(PREFIX_BYTES);
    let (sizes, checksum) =
        (Sizes::of(head, payload).check()?, body_checksum(head, payload, known));
    prefix.copy_from_slice(bytemuck::bytes_of(&Prefix::new(sizes, checksum)));
    Ok(header)
}

/// Begins each segment but the first: the position of its first byte, and a checksum.
pub(crate) fn segment_header(start: u64) -> [u8; SEGMENT_HEADER_BYTES as usize] {
    bytemuck::cast([start as u32, (start >> 32) as u32, crc32fast::hash(&start.to_le_bytes())])
}

pub(crate) struct Writer {
    /// Shared, so that it can be synced while others write.
    pub(crate) file: Arc<File>,
    /// Where the last whole record ends.
    pub(crate) len: u64,
    /// Whether a failed write has left bytes after `len`.
    is_torn: bool,
}

impl Writer {
    pub fn create(path: &Path) -> io::Result<Writer> {
        Ok(Writer { file: Arc::new(File::create(path)?), len: 0, is_torn: false })
    }

    /// Opens a file that has been replayed, and cuts off what follows `len`.
    pub fn resume(path: &Path, len: u64) -> io::Result<Writer> {
        let file = Arc::new(File::options().write(true).open(path)?);
        let mut writer = Writer { file, len, is_torn: true };
        writer.cut_torn_bytes().map(|()| writer)
    }

    /// Gives the file `log` this version. All records of earlier ones are valid in it, so one byte
    /// changes, and a kill leaves a valid log of either.
    pub fn upgrade(path: &Path) -> io::Result<()> {
        let file = File::options().read(true).write(true).open(path)?;
        let (mut version, offset) = ([0; size_of_val(&VERSION)], MAGIC.len() as u64);
        file.read_exact_at(&mut version, offset)?;
        if version != VERSION.to_le_bytes() {
            file.write_all_at(&VERSION.to_le_bytes(), offset)?;
        }
        // Sync even if it was current: an earlier server may have died between its write and its sync.
        file.sync_data()
    }

    pub fn write_preamble(&mut self) -> io::Result<()> {
        self.write_bytes(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())
    }

    pub fn write_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write(bytes, Payload::EMPTY)
    }

    /// If this fails, the record is not in the file.
    pub fn append(&mut self, record: &impl Serialize, payload: &Payload) -> io::Result<()> {
        self.write(&header(record, payload, None)?, payload)
    }

    /// Like `append`, for a record whose `header` has been made.
    pub fn write(&mut self, header: &[u8], payload: &Payload) -> io::Result<()> {
        let [words, floats] = payload.parts();
        self.cut_torn_bytes()?;
        let mut left = &mut [header, words, floats].map(IoSlice::new)[..];
        while !left.is_empty() {
            match (&*self.file).write_vectored(left) {
                Ok(len @ 1..) => IoSlice::advance_slices(&mut left, len),
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                outcome => {
                    self.is_torn = true;
                    let _ = self.cut_torn_bytes();
                    return Err(outcome.err().unwrap_or(io::ErrorKind::WriteZero.into()));
                }
            }
        }
        self.len += (header.len() + payload.bytes()) as u64;
        Ok(())
    }

    pub fn cut_torn_bytes(&mut self) -> io::Result<()> {
        if self.is_torn {
            self.file.set_len(self.len)?;
            (&*self.file).seek(SeekFrom::Start(self.len))?;
            self.is_torn = false;
        }
        Ok(())
    }
}
