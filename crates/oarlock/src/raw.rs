//! Untyped calls for oarlock's own bindings and command. Not part of the public interface.

pub use oarlock_reduce::{DType, instruction_set};
pub use oarlock_sys::Span;

pub use crate::call::{Call, Parts};
pub use crate::group::{Keep, Pending};
pub use crate::log::{LogRecord, divert_logs};
use crate::{Communicator, Result, Shared};

/// Makes a blocking call. Returns the sender of a `recv`, and this rank for any other call.
#[inline]
pub fn run(comm: &Communicator, dtype: DType, call: Call) -> Result<usize> {
    comm.group().run(dtype, call)
}

/// Starts a call. `keep` owns the memory behind its spans.
pub fn start(comm: &Communicator, dtype: DType, call: Call, keep: Keep) -> Result<Pending> {
    comm.group().start(dtype, call, keep)
}

/// Makes a communicator of the ranks listed, in that order. Only they call this, all with the
/// same list and `name`. It does not count as a call on `comm`, and works while `comm` is busy.
pub fn subgroup(comm: &Communicator, ranks: &[usize], name: &str) -> Result<Communicator> {
    comm.group().subgroup(ranks, name).map(Communicator::new)
}

/// The paths that the communicator uses: "shm", "tcp" or "shm+tcp".
pub fn transport(comm: &Communicator) -> &'static str {
    comm.group().transport()
}

/// The memory of a shared buffer, for a binding that hands it to other code.
pub fn shared_span(shared: &Shared<u8>) -> Span {
    // SAFETY: the binding keeps the buffer alive while the span is in use.
    unsafe { Span::new(shared.start(), shared.len()) }
}
