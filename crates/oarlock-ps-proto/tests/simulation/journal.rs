//! A server's log on a disk that fills and loses power, and the state and the rows that it makes.

use std::sync::Arc;

use oarlock_base::{Result, errors};
use oarlock_ps_proto::rules::Journal;
use oarlock_ps_proto::{Buffer, Decision, EditId, Op, Record, Shard, State};
use oarlock_table::{Arena, Payload};

use crate::history::{History, push_of};

thread_local! {
    /// An arena for each table would take most of a seed's time.
    static ARENA: Arena = Arena::default();
}

#[derive(Default)]
pub struct Log {
    pub state: State,
    pub shard: Shard,
    pub is_full: bool,
    /// Each step that the rows have taken: its table, and its pushes.
    pub steps: Vec<(String, Vec<usize>)>,
    records: Vec<(Record, Arc<Payload>)>,
    synced_records: usize,
    synced_seq: u64,
}

impl Log {
    pub fn append(&mut self, record: Record, payload: Arc<Payload>) -> Result<()> {
        self.state.check(&record, &payload)?;
        if self.is_full {
            return Err(errors::system("the disk is full"));
        }
        self.records.push((record.clone(), Arc::clone(&payload)));
        for mut op in self.state.apply(record, &(Arc::new(payload) as Buffer), 0) {
            match &mut op {
                Op::Define { arena, .. } => *arena = ARENA.with(Arena::clone),
                Op::Edit { table, edit, inputs } if edit.is_push() => {
                    let pushes = inputs.iter().map(|it| push_of(it.keys()[0]));
                    self.steps.push((table.clone(), pushes.collect()));
                }
                _ => {}
            }
            self.shard.apply(0, &op).unwrap();
        }
        Ok(())
    }

    pub fn sync(&mut self) {
        (self.synced_records, self.synced_seq) = (self.records.len(), self.state.seq);
    }

    pub fn decisions(&self) -> impl Iterator<Item = &Arc<Decision>> {
        self.records
            .iter()
            .filter_map(|it| if let Record::Decide(it) = &it.0 { Some(it) } else { None })
    }

    /// Cuts the log anywhere at or after the last sync.
    pub fn lose_power(&mut self, rng: &mut fastrand::Rng, history: &mut History) {
        let end = if rng.bool() { self.synced_records } else { self.records.len() };
        let end = rng.usize(self.synced_records..=end);
        let is_cut = |id: EditId, at: usize| {
            let is_decided =
                |it: &Record| matches!(it, Record::Decide(it) if it.source(id).is_some());
            at >= end || self.records[end..].iter().any(|it| is_decided(&it.0))
        };
        for (at, (record, payload)) in self.records.iter().enumerate() {
            match (record, payload.words.first()) {
                (Record::Stage { client, edit }, Some(&key)) => {
                    let id = EditId { client: *client, number: edit.number };
                    history.pushes[push_of(key)].was_cut |= is_cut(id, at);
                }
                (Record::Decide(_), _) if at >= end => {
                    history.reach("a power loss took a decision")
                }
                _ => {}
            }
        }
        self.records.truncate(end);
    }

    /// After a compaction, the state has only what its `metadata` holds, and the staged edits.
    pub fn replay(&mut self, is_compacted: bool) {
        let old = std::mem::take(self);
        old.records.into_iter().for_each(|(record, payload)| self.append(record, payload).unwrap());
        if is_compacted {
            let (old, nothing) =
                (std::mem::take(&mut self.state), Arc::new(Payload::EMPTY) as Buffer);
            old.metadata().into_iter().for_each(|it| _ = self.state.apply(it, &nothing, 0));
            self.state.staged = old.staged;
        }
        self.is_full = old.is_full;
        self.sync();
    }
}

impl Journal for Log {
    fn state(&self) -> &State {
        &self.state
    }

    fn synced(&self) -> u64 {
        self.synced_seq
    }

    fn commit(&mut self, record: Record) -> Result<()> {
        self.append(record, Arc::default())
    }

    fn discard(&mut self, id: EditId) {
        if self.state.staged(id).is_some() && self.commit(Record::Discard(id)).is_err() {
            self.state.discard(id);
        }
    }
}
