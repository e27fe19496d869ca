//! Writing the shards' files in turn, and deleting the segments that none of them needs any more.

use std::fs::{self, File};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use oarlock_base::{Result, errors, log};
use oarlock_ps_proto::Record;
use oarlock_sys::file;
use oarlock_table::SHARDS;

use crate::data_dir::DataDir;
use crate::disk::RESERVE_BYTES_MIN;
use crate::journal::{Journal, Stored};
use crate::log::shard_file::{self, ShardHead};
use crate::log::writer::Writer;
use crate::store::Store;

const TICK: Duration = Duration::from_millis(50);
const RETRY_DELAY: Duration = Duration::from_secs(1);

pub(crate) fn compact_when_due(store: &Store) {
    let Some(dir) = &store.dir else { return };
    let (mut failed_at, mut written) = (None::<Instant>, 0);
    while !store.is_stopping() {
        let is_due = measure(store, dir);
        if !is_due || failed_at.is_some_and(|at| at.elapsed() < RETRY_DELAY) {
            store.compaction_due.wait(TICK);
            continue;
        }
        let outcome = compact(store, dir);
        failed_at = outcome.is_err().then(Instant::now);
        written += outcome.as_ref().unwrap_or(&0);
        store.counters.compactions.store((written / SHARDS) as u64, Relaxed);
        measure(store, dir);
        let mut writer = store.writer();
        let Stored { log, disk, .. } = stored(&mut writer.journal);
        if let (Err(why), None, false) = (&outcome, &disk.fault, store.is_stopping()) {
            log::warn(format_args!("the log could not be compacted, and goes on growing: {why}"));
        }
        // That round began no segment, so the log could be trimmed further.
        if outcome.is_ok() && disk.fault.is_some() {
            disk.last_change_end = log.end() + 1;
        }
        (disk.fault, disk.is_urgent, disk.is_compacting) = (outcome.err(), false, false);
        store.notify();
    }
}

/// Notes the disk's room, and adjusts the reserve. Returns whether a compaction is due.
pub(crate) fn measure(store: &Store, dir: &DataDir) -> bool {
    let (rows_bytes, mut writer) = (store.shards.exported_bytes(), store.writer());
    let Stored { log, disk, .. } = stored(&mut writer.journal);
    let (taken, wanted) = (log.bytes() + disk.files_bytes(), disk.reserve_bytes(rows_bytes));
    drop(writer);
    let reserved = fs::metadata(dir.reserve()).map_or(0, |it| it.len());
    let free = file::free_bytes(dir.path()).unwrap_or(u64::MAX);
    let slack = rows_bytes / (2 * SHARDS as u64) + RESERVE_BYTES_MIN;
    if reserved > wanted + slack || reserved < wanted && free > wanted + slack - reserved {
        // Without a reserve, the server gets out of a full disk only if it has filled that itself.
        let _ = set_reserve(dir, wanted + slack / 2);
    }
    let mut writer = store.writer();
    let Stored { log, disk, .. } = stored(&mut writer.journal);
    disk.capacity = free.saturating_add(taken + reserved);
    disk.is_due(log.bytes(), log.end(), rows_bytes)
}

fn set_reserve(dir: &DataDir, bytes: u64) -> io::Result<()> {
    let reserve = File::options().write(true).create(true).truncate(false).open(dir.reserve())?;
    if reserve.metadata()?.len() > bytes {
        reserve.set_len(bytes)
    } else {
        file::allocate(&reserve, bytes)
    }
}

/// Writes the files of the shards whose turn it is, and returns how many.
pub(crate) fn compact(store: &Store, dir: &DataDir) -> Result<usize> {
    let unwritable = errors::could_not(format!("write in {}", dir.path().display()));
    let (rows_bytes, mut writer) = (store.shards.exported_bytes(), store.writer());
    let Stored { log, disk, .. } = stored(&mut writer.journal);
    let (shards, round_bytes) = (disk.next_round(rows_bytes), disk.round_bytes(rows_bytes));
    // Attempts that fail again and again must not leave a segment each.
    let number = disk.fault.is_none().then(|| log.next_number());
    disk.is_compacting = true;
    drop(writer);
    if file::free_bytes(dir.path())
        .is_ok_and(|free| free < round_bytes / 3 * 4 + 2 * RESERVE_BYTES_MIN)
    {
        let _ = fs::remove_file(dir.reserve());
    }
    // The shards' position begins a segment, so that no more of the log is kept than they need.
    let create = |number| Writer::create(&dir.segment(number)).map(|it| (number, it));
    let segment = number.map(create).transpose().map_err(&unwritable)?;
    store.or_fail(dir.sync())?;

    let mut writer = store.writer();
    let journal = &mut writer.journal;
    if let Some((number, segment)) = segment {
        let has_rolled = stored(journal).log.roll(number, segment);
        if !has_rolled.as_ref().is_ok_and(|it| *it) {
            let _ = fs::remove_file(dir.segment(number));
        }
        has_rolled.map_err(&unwritable)?;
    }
    restage(store, journal)?;
    let (position, state) = (journal.end(), &journal.state);
    let staged = state.staged.values().map(|it| (it.position, it.done)).collect();
    let (head, metadata) =
        (ShardHead { server_id: state.server_id, shard: 0, position, staged }, state.metadata());
    let begin = |shard| (shard, journal.snapshots.begin(&store.shards, shard..shard + 1, state));
    let snapshots = Vec::from_iter(shards.clone().map(begin));
    drop(writer);

    store.drain()?;
    let write = |(shard, snapshot)| {
        shard_file::write(dir, ShardHead { shard, ..head.clone() }, &metadata, snapshot, || {
            !store.is_stopping()
        })
    };
    let written =
        snapshots.into_iter().map(write).collect::<io::Result<Vec<_>>>().map_err(&unwritable)?;
    written.iter().try_for_each(|(file, ..)| file.sync_data()).map_err(&unwritable)?;
    // The other shards need the log up to this position.
    store.sync_to(position)?;
    let mut shard_files = Vec::new();
    for (file, temp_file, shard_file) in written {
        file::uncache(&file);
        temp_file.rename(&dir.shards()[shard_file.head.shard]).map_err(&unwritable)?;
        shard_files.push(shard_file);
    }
    store.or_fail(dir.sync())?;

    let mut writer = store.writer();
    let Stored { log, disk, .. } = stored(&mut writer.journal);
    disk.shard_files[shards.clone()].clone_from_slice(&shard_files);
    let trimmed = log.trim(disk.needed());
    // Until they are deleted, what they take is not free.
    let capacity = disk.capacity;
    disk.capacity = capacity.saturating_sub(trimmed.iter().map(|it| it.writer.len).sum());
    drop(writer);
    trimmed.into_iter().try_for_each(|segment| segment.delete(dir)).map_err(&unwritable)?;
    Ok(shards.len())
}

/// Logs those staged edits again that have waited so long that they would hold the log's old end.
fn restage(store: &Store, journal: &mut Journal) -> Result<()> {
    let limit = stored(journal).disk.limits(store.shards.exported_bytes()).least();
    let staged = &journal.state.staged;
    let own_bytes: u64 = staged.values().map(|it| 2 * it.payload.bytes() as u64 + (1 << 20)).sum();
    let before = journal.end().saturating_sub(own_bytes + limit / 8);
    for (client, staged) in staged.clone().into_iter().filter(|it| it.1.position < before) {
        let record = Record::Stage { client, edit: Arc::clone(&staged.edit) };
        let position = journal.append(&record, &staged.payload, None)?;
        journal.apply(record, &staged.payload, position);
    }
    Ok(())
}

fn stored(journal: &mut Journal) -> &mut Stored {
    journal.stored.as_mut().expect("a server with a folder has a log")
}
