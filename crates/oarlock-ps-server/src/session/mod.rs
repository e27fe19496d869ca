//! One client's session. It reads a request, waits until the rules let it pass, commits what they
//! return, and answers.

mod commit;
mod connection;
mod load;
mod pull;
mod requests;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use std::{io, mem};

use oarlock_base::{Error, Result};
use oarlock_ps_proto::rules::{Coordinator, Journal as _};
use oarlock_ps_proto::{
    Answer, Cursor, Hello, Record, Request, TableStatus, blocked, connection_lost,
};
use oarlock_table::{CHUNK_BYTES, Definition, Layout, Payload, SHARDS, Section};
use oarlock_transport::Stream;

use self::connection::Connection;
use self::load::Load;
use self::pull::Pull;
use self::requests::{Received, Requests};
use crate::memory::Held;
use crate::options::SyncPolicy;
use crate::save::SaveStatus;
use crate::store::{Store, WriteState};

struct Session<'a> {
    store: &'a Store,
    connection: Connection<'a>,
    hello: Hello,
    load: Option<Load<'a>>,
    /// For the rows of a pull.
    scratch: Vec<f32>,
}

/// `is_wanted` limits the wait for the client's hello.
pub(crate) fn serve(store: &Store, stream: Stream, is_wanted: &dyn Fn() -> bool) -> io::Result<()> {
    let Some((mut connection, hello, welcome)) = Connection::open(store, stream, is_wanted)? else {
        return Ok(());
    };
    let kept = store.writer().kept.slot(hello.client);
    let mut kept = connection.welcome(welcome, &kept)?;
    store.memory.sessions.fetch_add(1, Relaxed);
    let session = Session { store, connection, hello, load: None, scratch: Vec::new() };
    session.run(&mut Requests::new(&mut kept))
}

impl Session<'_> {
    fn run(mut self, requests: &mut Requests) -> io::Result<()> {
        while let Some(Received { request, payload, rows_sent, resumable }) =
            requests.next(&mut self.connection)?
        {
            // An edit takes its payload, which is then staged.
            let (mut payload, mut reply) = (Some(payload), Payload::default());
            let is_decision = matches!(request, Ok(Request::Decide { .. }));
            let outcome =
                request.and_then(|it| self.handle(it, &mut payload, rows_sent, &mut reply));
            let answered = self.answer(outcome, &reply);
            if let (Err(_), Some(transferred), Some(Ok(held))) =
                (&answered, resumable, &mut payload)
            {
                requests.keep(transferred, mem::take(&mut held.payload));
            }
            // A decision is applied here after its answer, while the followers get it.
            if is_decision {
                self.store.drain().map_err(io::Error::other)?;
            }
            answered?;
        }
        Ok(())
    }

    fn answer(&mut self, outcome: Result<Answer>, reply: &Payload) -> io::Result<()> {
        self.connection.broken.take().map_or(Ok(()), Err)?;
        let is_refusal = outcome.as_ref().map_or(true, Answer::is_refusal);
        self.store.counters.requests.fetch_add(1, Relaxed);
        self.store.counters.refusals.fetch_add(is_refusal.into(), Relaxed);
        // A server that fails may still have the change in its log. The client will ask again.
        match is_refusal && self.store.is_stopping() {
            true => Err(io::ErrorKind::ConnectionAborted.into()),
            false => self.connection.answer(outcome, reply),
        }
    }

    fn handle(
        &mut self,
        request: Request,
        payload: &mut Option<Result<Held>>,
        rows_sent: usize,
        reply: &mut Payload,
    ) -> Result<Answer> {
        let Session { store, connection, hello, load, scratch } = self;
        let mut take = || payload.take().expect("it is taken once");
        let done = |()| Answer::Nothing;
        let request = match request {
            Request::Stage { edit, leader } => {
                return commit::stage(connection, hello, (edit, leader), take());
            }
            Request::Edit { edit, proposal } => {
                return commit::stage_and_decide(connection, hello, (edit, proposal), take());
            }
            other => other,
        };
        let payload =
            payload.as_ref().expect("only an edit takes it").as_ref().map_err(Clone::clone)?;
        match request {
            Request::GetInfo => {
                let writer = store.writer();
                Ok(Answer::ServerInfo(
                    writer.rules.server_info(hello.client, &writer.journal.state),
                ))
            }
            Request::Join { server_ids, assign } => self.join(server_ids, assign),
            Request::AckGeneration { generation } => {
                if let Some(client) = connection.client(&mut store.writer()) {
                    client.generation = generation;
                }
                store.notify();
                Ok(Answer::Nothing)
            }
            Request::Sync => {
                store.sync()?;
                let writer = store.writer();
                Ok(Answer::Position(writer.rules.position(&writer.journal, Instant::now())))
            }
            Request::Leave => self.leave().map(done),
            Request::Resumable { .. } | Request::Stage { .. } | Request::Edit { .. } => {
                Err(Error::argument("an announcement has no payload"))
            }

            Request::ListTables => {
                let state = &store.writer().journal.state;
                hello.check_member(&state.membership)?;
                Ok(Answer::Tables(state.tables.keys().cloned().collect()))
            }
            Request::Inspect { table } => self.inspect(&table),
            Request::Declare { table, definition } => self.declare(&table, definition),
            Request::Pull(pieces) => {
                let pull = Pull { hello, pieces: &pieces, rows_sent };
                pull.run(connection, &payload.words, scratch).map(Answer::Pulled)
            }
            Request::Contains { table, layout } => {
                let membership = store.membership();
                hello.check_member(&membership)?;
                let found = store.shards.contains((&table, &layout), &payload.words)?;
                *reply = Payload::of_bytes(&Vec::from_iter(found.into_iter().map(u8::from)));
                Ok(Answer::Found)
            }
            Request::Scan { table, layout, cursor } => self.scan(&table, &layout, cursor, reply),

            Request::Decide { proposal, followers } => {
                commit::decide(connection, hello, &proposal, Some(&followers)).map(Answer::Decided)
            }
            Request::Apply(apply) => commit::apply(connection, hello, &apply),
            Request::Decisions { after } => Ok(Answer::Decisions(
                store.writer().journal.state.decisions_after(after).cloned().collect(),
            )),

            Request::ListParts => {
                store.checkpoints().map_or(Ok(Vec::new()), |it| it.list()).map(Answer::Parts)
            }
            Request::Delete { checkpoint, id, and_earlier } => {
                let is_doomed = |it| it == id || and_earlier && it < id;
                store.checkpoints().map_or(Ok(()), |it| it.delete(&checkpoint, is_doomed)).map(done)
            }
            Request::AwaitSave { id } => self.save_status(id),
            Request::CancelSave { id } => {
                let Ok(status) = self.save(id) else { return Ok(Answer::Nothing) };
                status.is_cancelled.store(true, Relaxed);
                let poll = |_: &mut _| {
                    status.outcome.get().map_or_else(|| blocked("a save to end"), |_| Ok(()))
                };
                self.connection.wait_until(poll).map(|_| Answer::Nothing)
            }
            Request::Describe { part } => {
                let reader = store.checkpoints()?.open(&part)?;
                if part.index == 0 {
                    *reply = Payload::of_bytes(&reader.meta);
                }
                Ok(Answer::Contents(reader.contents))
            }
            Request::BeginLoad { membership, tables, drops_others } => {
                self.cancel_load();
                self.load =
                    Some(Load::begin(&mut self.connection, membership, tables, drops_others)?);
                Ok(Answer::Nothing)
            }
            Request::ReadChunk { part } => {
                let load = load.as_mut().ok_or_else(connection_lost)?;
                load.read_chunk(part, hello.server_index, reply).map(Answer::ChunkInfo)
            }
            Request::StageChunk { table, section } => {
                let load = load.as_mut().ok_or_else(connection_lost)?;
                load.stage_chunk(table, section, payload).map(done)
            }
            Request::Freeze => {
                load.as_ref().ok_or_else(connection_lost)?.sync()?;
                store.writer().rules.freezer = Some(hello.client);
                Ok(Answer::Nothing)
            }
            Request::Install { seq } => Load::install(load, seq, connection).map(done),
            Request::CancelLoad => {
                self.cancel_load();
                Ok(Answer::Nothing)
            }
        }
    }

    fn join(&mut self, server_ids: Vec<u64>, assign: Option<u64>) -> Result<Answer> {
        let (store, client, mut writer) = (self.store, self.hello.client, self.store.writer());
        let WriteState { rules, journal, .. } = &mut *writer;
        let records =
            assign.map(|seq| rules.assign_servers(client, &server_ids, seq, &journal.state));
        let records = records.unwrap_or_default();
        let is_new = !records.is_empty();
        records.into_iter().try_for_each(|record| journal.commit(record))?;
        if is_new {
            // No client could bring the list back after a power loss.
            store.or_fail(journal.sync(store.synced_position()))?;
            store.publish(&mut store.membership_mut(), journal);
        }
        self.hello.server_ids = server_ids;
        if let Some(client) = self.connection.client(&mut writer) {
            client.hello = self.hello.clone();
        }
        Ok(Answer::ServerInfo(writer.rules.server_info(client, &writer.journal.state)))
    }

    fn leave(&mut self) -> Result<()> {
        let mut writer = self.connection.wait_until(|_| Ok(()))?.0;
        let WriteState { rules, journal, .. } = &mut *writer;
        let records = rules.leave(self.hello.client, &journal.state, Instant::now());
        let had_slots = records.iter().any(|it| matches!(it, Record::SetSlots { .. }));
        records.into_iter().try_for_each(|record| journal.commit(record))?;
        // Its process may connect again at once, with another list of servers.
        if let Some(client) = self.connection.client(&mut writer) {
            client.hello.server_ids.clear();
        }
        self.connection.has_left = true;
        self.store.notify();
        drop(writer);
        // After a power loss, the other workers would wait for this one again.
        let must_sync = had_slots && self.store.options.sync != SyncPolicy::Never;
        if must_sync { self.store.sync() } else { Ok(()) }
    }

    fn inspect(&self, table: &str) -> Result<Answer> {
        let writer = self.store.writer();
        let state = &writer.journal.state;
        self.hello.check_member(&state.membership)?;
        let (header, generation) = (state.table(table)?.clone(), state.membership.generation);
        drop(writer);
        self.store.drain()?;
        let rows = self.store.shards.sum(table, |_, it| it.section(Section::Rows).len() as u64);
        Ok(Answer::TableStatus(TableStatus { header, rows, generation }))
    }

    fn declare(&mut self, table: &str, definition: Definition) -> Result<Answer> {
        let mut writer = self.connection.wait_until(|_| Ok(()))?.0;
        let WriteState { rules, journal, .. } = &mut *writer;
        self.hello.check_member(&journal.state.membership)?;
        if Coordinator::declared(table, definition, &journal.state)?.is_none() {
            return Ok(Answer::Nothing);
        } else if self.hello.server_index == 0 {
            let records = rules.register(&self.hello, table, &journal.state, Instant::now());
            records.into_iter().try_for_each(|record| journal.commit(record))?;
            self.store.notify();
        }
        drop(writer);
        self.inspect(table)
    }

    /// Gives keys and values, of as many shards as it takes to fill a chunk.
    fn scan(
        &self,
        table: &str,
        layout: &Layout,
        cursor: Cursor,
        reply: &mut Payload,
    ) -> Result<Answer> {
        let (membership, mut next) = (self.store.membership(), Some(cursor));
        self.hello.check_member(&membership)?;
        while let Some((shard, place)) =
            next.filter(|it| it.0 < SHARDS && reply.bytes() < 4 * CHUNK_BYTES)
        {
            let (mut chunk, place) =
                self.store.shards.read(shard).table(table, layout)?.export(Section::Rows, place);
            let rows = chunk.words.len() / 2;
            chunk.words.truncate(rows);
            chunk.floats.truncate(rows * layout.dim());
            reply.append(chunk);
            next = Some(place.map_or((shard + 1, 0), |place| (shard, place)));
        }
        Ok(Answer::Chunk { next: next.filter(|it| it.0 < SHARDS) })
    }

    fn save(&self, id: u64) -> Result<Arc<SaveStatus>> {
        let status = self.store.writer().journal.saves.get(&id).map(Arc::clone);
        status.filter(|it| it.client == self.hello.client).ok_or_else(connection_lost)
    }

    fn save_status(&self, id: u64) -> Result<Answer> {
        let status = self.save(id)?;
        let (done_bytes, total_bytes) =
            (status.done_bytes.load(Relaxed), status.total_bytes.load(Relaxed));
        let Some(outcome) = status.outcome.get() else {
            return Ok(Answer::Saving { done_bytes, total_bytes });
        };
        outcome.clone().map(|()| Answer::Nothing)
    }

    fn cancel_load(&mut self) {
        let (was_loading, mut writer) = (self.load.take().is_some(), self.store.writer());
        if was_loading {
            (writer.rules.is_loading, writer.rules.freezer) = (false, None);
            self.store.notify();
        }
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.store.memory.sessions.fetch_sub(1, Relaxed);
        self.cancel_load();
    }
}
