//! Trainers and servers on a simulated network, with kills, stalls, full disks and power loss.
//!
//! `make soak SEEDS=17..18` runs other seeds. With `TRACE=1` it prints all that happens.

mod checks;
mod client;
mod faults;
mod history;
mod journal;
mod network;
mod scenario;
mod server;
mod session;
mod trainer;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;
use std::{env, panic};

use oarlock_base::log::{self, LogLevel};

use scenario::Scenario;

const SEEDS: Range<u64> = 0..500;

/// The default seeds must reach these, or the checks would prove little.
const PATHS: [&str; 6] = [
    "a lost decision was restored in another place",
    "a push was left in doubt",
    "a push was refused after a part",
    "a server lacked the carrier's edit",
    "an orphan was voided",
    "the leader took decisions from a follower",
];

#[test]
fn no_seed_loses_doubles_or_splits_a_push() {
    let chosen = env::var("SEEDS").ok().map(|text| {
        let (first, end) = text.split_once("..").expect("SEEDS is a range");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let counts = run_all(chosen.clone().unwrap_or(SEEDS));
    for path in PATHS {
        assert!(chosen.is_some() || counts.contains_key(path), "no seed has reached: {path}");
    }
}

/// A request from before a power loss replaced a decided edit on a follower, under `--sync always`.
#[test]
fn an_old_request_replaces_no_edit_whose_decision_was_lost() {
    run_all([34283]);
}

#[test]
fn a_new_job_that_starts_at_odd_clocks_on_its_tables_does_not_deadlock() {
    run_all([83160]);
}

#[test]
fn a_lost_step_takes_the_repeated_push_of_a_worker_that_withdrew_its_first() {
    run_all([2065, 4665, 3027]);
}

/// Returns how many seeds have reached each rare path.
fn run_all(seeds: impl IntoIterator<Item = u64>) -> BTreeMap<&'static str, u64> {
    log::set_level(LogLevel::Off);
    let (mut counts, mut failures, mut total) = (BTreeMap::new(), Vec::new(), 0);
    let (is_traced, began_at) = (env::var_os("TRACE").is_some(), Instant::now());
    for seed in seeds {
        let outcome = panic::catch_unwind(|| Scenario::new(seed, is_traced).run());
        match outcome.unwrap_or_else(|_| Err("it panicked".into())) {
            Ok(paths) => paths.into_iter().for_each(|it| *counts.entry(it).or_insert(0) += 1),
            Err(fault) => {
                println!("seed {seed}: {fault}");
                failures.push(seed);
            }
        }
        total += 1;
    }
    println!("{} of {total} seeds failed, in {:.1?}", failures.len(), began_at.elapsed());
    counts.iter().for_each(|(path, count)| println!("{count:8} {path}"));
    assert!(failures.is_empty(), "these seeds failed: {:?}", &failures[..failures.len().min(20)]);
    counts
}
