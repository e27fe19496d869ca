//! What sparse and dense tables have in common.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use oarlock_base::{Error, Result, errors, lock, random_id};
use oarlock_ps_proto::{Answer, Edit, Request, TableStatus, TableSummary, name, unexpected};
use oarlock_table::{Definition, Header, Optimizer, Payload, batch, hash_key};

use crate::batches::{self, TableEdit, TablePull};
use crate::core::{Core, Work};
use crate::membership::{check_consistency, retry_after_load};

#[derive(Clone)]
pub(crate) struct Handle {
    pub(crate) core: Arc<Core>,
    pub(crate) name: String,
    pub(crate) definition: Definition,
    pub(crate) dim: usize,
    summary: Arc<Mutex<TableSummary>>,
}

impl Handle {
    pub fn declare(
        core: &Arc<Core>,
        name: &str,
        definition: &Definition,
        shares: impl Fn() -> Result<Vec<Payload>>,
    ) -> Result<Handle> {
        name::check("table", name)?;
        definition.check()?;
        let mut first_shares = Some(shares()?);
        retry_after_load(core, || {
            loop {
                let found = find(core, name, definition)?;
                if let Some(status) =
                    found[0].as_ref().filter(|_| found.iter().all(Option::is_some))
                {
                    return Handle::new(core, name, status);
                }
                // Of clients that race, the first decides the id and the values. 0.1.0 may have left the
                // table on some servers only.
                let header = match found.into_iter().flatten().next() {
                    Some(status) => Header::new(status.header.definition, status.header.id),
                    None => {
                        let definition =
                            definition.clone().init(definition.init.or_seed(hash_key(name)));
                        Header::new(definition, random_id()?.max(1))
                    }
                };
                let (edit, shares) =
                    (Edit::Define(header.into()), first_shares.take().map_or_else(&shares, Ok)?);
                let edit = TableEdit { table: name, layout: &definition.layout, edit, shares };
                batches::start_edit(core, "declaring", vec![edit])?.wait()?;
            }
        })
    }

    pub fn open(core: &Arc<Core>, name: &str) -> Result<Handle> {
        name::check("table", name)?;
        Handle::new(core, name, &inspect(core, name)?[0])
    }

    pub fn statuses(&self) -> Result<Vec<TableStatus>> {
        let all = inspect(&self.core, &self.name)?;
        *lock(&self.summary) = TableSummary::of(&self.name, &all[0].header, all[0].generation);
        Ok(all)
    }

    /// The summary from the latest answer.
    pub fn summary(&self) -> Result<TableSummary> {
        match self.summary.try_lock() {
            Ok(summary) => Ok(summary.clone()),
            // A fork may have copied it locked.
            Err(_) => self.core.check_process().map(|()| lock(&self.summary).clone()),
        }
    }

    pub fn id(&self) -> Result<u64> {
        let TableSummary { id, generation, .. } = self.summary()?;
        let is_current =
            self.core.shared.generations.iter().all(|it| it.load(Relaxed) == generation);
        Ok(if is_current { id } else { self.statuses()?[0].header.id })
    }

    /// For the calls about the learning rate.
    pub fn optimizer(&self) -> Result<Optimizer> {
        let why = || format!("{:?} has no optimizer, and so no learning rate", self.name);
        self.definition.optimizer.ok_or_else(|| Error::argument(why()))
    }

    pub fn pull<'a>(&'a self, keys: &'a [u64], creates_rows: bool) -> TablePull<'a> {
        TablePull { table: &self.name, layout: &self.definition.layout, keys, creates_rows }
    }

    /// `locate` says where the gradient for a key and a column was in the caller's terms.
    pub fn push(
        &self,
        edit: Edit,
        shares: Vec<Payload>,
        locate: impl Fn(u64, usize) -> String,
    ) -> Result<TableEdit<'_>> {
        for Payload { words, floats } in &shares {
            if let Some(at) = batch::first_not_finite(floats) {
                return Err(Error::argument(format!(
                    "the gradient {} is {}, so no part of the push to {:?} was applied. Skip this \
                     step, or scale the loss down",
                    locate(words[at / self.dim], at % self.dim),
                    floats[at],
                    self.name
                )));
            }
        }
        // Another client may have set the mode.
        self.core.note_mode(self.summary()?.mode);
        Ok(self.edit(edit, shares))
    }

    pub fn edit(&self, edit: Edit, shares: Vec<Payload>) -> TableEdit<'_> {
        TableEdit { table: &self.name, layout: &self.definition.layout, edit, shares }
    }

    pub fn start_edit(&self, action: &str, edit: Edit, shares: Vec<Payload>) -> Result<Work<()>> {
        batches::start_edit(&self.core, action, vec![self.edit(edit, shares)])
    }

    fn new(core: &Arc<Core>, name: &str, status: &TableStatus) -> Result<Handle> {
        let definition = status.header.definition.clone();
        definition.check()?;
        core.note_mode(definition.mode);
        let (dim, summary) = (
            definition.dim(),
            core.shared.remember(TableSummary::of(name, &status.header, status.generation)),
        );
        Ok(Handle { core: Arc::clone(core), name: name.into(), dim, definition, summary })
    }

    pub fn set(&self, what: &str, edit: Edit) -> Result<()> {
        let shares = vec![Payload::default(); self.core.servers()];
        self.start_edit(&format!("setting {what} of"), edit, shares)?.wait()
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}, {:?}", self.name, self.definition)
    }
}

pub(crate) fn names_by_server(core: &Core) -> Result<Vec<Vec<String>>> {
    check_consistency(core)?;
    let names = |answer| if let Answer::Tables(it) = answer { Ok(it) } else { Err(unexpected()) };
    core.ask_all_in_step("listing the tables", &Request::ListTables)?
        .into_iter()
        .map(names)
        .collect()
}

/// By server, the declared table if it exists.
fn find(core: &Core, name: &str, definition: &Definition) -> Result<Vec<Option<TableStatus>>> {
    let (subject, request) = (
        format!("declaring {name:?}"),
        Request::Declare { table: name.into(), definition: definition.clone() },
    );
    let status = |answer| if let Answer::TableStatus(it) = answer { Some(it) } else { None };
    let found = Vec::from_iter(core.ask_all_in_step(&subject, &request)?.into_iter().map(status));
    let mut ids = found.iter().flatten().map(|it| it.header.id);
    if ids.next().is_some_and(|first| ids.any(|id| id != first)) {
        return Err(errors::mismatch(format!(
            "{subject} failed: the servers have different tables of this name. Drop the table, or \
             load a checkpoint"
        )));
    }
    Ok(found)
}

fn inspect(core: &Core, name: &str) -> Result<Vec<TableStatus>> {
    check_consistency(core)?;
    let status =
        |answer| if let Answer::TableStatus(it) = answer { Ok(it) } else { Err(unexpected()) };
    let answers = core
        .ask_all_in_step(&format!("opening {name:?}"), &Request::Inspect { table: name.into() })?;
    answers.into_iter().map(status).collect()
}

/// The methods that both kinds of table have.
macro_rules! common_methods {
    () => {
        /// Its name on the servers.
        pub fn name(&self) -> &str {
            &self.0.name
        }

        /// What it was declared as, when this handle was made.
        pub fn definition(&self) -> &oarlock_table::Definition {
            &self.0.definition
        }

        /// The optimizer as it was declared. `lr` has the present learning rate.
        pub fn optimizer(&self) -> Option<oarlock_table::Optimizer> {
            self.0.definition.optimizer
        }

        /// The mode now.
        pub fn mode(&self) -> Result<oarlock_table::Mode> {
            let mode = self.0.statuses()?[0].header.definition.mode;
            self.0.core.note_mode(mode);
            Ok(mode)
        }

        /// The mode as of this client's latest answer about the table. It asks no server.
        #[doc(hidden)]
        pub fn last_mode(&self) -> Result<oarlock_table::Mode> {
            Ok(self.0.summary()?.mode)
        }

        /// Tells the table from others of its name, and is 0 if format version 1 stored it. It asks
        /// the servers only if a checkpoint has been loaded since the latest answer about it.
        #[doc(hidden)]
        pub fn id(&self) -> Result<u64> {
            self.0.id()
        }

        /// The learning rate that was set, or else that of the last step.
        pub fn lr(&self) -> Result<f64> {
            self.0.optimizer().and_then(|_| Ok(self.0.statuses()?[0].header.lr))
        }

        /// Changes the learning rate for all workers, from the next step on.
        pub fn set_lr(&self, lr: f64) -> Result<()> {
            self.0.optimizer()?.check_lr(lr)?;
            self.0.set("the rate", Edit::SetLr(lr))
        }

        /// Changes the mode, as a job with another number of workers needs.
        pub fn set_mode(&self, mode: oarlock_table::Mode) -> Result<()> {
            mode.check()?;
            self.0.core.note_mode(mode);
            self.0.set("the mode", Edit::SetMode(mode))
        }

        /// How many steps it has taken: one for each push, or for each round in the mode `Sync`.
        pub fn steps(&self) -> Result<u64> {
            Ok(self.0.statuses()?.iter().map(|status| status.header.steps).max().unwrap_or(0))
        }
    };
}
pub(crate) use common_methods;
