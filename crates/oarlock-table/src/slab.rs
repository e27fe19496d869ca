//! The memory of a shard's rows. It grows by segments, which double up to a largest size.
//!
//! A segment holds its rows' values, then their optimizer state, and then their stamps. So a pull
//! touches as few cache lines as it would with no optimizer.

use std::ptr::slice_from_raw_parts_mut;
use std::{io, iter, mem};

use oarlock_sys::cpu;

use crate::arena::{Arena, Segment};
use crate::index::ABSENT;
use crate::share::Share;

/// The first segment has 2 to this power rows. One of a single row could misalign its stamp.
const FIRST_SHIFT: u32 = 1;

/// Unless two rows take more.
const SEGMENT_BYTES_MAX: usize = 256 << 10;

/// How many rows before its use a row is prefetched.
const AHEAD: usize = 16;

/// Is in the stamp of a free row, which so never looks expired.
pub(crate) const FREE: u64 = 1 << 63;

pub(crate) struct Slab {
    pub(crate) dim: usize,
    pub(crate) state_width: usize,
    /// The largest segments have 2 to this power rows.
    shift: u32,
    segments: Vec<Segment>,
    arena: Arena,
    /// How many rows have ever been in use.
    pub(crate) high_water: u32,
    /// The head of the free list, which is linked through the stamps.
    first_free: u32,
}

pub(crate) struct Row<'a> {
    pub(crate) values: &'a [f32],
    pub(crate) state: &'a [f32],
    pub(crate) stamp: &'a u64,
}

pub(crate) struct RowMut<'a> {
    pub(crate) values: &'a mut [f32],
    pub(crate) state: &'a mut [f32],
    pub(crate) stamp: &'a mut u64,
}

/// The addresses of a row's values, state and stamp.
type Addresses = (*mut [f32], *mut [f32], *mut u64);

impl Slab {
    pub fn new(dim: usize, state_width: usize, arena: Arena) -> Slab {
        let shift =
            (SEGMENT_BYTES_MAX / (4 * (dim + state_width) + 8)).max(1 << FIRST_SHIFT).ilog2();
        let segments = Vec::new();
        Slab { dim, state_width, shift, segments, arena, high_water: 0, first_free: ABSENT }
    }

    #[inline(always)]
    pub fn row_bytes(&self) -> usize {
        4 * (self.dim + self.state_width) + 8
    }

    /// Returns a row with undefined contents.
    pub fn allocate(&mut self) -> io::Result<u32> {
        let row = self.first_free;
        if row != ABSENT {
            self.first_free = *self.row(row).stamp as u32;
            return Ok(row);
        }
        let (segment, shift, _) = self.locate(self.high_water);
        if segment == self.segments.len() {
            self.segments.push(self.arena.allocate(self.row_bytes() << shift)?);
        }
        let row = self.high_water;
        self.high_water = row.checked_add(1).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(row)
    }

    /// Forgets the free rows, and returns those below `len`. The caller must move each row from `len`
    /// on to one of them, and then `truncate`.
    pub fn take_free_below(&mut self, len: u32) -> Vec<u32> {
        let first = Some(mem::replace(&mut self.first_free, ABSENT));
        let next = |&row: &u32| (row != ABSENT).then(|| *self.row(row).stamp as u32);
        iter::successors(first, next).filter(|&row| row < len).collect()
    }

    pub fn copy(&mut self, from: u32, to: u32) {
        let Row { values, state, stamp } = self.row(from);
        let (floats, stamp, dim) = ([values, state].concat(), *stamp, self.dim);
        let row = self.row_mut(to);
        row.values.copy_from_slice(&floats[..dim]);
        row.state.copy_from_slice(&floats[dim..]);
        *row.stamp = stamp;
    }

    pub fn truncate(&mut self, len: u32) {
        let (kept, row_bytes) =
            (len.checked_sub(1).map_or(0, |last| self.locate(last).0 + 1), self.row_bytes());
        for (index, segment) in (kept as u32..).zip(self.segments.drain(kept..)) {
            segment.release(row_bytes << (index + FIRST_SHIFT).min(self.shift));
        }
        self.high_water = len;
    }

    pub fn free(&mut self, row: u32) {
        *self.row_mut(row).stamp = FREE | u64::from(self.first_free);
        self.first_free = row;
    }

    #[inline(always)]
    pub fn row(&self, row: u32) -> Row<'_> {
        let (values, state, stamp) = self.addresses(row);
        // SAFETY: they lie in a segment, and nothing writes it while `self` is borrowed.
        unsafe { Row { values: &*values, state: &*state, stamp: &*stamp } }
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: u32) -> RowMut<'_> {
        let (values, state, stamp) = self.addresses(row);
        // SAFETY: they lie apart in a segment of this slab's alone, which is borrowed exclusively.
        unsafe { RowMut { values: &mut *values, state: &mut *state, stamp: &mut *stamp } }
    }

    #[inline(always)]
    pub fn prefetch_stamp(&self, row: u32) {
        if row != ABSENT {
            cpu::prefetch(self.addresses(row).2, size_of::<u64>());
        }
    }

    /// Calls `read` with each key, its row's number and that row.
    pub fn for_each_row(&self, entries: &[(u64, u32)], mut read: impl FnMut(u64, u32, Row)) {
        entries.iter().take(AHEAD).for_each(|it| self.prefetch(it.1));
        for (at, &(key, row)) in entries.iter().enumerate() {
            entries.get(at + AHEAD).into_iter().for_each(|it| self.prefetch(it.1));
            read(key, row, self.row(row));
        }
    }

    /// Calls `change` with each index of `rows`, the row there, and that key's `width` floats of the
    /// share. `ABSENT` is skipped.
    #[inline(always)]
    pub fn update_rows(
        &mut self,
        rows: &[u32],
        (share, width): (Share, usize),
        change: impl Fn(usize, RowMut, &[f32]),
    ) {
        cpu::vectorized(
            #[inline(always)]
            || {
                for ahead in 0..rows.len() + AHEAD {
                    if let Some(&row) = rows.get(ahead).filter(|&&row| row != ABSENT) {
                        self.prefetch(row);
                        cpu::prefetch(share.row(ahead, width).as_ptr(), 4 * width);
                    }
                    let at = ahead.wrapping_sub(AHEAD);
                    if let Some(&row) = rows.get(at).filter(|&&row| row != ABSENT) {
                        change(at, self.row_mut(row), share.row(at, width));
                    }
                }
            },
        )
    }

    #[inline(always)]
    fn prefetch(&self, row: u32) {
        let (values, state, stamp) = self.addresses(row);
        cpu::prefetch(values.cast::<f32>(), 4 * self.dim);
        cpu::prefetch(state.cast::<f32>(), 4 * self.state_width);
        cpu::prefetch(stamp, size_of::<u64>());
    }

    /// A row's segment, that segment's shift, and the row's index within it.
    #[inline(always)]
    fn locate(&self, row: u32) -> (usize, u32, usize) {
        let number = row as usize + (1 << FIRST_SHIFT);
        let shift = number.ilog2().min(self.shift);
        ((number >> shift) + (shift - FIRST_SHIFT) as usize - 1, shift, number & ((1 << shift) - 1))
    }

    /// All are aligned, since a segment has an even number of rows.
    #[inline(always)]
    fn addresses(&self, row: u32) -> Addresses {
        let (segment, shift, within) = self.locate(row);
        let values = self.segments[segment].start().cast::<f32>();
        let state = values.wrapping_add(self.dim << shift);
        let stamps = state.wrapping_add(self.state_width << shift).cast::<u64>();
        (
            slice_from_raw_parts_mut(values.wrapping_add(within * self.dim), self.dim),
            slice_from_raw_parts_mut(
                state.wrapping_add(within * self.state_width),
                self.state_width,
            ),
            stamps.wrapping_add(within),
        )
    }
}
