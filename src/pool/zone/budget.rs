//! How many idle grains a zone may keep when no upkeep thread runs.
//!
//! A program that frees memory for good should see it go at once. One whose use swings up and down should
//! not pay for a purge and a fault on every swing. So the budget starts at what keeps resident memory in
//! step with live memory. It rises by each purged grain that is wanted again, and fades when that stops.

use super::State;
use crate::os::clock;
use crate::pool::class::UNITS_PER_GRAIN;
use crate::size::MIB;
use crate::space::GRAIN;

/// The permanent grains add to the budget, up to this many.
const MOST_FOR_PERMANENT: usize = 64 * MIB / GRAIN;
const LEAST: usize = 4 * MIB / GRAIN;

/// What has been learnt halves in this time.
const HALF_LIFE_MS: u64 = 4000;

/// What a zone has learnt from its purges. All counts are of grains.
#[derive(Default)]
pub(super) struct Budget {
    /// Purged lately, and not wanted again yet.
    purged: usize,
    /// Purged, and then wanted again.
    refaulted: usize,
    /// When the two last faded, in half-lives.
    period: u64,
    /// Idle grains that the last purge had to leave, and that should not set off the next.
    exempt: usize,
    /// The frees that have emptied a grain. It wraps.
    emptyings: usize,
}

impl Budget {
    pub(super) fn note_purged(&mut self, grains: usize) {
        self.fade();
        self.purged += grains;
    }

    #[inline]
    pub(super) fn note_emptying(&mut self) {
        self.emptyings = self.emptyings.wrapping_add(1);
    }

    pub(super) fn emptyings(&self) -> usize {
        self.emptyings
    }

    /// Records that grains without pages were handed out, which may show that a purge was a waste.
    #[inline]
    pub(super) fn note_fresh(&mut self, grains: usize) {
        let wanted_again = grains.min(self.purged);
        self.purged -= wanted_again;
        self.refaulted += wanted_again;
    }

    /// Halves the counts for each half-life that has passed.
    fn fade(&mut self) {
        let period = clock::millis() / HALF_LIFE_MS;
        let halvings = (period - self.period).min(63);
        self.period = period;
        self.purged >>= halvings;
        self.refaulted >>= halvings;
    }
}

impl State {
    /// The idle grains that may stay for good.
    #[inline]
    fn lasting_budget(&self) -> usize {
        let live = self.live() / UNITS_PER_GRAIN;
        let least = if self.policy.has_slack { LEAST } else { 0 };
        let resident = self.permanent.len().min(MOST_FOR_PERMANENT) + least + live + live / 4;
        resident.saturating_sub(self.counts.used).max(least)
    }

    /// The idle grains that may stay for now: more than for good, if purges have lately been a waste.
    #[inline]
    fn budget(&self) -> usize {
        let most_extra = MOST_FOR_PERMANENT + 2 * self.counts.used;
        self.lasting_budget() + (2 * self.budget.refaulted).min(most_extra)
    }

    #[inline]
    pub(super) fn is_over_budget(&mut self) -> bool {
        self.budget.exempt = self.budget.exempt.min(self.counts.idle);
        self.counts.idle > self.budget.exempt + self.budget()
    }

    /// Whether more is idle than may stay for good, so that the zone must look again later.
    pub(super) fn keeps_more_than_promised(&self) -> bool {
        self.counts.idle > self.budget.exempt + self.lasting_budget()
    }

    /// What a purge should take, to leave the zone well under its budget.
    pub(super) fn excess(&self) -> usize {
        self.counts.idle.saturating_sub(self.budget() / 4 * 3)
    }

    /// Records that a purge has taken all that it could, so that what is left does not set off another.
    /// `unmet` is how many more grains it wanted.
    pub(super) fn exempt_what_is_left(&mut self, unmet: usize) {
        self.budget.exempt = self.excess().min(unmet);
    }
}
