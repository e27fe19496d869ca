//! Reading a client's requests once there is memory for them, and going on with a long one where its
//! last connection ended.

use std::sync::{Arc, Mutex};
use std::time::Instant;
use std::{io, mem};

use oarlock_base::{Error, Result, errors, lock, log};
use oarlock_ps_proto::frame::{self, Sizes};
use oarlock_ps_proto::{EditId, EditRequest, LARGE_BYTES_MIN, Request, Transferred};
use oarlock_table::Payload;

use super::connection::Connection;
use crate::kept::KeptRequest;
use crate::memory::{Held, Room};
use crate::store::WriteState;

pub(super) struct Requests<'a> {
    kept: &'a mut Option<KeptRequest>,
    /// Requests with floats get their own buffer. In a shared one each pull would truncate them, and
    /// the next push would have to zero them again.
    buffers: [Arc<Mutex<Payload>>; 2],
}

pub(super) struct Received {
    pub(super) request: Result<Request>,
    /// An error if there was no memory for it.
    pub(super) payload: Result<Held>,
    /// Of a pull, the rows that the client has already.
    pub(super) rows_sent: usize,
    /// Set if the request can go on over another connection.
    pub(super) resumable: Option<Transferred>,
}

impl<'a> Requests<'a> {
    pub fn new(kept: &'a mut Option<KeptRequest>) -> Requests<'a> {
        Requests { kept, buffers: Default::default() }
    }

    /// Waits for a request. `None` if the session should end.
    pub fn next(&mut self, connection: &mut Connection) -> io::Result<Option<Received>> {
        let (mut announced, mut rows_sent) = (None, 0);
        while let Some(sizes) = connection.await_frame()? {
            let head = sizes.read_head(|into| connection.read_rest(into, &mut 0))?;
            let request = frame::decode(&head).map_err(|why| Error::argument(why.to_string()));
            if let (Ok(Request::Resumable { transferred, rows }), 0) =
                (&request, sizes.payload_bytes())
            {
                (announced, rows_sent) = (Some(*transferred), *rows);
                continue;
            }
            let room = await_room(connection, sizes, request.as_ref().ok().and_then(Request::edit));
            connection.broken.take().map_or(Ok(()), Err)?;
            let payload = self.read_payload(connection, sizes, announced, room)?;
            let resumable = announced.map(|it| Transferred { bytes: sizes.payload_bytes(), ..it });
            return Ok(Some(Received { request, payload, rows_sent, resumable }));
        }
        Ok(None)
    }

    /// Keeps the payload of a request whose connection has ended.
    pub fn keep(&mut self, transferred: Transferred, mut payload: Payload) {
        // What was reserved for the rest would not be counted.
        payload.words.shrink_to_fit();
        payload.floats.shrink_to_fit();
        *self.kept = Some(KeptRequest { transferred, payload, cut_at: Instant::now() });
    }

    fn read_payload(
        &mut self,
        connection: &mut Connection,
        sizes: Sizes,
        announced: Option<Transferred>,
        room: Result<Room>,
    ) -> io::Result<Result<Held>> {
        let buffer = Arc::clone(&self.buffers[usize::from(sizes.floats > 0)]);
        let (mut payload, mut arrived) = (mem::take(&mut *lock(&buffer)), 0);
        if let Some(announced) = announced {
            match self.kept.take_if(|it| it.transferred.id <= announced.id) {
                Some(kept) if kept.transferred == announced => {
                    (payload, arrived) = (kept.payload, announced.bytes)
                }
                _ if announced.bytes == 0 => {}
                _ => return Err(frame::malformed("it goes on with a request that was not kept")),
            }
        }
        let room =
            room.and_then(|room| sizes.reserve(&mut payload).map(|()| room).map_err(no_memory));
        let room = match room {
            Ok(room) => room,
            Err(error) => {
                return skip(connection, sizes.payload_bytes().saturating_sub(arrived))
                    .map(|()| Err(error));
            }
        };
        let mut offset = 0;
        let outcome = sizes.read_payload(&mut payload, |into| {
            let mut filled = (arrived - offset).min(into.len());
            let outcome = connection.read_rest(into, &mut filled);
            arrived = arrived.max(offset + filled);
            offset += into.len();
            outcome
        });
        if let Err(cause) = outcome {
            announced.into_iter().for_each(|it| {
                self.keep(Transferred { bytes: arrived, ..it }, mem::take(&mut payload))
            });
            return Err(cause);
        }
        Ok(Ok(Held { payload, room, owner: Arc::downgrade(&buffer) }))
    }
}

fn await_room(
    connection: &mut Connection,
    sizes: Sizes,
    edit: Option<&Arc<EditRequest>>,
) -> Result<Room> {
    let (store, client, bytes) =
        (connection.store, connection.client, sizes.payload_bytes() as u64);
    // One that was decided has fitted before, and must not wait for those that wait for it.
    let is_owed = edit.is_some_and(|it| it.is_decided) && bytes <= store.memory.limit;
    if let Some(room) =
        store.memory.uncounted(bytes).or_else(|| is_owed.then(|| store.memory.room(0)))
    {
        return Ok(room);
    }
    let table = edit
        .and_then(|it| it.pieces.first())
        .filter(|_| bytes >= LARGE_BYTES_MIN as u64)
        .map(|it| &it.table);
    let began_at = Instant::now();
    let poll = |WriteState { rules, journal, .. }: &mut WriteState| {
        let waiting = |client| {
            journal.state.staged(EditId { client, number: rules.clients.waiting(client)? })
        };
        let of_step = |table: &String| {
            let staged = journal.state.staged.keys().filter_map(|client| waiting(*client));
            staged
                .filter(|it| it.edit.pieces.iter().any(|it| it.table == *table))
                .map(|it| it.payload.bytes() as u64)
                .sum()
        };
        let step_bytes = table.map_or(0, of_step);
        let needed = bytes + step_bytes + store.memory.reserved_bytes();
        let is_short = store.shards.bytes() + needed > store.memory.limit;
        if table.is_some() && is_short && store.shards.shrink(journal.state.tables.keys()) {
            store.drain()?;
        }
        store.memory.poll_room(client, bytes, step_bytes, store.shards.bytes(), began_at.elapsed())
    };
    let room = connection.wait_until(poll).map(|it| it.1);
    store.memory.leave_queue(client);
    room
}

fn no_memory(cause: io::Error) -> Error {
    let why =
        format!("the system has no memory for a request: {cause}. Set a lower --memory-limit");
    log::warn(&why);
    errors::system(why)
}

fn skip(connection: &mut Connection, bytes: usize) -> io::Result<()> {
    let mut chunk = vec![0; bytes.min(64 << 10)];
    let lens = (0..bytes).step_by(chunk.len().max(1)).map(|at| (bytes - at).min(64 << 10));
    lens.into_iter().try_for_each(|len| connection.read_rest(&mut chunk[..len], &mut 0))
}
