//! The client's side of a load. The server's is in its `session/load.rs`.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use oarlock_base::progress::Progress;
use oarlock_base::{Error, ErrorKind, Result, errors, lock, random_id};
use oarlock_ps_proto::{
    Answer, ChunkInfo, Membership, Part, Request, ServerInfo, check_payload, connection_lost, name,
    unexpected,
};
use oarlock_table::{Header, Payload, Section, batch, hash};

use crate::call::ServerRequest;
use crate::catalog::Catalog;
use crate::core::{ATTEMPTS_MAX, Core, TICK};
use crate::membership;

/// What a load does with the servers' tables that the checkpoint lacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Others {
    /// It fails and names them, and nothing changes.
    #[default]
    Refuse,
    /// They stay as they are.
    Keep,
    /// They are deleted.
    Drop,
}

/// What is loaded.
#[derive(Clone, Copy)]
pub(crate) struct Selection<'a> {
    /// `None` for all of the checkpoint's.
    pub(crate) tables: Option<&'a [&'a str]>,
    pub(crate) others: Others,
}

/// A save, as far as it is loaded.
struct Contents {
    tables: BTreeMap<String, Header>,
    meta: Vec<u8>,
    rows_bytes: u64,
}

pub(crate) fn load(core: &Core, name: &str, selection: Selection) -> Result<Vec<u8>> {
    name::check("checkpoint", name)?;
    // Another thread's edit would wait for the load while ahead of it in a queue, and so deadlock.
    let (_edits, subject) = (core.hold_edits()?, format!("loading {name:?}"));
    let find = || Catalog::list(core, &subject)?.find(name);
    let mut attempts = 1..ATTEMPTS_MAX;
    loop {
        let mut found = Vec::new();
        let outcome = core.retry_on_disconnect(|| {
            found = find()?;
            let loaded = load_parts(core, &subject, found.clone(), selection);
            loaded.inspect_err(|_| core.tell_all(&Request::CancelLoad))
        });
        // Another client's save of this name deletes the files that were found.
        let is_replaced = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::System)
            && find().is_ok_and(|parts| parts != found);
        if !is_replaced || attempts.next().is_none() {
            return outcome;
        }
    }
}

fn load_parts(
    core: &Core,
    subject: &str,
    parts: Vec<(Part, usize)>,
    selection: Selection,
) -> Result<Vec<u8>> {
    let Contents { tables, meta, rows_bytes } = describe(core, subject, &parts, selection.tables)?;
    let server_ids = core.shared.server_ids.get().cloned().unwrap_or_default();
    let survey = |is_last| {
        // A mismatch may be what this load is to cure.
        let mismatch = match core.catch_up(subject) {
            Err(error) if error.kind() != ErrorKind::Mismatch => return Err(error),
            outcome => outcome.err(),
        };
        let infos = membership::ask(core, &Request::GetInfo)?;
        // The leader has decided more edits if its connection has broken since it was frozen.
        if is_last && !infos[0].is_frozen {
            return Err(connection_lost());
        }
        let others = if is_last && selection.others == Others::Refuse {
            Others::Keep
        } else {
            selection.others
        };
        check_others(subject, &tables, others, &infos, mismatch).map(|()| infos)
    };
    survey(false)?;
    let membership = Membership { server_ids, generation: random_id()? };
    let begin = Request::BeginLoad {
        membership,
        tables: tables.clone(),
        drops_others: selection.others == Others::Drop,
    };
    // In order, or two loads could each hold a server that the other needs.
    (0..core.servers()).try_for_each(|at| core.ask_one(subject, at, &begin).map(drop))?;
    stage_rows(core, subject, parts, &tables, rows_bytes)?;
    core.ask_all(subject, &Request::Freeze)?;
    let seq = survey(true)?.iter().map(|it| it.seq).max().unwrap_or(0);
    let installed = ask_with_progress(core, subject, core.to_all(&Request::Install { seq }));
    core.shared.may_be_inconsistent.store(installed.is_err(), Relaxed);
    installed.map(|()| meta)
}

/// `mismatch` says why the servers don't agree, if they don't.
fn check_others(
    subject: &str,
    loaded: &BTreeMap<String, Header>,
    others: Others,
    infos: &[ServerInfo],
    mismatch: Option<Error>,
) -> Result<()> {
    let mut names = Vec::from_iter(
        infos.iter().flat_map(|it| &it.tables).filter(|it| !loaded.contains_key(*it)),
    );
    names.sort_unstable();
    names.dedup();
    let is_whole = mismatch.is_none()
        && infos.iter().all(|info| {
            info.membership.server_ids == infos[0].membership.server_ids
                && names.iter().all(|name| info.tables.binary_search(name).is_ok())
        });
    match others {
        Others::Refuse if !names.is_empty() => Err(Error::argument(format!(
            "{subject} failed: it lacks the servers' tables {names:?}, and nothing was changed. Pass \
             others=\"keep\" or others=\"drop\", or in Rust use `load_with`"
        ))),
        Others::Keep if !names.is_empty() && !is_whole => Err(errors::mismatch(format!(
            "{subject} failed: the tables {names:?} can't be kept, since these servers don't hold \
             all of their rows. Load with others=\"drop\", or list the servers that made them"
        ))),
        _ => Ok(()),
    }
}

fn describe(
    core: &Core,
    subject: &str,
    parts: &[(Part, usize)],
    wanted: Option<&[&str]>,
) -> Result<Contents> {
    let (mut tables, mut meta, mut rows_bytes) = (BTreeMap::<String, Header>::new(), None, 0_u64);
    let is_wanted = |table: &str| wanted.is_none_or(|it| it.contains(&table));
    for (part, server) in parts {
        let request = Request::Describe { part: part.clone() };
        let (answer, payload) = core.ask_one(subject, *server, &request)?;
        let Answer::Contents(contents) = answer else { return Err(unexpected()) };
        if part.index == 0 {
            meta = payload.parts()[0].get(..contents.meta_bytes).map(<[u8]>::to_vec);
        }
        for (table, share) in contents.tables {
            share.header.check()?;
            let (dim, state_width) = share.header.widths(Section::Rows);
            let bytes = share.rows.saturating_mul(16 + 4 * (dim + state_width) as u64);
            rows_bytes = rows_bytes.saturating_add(if is_wanted(&table) { bytes } else { 0 });
            // In 0.1.0, a client that died during a push left some servers a step behind.
            let header = tables.entry(table).or_insert_with(|| share.header.clone());
            header.steps = header.steps.max(share.header.steps);
        }
    }
    if let Some(missing) = wanted.unwrap_or_default().iter().find(|it| !tables.contains_key(**it)) {
        let unknown = name::unknown("table", missing, tables.keys());
        return Err(errors::reworded(
            &unknown,
            format!("{subject} failed: in that checkpoint, {unknown}"),
        ));
    }
    tables.retain(|table, _| is_wanted(table));
    Ok(Contents { tables, meta: meta.ok_or_else(unexpected)?, rows_bytes })
}

/// Has the servers read all parts, and forwards the rows that belong to other servers.
fn stage_rows(
    core: &Core,
    subject: &str,
    mut parts: Vec<(Part, usize)>,
    tables: &BTreeMap<String, Header>,
    total_bytes: u64,
) -> Result<()> {
    let (mut progress, mut done_bytes) = (Progress::new(format!("{subject}, checking")), 0_u64);
    while !parts.is_empty() {
        let first_of = |server| parts.iter().find(|(_, holder)| *holder == server).cloned();
        let round = Vec::from_iter((0..core.servers()).filter_map(first_of));
        let request = |(part, server): &(Part, usize)| {
            let request = Request::ReadChunk { part: part.clone() };
            ServerRequest::new(*server, &request, Payload::default())
        };
        let mut deliveries = Vec::new();
        let responses = core.ask(subject, round.iter().map(request).collect())?;
        for (read, (answer, chunk)) in round.iter().zip(responses) {
            let Answer::ChunkInfo(info) = answer else { return Err(unexpected()) };
            let Some(ChunkInfo { table, section, bytes }) = info else {
                parts.retain(|part| part != read);
                continue;
            };
            let (dim, state_width) = tables.get(&table).ok_or_else(unexpected)?.widths(section);
            check_payload(&chunk, (2, dim + state_width))?;
            let (request, servers) = (Request::StageChunk { table, section }, core.servers());
            let owner = |key| hash::server_of(key, servers);
            for (server, share) in (0..).zip(batch::split_chunk(chunk, dim, servers, owner)) {
                if !share.words.is_empty() {
                    deliveries.push(ServerRequest::new(server, &request, share));
                }
            }
            done_bytes = done_bytes.saturating_add(bytes);
        }
        core.ask(subject, deliveries)?;
        progress.show(done_bytes.min(total_bytes), total_bytes);
        core.sleep(Duration::ZERO)?;
    }
    Ok(())
}

fn ask_with_progress(core: &Core, subject: &str, requests: Vec<ServerRequest>) -> Result<()> {
    let call = core.submit(core.shared.new_call(subject.into(), requests))?;
    let mut progress = Progress::new(subject.into());
    core.poll_until(|| {
        let (mut done_bytes, mut total_bytes) = (0_u64, 0_u64);
        for (done, total) in call.requests.iter().map(|request| *lock(&request.progress)) {
            done_bytes = done_bytes.saturating_add(done);
            total_bytes = total_bytes.saturating_add(total);
        }
        progress.show(done_bytes, total_bytes);
        call.wait(TICK)
    })?;
    call.take_answers().map(drop)
}
