//! The boundary between two grains, which a block may straddle and a registration may end at.
//!
//! No new block straddles a fence, or a key would cover only part of it. A zone puts up fences under its lock, but
//! shards cut blocks without that. So each side writes first and looks second, and at least one sees the other: either
//! the shard backs off, or whoever registers finds the straddler and gives no key for its grains.

use std::ops::Range;

use crate::os::sync::Ordering::{Relaxed, SeqCst};
use crate::os::sync::{AtomicU32, AtomicU64, fence};

/// The top bit of `fences`: a fence that stays for the life of a stable zone.
const SEAM: u32 = 1 << 31;

/// Unfenced and clean when zeroed. Shards write it often, so it shares its cache line with nothing that others read.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Edge {
    /// The first unit and the end of the block that straddles it, or 0. Only that block's owner writes it.
    straddler: AtomicU64,
    /// The registrations that begin or end here, on either side.
    fences: AtomicU32,
}

impl Edge {
    /// The units of the block that straddles it, or of the one that is about to.
    #[inline(always)]
    pub(super) fn straddler(&self) -> Option<Range<usize>> {
        let both = self.straddler.load(Relaxed);
        (both != 0).then_some((both >> 32) as usize..both as u32 as usize)
    }

    /// Records a straddler. Without the zone's lock, use [`try_straddle`](Self::try_straddle).
    #[inline(always)]
    pub(super) fn straddle(&self, units: &Range<usize>) {
        self.straddler.store((units.start as u64) << 32 | units.end as u64, Relaxed);
    }

    /// Records a straddler, and returns whether it may stay. If not, the caller clears it.
    #[inline(always)]
    pub(super) fn try_straddle(&self, units: &Range<usize>) -> bool {
        self.straddle(units);
        fence(SeqCst);
        !self.is_fenced()
    }

    #[inline(always)]
    pub(super) fn clear(&self) {
        self.straddler.store(0, Relaxed);
    }

    #[inline(always)]
    pub(super) fn fences(&self) -> u32 {
        self.fences.load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn is_fenced(&self) -> bool {
        self.fences() != 0
    }

    /// Adds a fence, or with -1 takes one away. Any straddler that may stay is seen from now on.
    pub(super) fn add_fence(&self, change: i32) {
        let before = self.fences.fetch_add(change as u32, Relaxed);
        debug_assert!(before.checked_add_signed(change).is_some(), "a fence was taken away twice");
        fence(SeqCst);
    }

    pub(super) fn is_seam(&self) -> bool {
        self.fences() & SEAM != 0
    }

    pub(super) fn set_seam(&self, is_seam: bool) {
        _ = if is_seam { self.fences.fetch_or(SEAM, Relaxed) } else { self.fences.fetch_and(!SEAM, Relaxed) };
    }

    /// For a forked child.
    pub(super) fn forget_fences(&self) {
        self.fences.fetch_and(SEAM, Relaxed);
    }
}
