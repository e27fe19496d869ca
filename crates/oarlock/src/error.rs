//! The one error type, sorted by whose fault it is.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed.
///
/// Any kind but [`ErrorKind::InvalidArgument`] fails the communicator on all its ranks: later
/// calls return the same error.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error(Arc<Details>);

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    ranks: Vec<usize>,
    message: String,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting was refused. Nothing was sent or written.
    InvalidArgument,
    /// A rank died, or left while a call still needed it.
    PeerLost,
    /// The connection between two ranks broke, or could not be made.
    LinkFailed,
    /// Some ranks did not arrive in time.
    Timeout,
    /// Ranks disagree on a call, or on the job.
    Mismatch,
    /// The communicator was aborted, interrupted or closed.
    Aborted,
    /// The system refused something that oarlock needs, such as a port or memory.
    System,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, ranks: Vec<usize>, message: impl Into<String>) -> Error {
        Error(Arc::new(Details { kind, ranks, message: message.into() }))
    }

    #[cold]
    pub(crate) fn argument(message: impl Into<String>) -> Error {
        Error::new(ErrorKind::InvalidArgument, Vec::new(), message)
    }

    #[cold]
    pub(crate) fn system(attempt: impl fmt::Display, cause: impl fmt::Display) -> Error {
        Error::new(ErrorKind::System, Vec::new(), format!("could not {attempt}: {cause}"))
    }

    #[cold]
    pub(crate) fn closed() -> Error {
        Error::new(ErrorKind::Aborted, Vec::new(), "the communicator is closed")
    }

    #[cold]
    pub(crate) fn forked() -> Error {
        let why = "a forked child can't use its parent's communicator: make the call in the parent, \
                   or let the child join a job of its own";
        Error::new(ErrorKind::Aborted, Vec::new(), why)
    }

    /// What kind of fault this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The ranks at fault, numbered within the communicator. Empty if no rank is known to be.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}
