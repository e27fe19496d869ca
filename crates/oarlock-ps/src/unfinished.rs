//! What this process's clients have left unfinished when they timed out: edits that may or may not
//! have been applied, and those that may not be on disk. Its next client finishes those first.

use std::process;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use oarlock_base::lock;
use oarlock_ps_proto::{LATER_EDITS_MAX, Raised, Shares};

use crate::call::Call;

pub(crate) type Committer = oarlock_ps_proto::Committer<Caller>;

/// A call that waits in the committer.
pub(crate) struct Caller {
    pub(crate) call: Arc<Call>,
    /// The index of one of its requests, if the others have been sent.
    pub(crate) only: Option<usize>,
}

/// The clients that may stand for each other. A program may have several at once.
#[derive(Clone, PartialEq)]
pub(crate) struct Owner {
    pid: u32,
    server_ids: Vec<u64>,
    worker: Option<usize>,
}

/// While it lives, no other thread takes its owner's committers, or goes on without them.
pub(crate) struct Claim(Owner);

struct Unfinished {
    committers: Vec<(Owner, Committer)>,
    claims: Vec<Owner>,
    /// Pushes that have turned out to be applied, and how many others of their table have followed.
    raised: Vec<(Owner, Raised, u64)>,
}

static UNFINISHED: Mutex<Unfinished> =
    Mutex::new(Unfinished { committers: Vec::new(), claims: Vec::new(), raised: Vec::new() });

/// Spares an edit the lock.
static HAS_RAISED: AtomicBool = AtomicBool::new(false);

impl Owner {
    pub fn new(server_ids: &[u64], worker: Option<usize>) -> Owner {
        Owner { pid: process::id(), server_ids: server_ids.into(), worker }
    }

    pub fn keep(self, committer: Committer) {
        lock(&UNFINISHED).committers.push((self, committer));
    }

    /// Takes all its committers. `None` while another thread is finishing some.
    pub fn claim(&self) -> Option<(Claim, Vec<Committer>)> {
        let Unfinished { committers, claims, .. } = &mut *lock(&UNFINISHED);
        if claims.contains(self) {
            return None;
        }
        claims.push(self.clone());
        let own = committers.extract_if(.., |it| it.0 == *self).map(|it| it.1);
        Some((Claim(self.clone()), own.collect()))
    }

    /// Lets any of its clients repeat these pushes.
    pub fn expect_repeats(&self, pushes: Vec<Raised>) {
        let raised = &mut lock(&UNFINISHED).raised;
        raised.extend(pushes.into_iter().map(|push| (self.clone(), push, 0)));
        HAS_RAISED.store(!raised.is_empty(), Relaxed);
    }
}

/// The push that an edit repeats, if it is one of those.
pub(crate) fn take_raised(
    owner: impl FnOnce() -> Option<Owner>,
    shares: &Shares,
) -> Option<Raised> {
    let owner = HAS_RAISED.load(Relaxed).then(owner)??;
    let raised = &mut lock(&UNFINISHED).raised;
    let found = raised.iter().position(|it| it.0 == owner && it.1.shares == *shares);
    let found = found.map(|at| raised.remove(at).1);
    let table = |shares: &Shares| shares[0].0.first().map(|piece| piece.table.clone());
    raised.retain_mut(|(its_owner, push, later)| {
        *later += u64::from(*its_owner == owner && table(&push.shares) == table(shares));
        *later <= LATER_EDITS_MAX
    });
    HAS_RAISED.store(!raised.is_empty(), Relaxed);
    found
}

impl Drop for Claim {
    fn drop(&mut self) {
        lock(&UNFINISHED).claims.retain(|it| *it != self.0);
    }
}
