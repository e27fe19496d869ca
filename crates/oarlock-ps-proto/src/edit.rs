//! Edits, and the decisions that give them one order on all servers. As JSON these types are in the
//! log, so no spelling may change: see `docs/formats.md`.

use std::collections::BTreeMap;

use oarlock_base::errors::require;
use oarlock_base::{Error, Result};
use oarlock_table::{Header, Layout, Mode, Payload};
use serde::{Deserialize, Serialize};

use crate::checkpoint::META_BYTES_MAX;
use crate::dedup::EditId;
use crate::name;

/// What is done to a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Edit {
    /// With keys and gradients.
    Push,
    /// A push with a scheduler's factor for the declared learning rate.
    ScaledPush(f64),
    /// With keys and values.
    Assign,
    /// With keys.
    Remove,
    SetLr(f64),
    SetMode(Mode),
    Drop,
    /// Makes the table unless it exists. With keys and their first values, if it is dense.
    Define(Box<Header>),
    /// Saves all tables as they are at this point. With the bytes of `meta`, and a checkpoint's name
    /// in place of a table's.
    Save {
        id: u64,
        meta_bytes: usize,
    },
    /// Names no table. It puts on record that its client will send no earlier edit again.
    Noop,
}

/// One server's share of a client's edit. Its payload holds the pieces' one after another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EditRequest {
    pub number: u64,
    pub generation: u64,
    pub pieces: Vec<Piece>,
    /// Whether the edit has been decided before, so that it may not be refused.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_decided: bool,
}

/// An edit's part for one table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Piece {
    pub table: String,
    pub layout: Layout,
    pub edit: Edit,
    /// How many words of the payload are its own.
    pub keys: usize,
}

/// The leader's word that some staged pieces are applied, and at which point.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    /// The sequence number, from 1.
    pub seq: u64,
    /// All servers have the decisions up to this one on disk.
    pub settled: u64,
    /// Each takes the next piece of every source.
    pub changes: Vec<(String, Edit)>,
    /// One edit, or those of a synchronous step in the order of their workers.
    pub sources: Vec<Source>,
    /// By table, those that changed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub slots: BTreeMap<String, WorkerSlots>,
    /// Staged edits whose clients are gone, and which are discarded.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub voided: Vec<EditId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub id: EditId,
    /// The index of the first piece that is taken.
    pub first: usize,
    pub then: Rest,
}

/// What becomes of an edit after a decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rest {
    /// All its pieces have been applied.
    Done,
    /// Its later pieces wait for other workers than these did.
    Waits,
    /// Those are refused.
    Refused,
}

/// By worker.
pub type WorkerSlots = BTreeMap<usize, WorkerSlot>;

/// Which client is one of a table's workers, in the modes `Sync` and `Stale`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerSlot {
    pub client: u64,
    /// "host node1, pid 4711"
    pub process: String,
    /// Its pushes so far, in the mode `Stale`.
    pub clock: u64,
    pub has_left: bool,
}

impl Edit {
    pub fn is_push(&self) -> bool {
        self.lr_factor().is_some()
    }

    /// `None` unless it is a push.
    pub fn lr_factor(&self) -> Option<f64> {
        match self {
            Edit::Push => Some(1.0),
            Edit::ScaledPush(factor) => Some(*factor),
            _ => None,
        }
    }

    /// Whether it has a row for each key, and so may add rows.
    pub fn has_rows(&self) -> bool {
        matches!(self, Edit::Push | Edit::ScaledPush(_) | Edit::Assign | Edit::Define(_))
    }

    /// Whether a server needs its payload to change its rows.
    pub fn has_keys(&self) -> bool {
        match self {
            Edit::Define(header) => header.definition.is_dense(),
            edit => edit.has_rows() || *edit == Edit::Remove,
        }
    }

    /// Refuses what could not be done to the table, which is `None` if it does not exist.
    pub fn check(&self, name: &str, table: Option<&Header>) -> Result<()> {
        let optimizer = || {
            let why = "the table has no optimizer: declare it with one, or use assign";
            table.and_then(|it| it.definition.optimizer).ok_or_else(|| Error::argument(why))
        };
        match self {
            Edit::Push => optimizer().map(drop),
            Edit::ScaledPush(factor) => optimizer()?.check_lr_factor(*factor),
            Edit::SetLr(lr) => optimizer()?.check_lr(*lr),
            Edit::SetMode(mode) => mode.check(),
            Edit::Define(header) => name::check("table", name).and_then(|()| header.check()),
            Edit::Save { meta_bytes, .. } => {
                require(*meta_bytes <= META_BYTES_MAX, || "the meta is too long".into())?;
                name::check("checkpoint", name)
            }
            Edit::Assign | Edit::Remove | Edit::Drop | Edit::Noop => Ok(()),
        }
    }

    /// Whether the table must exist. A drop may find it on some servers only, if 0.1.0 made it.
    pub fn needs_table(&self) -> bool {
        !matches!(self, Edit::Drop | Edit::Define(_) | Edit::Save { .. } | Edit::Noop)
    }
}

impl Piece {
    /// The floats that come with each key.
    pub fn width(&self) -> usize {
        if self.edit.has_rows() { self.layout.dim() } else { 0 }
    }
}

impl EditRequest {
    /// Each piece, with its keys and its floats. The payload must have passed `check`.
    pub fn split<'a>(
        &'a self,
        payload: &'a Payload,
    ) -> impl Iterator<Item = (&'a Piece, &'a [u64], &'a [f32])> {
        let (mut words, mut floats) = (&payload.words[..], &payload.floats[..]);
        self.pieces.iter().map(move |piece| {
            let keys = words.split_off(..piece.keys).expect("it was checked");
            (piece, keys, floats.split_off(..piece.keys * piece.width()).expect("it was checked"))
        })
    }

    pub fn check(&self, payload: &Payload) -> Result<()> {
        let sum =
            |of: fn(&Piece) -> usize| self.pieces.iter().map(of).fold(0, usize::saturating_add);
        let (keys, floats) = (sum(|it| it.keys), sum(|it| it.keys.saturating_mul(it.width())));
        require(!self.pieces.is_empty(), || "the edit is empty".into())?;
        require((payload.words.len(), payload.floats.len()) == (keys, floats), || {
            format!("{} values don't make the rows of {keys} keys", payload.floats.len())
        })
    }
}

impl Decision {
    pub fn source(&self, id: EditId) -> Option<&Source> {
        self.sources.iter().find(|it| it.id == id)
    }
}
