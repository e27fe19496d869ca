//! Joining a job.
//!
//! The ranks hold a *meeting* at rank 0, with three rounds in which each hears from all:
//! 1. They show their cards. The lowest rank on each network then posts its shared memory to the
//!    others there, and whoever gets it is on that rank's host.
//! 2. They report to whom they posted, and where they listen.
//! 3. They say that their control lines are up. From then on, those watch for deaths.

mod card;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod meeting;
pub(crate) mod network;
mod tenancy;
mod venue;

use std::collections::HashMap;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use oarlock_control::{Address, Contact, Pace, words};
use oarlock_link::{Credentials, Host};
use oarlock_sys::{Mailbox, SharedFile, machine};
use serde::{Deserialize, Serialize};

use crate::builder::InterruptCheck;
use crate::control::{Control, Network};
use crate::job::{Conduct, Eras, Job, Member};
use crate::settings::Settings;
use crate::{Builder, Error, ErrorKind, Result, Transport, log};
use card::Card;
use meeting::Meeting;

/// Descriptors to allow beyond two for each rank: both ends may dial a link at once.
const SPARE_DESCRIPTORS: usize = 128;

/// A rank's entry in the second round.
#[derive(Serialize, Deserialize)]
struct Report {
    /// The ranks that were given this one's shared memory.
    guests: Vec<usize>,
    addresses: Vec<Address>,
}

pub(crate) fn join(builder: Builder, settings: &Settings) -> Result<Arc<Job>> {
    network::check_iface(settings)?;
    let card = Card::new(settings).map_err(|cause| Error::system("make a random number", cause))?;
    let Builder { store, interrupt_check, .. } = builder;
    let job = if settings.size == 1 {
        let members = vec![Member { identity: card.identity, host: 0, seat: 0 }];
        let eras = Arc::new(Eras::new(open_host(create_file()?, 0, 1)?, 0, &members));
        Job::new(0, members, eras, Control::default(), conduct(settings, false, interrupt_check))
    } else {
        machine::allow_descriptors(2 * settings.size + SPARE_DESCRIPTORS);
        let mut meeting = Meeting::new(settings, store.as_deref(), interrupt_check.clone(), &card)?;
        let job = meet(&mut meeting, settings, &card, interrupt_check);
        meeting.adjourn(job.as_ref().err());
        job?
    };
    Ok(Arc::new(job))
}

fn meet(
    meeting: &mut Meeting,
    settings: &Settings,
    card: &Card,
    interrupt_check: Option<InterruptCheck>,
) -> Result<Job> {
    let rank = settings.rank;
    // Without a mailbox no memory can be posted here, which makes this rank a host of its own.
    let mailbox = Mailbox::open(&card.mailbox()).ok();
    let cards: Vec<Card> = meeting.share(card)?;
    let doors = meeting.close_doors();
    card::check_agreement(&cards)?;
    let session = [meeting.secret().as_bytes(), &cards[0].nonce].concat();
    let token = blake3::derive_key("oarlock mailbox 1", &session);

    let own_file = create_file()?;
    let is_leader = !cards[..rank].iter().any(|other| other.is_beside(card));
    let may_post = |other: &usize| {
        is_leader && settings.transport != Transport::Tcp && cards[*other].is_beside(card)
    };
    let post = |other: &usize| Mailbox::post(&cards[*other].mailbox(), &token, &own_file).is_ok();
    let guests = (rank + 1..settings.size).filter(may_post).filter(post).collect();
    let is_local = cards.iter().all(|other| other.is_beside(card));
    let (mut listeners, addresses) =
        network::listen_for_peers(settings, is_local, &meeting.own_addresses())?;
    if !is_local && rank == 0 && meeting.secret().is_empty() {
        warn_of_open_door();
    }
    let addresses = network::describe(&addresses);
    let reports: Vec<Report> = meeting.share(&Report { guests, addresses })?;

    let members = seat(&cards, &reports, settings.transport)?;
    let Member { host, seat, .. } = members[rank];
    let file = match mailbox.filter(|_| host != rank) {
        Some(mailbox) => mailbox
            .collect(&token)
            .map_err(|cause| Error::system("receive shared memory", cause))?,
        None => own_file,
    };
    let seats = members.iter().filter(|member| member.host == host).count();
    let eras = Arc::new(Eras::new(open_host(file, seat, seats)?, rank, &members));
    let credentials = Credentials::new(&cards[0].nonce, &session);
    let (job_id, pace) = (credentials.job(), Pace::new(settings.peer_timeout));
    // With the job's own credentials, the meeting's listener turns a second job's ranks away.
    listeners.extend(doors);
    let network =
        Network { credentials, listeners, contacts: contacts(rank, &cards, &reports), pace };
    let control = Control::start(rank, network, &eras);
    let control = control.map_err(|cause| Error::system("start the control thread", cause))?;
    if let Some(address) = &settings.address {
        tenancy::record(job_id, address.port, control.downgrade());
    }

    if let Err(error) = await_lines(meeting, &control, &members) {
        control.leave();
        control.stop();
        return Err(error);
    }
    control.begin_watching();
    let conduct = conduct(settings, card::is_crowded(card, &cards), interrupt_check);
    Ok(Job::new(rank, members, eras, control, conduct))
}

fn conduct(
    settings: &Settings,
    is_crowded: bool,
    interrupt_check: Option<InterruptCheck>,
) -> Conduct {
    let (pace, is_reproducible) = (Pace::new(settings.peer_timeout), settings.reproducible);
    Conduct { is_crowded, pace, is_reproducible, interrupt_check }
}

/// Rank 0 says it for the whole job.
fn warn_of_open_door() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        log::warn(
            "this job listens beyond loopback with no secret, so any program that reaches it while \
             the ranks meet can join it. Give all ranks the same OARLOCK_SECRET",
        )
    });
}

fn contacts(rank: usize, cards: &[Card], reports: &[Report]) -> Vec<Contact> {
    let mut hosts = HashMap::new();
    let contact = |(member, (card, report)): (usize, (&Card, &Report))| {
        let (theirs, ours) = (&report.addresses, &reports[rank].addresses);
        let addresses = network::usable(theirs, card.is_beside(&cards[rank]), ours);
        Contact { addresses, host: *hosts.entry(card.place.clone()).or_insert(member) }
    };
    cards.iter().zip(reports).enumerate().map(contact).collect()
}

fn await_lines(meeting: &mut Meeting, control: &Control, members: &[Member]) -> Result<()> {
    let began_at = Instant::now();
    while let Some((peer, outcomes)) = control.unreached() {
        let pause =
            (began_at.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(50));
        meeting.pass_time(pause, || {
            let name = members[peer].identity.name(peer);
            (vec![peer], format!("a connection to {name} ({outcomes}). Check the firewall, OARLOCK_IFACE and OARLOCK_PORTS"))
        })?;
    }
    meeting.share(&()).map(drop)
}

/// Gives each rank its host and its seat there.
fn seat(cards: &[Card], reports: &[Report], transport: Transport) -> Result<Vec<Member>> {
    let alone =
        |(host, card): (usize, &Card)| Member { identity: card.identity.clone(), host, seat: 0 };
    let mut members: Vec<Member> = cards.iter().enumerate().map(alone).collect();
    for (host, report) in reports.iter().enumerate() {
        for (seat, &guest) in (1..).zip(&report.guests) {
            // Seats index shared memory, so none may be given twice or left empty.
            let is_free = |rank: usize| members.get(rank).is_some_and(|it| it.host == rank);
            if guest <= host || !is_free(host) || !is_free(guest) {
                return Err(meeting::nonsense());
            }
            (members[guest].host, members[guest].seat) = (host, seat);
        }
    }
    let apart: Vec<usize> = (0..members.len()).filter(|&rank| members[rank].host != 0).collect();
    if transport == Transport::Shm && !apart.is_empty() {
        let name = |rank: usize| members[rank].identity.name(rank);
        let why = format!(
            "the transport is shm, but {} can't share memory with {}. Run all ranks on \
             one host, in one network namespace, or use the transport auto",
            words::name_all(&apart, name),
            name(0)
        );
        return Err(Error::joining(ErrorKind::LinkFailed, apart, why));
    }
    Ok(members)
}

fn create_file() -> Result<SharedFile> {
    SharedFile::create().map_err(|cause| Error::system("create shared memory", cause))
}

fn open_host(file: SharedFile, seat: usize, seats: usize) -> Result<Host> {
    Host::new(file, seat, seats).map_err(|cause| Error::system("map shared memory", cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_that_would_leave_a_seat_empty_or_shared_are_refused() {
        let settings = Settings::resolve(&Builder::default().rank(0).size(1)).unwrap();
        let cards = [(); 3].map(|()| Card::new(&settings).unwrap());
        let is_seated = |guests: [&[usize]; 3]| {
            let reports = guests.map(|it| Report { guests: it.into(), addresses: Vec::new() });
            seat(&cards, &reports, Transport::Auto).is_ok()
        };
        assert!(is_seated([&[1, 2], &[], &[]]) && is_seated([&[], &[2], &[]]));
        assert!(!is_seated([&[0], &[], &[]]));
        assert!(!is_seated([&[3], &[], &[]]));
        assert!(!is_seated([&[1, 1], &[], &[]]));
        assert!(!is_seated([&[2], &[2], &[]]));
        assert!(!is_seated([&[1], &[2], &[]]));
    }
}
