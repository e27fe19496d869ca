//! Forcing the log to disk, and dropping it from the page cache, since only a restart reads it.

use std::time::{Duration, Instant};

use crate::options::SyncPolicy;
use crate::store::Store;

const TICK: Duration = Duration::from_millis(20);

/// This much is written out without waiting for the period. That spreads the disk's work over time,
/// and lets clients free what they keep.
const BATCH_BYTES: u64 = 16 << 20;

pub(crate) fn sync_when_due(store: &Store) {
    let period =
        if let SyncPolicy::Every(period) = store.options.sync { Some(period) } else { None };
    let (mut synced_at, mut uncached, mut is_busy) = (Instant::now(), 0, false);
    while !store.is_stopping() {
        if !is_busy {
            std::thread::sleep(period.map_or(TICK, |it| it.min(TICK)));
        }
        let writer = store.writer();
        let Some(log) = writer.journal.stored.as_ref().map(|it| &it.log) else { return };
        let (end, files) = (log.end(), log.files_after(uncached));
        drop(writer);
        is_busy = end - uncached >= BATCH_BYTES;
        let is_due = period.is_some_and(|period| synced_at.elapsed() >= period);
        if is_due || is_busy && store.options.sync != SyncPolicy::Never {
            synced_at = Instant::now();
            // A failure has stopped the server.
            let _ = store.sync();
        }
        if is_busy {
            files.iter().for_each(|file| oarlock_sys::file::uncache(file));
            uncached = end;
        }
    }
}
