//! A server's side of a commit: staging an edit, deciding it, and applying decisions.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use oarlock_base::{Error, ErrorKind, Result, errors};
use oarlock_ps_proto::rules::{Ask, Journal as _};
use oarlock_ps_proto::{
    Answer, Apply, Buffer, Decided, Edit, EditRequest, Followers, Hello, NotReady, Outcome,
    Position, Proposal, Record,
};
use oarlock_table::batch;

use super::connection::Connection;
use crate::admission::Demand;
use crate::journal::Journal;
use crate::log::writer::payload_checksum;
use crate::memory::Held;
use crate::options::SyncPolicy;
use crate::store::{Store, WriteState};

/// How long a request to one of several servers waits for other clients, before its own may see to
/// a server that has restarted.
const POLL_LIMIT: Duration = Duration::from_secs(1);

/// `payload` is an error if there was no room for it.
pub(super) fn stage(
    connection: &mut Connection,
    hello: &Hello,
    (edit, leader): (Option<Arc<EditRequest>>, u64),
    payload: Result<Held>,
) -> Result<Answer> {
    let store = connection.store;
    let empty = edit.as_ref().zip(payload.as_ref().ok()).filter(|it| it.1.words.is_empty());
    if empty.is_some_and(|(edit, held)| {
        store.writer().journal.state.needs_payload(hello.client, edit, held)
    }) {
        let WriteState { rules, journal, .. } = &*store.writer();
        let position = rules.position(journal, Instant::now());
        return Ok(Answer::Position(Position { lacks_edit: true, ..position }));
    }
    let refusal = try_stage(connection, hello, edit, payload)?;
    // The leader syncs its share with the decision.
    if store.options.sync == SyncPolicy::Always && hello.server_index > 0 {
        store.sync()?;
    }
    let WriteState { rules, journal, .. } = &mut *store.writer();
    rules.note_leader(hello, leader);
    let refusal = refusal.map(|it| it.failure().clone());
    Ok(Answer::Position(Position { refusal, ..rules.position(journal, Instant::now()) }))
}

/// For a server that has no followers.
pub(super) fn stage_and_decide(
    connection: &mut Connection,
    hello: &Hello,
    (edit, mut proposal): (Option<Arc<EditRequest>>, Proposal),
    payload: Result<Held>,
) -> Result<Answer> {
    let refusal = try_stage(connection, hello, edit, payload)?;
    proposal.withdraws |= refusal.is_some();
    let mut decided = decide(connection, hello, &proposal, None)?;
    if let (Outcome::Refused(failure), Some(refusal)) = (&mut decided.outcome, refusal) {
        *failure = refusal.failure().clone();
    }
    connection.store.drain().map(|()| Answer::Decided(decided))
}

/// It leaves the shards as they are, so that the followers need not wait for them.
pub(super) fn decide(
    connection: &mut Connection,
    hello: &Hello,
    proposal: &Proposal,
    followers: Option<&Followers>,
) -> Result<Decided> {
    let (store, began_at) = (connection.store, Instant::now());
    let ask = |now: Instant| {
        let waited =
            followers.map_or(Duration::ZERO, |it| it.waited).saturating_add(now - began_at);
        Ask { hello, proposal, followers, waited }
    };
    let poll = |WriteState { rules, journal, .. }: &mut WriteState| {
        let (now, end) = (Instant::now(), journal.state.seq);
        let outcome = rules.poll_decide(&ask(now), journal, now);
        // Other workers wait for this step, or for a push that has just been given up.
        if journal.state.seq != end || outcome.is_ok() {
            store.notify();
        }
        outcome
    };
    let limit = if followers.is_some() { POLL_LIMIT } else { Duration::MAX };
    let (writer, outcome) = connection.poll_for(limit, poll)?;
    let mut decided =
        writer.rules.decided(&ask(began_at), outcome.unwrap_or(Outcome::Waiting), &writer.journal);
    connection.unsynced_seq = unsynced_seq(&writer.journal);
    let must_sync = writer.rules.must_sync(&writer.journal);
    drop(writer);
    if must_sync || store.options.sync == SyncPolicy::Always {
        store.sync()?;
        decided.synced = store.writer().journal.synced();
    }
    Ok(decided)
}

pub(super) fn apply(connection: &mut Connection, hello: &Hello, apply: &Apply) -> Result<Answer> {
    let (store, began_at) = (connection.store, Instant::now());
    let poll = |WriteState { rules, journal, .. }: &mut WriteState| {
        let (now, end) = (Instant::now(), journal.state.seq);
        let outcome = rules.poll_apply(
            (hello, apply, apply.waited.saturating_add(now - began_at)),
            journal,
            now,
        );
        if journal.state.seq != end {
            store.notify();
        }
        outcome
    };
    let (writer, position) = connection.poll_for(POLL_LIMIT, poll)?;
    let position =
        position.unwrap_or_else(|| writer.rules.position(&writer.journal, Instant::now()));
    connection.unsynced_seq = unsynced_seq(&writer.journal);
    drop(writer);
    store.drain().map(|()| Answer::Position(position))
}

/// Logs a change once there is room for it, and lets the disk catch up if it is behind. It is
/// `Aborted` if a load replaces the `generation` first.
pub(super) fn commit_with_room(
    connection: &mut Connection,
    record: Record,
    mut held: Held,
    generation: Option<u64>,
) -> Result<()> {
    let store = connection.store;
    // Computed before the lock is taken.
    let checksum = store.dir.is_some().then(|| payload_checksum(&held));
    let demand = Demand::of(&record, &held);
    let poll = |WriteState { journal, .. }: &mut WriteState| {
        if generation.is_some_and(|it| it != journal.state.membership.generation) {
            return Err(errors::new(ErrorKind::Aborted, "a checkpoint was loaded meanwhile").into());
        }
        let Some(grant) = demand.poll(store, journal)? else { return Ok(None) };
        match journal.append(&record, &held, checksum.as_ref()) {
            Ok(position) => Ok(Some((grant, position))),
            Err(error) => Err(when_disk_is_full(store, journal, error, demand.is_decided)),
        }
    };
    let (mut writer, grant, position) = loop {
        if let (writer, Some((grant, position))) = connection.wait_until(poll)? {
            break (writer, grant, position);
        }
        store.drain()?;
    };
    drop(demand);
    held.room.stage(held.payload.bytes() as u64, grant.rows_bytes);
    let is_awaited = matches!(&record, Record::Stage { edit, .. } if edit.is_decided);
    writer.journal.apply(record, &(Arc::new(held) as Buffer), position);
    drop(writer);
    if is_awaited {
        store.notify();
    }
    thread::sleep(grant.delay);
    Ok(())
}

/// Returns why the edit is refused, if it is. That is an error for one that has been decided.
fn try_stage(
    connection: &mut Connection,
    hello: &Hello,
    edit: Option<Arc<EditRequest>>,
    payload: Result<Held>,
) -> Result<Option<Error>> {
    match edit {
        Some(edit) if edit.is_decided => {
            stage_edit(connection, hello, edit, payload).map(|()| None)
        }
        Some(edit) => Ok(stage_edit(connection, hello, edit, payload).err()),
        None => Ok(None),
    }
}

fn stage_edit(
    connection: &mut Connection,
    hello: &Hello,
    edit: Arc<EditRequest>,
    payload: Result<Held>,
) -> Result<()> {
    let store = connection.store;
    let mut writer = store.writer();
    let WriteState { rules, journal, .. } = &mut *writer;
    if !rules.should_stage(hello, &edit, &journal.state)? {
        return Ok(());
    }
    drop(writer);
    let held = payload?;
    edit.check(&held)?;
    for (piece, _, floats) in edit.split(&held) {
        let is_finite = !piece.edit.is_push() || batch::first_not_finite(floats).is_none();
        errors::require(is_finite, || "the gradients hold NaN or infinity".into())?;
        match &piece.edit {
            Edit::Save { .. } => store.checkpoints().map(drop)?,
            Edit::Define(header) => header.check()?,
            _ => {}
        }
    }
    let record = Record::Stage { client: hello.client, edit: Arc::clone(&edit) };
    let pushed = edit.pieces.iter().filter(|it| it.edit.is_push()).map(|it| it.keys as u64).sum();
    commit_with_room(connection, record, held, None)?;
    store.counters.pushed_rows.fetch_add(pushed, Relaxed);
    Ok(())
}

fn unsynced_seq(journal: &Journal) -> Option<u64> {
    Some(journal.state.seq).filter(|&seq| seq > journal.synced())
}

/// The disk had less room than was thought.
fn when_disk_is_full(
    store: &Store,
    journal: &mut Journal,
    error: Error,
    is_decided: bool,
) -> NotReady {
    let disk = journal
        .stored
        .as_mut()
        .map(|it| &mut it.disk)
        .filter(|_| error.kind() == ErrorKind::System);
    match disk {
        Some(disk) if is_decided || disk.can_compact() => {
            disk.is_urgent = true;
            store.compaction_due.raise();
            NotReady::Blocked(format!("its disk, since {error}"), Vec::new())
        }
        _ => error.into(),
    }
}
