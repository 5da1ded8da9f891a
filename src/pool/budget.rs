//! The one budget, in bytes, for every cache: threads' stacks and shards, the heap's and the arenas'.
//!
//! It bounds what the caches have room for, which changes seldom, and not what they hold. A cache grows when it fails,
//! but only to a few times what the budget would have left. So one busy cache may have most of it, many come to equal
//! shares, and some is always left for a newcomer. Each round of maintenance empties the caches that are idle, or that
//! have far more than their share.
//!
//! Everything here is Relaxed. It only chooses how much to keep.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::gauge::Gauge;
use crate::os::UPKEEP;
use crate::size::MIB;

/// With the drain's quarter on top, this stays within the 4 MiB for each CPU that the bound on memory allows.
const FOR_EACH_CPU: usize = 3 * MIB;

/// The caches may have this part of what is taken. A zone counts that as live, and has up to 1.375 times as much open
/// before a review, so this leaves a little of the 1.5 that the bound allows.
const PART_OF_TAKEN: usize = 16;

/// A cache may grow to this many times what is then left.
const SHARE: usize = 4;

#[derive(Default)]
pub(crate) struct Budget {
    /// The bytes in slabs, large blocks and shards' pieces, over all pools.
    pub(crate) taken: Gauge,
    /// The part of the allowance that does not depend on those.
    base: AtomicUsize,
    granted: AtomicUsize,
}

impl Budget {
    pub(crate) fn allow_for_cpus(&self, cpus: usize) {
        self.base.fetch_add(cpus * FOR_EACH_CPU, Relaxed);
    }

    /// The part of a first region that is for caches, since it stays whatever is in it. With the drain's quarter on
    /// top, that is nearly all of it.
    pub(super) fn part_of(first_region: usize) -> usize {
        first_region / 4 * 3
    }

    pub(crate) fn allow_for_first_region(&self, bytes: usize) {
        self.base.fetch_add(Self::part_of(bytes), Relaxed);
    }

    pub(crate) fn allowance(&self) -> usize {
        self.base.load(Relaxed) + self.taken.now() / PART_OF_TAKEN
    }

    pub(crate) fn granted(&self) -> usize {
        self.granted.load(Relaxed)
    }

    fn left(&self) -> usize {
        self.allowance().saturating_sub(self.granted())
    }

    /// Whether a cache that has room for `capacity` bytes may have `more`.
    pub(crate) fn allows(&self, capacity: usize, more: usize) -> bool {
        capacity + more <= SHARE * self.left().saturating_sub(more)
    }

    /// Gives a cache `more`, if it may have that. Returns whether it did.
    pub(crate) fn grant(&self, capacity: usize, more: usize) -> bool {
        let is_allowed = self.allows(capacity, more);
        if is_allowed {
            self.granted.fetch_add(more, Relaxed);
        }
        // A round is due either way: to empty this cache once it is idle, or to make room for it.
        if is_allowed && capacity == 0 || !is_allowed && !UPKEEP.is_raised() {
            UPKEEP.raise();
        }
        is_allowed
    }

    pub(crate) fn repay(&self, bytes: usize) {
        if bytes != 0 {
            let before = self.granted.fetch_sub(bytes, Relaxed);
            debug_assert!(before >= bytes, "a cache repaid more than it was granted");
        }
    }

    /// Whether a cache has twice its share, since others have come or less is live.
    pub(crate) fn is_overdrawn_by(&self, capacity: usize) -> bool {
        capacity > 2 * SHARE * self.left()
    }
}
