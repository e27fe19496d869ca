//! The way to one server. Its thread keeps a connection, and keeps each request until it has been
//! answered, to send it again on the next.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use oarlock::raw::{self, words};
use oarlock_link::{Bell, Stream};

use super::Shared;
use super::call::{Call, Errand, Outcome};
use super::dial::{self, Trouble};
use crate::frame::{self, Bulk, Sizes};
use crate::protocol::{Reply, Request, Welcome};
use crate::state::WINDOW;
use crate::{Error, ErrorKind, Transport, error, lock};

const REDIAL_DELAY_MIN: Duration = Duration::from_millis(5);
const REDIAL_DELAY_MAX: Duration = Duration::from_millis(200);

/// How soon a wait is reported, if the server is away and if it is there. Each report doubles it.
const ABSENCE_WARNING_DELAY: Duration = Duration::from_secs(2);
const WAIT_WARNING_DELAY: Duration = Duration::from_secs(10);

/// A server ends its own waits at the timeout, and has better words for why.
const ANSWER_GRACE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Lane {
    queue: Mutex<Queue>,
    shortened: Condvar,
}

#[derive(Default)]
pub(super) struct Queue {
    /// Those that are unanswered, oldest first.
    tickets: VecDeque<Ticket>,
    /// `None` while there is no connection.
    bell: Option<Bell>,
    pub(super) transport: Transport,
    fault: Option<Error>,
}

#[derive(Clone)]
struct Ticket {
    call: Arc<Call>,
    errand: usize,
    made_at: Instant,
}

impl Lane {
    pub(super) fn queue(&self) -> MutexGuard<'_, Queue> {
        lock(&self.queue)
    }

    pub(super) fn submit(&self, call: &Arc<Call>, errand: usize) {
        let mut queue = self.queue();
        if let Some(fault) = &queue.fault {
            return call.answer(errand, Err(fault.clone()));
        }
        queue.tickets.push_back(Ticket { call: Arc::clone(call), errand, made_at: Instant::now() });
        let bell = queue.bell.clone();
        drop(queue);
        bell.iter().for_each(Bell::ring);
    }

    /// Waits for at most `limit` until the queue `is_short` enough, and returns whether it is.
    pub(super) fn wait_until(&self, limit: Duration, is_short: fn(&Queue) -> bool) -> bool {
        let waited = self.shortened.wait_timeout_while(self.queue(), limit, |it| !is_short(it));
        is_short(&waited.unwrap_or_else(PoisonError::into_inner).0)
    }

    /// Fails what is unanswered, and all that comes later.
    pub(super) fn fail(&self, fault: &Error) {
        let mut queue = self.queue();
        let fault = queue.fault.get_or_insert_with(|| fault.clone()).clone();
        let tickets = std::mem::take(&mut queue.tickets);
        queue.bell.take().iter().for_each(Bell::ring);
        tickets.iter().for_each(|ticket| ticket.call.answer(ticket.errand, Err(fault.clone())));
        drop((tickets, queue));
        self.shortened.notify_all();
    }
}

impl Queue {
    pub(super) fn has_room(&self) -> bool {
        self.tickets.len() < WINDOW
    }

    pub(super) fn has_no_edits(&self) -> bool {
        self.tickets.iter().all(|ticket| ticket.errand().number.is_none())
    }

    pub(super) fn is_connected(&self) -> bool {
        self.bell.is_some()
    }
}

impl Ticket {
    fn errand(&self) -> &Errand {
        &self.call.errands[self.errand]
    }
}

/// The thread of a lane.
pub(super) struct Driver {
    shared: Arc<Shared>,
    place: usize,
    /// The server's, once it has been reached.
    store: Option<u64>,
    /// The number of the last edit that the server has acknowledged.
    acknowledged: u64,
    heard_at: Cell<Instant>,
    /// The wait that has been reported for the oldest request.
    reported: Cell<Duration>,
    scratch: Vec<f32>,
}

/// How far a connection has got with the lane's tickets.
#[derive(Default)]
struct Position {
    tickets_sent: usize,
    /// Of the next ticket.
    bytes_sent: usize,
    /// For the oldest ticket.
    rows_received: usize,
}

impl Driver {
    pub(super) fn new(shared: Arc<Shared>, place: usize) -> Driver {
        let (heard_at, reported) = (Cell::new(Instant::now()), Cell::default());
        Driver {
            shared,
            place,
            store: None,
            acknowledged: 0,
            heard_at,
            reported,
            scratch: Vec::new(),
        }
    }

    pub(super) fn run(mut self) {
        let (shared, mut delay) = (Arc::clone(&self.shared), REDIAL_DELAY_MIN);
        let mut last_cause = None;
        while shared.fault().is_none() {
            let connected = dial::connect(&shared, self.place, &|| self.is_patient(Duration::ZERO));
            let trouble = match connected {
                Ok((stream, welcome)) => {
                    (delay, last_cause) = (REDIAL_DELAY_MIN, None);
                    let Err(trouble) = self.converse(stream, &welcome);
                    self.disconnect();
                    trouble
                }
                Err(trouble) => trouble,
            };
            let cause = match trouble {
                Trouble::Passing(cause) => cause.to_string(),
                Trouble::Lasting(fault) => return shared.fail(self.place, fault),
            };
            if !self.is_patient(Duration::ZERO) {
                // The deadline may have cut the last attempt short.
                let (cause, limit) =
                    (last_cause.unwrap_or(cause), words::seconds(shared.service.timeout()));
                let why = format!(
                    "it could not be reached for {limit}: {cause}. Check that `oarlock serve` \
                     listens there, or raise OARLOCK_TIMEOUT"
                );
                return shared.fail(self.place, error::new(ErrorKind::Timeout, why));
            }
            self.report(self.silence(), ABSENCE_WARNING_DELAY, &cause);
            last_cause = Some(cause);
            thread::sleep(delay);
            delay = (2 * delay).min(REDIAL_DELAY_MAX);
        }
    }

    fn converse(
        &mut self,
        mut stream: Stream,
        welcome: &Welcome,
    ) -> Result<std::convert::Infallible, Trouble> {
        self.accept(welcome).map_err(Trouble::Lasting)?;
        let mut queue = self.lane().queue();
        (queue.bell, queue.transport) = (Some(stream.bell()), dial::transport_of(stream.medium()));
        drop(queue);
        if !self.reported.take().is_zero() {
            raw::warn(format_args!("the server {} is up, and the calls resume", self.address()));
        }
        let mut position = Position::default();
        loop {
            if self.write(&mut stream, &mut position)? | self.read(&mut stream, &mut position)? {
                continue;
            } else if !self.is_patient(ANSWER_GRACE) {
                return Err(io::Error::other("it is connected, but does not answer").into());
            }
            self.report(self.silence(), WAIT_WARNING_DELAY, "it is connected, but does not answer");
            stream.rest()?;
        }
    }

    /// Refuses a server that does not have what it had.
    fn accept(&mut self, welcome: &Welcome) -> Result<(), Error> {
        let is_return = self.shared.roster.get().is_some();
        if self.store.replace(welcome.store).is_some_and(|known| known != welcome.store)
            && is_return
        {
            return Err(error::mismatch(
                "it has come back empty, without its share of the tables. Start it with its --dir \
                 and connect again, or connect again and load a checkpoint",
            ));
        } else if welcome.last_applied < self.acknowledged {
            return Err(error::mismatch(
                "it has lost changes that it had acknowledged, as after a loss of power. Connect \
                 again and load a checkpoint. With `--sync always` none are lost",
            ));
        }
        self.shared.adopt(self.place, welcome.membership.era);
        Ok(())
    }

    fn disconnect(&self) {
        let mut queue = self.lane().queue();
        queue.bell = None;
        let (lost, kept) = queue.tickets.drain(..).partition(|it| it.errand().needs_connection);
        queue.tickets = kept;
        let lost: VecDeque<Ticket> = lost;
        let fault = error::new(ErrorKind::LinkFailed, "the connection was lost");
        lost.iter().for_each(|ticket| ticket.call.answer(ticket.errand, Err(fault.clone())));
    }

    fn write(&self, stream: &mut Stream, position: &mut Position) -> io::Result<bool> {
        let Some(ticket) = self.lane().queue().tickets.get(position.tickets_sent).cloned() else {
            return Ok(false);
        };
        let (errand, mut skipped) = (ticket.errand(), position.bytes_sent);
        let [words, floats] = errand.bulk.parts();
        let unsent = [&errand.front[..], words, floats].map(|part| {
            let len = skipped.min(part.len());
            skipped -= len;
            &part[len..]
        });
        let mut parts = unsent.into_iter().filter(|part| !part.is_empty());
        let len = stream.write([(); 2].map(|()| parts.next().unwrap_or_default()))?;
        position.bytes_sent += len;
        if position.bytes_sent == errand.front.len() + errand.bulk.bytes() {
            (position.tickets_sent, position.bytes_sent) = (position.tickets_sent + 1, 0);
        }
        Ok(len > 0)
    }

    /// Once a frame has begun, the server is writing it, and waiting for the rest holds up nothing.
    fn read(&mut self, stream: &mut Stream, position: &mut Position) -> io::Result<bool> {
        let Some(sizes) = frame::poll(stream, &|| self.is_patient(ANSWER_GRACE))? else {
            return Ok(false);
        };
        self.heard_at.set(Instant::now());
        let oldest =
            self.lane().queue().tickets.front().filter(|_| position.tickets_sent > 0).cloned();
        let oldest = oldest.ok_or_else(|| frame::nonsense("it answers no request"));
        if sizes.head_bytes == 0 {
            return self.read_rows(stream, sizes, &oldest?, position).map(|()| true);
        }
        let mut bulk = Bulk::default();
        let head = sizes
            .read(&mut bulk, |into| stream.read_all(into, &|| self.is_patient(ANSWER_GRACE)))?;
        match frame::decode(&head)? {
            Reply::Done(outcome) => {
                let outcome = outcome.map(|answer| (answer, bulk)).map_err(raw::error);
                self.finish(oldest?, outcome, position)?
            }
            Reply::Waiting(awaited) => {
                let cause = format!("it waits for {awaited}");
                self.report(oldest?.made_at.elapsed(), WAIT_WARNING_DELAY, &cause)
            }
            Reply::Progress { done_bytes, total_bytes } => {
                let oldest = oldest?;
                oldest.call.tally().progress[oldest.errand] = (done_bytes, total_bytes)
            }
            Reply::Era(era) => {
                self.shared.adopt(self.place, era);
                let errand = Errand::new(self.place, &Request::Adopt { era }, Bulk::default());
                self.lane()
                    .submit(&Arc::new(Call::new(&self.shared, String::new(), vec![errand])), 0);
            }
        }
        Ok(true)
    }

    fn read_rows(
        &mut self,
        stream: &mut Stream,
        sizes: Sizes,
        ticket: &Ticket,
        position: &mut Position,
    ) -> io::Result<()> {
        let (Call { rows, dim, .. }, errand) = (&*ticket.call, ticket.errand());
        let (values, first) = (sizes.floats as usize, position.rows_received);
        let count =
            values.checked_div(*dim).filter(|count| count * dim == values && sizes.words == 0);
        let Some(count) = count.filter(|count| first + count <= errand.bulk.words.len()) else {
            return Err(frame::nonsense("it holds rows that were not asked for"));
        };
        position.rows_received += count;
        let mut scratch = std::mem::take(&mut self.scratch);
        let mut fill = |into: &mut [f32]| {
            stream.read_all(bytemuck::cast_slice_mut(into), &|| self.is_patient(ANSWER_GRACE))
        };
        let Some(places) = &errand.places else {
            return fill(&mut lock(rows)[first * dim..][..values]);
        };
        scratch.resize(values, 0.0);
        fill(&mut scratch)?;
        let mut rows = lock(rows);
        for (&place, row) in places[first..].iter().zip(scratch.chunks_exact(*dim)) {
            rows[place as usize * dim..][..*dim].copy_from_slice(row);
        }
        self.scratch = scratch;
        Ok(())
    }

    fn finish(
        &mut self,
        ticket: Ticket,
        outcome: Outcome,
        position: &mut Position,
    ) -> io::Result<()> {
        let errand = ticket.errand();
        if outcome.is_ok()
            && ticket.call.dim > 0
            && position.rows_received < errand.bulk.words.len()
        {
            return Err(frame::nonsense("it lacks rows that were asked for"));
        } else if outcome.is_ok() {
            self.acknowledged = errand.number.unwrap_or(self.acknowledged);
        }
        (position.tickets_sent, position.rows_received) = (position.tickets_sent - 1, 0);
        self.reported.take();
        let mut queue = self.lane().queue();
        // The client may have failed meanwhile. The last holder of a call tells of its error, which
        // must be before a close sees the queue empty.
        if queue.tickets.pop_front().is_some() {
            ticket.call.answer(ticket.errand, outcome);
        }
        drop((ticket, queue));
        self.lane().shortened.notify_all();
        Ok(())
    }

    /// For how long a request has waited with no word from the server.
    fn silence(&self) -> Duration {
        let made_at = self.lane().queue().tickets.front().map(|ticket| ticket.made_at);
        made_at.map_or(Duration::ZERO, |made_at| made_at.max(self.heard_at.get()).elapsed())
    }

    fn is_patient(&self, grace: Duration) -> bool {
        !self.shared.has_failed.load(Relaxed)
            && self.silence().saturating_sub(grace) < self.shared.service.timeout()
    }

    fn report(&self, waited: Duration, delay: Duration, cause: &str) {
        if waited >= delay.max(2 * self.reported.get()) {
            self.reported.set(waited);
            let (address, waited) = (self.address(), waited.as_secs());
            raw::warn(format_args!("waiting for the server {address} for {waited} s: {cause}"));
        }
    }

    fn lane(&self) -> &Lane {
        &self.shared.lanes[self.place]
    }

    fn address(&self) -> &str {
        &self.shared.addresses[self.place]
    }
}
