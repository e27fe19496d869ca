//! Telling the rules what the clients' heartbeats show.
//!
//! That takes the log's lock, which a load holds for long. So the acceptor, which reads the
//! heartbeats, leaves it to this thread.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use oarlock_ps_proto::EditId;
use oarlock_transport::{Ending, Sign};

use crate::kept::KEPT_BYTES_MAX;
use crate::store::{Store, WriteState};

/// How often silent clients are looked at again, and what was kept for others is freed.
const SWEEP_PERIOD: Duration = Duration::from_secs(1);

/// A client, what its heartbeat has shown, and when.
pub(crate) type Report = (u64, Sign, Instant);

/// Returns when the acceptor has ended.
pub(crate) fn apply_reports(store: &Store, reports: &Receiver<Report>) {
    let (mut liveness, mut swept_at) = (Liveness::default(), Instant::now());
    loop {
        let first = match reports.recv_timeout(SWEEP_PERIOD) {
            Err(RecvTimeoutError::Disconnected) => return,
            received => received.ok(),
        };
        let mut writer = store.writer();
        for report in first.into_iter().chain(reports.try_iter()) {
            liveness.apply(store, &mut writer, report);
        }
        if swept_at.elapsed() >= SWEEP_PERIOD {
            swept_at = Instant::now();
            liveness.sweep(store, &mut writer, swept_at);
            liveness.sweep_edits(store, &mut writer, swept_at);
            let WriteState { rules, journal, kept, .. } = &mut *writer;
            let is_gone = |client| rules.clients.gone_since(client, swept_at).is_some();
            journal.saves.retain(|_, it| it.outcome.get().is_none() || !is_gone(it.client));
            let freed = kept.sweep(is_gone, KEPT_BYTES_MAX.min(store.memory.limit as usize / 8));
            drop(writer);
            drop(freed);
        }
    }
}

/// Beats may be lost while a stream gets through. Its session ends once both are silent.
#[derive(Default)]
struct Liveness {
    /// The clients whose heartbeats have fallen silent, and when.
    silent: HashMap<u64, Instant>,
    /// The clients whose streams have lately moved data, and the last sweep that saw it.
    busy: HashMap<u64, Instant>,
    /// The edits that were staged at the last sweep, and at how many before.
    staged: BTreeMap<EditId, u64>,
}

impl Liveness {
    fn apply(&mut self, store: &Store, writer: &mut WriteState, (client, sign, at): Report) {
        let clients = &mut writer.rules.clients;
        if sign != Sign::Beat {
            clients.note_no_heartbeat(client);
        }
        match sign {
            Sign::Beat if !clients.note_beat(client, at) => return,
            Sign::Beat | Sign::Broken => {}
            Sign::Closed => clients.note_closed(client, at),
            Sign::Silent => {
                self.silent.insert(client, at);
                self.end_silent_sessions(store, writer, at);
            }
        }
        store.notify();
    }

    fn sweep(&mut self, store: &Store, writer: &mut WriteState, now: Instant) {
        let moved = writer.sessions.iter().filter(|(_, it)| it.has_moved.swap(false, Relaxed));
        self.busy.extend(moved.map(|(client, _)| (*client, now)));
        self.end_silent_sessions(store, writer, now);
    }

    /// A follower can't ask the leader what became of a staged edit, so it has its clients do that.
    fn sweep_edits(&mut self, store: &Store, writer: &mut WriteState, now: Instant) {
        let WriteState { rules, journal, .. } = writer;
        let (orphans, state) = (rules.orphans(&journal.state, now), &journal.state);
        let Some((leader, [_, ..])) = state.membership.server_ids.split_first() else {
            return rules.discard_orphans(journal, now);
        };
        let staged =
            state.staged.iter().map(|(&client, it)| EditId { client, number: it.edit.number });
        self.staged = staged.map(|id| (id, self.staged.get(&id).map_or(0, |it| it + 1))).collect();
        // Most edits that stay long just wait for other workers, so it asks ever more rarely.
        let is_stalled =
            *leader != state.server_id && self.staged.values().any(|it| it.is_power_of_two());
        store.stalls.fetch_add((is_stalled || !orphans.is_empty()).into(), Relaxed);
    }

    fn end_silent_sessions(&mut self, store: &Store, writer: &mut WriteState, now: Instant) {
        let lately = store.silence_max() / 2;
        self.busy.retain(|_, at| now - *at < lately);
        self.silent.retain(|&client, at| {
            let Some(session) = writer.sessions.get(&client) else { return false };
            // The silent connection may be one that the client has long replaced.
            if writer.rules.clients.was_heard_since(client, *at - lately) {
                return false;
            }
            let is_busy = self.busy.contains_key(&client) || session.has_moved.load(Relaxed);
            if !is_busy {
                store.disconnect(writer, client, Ending::Silence);
                store.notify();
            }
            is_busy
        });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use oarlock_base::settings::Settings;

    use super::*;
    use crate::options::Options;

    #[test]
    fn a_session_outlasts_its_heartbeat_for_as_long_as_it_moves_data() {
        let options = Options { threads: Some(1), ..Options::new(([127, 0, 0, 1], 0).into()) };
        let settings = Settings::without_job(Default::default()).unwrap();
        let store = &Store::open(options, settings, None).unwrap();
        let (writer, now) = (&mut *store.writer(), Instant::now());
        let [busy, idle] = [0, 1].map(|it| Arc::clone(writer.sessions.entry(it).or_default()));
        let mut liveness = Liveness::default();
        busy.has_moved.store(true, Relaxed);
        (0..2).for_each(|client| liveness.apply(store, writer, (client, Sign::Silent, now)));
        liveness.sweep(store, writer, now + SWEEP_PERIOD);
        assert!(!busy.is_superseded.load(Relaxed) && idle.is_superseded.load(Relaxed));
        liveness.sweep(store, writer, now + store.silence_max());
        assert!(busy.is_superseded.load(Relaxed));
    }
}
