//! The one budget for all threads' caches. It bounds their capacity, which changes seldom, and not their contents.
//!
//! - **Idle threads.** When the capacity passes 8 MiB, every cache is [swept](super::sweep). Threads that then go on
//!   allocating get room on top of that, so busy threads soon stop being swept, and idle ones keep nothing.
//! - **Busy threads.** When it passes the [allowance](cache_allowance), every cache's room is halved as well. The room
//!   doubles again after a second in which the caches have used little of the allowance.
//!
//! Everything here is Relaxed. It only chooses when to sweep and how much to keep.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Global;
use crate::os::{Relaxed8, Relaxed64, RelaxedUsize, UPKEEP, clock};
use crate::pool::{Thrift, cache_allowance};
use crate::size::MIB;

pub(super) const BUDGET: usize = 8 * MIB;

/// Thrift is reviewed at most this often.
const REVIEW_INTERVAL_MS: u64 = 1000;

/// After this many reviews that could not ease it, a sweep shows which threads have fallen idle.
const REVIEWS_PER_SWEEP: u8 = 4;

/// Amounts are in bytes. All but the first three fields change only while `sweeping` is locked.
#[derive(Default)]
pub(super) struct Budget {
    /// The sums of all caches' loans.
    pub(super) capacity: AtomicUsize,
    claimed: AtomicUsize,
    /// The room for the threads that have come back since the last sweep.
    pub(super) extra: AtomicUsize,
    /// When `claimed` passes this, the allowance is worked out afresh.
    next_check: RelaxedUsize,
    thrift: Relaxed8,
    /// When thrift was last raised or reviewed, and the most that a sweep has found claimed since.
    reviewed_at: Relaxed64,
    most_claimed: RelaxedUsize,
    fruitless_reviews: Relaxed8,
}

/// What one cache has of the budget, in bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Loan {
    pub(super) capacity: usize,
    /// The part of that which thrift can halve, and so counts against the allowance. [Repeats](super::repeats) and the
    /// [outbox](super::outbox) are not in it.
    pub(super) claimed: usize,
}

impl Budget {
    pub(super) fn borrow(&self, loan: Loan) {
        self.claimed.fetch_add(loan.claimed, Relaxed);
        // Upkeep goes to sleep while the caches are too small to matter.
        if self.capacity.fetch_add(loan.capacity, Relaxed) == 0 || loan.capacity >= BUDGET {
            UPKEEP.raise();
        }
    }

    pub(super) fn repay(&self, loan: Loan) {
        self.capacity.fetch_sub(loan.capacity, Relaxed);
        self.claimed.fetch_sub(loan.claimed, Relaxed);
    }

    /// For a forked child, where this is the only loan.
    pub(super) fn reset(&self, loan: Loan) {
        self.capacity.store(loan.capacity, Relaxed);
        self.claimed.store(loan.claimed, Relaxed);
        self.thrift.set(Thrift::NONE.0);
        self.next_check.set(0);
    }

    /// Twice over, so that caches which are still growing are swept only a few times.
    pub(super) fn make_room_again(&self, bytes: usize) {
        self.extra.fetch_add(2 * bytes, Relaxed);
    }

    #[inline]
    pub(super) fn thrift(&self) -> Thrift {
        Thrift(self.thrift.get())
    }

    /// Whether a sweep may be due.
    #[inline]
    pub(super) fn is_exceeded(&self) -> bool {
        let capacity = self.capacity.load(Relaxed);
        capacity > BUDGET
            && (capacity > BUDGET + self.extra.load(Relaxed)
                || self.claimed.load(Relaxed) > self.next_check.get())
    }

    fn is_review_due(&self) -> bool {
        clock::millis() >= self.reviewed_at.get() + REVIEW_INTERVAL_MS
    }
}

impl Global {
    fn cache_allowance(&self) -> usize {
        let first_region = self.first.get().map_or(0, |first| first.range.len());
        cache_allowance(first_region, self.homes().map(|home| home.pool.handed_out()).sum())
    }

    /// It leaves out caches that a sweep has shut but could not empty, since more thrift would not shrink them.
    fn claimed_by_open_caches(&self) -> usize {
        self.threads.all().filter(|cache| cache.gate.is_open()).map(|cache| cache.loan().claimed).sum()
    }

    /// Raises thrift if the caches have passed the allowance. Returns whether it did, and so they must be swept. Call it
    /// with `sweeping` locked.
    pub(super) fn tighten_budget(&self) -> bool {
        let budget = &self.budget;
        let (allowance, claimed) = (self.cache_allowance(), self.claimed_by_open_caches());
        let stranded = budget.claimed.load(Relaxed).saturating_sub(claimed);
        budget.most_claimed.set(budget.most_claimed.get().max(claimed));
        if budget.thrift() == Thrift::MOST {
            budget.next_check.set(usize::MAX);
            return false;
        }
        budget.next_check.set(allowance + stranded);
        if claimed > allowance {
            budget.thrift.set(budget.thrift.get() + 1);
            budget.reviewed_at.set(clock::millis());
        }
        claimed > allowance
    }

    /// Lowers thrift as far as the allowance has room for. Call it with no lock held, but perhaps `reshaping`.
    #[cold]
    pub(super) fn ease_budget_if_due(&'static self) {
        if self.budget.is_review_due() && self.review_thrift() {
            self.sweep();
            // The next review goes by the threads that come back.
            let _sweeping = self.sweeping.lock();
            self.budget.most_claimed.set(0);
        }
    }

    /// Returns whether it is time for a sweep.
    fn review_thrift(&self) -> bool {
        let (budget, _sweeping) = (&self.budget, self.sweeping.lock());
        if !budget.is_review_due() {
            return false;
        }
        budget.reviewed_at.set(clock::millis());
        let claimed = self.claimed_by_open_caches().max(budget.most_claimed.get());
        budget.most_claimed.set(0);
        // A little is left to spare, so that steady traffic does not swing between two levels.
        let doublings = (self.cache_allowance() / 16 * 15 / claimed.max(1)).max(1).ilog2() as u8;
        if doublings == 0 {
            budget.fruitless_reviews.set((budget.fruitless_reviews.get() + 1) % REVIEWS_PER_SWEEP);
            return budget.fruitless_reviews.get() == 0;
        }
        budget.thrift.set(budget.thrift.get().saturating_sub(doublings));
        budget.next_check.set(0);
        false
    }
}
