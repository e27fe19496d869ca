//! The write-ahead log, and the shards' files that let its old segments go. See `docs/formats.md`.
//!
//! A *position* counts the bytes of all segments that the log has ever had.

pub(crate) mod reader;
pub(crate) mod replay;
pub(crate) mod shard_file;
pub(crate) mod writer;

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use self::writer::{PREAMBLE_BYTES, SEGMENT_HEADER_BYTES, Writer, segment_header};
use crate::data_dir::DataDir;

/// A log that is open for writing.
pub(crate) struct Log {
    /// Oldest first. The last is written.
    segments: VecDeque<Segment>,
    last_number: u64,
}

pub(crate) struct Segment {
    /// The file `log` is number 0.
    pub(crate) number: u64,
    /// The position of its first byte.
    pub(crate) start: u64,
    pub(crate) writer: Writer,
}

impl Log {
    pub fn new(segments: VecDeque<Segment>) -> Log {
        Log { last_number: segments.back().map_or(0, |it| it.number), segments }
    }

    /// The position of the next record.
    pub fn end(&self) -> u64 {
        self.segments.back().map_or(0, Segment::end)
    }

    /// What all segments take.
    pub fn bytes(&self) -> u64 {
        self.end() - self.segments.front().map_or(0, |it| it.start)
    }

    pub fn writer(&mut self) -> &mut Writer {
        &mut self.segments.back_mut().expect("the last segment is never trimmed").writer
    }

    /// The files that reach beyond a position.
    pub fn files_after(&self, position: u64) -> Vec<Arc<File>> {
        let later = self.segments.iter().filter(|it| it.end() > position);
        later.map(|it| Arc::clone(&it.writer.file)).collect()
    }

    /// A number for a new segment.
    pub fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// Goes on in an empty file, unless a later one has been begun meanwhile.
    pub fn roll(&mut self, number: u64, mut writer: Writer) -> io::Result<bool> {
        if self.segments.back().is_some_and(|last| last.number > number) {
            return Ok(false);
        }
        self.writer().cut_torn_bytes()?;
        writer.write_bytes(&segment_header(self.end()))?;
        self.push(number, writer);
        Ok(true)
    }

    /// Makes a file that has room for its header, and then its records, ready to be the next segment.
    pub fn seal_as_next(&mut self, file: &File) -> io::Result<()> {
        self.writer().cut_torn_bytes()?;
        file.write_all_at(&segment_header(self.end()), 0)?;
        file.sync_data()
    }

    pub fn push(&mut self, number: u64, writer: Writer) {
        debug_assert!(writer.len >= SEGMENT_HEADER_BYTES);
        self.segments.push_back(Segment { number, start: self.end(), writer });
    }

    /// Gives up the segments that end before a position.
    pub fn trim(&mut self, position: u64) -> Vec<Segment> {
        let count = self.segments.iter().skip(1).take_while(|next| next.start <= position).count();
        self.segments.drain(..count).collect()
    }
}

impl Segment {
    /// The file `log` stays, to tell an earlier release that the folder is not for it.
    pub fn delete(self, dir: &DataDir) -> io::Result<()> {
        match self.number {
            0 => self.writer.file.set_len(PREAMBLE_BYTES),
            number => fs::remove_file(dir.segment(number)),
        }
    }

    fn end(&self) -> u64 {
        self.start + self.writer.len
    }
}
