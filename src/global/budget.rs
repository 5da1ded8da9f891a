//! The one budget for all threads' caches. It bounds their capacity, which changes seldom, and not their contents.
//!
//! - **Idle threads.** When the capacity passes 8 MiB, every cache is [swept](super::sweep). Threads that then go on
//!   allocating get room on top of that, so busy threads soon stop being swept, and idle ones keep nothing.
//! - **Busy threads.** When it passes the [allowance](cache_allowance), every cache's room is halved as well. The room
//!   doubles again after a second in which the caches have used little of the allowance.
//!
//! Everything here is Relaxed. It only chooses when to sweep and how much to keep.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::Global;
use crate::os::{Relaxed8, UPKEEP, clock};
use crate::pool::{Thrift, cache_allowance};
use crate::size::MIB;

pub(super) const BUDGET: usize = 8 * MIB;

/// Thrift is eased at most this often.
const EASE_INTERVAL_MS: u64 = 1000;

/// Amounts are in bytes.
#[derive(Default)]
pub(super) struct Budget {
    /// The sum of all caches' capacities.
    pub(super) capacity: AtomicUsize,
    /// The part of that which is for [repeats](super::repeats). They are in use as often as not, so the allowance
    /// leaves them out.
    for_repeats: AtomicUsize,
    /// The room for the threads that have come back since the last sweep.
    pub(super) extra: AtomicUsize,
    /// As it was last worked out.
    allowance: AtomicUsize,
    thrift: Relaxed8,
    /// When thrift was last raised or reviewed, and the most that a sweep has found claimed since.
    reviewed_at: AtomicU64,
    most_claimed: AtomicUsize,
}

/// What one cache has of the budget.
#[derive(Clone, Copy, Default)]
pub(super) struct Loan {
    pub(super) capacity: usize,
    pub(super) for_repeats: usize,
}

impl Budget {
    pub(super) fn borrow(&self, loan: Loan) {
        self.for_repeats.fetch_add(loan.for_repeats, Relaxed);
        // Upkeep goes to sleep while the caches are too small to matter.
        if self.capacity.fetch_add(loan.capacity, Relaxed) == 0 || loan.capacity >= BUDGET {
            UPKEEP.raise();
        }
    }

    pub(super) fn repay(&self, loan: Loan) {
        self.capacity.fetch_sub(loan.capacity, Relaxed);
        self.for_repeats.fetch_sub(loan.for_repeats, Relaxed);
    }

    /// For a forked child, where this is the only loan.
    pub(super) fn reset(&self, loan: Loan) {
        self.capacity.store(loan.capacity, Relaxed);
        self.for_repeats.store(loan.for_repeats, Relaxed);
        self.thrift.set(Thrift::NONE.0);
        self.allowance.store(0, Relaxed);
    }

    /// Twice over, so that caches which are still growing are swept only a few times.
    pub(super) fn make_room_again(&self, bytes: usize) {
        self.extra.fetch_add(2 * bytes, Relaxed);
    }

    #[inline]
    pub(super) fn thrift(&self) -> Thrift {
        Thrift(self.thrift.get())
    }

    /// The capacity that counts against the allowance.
    #[inline]
    fn claimed(&self) -> usize {
        self.capacity.load(Relaxed).saturating_sub(self.for_repeats.load(Relaxed))
    }

    /// Whether a sweep may be due.
    #[inline]
    pub(super) fn is_exceeded(&self) -> bool {
        let capacity = self.capacity.load(Relaxed);
        capacity > BUDGET
            && (capacity > BUDGET + self.extra.load(Relaxed) || self.claimed() > self.allowance.load(Relaxed))
    }
}

impl Global {
    fn cache_allowance(&self) -> usize {
        let first_region = self.first.get().map_or(0, |first| first.range.len());
        cache_allowance(first_region, self.homes().map(|home| home.pool.handed_out()).sum())
    }

    /// Works the allowance out afresh, and raises thrift if the caches have passed it. Returns whether it did, and so
    /// they must be swept. Call it with `sweeping` locked.
    pub(super) fn tighten_budget(&self) -> bool {
        let Budget { allowance, thrift, reviewed_at, most_claimed, .. } = &self.budget;
        let (allowed, claimed) = (self.cache_allowance(), self.budget.claimed());
        most_claimed.fetch_max(claimed, Relaxed);
        if self.budget.thrift() == Thrift::MOST {
            allowance.store(usize::MAX, Relaxed);
            return false;
        }
        allowance.store(allowed, Relaxed);
        if claimed > allowed {
            thrift.set(thrift.get() + 1);
            reviewed_at.store(clock::millis(), Relaxed);
        }
        claimed > allowed
    }

    /// Lowers thrift, if the caches have lately claimed too little for twice as much to pass the allowance.
    #[cold]
    pub(super) fn ease_budget_if_due(&self) {
        let Budget { allowance, thrift, reviewed_at, most_claimed, .. } = &self.budget;
        let (last, now) = (reviewed_at.load(Relaxed), clock::millis());
        if now < last + EASE_INTERVAL_MS || reviewed_at.compare_exchange(last, now, Relaxed, Relaxed).is_err()
        {
            return;
        }
        let (allowed, claimed) = (self.cache_allowance(), self.budget.claimed());
        let claimed = most_claimed.swap(0, Relaxed).max(claimed);
        // Each halving is undone only with a third to spare, so that steady traffic does not swing between two.
        let halvings = (allowed / 3 * 2 / claimed.max(1)).max(1).ilog2() as u8;
        if halvings != 0 {
            thrift.set(thrift.get().saturating_sub(halvings));
            allowance.store(allowed, Relaxed);
        }
    }
}
