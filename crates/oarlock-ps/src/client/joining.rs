//! Making sure that a client lists the servers over which the tables are spread, in their order.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::checkpoints::Shelves;
use super::core::{Core, TICK, unexpected};
use crate::protocol::{Answer, Request, Standing};
use crate::{Error, Result, error, lock};

const SUBJECT: &str = "connecting";

/// How long a discord may be due to a load that is just ending, or a client that has just died.
const DISCORD_GRACE: Duration = Duration::from_millis(300);

pub(super) fn join(core: &Core) -> Result<()> {
    let mut standings = ask(core, &Request::Survey)?;
    let roster = Vec::from_iter(standings.iter().map(|standing| standing.store));
    let began_at = Instant::now();
    let discord = loop {
        let is_free = |it: &Standing| !it.has_tables && it.user.is_none();
        let enlists = standings.iter().all(|it| it.membership.roster == roster || is_free(it))
            && (standings.iter().all(|it| !it.has_tables)
                || !standings.iter().any(is_foreign(&roster)));
        standings = ask(core, &Request::Join { roster: roster.clone(), enlists })?;
        match discord(core, &roster, &standings) {
            Some(_) if began_at.elapsed() < DISCORD_GRACE => core.sleep(TICK)?,
            discord => break discord,
        }
    };
    if let Some(discord) = discord {
        let is_in_use =
            standings.iter().filter(|it| is_foreign(&roster)(it)).any(|it| it.user.is_some());
        if is_in_use || Shelves::list(core, SUBJECT)?.whole().is_empty() {
            return Err(discord);
        }
        *lock(&core.shared.discord) = Some(discord);
    }
    core.shared.era.store(standings[0].membership.era, Relaxed);
    core.shared.roster.get_or_init(|| roster.clone());
    // A lane that has connected again meanwhile has not told its server the roster.
    ask(core, &Request::Join { roster, enlists: false }).map(drop)
}

pub(super) fn is_in_accord(core: &Core) -> Result<bool> {
    let roster = core.shared.roster.get().ok_or_else(unexpected)?;
    Ok(discord(core, roster, &ask(core, &Request::Survey)?).is_none())
}

fn is_foreign(roster: &[u64]) -> impl Fn(&Standing) -> bool {
    move |standing| !standing.membership.roster.is_empty() && standing.membership.roster != roster
}

fn ask(core: &Core, request: &Request) -> Result<Vec<Standing>> {
    let standing =
        |answer| if let Answer::Standing(it) = answer { Ok(it) } else { Err(unexpected()) };
    core.ask_all(SUBJECT, request)?.into_iter().map(standing).collect()
}

fn discord(core: &Core, roster: &[u64], standings: &[Standing]) -> Option<Error> {
    let addresses = &core.shared.addresses;
    let witness = standings
        .iter()
        .position(|it| is_foreign(roster)(it) && (it.has_tables || it.user.is_some()));
    let Some(witness) =
        witness.or_else(|| standings.iter().position(|it| it.membership.roster != roster))
    else {
        let era = |at: usize| standings[at].membership.era;
        let other = (0..standings.len()).find(|&at| era(at) != era(0))?;
        return Some(error::mismatch(format!(
            "a load was cut short, and only one of the servers {} and {} has its tables. Load a \
             checkpoint again",
            addresses[0], addresses[other]
        )));
    };
    let Standing { membership, user, .. } = &standings[witness];
    let (theirs, witness) = (&membership.roster, &addresses[witness]);
    let why = match (0..roster.len()).find(|&at| theirs.get(at) != Some(&roster[at])) {
        Some(at) if theirs.len() == roster.len() => {
            match theirs.iter().position(|it| *it == roster[at]) {
                Some(place) => format!(
                    "this list has {} in place {at}, but it belongs in place {place}",
                    addresses[at]
                ),
                None => format!(
                    "{} is not one of the servers with which {witness} shares its tables: it has been \
                 replaced by an empty one, or has the wrong --dir",
                    addresses[at]
                ),
            }
        }
        _ => format!("this list has {}, but {witness} is one of {}", roster.len(), theirs.len()),
    };
    let user =
        user.as_ref().map(|it| format!(" Another client ({it}) is connected with that list."));
    Some(error::mismatch(format!(
        "the list of servers differs from the one that the tables are spread over: {why}.{} Give \
         all clients the same list, in the same order. To change it, load a checkpoint with the \
         new list while no client uses the old one",
        user.unwrap_or_default()
    )))
}
