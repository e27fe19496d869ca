//! What a table is: the same on all servers, and for all clients.

mod init;
mod optimizer;

use std::fmt;

use oarlock_base::Result;
use oarlock_base::errors::require;
use serde::{Deserialize, Serialize};

pub use init::Init;
pub use optimizer::{Adagrad, Adam, Ftrl, Optimizer, RowwiseAdagrad, Sgd};

const DIM_MAX: usize = 1 << 16;
const WORKERS_MAX: usize = 1 << 16;
const AXES_MAX: usize = 64;
const DENSE_VALUES_MAX: usize = 1 << 38;

/// Counts are kept as float32, which is exact up to here.
const ADMIT_AFTER_MAX: u32 = 1 << 24;

/// A dense table is kept as rows of this many values, whose keys count from 0.
const DENSE_ROW_VALUES: usize = 1024;

/// A table's shape and rules. All clients that declare a table must give the same.
///
/// ```
/// # use oarlock_table as oarlock_ps;
/// use oarlock_ps::{Adagrad, Definition, Init, Mode};
///
/// let users = Definition::sparse(16)
///     .optimizer(Adagrad::new(0.05))
///     .init(Init::normal(0.0, 0.01, None))
///     .mode(Mode::sync(4));
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Definition {
    #[doc(hidden)]
    pub layout: Layout,
    #[doc(hidden)]
    pub optimizer: Option<Optimizer>,
    #[doc(hidden)]
    pub init: Init,
    #[doc(hidden)]
    pub mode: Mode,
    #[doc(hidden)]
    pub admit_after: u32,
    pub(crate) evict_after: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layout {
    Sparse(usize),
    Dense(Vec<usize>),
}

impl Layout {
    /// The values in a row.
    pub fn dim(&self) -> usize {
        match self {
            Layout::Sparse(dim) => *dim,
            Layout::Dense(shape) => {
                shape.iter().copied().fold(1, usize::saturating_mul).min(DENSE_ROW_VALUES)
            }
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Layout::Sparse(dim) => write!(f, "sparse with dim {dim}"),
            Layout::Dense(shape) => write!(f, "dense with shape {shape:?}"),
        }
    }
}

/// How the pushes of a table's workers wait for each other. Workers are numbered from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Mode {
    /// Each push is applied as it comes.
    #[default]
    Async,
    /// See [`Mode::sync`].
    #[non_exhaustive]
    Sync {
        /// How many take part.
        workers: usize,
    },
    /// See [`Mode::stale`].
    #[non_exhaustive]
    Stale {
        /// How many take part.
        workers: usize,
        /// The most pushes by which one may lead.
        steps: u64,
    },
}

impl Mode {
    /// A step takes one push from each worker that has not left, and applies their mean.
    pub fn sync(workers: usize) -> Mode {
        Mode::Sync { workers }
    }

    /// A push waits rather than put its worker more than `steps` pushes ahead of the slowest.
    pub fn stale(workers: usize, steps: u64) -> Mode {
        Mode::Stale { workers, steps }
    }

    /// How many workers take part. `None` in the mode `Async`.
    #[doc(hidden)]
    pub fn workers(self) -> Option<usize> {
        match self {
            Mode::Async => None,
            Mode::Sync { workers } | Mode::Stale { workers, .. } => Some(workers),
        }
    }

    #[doc(hidden)]
    pub fn check(self) -> Result<()> {
        let workers = self.workers().unwrap_or(1);
        require((1..=WORKERS_MAX).contains(&workers), || {
            format!("workers is {workers}, but must be from 1 to {WORKERS_MAX}")
        })?;
        require(!matches!(self, Mode::Stale { steps: 0, .. }), || {
            "steps is 0, but must be 1 or more. For no lag at all, use the mode Sync".into()
        })
    }
}

impl Definition {
    /// Rows of `dim` values under 64-bit keys, each made on first use.
    pub fn sparse(dim: usize) -> Definition {
        Definition::of(Layout::Sparse(dim))
    }

    /// One array of this shape.
    pub fn dense(shape: impl Into<Vec<usize>>) -> Definition {
        Definition::of(Layout::Dense(shape.into()))
    }

    /// How pushes change the table. Without one, they are refused.
    pub fn optimizer(self, optimizer: impl Into<Optimizer>) -> Definition {
        Definition { optimizer: Some(optimizer.into()), ..self }
    }

    /// The values of a sparse table's new rows. They are zeros by default.
    pub fn init(self, init: Init) -> Definition {
        Definition { init, ..self }
    }

    /// [`Mode::Async`] by default.
    pub fn mode(self, mode: Mode) -> Definition {
        Definition { mode, ..self }
    }

    /// A key gets its row only at the `pushes`th push that holds it. Until then, pulls give its
    /// initial values.
    pub fn admit_after(self, pushes: u32) -> Definition {
        Definition { admit_after: pushes, ..self }
    }

    /// A row that none of the table's last `steps` steps has updated is removed.
    pub fn evict_after(self, steps: u64) -> Definition {
        Definition { evict_after: Some(steps), ..self }
    }

    fn of(layout: Layout) -> Definition {
        let (init, mode) = (Init::Zeros, Mode::Async);
        Definition { layout, optimizer: None, init, mode, admit_after: 1, evict_after: None }
    }

    #[doc(hidden)]
    pub fn is_dense(&self) -> bool {
        matches!(self.layout, Layout::Dense(_))
    }

    /// The values in a row.
    #[doc(hidden)]
    pub fn dim(&self) -> usize {
        self.layout.dim()
    }

    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        match &self.layout {
            Layout::Sparse(dim) => require((1..=DIM_MAX).contains(dim), || {
                format!("dim is {dim}, but must be from 1 to {DIM_MAX}")
            })?,
            Layout::Dense(shape) => self.check_dense(shape)?,
        }
        require((1..=ADMIT_AFTER_MAX).contains(&self.admit_after), || {
            format!("admit_after is {}, but must be from 1 to {ADMIT_AFTER_MAX}", self.admit_after)
        })?;
        require(self.evict_after != Some(0), || "evict_after is 0, but must be 1 or more".into())?;
        self.optimizer.map_or(Ok(()), Optimizer::check)?;
        self.init.check()?;
        self.mode.check()
    }

    fn check_dense(&self, shape: &[usize]) -> Result<()> {
        let values = shape.iter().fold(1_usize, |product, &len| product.saturating_mul(len));
        require(shape.len() <= AXES_MAX && (1..=DENSE_VALUES_MAX).contains(&values), || {
            format!("a dense table holds 1 to 2^38 values on up to {AXES_MAX} axes, not {values}")
        })?;
        require(!matches!(self.optimizer, Some(Optimizer::RowwiseAdagrad(_))), || {
            "a dense table has no rows for RowwiseAdagrad: use Adagrad".into()
        })?;
        require((self.init, self.admit_after, self.evict_after) == (Init::Zeros, 1, None), || {
            "init, admit_after and evict_after are for sparse tables only".into()
        })
    }

    /// How a `declared` definition differs from this one, in words.
    #[doc(hidden)]
    pub fn differences(&self, declared: &Definition) -> Vec<String> {
        let fields = |it: &Definition| {
            [
                ("it is", it.layout.to_string()),
                ("its optimizer is", it.optimizer.map_or("none".into(), |it| format!("{it:?}"))),
                ("its init is", format!("{:?}", it.init)),
                ("its mode is", format!("{:?}", it.mode)),
                ("its admit_after is", it.admit_after.to_string()),
                ("its evict_after is", it.evict_after.map_or("none".into(), |it| it.to_string())),
            ]
        };
        let differing = fields(self).into_iter().zip(fields(declared)).filter(|(a, b)| a != b);
        differing
            .map(|((field, ours), (_, declared))| format!("{field} {ours}, not {declared}"))
            .collect()
    }
}
