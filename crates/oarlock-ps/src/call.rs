//! A call: an edit, or one request to each of some servers, and their outcomes.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use oarlock_base::wait::SpinBudget;
use oarlock_base::{Error, Result, errors, lock, log};
use oarlock_ps_proto::{Answer, Request, frame};
use oarlock_table::Payload;

/// How long a caller yields before it sleeps. Most calls take less.
const SPIN_LIMIT: Duration = Duration::from_millis(5);

pub(crate) type Response = (Answer, Payload);

/// One server's request.
pub(crate) struct ServerRequest {
    pub(crate) server: usize,
    pub(crate) header: Vec<u8>,
    pub(crate) payload: Arc<Payload>,
    /// The edit's number, if its payload is one's.
    pub(crate) number: Option<u64>,
    /// For a pull: each table's keys, in their order.
    pub(crate) spans: Vec<Span>,
    /// With several servers: which of its table's keys in the call each key is.
    pub(crate) positions: Option<Vec<u32>>,
    pub(crate) is_read: bool,
    /// Whether it belongs to a load, which the server forgets if the connection ends.
    pub(crate) needs_connection: bool,
    /// The bytes that the server has done, and the total.
    pub(crate) progress: Mutex<(u64, u64)>,
}

/// One table's keys in a request.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    /// Their indexes among the request's.
    pub(crate) start: usize,
    pub(crate) end: usize,
    pub(crate) dim: usize,
    /// Where the table's rows begin among the call's values.
    pub(crate) offset: usize,
}

pub(crate) struct Call {
    /// "the push to \"emb\""
    subject: String,
    /// An edit has none, since the committer makes them.
    pub(crate) requests: Vec<Arc<ServerRequest>>,
    addresses: Arc<[String]>,
    /// A pull's rows, and how many values they will be.
    pub(crate) rows: Mutex<Vec<f32>>,
    pub(crate) len: usize,
    /// For an edit: gets its error if nobody waits for it.
    pub(crate) unreported: Option<Arc<Mutex<Option<Error>>>>,
    /// How many outcomes end it.
    pub(crate) count: usize,
    /// With each one's index among the requests and its server, in the order of their arrival.
    outcomes: Mutex<Vec<(usize, usize, Result<Response>)>>,
    ended: Condvar,
}

impl ServerRequest {
    pub fn new(
        server: usize,
        request: &Request,
        payload: impl Into<Arc<Payload>>,
    ) -> ServerRequest {
        use Request::{Freeze, Install, ReadChunk, StageChunk};
        let payload = payload.into();
        ServerRequest {
            server,
            header: frame::header(request, &payload),
            payload,
            number: request.edit().map(|it| it.number),
            spans: Vec::new(),
            positions: None,
            is_read: request.is_read(),
            progress: Mutex::default(),
            needs_connection: matches!(
                request,
                ReadChunk { .. } | StageChunk { .. } | Freeze | Install { .. }
            ),
        }
    }
}

impl Call {
    pub fn new(subject: String, requests: Vec<ServerRequest>, addresses: Arc<[String]>) -> Call {
        Call {
            outcomes: Mutex::new(Vec::with_capacity(requests.len())),
            subject,
            count: requests.len(),
            requests: requests.into_iter().map(Arc::new).collect(),
            addresses,
            rows: Mutex::default(),
            len: 0,
            unreported: None,
            ended: Condvar::new(),
        }
    }

    pub fn answer(&self, index: usize, server: usize, outcome: Result<Response>) {
        let mut outcomes = lock(&self.outcomes);
        outcomes.push((index, server, outcome));
        if outcomes.len() == self.count {
            drop(outcomes);
            self.ended.notify_all();
        }
    }

    /// Yields until the call ends, for at most `limit` and `SPIN_LIMIT`.
    pub fn spin(&self, limit: Duration) {
        let mut budget = SpinBudget::default();
        while lock(&self.outcomes).len() < self.count && budget.yield_within(limit.min(SPIN_LIMIT))
        {
        }
    }

    /// Returns whether all servers have answered.
    pub fn wait(&self, limit: Duration) -> bool {
        let waited =
            self.ended.wait_timeout_while(lock(&self.outcomes), limit, |it| it.len() < self.count);
        waited.unwrap_or_else(PoisonError::into_inner).0.len() == self.count
    }

    /// The answers of a call that has ended, or its first error. Nothing may wait for it afterwards.
    pub fn take_answers(&self) -> Result<Vec<Response>> {
        let mut outcomes = std::mem::take(&mut *lock(&self.outcomes));
        outcomes.sort_unstable_by_key(|(index, ..)| *index);
        let describe = |server: usize, error: Error| {
            let Call { subject, addresses, .. } = self;
            errors::reworded(
                &error,
                format!("{subject} failed at the server {}: {error}", addresses[server]),
            )
        };
        outcomes
            .into_iter()
            .map(|(_, server, outcome)| outcome.map_err(|it| describe(server, it)))
            .collect()
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if let (Some(unreported), Err(error)) = (&self.unreported, self.take_answers()) {
            let mut unreported = lock(unreported);
            if unreported.is_none() {
                log::warn(format_args!("nobody waited for a call, and {error}"));
                *unreported = Some(error);
            }
        }
    }
}
