//! What all of a process's groups in one job share.

mod background;
mod links;

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use oarlock_link::{Host, Link, Topics};
use oarlock_sys::fork::Generation;

pub(crate) use links::Links;

use crate::builder::InterruptCheck;
use crate::control::{Board, Control, News};
use crate::report::Identity;
use crate::shared::Heap;
use crate::trace::Trace;
use crate::wait::Patience;
use crate::{Error, Result, lock};
use background::Background;

/// How long leaving waits for a stopped or unreachable peer to take what was sent to it.
const DELIVERY_LIMIT: Duration = Duration::from_secs(10);

thread_local! {
    static IS_CHECKING: Cell<bool> = const { Cell::new(false) };
}

/// A rank of the job.
pub(crate) struct Member {
    pub(crate) identity: Identity,
    /// The lowest rank with which it shares memory, and its number among those ranks.
    pub(crate) host: usize,
    pub(crate) seat: usize,
}

pub(crate) struct Job {
    pub(crate) rank: usize,
    pub(crate) members: Vec<Member>,
    pub(crate) host: Arc<Host>,
    pub(crate) heap: Arc<Heap>,
    pub(crate) links: Arc<Links>,
    pub(crate) control: Control,
    pub(crate) background: Background,
    pub(crate) generation: Generation,
    pub(crate) patience: Patience,
    pub(crate) is_reproducible: bool,
    pub(crate) trace: OnceLock<Trace>,
    interrupt_check: Option<InterruptCheck>,
    /// How many groups are open. `None` once the last has closed.
    groups: Mutex<Option<usize>>,
}

/// How this rank behaves, as joining has decided.
pub(crate) struct Conduct {
    /// Whether ranks outnumber the cores that they may use.
    pub(crate) is_crowded: bool,
    pub(crate) is_reproducible: bool,
    pub(crate) interrupt_check: Option<InterruptCheck>,
}

impl Job {
    pub(crate) fn new(
        rank: usize,
        members: Vec<Member>,
        links: Arc<Links>,
        control: Control,
        conduct: Conduct,
    ) -> Job {
        let host = Arc::clone(links.host());
        Job {
            rank,
            members,
            heap: Arc::new(Heap::new(Arc::clone(&host))),
            host,
            links,
            control,
            background: Background::new(Patience::of_background(conduct.is_crowded)),
            generation: Generation::current(),
            patience: Patience::of_caller(conduct.is_crowded),
            is_reproducible: conduct.is_reproducible,
            trace: OnceLock::new(),
            interrupt_check: conduct.interrupt_check,
            groups: Mutex::new(Some(0)),
        }
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        let Some(check) = &self.interrupt_check else { return false };
        let was_checking = IS_CHECKING.replace(true);
        // Unwinding would free the caller's buffers while links and other ranks still use them.
        let is_interrupted = panic::catch_unwind(AssertUnwindSafe(&**check)).unwrap_or(true);
        IS_CHECKING.set(was_checking);
        is_interrupted
    }

    /// Whether this thread is in a wait's interrupt check, where Python runs its signal handlers.
    pub(crate) fn is_within_a_wait(&self) -> bool {
        IS_CHECKING.get()
    }

    /// Posts a transfer on the link to `peer`. On first use the link is opened, and if that takes
    /// a connection, `may_dial` says whether to make one or only to wait for the peer's.
    pub(crate) fn post<T>(
        &self,
        peer: usize,
        may_dial: bool,
        post: impl FnOnce(&mut Link) -> T,
    ) -> T {
        let Member { host, seat, .. } = self.members[peer];
        let is_near = host == self.members[self.rank].host;
        if (is_near || may_dial) && self.links.claim_opening(peer) {
            if is_near {
                self.links.open_pipes(peer, seat);
            } else {
                self.control.connect(peer);
            }
        }
        let posted = post(&mut self.links.link(peer));
        // Posting may have ended a transfer on which another thread sleeps.
        self.host.doorbell().ring(Topics::LINK);
        posted
    }

    /// Opens a group, and returns the board on which its news will appear.
    pub(crate) fn enter(&self, id: u64, members: &Arc<[usize]>) -> Result<Arc<Board>> {
        *lock(&self.groups).as_mut().ok_or_else(Error::closed)? += 1;
        Ok(self.control.open_board(id, members))
    }

    /// Closes a group. The last one takes this rank out of the job.
    pub(crate) fn leave(&self, id: u64) {
        self.control.close_board(id);
        let mut groups = lock(&self.groups);
        *groups = groups.map(|count| count - 1).filter(|&count| count > 0);
        if groups.is_none() {
            drop(groups);
            self.shut_down();
        }
    }

    fn shut_down(&self) {
        self.background.stop(self);
        self.trace.get().map(Trace::stop);
        // On hearing this, peers read all that this rank has sent, whether they want it yet or not.
        self.control.announce(News::Gone);
        let deadline = Instant::now() + DELIVERY_LIMIT;
        while self.links.is_delivering() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
        self.control.stop();
        self.links.disconnect();
    }
}
