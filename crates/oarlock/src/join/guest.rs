//! The other ranks' side of the meeting.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use oarlock_link::{Event, Hangup, LineId, Refusal};

use super::meeting::{Room, Word, failure};
use crate::report::Identity;
use crate::{ErrorKind, Result};

const TICK: Duration = Duration::from_millis(50);

/// The pause between dials doubles from the first to the second.
const PAUSE_MIN: Duration = Duration::from_millis(2);
const PAUSE_MAX: Duration = Duration::from_millis(200);

/// How long a dial may go unanswered. The system's own retries come ever more rarely.
const DIAL_LIMIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Guest {
    line: Option<LineId>,
    hub: Option<Identity>,
    missing: Vec<usize>,
}

/// The dials under way, and what the last one came to.
struct Dials {
    pending: HashMap<LineId, (SocketAddr, Instant)>,
    outcome: String,
}

impl Guest {
    pub(super) fn line(&self) -> Option<LineId> {
        self.line
    }

    pub(super) fn share(&mut self, room: &mut Room, entry: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        if self.line.is_none() {
            let line = *self.line.insert(reach_hub(room)?);
            let (rank, size, identity) =
                (room.settings.rank, room.settings.size, room.identity.clone());
            room.switchboard.send([line], &Word::Arrival { rank, size, identity });
        }
        room.switchboard.send(self.line, &Word::Entry(entry));
        loop {
            let awaited = |room: &Room| match &self.missing[..] {
                [] => (Vec::new(), "the other ranks, which have all arrived, to answer".into()),
                missing => room.awaiting_arrival(missing.to_vec()),
            };
            if let Some(event) = room.next(TICK, awaited)?
                && let Some(entries) = self.handle(event)?
            {
                return Ok(entries);
            }
        }
    }

    /// Returns a round's entries if they have come.
    pub(super) fn handle(&mut self, event: Event<Word>) -> Result<Option<Vec<Vec<u8>>>> {
        match event {
            Event::Message(_, Word::Entries(entries)) => {
                self.missing.clear();
                return Ok(Some(entries));
            }
            Event::Message(_, Word::Welcome { identity, missing }) => {
                (self.hub, self.missing) = (Some(identity), missing)
            }
            Event::Message(_, Word::Failed(error)) => return Err(error),
            Event::Closed(..) => {
                let name = self.hub.as_ref().map_or("rank 0".into(), |identity| identity.name(0));
                return Err(failure(
                    ErrorKind::PeerLost,
                    vec![0],
                    format!("{name} died while the ranks were meeting"),
                ));
            }
            _ => {}
        }
        Ok(None)
    }
}

/// Dials until rank 0 answers.
fn reach_hub(room: &mut Room) -> Result<LineId> {
    let mut dials = Dials { pending: HashMap::new(), outcome: "no answer".into() };
    let (mut pause, mut due_at) = (PAUSE_MIN, Instant::now());
    let venue = room.venue.describe();
    loop {
        if Instant::now() >= due_at {
            dials.renew(room)?;
            (due_at, pause) = (Instant::now() + pause, PAUSE_MAX.min(pause * 2));
        }
        let awaited = |_: &Room| {
            let cure = "Check that rank 0 is running, and that this host can reach it there";
            (vec![0], format!("rank 0 {venue} ({}). {cure}", dials.outcome))
        };
        match room.next(due_at.saturating_duration_since(Instant::now()).min(TICK), awaited)? {
            Some(Event::Opened(line)) => {
                dials
                    .pending
                    .into_keys()
                    .filter(|&other| other != line)
                    .for_each(|other| room.switchboard.close(other));
                return Ok(line);
            }
            Some(Event::Closed(
                _,
                Hangup::Refused(refusal @ (Refusal::WrongSecret | Refusal::Version(_))),
            )) => {
                let why =
                    format!("rank 0 {venue} turned rank {} away: {refusal}", room.settings.rank);
                return Err(failure(ErrorKind::Mismatch, vec![0, room.settings.rank], why));
            }
            Some(Event::Closed(line, hangup)) => {
                dials.pending.remove(&line);
                dials.outcome = hangup.to_string();
            }
            _ => {}
        }
    }
}

impl Dials {
    /// Dials each of rank 0's addresses that has no dial under way.
    fn renew(&mut self, room: &mut Room) -> Result<()> {
        let addresses = room.venue.locate()?.unwrap_or_else(|why| {
            self.outcome = why;
            Vec::new()
        });
        room.switchboard.set_credentials(room.venue.credentials());
        let is_stale = |address: &SocketAddr, since: &Instant| {
            since.elapsed() > DIAL_LIMIT || !addresses.contains(address)
        };
        for (line, _) in self.pending.extract_if(|_, (address, since)| is_stale(address, since)) {
            room.switchboard.close(line);
        }
        for address in addresses {
            if self.pending.values().all(|(other, _)| *other != address) {
                match room.switchboard.dial(address) {
                    Ok(line) => _ = self.pending.insert(line, (address, Instant::now())),
                    Err(error) => self.outcome = error.to_string(),
                }
            }
        }
        Ok(())
    }
}
