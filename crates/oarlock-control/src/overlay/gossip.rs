//! Passing each notice on once.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::news::{News, Notice};

/// How many notices are kept for groups and lines that open later: enough for a failure and the
/// shrinking after it.
const RECENT_PER_MEMBER: usize = 8;
const RECENT_MIN: usize = 256;

/// A notice that this many of its origin's later ones have overtaken was missed for good.
const OVERTAKEN_MAX: usize = 1024;

pub(super) struct Gossip {
    member: usize,
    notices_made: u64,
    seen: BTreeMap<usize, Serials>,
    recent: VecDeque<Notice>,
    recent_max: usize,
    untold: Vec<Notice>,
}

/// A set of numbers that fills up from 0.
#[derive(Default)]
struct Serials {
    first_missing: u64,
    beyond: BTreeSet<u64>,
}

impl Gossip {
    pub(super) fn new(member: usize, size: usize) -> Gossip {
        let (seen, recent, untold) = Default::default();
        let recent_max = RECENT_MIN.max(RECENT_PER_MEMBER * size);
        Gossip { member, notices_made: 0, seen, recent, recent_max, untold }
    }

    pub(super) fn announce(&mut self, news: News) {
        self.notices_made += 1;
        self.keep(Notice { origin: self.member, serial: self.notices_made - 1, news });
    }

    /// Returns whether the notice is new.
    pub(super) fn hear(&mut self, notice: &Notice) -> bool {
        let is_new = notice.origin != self.member
            && self.seen.entry(notice.origin).or_default().insert(notice.serial);
        if is_new {
            self.keep(notice.clone());
        }
        is_new
    }

    pub(super) fn recent(&self) -> impl Iterator<Item = &Notice> {
        self.recent.iter()
    }

    pub(super) fn take_untold(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.untold)
    }

    fn keep(&mut self, notice: Notice) {
        if self.recent.len() == self.recent_max {
            self.recent.pop_front();
        }
        self.recent.push_back(notice.clone());
        self.untold.push(notice);
    }
}

impl Serials {
    /// Returns whether the number is new.
    fn insert(&mut self, serial: u64) -> bool {
        let is_new = serial >= self.first_missing && self.beyond.insert(serial);
        if self.beyond.len() > OVERTAKEN_MAX {
            self.first_missing = *self.beyond.first().expect("there are many");
        }
        while self.beyond.remove(&self.first_missing) {
            self.first_missing += 1;
        }
        is_new
    }
}
