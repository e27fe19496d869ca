//! An error, as it travels between ranks.

use serde::{Deserialize, Serialize};

/// What is behind oarlock's public error.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// Whose fault it is.
    pub kind: ErrorKind,
    /// The ranks at fault.
    pub ranks: Vec<usize>,
    /// The cause and the cure.
    pub message: String,
}

/// The kinds of error.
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
