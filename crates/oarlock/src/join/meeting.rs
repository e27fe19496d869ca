//! Rounds in which every rank hears from every other, by way of rank 0.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use oarlock_link::{Event, LineId, Switchboard};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::card::Card;
use super::guest::Guest;
use super::hub::Hub;
use super::venue::Venue;
use crate::builder::InterruptCheck;
use crate::report::{self, Identity};
use crate::settings::Settings;
use crate::{Error, ErrorKind, Result, Store, log};

/// When a wait first says what it is for, and how often after that.
const FIRST_NOTICE: Duration = Duration::from_secs(2);
const NOTICE_PERIOD: Duration = Duration::from_secs(30);

/// How long the last words may take to be delivered.
const FLUSH_LIMIT: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Word {
    /// A guest's first.
    Arrival {
        rank: usize,
        size: usize,
        identity: Identity,
    },
    /// Rank 0's answer, and its updates: the ranks that have not arrived.
    Welcome {
        identity: Identity,
        missing: Vec<usize>,
    },
    Entry(Vec<u8>),
    Entries(Vec<Vec<u8>>),
    Failed(Error),
}

/// The ranks that are being waited for, and words that follow "waiting for".
pub(super) type Awaited = (Vec<usize>, String);

pub(super) struct Meeting<'a> {
    room: Room<'a>,
    role: Role,
}

enum Role {
    Hub(Hub),
    Guest(Guest),
}

/// What both roles use.
pub(super) struct Room<'a> {
    pub(super) settings: &'a Settings,
    pub(super) identity: &'a Identity,
    pub(super) venue: Venue<'a>,
    pub(super) switchboard: Switchboard<Word>,
    interrupt_check: Option<InterruptCheck>,
    began_at: Instant,
    next_notice: Duration,
}

impl<'a> Meeting<'a> {
    pub(super) fn new(
        settings: &'a Settings,
        store: Option<&'a dyn Store>,
        interrupt_check: Option<InterruptCheck>,
        card: &'a Card,
    ) -> Result<Meeting<'a>> {
        let venue = Venue::new(settings, store, card);
        let switchboard = Switchboard::new(venue.credentials());
        let switchboard = switchboard.map_err(|cause| Error::system("watch sockets", cause))?;
        let (identity, began_at) = (&card.identity, Instant::now());
        let mut room = Room {
            settings,
            identity,
            venue,
            switchboard,
            interrupt_check,
            began_at,
            next_notice: FIRST_NOTICE,
        };
        let role = match settings.rank {
            0 => Role::Hub(Hub::open(&mut room)?),
            _ => Role::Guest(Guest::default()),
        };
        Ok(Meeting { room, role })
    }

    /// Holds a round, and returns all ranks' entries.
    pub(super) fn share<T: Serialize + DeserializeOwned>(&mut self, entry: &T) -> Result<Vec<T>> {
        let entry = postcard::to_stdvec(entry).expect("an entry is plain data");
        let entries = match &mut self.role {
            Role::Hub(hub) => hub.share(&mut self.room, entry)?,
            Role::Guest(guest) => guest.share(&mut self.room, entry)?,
        };
        let parsed: Option<Vec<T>> =
            entries.iter().map(|bytes| postcard::from_bytes(bytes).ok()).collect();
        parsed.filter(|all| all.len() == self.room.settings.size).ok_or_else(|| {
            failure(
                ErrorKind::Mismatch,
                Vec::new(),
                "a rank sent nonsense: install one release on all hosts",
            )
        })
    }

    /// Waits a moment for something else, and notices if the meeting fails meanwhile.
    pub(super) fn pass_time(&mut self, awaited: impl FnOnce() -> Awaited) -> Result<()> {
        let Some(event) = self.room.next(Duration::from_millis(1), |_| awaited())? else {
            return Ok(());
        };
        match &mut self.role {
            Role::Hub(hub) => hub.handle(&mut self.room, event),
            Role::Guest(guest) => guest.handle(event).map(drop),
        }
    }

    pub(super) fn secret(&self) -> &str {
        self.room.venue.secret()
    }

    /// The addresses of this rank's ends of its lines.
    pub(super) fn own_addresses(&self) -> Vec<IpAddr> {
        let ends = self.lines().into_iter().filter_map(|line| self.room.switchboard.ends(line));
        ends.map(|(own, _)| own.ip()).collect()
    }

    /// Ends the meeting, and tells the others if that is because of an error.
    pub(super) fn adjourn(mut self, error: Option<&Error>) {
        if let Some(error) = error {
            self.room.switchboard.send(self.lines(), &Word::Failed(error.clone()));
            if let Role::Hub(hub) = &mut self.role {
                hub.tell_latecomers(&mut self.room, error);
            }
        }
        let deadline = Instant::now() + FLUSH_LIMIT;
        let must_deliver = error.is_some() || matches!(self.role, Role::Hub(_));
        while must_deliver && !self.room.switchboard.is_flushed() && Instant::now() < deadline {
            self.room.switchboard.next(Some(Duration::from_millis(1)));
        }
    }

    fn lines(&self) -> Vec<LineId> {
        match &self.role {
            Role::Hub(hub) => hub.lines(),
            Role::Guest(guest) => guest.line().into_iter().collect(),
        }
    }
}

impl Room<'_> {
    /// Waits up to `limit` for an event, and minds the deadline, Ctrl-C and the user's patience.
    pub(super) fn next(
        &mut self,
        limit: Duration,
        awaited: impl FnOnce(&Room) -> Awaited,
    ) -> Result<Option<Event<Word>>> {
        let (rank, timeout, waited) =
            (self.settings.rank, self.settings.timeout, self.began_at.elapsed());
        if self.is_interrupted() {
            let why = format!("{} was interrupted", self.identity.name(rank));
            return Err(failure(ErrorKind::Aborted, vec![rank], why));
        }
        if waited >= timeout {
            let (ranks, awaited) = awaited(self);
            let why = format!("rank {rank} waited {} for {awaited}", report::seconds(timeout));
            return Err(failure(ErrorKind::Timeout, ranks, why));
        }
        if waited >= self.next_notice {
            self.next_notice = waited + NOTICE_PERIOD;
            log::warn(format_args!("rank {rank} is waiting for {}", awaited(self).1));
        }
        Ok(self.switchboard.next(Some(limit.min(timeout - waited))))
    }

    pub(super) fn is_interrupted(&self) -> bool {
        self.interrupt_check.as_ref().is_some_and(|check| check())
    }

    pub(super) fn awaiting_arrival(&self, missing: Vec<usize>) -> Awaited {
        let (ranks, venue, size) =
            (report::numbers(&missing), self.venue.describe(), self.settings.size);
        (missing, format!("{ranks} of {size} to join {venue}"))
    }
}

pub(super) fn failure(kind: ErrorKind, ranks: Vec<usize>, why: impl std::fmt::Display) -> Error {
    Error::new(kind, ranks, format!("joining failed: {why}"))
}
