//! Rank 0's side of the meeting.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use oarlock_link::{Event, Hangup, LineId, Listener, Refusal};

use super::meeting::{Awaited, Room, Word, failure};
use crate::report::{self, Identity};
use crate::{Error, ErrorKind, Result};

const TICK: Duration = Duration::from_millis(20);

/// How often guests hear which ranks are still missing.
const UPDATE_PERIOD: Duration = Duration::from_millis(200);

/// How long rank 0 stays to tell ranks that start later why the job can't be.
const LINGER: Duration = Duration::from_secs(5);

pub(super) struct Hub {
    ranks: HashMap<LineId, usize>,
    identities: Vec<Option<Identity>>,
    entries: Vec<Option<Vec<u8>>>,
    entries_missing: usize,
    /// How many processes have arrived, rightly or not, and how many may.
    arrivals: usize,
    arrivals_expected: usize,
    /// Lines of processes that arrived wrongly.
    rejected: Vec<LineId>,
    turned_away: Option<Refusal>,
    update_due_at: Option<Instant>,
}

impl Hub {
    pub(super) fn open(room: &mut Room) -> Result<Hub> {
        let size = room.settings.size;
        let listeners = room.venue.open()?;
        room.switchboard.set_credentials(room.venue.credentials());
        serve(room, listeners)?;
        let mut identities = vec![None; size];
        identities[0] = Some(room.identity.clone());
        Ok(Hub {
            ranks: HashMap::new(),
            identities,
            entries: vec![None; size],
            entries_missing: size - 1,
            arrivals: 1,
            arrivals_expected: size,
            rejected: Vec::new(),
            turned_away: None,
            update_due_at: None,
        })
    }

    pub(super) fn lines(&self) -> Vec<LineId> {
        self.ranks.keys().chain(&self.rejected).copied().collect()
    }

    pub(super) fn share(&mut self, room: &mut Room, entry: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.entries[0] = Some(entry);
        let mut widened_at = Instant::now();
        while self.entries_missing > 0 {
            if let Some(event) = room.next(TICK, |room| self.awaited(room))? {
                self.handle(room, event)?;
            }
            if self.arrivals < self.entries.len() && widened_at.elapsed() >= TICK {
                let listeners = room.venue.widen()?;
                serve(room, listeners)?;
                widened_at = Instant::now();
            }
            if self.update_due_at.take_if(|due_at| *due_at <= Instant::now()).is_some() {
                room.switchboard.send(self.lines(), &self.welcome(room));
            }
        }
        // The address is now free for the next job, even one of the same processes.
        room.switchboard.stop_listening();
        self.entries_missing = self.entries.len() - 1;
        let entries: Vec<Vec<u8>> = self.entries.iter_mut().filter_map(Option::take).collect();
        room.switchboard.send(self.lines(), &Word::Entries(entries.clone()));
        Ok(entries)
    }

    pub(super) fn handle(&mut self, room: &mut Room, event: Event<Word>) -> Result<()> {
        match event {
            Event::Message(line, word) => match (self.ranks.get(&line), word) {
                (None, Word::Arrival { rank, size, identity }) => {
                    self.arrivals += 1;
                    self.arrivals_expected = self.arrivals_expected.max(size);
                    self.admit(rank, size, identity).inspect_err(|_| self.rejected.push(line))?;
                    self.ranks.insert(line, rank);
                    room.switchboard.send([line], &self.welcome(room));
                    self.update_due_at.get_or_insert(Instant::now() + UPDATE_PERIOD);
                }
                (Some(&rank), Word::Entry(entry)) => {
                    self.entries_missing -=
                        usize::from(self.entries[rank].replace(entry).is_none());
                }
                (Some(_), Word::Failed(error)) => return Err(error),
                _ => {}
            },
            Event::Closed(line, hangup) => match (self.ranks.get(&line), hangup) {
                (Some(&rank), _) => {
                    let why = format!("{} died while the ranks were meeting", self.name(rank));
                    return Err(failure(ErrorKind::PeerLost, vec![rank], why));
                }
                (None, Hangup::Refused(refusal)) if refusal != Refusal::Stranger => {
                    self.turned_away = Some(refusal)
                }
                _ => {}
            },
            Event::Opened(_) | Event::Ready(_) => {}
        }
        Ok(())
    }

    fn admit(&mut self, rank: usize, size: usize, identity: Identity) -> Result<()> {
        let (own_size, name) = (self.identities.len(), identity.name(rank));
        if size != own_size || rank >= size {
            let why = format!(
                "{name} says that the size is {size}, but {} says {own_size}. Give all ranks the same",
                self.name(0)
            );
            return Err(failure(ErrorKind::Mismatch, vec![0, rank], why));
        }
        if self.identities[rank].is_some() {
            let missing = Some(self.missing()).filter(|missing| !missing.is_empty());
            let missing = missing.map_or(String::new(), |it| {
                format!(", and none is {} so far", report::numbers(&it))
            });
            let why = format!(
                "{} and {name} have the same rank{missing}. Give each process its own",
                self.name(rank)
            );
            return Err(failure(ErrorKind::Mismatch, vec![rank], why));
        }
        self.identities[rank] = Some(identity);
        Ok(())
    }

    /// Without this, a rank that starts a moment after the failure would wait for its deadline.
    pub(super) fn tell_latecomers(&mut self, room: &mut Room, error: &Error) {
        let is_worth_it = matches!(error.kind(), ErrorKind::Mismatch | ErrorKind::PeerLost);
        let deadline = Instant::now() + LINGER;
        while is_worth_it && self.arrivals < self.arrivals_expected && Instant::now() < deadline {
            if room.is_interrupted() {
                return;
            }
            if let Some(Event::Message(line, Word::Arrival { .. })) =
                room.switchboard.next(Some(TICK))
            {
                self.arrivals += 1;
                room.switchboard.send([line], &Word::Failed(error.clone()));
            }
        }
    }

    fn welcome(&self, room: &Room) -> Word {
        Word::Welcome { identity: room.identity.clone(), missing: self.missing() }
    }

    fn missing(&self) -> Vec<usize> {
        (0..self.identities.len()).filter(|&rank| self.identities[rank].is_none()).collect()
    }

    fn awaited(&self, room: &Room) -> Awaited {
        let (missing, mut words) = room.awaiting_arrival(self.missing());
        if missing.is_empty() {
            let silent: Vec<usize> =
                (0..self.entries.len()).filter(|&rank| self.entries[rank].is_none()).collect();
            let words = format!("{} to answer", report::name_all(&silent, |rank| self.name(rank)));
            return (silent, words);
        }
        words.extend(
            self.turned_away.map(|refusal| format!(". A caller was turned away: {refusal}")),
        );
        let accept_fault = room.switchboard.accept_fault();
        words.extend(accept_fault.map(|fault| format!(". It can take no more callers: {fault}")));
        (missing, words)
    }

    fn name(&self, rank: usize) -> String {
        self.identities[rank]
            .as_ref()
            .map_or_else(|| format!("rank {rank}"), |identity| identity.name(rank))
    }
}

fn serve(room: &mut Room, listeners: Vec<Listener>) -> Result<()> {
    let served = listeners.into_iter().try_for_each(|listener| room.switchboard.serve(listener));
    served.map_err(|cause| Error::system("watch a socket", cause))
}
