//! The Rust client, against servers on threads of this process.

mod checkpoints;
mod compaction;
mod damage;
mod fixtures;
mod proxy;
mod reconnecting;
mod servers;
mod tables;
