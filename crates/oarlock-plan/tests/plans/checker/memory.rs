//! One rank's buffers, with the rules on who may touch each element and when.

use std::ops::Range;

use oarlock_plan::{Buffer, Collective, Fold, Operand, Region, Request};

use super::meaning::{self, Tensor};
use super::terms::{GARBAGE, Term, Terms};
use super::{Flaw, ensure};

pub struct Memory<'a> {
    request: &'a Request,
    rank: usize,
    size: usize,
    in_place: bool,
    input: Area<'a>,
    output: Area<'a>,
    scratch: Area<'a>,
    cells: Vec<Cell>,
    first_input: Term,
    segment: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// The cells of a tensor. Each part has room for the longest.
struct Area<'a> {
    tensor: Tensor<'a>,
    parts: usize,
    start: usize,
    stride: usize,
}

#[derive(Clone, Copy)]
struct Cell {
    term: Term,
    /// The one segment that may touch it.
    segment: u32,
    /// The open transfer that uses it. Several may read it at once.
    open: Option<Access>,
}

const UNCLAIMED: u32 = u32::MAX;
const BLANK: Cell = Cell { term: GARBAGE, segment: UNCLAIMED, open: None };

impl<'a> Memory<'a> {
    pub fn new(
        request: &'a Request,
        rank: usize,
        size: usize,
        scratch_len: usize,
        terms: &mut Terms,
    ) -> Self {
        let (input, output) = meaning::tensors(&request.collective, rank);
        let input = Area::new(input, size, 0);
        let output = Area::new(output, size, input.end());
        let scratch = Area::new(Tensor::Whole(scratch_len), size, output.end());
        let broadcasts = matches!(request.collective, Collective::Broadcast { .. });
        let mut memory = Memory {
            request,
            rank,
            size,
            in_place: (request.in_place || broadcasts) && input.parts > 0 && output.parts > 0,
            cells: vec![BLANK; scratch.end()],
            first_input: terms.inputs(input.end()),
            segment: 0,
            input,
            output,
            scratch,
        };
        for part in 0..memory.input.parts {
            let start = memory.start(Buffer::Input(part));
            for offset in 0..memory.input.tensor.len(part) {
                memory.cells[start + offset].term = memory.input(part, offset);
            }
        }
        memory
    }

    /// The term that an input element held at first.
    pub fn input(&self, part: usize, offset: usize) -> Term {
        self.first_input + (part * self.input.stride + offset) as Term
    }

    pub fn output(&self, part: usize, offset: usize) -> Term {
        self.cells[self.start(Buffer::Output(part)) + offset].term
    }

    /// The part, offset and term of each output element.
    pub fn outputs(&self) -> impl Iterator<Item = (usize, usize, Term)> {
        (0..self.output.parts).flat_map(move |part| {
            let offsets = 0..self.output.tensor.len(part);
            offsets.map(move |offset| (part, offset, self.output(part, offset)))
        })
    }

    pub fn begin_segment(&mut self, segment: usize) {
        self.segment = segment as u32;
        self.cells[self.scratch.start..].fill(BLANK);
    }

    /// Hands a region to a transfer until `close`, and returns its cells.
    pub fn open(&mut self, region: Region, access: Access) -> Result<Range<usize>, Flaw> {
        let cells = self.touch(region, access)?;
        self.cells[cells.clone()].iter_mut().for_each(|cell| cell.open = Some(access));
        Ok(cells)
    }

    pub fn close(&mut self, cells: Range<usize>) {
        self.cells[cells].iter_mut().for_each(|cell| cell.open = None);
    }

    pub fn deliver(&mut self, into: Range<usize>, sender: &Memory, from: Range<usize>) {
        for (into, from) in self.cells[into].iter_mut().zip(&sender.cells[from]) {
            into.term = from.term;
        }
    }

    pub fn copy(&mut self, from: Region, into: Region) -> Result<(), Flaw> {
        let (source, target) = (self.touch(from, Access::Read)?, self.touch(into, Access::Write)?);
        ensure(from.len == into.len && apart(&source, &target), Flaw::Misfit(from))?;
        for (from, into) in source.zip(target) {
            self.cells[into].term = self.cells[from].term;
        }
        Ok(())
    }

    pub fn reduce(
        &mut self,
        from: &[Operand],
        into: Region,
        terms: &mut Terms,
    ) -> Result<(), Flaw> {
        let rank_order = self.request.fold == Fold::RankOrder;
        let all_raw = from.len() == self.size && from.iter().all(|operand| operand.ranks == 1);
        ensure(all_raw || !rank_order, Flaw::NotRankOrder)?;

        let target = self.touch(into, Access::Write)?;
        let mut starts = Vec::with_capacity(from.len());
        for &Operand { region, .. } in from {
            let source = self.touch(region, Access::Read)?;
            let fits = region.len == into.len && (source == target || apart(&source, &target));
            ensure(fits, Flaw::Misfit(region))?;
            starts.push(source.start);
        }

        let mut operands = Vec::with_capacity(from.len());
        for offset in 0..into.len {
            operands.clear();
            for (operand, start) in from.iter().zip(&starts) {
                let term = self.cells[start + offset].term;
                ensure(term != GARBAGE, Flaw::FoldsGarbage(operand.region))?;
                ensure(terms.ranks(term) == operand.ranks, Flaw::WrongWeight(operand.region))?;
                operands.push(term);
            }
            ensure(!rank_order || operands.is_sorted(), Flaw::NotRankOrder)?;
            self.cells[target.start + offset].term = terms.fold(&operands);
        }
        Ok(())
    }

    fn touch(&mut self, region: Region, access: Access) -> Result<Range<usize>, Flaw> {
        let (area, part) = self.area(region.buffer);
        let exists = part < area.parts && region.offset + region.len <= area.tensor.len(part);
        let (nameable, writable) = match (&self.request.collective, region.buffer) {
            (Collective::Broadcast { .. }, Buffer::Input(_)) => (false, false),
            (Collective::Broadcast { root, .. }, Buffer::Output(_)) => (true, self.rank != *root),
            (_, buffer) => (true, !matches!(buffer, Buffer::Input(_))),
        };
        ensure(exists && nameable, Flaw::NoSuchRegion(region))?;
        ensure(writable || access == Access::Read, Flaw::WritesInput(region))?;

        let start = self.start(region.buffer) + region.offset;
        for cell in &mut self.cells[start..start + region.len] {
            if cell.open.is_some_and(|open| open == Access::Write || access == Access::Write) {
                return Err(Flaw::InUse(region));
            }
            if cell.segment != UNCLAIMED && cell.segment != self.segment {
                return Err(Flaw::SharedBySegments(region));
            }
            cell.segment = self.segment;
        }
        Ok(start..start + region.len)
    }

    fn start(&self, mut buffer: Buffer) -> usize {
        if self.in_place {
            buffer = meaning::alias(&self.request.collective, self.rank, buffer);
        }
        let (area, part) = self.area(buffer);
        area.start + part * area.stride
    }

    fn area(&self, buffer: Buffer) -> (&Area<'a>, usize) {
        match buffer {
            Buffer::Input(part) => (&self.input, part),
            Buffer::Output(part) => (&self.output, part),
            Buffer::Scratch => (&self.scratch, 0),
        }
    }
}

impl<'a> Area<'a> {
    fn new(tensor: Tensor<'a>, size: usize, start: usize) -> Self {
        let parts = tensor.parts(size);
        let stride = (0..parts).map(|part| tensor.len(part)).max().unwrap_or(0);
        Area { tensor, parts, start, stride }
    }

    fn end(&self) -> usize {
        self.start + self.parts * self.stride
    }
}

fn apart(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.end <= other.start || other.end <= one.start
}
