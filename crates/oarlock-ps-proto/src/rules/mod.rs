//! When a request may go ahead, and which records it writes: the rules for clients, workers, steps
//! and recovery.
//!
//! They have no socket, lock or clock. The caller passes a `Journal` and the time, and polls a blocked
//! request again after any change.

mod clients;
mod coordinator;
mod decide;
mod follow;
mod handover;
mod recovery;
mod steps;
#[cfg(test)]
mod tests;
mod workers;

pub use clients::ClientState;
pub use coordinator::{Coordinator, Journal, SILENCE_MAX};
pub use decide::Ask;
