//! Telling a restarted worker from a new job.
//!
//! Both look alike at first: a client takes over a worker's number. It is then a *newcomer*, and the
//! holders of the other slots are *incumbents*. If an incumbent pushes after that, its job goes on, and
//! the newcomers are its restarted workers. Until then they are a new job, for which the incumbents
//! count as not seen yet, whatever they have done.
//!
//! A newcomer may be taken over in turn. That begins another group of newcomers, for which all earlier
//! groups are incumbents. A push joins the later groups to the pusher's own, and no earlier one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use crate::edit::WorkerSlots;

const REPLACED_MAX: usize = 1 << 16;

/// How one table's slots have changed hands since the server started.
#[derive(Default)]
pub(super) struct Handover {
    /// Oldest first. No group is empty, and no worker is in two.
    pub(super) newcomers: Vec<Newcomers>,
    /// By worker, the last client that has pushed under that number.
    pub(super) pushers: BTreeMap<usize, u64>,
    /// By worker, the last client that has opened the table while another held its number.
    pub(super) next_in_line: BTreeMap<usize, u64>,
    /// The clients that others have replaced while they were cut off. They may not push again.
    pub(super) replaced: BTreeSet<u64>,
    /// Whether a push has timed out since a worker last came for the first time.
    pub(super) has_timed_out: bool,
    pub(super) has_had_newcomers: bool,
}

pub(super) struct Newcomers {
    pub(super) workers: BTreeSet<usize>,
    /// When the last of them joined.
    pub(super) since: Instant,
    /// The load generation, and the clock at which they all begin in it.
    start: (u64, u64),
}

impl Newcomers {
    /// They begin at the slowest worker's clock, so that no old clock holds anybody back.
    pub fn new(slots: &WorkerSlots, generation: u64, since: Instant) -> Newcomers {
        let slowest = slots.values().filter(|slot| !slot.has_left).map(|slot| slot.clock).min();
        Newcomers { workers: BTreeSet::new(), since, start: (generation, slowest.unwrap_or(0)) }
    }

    /// A load resets all clocks.
    pub fn start_clock(&self, generation: u64) -> u64 {
        if generation == self.start.0 { self.start.1 } else { 0 }
    }
}

impl Handover {
    /// Notes a push from the holder of a slot, who was last known to live at `heard_at`.
    pub fn note_push(&mut self, worker: usize, client: u64, heard_at: Instant) {
        let earlier = self.pushers.insert(worker, client);
        self.replace(earlier.filter(|earlier| *earlier != client));
        if self.newcomers.last().is_some_and(|it| heard_at >= it.since) {
            let own = self.newcomers.iter().position(|it| it.workers.contains(&worker));
            for later in self.newcomers.split_off(own.map_or(0, |own| own + 1)) {
                if let Some(own) = self.newcomers.last_mut() {
                    own.workers.extend(later.workers);
                    own.since = own.since.max(later.since);
                }
            }
        }
    }

    /// Moves a worker to the last group, if there is one. A group of all `count` has no incumbents.
    pub fn add_newcomer(&mut self, worker: usize, joined_at: Instant, count: usize) {
        self.newcomers.iter_mut().for_each(|it| _ = it.workers.remove(&worker));
        let Some(last) = self.newcomers.last_mut() else { return };
        self.has_had_newcomers = true;
        last.workers.insert(worker);
        last.since = last.since.max(joined_at);
        let is_whole = last.workers.len() == count;
        self.newcomers.retain(|it| !is_whole && !it.workers.is_empty());
    }

    pub fn replace(&mut self, clients: impl IntoIterator<Item = u64>) {
        if self.replaced.len() >= REPLACED_MAX {
            self.replaced.clear();
        }
        self.replaced.extend(clients);
    }
}
