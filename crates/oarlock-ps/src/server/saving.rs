//! A server's side of a save.
//!
//! The client pauses all servers, and learns how far each has got with every client's edits. The
//! furthest is the *cut*. Each server catches up to that, so no edit is in one part but not another.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use super::desk::{Desk, Pause};
use super::session::{Look, Session};
use crate::checkpoint::{self, META_BYTES_MAX, Part};
use crate::frame::Bulk;
use crate::protocol::Answer;
use crate::state::Receipt;
use crate::{ErrorKind, Result, error};

/// How long training stands still for a client that does not go on with its save.
const PAUSE_LIMIT: Duration = Duration::from_secs(60);

/// How long a cut waits for a client that is not connected. It may have died amid an edit.
const ABSENCE_GRACE: Duration = Duration::from_secs(5);

impl Session<'_> {
    pub(super) fn shelf(&self) -> Result<Vec<Part>> {
        self.store.folder.as_ref().map_or(Ok(Vec::new()), |it| checkpoint::list(&it.checkpoints()))
    }

    pub(super) fn delete(&self, name: &str, id: u64, and_earlier: bool) -> Result<()> {
        let Some(folder) = &self.store.folder else { return Ok(()) };
        checkpoint::delete(&folder.checkpoints(), name, |it| it == id || and_earlier && it < id)
    }

    pub(super) fn pause(&mut self) -> Result<Answer> {
        self.store.folder()?;
        let client = self.hello.client;
        let is_free =
            |desk: &Desk| desk.pause().is_none_or(|it| it.client == client && !it.is_writing);
        let look =
            |desk: &mut Desk| Ok(if is_free(desk) { Look::Ready(()) } else { Look::saving() });
        let (mut desk, ()) = self.wait_until(look)?;
        let state = self.store.read();
        self.check_roster(&state.membership)?;
        let lapses_at = Instant::now() + PAUSE_LIMIT;
        desk.pause = Some(Pause { client, cut: HashMap::new(), is_writing: false, lapses_at });
        self.is_pausing = true;
        let receipt = |&client| Receipt { client, number: state.ledger.last(client) };
        let receipts = desk.clients.keys().map(receipt).filter(|it| it.number > 0).collect();
        Ok(Answer::Reached { receipts, tables: state.tables.keys().cloned().collect() })
    }

    pub(super) fn write(
        &mut self,
        part: &Part,
        cut: Vec<Receipt>,
        bulk: &Bulk,
        meta_bytes: usize,
    ) -> Result<()> {
        let meta = bulk.parts()[0].get(..meta_bytes).filter(|meta| meta.len() <= META_BYTES_MAX);
        let meta = meta.ok_or_else(|| error::argument("the meta is too long"));
        let outcome = meta.and_then(|meta| {
            if !self.is_pausing {
                return Err(error::new(ErrorKind::LinkFailed, "the connection was lost"));
            }
            self.reach(cut)?;
            let (store, shelf) = (self.store, self.store.folder()?.checkpoints());
            let report =
                &mut |done, total| self.report_progress(done, total).map_err(io::Error::other);
            checkpoint::write(&store.read(), &shelf, part, meta, report)
        });
        self.cancel();
        outcome
    }

    /// Ends this session's save or load, if it has one.
    pub(super) fn cancel(&mut self) {
        let (was_loading, mut desk) = (self.load.take().is_some(), self.store.desk());
        desk.is_loading &= !was_loading;
        if std::mem::take(&mut self.is_pausing) {
            desk.pause.take_if(|pause| pause.client == self.hello.client);
        }
        self.store.notify();
    }

    /// Admits the edits of the cut, and then none at all.
    fn reach(&mut self, cut: Vec<Receipt>) -> Result<()> {
        let (store, client, began_at) = (self.store, self.hello.client, Instant::now());
        let mut unsaid = Some(cut.iter().map(|it| (it.client, it.number)).collect());
        let look = |desk: &mut Desk| {
            let is_paused = desk.pause().is_some_and(|pause| pause.client == client);
            let Some(pause) = desk.pause.as_mut().filter(|_| is_paused) else {
                let why = "its pause for the save ran out, since a client stood still. Save again";
                return Err(error::new(ErrorKind::Timeout, why));
            };
            if let Some(cut) = unsaid.take() {
                pause.cut = cut;
                store.notify();
            }
            let state = store.read();
            let awaited = cut
                .iter()
                .filter(|it| state.ledger.last(it.client) < it.number)
                .find_map(|it| match desk.clients.get(&it.client) {
                    Some(presence) => {
                        (presence.handled < it.number).then_some(&*presence.hello.process)
                    }
                    None => (began_at.elapsed() < ABSENCE_GRACE).then_some("not connected"),
                });
            pause.is_writing = awaited.is_none();
            Ok(awaited.map_or(Look::Ready(()), |process| {
                Look::Blocked(format!("the rest of a push from a client ({process})"), Vec::new())
            }))
        };
        self.wait_until(look).map(drop)
    }
}
