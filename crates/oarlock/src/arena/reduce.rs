//! All-reduce, reduce and reduce-scatter.
//!
//! A small tensor takes one round: each rank publishes all of it, and folds all ranks'.
//!
//! A large one is cut into a *share* for each rank, and each share into *chunks*. A slot has a
//! *cell* for each rank. In step t a rank
//! - collects the others' results for chunk t - 2,
//! - folds chunk t - 1 of its own share, into its output and into a cell, in one pass, and
//! - stages chunk t of the others' shares, unless its input lies in shared memory.
//!
//! Values always fold in rank order, so the bits don't depend on the size.

use oarlock_reduce::Reducer;
use oarlock_sys::Span;

use super::{Arena, ArenaRun, tuning};
use crate::Error;
use crate::call::{Collective, Kind, Pieces};
use crate::operation::Fault;

/// How a large reduction is cut.
struct Cut<'a> {
    input: &'a Pieces,
    /// The output by shares, if ranks collect each other's results.
    collected: Option<&'a Pieces>,
    own_output: Span,
    cell_bytes: usize,
    slot_bytes: usize,
    chunks: usize,
}

impl Arena {
    /// Takes a step and returns its note. `None` if the step must never be published.
    #[inline]
    pub(super) fn reduce(
        &mut self,
        call: &Collective,
        run: &mut ArenaRun,
    ) -> Result<Option<u64>, Fault> {
        let reducer = call.reducer.as_ref().expect("a reduction has a reducer");
        let (rank, size) = (self.slots.rank, self.slots.size);
        let (input, output) = (call.input.part(0), call.output.part(0));
        if call.kind == Kind::ReduceScatter {
            let cut = self.cut(&call.input, None, output);
            return self.reduce_in_shares(reducer, &cut, run);
        }
        if input.len() <= tuning::small_bytes(size) {
            self.reduce_whole(reducer, input, output, run);
            return Ok(Some(0));
        }
        let part_bytes = input.len().div_ceil(size).next_multiple_of(64);
        let [input, output] = [input, output].map(|whole| Pieces::Even { whole, part_bytes });
        let cut = self.cut(&input, Some(&output), output.part(rank));
        self.reduce_in_shares(reducer, &cut, run)
    }

    #[inline]
    fn reduce_whole(&mut self, reducer: &Reducer, input: Span, output: Span, run: &mut ArenaRun) {
        let slots = &self.slots;
        if run.step == 0 {
            run.rounds = 1;
            slots.next(input.len()).copy_from(input);
        } else if !output.is_empty() {
            let source =
                |rank| if rank == slots.rank { input } else { slots.current(rank, input.len()) };
            self.sources.clear();
            self.sources.extend((0..slots.size).map(source));
            reducer.fold(&self.sources, output);
        }
    }

    #[inline]
    fn cut<'a>(
        &self,
        input: &'a Pieces,
        collected: Option<&'a Pieces>,
        own_output: Span,
    ) -> Cut<'a> {
        let (longest, capacity) = (input.longest(), self.slots.cell_capacity);
        let chunks = if longest <= capacity { 1 } else { longest.div_ceil(capacity) };
        let cell_bytes = longest.min(capacity);
        let slot_bytes = cell_bytes * (self.slots.size - usize::from(collected.is_none()));
        Cut { input, collected, own_output, cell_bytes, slot_bytes, chunks }
    }

    fn reduce_in_shares(
        &mut self,
        reducer: &Reducer,
        cut: &Cut,
        run: &mut ArenaRun,
    ) -> Result<Option<u64>, Fault> {
        let step = run.step;
        let mut note = 0;
        if step == 0 {
            note = self.offer_input(cut);
        } else if step == 1 {
            self.find_inputs(cut)?;
            // No rank may return while another still reads its input.
            run.rounds = cut.chunks + usize::from(cut.collected.is_some() || self.peers.any());
        }
        if let (Some(output), Some(chunk)) = (cut.collected, step.checked_sub(2)) {
            self.collect(cut, output, chunk);
        }
        if (1..=cut.chunks).contains(&step) {
            self.fold(reducer, cut, step - 1);
            if self.peers.any() && self.slots.is_abandoned() {
                return Ok(None);
            }
        }
        if step < cut.chunks && self.peers.input(self.slots.rank).is_none() {
            self.stage(cut, step);
        }
        Ok(Some(note))
    }

    /// The note that tells the others where to read this rank's input, or 0 if it is staged.
    fn offer_input(&mut self, cut: &Cut) -> u64 {
        self.peers.clear();
        let Pieces::Even { whole, .. } = *cut.input else { return 0 };
        let is_worth_it = whole.len() > tuning::small_bytes(2);
        let offset = is_worth_it.then(|| self.heap.locate(whole)).flatten();
        offset.inspect(|_| self.peers.keep_own(self.slots.rank, whole)).unwrap_or(0)
    }

    fn find_inputs(&mut self, cut: &Cut) -> Result<(), Fault> {
        for rank in self.slots.others() {
            let offset = self.slots.note(rank);
            if offset != 0 {
                let len = cut.input.spans().iter().map(|span| span.len()).sum();
                let mapped = self.peers.attach(rank, offset, len);
                mapped
                    .map_err(|cause| Fault::Local(Error::system("map a rank's buffer", cause)))?;
            }
        }
        Ok(())
    }

    fn stage(&self, cut: &Cut, chunk: usize) {
        let slot = self.slots.next(cut.slot_bytes);
        for rank in self.slots.others() {
            let staged = cut.chunk(cut.input.part(rank), chunk);
            cut.cell(slot, self.slots.cell(self.slots.rank, rank), staged.len()).copy_from(staged);
        }
    }

    fn fold(&mut self, reducer: &Reducer, cut: &Cut, chunk: usize) {
        let (slots, me) = (&self.slots, self.slots.rank);
        let own = cut.chunk(cut.input.part(me), chunk);
        let share_offset = me * cut.input.longest();
        let source = |rank| match self.peers.input(rank) {
            _ if rank == me => own,
            Some(whole) => whole.window(share_offset + chunk * cut.cell_bytes, own.len()),
            None => cut.cell(slots.current(rank, cut.slot_bytes), slots.cell(rank, me), own.len()),
        };
        self.sources.clear();
        self.sources.extend((0..slots.size).map(source));
        let output = cut.chunk(cut.own_output, chunk);
        if cut.collected.is_none() {
            return reducer.fold(&self.sources, output);
        }
        let result = cut.cell(slots.next(cut.slot_bytes), slots.size - 1, own.len());
        if output.is_empty() {
            reducer.fold(&self.sources, result);
        } else {
            reducer.fold_twice(&self.sources, output, result);
        }
    }

    fn collect(&self, cut: &Cut, output: &Pieces, chunk: usize) {
        for rank in self.slots.others() {
            let into = cut.chunk(output.part(rank), chunk);
            into.copy_from(cut.cell(
                self.slots.current(rank, cut.slot_bytes),
                self.slots.size - 1,
                into.len(),
            ));
        }
    }
}

impl Cut<'_> {
    #[inline]
    fn chunk(&self, share: Span, chunk: usize) -> Span {
        share.window(chunk * self.cell_bytes, self.cell_bytes)
    }

    #[inline]
    fn cell(&self, slot: Span, index: usize, len: usize) -> Span {
        slot.slice(index * self.cell_bytes, len)
    }
}
