//! All that a server must not lose besides its rows, as a state machine with no I/O and no clock.
//!
//! A record that passes `check` goes to the log and then to `apply`, which returns what the shards
//! must do. A restart applies the log again.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use oarlock_base::Result;
use oarlock_base::errors::require;
use oarlock_table::{Arena, Header, Payload};

use crate::checkpoint::SERVERS_MAX;
use crate::dedup::{DedupTable, EditId};
use crate::edit::{Decision, Edit, EditRequest, Piece, Rest, WorkerSlots};
use crate::name;
use crate::record::{Membership, Record};
use crate::shard::{Buffer, Input, Op, check_layout, edit_header};

pub const TABLES_MAX: usize = 4096;

/// Settled decisions are kept until this many have followed, for a client whose news of the
/// followers is a moment old.
const SETTLED_KEPT: u64 = 1024;

#[derive(Default)]
pub struct State {
    /// Identifies this server's data. A server that starts empty draws a new id.
    pub server_id: u64,
    pub membership: Membership,
    pub dedup: DedupTable,
    pub tables: BTreeMap<String, Header>,
    /// By client.
    pub staged: BTreeMap<u64, Staged>,
    /// Of the last decision.
    pub seq: u64,
    /// Of the last decision that is known to be on all servers' disks.
    pub settled: u64,
    /// Of the last decision that voided edits.
    pub last_void: u64,
    /// The latest, up to `seq`, and at least those that are not settled.
    pub decisions: VecDeque<Arc<Decision>>,
    slots: BTreeMap<String, WorkerSlots>,
}

/// An edit that waits for the leader's decision.
#[derive(Clone)]
pub struct Staged {
    pub edit: Arc<EditRequest>,
    pub payload: Buffer,
    /// How many of its pieces have been applied.
    pub done: usize,
    /// Of its record in the log.
    pub position: u64,
}

impl State {
    pub fn table(&self, name: &str) -> Result<&Header> {
        self.tables.get(name).ok_or_else(|| name::unknown("table", name, self.tables.keys()))
    }

    pub fn slots(&self, table: &str) -> &WorkerSlots {
        const NONE: &WorkerSlots = &WorkerSlots::new();
        self.slots.get(table).unwrap_or(NONE)
    }

    pub fn staged(&self, id: EditId) -> Option<&Staged> {
        self.staged.get(&id.client).filter(|it| it.edit.number == id.number)
    }

    /// Whether a client has left out a payload that was staged when it connected, and is no longer.
    pub fn needs_payload(&self, client: u64, edit: &EditRequest, payload: &Payload) -> bool {
        let id = EditId { client, number: edit.number };
        payload.words.is_empty()
            && edit.pieces.iter().any(|it| it.keys > 0)
            && self.staged(id).is_none()
            && self.dedup.outcome(id).is_none()
    }

    /// Those that are still known of the decisions after this one.
    pub fn decisions_after(&self, seq: u64) -> impl DoubleEndedIterator<Item = &Arc<Decision>> {
        let count = self.seq.saturating_sub(seq).min(self.decisions.len() as u64);
        self.decisions.range(self.decisions.len() - count as usize..)
    }

    /// Whether all decisions after this one are still known.
    pub fn remembers(&self, seq: u64) -> bool {
        self.seq.saturating_sub(seq) <= self.decisions.len() as u64
    }

    /// The records that recreate this state, except for the staged edits, if it is synced.
    pub fn metadata(&self) -> Vec<Record> {
        let State { server_id, seq, last_void, .. } = *self;
        let (membership, dedup) = (self.membership.clone(), self.dedup.clone());
        let settled = if membership.server_ids.len() > 1 { self.settled } else { seq };
        let unsettled = self.decisions_after(settled).cloned().collect();
        let define = |(table, header): (&String, &Header)| Record::Define {
            table: table.clone(),
            header: header.clone(),
        };
        let slots = |(table, slots): (&String, &WorkerSlots)| Record::SetSlots {
            table: table.clone(),
            slots: slots.clone(),
        };
        let first = [
            Record::Identity { server_id, membership, dedup },
            Record::Sequence { seq, last_void, unsettled },
        ];
        let tables = self.tables.iter().map(define).chain(self.slots.iter().map(slots));
        first.into_iter().chain(tables).collect()
    }

    /// Refuses a piece of an edit that the tables, as they are, can't take.
    pub fn check_piece(&self, Piece { table, layout, edit, .. }: &Piece) -> Result<()> {
        if edit.needs_table() {
            check_layout(self.table(table)?, layout)?;
        }
        self.check_edit(table, edit)
    }

    /// Refuses a record that could not be applied.
    pub fn check(&self, record: &Record, payload: &Payload) -> Result<()> {
        // The words and the floats that come with each key.
        let widths = match record {
            Record::Stage { edit, .. } => return edit.check(payload),
            Record::Decide(decision) => {
                let is_next = self.seq.checked_add(1) == Some(decision.seq);
                require(is_next, || format!("decision {} follows {}", decision.seq, self.seq))?;
                (0, 0)
            }
            Record::Identity { membership, .. } | Record::SetMembership(membership) => {
                require(membership.server_ids.len() <= SERVERS_MAX, || "too many servers".into())?;
                (0, 0)
            }
            Record::Sequence { seq, unsettled, .. } => {
                let is_in_place =
                    |(back, it): (u64, &Arc<Decision>)| seq.checked_sub(back) == Some(it.seq);
                let are_in_place = (0..).zip(unsettled.iter().rev()).all(is_in_place);
                require(are_in_place, || "its decisions are out of order".into())?;
                (0, 0)
            }
            Record::Load { tables, drops_others } => {
                let kept =
                    self.tables.keys().filter(|it| !drops_others && !tables.contains_key(*it));
                check_count(tables.len() + kept.count())?;
                for (table, header) in tables {
                    name::check("table", table).and_then(|()| header.check())?;
                }
                (0, 0)
            }
            Record::Define { table, header } => {
                self.check_edit(table, &Edit::Define(header.clone().into()))?;
                require(!self.tables.contains_key(table), || format!("{table:?} exists"))?;
                (1, header.definition.dim())
            }
            Record::Edit { edit: Edit::Drop, .. } => (0, 0),
            Record::Edit { table, edit, .. } => {
                require(edit.needs_table(), || "it is no edit of version 2".into())?;
                let dim = self.table(table)?.definition.dim();
                self.check_edit(table, edit)?;
                (1, if edit.has_rows() { dim } else { 0 })
            }
            Record::CreateRows { table } => self.table(table).map(|_| (1, 0))?,
            Record::Restore { table, section } => {
                let (dim, state_width) = self.table(table)?.widths(*section);
                (2, dim + state_width)
            }
            Record::SetSlots { table, .. } | Record::Evict { table, .. } => {
                self.table(table).map(|_| (0, 0))?
            }
            Record::Discard(_) | Record::ForgetClient { .. } | Record::Installed | Record::Stop => {
                (0, 0)
            }
        };
        check_payload(payload, widths)
    }

    /// `position` is the record's in the log.
    pub fn apply(&mut self, record: Record, payload: &Buffer, position: u64) -> Vec<Op> {
        let (mut ops, keys) = (Vec::new(), payload.words.len());
        let whole = || Input::whole(payload, keys);
        match record {
            Record::Stage { client, edit } => {
                let done =
                    self.staged(EditId { client, number: edit.number }).map_or(0, |it| it.done);
                let payload = Arc::clone(payload);
                self.staged.insert(client, Staged { edit, payload, done, position });
            }
            Record::Decide(decision) => self.decide(decision, &mut ops),
            Record::Discard(id) => self.discard(id),
            Record::CreateRows { table } => ops.push(Op::CreateRows { table, input: whole() }),
            Record::Evict { table, before } => ops.push(Op::Evict { table, before }),
            Record::SetSlots { table, slots } => self.set_slots(&table, slots),
            Record::ForgetClient { client } => self.dedup.forget(client),
            Record::SetMembership(membership) => {
                if membership.server_ids != self.membership.server_ids {
                    self.staged.clear();
                }
                self.membership = membership;
            }
            Record::Sequence { seq, last_void, unsettled } => {
                let settled = seq.saturating_sub(unsettled.len() as u64);
                (self.seq, self.settled, self.last_void) = (seq, settled, last_void);
                self.decisions = unsettled.into();
            }
            Record::Load { tables, drops_others } => self.load(tables, drops_others, &mut ops),
            Record::Restore { table, section } => {
                ops.push(Op::Restore { table, section, input: Input::whole(payload, keys / 2) })
            }
            Record::Identity { server_id, membership, dedup } => {
                (self.server_id, self.membership, self.dedup) = (server_id, membership, dedup)
            }
            Record::Define { table, header } => {
                self.edit(&table, &Edit::Define(header.into()), vec![whole()], &mut ops)
            }
            Record::Edit { table, edit, edit_ids, slots } => {
                edit_ids.into_iter().for_each(|id| self.dedup.insert(id, true, true));
                self.edit(&table, &edit, vec![whole()], &mut ops);
                self.set_slots(&table, slots);
            }
            Record::Installed | Record::Stop => {}
        }
        ops
    }

    /// It never fails, since the other servers apply it too. What is missing here is left out.
    fn decide(&mut self, decision: Arc<Decision>, ops: &mut Vec<Op>) {
        let pieces = |id, first| self.staged(id).map(|it| inputs_of(it).into_iter().skip(first));
        let mut sources = Vec::from_iter(decision.sources.iter().map(|it| pieces(it.id, it.first)));
        for (table, edit) in &decision.changes {
            let header = match edit {
                Edit::Define(header) => Some(&**header),
                _ => self.tables.get(table),
            };
            let width = header.filter(|_| edit.has_rows()).map_or(0, |it| it.definition.dim());
            let next = sources.iter_mut().map(|it| it.as_mut().and_then(Iterator::next));
            let inputs =
                next.filter_map(|it| it.filter(|it| it.0 == width)).map(|it| it.1).collect();
            if self.check_edit(table, edit).is_ok() {
                self.edit(table, edit, inputs, ops);
            }
        }
        let is_work = decision.changes.iter().any(|it| it.1.needs_table() || it.1 == Edit::Drop);
        for source in &decision.sources {
            let done = source.first.saturating_add(decision.changes.len());
            match source.then {
                Rest::Done => self.dedup.insert(source.id, true, is_work),
                Rest::Refused => self.dedup.insert_part(source.id, done),
                Rest::Waits => {}
            }
            if source.then != Rest::Waits {
                self.discard(source.id);
            } else if self.staged(source.id).is_some() {
                self.staged.entry(source.id.client).and_modify(|it| it.done = done);
            }
        }
        decision.slots.iter().for_each(|(table, slots)| self.set_slots(table, slots.clone()));
        for &id in &decision.voided {
            self.discard(id);
            self.last_void = decision.seq;
        }
        (self.seq, self.settled) = (decision.seq, self.settled.max(decision.settled.min(self.seq)));
        self.decisions.push_back(decision);
        let kept = (self.seq - self.settled).max(SETTLED_KEPT);
        self.decisions.drain(..self.decisions.len().saturating_sub(kept as usize));
    }

    fn edit(&mut self, name: &str, edit: &Edit, inputs: Vec<Input>, ops: &mut Vec<Op>) {
        let table = name.to_string();
        match (edit, self.tables.get_mut(name)) {
            (Edit::Save { .. } | Edit::Noop, _) => {}
            (Edit::Define(header), None) => {
                self.tables.insert(table.clone(), *header.clone());
                let (header, arena) = (*header.clone(), Arena::default());
                ops.push(Op::Define { table: table.clone(), header, arena });
                return ops.push(Op::Edit { table, edit: Edit::Assign, inputs });
            }
            (Edit::Define(_), Some(_)) | (_, None) => return,
            (Edit::Drop, _) => _ = (self.tables.remove(name), self.slots.remove(name)),
            (_, Some(header)) => {
                if matches!(edit, Edit::SetMode(mode) if *mode != header.definition.mode) {
                    self.slots.remove(name);
                }
                edit_header(header, edit);
            }
        }
        ops.push(Op::Edit { table, edit: edit.clone(), inputs });
    }

    fn load(
        &mut self,
        mut tables: BTreeMap<String, Header>,
        drops_others: bool,
        ops: &mut Vec<Op>,
    ) {
        for (name, existing) in Vec::from_iter(self.tables.clone()) {
            let loaded = tables.get_mut(&name);
            if loaded.is_some() || drops_others {
                self.edit(&name, &Edit::Drop, Vec::new(), ops);
            }
            // The mode describes the job that loads, not the one that saved.
            loaded.into_iter().for_each(|it| it.definition.mode = existing.definition.mode);
        }
        for (name, header) in tables {
            self.edit(&name, &Edit::Define(header.into()), Vec::new(), ops);
        }
    }

    fn check_edit(&self, name: &str, edit: &Edit) -> Result<()> {
        let table = self.tables.get(name);
        if matches!(edit, Edit::Define(_)) && table.is_none() {
            check_count(self.tables.len() + 1)?;
        }
        edit.check(name, table)
    }

    pub fn discard(&mut self, id: EditId) {
        if self.staged(id).is_some() {
            self.staged.remove(&id.client);
        }
    }

    /// Once all workers have left, the table waits for all of the next job's.
    fn set_slots(&mut self, table: &str, changed: WorkerSlots) {
        let workers = self.tables.get(table).and_then(|it| it.definition.mode.workers());
        let Some(workers) = workers.filter(|_| !changed.is_empty()) else { return };
        let slots = self.slots.entry(table.into()).or_default();
        slots.extend(changed.into_iter().filter(|(worker, _)| *worker < workers));
        if slots.len() == workers && slots.values().all(|slot| slot.has_left) {
            slots.clear();
        }
    }
}

/// Each piece's floats for a key, and its input.
fn inputs_of(Staged { edit, payload, .. }: &Staged) -> Vec<(usize, Input)> {
    let (mut keys, mut floats) = (0..0, 0..0);
    let input = |piece: &Piece| {
        keys = keys.end..keys.end + piece.keys;
        floats = floats.end..floats.end + piece.keys * piece.width();
        (piece.width(), Input::new(payload, keys.clone(), floats.clone()))
    };
    edit.pieces.iter().map(input).collect()
}

fn check_count(tables: usize) -> Result<()> {
    require(tables <= TABLES_MAX, || {
        format!("a server holds at most {TABLES_MAX} tables: drop some")
    })
}

pub fn check_payload(payload: &Payload, (words, floats): (usize, usize)) -> Result<()> {
    let keys = payload.words.len().checked_div(words).unwrap_or(0);
    require((payload.words.len(), payload.floats.len()) == (keys * words, keys * floats), || {
        format!("{} values don't make rows of {floats} for {keys} keys", payload.floats.len())
    })
}
