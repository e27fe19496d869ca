//! What a table is besides its rows. As JSON it is a stored format: see `docs/formats.md`.

use oarlock_base::Result;
use serde::{Deserialize, Serialize};

use crate::definition::{Definition, Optimizer};
use crate::rows;

/// A table's two sets of keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Section {
    /// Keys that have yet to be admitted. Each has one value: the count of its pushes.
    Candidates,
    Rows,
}

impl Section {
    pub const ALL: [Section; 2] = [Section::Candidates, Section::Rows];
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredHeader")]
pub struct Header {
    pub definition: Definition,
    /// Tells the table from others of its name. It is 0 if format version 1 stored the table.
    pub id: u64,
    /// The rate that was set, or else that of the last step.
    pub lr: f64,
    /// Once a program has set the rate, the factors of pushes are ignored.
    pub is_lr_set: bool,
    pub steps: u64,
}

/// Version 1 has neither `id` nor `is_lr_set`.
#[derive(Deserialize)]
struct StoredHeader {
    definition: Definition,
    id: Option<u64>,
    lr: f64,
    is_lr_set: Option<bool>,
    steps: u64,
}

impl From<StoredHeader> for Header {
    fn from(StoredHeader { definition, id, lr, is_lr_set, steps }: StoredHeader) -> Header {
        let new = Header::new(definition, id.unwrap_or(0));
        Header { lr, is_lr_set: is_lr_set.unwrap_or(lr != new.lr), steps, ..new }
    }
}

impl Header {
    pub fn new(definition: Definition, id: u64) -> Header {
        let lr = definition.optimizer.map_or(0.0, Optimizer::lr);
        Header { definition, id, lr, is_lr_set: false, steps: 0 }
    }

    pub fn check(&self) -> Result<()> {
        self.definition.check()?;
        match self.definition.optimizer {
            Some(optimizer) if self.is_lr_set => optimizer.check_lr(self.lr),
            Some(_) => Optimizer::check_scaled_lr(self.lr),
            None => Ok(()),
        }
    }

    pub fn evicts(&self) -> bool {
        self.definition.evict_after.is_some()
    }

    /// Counts a step at this factor of the declared rate.
    pub fn count_step(&mut self, lr_factor: f64) {
        if let Some(optimizer) = self.definition.optimizer.filter(|_| !self.is_lr_set) {
            self.lr = optimizer.lr() * lr_factor;
        }
        self.steps = self.steps.saturating_add(1);
    }

    /// The memory that `count` rows of a section take.
    pub fn bytes_for(&self, section: Section, count: usize) -> u64 {
        rows::memory_bytes(count, self.widths(section))
    }

    /// The values in a row of a section, and in its state.
    pub fn widths(&self, section: Section) -> (usize, usize) {
        let (dim, optimizer) = (self.definition.dim(), self.definition.optimizer);
        match section {
            Section::Candidates => (1, 0),
            Section::Rows => (dim, optimizer.map_or(0, |it| it.state_width(dim))),
        }
    }
}
