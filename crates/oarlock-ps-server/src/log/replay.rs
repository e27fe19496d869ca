//! Rebuilding a server from its folder: the shards' files, and then the log from the oldest one's
//! position on. Each shard skips the records that its file includes.
//!
//! A kill may tear the last record, and a power loss may leave holes in all that was not synced. The
//! log ends at the first of those. Any other bad record is damage, and is refused, as is a log that
//! ends before the position that was synced.

use std::collections::VecDeque;
use std::fs;
use std::sync::{Arc, Mutex, OnceLock};

use oarlock_base::progress::{Progress, size};
use oarlock_base::{Error, Result, errors, lock, log};
use oarlock_ps_proto::{Buffer, Edit, Op, Record, State};
use oarlock_table::{Payload, SHARDS, Section};

use super::reader::{Ending, Reader};
use super::shard_file::{self, Arenas, ShardFile};
use super::writer::{PREAMBLE_BYTES, SEGMENT_HEADER_BYTES, Writer};
use super::{Log, Segment};
use crate::data_dir::{DataDir, TempFile, sync_folder};
use crate::memory::Memory;
use crate::shards::Shards;

const CUT: &str = "it is cut short, a checksum is wrong, or the next segment is missing";

pub(crate) struct Recovered {
    pub(crate) state: State,
    pub(crate) log: Log,
    pub(crate) shard_files: [ShardFile; SHARDS],
    /// Whether the server last ended by syncing its log.
    pub(crate) was_stopped: bool,
}

/// Applies records to a state and its shards.
pub(crate) struct Replay<'a> {
    pub(crate) state: &'a mut State,
    pub(crate) shards: &'a Shards,
    /// Beyond this, freed rows give their memory back, as they did when the records were written.
    pub(crate) tables_max: u64,
    /// By shard, the position from which it takes the records.
    pub(crate) starts: [u64; SHARDS],
    /// The shards that start up to this position have been checked against the state.
    pub(crate) checked: u64,
    /// Gets the size of each record, and may fail.
    pub(crate) on_record: &'a mut dyn FnMut(u64) -> Result<()>,
}

/// A segment's file. `start` is `None` if its header is not whole.
struct Found {
    number: u64,
    start: Option<u64>,
    reader: Reader,
}

/// Makes a log if the folder has none. All that it returns is on disk.
pub(crate) fn recover(dir: &DataDir, shards: &Shards, memory: &Memory) -> Result<Recovered> {
    let unwritable = errors::could_not(format!("write in {}", dir.path().display()));
    let (numbers, shard_paths) = (dir.segments().map_err(&unwritable)?, dir.shards());
    if numbers.is_empty() && shard_paths.iter().all(|it| !it.exists()) && !dir.segment(0).exists() {
        create(dir, oarlock_base::random_id()?).map_err(&unwritable)?;
    }
    let open = |number| {
        let mut reader = Reader::open(&dir.segment(number))?;
        let start = if number == 0 {
            reader.check_preamble().map(|()| Some(0))?
        } else {
            reader.segment_start()
        };
        Ok(Found { number, start, reader })
    };
    let mut found = [0].into_iter().chain(numbers).map(open).collect::<Result<Vec<_>>>()?;
    let files = shard_paths.iter().map(|it| it.exists().then(|| Reader::open(it)).transpose());
    let files = files.collect::<Result<Vec<_>>>()?;

    let readers = files.iter().flatten().chain(found.iter().map(|it| &it.reader));
    let total_bytes = readers.map(|it| it.len).sum();
    let progress = Mutex::new((Progress::new(format!("reading {}", dir.path().display())), 0));
    let on_record = |bytes| {
        let (progress, done_bytes) = &mut *lock(&progress);
        *done_bytes += bytes;
        progress.show(*done_bytes, total_bytes);
        memory.check_replay(shards.bytes())
    };
    let (shard_files, mut state) = read_shards(dir, files, shards, &on_record)?;
    let ids = || shard_files.iter().filter(|it| it.bytes > 0).map(|it| it.head.server_id);
    let usual_id = ids().max_by_key(|id| ids().filter(|it| it == id).count());
    check_owner(dir, &shard_files, usual_id.unwrap_or(0))?;
    let starts = shard_files.each_ref().map(|it| it.head.position);
    let oldest =
        &shard_files.iter().min_by_key(|it| it.head.position).expect("there are shards").head;
    for &(position, done) in &oldest.staged {
        restage(dir, &mut found, position, done, &mut state)?;
    }
    let first = segment_at(dir, &mut found, oldest.position)?;
    let mut replay = Replay {
        state: &mut state,
        shards,
        tables_max: memory.tables_max(),
        starts,
        checked: 0,
        on_record: &mut |it| on_record(it),
    };
    let (last, was_stopped) = replay.segments(dir, &mut found, first, oldest.position == 0)?;
    check_owner(dir, &shard_files, state.server_id)?;
    let needed = shard_files.iter().map(|it| it.head.needs()).min().unwrap_or(0);
    let mut log = resume(dir, found, first, last, needed).map_err(&unwritable)?;
    if was_stopped {
        // Or a power loss could make it look as if nothing had come after the stop.
        let _ = log.writer().append(&Record::Installed, Payload::EMPTY);
    }
    log.files_after(0).iter().try_for_each(|it| it.sync_data()).map_err(&unwritable)?;
    dir.sync().map_err(&unwritable)?;
    dir.note_synced(log.end());
    Ok(Recovered { state, log, shard_files, was_stopped })
}

impl Replay<'_> {
    /// Applies the rest of a segment's good records. Returns whether the last is a stop, if there are any.
    pub fn file(
        &mut self,
        reader: &mut Reader,
        start: u64,
        is_installed: &mut bool,
    ) -> Result<Option<bool>> {
        let (mut offset, mut is_stop) = (reader.offset, None);
        while let Some((record, payload)) = reader.next()? {
            self.check_shards(start + offset).map_err(|why| reader.damage(offset, why))?;
            self.state.check(&record, &payload).map_err(|why| reader.damage(offset, why))?;
            *is_installed |= matches!(record, Record::Installed);
            is_stop = Some(matches!(record, Record::Stop));
            let (payload, position): (Buffer, _) = (Arc::new(Box::new(payload)), start + offset);
            let ops = self.state.apply(record, &payload, position);
            let frees_rows = ops
                .iter()
                .any(|it| matches!(it, Op::Evict { .. } | Op::Edit { edit: Edit::Remove, .. }));
            self.shards.enqueue(ops, |shard| self.starts[shard] <= position);
            self.shards.drain().map_err(errors::could_not("find memory for the tables"))?;
            // The next record may be one for which the server had made room before it read it.
            if self.shards.bytes() > self.tables_max / if frees_rows { 2 } else { 1 } {
                self.shards.shrink(self.state.tables.keys());
                self.shards.drain().map_err(errors::could_not("find memory for the tables"))?;
                // Tables that really take more are not looked at again for each record.
                self.tables_max = self.tables_max.max(self.shards.bytes() / 64 * 65);
            }
            (self.on_record)(reader.offset - offset)?;
            offset = reader.offset;
        }
        Ok(is_stop)
    }

    /// A shard that starts here must have the state's tables, or the records would not fit its rows.
    /// It may not, if its file is from a copy of the folder that has been trained on.
    fn check_shards(&mut self, position: u64) -> Result<(), String> {
        let before = std::mem::replace(&mut self.checked, position);
        for index in (0..SHARDS).filter(|&it| (before + 1..=position).contains(&self.starts[it])) {
            let shard = self.shards.read(index);
            let own = shard.tables.iter().map(|(name, it)| (name, it.header.widths(Section::Rows)));
            if own.ne(self.state.tables.iter().map(|(name, it)| (name, it.widths(Section::Rows)))) {
                return Err(format!("it has other tables than the file shard-{index:02}"));
            }
        }
        Ok(())
    }

    /// Returns the index of the segment in which the log ends, and whether it ends in a stop.
    fn segments(
        &mut self,
        dir: &DataDir,
        found: &mut [Found],
        mut at: usize,
        is_from_start: bool,
    ) -> Result<(usize, bool)> {
        let (mut is_installed, mut was_stopped) = (!is_from_start, false);
        let end = loop {
            let Found { start, reader, .. } = &mut found[at];
            let start = start.unwrap_or(0);
            was_stopped = self.file(reader, start, &mut is_installed)?.unwrap_or(was_stopped);
            let (end, is_whole) = (start + reader.offset, reader.offset == reader.len);
            // A file may have been made for a segment that was never begun.
            match (at + 1..found.len()).find(|&it| found[it].reader.len > 0) {
                Some(next) if is_whole && found[next].start == Some(end) => at = next,
                _ => break end,
            }
        };
        let dropped: u64 = found[at + 1..].iter().map(|it| it.reader.len).sum();
        let is_short = end < dir.synced() || self.starts.iter().any(|&it| it > end);
        if is_short && is_installed && found[at].reader.offset == found[at].reader.len {
            check_next_header(found, at)?;
        }
        let reader = &mut found[at].reader;
        let (ending, offset) = (reader.ending()?, reader.offset);
        if !is_installed && offset == reader.len && self.starts.iter().any(|&it| it > 0) {
            let shard = self.starts.iter().position(|&it| it == 0).unwrap_or(0);
            return Err(missing(dir, &dir.shards()[shard].display().to_string()));
        } else if !is_installed || self.starts.iter().any(|&it| it > end) {
            return Err(reader.damage(offset, CUT));
        } else if ending == Ending::Damaged || is_short {
            let path = reader.path.display();
            let later = if dropped > 0 { ", and delete the later segments" } else { "" };
            let synced = if is_short { ", and delete the file `synced`" } else { "" };
            let cure = format!("Or give up the later changes with `truncate -s {offset} {path}`");
            let damage = reader.damage(offset, CUT);
            return Err(errors::system(format!("{damage}. {cure}{later}{synced}")));
        } else if dropped + reader.len > offset {
            let (path, torn) = (reader.path.display(), size(dropped + reader.len - offset));
            log::warn(format_args!("{path} ends in a torn write of {torn}, which is dropped"));
            was_stopped = false;
        }
        self.check_shards(end).map_err(|why| reader.damage(offset, why))?;
        Ok((at, was_stopped))
    }
}

fn create(dir: &DataDir, server_id: u64) -> std::io::Result<()> {
    let (path, mut writer) = (TempFile::new(dir.new_log()), Writer::create(&dir.new_log())?);
    let (membership, dedup) = Default::default();
    // The file may be left from a log that was deleted.
    dir.note_synced(0);
    writer.write_preamble()?;
    for record in [Record::Identity { server_id, membership, dedup }, Record::Installed] {
        writer.append(&record, Payload::EMPTY)?;
    }
    writer.file.sync_data()?;
    path.rename(&dir.segment(0))?;
    // The folder may be new too. Its parent need not be readable.
    let _ = sync_folder(&dir.path().join(".."));
    Ok(())
}

/// Returns all shards' files, and the oldest one's state.
fn read_shards(
    dir: &DataDir,
    files: Vec<Option<Reader>>,
    shards: &Shards,
    on_record: &(impl Fn(u64) -> Result<()> + Sync),
) -> Result<([ShardFile; SHARDS], State)> {
    let (arenas, results) = (Arenas::default(), [const { OnceLock::new() }; SHARDS]);
    shards.pool.for_each(
        shards.pool.threads_for(usize::MAX),
        files.into_iter().enumerate(),
        |(index, reader)| {
            let read = |reader| shard_file::read(reader, index, (shards, &arenas), on_record);
            let _ = results[index].set(reader.map_or_else(|| Ok(Default::default()), read));
        },
    );
    let results =
        results.into_iter().map(|it| it.into_inner().ok_or_else(|| missing(dir, "a shard"))?);
    let (files, states): (Vec<ShardFile>, Vec<State>) = results.collect::<Result<_>>()?;
    let oldest = states.into_iter().zip(&files).min_by_key(|(_, file)| file.head.position);
    let state = oldest.map(|it| it.0).unwrap_or_default();
    Ok((std::array::from_fn(|index| files[index].clone()), state))
}

/// The index of the segment that has a position, with its reader there.
fn segment_at(dir: &DataDir, found: &mut [Found], position: u64) -> Result<usize> {
    let at =
        found.iter().rposition(|it| it.start.is_some_and(|start| start <= position)).unwrap_or(0);
    let Found { number, start, reader } = &mut found[at];
    let header_bytes = if *number == 0 { PREAMBLE_BYTES } else { SEGMENT_HEADER_BYTES };
    let offset = (position - start.unwrap_or(0)).max(header_bytes);
    if offset > reader.len {
        let what = format!("the segment of the log that follows {}", reader.path.display());
        check_next_header(found, at)?;
        return Err(missing(dir, &format!("{what}, and has position {position}")));
    }
    reader.seek(offset).map(|()| at)
}

/// For a log that should go on after this segment.
fn check_next_header(found: &[Found], at: usize) -> Result<()> {
    let bad = found.get(at + 1).filter(|it| it.start.is_none());
    bad.map_or(Ok(()), |it| Err(it.reader.damage(0, "its header is cut short or wrong")))
}

fn check_owner(dir: &DataDir, files: &[ShardFile], server_id: u64) -> Result<()> {
    let foreign = files.iter().position(|it| it.bytes > 0 && it.head.server_id != server_id);
    let Some(path) = foreign.map(|it| dir.shards()[it].display().to_string()) else {
        return Ok(());
    };
    Err(missing(dir, &format!("its own {path}, and has another server's")))
}

fn restage(
    dir: &DataDir,
    found: &mut [Found],
    position: u64,
    done: usize,
    state: &mut State,
) -> Result<()> {
    let reader = &mut found[segment_at(dir, found, position)?].reader;
    let offset = reader.offset;
    let Some((record @ Record::Stage { client, .. }, payload)) = reader.next()? else {
        return Err(reader.damage(offset, "a staged edit is missing"));
    };
    state.check(&record, &payload).map_err(|why| reader.damage(offset, why))?;
    state.apply(record, &(Arc::new(Box::new(payload)) as Buffer), position);
    state.staged.entry(client).and_modify(|it| it.done = done);
    Ok(())
}

/// Opens the log for writing, without what follows its last good record or precedes what is `needed`.
fn resume(
    dir: &DataDir,
    found: Vec<Found>,
    first: usize,
    last: usize,
    needed: u64,
) -> std::io::Result<Log> {
    // Before anything else changes, since an earlier release would not see the other files.
    Writer::upgrade(&dir.segment(0))?;
    // A killed server may not have synced the shard's file that frees a segment.
    dir.sync()?;
    let mut segments = VecDeque::new();
    for (at, Found { number, start, reader }) in found.into_iter().enumerate().rev() {
        let len = if at == last { reader.offset } else { reader.len };
        match start.filter(|_| at <= last) {
            Some(start) => {
                let segment = Segment { number, start, writer: Writer::resume(&reader.path, len)? };
                match at >= first || start + len > needed {
                    true => segments.push_front(segment),
                    false => segment.delete(dir)?,
                }
            }
            None => fs::remove_file(reader.path)?,
        }
    }
    Ok(Log::new(segments))
}

fn missing(dir: &DataDir, what: &str) -> Error {
    errors::system(format!(
        "the folder {} lacks {what}. Nothing was changed. Restore a copy of the folder, or start \
         with an empty one and load a checkpoint",
        dir.path().display()
    ))
}
