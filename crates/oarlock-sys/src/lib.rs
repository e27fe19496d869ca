//! Internal to oarlock: all that differs between operating systems.
//!
//! A platform supplies:
//! - `memory`: a sparse file in memory, with no name, that processes can map;
//! - `mailbox`: a way to hand that file to a process on the same host, and to no other;
//! - `futex`: a wait on a word of shared memory that another process can end;
//! - `socket`: writes that raise no signal, and word of whether the peer's kernel answers;
//! - `fork`: descriptors that a forked child does not keep open;
//! - `machine`: who and where this process is, and the cores that it may use;
//! - `process`: starting, pinning and ending the ranks of a local job.

pub mod fork;
pub mod futex;
pub mod machine;
mod mailbox;
mod memory;
pub mod process;
pub mod socket;
mod span;

pub use mailbox::Mailbox;
pub use memory::{MAP_ALIGN, Mapping, SharedFile, page_bytes};
pub use span::Span;
