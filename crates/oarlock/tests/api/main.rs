//! The Rust interface, with a thread for each rank. The Python suite covers real processes.

mod bools;
mod collectives;
mod endings;
mod faults;
mod messages;
mod ranks;

use oarlock::{Communicator, Transport};

use crate::ranks::job;

/// Runs a job of each size over each transport.
fn on_every_path(sizes: &[usize], rank_main: impl Fn(Communicator) + Sync) {
    for transport in [Transport::Shm, Transport::Tcp] {
        for &size in sizes {
            job(size, |builder| builder.transport(transport), &rank_main);
        }
    }
}

/// Values that differ by rank and by place.
fn values(rank: usize, len: usize) -> Vec<i32> {
    (0..len).map(|index| (index % 1009 * 7 + rank * 100_003) as i32).collect()
}

fn sum(size: usize, len: usize) -> Vec<i32> {
    let all: Vec<_> = (0..size).map(|rank| values(rank, len)).collect();
    (0..len).map(|index| all.iter().map(|values| values[index]).sum()).collect()
}
