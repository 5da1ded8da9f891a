//! Zeroing and moving large blocks, so that they cost only the pages that the program has touched.

use std::ops::Range;

use super::blocks::Large;
use super::class::{UNIT, UNITS_PER_GRAIN, grains_of};
use super::grain::ALL_FRESH;
use super::tables::Tables;
use crate::os::memory;
use crate::size::{KIB, MIB};
use crate::space::GRAIN;

/// A smaller block is cheaper to write than to fault in again, and cannot waste much.
const LEAST_TO_DROP: usize = 16 * MIB;

/// A block that moves has at most this much of itself twice.
const STEP: usize = 4 * GRAIN;

/// From this size on, glibc moves a block without touching it, and programs count on that.
pub(crate) const LEAST_TO_MOVE_SPARSELY: usize = 128 * KIB;

impl Tables {
    /// Makes a new block's first `len` bytes zero, without touching units that are still fresh.
    ///
    /// # Safety
    /// The extent is the caller's, and has not been recorded yet.
    pub(super) unsafe fn zero_what_was_used(&self, block: &Large, len: usize) {
        let start = self.address(block.extent.start) + block.lead;
        let zero = |units: Range<usize>| {
            let Range { start: first, end } = self.addresses(units);
            // SAFETY: the run lies in the caller's block, which has no contents yet.
            unsafe { self.zero(first.max(start)..end.min(start + len), len) };
        };
        let mut run = 0..0;
        for number in grains_of(&block.used()) {
            let (first, fresh_from) = (number * UNITS_PER_GRAIN, self.grain(number).fresh_from.get());
            if fresh_from > ALL_FRESH {
                if run.end != first {
                    zero(std::mem::replace(&mut run, first..first));
                }
                run.end = first + usize::from(fresh_from);
            }
        }
        zero(run);
    }

    /// Makes part of a block of `size` bytes zero. A range that ends before it starts is empty.
    ///
    /// # Safety
    /// The range is inside a block of the caller's, and its contents are dead.
    pub(crate) unsafe fn zero(&self, mut range: Range<usize>, size: usize) {
        if range.is_empty() {
            return;
        }
        // SAFETY: each part lies in the range, which the caller lets us overwrite.
        let write = |part: Range<usize>| unsafe { memory::pointer(part.start).write_bytes(0, part.len()) };
        // SAFETY: whatever is left of the range is still the caller's, and dead.
        let drop_pages = |rest: Range<usize>| unsafe { self.drop_pages_in(rest) };
        while size >= LEAST_TO_DROP
            && let Some(dropped) = drop_pages(range.clone())
        {
            write(range.start..dropped.start);
            range.start = dropped.end;
        }
        write(range);
    }

    /// Copies `len` bytes from a block that is about to be freed, and drops its pages on the way.
    ///
    /// # Safety
    /// Both ranges are inside different blocks of the caller's, who does not read `from` again.
    pub(crate) unsafe fn move_contents(&self, from: usize, to: usize, len: usize) {
        let mut done = 0;
        while done < len {
            let end = if len < 2 * LEAST_TO_DROP {
                len
            } else {
                len.min((from + done + STEP) / GRAIN * GRAIN - from)
            };
            // SAFETY: both parts lie in the caller's ranges, which are apart.
            unsafe { copy_sparsely(from + done, to + done, end - done) };
            if end < len {
                // SAFETY: this part has been copied, and is not read again.
                unsafe { self.drop_pages_in(from + done..from + end) };
            }
            done = end;
        }
    }
}

/// Copies, but does not write zeros over zeros. Reading a page that was never touched takes no memory.
///
/// # Safety
/// Both ranges are the caller's, and are apart.
unsafe fn copy_sparsely(from: usize, to: usize, len: usize) {
    static ZEROS: [u8; UNIT] = [0; _];
    // SAFETY: it is called for at most a unit of one of the two ranges.
    let is_zero =
        |at, len| unsafe { libc::memcmp(memory::pointer(at).cast(), ZEROS.as_ptr().cast(), len) == 0 };
    // SAFETY: it is called for a part of both ranges.
    let copy = |part: Range<usize>| unsafe {
        memory::pointer(to + part.start)
            .copy_from_nonoverlapping(memory::pointer(from + part.start), part.len());
    };
    let mut run = 0..0;
    while run.end < len {
        let step = (UNIT - (to + run.end) % UNIT).min(len - run.end);
        if is_zero(from + run.end, step) && is_zero(to + run.end, step) {
            copy(run.clone());
            run.start = run.end + step;
        }
        run.end += step;
    }
    copy(run);
}
