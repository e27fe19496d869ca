//! Writing this server's part of each save, while training goes on.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::thread;

use oarlock_base::{Result, errors};

use crate::checkpoint::writer::fill;
use crate::save::Save;
use crate::store::Store;

/// Each save has a thread, since its snapshot's rows pile up until they are written.
pub(crate) fn write_all(store: &Store, saves: Receiver<Save>) {
    thread::scope(|scope| {
        for save in saves {
            let (status, same_status) = (Arc::clone(&save.status), Arc::clone(&save.status));
            let work = move || {
                store.guard(|| _ = same_status.outcome.set(write(store, save)));
                drop(store.writer());
                store.notify();
            };
            if let Err(cause) =
                thread::Builder::new().name("oarlock-save".into()).spawn_scoped(scope, work)
            {
                let _ = status.outcome.set(Err(errors::could_not("start a thread")(cause)));
            }
        }
    })
}

fn write(store: &Store, Save { part, meta, tables, snapshot, status }: Save) -> Result<()> {
    store.drain()?;
    let go_on = || match store.is_stopping() || status.is_cancelled.load(Relaxed) {
        true => Err(io::Error::other("the save was given up")),
        false => Ok(()),
    };
    let on_progress = |done_bytes, total_bytes| {
        status.done_bytes.store(done_bytes, Relaxed);
        status.total_bytes.store(total_bytes, Relaxed);
        go_on()
    };
    store.checkpoints()?.write(&part, |file| {
        fill(file, (tables, snapshot), &part, &meta, on_progress)?;
        // A power loss could otherwise leave a part with edits that the other servers never get.
        store.sync().map_err(io::Error::other)?;
        go_on()
    })
}
