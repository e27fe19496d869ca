//! Pushes that were applied, wholly or in part, although their callers got an error. A caller that
//! repeats one unchanged gets only the rest done.

use std::sync::Arc;

use oarlock_base::log;
use oarlock_table::Payload;

use crate::dedup::WINDOW;
use crate::edit::Piece;
use crate::job::{PendingEdit, Shares};

/// How many other edits may come before a repeat. A caller may have started a window of them before it
/// sees the error, and may first repeat as many that were not applied.
pub const LATER_EDITS_MAX: u64 = 2 * WINDOW as u64;

#[derive(Default)]
pub(crate) struct Repeats(Vec<Raised>);

pub struct Raised {
    pub shares: Shares,
    generation: u64,
    /// How many of its pieces have been applied.
    taken: usize,
    /// Of the last attempt.
    number: u64,
}

impl Repeats {
    pub fn take_all(&mut self) -> Vec<Raised> {
        std::mem::take(&mut self.0)
    }

    /// Adds another client's push, which the edit of this number repeats.
    pub fn insert(&mut self, raised: Raised, number: u64) {
        self.0.push(Raised { number, ..raised });
    }

    /// Cuts from a new edit what an earlier attempt has applied. Returns whether anything is left.
    pub fn trim(&mut self, edit: &mut PendingEdit, is_under_way: impl Fn(u64) -> bool) -> bool {
        let is_recent = |it: &Raised| edit.number - it.number <= LATER_EDITS_MAX;
        self.0.retain(|it| it.generation == edit.generation && is_recent(it));
        let is_same = |it: &Raised| it.shares == edit.shares && !is_under_way(it.number);
        let Some(at) = self.0.iter().position(is_same) else { return true };
        let raised = &mut self.0[at];
        if raised.taken >= edit.pieces() {
            self.0.remove(at);
            return false;
        }
        raised.number = edit.number;
        edit.shares = raised.shares.iter().map(|it| skip(it, raised.taken)).collect();
        true
    }

    /// Notes the first end of an edit. It `has_raised` if its caller got an error.
    pub fn note_end(&mut self, edit: &PendingEdit, has_raised: bool) {
        if !edit.shares[0].0.iter().any(|it| it.edit.is_push()) {
            return;
        }
        let PendingEdit { number, generation, taken, .. } = *edit;
        match (self.0.iter().position(|it| it.number == number), has_raised) {
            (Some(at), true) => self.0[at].taken += taken,
            (Some(at), false) => _ = self.0.remove(at),
            (None, true) if taken > 0 => {
                self.0.push(Raised { shares: Arc::clone(&edit.shares), generation, taken, number })
            }
            _ => {}
        }
        if has_raised && taken == edit.pieces() {
            log::warn(
                "a push that raised an error had been applied. Repeating it now does nothing",
            );
        }
    }
}

/// A share without its first pieces.
fn skip(
    (pieces, payload): &(Vec<Piece>, Arc<Payload>),
    count: usize,
) -> (Vec<Piece>, Arc<Payload>) {
    let (skipped, rest) = pieces.split_at(count);
    let words = payload.words[skipped.iter().map(|it| it.keys).sum()..].to_vec();
    let floats = payload.floats[skipped.iter().map(|it| it.keys * it.width()).sum()..].to_vec();
    (rest.to_vec(), Arc::new(Payload { words, floats }))
}
