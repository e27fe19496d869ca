//! The client's side of a save.
//!
//! A save is an edit, so it has one place in the order of all. Each server takes a snapshot there, and
//! writes its part in the background.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use oarlock_base::progress::Progress;
use oarlock_base::{Result, errors, random_id};
use oarlock_ps_proto::{Answer, Edit, META_BYTES_MAX, Request, name};
use oarlock_table::{Layout, Payload};

use crate::batches::{TableEdit, start_edit};
use crate::catalog::Catalog;
use crate::core::{Core, TICK};
use crate::membership::retry_after_load;

pub(crate) fn save(core: &Arc<Core>, name: &str, meta: &[u8]) -> Result<()> {
    name::check("checkpoint", name)?;
    errors::require(meta.len() <= META_BYTES_MAX, || {
        format!(
            "meta has {} bytes, but may have at most 64 MiB: keep the rest in a file",
            meta.len()
        )
    })?;
    let subject = format!("saving {name:?}");
    let delete = |id, and_earlier| Request::Delete { checkpoint: name.into(), id, and_earlier };
    let attempt = || {
        let catalog = Catalog::list(core, &subject)?;
        catalog.check_case(name)?;
        let id = next_id(&catalog)?;
        let (edit, shares) = (
            Edit::Save { id, meta_bytes: meta.len() },
            vec![Payload::of_bytes(meta); core.servers()],
        );
        let edit = TableEdit { table: name, layout: &Layout::Sparse(0), edit, shares };
        let written = start_edit(core, "saving", vec![edit])?
            .wait()
            .and_then(|()| await_parts(core, &subject, id));
        written.map(|()| id).inspect_err(|_| {
            core.tell_all(&Request::CancelSave { id });
            core.tell_all(&delete(id, false));
        })
    };
    let id = retry_after_load(core, || core.retry_on_disconnect(attempt))?;
    core.ask_all(&subject, &delete(id - 1, true)).map(drop)
}

pub(crate) fn delete(core: &Core, name: &str) -> Result<()> {
    name::check("checkpoint", name)?;
    let subject = format!("deleting {name:?}");
    let catalog = Catalog::list(core, &subject)?;
    let Some(last) = catalog.parts.keys().rfind(|part| part.checkpoint == name) else {
        return Err(name::unknown("checkpoint", name, &catalog.whole()));
    };
    let request = Request::Delete { checkpoint: name.into(), id: last.id, and_earlier: true };
    core.ask_all(&subject, &request).map(drop)
}

/// It asks again and again, so that the client's other calls pass between.
fn await_parts(core: &Core, subject: &str, id: u64) -> Result<()> {
    let (mut progress, mut delay) = (Progress::new(subject.into()), Duration::from_micros(500));
    loop {
        let answers = core.ask_all(subject, &Request::AwaitSave { id })?;
        let under_way = answers.iter().filter_map(|answer| match answer {
            Answer::Saving { done_bytes, total_bytes } => Some((*done_bytes, *total_bytes)),
            _ => None,
        });
        let sum = |a: (u64, u64), b: (u64, u64)| (a.0.saturating_add(b.0), a.1.saturating_add(b.1));
        let Some((done_bytes, total_bytes)) = under_way.reduce(sum) else { return Ok(()) };
        progress.show(done_bytes, total_bytes);
        core.sleep(delay)?;
        delay = (2 * delay).min(TICK / 2);
    }
}

/// The time in microseconds, or more if a clock that was ahead has made a greater id. Two clients then
/// must not pick the same.
fn next_id(catalog: &Catalog) -> Result<u64> {
    let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64);
    let last = catalog.parts.keys().next_back().map_or(0, |last| last.id);
    Ok(if now > last { now } else { last.saturating_add(1 + random_id()? % (1 << 20)) })
}
