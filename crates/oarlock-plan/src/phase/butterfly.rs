//! Recursive doubling, and halving and doubling: log2(n) rounds of swaps between partners.
//!
//! The swaps need a power of two of *seats*, and a seat's partners are those whose numbers differ
//! from its own in one bit. So the first few seats hold two members each: the odd one, a *guest*,
//! hands its values to the even one before the swaps and gets its result back after them.

use std::ops::Range;

use crate::group::Group;
use crate::script::Script;
use crate::{Operand, Region};

/// One member's place among the seats.
pub(crate) struct Butterfly<'a> {
    group: Group<'a>,
    seats: usize,
    guests: usize,
    seat: usize,
}

impl<'a> Butterfly<'a> {
    pub fn new(group: Group<'a>) -> Self {
        let seats = 1 << group.len.ilog2();
        let guests = group.len - seats;
        Butterfly { group, seats, guests, seat: group.me - guests.min(group.me.div_ceil(2)) }
    }

    /// All-reduces `held` into `into` in the fewest rounds, by swapping all of it in each.
    pub fn recursive_doubling(&self, script: &mut Script, held: Operand, into: Region) {
        if let Some(mut held) = self.admit_guest(script, held, into) {
            for distance in self.distances() {
                let partner = self.seat ^ distance;
                let ranks = self.group.weight(self.members(aligned(partner, distance)));
                let theirs = self.swap(script, partner, held.region, into.len, ranks);
                // Both partners fold in the same order, so that they get the same bits.
                let operands = if self.seat < partner { [held, theirs] } else { [theirs, held] };
                held = script.reduce(operands.into(), into);
            }
        }
        self.answer_guest(script, |_| into);
    }

    /// All-reduces `held` into `into`, sending it about twice whatever the number of seats.
    pub fn halving_doubling(&self, script: &mut Script, held: Operand, into: Region) {
        let share = |whole: Region, seats| whole.blocks(seats, self.seats);
        if let Some(held) = self.admit_guest(script, held, into) {
            self.halve(script, held, into, share);
            for distance in self.distances() {
                let partner = self.seat ^ distance;
                script.recv(self.rank(partner), share(into, aligned(partner, distance)));
                script.send(self.rank(partner), share(into, aligned(self.seat, distance)));
                script.wait();
            }
        }
        self.answer_guest(script, |_| into);
    }

    /// Reduces `held` in place, leaving each member with the result in its own `span` of it.
    pub fn reduce_scatter(
        &self,
        script: &mut Script,
        held: Operand,
        span: impl Fn(Range<usize>) -> Region,
    ) {
        if let Some(held) = self.admit_guest(script, held, held.region) {
            self.halve(script, held, held.region, |_, seats| span(self.members(seats)));
        }
        self.answer_guest(script, |guest| span(guest..guest + 1));
    }

    /// Gives away half of what is left in each round, until only this seat's `share` remains.
    fn halve(
        &self,
        script: &mut Script,
        held: Operand,
        into: Region,
        share: impl Fn(Region, Range<usize>) -> Region,
    ) {
        let Operand { region: mut source, mut ranks } = held;
        for distance in self.distances().rev() {
            let partner = self.seat ^ distance;
            let kept = |whole| share(whole, aligned(self.seat, distance));
            let given = share(source, aligned(partner, distance));
            let folded_by_partner = (partner % (2 * distance)..self.seats).step_by(2 * distance);
            let weight = |seat| self.group.weight(self.members(seat..seat + 1));
            let their_ranks = folded_by_partner.map(weight).sum();
            let theirs = self.swap(script, partner, given, kept(into).len, their_ranks);
            let ours = Operand { region: kept(source), ranks };
            ranks = script.reduce(vec![ours, theirs], kept(into)).ranks;
            source = into;
        }
    }

    /// Returns what this seat holds, or nothing on a guest.
    fn admit_guest(&self, script: &mut Script, held: Operand, into: Region) -> Option<Operand> {
        let Some(guest) = self.guest() else { return Some(held) };
        if guest == self.group.me {
            script.send(self.rank(self.seat), held.region);
            script.wait();
            return None;
        }
        let region = script.scoped(|script| script.scratch(into.len));
        script.recv(self.group.rank(guest), region);
        script.wait();
        let theirs = Operand { region, ranks: self.group.weight(guest..guest + 1) };
        Some(script.reduce(vec![held, theirs], into))
    }

    fn answer_guest(&self, script: &mut Script, result_of: impl Fn(usize) -> Region) {
        match self.guest() {
            Some(guest) if guest == self.group.me => {
                script.recv(self.rank(self.seat), result_of(guest));
            }
            Some(guest) => script.send(self.group.rank(guest), result_of(guest)),
            None => {}
        }
        script.wait();
    }

    /// Trades `given` for an operand, which lasts until scratch is next taken.
    fn swap(
        &self,
        script: &mut Script,
        partner: usize,
        given: Region,
        len: usize,
        ranks: usize,
    ) -> Operand {
        let region = script.scoped(|script| script.scratch(len));
        script.recv(self.rank(partner), region);
        script.send(self.rank(partner), given);
        script.wait();
        Operand { region, ranks }
    }

    fn distances(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.seats.ilog2()).map(|bit| 1 << bit)
    }

    fn guest(&self) -> Option<usize> {
        (self.seat < self.guests).then_some(2 * self.seat + 1)
    }

    fn members(&self, seats: Range<usize>) -> Range<usize> {
        seats.start + seats.start.min(self.guests)..seats.end + seats.end.min(self.guests)
    }

    fn rank(&self, seat: usize) -> usize {
        self.group.rank(self.members(seat..seat).start)
    }
}

/// The aligned run of `len` seats that holds `seat`.
fn aligned(seat: usize, len: usize) -> Range<usize> {
    let start = seat / len * len;
    start..start + len
}
