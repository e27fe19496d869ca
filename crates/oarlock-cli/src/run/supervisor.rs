//! Watches the ranks until all have exited, and ends the job if one fails.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use oarlock_sys::process::{self, Family, Signal};
use signal_hook::iterator::{Handle, Signals};
use signal_hook::low_level::signal_name;

use super::Options;
use super::nodes::Nodes;
use super::servers::Servers;
use crate::failure::{Failure, Result};
use crate::say;

/// How long the other ranks have to notice a failure, and to report it in their own words.
const REPORT_TIME: Duration = Duration::from_secs(3);

/// How often the family is looked at when nothing happens.
const TICK: Duration = Duration::from_secs(1);

/// The signals that ask for the job to end.
const ENDING: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];

#[derive(Clone, Copy)]
enum Phase {
    Running,
    /// A rank has failed. At the deadline the others are told to exit.
    Reporting(Instant),
    /// The ranks have been told to exit. At the deadline they are killed.
    Exiting(Instant),
    Killed,
}

/// Returns the job's first failure. `pids` are the process ids of the ranks here.
pub fn watch(
    family: &mut Family,
    pids: &[u32],
    servers: &mut Servers,
    nodes: &mut Nodes,
    inbox: &Inbox,
    options: &Options,
) -> Result<()> {
    let first_rank = nodes.local_ranks.start;
    let Options { grace, keep_going, .. } = *options;
    let mut has_survivor = false;
    let mut has_lost_server = false;
    let mut running = pids.len();
    let mut outcome = Ok(());
    let mut phase = Phase::Running;
    loop {
        let mut exits = family.reap();
        // First, since a failure elsewhere makes the ranks here fail too.
        outcome = outcome.and(nodes.check());
        if let Err(failure) = servers.tend(&mut exits, family) {
            has_lost_server = true;
            outcome = if keep_going { Err(failure) } else { outcome.and(Err(failure)) };
        }
        running -= exits.len();
        has_survivor |= exits.iter().any(|(_, status)| status.success());
        exits.retain(|(_, status)| !status.success());
        let rank_of = |pid| {
            first_rank + pids.iter().position(|&known| known == pid).expect("a member is a rank")
        };
        for &(pid, status) in exits.iter().filter(|_| keep_going) {
            say(&format!("rank {} (pid {pid}) has failed: {}", rank_of(pid), fate(status).0));
        }
        // Of failures seen at once, a crash is the likelier cause and an error exit its effect.
        let first = exits.into_iter().min_by_key(|(_, status)| status.signal().is_none());
        if let (Ok(()), Some((pid, status))) = (&outcome, first) {
            let ((fate, status), rank) = (fate(status), rank_of(pid));
            let message = format!("rank {rank} (pid {pid}) was the first to fail: {fate}");
            outcome = Err(Failure { message, status });
            nodes.give_up();
        }
        if running == 0 {
            let outcome =
                if keep_going && has_survivor && !has_lost_server { Ok(()) } else { outcome };
            return outcome.and_then(|()| await_nodes(nodes, family, inbox, phase, grace));
        }

        let now = Instant::now();
        phase = match phase {
            // The ranks have nothing to report: they would wait for the server to come back.
            Phase::Running if has_lost_server => Phase::Reporting(now),
            Phase::Running if outcome.is_err() && !keep_going => {
                Phase::Reporting(now + REPORT_TIME)
            }
            Phase::Reporting(deadline) if now >= deadline => {
                ask_to_exit(family, Signal::TERM);
                say("the job has failed, so its ranks are told to exit");
                Phase::Exiting(now + grace)
            }
            Phase::Exiting(deadline) if now >= deadline => {
                family.signal(Signal::KILL);
                say("killed the ranks that did not exit when told to; --grace sets the time");
                Phase::Killed
            }
            unchanged => unchanged,
        };

        let limit = match phase {
            Phase::Reporting(deadline) | Phase::Exiting(deadline) => TICK.min(deadline - now),
            Phase::Running | Phase::Killed => TICK,
        };
        if let Some(signal) = inbox.next(limit) {
            phase = pass_on(signal, family, phase, grace);
        }
    }
}

/// A job succeeds on all its machines or on none.
fn await_nodes(
    nodes: &mut Nodes,
    family: &Family,
    inbox: &Inbox,
    mut phase: Phase,
    grace: Duration,
) -> Result<()> {
    loop {
        if let Some(outcome) = nodes.finish(TICK) {
            return outcome;
        }
        for signal in inbox.signals.try_iter() {
            phase = pass_on(signal, family, phase, grace);
        }
        if matches!(phase, Phase::Exiting(deadline) if Instant::now() >= deadline) {
            return Err(Failure::new("told to exit, while the other nodes' ranks had not ended"));
        }
    }
}

/// Acts on a signal that the launcher got, and returns the next phase.
fn pass_on(signal: Signal, family: &Family, phase: Phase, grace: Duration) -> Phase {
    match (signal, phase) {
        (Signal::CHILD, _) => {}
        (Signal::TSTP, _) => {
            family.signal(Signal::TSTP);
            process::suspend();
            family.signal(Signal::CONT);
        }
        // A second Ctrl-C has no patience.
        (Signal::INT, Phase::Exiting(_)) => return Phase::Exiting(Instant::now()),
        (_, Phase::Running | Phase::Reporting(_)) if ENDING.contains(&signal) => {
            ask_to_exit(family, signal);
            return Phase::Exiting(Instant::now() + grace);
        }
        _ => family.signal(signal),
    }
    phase
}

fn ask_to_exit(family: &Family, signal: Signal) {
    family.signal(signal);
    family.signal(Signal::CONT); // A stopped rank handles nothing.
}

/// What became of a process, and the status that a shell would give it.
pub fn fate(exit: ExitStatus) -> (String, i32) {
    match exit.signal() {
        Some(signal) => {
            let name = signal_name(signal).map_or(format!("signal {signal}"), Into::into);
            (format!("it was killed by {name}"), 128 + signal)
        }
        None => {
            let status = exit.code().unwrap_or(1);
            (format!("it exited with status {status}"), status)
        }
    }
}

/// The signals that the launcher gets.
pub struct Inbox {
    signals: Receiver<Signal>,
    listener: Handle,
}

impl Inbox {
    pub fn open() -> io::Result<Inbox> {
        let others = [Signal::CHILD, Signal::TSTP, Signal::USR1, Signal::USR2];
        let wanted = ENDING.into_iter().chain(others);
        // Under `nohup`, a hangup stays ignored, and the ranks inherit that.
        let wanted = wanted.filter(|&signal| signal != Signal::HUP || !process::ignores(signal));
        let mut caught = Signals::new(wanted.map(Signal::as_raw))?;
        let listener = caught.handle();
        let (sender, signals) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            caught.forever().filter_map(Signal::from_named_raw).try_for_each(|s| sender.send(s))
        })?;
        Ok(Inbox { signals, listener })
    }

    pub fn next(&self, limit: Duration) -> Option<Signal> {
        self.signals.recv_timeout(limit).ok()
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.listener.close();
    }
}
