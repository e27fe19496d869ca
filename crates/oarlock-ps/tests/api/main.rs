//! The Rust client, against servers on threads of this process.

mod compaction;
mod fixtures;
mod servers;
mod tables;
