//! Joining a job.
//!
//! The ranks hold a *meeting* at rank 0, with three rounds in which each hears from all:
//! 1. They show their cards. The lowest rank on each network then posts its shared memory to the
//!    others there, and whoever gets it is on that rank's host.
//! 2. They report to whom they posted, and where they listen.
//! 3. They say that their control lines are up. From then on, those watch for deaths.

mod card;
mod guest;
mod hub;
mod meeting;
mod network;
mod venue;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use oarlock_link::{Credentials, Host};
use oarlock_sys::{Mailbox, SharedFile, machine};
use serde::{Deserialize, Serialize};

use crate::builder::InterruptCheck;
use crate::control::{Control, Network, News};
use crate::job::{Conduct, Job, Links, Member};
use crate::settings::Settings;
use crate::{Builder, Error, ErrorKind, Result, Transport, report};
use card::Card;
use meeting::Meeting;

/// Descriptors to allow beyond two for each rank: both ends may dial a link at once.
const SPARE_DESCRIPTORS: usize = 128;

/// A rank's entry in the second round.
#[derive(Serialize, Deserialize)]
struct Report {
    /// The ranks that were given this one's shared memory.
    guests: Vec<usize>,
    addresses: Vec<SocketAddr>,
}

/// Returns the job, and the timeout for its calls.
pub(crate) fn join(builder: Builder) -> Result<(Arc<Job>, Duration)> {
    let settings = Settings::resolve(&builder)?;
    network::check_iface(&settings)?;
    let card =
        Card::new(&settings).map_err(|cause| Error::system("make a random number", cause))?;
    let Builder { store, interrupt_check, .. } = builder;
    let job = if settings.size == 1 {
        let members = vec![Member { identity: card.identity, host: 0, seat: 0 }];
        let links = Arc::new(Links::new(open_host(create_file()?, 0, 1)?, 1));
        let conduct =
            Conduct { is_crowded: false, is_reproducible: settings.reproducible, interrupt_check };
        Job::new(0, members, links, Control::alone(), conduct)
    } else {
        machine::allow_descriptors(2 * settings.size + SPARE_DESCRIPTORS);
        let mut meeting =
            Meeting::new(&settings, store.as_deref(), interrupt_check.clone(), &card)?;
        let job = meet(&mut meeting, &settings, &card, interrupt_check);
        meeting.adjourn(job.as_ref().err());
        job?
    };
    Ok((Arc::new(job), settings.timeout))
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
    let (listeners, addresses) =
        network::listen_for_peers(settings, is_local, &meeting.own_addresses())?;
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
    let links = Arc::new(Links::new(open_host(file, seat, seats)?, settings.size));
    let usable = |(other, report): (&Card, &Report)| {
        network::usable(&report.addresses, other.is_beside(card), &reports[rank].addresses)
    };
    let addresses = cards.iter().zip(&reports).map(usable).collect();
    let network =
        Network { credentials: Credentials::new(&cards[0].nonce, &session), listeners, addresses };
    let control = Control::start(rank, network, &links);
    let control = control.map_err(|cause| Error::system("start the control thread", cause))?;

    if let Err(error) = await_lines(meeting, &control, &members) {
        control.announce(News::Gone);
        control.stop();
        return Err(error);
    }
    control.settle();
    let is_crowded = card::is_crowded(card, &cards);
    let conduct = Conduct { is_crowded, is_reproducible: settings.reproducible, interrupt_check };
    Ok(Job::new(rank, members, links, control, conduct))
}

fn await_lines(meeting: &mut Meeting, control: &Control, members: &[Member]) -> Result<()> {
    while let Some((peer, outcomes)) = control.unreached().into_iter().min() {
        meeting.pass_time(|| {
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
        for (seat, &guest) in (1..).zip(report.guests.iter().filter(|&&guest| guest < cards.len()))
        {
            (members[guest].host, members[guest].seat) = (host, seat);
        }
    }
    let apart: Vec<usize> = (0..members.len()).filter(|&rank| members[rank].host != 0).collect();
    if transport == Transport::Shm && !apart.is_empty() {
        let name = |rank: usize| members[rank].identity.name(rank);
        let why = format!(
            "joining failed: the transport is shm, but {} can't share memory with {}. Run all ranks on \
             one host, in one network namespace, or use the transport auto",
            report::name_all(&apart, name),
            name(0)
        );
        return Err(Error::new(ErrorKind::LinkFailed, apart, why));
    }
    Ok(members)
}

fn create_file() -> Result<SharedFile> {
    SharedFile::create().map_err(|cause| Error::system("create shared memory", cause))
}

fn open_host(file: SharedFile, seat: usize, seats: usize) -> Result<Host> {
    Host::new(file, seat, seats).map_err(|cause| Error::system("map shared memory", cause))
}
