//! Symbolic values: input elements, and folds of other values.

use std::ops::Range;

/// Two terms are equal exactly if they fold the same inputs in the same order and association.
pub type Term = u32;

/// What memory holds before it is written. It may be moved, as padding, but not folded.
pub const GARBAGE: Term = Term::MAX;

/// All the terms of a call. The inputs are numbered first, in rank order, and then the folds.
#[derive(Default)]
pub struct Terms {
    inputs: Term,
    folds: Vec<Fold>,
    operands: Vec<Term>,
    /// For each term, the latest fold that starts with it. It heads a list, through `earlier`, in
    /// which an equal fold is found without hashing.
    latest_fold: Vec<Term>,
}

struct Fold {
    operands: Range<u32>,
    ranks: u32,
    earlier: Term,
}

impl Terms {
    /// Makes `len` inputs with consecutive numbers, and returns the first.
    pub fn inputs(&mut self, len: usize) -> Term {
        assert!(self.folds.is_empty());
        self.inputs += len as Term;
        self.inputs - len as Term
    }

    pub fn fold(&mut self, operands: &[Term]) -> Term {
        let new = self.inputs + self.folds.len() as Term;
        self.latest_fold.resize(new as usize, GARBAGE);
        let earlier = self.latest_fold[operands[0] as usize];
        let mut known = earlier;
        while let Some(fold) = self.get(known) {
            if self.operands_of(fold) == operands {
                return known;
            }
            known = fold.earlier;
        }
        let ranks = operands.iter().map(|&operand| self.ranks(operand) as u32).sum();
        let start = self.operands.len() as u32;
        self.operands.extend(operands);
        self.folds.push(Fold { operands: start..self.operands.len() as u32, ranks, earlier });
        self.latest_fold[operands[0] as usize] = new;
        new
    }

    /// How many inputs a term holds.
    pub fn ranks(&self, term: Term) -> usize {
        self.get(term).map_or(1, |fold| fold.ranks as usize)
    }

    /// The inputs that a term holds, each as often as it holds it.
    pub fn sorted_inputs(&self, term: Term) -> Vec<Term> {
        let (mut inputs, mut pending) = (vec![], vec![term]);
        while let Some(term) = pending.pop() {
            match self.get(term) {
                Some(fold) => pending.extend(self.operands_of(fold)),
                None => inputs.push(term),
            }
        }
        inputs.sort();
        inputs
    }

    fn get(&self, term: Term) -> Option<&Fold> {
        self.folds.get(term.checked_sub(self.inputs)? as usize)
    }

    fn operands_of(&self, fold: &Fold) -> &[Term] {
        &self.operands[fold.operands.start as usize..fold.operands.end as usize]
    }
}
