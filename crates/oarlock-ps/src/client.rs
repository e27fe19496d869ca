//! The client, and its options.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, process};

use oarlock_base::settings::{Address, Settings};
use oarlock_base::{Error, Result, Transport, errors, random_id, settings};
use oarlock_ps_proto::{Edit, Hello, SERVERS_MAX, name};
use oarlock_sys::machine;
use oarlock_table::{Definition, Layout, Payload};

use crate::batches::{self, TableEdit};
use crate::catalog::Catalog;
use crate::core::{Core, InterruptCheck};
use crate::dense::{self, DenseTable};
use crate::handle::{self, Handle};
use crate::load::{self, Others, Selection};
use crate::shared::Shared;
use crate::sparse::SparseTable;
use crate::unfinished::Committer;
use crate::{membership, save, succession};

/// A connection to all servers. Threads may share it, and its calls take effect in the order in
/// which they were made.
///
/// A call waits for a server that is late or restarts, and each change is applied exactly once. If
/// the timeout ends first, or a server has lost its tables, the client fails for good. Any other
/// error concerns only its own call.
///
/// It is closed when it, its tables and its `Work` handles have all been dropped.
pub struct Client {
    core: Arc<Core>,
}

/// A table of either kind.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Table {
    Sparse(SparseTable),
    Dense(DenseTable),
}

impl Client {
    /// Waits until the servers at these addresses are up. All clients must list them in one order.
    pub fn connect(servers: impl IntoIterator<Item = impl Into<String>>) -> Result<Client> {
        Client::builder().servers(servers).connect()
    }

    /// Begins a client with options.
    pub fn builder() -> Builder {
        let (settings, not_sync) = Default::default();
        Builder { servers: None, worker: None, settings, interrupt_check: None, not_sync }
    }

    /// Makes a sparse table, or opens it if it exists with the same definition.
    pub fn sparse_table(&self, name: &str, definition: Definition) -> Result<SparseTable> {
        errors::require(!definition.is_dense(), || "use Definition::sparse here".into())?;
        let shares = || Ok(vec![Payload::default(); self.core.servers()]);
        Handle::declare(&self.core, name, &definition, shares).map(SparseTable)
    }

    /// Makes a dense table of the `initial` values, or opens it if it exists with the same
    /// definition. It then keeps the values that it has.
    pub fn dense_table(
        &self,
        name: &str,
        definition: Definition,
        initial: &[f32],
    ) -> Result<DenseTable> {
        errors::require(definition.is_dense(), || "use Definition::dense here".into())?;
        let shares = || dense::shares(&definition, initial, self.core.servers());
        Handle::declare(&self.core, name, &definition, shares).map(DenseTable)
    }

    /// Opens a table that exists.
    pub fn table(&self, name: &str) -> Result<Table> {
        let handle = Handle::open(&self.core, name)?;
        Ok(match handle.definition.is_dense() {
            true => Table::Dense(DenseTable(handle)),
            false => Table::Sparse(SparseTable(handle)),
        })
    }

    /// The names of the tables, in order.
    pub fn tables(&self) -> Result<Vec<String>> {
        let mut names = handle::names_by_server(&self.core)?.concat();
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    /// Deletes a table, with all its rows. Python calls this `drop`, which in Rust would name the
    /// destructor of an `Arc<Client>`.
    pub fn drop_table(&self, name: &str) -> Result<()> {
        name::check("table", name)?;
        let names = self.tables()?;
        if !names.iter().any(|it| it == name) {
            return Err(name::unknown("table", name, &names));
        }
        let shares = vec![Payload::default(); self.core.servers()];
        // A drop takes any layout.
        let edit = TableEdit { table: name, layout: &Layout::Sparse(0), edit: Edit::Drop, shares };
        batches::start_edit(&self.core, "dropping", vec![edit])?.wait()
    }

    /// Writes all tables and `meta` as a checkpoint on the servers. It replaces one of the
    /// same name only once it is whole. Training goes on while the servers write.
    pub fn save(&self, name: &str, meta: &[u8]) -> Result<()> {
        save::save(&self.core, name, meta)
    }

    /// Replaces the tables with those of a checkpoint, which any number of servers may have saved,
    /// and returns its `meta`. Pushes that began before this are refused. It fails if the servers have
    /// tables that the checkpoint lacks.
    pub fn load(&self, name: &str) -> Result<Vec<u8>> {
        self.load_with(name, Others::Refuse)
    }

    /// Like `load`, and says what becomes of the tables that the checkpoint lacks.
    pub fn load_with(&self, name: &str, others: Others) -> Result<Vec<u8>> {
        load::load(&self.core, name, Selection { tables: None, others })
    }

    /// Like `load`, for just these tables. All others stay as they are.
    pub fn load_tables(&self, name: &str, tables: &[&str]) -> Result<Vec<u8>> {
        load::load(&self.core, name, Selection { tables: Some(tables), others: Others::Keep })
    }

    /// The names of the checkpoints that are whole, oldest first.
    pub fn checkpoints(&self) -> Result<Vec<String>> {
        Ok(Catalog::list(&self.core, "listing the checkpoints")?.whole())
    }

    /// Deletes a checkpoint's files.
    pub fn delete_checkpoint(&self, name: &str) -> Result<()> {
        save::delete(&self.core, name)
    }

    /// Which worker this is. `None` if neither it nor a launcher has said.
    pub fn worker(&self) -> Option<usize> {
        self.core.shared.hello.worker
    }

    /// The servers' addresses, in order.
    #[doc(hidden)]
    pub fn addresses(&self) -> &[String] {
        &self.core.shared.addresses
    }

    /// The same for all clients of these servers, by whatever addresses: the first one's id.
    #[doc(hidden)]
    pub fn servers_id(&self) -> u64 {
        self.core.shared.server_ids.get().map_or(0, |server_ids| server_ids[0])
    }

    /// Whether this process can use it: it has not been closed, failed, or come through a fork.
    #[doc(hidden)]
    pub fn is_open(&self) -> bool {
        self.core.check_process().is_ok() && self.core.shared.fault().is_none()
    }

    /// The transport to each server. A forked child has none.
    pub fn transports(&self) -> Vec<Transport> {
        if self.core.check_process().is_err() {
            return Vec::new();
        }
        (0..self.core.servers()).map(|server| self.core.shared.queue(server).transport).collect()
    }

    /// Waits for the changes that are under way, and then leaves: no table waits for this worker
    /// any more. Fails if a change failed that nobody waited for.
    pub fn close(&self) -> Result<()> {
        self.core.close()
    }

    /// Ends the client at once, as its death would. Workers that wait for it get an error.
    pub fn abort(&self) {
        self.core.abort()
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let servers = &self.core.shared.addresses;
        f.debug_struct("Client").field("servers", servers).field("worker", &self.worker()).finish()
    }
}

/// The options of a [`Client`]. Those that are not given come from the environment.
#[must_use]
pub struct Builder {
    servers: Option<Vec<String>>,
    worker: Option<usize>,
    settings: settings::Options,
    interrupt_check: Option<InterruptCheck>,
    /// `Sync` is not promised, so that a later option need not have it.
    not_sync: PhantomData<Cell<()>>,
}

impl Builder {
    /// The servers' addresses, as `host:port`. All clients must list them in one order. By default
    /// they come from `OARLOCK_SERVERS`, or from Paddle's launcher.
    pub fn servers(self, addresses: impl IntoIterator<Item = impl Into<String>>) -> Builder {
        Builder { servers: Some(addresses.into_iter().map(Into::into).collect()), ..self }
    }

    /// Which of a table's workers this is, also after a restart. By default, the launcher's rank.
    pub fn worker(self, worker: usize) -> Builder {
        Builder { worker: Some(worker), ..self }
    }

    /// How long a call may wait for a server or for other workers: `OARLOCK_TIMEOUT`.
    pub fn timeout(mut self, timeout: Duration) -> Builder {
        self.settings.timeout = Some(timeout);
        self
    }

    /// The silence after which a server's host is dialed anew: `OARLOCK_PEER_TIMEOUT`.
    pub fn peer_timeout(mut self, timeout: Duration) -> Builder {
        self.settings.peer_timeout = Some(timeout);
        self
    }

    /// Forces a transport: `OARLOCK_TRANSPORT`.
    pub fn transport(mut self, transport: Transport) -> Builder {
        self.settings.transport = Some(transport);
        self
    }

    /// The servers' secret, or `"none"`: `OARLOCK_SECRET`. Beyond loopback, the default is the
    /// file `~/.oarlock/secret`.
    pub fn secret(mut self, secret: impl Into<String>) -> Builder {
        self.settings.secret = Some(secret.into());
        self
    }

    /// `OARLOCK_ENCRYPT`. Unless this is set, TCP between hosts is encrypted. With `false` it is
    /// not, if the server agrees. With `true` RDMA is not used, as it can't be encrypted.
    pub fn encrypt(mut self, encrypt: bool) -> Builder {
        self.settings.encrypt = Some(encrypt);
        self
    }

    /// A function that a waiting caller runs several times a second, on its own thread. Returning
    /// `true` ends the wait with an error. A pull or a push goes on all the same.
    pub fn interrupt_check(self, check: impl Fn() -> bool + Send + Sync + 'static) -> Builder {
        Builder { interrupt_check: Some(Arc::new(check)), ..self }
    }

    /// Waits until all servers are up.
    pub fn connect(self) -> Result<Client> {
        let settings = Arc::new(Settings::without_job(self.settings)?);
        let addresses = match self.servers {
            Some(servers) if servers.is_empty() => Vec::new(),
            Some(servers) => Address::list(&servers.join(","))
                .map_err(|cure| Error::argument(format!("the servers are {servers:?}: {cure}")))?,
            None => settings::servers()?.unwrap_or_default(),
        };
        errors::require((1..=SERVERS_MAX).contains(&addresses.len()), || {
            format!(
                "{} servers are listed: pass 1 to {SERVERS_MAX} addresses, set OARLOCK_SERVERS, or \
                 start the job with `oarlock run --servers`",
                addresses.len()
            )
        })?;
        let hello = Hello {
            client: 0,
            worker: self.worker.map_or_else(settings::launcher_rank, |worker| Ok(Some(worker)))?,
            process: format!("host {}, pid {}", machine::hostname(), process::id()),
            server_index: 0,
            server_ids: Vec::new(),
            timeout: settings.timeout,
            first_open: 0,
            last_decided: 0,
        };
        let addresses: Arc<[String]> = addresses.iter().map(Address::to_string).collect();
        let start = |committer, server_ids: Option<&Vec<u64>>| {
            let shared = Shared::new(
                Arc::clone(&settings),
                Arc::clone(&addresses),
                hello.clone(),
                committer,
            );
            server_ids.into_iter().for_each(|ids| _ = shared.server_ids.set(ids.clone()));
            Core::start(shared, self.interrupt_check.clone())
        };
        let core = start(Committer::new(random_id()?, addresses.len()), None)?;
        membership::join(&core)?;
        let server_ids = core.shared.server_ids.get();
        succession::finish_predecessors(&core, |committer| start(committer, server_ids))?;
        membership::catch_up(&core).map(|()| Client { core: Arc::new(core) })
    }
}

/// It shows no option, since one is the secret.
impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").finish_non_exhaustive()
    }
}
