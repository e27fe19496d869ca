//! Going on with the ranks that are left after a failure.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use oarlock_control::{Shortfall, Survivors};
use oarlock_reduce::DType;
use oarlock_sys::Span;

use super::Group;
use crate::call::Call;
use crate::wait::Progress;
use crate::{Error, ErrorKind, Result, log};

/// How many groups in a row may fail to connect, before the link counts as broken for good.
const LINK_TRIES: usize = 2;

impl Group {
    /// Closes this group, and returns that of its survivors.
    pub(crate) fn shrink(self: &Arc<Self>) -> Result<Arc<Group>> {
        self.check_process()?;
        if self.is_closed.load(SeqCst) || self.is_shrinking.load(SeqCst) {
            let why = "the communicator is closed, or shrink has been called on it before";
            return Err(Error::new(ErrorKind::Aborted, Vec::new(), why));
        }
        let (mut failed, mut link_tries) = (Arc::clone(self), 0);
        loop {
            let cause = failed.fail(failed.own_deed("began to shrink the communicator"));
            let heir = failed.elect(&cause);
            failed.close();
            let (heir, ranks) = heir?;
            let ends = cause.ranks().iter().filter(|_| cause.kind() == ErrorKind::LinkFailed);
            let ends = Vec::from_iter(ends.filter_map(|end| ranks.binary_search(end).ok()));
            // Connecting may take longer than the user allows a call.
            heir.set_timeout(self.timeout().max(self.party.job.pace.timeout() * 2));
            let formed = heir.try_link(&ends).and_then(|()| heir.assemble());
            heir.set_timeout(self.timeout());
            link_tries +=
                usize::from(formed.as_ref().is_err_and(|it| it.kind() == ErrorKind::LinkFailed));
            match formed.map_err(|error| (error.kind(), error)) {
                Err((ErrorKind::LinkFailed, error)) if link_tries == LINK_TRIES => {
                    heir.close();
                    return Err(error);
                }
                // A rank that has already returned this group will shrink it too.
                Err((ErrorKind::PeerLost | ErrorKind::Timeout | ErrorKind::LinkFailed, _)) => {
                    failed = heir
                }
                _ => {
                    let (old, new, size) = (self.rank(), heir.rank(), heir.size());
                    log::info(format_args!("rank {old} goes on as rank {new} of {size}"));
                    return Ok(heir);
                }
            }
        }
    }

    /// Agrees on the survivors, and opens this rank's part of their group. Returns their ranks too.
    fn elect(&self, cause: &Error) -> Result<(Arc<Group>, Vec<usize>)> {
        let job = &self.party.job;
        if self.is_shrinking.swap(true, SeqCst) {
            return Err(Error::argument("two threads can't shrink one communicator"));
        }
        if self.size() == 1 {
            let id = self.party.id.wrapping_add(2);
            let _ = self.board.survivors.set(Ok(Survivors { id, ranks: vec![0] }));
        } else {
            let expelled = cause.ranks().iter().filter(|_| cause.kind() == ErrorKind::Timeout);
            job.control.shrink(self.party.id, expelled.copied().collect(), self.timeout());
        }
        self.drive(None, |_| {
            let is_over = self.board.survivors.get().is_some() || self.is_closed.load(SeqCst);
            if is_over || !self.is_shrinking.load(SeqCst) {
                Progress::Done
            } else {
                Progress::Blocked
            }
        });
        let Survivors { id, ranks } = match self.board.survivors.get() {
            Some(Ok(survivors)) => survivors.clone(),
            Some(Err(shortfall)) => return Err(self.explain(shortfall, cause)),
            None => {
                let why = format!("shrink failed: {} gave it up", self.party.name(self.rank()));
                return Err(Error::new(ErrorKind::Aborted, vec![self.rank()], why));
            }
        };
        let members = ranks.iter().map(|&rank| self.party.members[rank]).collect();
        let rank = ranks.partition_point(|&rank| rank < self.rank());
        Ok((Group::new(Arc::clone(job), id, id, rank, members, None)?, ranks))
    }

    /// Has the ends of a link that failed use it, so that making the group fails if it still does.
    fn try_link(&self, ends: &[usize]) -> Result<()> {
        let (data, tag) = (Span::EMPTY, u64::MAX);
        match *ends {
            [from, dst] if from == self.rank() => {
                self.run(DType::U8, Call::Send { data, dst, tag }).map(drop)
            }
            [from, to] if to == self.rank() => {
                self.run(DType::U8, Call::Recv { data, src: Some(from), tag }).map(drop)
            }
            _ => Ok(()),
        }
    }

    fn explain(&self, shortfall: &Shortfall, cause: &Error) -> Error {
        let (name, cause) = (self.party.name(self.rank()), cause.first_line());
        match shortfall {
            Shortfall::Expelled => {
                let why = format!(
                    "shrink failed: {name} is left out of the survivors. The cause: {cause}"
                );
                Error::new(ErrorKind::Aborted, vec![self.rank()], why)
            }
            Shortfall::Minority { survivors, others } => {
                let why = format!(
                    "shrink failed: {name} is with only {survivors} of the {} ranks that may be alive, which \
                     is no majority. It is without {}. Start the job again from a checkpoint",
                    survivors + others.len(),
                    self.party.name_all(others)
                );
                Error::new(ErrorKind::PeerLost, others.clone(), why)
            }
        }
    }
}
