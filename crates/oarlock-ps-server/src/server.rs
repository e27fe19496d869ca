//! Starting and stopping a server's threads.

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use oarlock_base::settings::{self, Settings};
use oarlock_base::{Error, Result, errors};
use oarlock_table::Section;

use crate::acceptor::Acceptor;
use crate::background::{compaction, liveness, saves, syncing};
use crate::data_dir::DataDir;
use crate::metrics;
use crate::options::Options;
use crate::store::Store;

/// A server that runs on threads of its own until it is stopped or dropped.
pub struct Server {
    store: Arc<Store>,
    address: SocketAddr,
    threads: Vec<JoinHandle<()>>,
}

impl Server {
    /// Returns once the log has been replayed. Clients that come meanwhile wait.
    pub fn start(options: Options) -> Result<Server> {
        let mut settings = Settings::without_job(settings::Options {
            encrypt: options.encrypt,
            ..Default::default()
        })?;
        settings.secret = options.secret.clone().or(settings.secret);
        let dir = options.dir.as_deref().map(DataDir::take).transpose()?;
        let acceptor = Acceptor::open(options.listen, &settings)?;
        let store = Arc::new(Store::open(options, settings, dir)?);
        let (save_sender, saves) = mpsc::channel();
        store.writer().journal.save_sender = Some(save_sender);
        store.dir.iter().for_each(|dir| _ = compaction::measure(&store, dir));
        let mut server = Server { store, address: acceptor.address, threads: Vec::new() };
        let (sender, reports) = mpsc::channel();
        server.spawn("oarlock-accept", move |store| acceptor.serve(store, &sender))?;
        server.spawn("oarlock-liveness", move |store| liveness::apply_reports(store, &reports))?;
        server.spawn("oarlock-saves", move |store| saves::write_all(store, saves))?;
        if server.store.dir.is_some() {
            server.spawn("oarlock-sync", syncing::sync_when_due)?;
            server.spawn("oarlock-compact", compaction::compact_when_due)?;
        }
        Ok(server)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// "2 tables, 1200 rows"
    pub fn summary(&self) -> String {
        let tables = Vec::from_iter(self.store.writer().journal.state.tables.keys().cloned());
        let rows_of = |name: &String| {
            self.store.shards.sum(name, |_, it| it.section(Section::Rows).len() as u64)
        };
        let rows = tables.iter().map(rows_of).sum::<u64>() as usize;
        let count =
            |count: usize, what| format!("{count} {what}{}", if count == 1 { "" } else { "s" });
        format!("{}, {}", count(tables.len(), "table"), count(rows, "row"))
    }

    /// The error that has stopped it, if any.
    pub fn fault(&self) -> Option<Error> {
        self.store.fault()
    }

    /// What it has done, and what it holds, in Prometheus's text format.
    pub fn metrics(&self) -> String {
        metrics::text(&self.store)
    }

    /// Ends all connections, and syncs the log.
    pub fn stop(mut self) -> Result<()> {
        self.join();
        self.store.seal()
    }

    fn spawn(&mut self, name: &str, work: impl FnOnce(&Store) + Send + 'static) -> Result<()> {
        let store = Arc::clone(&self.store);
        let work = move || store.guard(|| work(&store));
        let thread = thread::Builder::new().name(name.into()).spawn(work);
        self.threads.push(thread.map_err(errors::could_not("start a thread"))?);
        Ok(())
    }

    fn join(&mut self) {
        self.store.stop();
        self.store.writer().journal.save_sender = None;
        self.store.compaction_due.raise();
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.join();
    }
}
