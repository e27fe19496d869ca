//! Several copies in one pass, which keeps more cache misses in flight than each could alone.

use oarlock_sys::Span;

use crate::InstructionSet;
use crate::prefetch::{self, AHEAD_BYTES, Intent, LINE_BYTES};

const TOGETHER_MAX: usize = 3;

/// A destination, and a source of the same length.
pub type Move = (Span, Span);

/// Makes the copies as if in order. A destination may begin at the same byte as any source, but
/// must not overlap one in any other way.
///
/// Prefer it even for one copy: on AMD, memcpy stalls when a destination lies just past its source
/// in their pages, as parts of two tensors often do.
#[inline(always)]
#[track_caller]
pub fn copy_together<const N: usize>(moves: [Move; N]) {
    const { assert!(N <= TOGETHER_MAX) };
    if moves.iter().all(|(into, _)| into.len() < AHEAD_BYTES) {
        for (into, from) in moves {
            if !into.is_empty() {
                into.copy_from(from);
            }
        }
        return;
    }
    copy_long(InstructionSet::best(), &moves);
}

pub(crate) fn copy_long(set: InstructionSet, moves: &[Move]) {
    assert!(
        moves.iter().all(|(into, from)| into.len() == from.len()),
        "a copy's spans differ in length"
    );
    let mut done = 0;
    loop {
        let unfinished = moves.iter().filter(|(into, from)| into.len() > done && into != from);
        let Some(end) = unfinished.clone().map(|(into, _)| into.len()).min() else { return };
        let mut batch = [(Span::EMPTY, Span::EMPTY); TOGETHER_MAX];
        let rest = |span: &Span| span.slice(done, end - done);
        let count = batch
            .iter_mut()
            .zip(unfinished)
            .map(|(it, (into, from))| *it = (rest(into), rest(from)))
            .count();
        set.stream(&batch[..count]);
        done = end;
    }
}

/// The loop that each instruction set compiles, for one to three moves of one length.
#[inline(always)]
pub(crate) fn stream(moves: &[Move]) {
    match *moves {
        [a] => stream_lines([a]),
        [a, b] => stream_lines([a, b]),
        [a, b, c] => stream_lines([a, b, c]),
        _ => unreachable!("there are one to three moves"),
    }
}

#[inline(always)]
fn stream_lines<const N: usize>(moves: [Move; N]) {
    let len = moves[0].0.len();
    // Writes first, so that a line that is both read and written is fetched once.
    for (into, from) in moves {
        assert!(into.len() == len && from.len() == len);
        prefetch::start(into, Intent::Write);
    }
    for (_, from) in moves {
        prefetch::start(from, Intent::Read);
    }
    let mut offset = 0;
    while offset + LINE_BYTES <= len {
        if offset + AHEAD_BYTES < len {
            for (into, _) in moves {
                prefetch::line(into, offset + AHEAD_BYTES, Intent::Write);
            }
            for (_, from) in moves {
                prefetch::line(from, offset + AHEAD_BYTES, Intent::Read);
            }
        }
        for (into, from) in moves {
            // SAFETY: the line lies within both spans.
            unsafe {
                let line = from.as_ptr().add(offset).cast::<[u64; 8]>().read_unaligned();
                into.as_ptr().add(offset).cast::<[u64; 8]>().write_unaligned(line);
            }
        }
        offset += LINE_BYTES;
    }
    for (into, from) in moves {
        into.window(offset, LINE_BYTES).copy_from(from.window(offset, LINE_BYTES));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_read_before_it_is_refilled_whatever_the_lengths() {
        const LENGTHS: [usize; 6] = [0, 1, 64, 300, 2049, 5000];
        let pattern =
            |seed: usize| -> Vec<u8> { (0..5001).map(|i| (i * 7 + seed) as u8).collect() };
        for set in InstructionSet::present() {
            for (taken, given) in LENGTHS.into_iter().flat_map(|a| LENGTHS.map(|b| (a, b))) {
                let mut buffers = [1, 2, 3].map(pattern);
                // SAFETY: the buffers outlive the spans, and are not used meanwhile.
                let [output, cell, input] =
                    buffers.each_mut().map(|it| unsafe { Span::new(it.as_mut_ptr(), it.len()) });
                let take = (output.slice(1, taken), cell.slice(0, taken));
                copy_long(set, &[take, (cell.slice(0, given), input.slice(1, given))]);

                let [mut output, mut cell, input] = [1, 2, 3].map(pattern);
                output[1..=taken].copy_from_slice(&cell[..taken]);
                cell[..given].copy_from_slice(&input[1..=given]);
                assert!(buffers == [output, cell, input], "{} {taken} {given}", set.name());
            }
        }
    }
}
