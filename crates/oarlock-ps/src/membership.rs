//! Making sure that a client lists the servers over which the tables are spread, in their order.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use oarlock_base::{Error, ErrorKind, Result, errors};
use oarlock_ps_proto::{Answer, Request, ServerInfo, unexpected};

use crate::catalog::Catalog;
use crate::core::{Core, TICK};
use crate::shared::Shared;

const SUBJECT: &str = "connecting";

/// How long a conflict is tolerated. A load may be restarting, or a client may have just died.
const CONFLICT_GRACE: Duration = Duration::from_millis(300);

/// How the servers disagree, and how a load would cure that.
struct Conflict {
    what: String,
    cure: &'static str,
}

impl Conflict {
    fn error(self) -> Error {
        errors::mismatch(format!("{}. {}", self.what, self.cure))
    }

    fn error_without_checkpoint(self, gap: Option<String>) -> Error {
        errors::mismatch(match gap {
            Some(gap) => format!(
                "{}. Nothing can be loaded, since {gap}. Copy that to any server's checkpoints, or \
                 start all servers empty. With --checkpoints, saves outlive a server's folder",
                self.what
            ),
            None => format!(
                "{}. The servers have no checkpoint to load: give them one, or start them all empty",
                self.what
            ),
        })
    }
}

pub(crate) fn join(core: &Core) -> Result<()> {
    let ids_of = |infos: &[ServerInfo]| Vec::from_iter(infos.iter().map(|it| it.server_id));
    let (mut infos, mut should_wait) = (ask(core, &Request::GetInfo)?, conflict_timer(core));
    let (ids, conflict) = loop {
        let ids = ids_of(&infos);
        let may_assign = infos.iter().all(|it| it.membership.server_ids == ids || it.is_free())
            && (infos.iter().all(|it| it.tables.is_empty()) || !infos.iter().any(is_foreign(&ids)));
        // Servers that join others go on from where those are.
        let seq = infos.iter().find(|it| it.membership.server_ids == ids).map_or(0, |it| it.seq);
        infos = ask(
            core,
            &Request::Join { server_ids: ids.clone(), assign: may_assign.then_some(seq) },
        )?;
        match conflict(core, &ids, &infos) {
            // A server has come back empty while another was awaited.
            _ if ids_of(&infos) != ids => {}
            Some(_) if should_wait(&infos) => core.sleep(TICK)?,
            conflict => break (ids, conflict),
        }
    };
    if let Some(conflict) = conflict {
        let is_in_use = infos.iter().filter(|it| is_foreign(&ids)(it)).any(|it| it.user.is_some());
        if is_in_use {
            return Err(conflict.error());
        }
        let catalog = Catalog::list(core, SUBJECT)?;
        if catalog.whole().is_empty() {
            return Err(conflict.error_without_checkpoint(catalog.last_gap()));
        }
        core.shared.may_be_inconsistent.store(true, Relaxed);
    }
    core.shared.server_ids.get_or_init(|| ids.clone());
    // A connection that was made again meanwhile has not told its server the list.
    ask(core, &Request::Join { server_ids: ids, assign: None }).map(drop)
}

/// Completes what other clients have left half done, and waits out a recovery from a power loss. A
/// mismatch is left for later calls, since a load may cure it.
pub(crate) fn catch_up(core: &Core) -> Result<()> {
    match core.catch_up(SUBJECT) {
        Err(error) if error.kind() == ErrorKind::Mismatch && core.shared.fault().is_none() => {
            core.shared.may_be_inconsistent.store(true, Relaxed);
            Ok(())
        }
        outcome => outcome,
    }
}

/// Begins again if a load has come between the steps of the `attempt`.
pub(crate) fn retry_after_load<T>(
    core: &Core,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    loop {
        let generation = check_consistency(core)?;
        match attempt() {
            Err(error)
                if matches!(error.kind(), ErrorKind::Mismatch | ErrorKind::Aborted)
                    && check_consistency(core).is_ok_and(|now| now != generation) => {}
            outcome => return outcome,
        }
    }
}

/// Waits for a load that has reached only some servers, and fails if their tables are inconsistent.
/// Returns the load generation of all.
pub(crate) fn check_consistency(core: &Core) -> Result<u64> {
    core.check_process()?;
    let Shared { generations, may_be_inconsistent, .. } = &**core.shared;
    loop {
        let generation = generations[0].load(Relaxed);
        if !may_be_inconsistent.load(Relaxed)
            && generations.iter().all(|it| it.load(Relaxed) == generation)
        {
            return Ok(generation);
        }
        confirm(core)?;
        core.catch_up(SUBJECT)?;
        may_be_inconsistent.store(false, Relaxed);
    }
}

/// Fails if the servers are inconsistent, and no load under way is about to cure that.
fn confirm(core: &Core) -> Result<()> {
    let (ids, mut should_wait) =
        (core.shared.server_ids.get().ok_or_else(unexpected)?, conflict_timer(core));
    loop {
        let infos = ask(core, &Request::GetInfo)?;
        match conflict(core, ids, &infos) {
            Some(_) if should_wait(&infos) => core.sleep(TICK)?,
            conflict => return conflict.map_or(Ok(()), |it| Err(it.error())),
        }
    }
}

/// A test of whether to go on waiting for a conflict between the servers to end.
fn conflict_timer(core: &Core) -> impl FnMut(&[ServerInfo]) -> bool {
    // Since when the conflict has been seen with no load under way.
    let (began_at, mut unexplained_since) = (Instant::now(), None);
    move |infos| {
        if infos.iter().any(|it| it.is_loading) {
            unexplained_since = None;
            return began_at.elapsed() < core.shared.settings.timeout;
        }
        unexplained_since.get_or_insert_with(Instant::now).elapsed() < CONFLICT_GRACE
    }
}

fn is_foreign(ids: &[u64]) -> impl Fn(&ServerInfo) -> bool {
    move |info| !info.membership.server_ids.is_empty() && info.membership.server_ids != ids
}

pub(crate) fn ask(core: &Core, request: &Request) -> Result<Vec<ServerInfo>> {
    let info =
        |answer| if let Answer::ServerInfo(it) = answer { Ok(it) } else { Err(unexpected()) };
    core.ask_all(SUBJECT, request)?.into_iter().map(info).collect()
}

fn conflict(core: &Core, ids: &[u64], infos: &[ServerInfo]) -> Option<Conflict> {
    let addresses = &core.shared.addresses;
    let reference = infos
        .iter()
        .position(|it| is_foreign(ids)(it) && (!it.tables.is_empty() || it.user.is_some()));
    let Some(reference) =
        reference.or_else(|| infos.iter().position(|it| it.membership.server_ids != ids))
    else {
        let generation = |at: usize| infos[at].membership.generation;
        let other = (0..infos.len()).find(|&at| generation(at) != generation(0))?;
        let what = format!(
            "a load was cut short, and only one of the servers {} and {} has its tables",
            addresses[0], addresses[other]
        );
        return Some(Conflict { what, cure: "Load a checkpoint again" });
    };
    let ServerInfo { membership, user, .. } = &infos[reference];
    let (theirs, reference) = (&membership.server_ids, &addresses[reference]);
    let why = match (0..ids.len()).find(|&at| theirs.get(at) != Some(&ids[at])) {
        Some(at) if theirs.len() == ids.len() => {
            match theirs.iter().position(|it| *it == ids[at]) {
                Some(place) => format!(
                    "this list has {} in place {at}, but it belongs in place {place}",
                    addresses[at]
                ),
                None => format!(
                    "{} is not one of the servers with which {reference} shares its tables: it has \
                     been replaced by an empty one, or has the wrong --dir",
                    addresses[at]
                ),
            }
        }
        _ => {
            format!("this list has {}, but {reference} is one of {}", ids.len(), theirs.len())
        }
    };
    let user =
        user.as_ref().map(|it| format!(" Another client ({it}) is connected with that list."));
    let what = format!(
        "the list of servers differs from the one that the tables are spread over: {why}.{} Give \
         all clients the same list, in the same order",
        user.unwrap_or_default()
    );
    let cure = "To change it, load a checkpoint with the new list while no client uses the old one";
    Some(Conflict { what, cure })
}
