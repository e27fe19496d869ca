//! Reading the records of one file.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use oarlock_base::{Error, Result, errors};
use oarlock_ps_proto::frame;
use oarlock_table::Payload;
use serde::de::DeserializeOwned;

use super::writer::{
    MAGIC, PREAMBLE_BYTES, PREFIX_BYTES, Prefix, SEGMENT_HEADER_BYTES, VERSION, body_checksum,
    segment_header,
};

/// The least that a disk writes or fails to write.
const SECTOR_BYTES: u64 = 512;

pub(crate) struct Reader {
    pub(crate) path: PathBuf,
    pub(crate) len: u64,
    /// Of the next record.
    pub(crate) offset: u64,
    source: BufReader<File>,
    /// How many bytes are known to belong to the bad record at `offset`.
    bad_bytes: u64,
}

/// What is wrong where the good records end.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    /// Nothing, or the file ends within a record.
    Short,
    /// A bad record has no other after it.
    Torn,
    /// Records follow, and the bad one has a sector of zeros, as one that was never written does.
    Hole,
    Damaged,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Reader> {
        let unreadable = errors::could_not(format!("read {}", path.display()));
        let file = File::open(path).map_err(&unreadable)?;
        let len = file.metadata().map_err(&unreadable)?.len();
        Ok(Reader { path: path.into(), len, offset: 0, source: BufReader::new(file), bad_bytes: 0 })
    }

    /// For the file `log`, and a shard's.
    pub fn check_preamble(&mut self) -> Result<()> {
        let (mut preamble, path) = ([0; PREAMBLE_BYTES as usize], self.path.display());
        let is_ours = self.source.read_exact(&mut preamble).is_ok() && preamble.starts_with(MAGIC);
        self.offset = PREAMBLE_BYTES;
        match bytemuck::pod_read_unaligned(&preamble[MAGIC.len()..]) {
            1..=VERSION if is_ours => Ok(()),
            version if is_ours => Err(errors::system(format!(
                "{path} has format version {version}, and this oarlock reads only 1 to {VERSION}: \
                 install the release that wrote it, or a later one"
            ))),
            _ => Err(errors::system(format!(
                "{path} is not a log of oarlock's: move it away, or give the server another folder"
            ))),
        }
    }

    /// The position at which a later segment starts. `None` if its header is not whole.
    pub fn segment_start(&mut self) -> Option<u64> {
        let mut header = [0; SEGMENT_HEADER_BYTES as usize];
        self.source.read_exact(&mut header).ok()?;
        self.offset = SEGMENT_HEADER_BYTES;
        let start = bytemuck::pod_read_unaligned(&header[..8]);
        (header == segment_header(start) && start < 1 << 62).then_some(start)
    }

    pub fn seek(&mut self, offset: u64) -> Result<()> {
        self.offset = offset.min(self.len);
        self.source.seek(SeekFrom::Start(self.offset)).map(drop).map_err(|it| self.unreadable(it))
    }

    /// `None` at the end, and at a bad record.
    pub fn next<T: DeserializeOwned>(&mut self) -> Result<Option<(T, Payload)>> {
        let mut payload = Payload::default();
        let Some(head) = self.read(&mut payload).map_err(|it| self.unreadable(it))? else {
            return Ok(None);
        };
        let record = frame::decode(&head).map_err(|why| self.damage(self.offset, why))?;
        self.offset += (PREFIX_BYTES + head.len() + payload.bytes()) as u64;
        Ok(Some((record, payload)))
    }

    /// Call it once `next` has given `None`.
    pub fn ending(&mut self) -> Result<Ending> {
        let after = self.offset.saturating_add(self.bad_bytes);
        if after > self.len || self.offset == self.len {
            return Ok(Ending::Short);
        }
        let mut look = || {
            let Some(next) = self.find_prefix(after)? else { return Ok(Ending::Torn) };
            Ok(if self.has_hole(next)? { Ending::Hole } else { Ending::Damaged })
        };
        look().map_err(|it| self.unreadable(it))
    }

    pub fn damage(&self, offset: u64, why: impl Display) -> Error {
        errors::system(format!(
            "the log {} is damaged at byte {offset}: {why}. Nothing was changed. Restore a copy of \
             the folder, or start with an empty one and load a checkpoint",
            self.path.display()
        ))
    }

    fn unreadable(&self, cause: io::Error) -> Error {
        errors::could_not(format!("read {}", self.path.display()))(cause)
    }

    fn read(&mut self, payload: &mut Payload) -> io::Result<Option<Vec<u8>>> {
        let (mut bytes, left) = ([0; PREFIX_BYTES], self.len - self.offset);
        self.bad_bytes = PREFIX_BYTES as u64;
        if left < self.bad_bytes {
            return Ok(None);
        }
        self.source.read_exact(&mut bytes)?;
        self.bad_bytes = 1;
        let Some(Prefix { sizes, body_checksum: expected, .. }) = Prefix::parse(&bytes) else {
            return Ok(None);
        };
        self.bad_bytes = (PREFIX_BYTES + sizes.head_bytes as usize + sizes.payload_bytes()) as u64;
        if left < self.bad_bytes {
            return Ok(None);
        }
        sizes.reserve(payload)?;
        let head = sizes.read(payload, |into| self.source.read_exact(into))?;
        Ok((body_checksum(&head, payload, None) == expected).then_some(head))
    }

    /// Where a record next begins.
    fn find_prefix(&mut self, mut offset: u64) -> io::Result<Option<u64>> {
        self.source.seek(SeekFrom::Start(offset))?;
        let mut window = Vec::new();
        loop {
            let len = self.source.fill_buf().inspect(|it| window.extend_from_slice(it))?.len();
            self.source.consume(len);
            let found = window.windows(PREFIX_BYTES).position(|it| Prefix::parse(it).is_some());
            if len == 0 || found.is_some() {
                return Ok(found.map(|at| offset + at as u64));
            }
            offset += window.drain(..window.len().saturating_sub(PREFIX_BYTES - 1)).len() as u64;
        }
    }

    /// Whether a sector is zero from its start, or the bad record's, to its end.
    fn has_hole(&mut self, end: u64) -> io::Result<bool> {
        let (mut at, mut sector) = (self.offset, [0; SECTOR_BYTES as usize]);
        self.source.seek(SeekFrom::Start(at))?;
        while (at + 1).next_multiple_of(SECTOR_BYTES) <= end {
            let rest = &mut sector[(at % SECTOR_BYTES) as usize..];
            self.source.read_exact(rest)?;
            if rest.iter().all(|&byte| byte == 0) {
                return Ok(true);
            }
            at += rest.len() as u64;
        }
        Ok(false)
    }
}
