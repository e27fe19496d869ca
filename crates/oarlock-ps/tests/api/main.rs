//! The Rust client, against servers on threads of this process.

mod compaction;
mod servers;
mod tables;
