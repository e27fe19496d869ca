//! Finishing the edits of this process's clients that have timed out, before a new one goes on.

use oarlock_base::{ErrorKind, Result, errors, log};

use crate::core::{Core, TICK};
use crate::unfinished::Committer;

/// `start` connects under a committer's own id. Those connections end without leaving, so the new
/// client takes over as a restarted worker does.
pub(crate) fn finish_predecessors(
    core: &Core,
    start: impl Fn(Committer) -> Result<Core>,
) -> Result<()> {
    let Some(owner) = core.shared.owner() else { return Ok(()) };
    let (_claim, committers) = loop {
        match owner.claim() {
            Some(claimed) => break claimed,
            None => core.sleep(TICK / 10)?,
        }
    };
    // All at once, since one's edits may wait for another's.
    let predecessors = committers.into_iter().map(start).collect::<Result<Vec<_>>>()?;
    let mut outcome = Ok(());
    for predecessor in predecessors {
        let finish = || {
            predecessor.catch_up("connecting")?;
            predecessor.make_final_edit("connecting")?;
            predecessor.await_disks()?;
            predecessor.shared.fault().cloned().map_or(Ok(()), Err)
        };
        outcome = match outcome.and_then(|()| finish()) {
            // Only a load cures that, and the new client may make one.
            Err(error) if error.kind() == ErrorKind::Mismatch => {
                log::warn(error);
                Ok(())
            }
            outcome => outcome,
        };
        owner.expect_repeats(predecessor.shared.committer().take_raised());
        // After a timeout, what is left is kept for the next attempt.
        let kind = if outcome.is_ok() { ErrorKind::Aborted } else { ErrorKind::Timeout };
        predecessor.shared.end(errors::new(kind, "another client has taken its place"), None);
    }
    outcome
}
