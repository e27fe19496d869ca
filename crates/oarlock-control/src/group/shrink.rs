//! Agreeing on who goes on after a failure.
//!
//! Each rank *proposes* whom to leave out, and proposes more whenever it loses a rank or hears a
//! wider proposal. It *chooses* its proposal once all the ranks in it have made the same, or takes
//! the choice of one that is still in it. It proposes only what keeps a majority.
//!
//! Any two majorities share a rank, so any two choices are nested, and no rank of the smaller goes
//! with the larger. Those that do are too few to go on, so at most one group lives.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Scene;
use crate::news::GroupNews;
use crate::{Farewell, GroupReport, Loss, Pace};

/// Beyond the peer timeout, the least that a late rank is waited for. A partition shows by then.
const MARGIN: Duration = Duration::from_secs(1);

/// The ranks to leave out.
type Proposal = BTreeSet<usize>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Vote {
    Proposed(Proposal),
    Chosen(Proposal),
    Withdrawn,
}

/// The group that goes on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Survivors {
    /// Its id, which is even.
    pub id: u64,
    /// Their ranks in the old group, in order.
    pub ranks: Vec<usize>,
}

/// Why a rank does not go on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shortfall {
    /// The others go on without it.
    Expelled,
    /// Too few are left.
    Minority {
        /// How many would go on.
        survivors: usize,
        /// Those that would not, and that may be alive.
        others: Vec<usize>,
    },
}

#[derive(Default)]
pub(super) struct Shrink {
    votes: BTreeMap<usize, Vote>,
    own: Option<Own>,
}

/// This rank's part, while it is under way.
struct Own {
    excluded: Proposal,
    /// All that it has proposed, the last of which stands.
    proposals: Vec<Proposal>,
    proposed_at: Instant,
    inquired_at: Instant,
    timeout: Duration,
}

impl Shrink {
    pub(super) fn is_open(&self) -> bool {
        self.own.is_some()
    }

    pub(super) fn begin(&mut self, expelled: Vec<usize>, timeout: Duration, now: Instant) {
        let (excluded, proposals) = (expelled.into_iter().collect(), Vec::new());
        self.own = Some(Own { excluded, proposals, proposed_at: now, inquired_at: now, timeout });
    }

    pub(super) fn hear(&mut self, rank: usize, vote: Vote) {
        if self.votes.get(&rank).is_none_or(|earlier| earlier.progress() < vote.progress()) {
            self.votes.insert(rank, vote);
        }
    }

    pub(super) fn withdraw(&mut self, scene: &mut Scene) {
        self.conclude(Vote::Withdrawn, scene);
    }

    pub(super) fn review(
        &mut self,
        scene: &mut Scene,
        pace: Pace,
        awake_since: Instant,
        now: Instant,
    ) {
        let Some(outcome) = self.decide(scene, pace, awake_since, now) else { return };
        self.conclude(outcome.clone().map_or(Vote::Withdrawn, Vote::Chosen), scene);
        let outcome = outcome.map(|chosen| survivors(scene, &chosen));
        scene.report(GroupReport::Shrunk(outcome));
    }

    fn decide(
        &mut self,
        scene: &mut Scene,
        pace: Pace,
        awake_since: Instant,
        now: Instant,
    ) -> Option<Result<Proposal, Shortfall>> {
        let (own, votes, me) = (self.own.as_mut()?, &self.votes, scene.rank());
        for (rank, vote) in votes {
            match vote {
                Vote::Chosen(chosen) if chosen.contains(&me) => {
                    return Some(Err(Shortfall::Expelled));
                }
                _ if own.excluded.contains(rank) => {}
                Vote::Chosen(chosen) if own.proposals.contains(chosen) => {
                    return Some(Ok(chosen.clone()));
                }
                _ => {}
            }
        }
        let others = (0..scene.size()).filter(|&rank| rank != me);
        let agrees = |rank: &usize, proposal: Option<&Proposal>| matches!(votes.get(rank), Some(Vote::Proposed(theirs)) if Some(theirs) == proposal);
        own.excluded.extend(others.clone().filter(|&rank| !scene.is_there(rank)));
        for (rank, vote) in votes {
            match vote {
                _ if own.excluded.contains(rank) => {}
                Vote::Proposed(theirs) => own.excluded.extend(theirs),
                Vote::Chosen(_) | Vote::Withdrawn => _ = own.excluded.insert(*rank),
            }
        }
        let waited = now.saturating_duration_since(own.proposed_at.max(awake_since));
        if own.proposals.last() == Some(&own.excluded)
            && waited >= own.timeout.max(pace.timeout() + MARGIN)
        {
            own.excluded.extend(others.clone().filter(|rank| !agrees(rank, own.proposals.last())));
        }
        if own.excluded.contains(&me) {
            return Some(Err(Shortfall::Expelled));
        }
        if own.proposals.last() != Some(&own.excluded) {
            if let Err(shortfall) = check_majority(&own.excluded, votes, scene) {
                return Some(Err(shortfall));
            }
            scene.announce(GroupNews::Vote(Vote::Proposed(own.excluded.clone())));
            own.proposals.push(own.excluded.clone());
            own.proposed_at = now;
        }
        let remaining = others.filter(|rank| !own.excluded.contains(rank));
        let awaited: Vec<usize> = remaining.filter(|it| !agrees(it, Some(&own.excluded))).collect();
        // All that watched an awaited rank may be gone. One rank asks for all.
        let is_first = votes.range(..me).all(|(rank, _)| own.excluded.contains(rank));
        if is_first && now >= own.inquired_at + pace.timeout() / 2 {
            own.inquired_at = now;
            awaited.iter().for_each(|&rank| scene.inquire(rank, now));
        }
        awaited.is_empty().then(|| Ok(own.excluded.clone()))
    }

    fn conclude(&mut self, vote: Vote, scene: &mut Scene) {
        let Some(own) = self.own.take() else { return };
        // Ranks beyond reach may have chosen another of its proposals, and wait for it there.
        for proposal in &own.proposals {
            let Survivors { id, ranks } = survivors(scene, proposal);
            if !matches!(&vote, Vote::Chosen(chosen) if chosen == proposal) {
                let rank = ranks.partition_point(|&rank| rank < scene.rank());
                scene.overlay.announce(id, rank, GroupNews::Vote(Vote::Withdrawn));
                scene.overlay.announce(id, rank, GroupNews::Left(Farewell::default()));
            }
        }
        scene.announce(GroupNews::Vote(vote));
    }
}

impl Vote {
    pub(super) fn fits(&self, size: usize) -> bool {
        match self {
            Vote::Proposed(ranks) | Vote::Chosen(ranks) => ranks.iter().all(|&rank| rank < size),
            Vote::Withdrawn => true,
        }
    }

    /// Rises with each of a rank's votes.
    fn progress(&self) -> usize {
        if let Vote::Proposed(ranks) = self { ranks.len() } else { usize::MAX }
    }
}

/// Ranks that can't be in any other group are discounted. A tie goes to the lowest rank.
fn check_majority(
    excluded: &Proposal,
    votes: &BTreeMap<usize, Vote>,
    scene: &Scene,
) -> Result<(), Shortfall> {
    let is_discounted = |rank: usize| match scene.loss(rank) {
        Some(Loss::Dead | Loss::Ended) => true,
        // A rank that has voted leaves this group whether or not it goes on in another.
        loss => (loss == Some(Loss::Gone) || scene.has_left(rank)) && !votes.contains_key(&rank),
    };
    let others: Vec<usize> =
        excluded.iter().copied().filter(|&rank| !is_discounted(rank)).collect();
    let survivors = scene.size() - excluded.len();
    let lowest = (0..scene.size()).find(|rank| !excluded.contains(rank));
    if survivors > others.len() || survivors == others.len() && lowest < others.first().copied() {
        Ok(())
    } else {
        Err(Shortfall::Minority { survivors, others })
    }
}

fn survivors(scene: &Scene, excluded: &Proposal) -> Survivors {
    let mut hasher = blake3::Hasher::new_derive_key("oarlock survivors 1");
    hasher.update(&scene.roster.id.to_le_bytes());
    excluded.iter().for_each(|&rank| _ = hasher.update(&(rank as u64).to_le_bytes()));
    let hash = *hasher.finalize().as_bytes().first_chunk().expect("a hash is 32 bytes");
    let ranks = (0..scene.size()).filter(|rank| !excluded.contains(rank)).collect();
    Survivors { id: u64::from_le_bytes(hash) & !1, ranks }
}
