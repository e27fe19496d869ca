//! The pieces from which segments are composed, one file for each pattern of messages.
//!
//! Every member of a group calls the same phase, and writes only its own steps. Unless a phase
//! says otherwise, it leaves no transfer open.

pub(crate) mod bruck;
pub(crate) mod butterfly;
pub(crate) mod direct;
pub(crate) mod pairwise;
pub(crate) mod ring;
pub(crate) mod tree;
