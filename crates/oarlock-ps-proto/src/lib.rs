//! Internal to oarlock: the parameter server's messages and rules, with no I/O.

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "no item is published")]

mod checkpoint;
mod commit;
mod committer;
mod dedup;
mod edit;
pub mod frame;
mod job;
mod message;
pub mod name;
mod record;
mod repeats;
mod round;
pub mod rules;
mod shard;
mod state;

pub use checkpoint::*;
pub use commit::*;
pub use committer::*;
pub use dedup::*;
pub use edit::*;
pub use job::{Outgoing, Shares};
pub use message::*;
pub use record::*;
pub use repeats::{LATER_EDITS_MAX, Raised};
pub use shard::*;
pub use state::*;
