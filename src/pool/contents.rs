//! Zeroing and moving large blocks, so that they cost only the pages that the program has touched.

use std::ops::Range;

use super::tables::Tables;
use crate::os::memory;
use crate::size::MIB;
use crate::space::GRAIN;

/// A smaller block is cheaper to write than to fault in again, and cannot waste much.
const LEAST_TO_DROP: usize = 16 * MIB;

/// A block that moves has at most this much of itself twice.
const STEP: usize = 4 * GRAIN;

impl Tables {
    /// Makes part of a block of `size` bytes zero.
    ///
    /// # Safety
    /// The range is inside a block of the caller's, and its contents are dead.
    pub(crate) unsafe fn zero(&self, mut range: Range<usize>, size: usize) {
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
            unsafe {
                memory::pointer(to + done).copy_from_nonoverlapping(memory::pointer(from + done), end - done)
            };
            if end < len {
                // SAFETY: this part has been copied, and is not read again.
                unsafe { self.drop_pages_in(from + done..from + end) };
            }
            done = end;
        }
    }
}
