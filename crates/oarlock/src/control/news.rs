//! What ranks tell each other apart from data, and where a group's calls read it.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::call::Fingerprint;
use crate::{Error, lock};

/// How many notices are kept for groups and lines that open later.
const RECENT_MAX: usize = 256;

/// A piece of news on its way to every rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Notice {
    pub(super) origin: usize,
    /// Counts the origin's notices from 0.
    pub(super) serial: u64,
    pub(super) news: News,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum News {
    /// The origin has closed its last group, and is about to close its connections.
    Gone,
    /// A member has ended, or fallen silent, without a word.
    Lost { member: usize, cause: String },
    /// A member no longer answers. It may have left, with no neighbour there to pass that on.
    Absent { member: usize },
    /// The origin wants a link to this member, and can't get through.
    CallMe { member: usize },
    /// The origin, as this rank of a group, has something to say to the group.
    Group { id: u64, rank: usize, news: GroupNews },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum GroupNews {
    Failed(Error),
    Left(Farewell),
    Stalled { number: u64, fingerprint: Fingerprint },
}

/// What a rank had done when it left a group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Farewell {
    /// The number of the first collective that it did not finish.
    pub(crate) calls: u64,
    pub(crate) frames_sent: Vec<(usize, u64)>,
}

/// One group's news.
pub(crate) struct Board {
    members: Arc<[usize]>,
    /// The first cause.
    pub(crate) failure: OnceLock<Error>,
    pub(crate) bulletin: Mutex<Bulletin>,
}

/// All by rank within the group.
#[derive(Default)]
pub(crate) struct Bulletin {
    /// In the order in which they were heard of.
    pub(crate) losses: Vec<Loss>,
    pub(crate) farewells: HashMap<usize, Farewell>,
    /// The last collective in which each rank was stalled.
    pub(crate) stalls: HashMap<usize, (u64, Fingerprint)>,
}

pub(crate) struct Loss {
    pub(crate) rank: usize,
    pub(crate) heard_at: Instant,
    pub(crate) cause: Cause,
}

/// How a member departed.
#[derive(Clone)]
pub(crate) struct Cause {
    /// What follows the rank's name in a message.
    pub(crate) words: String,
    /// A death fails any call that stalls. Any other departure fails those that wait for the rank.
    pub(crate) is_death: bool,
}

/// All that this rank has heard.
pub(super) struct Ledger {
    boards: HashMap<u64, Arc<Board>>,
    seen: Vec<Serials>,
    recent: VecDeque<Notice>,
    /// The members that have gone or been lost, in that order, with the cause.
    departures: Vec<(usize, Cause)>,
    has_departed: Vec<bool>,
}

/// A set of numbers that fills up from 0.
#[derive(Clone, Default)]
struct Serials {
    first_missing: u64,
    beyond: BTreeSet<u64>,
}

impl Ledger {
    pub(super) fn new(size: usize) -> Ledger {
        Ledger {
            boards: HashMap::new(),
            seen: vec![Serials::default(); size],
            recent: VecDeque::new(),
            departures: Vec::new(),
            has_departed: vec![false; size],
        }
    }

    pub(super) fn open_board(&mut self, id: u64, members: &Arc<[usize]>) -> Arc<Board> {
        let members = Arc::clone(members);
        let board =
            Arc::new(Board { members, failure: OnceLock::new(), bulletin: Mutex::default() });
        self.departures.iter().for_each(|(member, cause)| board.post_loss(*member, cause));
        for notice in &self.recent {
            if let News::Group { id: about, rank, news } = &notice.news
                && *about == id
            {
                board.post(*rank, news);
            }
        }
        self.boards.insert(id, Arc::clone(&board));
        board
    }

    pub(super) fn close_board(&mut self, id: u64) {
        self.boards.remove(&id);
    }

    pub(super) fn has_departed(&self, member: usize) -> bool {
        self.has_departed[member]
    }

    pub(super) fn recent(&self) -> Vec<Notice> {
        self.recent.iter().cloned().collect()
    }

    /// Files a notice, and returns whether it is worth passing on.
    pub(super) fn record(&mut self, notice: &Notice, is_own: bool) -> bool {
        if !self.seen.get_mut(notice.origin).is_some_and(|seen| seen.insert(notice.serial)) {
            return false;
        }
        let is_fresh = match &notice.news {
            News::Gone => self.depart(notice.origin, "has left the job", false),
            News::Lost { member, cause } => self.depart(*member, cause, true),
            News::Absent { member } => self.depart(*member, "has died or left the job", false),
            News::CallMe { .. } => true,
            News::Group { id, rank, news } => {
                self.boards.get(id).filter(|_| !is_own).inspect(|board| board.post(*rank, news));
                true
            }
        };
        if is_fresh {
            if self.recent.len() == RECENT_MAX {
                self.recent.pop_front();
            }
            self.recent.push_back(notice.clone());
        }
        is_fresh
    }

    fn depart(&mut self, member: usize, words: &str, is_death: bool) -> bool {
        let is_fresh =
            self.has_departed.get_mut(member).is_some_and(|it| !std::mem::replace(it, true));
        if is_fresh {
            let cause = Cause { words: words.into(), is_death };
            self.boards.values().for_each(|board| board.post_loss(member, &cause));
            self.departures.push((member, cause));
        }
        is_fresh
    }
}

impl Board {
    fn post(&self, rank: usize, news: &GroupNews) {
        match news {
            _ if rank >= self.members.len() => {}
            GroupNews::Failed(error) => _ = self.failure.set(error.clone()),
            GroupNews::Left(farewell) => {
                _ = lock(&self.bulletin).farewells.insert(rank, farewell.clone())
            }
            GroupNews::Stalled { number, fingerprint } => {
                let stalls = &mut lock(&self.bulletin).stalls;
                if stalls.get(&rank).is_none_or(|(earlier, _)| earlier < number) {
                    stalls.insert(rank, (*number, *fingerprint));
                }
            }
        }
    }

    fn post_loss(&self, member: usize, cause: &Cause) {
        if let Some(rank) = self.members.iter().position(|&other| other == member) {
            lock(&self.bulletin).losses.push(Loss {
                rank,
                heard_at: Instant::now(),
                cause: cause.clone(),
            });
        }
    }
}

impl Bulletin {
    /// Whether a rank has left the group, or the job.
    pub(crate) fn is_gone(&self, rank: usize) -> bool {
        self.farewells.contains_key(&rank) || self.losses.iter().any(|loss| loss.rank == rank)
    }
}

impl Serials {
    /// Returns whether the number is new.
    fn insert(&mut self, serial: u64) -> bool {
        let is_new = serial >= self.first_missing && self.beyond.insert(serial);
        while self.beyond.remove(&self.first_missing) {
            self.first_missing += 1;
        }
        is_new
    }
}
