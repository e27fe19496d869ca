//! The rules, driven with no server and on a clock that the test sets.

mod recovery;
mod workers;

use std::sync::Arc;
use std::time::{Duration, Instant};

use oarlock_base::{Error, Result};
use oarlock_table::{Definition, Header, Layout, Mode, Payload, SHARDS, Sgd, Table, hash};

use super::{Ask, Coordinator, Journal};
use crate::commit::{Outcome, Proposal};
use crate::dedup::EditId;
use crate::edit::{Decision, Edit, EditRequest, Piece};
use crate::message::{Hello, NotReady};
use crate::record::Record;
use crate::shard::{Buffer, Shard};
use crate::state::State;

const GRACE: Duration = Duration::from_secs(120);
const KEY: u64 = 9;

/// A client that is no worker, and makes the edits that are no pushes.
const ADMIN: u64 = 99;

/// It has the table "a", and its workers, two at least, whose client ids are their numbers.
struct Server {
    rules: Coordinator,
    log: Log,
    now: Instant,
}

/// With the shard of the one key.
#[derive(Default)]
struct Log {
    state: State,
    shard: Shard,
}

/// An edit that has been staged.
struct Staged {
    hello: Hello,
    number: u64,
    restores: Vec<Arc<Decision>>,
    waited: Duration,
}

fn hello(worker: usize) -> Hello {
    Hello {
        client: worker as u64,
        worker: Some(worker),
        process: format!("pid {worker}"),
        server_index: 0,
        server_ids: vec![7],
        timeout: Duration::MAX,
        first_open: 1,
        last_decided: 0,
    }
}

impl Log {
    fn append(&mut self, record: Record, payload: Payload) -> Result<()> {
        self.state.check(&record, &payload)?;
        for op in self.state.apply(record, &(Arc::new(Box::new(payload)) as Buffer), 0) {
            self.shard.apply(hash::shard_of(KEY), &op).unwrap();
        }
        Ok(())
    }
}

impl Journal for Log {
    fn state(&self) -> &State {
        &self.state
    }

    fn synced(&self) -> u64 {
        self.state.seq
    }

    fn commit(&mut self, record: Record) -> Result<()> {
        self.append(record, Payload::default())
    }

    fn discard(&mut self, id: EditId) {
        self.commit(Record::Discard(id)).unwrap()
    }
}

impl Server {
    fn new(mode: Mode) -> Server {
        let (now, definition) = (Instant::now(), Definition::sparse(1).optimizer(Sgd::new(1.0)));
        let rules = Coordinator::new(Duration::ZERO, 1, true, now);
        let mut it = Server { rules, log: Log::default(), now };
        let records = it.rules.assign_servers(0, &[7], 0, &it.log.state);
        it.commit(records);
        it.administer(Edit::Define(Header::new(definition.mode(mode), 1).into()));
        (0..mode.workers().unwrap_or(2)).for_each(|worker| it.join(&hello(worker)));
        it
    }

    fn join(&mut self, hello: &Hello) {
        self.rules.connect(hello, &self.log.state, self.now).unwrap();
        let records = self.rules.register(hello, "a", &self.log.state, self.now);
        self.commit(records);
    }

    fn restart(&mut self) {
        self.now += Duration::from_secs(1);
        self.rules = Coordinator::new(GRACE, 2, true, self.now);
    }

    fn leave(&mut self, client: u64) {
        let records = self.rules.leave(client, &self.log.state, self.now);
        self.commit(records);
        self.rules.clients.disconnect(client, Duration::ZERO, self.now);
    }

    fn commit(&mut self, records: Vec<Record>) {
        records.into_iter().for_each(|record| self.log.commit(record).unwrap());
    }

    fn administer(&mut self, edit: Edit) {
        let hello = Hello { client: ADMIN, worker: None, ..hello(0) };
        let staged = self.stage_edit(&hello, self.log.state.seq + 1, edit, Payload::default());
        assert_eq!(self.drive(&staged).unwrap(), "done");
    }

    fn stage(&mut self, hello: &Hello, number: u64, gradient: f32) -> Staged {
        self.stage_edit(
            hello,
            number,
            Edit::Push,
            Payload { words: vec![KEY], floats: vec![gradient] },
        )
    }

    fn stage_edit(&mut self, hello: &Hello, number: u64, edit: Edit, payload: Payload) -> Staged {
        let piece =
            |keys| Piece { table: "a".into(), layout: Layout::Sparse(1), edit: edit.clone(), keys };
        // Each key has its own piece.
        let pieces = match payload.words.len() {
            0 => vec![piece(0)],
            keys => vec![piece(1); keys],
        };
        let edit = Arc::new(EditRequest { number, generation: 0, pieces, is_decided: false });
        if self.rules.should_stage(hello, &edit, &self.log.state).unwrap() {
            self.log.append(Record::Stage { client: hello.client, edit }, payload).unwrap();
        }
        Staged { hello: hello.clone(), number, restores: Vec::new(), waited: Duration::ZERO }
    }

    /// Returns "done", or what the edit waits for.
    fn drive(&mut self, edit: &Staged) -> Result<String> {
        self.ask(edit, false)
    }

    fn ask(&mut self, staged: &Staged, withdraws: bool) -> Result<String> {
        let (&Staged { ref hello, number, waited, .. }, restores) =
            (staged, staged.restores.clone());
        let proposal = &Proposal { number: Some(number), withdraws, restores };
        let ask = Ask { hello, proposal, followers: None, waited };
        match self.rules.poll_decide(&ask, &mut self.log, self.now) {
            Ok(Outcome::Applied) => Ok("done".into()),
            Ok(Outcome::Refused(failure)) => Err(Error::of(failure)),
            Err(NotReady::Blocked(awaited, _)) => Ok(awaited),
            Err(NotReady::Failed(error)) => Ok(format!("undecided: {:?}", error.kind())),
            other => panic!("{other:?}"),
        }
    }

    /// Pushes a gradient of 1, and withdraws it if it must wait.
    fn push(&mut self, worker: usize, number: u64) -> Result<String> {
        self.push_as(&hello(worker), number)
    }

    fn push_as(&mut self, hello: &Hello, number: u64) -> Result<String> {
        let edit = self.stage(hello, number, 1.0);
        let outcome = self.drive(&edit);
        let _ = self.ask(&edit, true);
        outcome
    }

    fn row(&self) -> f32 {
        let mut row = [0.0];
        Table::pull(&[&self.log.shard.tables["a"]; SHARDS], &[KEY], &mut row, &mut Vec::new());
        row[0]
    }
}
