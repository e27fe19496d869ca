//! One client's session. It reads a request, waits until the rules let it pass, commits what they
//! return, and answers.

mod connection;
mod load;
mod pull;
mod requests;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use std::{io, mem};

use oarlock_base::{Error, ErrorKind, Result};
use oarlock_ps_proto::rules::{Action, Coordinator, PendingEdit};
use oarlock_ps_proto::{
    Answer, EditId, EditRequest, Hello, META_BYTES_MAX, Part, Request, TableStatus, TableSummary,
    connection_lost,
};
use oarlock_table::{Definition, Mode, Payload, Section};
use oarlock_transport::Stream;

use self::connection::Connection;
use self::load::Load;
use self::pull::Pull;
use self::requests::{Received, Requests};
use crate::checkpoint::writer::fill;
use crate::log::payload_checksum;
use crate::store::{Store, WriteState};

struct Session<'a> {
    store: &'a Store,
    connection: Connection<'a>,
    hello: Hello,
    load: Option<Load<'a>>,
    is_pausing: bool,
    /// Whether the last edit was to a table in the mode `Sync`.
    is_in_steps: bool,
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
    let (load, scratch, mut requests) = (None, Vec::new(), Requests::new(&mut kept));
    Session { store, connection, hello, load, is_pausing: false, is_in_steps: false, scratch }
        .run(&mut requests)
}

impl Session<'_> {
    fn run(mut self, requests: &mut Requests) -> io::Result<()> {
        while let Some(Received { request, payload, rows_sent }) =
            requests.next(&mut self.connection)?
        {
            let mut reply = Payload::default();
            let outcome = request.and_then(|it| self.handle(it, payload, rows_sent, &mut reply));
            self.connection.broken.take().map_or(Ok(()), Err)?;
            self.store.counters.requests.fetch_add(1, Relaxed);
            self.store.counters.refusals.fetch_add(outcome.is_err().into(), Relaxed);
            // A server that fails may still have the change in its log. The client will ask again.
            if outcome.is_ok() || !self.store.is_stopping() {
                self.connection.answer(outcome, &reply)?;
            }
            requests.finish();
        }
        Ok(())
    }

    fn handle(
        &mut self,
        request: Request,
        payload: &mut Payload,
        rows_sent: usize,
        reply: &mut Payload,
    ) -> Result<Answer> {
        let Session { store, connection, hello, load, scratch, .. } = self;
        let done = |()| Answer::Nothing;
        match request {
            Request::GetInfo => Ok(Answer::ServerInfo(
                store.writer().rules.server_info(hello.client, &store.read()),
            )),
            Request::Join { server_ids, may_assign } => self.join(server_ids, may_assign),
            Request::AckGeneration { generation } => {
                if let Some(client) = connection.client(&mut store.writer()) {
                    client.generation = generation;
                }
                store.notify();
                Ok(Answer::Nothing)
            }
            Request::Leave => self.leave().map(done),
            Request::Resumable { .. } => unreachable!("it announces a request, and is none"),

            Request::ListTables => {
                let state = store.read();
                hello.check_member(&state)?;
                Ok(Answer::Tables(state.tables.keys().cloned().collect()))
            }
            Request::Inspect { table } => self.inspect(&table, false),
            Request::Declare { table, definition, id } => {
                self.declare(&table, definition, id, payload)
            }
            Request::Pull { table, layout, creates_rows } => {
                let pull = Pull { hello, table: &table, layout: &layout, creates_rows, rows_sent };
                pull.run(connection, &payload.words, scratch).map(Answer::TableSummary)
            }
            Request::Contains { table, layout } => {
                let state = store.read();
                let found = hello.table(&state, &table, &layout)?.contains(&payload.words);
                *reply = Payload::of_bytes(&Vec::from_iter(found.map(u8::from)));
                Ok(Answer::Found)
            }
            Request::Scan { table, layout, cursor } => {
                let next;
                (*reply, next) =
                    hello.table(&store.read(), &table, &layout)?.export(Section::Rows, cursor);
                let rows = reply.words.len() / 2;
                reply.words.truncate(rows);
                reply.floats.truncate(rows * layout.dim());
                Ok(Answer::Chunk { next })
            }
            Request::Edit(request) => self.edit(&request, payload),

            Request::ListParts => {
                store.checkpoints().map_or(Ok(Vec::new()), |it| it.list()).map(Answer::Parts)
            }
            Request::Delete { checkpoint, id, and_earlier } => {
                let is_doomed = |it| it == id || and_earlier && it < id;
                store.checkpoints().map_or(Ok(()), |it| it.delete(&checkpoint, is_doomed)).map(done)
            }
            Request::Pause => self.pause(),
            Request::Write { part, cut, meta_bytes } => {
                let saved = self.save(&part, &cut, payload.parts()[0].get(..meta_bytes));
                self.cancel();
                saved.map(done)
            }
            Request::Describe { part } => {
                let reader = store.checkpoints()?.open(&part)?;
                if part.index == 0 {
                    *reply = Payload::of_bytes(&reader.meta);
                }
                Ok(Answer::Contents { rows_bytes: reader.rows_bytes(), contents: reader.contents })
            }
            Request::Stage { membership, tables } => {
                self.cancel();
                self.load = Some(Load::begin(&mut self.connection, membership, tables)?);
                Ok(Answer::Nothing)
            }
            Request::ReadChunk { part } => {
                store.dir()?;
                let load = load.as_mut().ok_or_else(connection_lost)?;
                load.read_chunk(part, hello.server_index, reply).map(Answer::ChunkInfo)
            }
            Request::StageChunk { table, section } => {
                let load = load.as_mut().ok_or_else(connection_lost)?;
                load.stage_chunk(table, section, payload).map(done)
            }
            Request::Install => Load::install(load, connection).map(done),
            Request::Cancel => {
                self.cancel();
                Ok(Answer::Nothing)
            }
        }
    }

    fn join(&mut self, server_ids: Vec<u64>, may_assign: bool) -> Result<Answer> {
        let (store, client, mut writer) = (self.store, self.hello.client, self.store.writer());
        let record = writer.rules.assign_servers(client, &server_ids, &store.read());
        store.commit_all(&mut writer, record.filter(|_| may_assign))?;
        self.hello.server_ids = server_ids;
        if let Some(client) = self.connection.client(&mut writer) {
            client.hello = self.hello.clone();
        }
        Ok(Answer::ServerInfo(writer.rules.server_info(client, &store.read())))
    }

    fn leave(&mut self) -> Result<()> {
        let mut writer = self.connection.lock_for_change()?;
        let records = writer.rules.leave(self.hello.client, &self.store.read(), Instant::now());
        self.store.commit_all(&mut writer, records)?;
        // Its process may connect again at once, with another list of servers.
        if let Some(client) = self.connection.client(&mut writer) {
            client.hello.server_ids.clear();
        }
        self.connection.has_left = true;
        Ok(())
    }

    fn inspect(&self, table: &str, is_new: bool) -> Result<Answer> {
        let state = self.store.read();
        self.hello.check_member(&state)?;
        let (table, generation) = (state.table(table)?, state.membership.generation);
        let (header, rows) = (table.header.clone(), table.section(Section::Rows).len() as u64);
        Ok(Answer::TableStatus(TableStatus { header, rows, is_new, generation }))
    }

    fn declare(
        &mut self,
        table: &str,
        definition: Definition,
        id: u64,
        payload: &Payload,
    ) -> Result<Answer> {
        let (store, hello) = (self.store, &self.hello);
        let mut writer = self.connection.lock_with_no_save()?;
        let define = Coordinator::declare(hello, table, definition, id, &store.read())?;
        let is_new = define.is_some();
        writer.rules.forget_dropped(&store.read());
        define.map_or(Ok(()), |record| store.commit(&mut writer, record, payload, None))?;
        let register = writer.rules.register(hello, table, &store.read(), Instant::now());
        store.commit_all(&mut writer, register)?;
        self.inspect(table, is_new)
    }

    fn edit(&mut self, request: &EditRequest, payload: &mut Payload) -> Result<Answer> {
        let (store, rows) = (self.store, payload.words.len() as u64);
        // Computed before the lock is taken. A step logs the workers' mean, and has no use for it.
        let checksum =
            (store.dir.is_some() && !self.is_in_steps).then(|| payload_checksum(payload));
        let mut edit = PendingEdit::new(request, payload, &self.hello, Instant::now());
        // Commits what the rules ask for, until the edit has been applied or must wait.
        let poll = |writer: &mut WriteState| loop {
            let action = edit.poll(&mut writer.rules, &store.read(), Instant::now())?;
            match action {
                Action::Done => return Ok(()),
                Action::Commit(record) => {
                    return Ok(store.commit(writer, record, edit.payload, checksum.as_ref())?);
                }
                Action::Register(record) => store.commit_all(writer, [record])?,
                Action::Step(record, step) => {
                    let outcome =
                        step.payload().and_then(|it| store.commit(writer, record, &it, None));
                    writer.rules.steps.finish(step, outcome);
                    store.notify();
                }
            }
        };
        let (mut writer, outcome) = match self.connection.wait_until(poll) {
            Ok((writer, ())) => (writer, Ok(())),
            Err(error) => (store.writer(), Err(error)),
        };
        let outcome = edit.withdraw(&mut writer.rules.steps).unwrap_or(outcome);
        // An edit whose connection has ended will come again.
        let is_connected = self.connection.broken.is_none();
        if let Some(client) = self.connection.client(&mut writer).filter(|_| is_connected) {
            client.handled = request.number;
        }
        if outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::Timeout) {
            writer.rules.note_timeout(&request.table);
        }
        outcome?;
        if request.edit.is_push() {
            store.counters.pushed_rows.fetch_add(rows, Relaxed);
        }
        let state = store.read();
        let Some(table) = state.tables.get(&request.table) else { return Ok(Answer::Nothing) };
        self.is_in_steps = matches!(table.header.definition.mode, Mode::Sync { .. });
        Ok(Answer::TableSummary(TableSummary::of(&table.header, state.membership.generation)))
    }

    fn pause(&mut self) -> Result<Answer> {
        let (store, hello) = (self.store, &self.hello);
        store.checkpoints()?;
        let poll = |WriteState { rules, .. }: &mut WriteState| {
            rules.pause.poll_begin(hello, &rules.clients, &store.read(), Instant::now())
        };
        let paused = self.connection.wait_until(poll)?.1;
        self.is_pausing = true;
        Ok(paused)
    }

    /// Waits for the edits of the cut, and writes this server's part. `meta` is `None` if cut short.
    fn save(&mut self, part: &Part, cut: &[EditId], meta: Option<&[u8]>) -> Result<()> {
        let meta = meta.filter(|meta| meta.len() <= META_BYTES_MAX);
        let meta = meta.ok_or_else(|| Error::argument("the meta is too long"))?;
        if !self.is_pausing {
            return Err(connection_lost());
        }
        let (store, client, mut is_first) = (self.store, self.hello.client, true);
        let poll = |writer: &mut WriteState| {
            // The first poll lets the edits of the cut pass.
            if mem::take(&mut is_first) {
                store.notify();
            }
            let Coordinator { pause, clients, .. } = &mut writer.rules;
            pause.poll_cut(client, cut, clients, &store.read(), Instant::now())
        };
        self.connection.wait_until(poll).map(drop)?;
        let report = &mut |done, total| {
            self.connection.report_progress(done, total).map_err(io::Error::other)
        };
        store.checkpoints()?.write(part, |file| fill(file, &store.read(), part, meta, report))
    }

    /// Ends this session's save or load, if it has one.
    fn cancel(&mut self) {
        let (was_loading, mut writer) = (self.load.take().is_some(), self.store.writer());
        writer.rules.is_loading &= !was_loading;
        if mem::take(&mut self.is_pausing) {
            writer.rules.pause.end(self.hello.client);
        }
        self.store.notify();
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.cancel();
    }
}
