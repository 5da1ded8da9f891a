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

/// All in grains.
#[derive(Default)]
pub(super) struct Budget {
    /// Purged lately, and not wanted again yet.
    purged: usize,
    /// Purged, and then wanted again.
    regretted: usize,
    /// When the two last faded, in half-lives.
    period: u64,
    /// Idle grains that the last purge had to leave, and that should not set off the next.
    excused: usize,
}

impl Budget {
    pub(super) fn note_purged(&mut self, grains: usize) {
        self.fade();
        self.purged += grains;
    }

    /// Grains without pages were handed out.
    #[inline]
    pub(super) fn note_fresh(&mut self, grains: usize) {
        let wanted_again = grains.min(self.purged);
        self.purged -= wanted_again;
        self.regretted += wanted_again;
    }

    fn fade(&mut self) {
        let period = clock::millis() / HALF_LIFE_MS;
        let halvings = (period - self.period).min(63);
        self.period = period;
        self.purged >>= halvings;
        self.regretted >>= halvings;
    }
}

impl State {
    /// The idle grains that may stay for good.
    #[inline]
    fn lasting_budget(&self) -> usize {
        let live = self.live() / UNITS_PER_GRAIN;
        let resident = self.permanent.len().min(MOST_FOR_PERMANENT) + LEAST + live + live / 4;
        resident.saturating_sub(self.counts.used).max(LEAST)
    }

    #[inline]
    fn budget(&self) -> usize {
        let most_extra = MOST_FOR_PERMANENT + 2 * self.counts.used;
        self.lasting_budget() + (2 * self.budget.regretted).min(most_extra)
    }

    #[inline]
    pub(super) fn is_over_budget(&mut self) -> bool {
        self.budget.excused = self.budget.excused.min(self.counts.idle);
        self.counts.idle > self.budget.excused + self.budget()
    }

    pub(super) fn keeps_more_than_promised(&self) -> bool {
        self.counts.idle > self.budget.excused + self.lasting_budget()
    }

    /// What a purge should take, to leave the zone well under its budget.
    pub(super) fn excess(&self) -> usize {
        self.counts.idle.saturating_sub(self.budget() / 4 * 3)
    }

    /// A purge has taken all that it could.
    pub(super) fn excuse_the_rest(&mut self) {
        self.budget.excused = self.excess();
    }
}
