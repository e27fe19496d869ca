//! The requests for one server. Each is kept until it has been answered, to be sent again if the
//! connection ends first.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use oarlock_base::{Error, Result, Transport};
use oarlock_transport::Waker;

use crate::call::{Call, Response, ServerRequest};

/// For the whole process, since a client that takes another's place must not resume its requests.
static LAST_ID: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
pub(crate) struct ServerQueue {
    /// Oldest first.
    pub(crate) requests: VecDeque<QueuedRequest>,
    /// `None` while there is no connection.
    pub(crate) waker: Option<Waker>,
    pub(crate) transport: Transport,
    /// Whether the last dial was refused, as when the server has ended.
    pub(crate) was_refused: bool,
    pub(crate) fault: Option<Error>,
}

#[derive(Clone)]
pub(crate) struct QueuedRequest {
    pub(crate) request: Arc<ServerRequest>,
    pub(crate) owner: Owner,
    /// It rises along the queue.
    pub(crate) id: u64,
    pub(crate) made_at: Instant,
}

/// Who gets a request's answer.
#[derive(Clone)]
pub(crate) enum Owner {
    /// With the request's index among the call's.
    Call(Arc<Call>, usize),
    /// With its tag.
    Committer(u64),
}

impl ServerQueue {
    pub fn push(&mut self, request: Arc<ServerRequest>, owner: Owner) {
        let id = LAST_ID.fetch_add(1, Relaxed) + 1;
        let queued = QueuedRequest { request, owner, id, made_at: Instant::now() };
        match &self.fault {
            Some(fault) => queued.answer_call(Err(fault.clone())),
            None => self.requests.push_back(queued),
        }
    }

    /// Puts requests ahead of all others, while no connection is sending.
    pub fn push_first(&mut self, first: impl Iterator<Item = (Arc<ServerRequest>, Owner)>) {
        let later = std::mem::take(&mut self.requests).into_iter().map(|it| (it.request, it.owner));
        first.chain(later).for_each(|(request, owner)| self.push(request, owner));
    }

    /// Removes the requests that pass a test, while no connection is sending.
    pub fn extract(&mut self, test: impl Fn(&QueuedRequest) -> bool) -> VecDeque<QueuedRequest> {
        let extracted;
        (extracted, self.requests) = self.requests.drain(..).partition(test);
        extracted
    }
}

impl QueuedRequest {
    pub fn call(&self) -> Option<&Call> {
        if let Owner::Call(call, _) = &self.owner { Some(call) } else { None }
    }

    /// It does nothing if the request is the committer's.
    pub fn answer_call(self, outcome: Result<Response>) {
        if let Owner::Call(call, index) = self.owner {
            call.answer(index, self.request.server, outcome);
        }
    }
}
