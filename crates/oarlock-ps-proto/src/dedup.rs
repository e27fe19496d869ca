//! Deduplication: which edits have been applied, so that a resent one is not applied twice.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The most calls that a client may have in flight, and so may send again.
pub const WINDOW: usize = u64::BITS as usize;

/// Clients that die stay listed. Beyond this many, the least recently active is dropped.
const CLIENTS_MAX: usize = 1 << 16;

/// Identifies an edit. A client numbers its edits from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EditId {
    pub client: u64,
    pub number: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DedupTable {
    #[serde(rename = "accounts")]
    clients: BTreeMap<u64, ClientEdits>,
    edits: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct ClientEdits {
    last: u64,
    /// Bit `n` is set if the edit `last - n` was applied, and clear if it was refused.
    applied: u64,
    /// The table's `edits` at this client's last edit.
    touched: u64,
    /// Whether it has only made tables and checkpoints.
    #[serde(default)]
    is_reader: bool,
    /// Of the latest edits that were refused after some pieces, the numbers and how many those were.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    parts: Vec<(u64, usize)>,
}

impl DedupTable {
    /// The number of a client's last edit that was applied, or 0.
    pub fn last(&self, client: u64) -> u64 {
        self.clients.get(&client).map_or(0, |entry| entry.last)
    }

    /// Those that have made edits, and have not left.
    pub fn clients(&self) -> impl Iterator<Item = u64> {
        self.clients.keys().copied()
    }

    /// Whether a client has changed a table that existed.
    pub fn is_writer(&self, client: u64) -> bool {
        self.clients.get(&client).is_some_and(|entry| !entry.is_reader)
    }

    /// Whether an edit was applied. `None` if it is new.
    pub fn outcome(&self, id: EditId) -> Option<bool> {
        let entry = self.clients.get(&id.client)?;
        let back = entry.last.checked_sub(id.number)?;
        Some(back < WINDOW as u64 && entry.applied >> back & 1 == 1)
    }

    /// How many pieces of a refused edit were applied.
    pub fn taken(&self, id: EditId) -> usize {
        let mut parts = self.clients.get(&id.client).into_iter().flat_map(|it| &it.parts);
        parts.find(|it| it.0 == id.number).map_or(0, |it| it.1)
    }

    /// Notes that an edit was refused after this many pieces.
    pub(crate) fn insert_part(&mut self, id: EditId, taken: usize) {
        self.insert(id, false, true);
        if let Some(ClientEdits { parts, .. }) = self.clients.get_mut(&id.client) {
            parts.retain(|it| it.0 < id.number && id.number - it.0 < WINDOW as u64);
            parts.push((id.number, taken));
        }
    }

    pub(crate) fn insert(&mut self, id: EditId, was_applied: bool, is_writer: bool) {
        let (EditId { client, number }, is_reader) = (id, !is_writer && !self.is_writer(id.client));
        self.edits = self.edits.wrapping_add(1);
        let entry = self.clients.entry(client).or_default();
        let ahead = number.saturating_sub(entry.last).min(WINDOW as u64) as u32;
        let applied = entry.applied.unbounded_shl(ahead) | u64::from(was_applied);
        (entry.last, entry.applied) = (number, applied);
        (entry.touched, entry.is_reader) = (self.edits, is_reader);
        if self.clients.len() > CLIENTS_MAX {
            let oldest = self.clients.iter().min_by_key(|(_, entry)| entry.touched);
            if let Some((&client, _)) = oldest {
                self.forget(client);
            }
        }
    }

    pub(crate) fn forget(&mut self, client: u64) {
        self.clients.remove(&client);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_that_was_skipped_does_not_pass_for_applied() {
        let (mut dedup, id) = (DedupTable::default(), |number| EditId { client: 9, number });
        [1, 2, 4].into_iter().for_each(|number| dedup.insert(id(number), true, true));
        let outcomes = [1, 2, 3, 4, 5].map(|number| dedup.outcome(id(number)));
        assert_eq!(outcomes, [Some(true), Some(true), Some(false), Some(true), None]);
        dedup.insert(id(1000), true, true);
        assert_eq!([999, 1000].map(|it| dedup.outcome(id(it))), [Some(false), Some(true)]);
    }
}
