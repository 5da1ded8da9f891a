//! Starting large blocks at different offsets.
//!
//! Arrays that all begin on a page, or on a huge page, compete for the same sets of the CPU's caches, and a loop over
//! many of them runs several times slower. So a block begins a little way into its extent. Blocks of plain bytes do not:
//! they are messages and files' contents, which gain nothing, and whose sizes often fill pages exactly.

use std::alloc::Layout;
use std::cell::Cell;

use crate::pool::{Fit, UNIT};
use crate::size::{GIB, KIB};

const LINE: usize = 64;

/// A shorter block would grow by more than a sixteenth.
const LEAST_PADDED: usize = 64 * KIB;

/// Enough to cover the sets of a second-level cache.
const LONGEST_LEAD: usize = 256 * KIB;

/// One page and 39 lines. Within a page, that is the golden section, so any run of blocks is spread evenly.
const STRIDE: usize = 103;

fn is_staggered(layout: Layout) -> bool {
    (2..UNIT).contains(&layout.align())
}

/// The extent for a block, with room to begin on any line of its first unit.
#[inline(always)]
pub(super) fn padded_fit(layout: Layout) -> Fit {
    // Devices take at most a GiB or two at once, and a block of just that size must still fit.
    let is_padded =
        is_staggered(layout) && layout.size() >= LEAST_PADDED && !layout.size().is_multiple_of(GIB);
    let padding = if is_padded { UNIT - LINE } else { 0 };
    Fit { units: (layout.size() + padding).div_ceil(UNIT), ..Fit::block(layout) }
}

/// How far into an extent of `units` the next block begins.
#[inline(always)]
pub(super) fn lead(layout: Layout, units: usize) -> usize {
    thread_local! {
        static TURN: Cell<u32> = const { Cell::new(0) };
    }
    if !is_staggered(layout) {
        return 0;
    }
    let lines = ((units * UNIT - layout.size()).min(LONGEST_LEAD - LINE) / LINE + 1) as u32;
    let turn = TURN.replace(TURN.get().wrapping_add(STRIDE as u32));
    // The mask is the usual case, and spares a division.
    let line = if (64..128).contains(&lines) { turn % 64 } else { turn % lines };
    (line as usize * LINE) & !(layout.align() - 1)
}
