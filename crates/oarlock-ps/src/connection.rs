//! The thread for one server. It writes the queued requests and reads their answers, and connects
//! again until the timeout ends.

use std::cell::Cell;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, thread};

use oarlock_base::{Error, ErrorKind, Result, errors, format, lock, log};
use oarlock_ps_proto::frame::{self, Sizes};
use oarlock_ps_proto::{Answer, Decided, Outcome, Reply, Request, Transferred, Welcome};
use oarlock_sys::machine;
use oarlock_table::Payload;
use oarlock_transport::Stream;

use crate::call::{Response, ServerRequest, Span};
use crate::dial::{self, ConnectError};
use crate::outgoing::Outgoing;
use crate::queue::{Owner, QueuedRequest};
use crate::shared::Shared;

const REDIAL_DELAY_MIN: Duration = Duration::from_millis(5);
const REDIAL_DELAY_MAX: Duration = Duration::from_millis(200);

/// The silence after which a connection is replaced, since the kernel retransmits ever more rarely.
/// It doubles until a request gets further, so that one can end on a lossy path.
const SILENCE_MAX: Duration = Duration::from_secs(1);

/// How soon a wait is reported: for a server that is connected, and for one that is not.
const WARNING_DELAY: Duration = Duration::from_secs(10);
const ABSENCE_WARNING_DELAY: Duration = Duration::from_secs(2);

/// The client waits this much past the timeout, since the server's own error says more about why.
const ANSWER_GRACE: Duration = Duration::from_secs(1);

/// The most that a connection and its heartbeat take, and what is left for the rest of the program.
const DESCRIPTORS_PER_CONNECTION: usize = 12;
const SPARE_DESCRIPTORS: usize = 512;

/// Of all the clients of this process.
static CONNECTIONS: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Connection<'a> {
    shared: &'a Shared,
    server: usize,
    heard_at: Instant,
    silence_max: Duration,
    /// Why the last connection ended.
    last_break: Option<String>,
    /// The wait that has been reported for the oldest request.
    reported: Cell<Duration>,
    outgoing: Outgoing,
    /// What the server had kept at the last welcome.
    kept: Option<Transferred>,
    /// The id of a pull, and how many of its rows have come on any connection.
    received: (u64, usize),
}

impl Connection<'_> {
    pub fn new(shared: &Shared, server: usize) -> Connection<'_> {
        let connections = CONNECTIONS.fetch_add(1, Relaxed) + shared.addresses.len();
        machine::allow_descriptors(DESCRIPTORS_PER_CONNECTION * connections + SPARE_DESCRIPTORS);
        Connection {
            shared,
            server,
            heard_at: Instant::now(),
            silence_max: SILENCE_MAX,
            last_break: None,
            reported: Cell::default(),
            outgoing: Outgoing::default(),
            kept: None,
            received: (0, 0),
        }
    }

    /// Returns once the client has failed or is closed.
    pub fn run(mut self) {
        let (shared, mut delay, mut last_cause) = (self.shared, REDIAL_DELAY_MIN, None);
        let mut secret = None;
        while shared.fault().is_none() {
            let connected =
                dial::connect(shared, self.server, &mut secret, self.silence_max, &|| {
                    self.may_wait(Duration::ZERO)
                });
            let Err(failure) = connected.and_then(|(mut stream, welcome)| {
                (delay, last_cause) = (REDIAL_DELAY_MIN, None);
                self.check_welcome(&welcome).map_err(ConnectError::Fatal)?;
                let Err(cause) = self.exchange(&mut stream, &welcome);
                shared.disconnect(self.server);
                if self.may_wait(Duration::ZERO) {
                    self.note_break(&cause);
                    stream.reset();
                }
                Err::<Infallible, _>(cause.into())
            });
            let cause = match failure {
                ConnectError::Transient(cause) => {
                    let was_refused = cause.kind() == io::ErrorKind::ConnectionRefused;
                    shared.queue(self.server).was_refused = was_refused;
                    cause.to_string()
                }
                ConnectError::Fatal(fault) => return shared.fail(self.server, fault),
            };
            if !self.may_wait(Duration::ZERO) {
                // The deadline may have cut the last attempt short.
                let (cause, limit) =
                    (last_cause.unwrap_or(cause), format::seconds(shared.settings.timeout));
                let why = format!(
                    "it could not be reached for {limit}: {cause}. Check that `oarlock serve` \
                     listens there, or raise OARLOCK_TIMEOUT"
                );
                return shared.fail(self.server, errors::new(ErrorKind::Timeout, why));
            }
            self.report(self.silence(), ABSENCE_WARNING_DELAY, &cause);
            last_cause = Some(cause);
            thread::sleep(delay);
            delay = (2 * delay).min(REDIAL_DELAY_MAX);
        }
    }

    fn note_break(&mut self, cause: &io::Error) {
        self.last_break = Some(cause.to_string());
        if cause.kind() == io::ErrorKind::TimedOut {
            self.silence_max = self.silence_max.saturating_mul(2);
        }
    }

    /// Refuses a server that has lost data since the last connection.
    fn check_welcome(&self, welcome: &Welcome) -> Result<()> {
        let known = self.shared.server_ids.get().map(|ids| ids[self.server]);
        if known.is_some_and(|id| id != welcome.server_id) {
            return Err(errors::mismatch(
                "it has come back empty, without its share of the tables. Start it with its --dir \
                 and connect again, or connect again and load a checkpoint",
            ));
        }
        self.shared.generations[self.server].store(welcome.membership.generation, Relaxed);
        self.shared.welcome(self.server, welcome)
    }

    /// Sends what the server lacks of all queued requests, and goes on until the stream fails.
    fn exchange(&mut self, stream: &mut Stream, welcome: &Welcome) -> io::Result<Infallible> {
        const SILENT: &str = "it is connected, but does not answer";
        self.outgoing = Outgoing::new(stream, welcome);
        if welcome.kept.is_some() && welcome.kept != std::mem::replace(&mut self.kept, welcome.kept)
        {
            self.heard_at = Instant::now();
            (self.silence_max, stream.silence_max) = (SILENCE_MAX, SILENCE_MAX);
        }
        // A death can be proven only once the heartbeat is up, so connecting waits for its dial.
        let is_joining = self.shared.server_ids.get().is_none();
        while is_joining && stream.awaits_heartbeat() && self.may_wait(Duration::ZERO) {
            thread::sleep(Duration::from_micros(200));
        }
        let mut queue = self.shared.queue(self.server);
        (queue.waker, queue.transport) = (Some(stream.waker()), stream.transport());
        queue.was_refused = false;
        drop(queue);
        let (address, last_break) = (&self.shared.addresses[self.server], self.last_break.take());
        if !self.reported.take().is_zero() {
            log::warn(format_args!("the server {address} is up, and the calls resume"));
        } else if let Some(cause) = last_break {
            log::warn(format_args!("the connection to the server {address} was remade: {cause}"));
        }
        let (mut scratch, connected_at) = (Vec::new(), Instant::now());
        loop {
            if self.write(stream)? | self.read(stream, &mut scratch)? {
                continue;
            } else if !self.may_wait(ANSWER_GRACE) {
                return Err(io::Error::other(SILENT));
            }
            self.report(self.silence().min(connected_at.elapsed()), WARNING_DELAY, SILENT);
            match self.queued(0) {
                Some(_) => stream.wait()?,
                None => stream.wait_idle()?,
            }
        }
    }

    /// Returns whether any bytes have moved.
    fn write(&mut self, stream: &mut Stream) -> io::Result<bool> {
        let Some(queued) = self.queued(self.outgoing.requests_sent) else { return Ok(false) };
        let rows = self.rows_received(&queued);
        self.outgoing.write(stream, &queued, rows)
    }

    /// Once a frame has begun, the server is writing it, and waiting for the rest holds up nothing.
    fn read(&mut self, stream: &mut Stream, scratch: &mut Vec<f32>) -> io::Result<bool> {
        let (mut sizes, is_wanted) = (Sizes::default(), || self.may_wait(ANSWER_GRACE));
        if !stream.try_read_all(bytemuck::bytes_of_mut(&mut sizes), &is_wanted)? {
            return Ok(false);
        }
        self.heard_at = Instant::now();
        if sizes.head_bytes == 0 {
            self.received = self.read_rows(stream, sizes, scratch)?;
            (self.silence_max, stream.silence_max) = (SILENCE_MAX, SILENCE_MAX);
            return Ok(true);
        }
        let (mut payload, is_wanted) = (Payload::default(), || self.may_wait(ANSWER_GRACE));
        let head = sizes.read(&mut payload, |into| stream.read_all(into, &is_wanted))?;
        match frame::decode(&head)? {
            Reply::Done(outcome) => {
                (self.silence_max, stream.silence_max) = (SILENCE_MAX, SILENCE_MAX);
                self.finish(outcome.map(|answer| (answer, payload)).map_err(Error::of))?
            }
            Reply::Waiting(awaited) => {
                // The server may be waiting to hear that this client lives.
                stream.beat_now();
                let waited = self.awaited_since(true).map_or(Duration::ZERO, |it| it.elapsed());
                self.report(waited, WARNING_DELAY, &format!("it waits for {awaited}"))
            }
            Reply::Progress { done_bytes, total_bytes } => {
                *lock(&self.oldest()?.request.progress) = (done_bytes, total_bytes)
            }
            Reply::Generation(generation) => {
                self.shared.generations[self.server].store(generation, Relaxed);
                let ack = Request::AckGeneration { generation };
                let ack = ServerRequest::new(self.server, &ack, Payload::default());
                self.shared
                    .enqueue(&Arc::new(self.shared.new_call(String::new(), vec![ack])), None);
            }
            Reply::Synced(seq) => self.shared.committer().note_synced(self.server, seq),
            Reply::Stalled
                if self.shared.addresses.len() > 1
                    && self.shared.server_ids.get().is_some()
                    && self.shared.committer().calls() == 0 =>
            {
                let _ = self
                    .shared
                    .drive(self.shared.committer(), |it, now| it.submit_catch_up(None, now));
            }
            Reply::Stalled => {}
        }
        Ok(true)
    }

    /// Returns the pull's id, and how many of its rows have now come.
    fn read_rows(
        &self,
        stream: &mut Stream,
        sizes: Sizes,
        scratch: &mut Vec<f32>,
    ) -> io::Result<(u64, usize)> {
        let queued = self.oldest()?;
        let (request, values, first) =
            (&queued.request, sizes.floats as usize, self.rows_received(&queued));
        let span = request.spans.get(request.spans.partition_point(|it| it.end <= first));
        let fits = |it: &&Span| {
            sizes.words == 0 && values % it.dim == 0 && first + values / it.dim <= it.end
        };
        let (Some(call), Some(&Span { start, dim, offset, .. })) =
            (queued.call(), span.filter(fits))
        else {
            return Err(frame::malformed("it holds rows that were not asked for"));
        };
        let (received, is_wanted) =
            ((queued.id, first + values / dim), || self.may_wait(ANSWER_GRACE));
        let mut fill =
            |into: &mut [f32]| stream.read_all(bytemuck::cast_slice_mut(into), &is_wanted);
        // This thread zeroes the rows, so that their cache lines need not come from another core.
        let Some(positions) = &request.positions else {
            let (mut rows, at) = (lock(&call.rows), offset + (first - start) * dim);
            rows.resize(at + values, 0.0);
            return fill(&mut rows[at..]).map(|()| received);
        };
        scratch.resize(values, 0.0);
        fill(scratch)?;
        let mut rows = lock(&call.rows);
        rows.resize(call.len, 0.0);
        for (&position, row) in positions[first..].iter().zip(scratch.chunks_exact(dim)) {
            rows[offset + position as usize * dim..][..dim].copy_from_slice(row);
        }
        Ok(received)
    }

    fn rows_received(&self, queued: &QueuedRequest) -> usize {
        if self.received.0 == queued.id { self.received.1 } else { 0 }
    }

    fn finish(&mut self, outcome: Result<Response>) -> io::Result<()> {
        let queued = self.oldest()?;
        if outcome.is_ok()
            && self.rows_received(&queued) < queued.request.spans.last().map_or(0, |it| it.end)
        {
            return Err(frame::malformed("it lacks rows that were asked for"));
        }
        self.outgoing.requests_sent -= 1;
        if !matches!(outcome, Ok((Answer::Decided(Decided { outcome: Outcome::Waiting, .. }), _))) {
            self.reported.take();
        }
        self.shared.answer(self.server, outcome);
        Ok(())
    }

    /// The request that the server is working on.
    fn oldest(&self) -> io::Result<QueuedRequest> {
        let oldest = self.queued(0).filter(|_| self.outgoing.requests_sent > 0);
        oldest.ok_or_else(|| frame::malformed("it answers no request"))
    }

    fn queued(&self, index: usize) -> Option<QueuedRequest> {
        self.shared.queue(self.server).requests.get(index).cloned()
    }

    /// For how long a request has waited with no word from the server.
    fn silence(&self) -> Duration {
        self.awaited_since(false).map_or(Duration::ZERO, |since| since.max(self.heard_at).elapsed())
    }

    /// Since when a caller has waited for the oldest request, or with `is_for_call` for all that its
    /// call has asked. Nobody may wait for one of the committer's.
    fn awaited_since(&self, is_for_call: bool) -> Option<Instant> {
        let queue = self.shared.queue(self.server);
        let made_at = queue.requests.front()?.made_at;
        let of_call = queue
            .requests
            .iter()
            .find(|it| matches!(it.owner, Owner::Call(..)))
            .map(|it| it.made_at);
        if of_call == Some(made_at) {
            return of_call;
        }
        drop(queue);
        let since = self.shared.committer().awaited_since();
        since.map(|since| if is_for_call { since } else { since.max(made_at) }).or(of_call)
    }

    fn may_wait(&self, grace: Duration) -> bool {
        !self.shared.has_failed.load(Relaxed)
            && self.silence().saturating_sub(grace) < self.shared.settings.timeout
    }

    /// Warns of a wait once it has lasted for `delay`, and then whenever it has doubled.
    fn report(&self, waited: Duration, delay: Duration, cause: &str) {
        if waited >= delay.max(2 * self.reported.get()) {
            self.reported.set(waited);
            let (address, waited) = (&self.shared.addresses[self.server], waited.as_secs());
            log::warn(format_args!("waiting for the server {address} for {waited} s: {cause}"));
        }
    }
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        CONNECTIONS.fetch_sub(1, Relaxed);
    }
}
