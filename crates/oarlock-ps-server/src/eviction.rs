//! Making room at the memory limit: from rows that have been freed, and else from the oldest rows of
//! the largest table that has `evict_after`.

use std::cmp::Reverse;
use std::sync::atomic::Ordering::Relaxed;

use oarlock_base::{Result, log};
use oarlock_ps_proto::Record;
use oarlock_ps_proto::rules::Journal as _;
use oarlock_table::{SHARDS, Section};

use crate::journal::Journal;
use crate::store::Store;

/// It takes a walk over a whole table, so it must gain at least this part of it.
const EVICTED_MIN: f64 = 1.0 / 16.0;

/// Queues one step toward freeing `bytes` for the table that `needs` them, or fails.
pub(crate) fn make_room(
    store: &Store,
    journal: &mut Journal,
    needs: &str,
    bytes: u64,
) -> Result<()> {
    let used = |table: &str| store.shards.sum(table, |_, it| it.bytes().0);
    if store.shards.shrink(journal.state.tables.keys()) {
        return Ok(());
    }
    let evicting = journal.state.tables.iter().filter(|it| it.1.evicts());
    let mut evicting = Vec::from_iter(evicting.map(|(table, _)| (used(table), table)));
    evicting.sort_by_key(|it| Reverse(it.0));
    let total: u64 = evicting.iter().map(|it| it.0).sum();
    let part = (bytes as f64 / total as f64).max(EVICTED_MIN);
    let mut candidates = evicting.iter().filter(|_| part < 1.0);
    let Some((table, before)) =
        candidates.find_map(|it| Some((it.1.clone(), cutoff(store, it.1, part)?)))
    else {
        return Err(store.memory.no_room_for_rows(needs));
    };
    if store.counters.early_evictions.fetch_add(1, Relaxed).wrapping_add(1).is_power_of_two() {
        log::warn(format_args!(
            "at the memory limit, the table {table:?} evicts its oldest rows before their evict_after. \
             To keep them, give the server more memory, or add servers"
        ));
    }
    journal.commit(Record::Evict { table, before })
}

/// The stamp before which about this part of a table's rows lie, but no row of its last step.
fn cutoff(store: &Store, name: &str, part: f64) -> Option<u64> {
    let (mut stamps, mut steps) = (Vec::new(), 0);
    for index in 0..SHARDS {
        let shard = store.shards.read(index);
        let table = shard.tables.get(name)?;
        stamps.extend(Section::ALL.into_iter().flat_map(|it| table.section(it).sample_stamps()));
        steps = table.header.steps;
    }
    stamps.sort_unstable();
    let before = stamps.get((part * stamps.len() as f64) as usize)?.saturating_add(1).min(steps);
    (stamps[0] < before).then_some(before)
}
