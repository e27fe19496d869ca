//! Putting a disagreement between ranks into words.

use std::cmp::Reverse;

use super::Group;
use super::vigil::Subject;
use crate::call::Fingerprint;
use crate::operation::Fault;
use crate::{Error, ErrorKind, report};

/// The most different calls that one message lists.
const CAMPS_MAX: usize = 4;

impl Group {
    #[cold]
    pub(super) fn blame(&self, subject: Subject, fault: Fault) -> Error {
        let (party, me) = (&self.party, self.rank());
        let ours = match subject {
            Subject::Collective { fingerprint, .. } => fingerprint,
            Subject::Message(message) => message.fingerprint,
        };
        let pair = |sender: usize| vec![sender.min(me), sender.max(me)];
        let counts = |sender, sent: String, expected: String| {
            let (sender_name, name) = (party.name(sender), party.name(me));
            (pair(sender), format!("{sender_name} sent {sent}, but {name} expected {expected}"))
        };
        let (ranks, why) = match fault {
            Fault::Local(error) => {
                return Error::new(
                    error.kind(),
                    vec![me],
                    format!("{subject} failed: {} {error}", party.name(me)),
                );
            }
            Fault::Calls(calls) => self.compare(calls),
            Fault::Count { sender, sent, expected } => {
                counts(sender, ours.values(sent), ours.values(expected))
            }
            Fault::Stamp { sender, sent: [number, word, bytes], expected } => {
                let is_pairwise = ours.kind().is_some_and(|kind| kind.is_pairwise());
                let theirs = Fingerprint { word, bytes };
                if number != expected[0] {
                    let why = format!(
                        "{} sent data for its call #{number}, {theirs}, where {} was in {ours}: \
                         they differed in this call or an earlier one",
                        party.name(sender),
                        party.name(me)
                    );
                    (pair(sender), why)
                } else if matches!(subject, Subject::Message(_)) || is_pairwise && word == ours.word
                {
                    counts(sender, theirs.values(bytes), ours.values(expected[2]))
                } else {
                    self.compare(vec![(me, ours), (sender, theirs)])
                }
            }
        };
        Error::new(ErrorKind::Mismatch, ranks, format!("{subject} failed: {why}"))
    }

    /// Sorts ranks into *camps* by their call, and blames all but the largest camp. If no camp is
    /// the largest, it blames all.
    fn compare(&self, mut calls: Vec<(usize, Fingerprint)>) -> (Vec<usize>, String) {
        calls.sort_unstable_by_key(|(rank, call)| (call.word, call.bytes, *rank));
        let mut camps: Vec<(Vec<usize>, Fingerprint)> = calls
            .chunk_by(|a, b| a.1 == b.1)
            .map(|camp| (camp.iter().map(|(rank, _)| *rank).collect(), camp[0].1))
            .collect();
        camps.sort_by_key(|(ranks, _)| (Reverse(ranks.len()), ranks[0]));
        let has_majority = camps.get(1).is_some_and(|second| second.0.len() < camps[0].0.len());
        let (innocent, blamed) = camps.split_at(usize::from(has_majority));
        let blamed_words = blamed
            .iter()
            .take(CAMPS_MAX)
            .map(|(ranks, call)| format!("{} called {call}", self.party.name_all(ranks)));
        let innocent_words = innocent
            .iter()
            .map(|(ranks, call)| format!("{} called {call}", report::numbers(ranks)));
        let words: Vec<String> = blamed_words.chain(innocent_words).collect();
        let mut ranks: Vec<usize> = blamed.iter().flat_map(|(ranks, _)| ranks).copied().collect();
        ranks.sort_unstable();
        (ranks, words.join("; "))
    }
}
