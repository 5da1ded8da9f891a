//! Emptying sparse memory while the program goes on working.
//!
//! When a zone has much more open than is live there, a *review* closes every grain that is less than three
//! quarters full, together with those that a registration joins it to. A block that is freed there goes to
//! no cache, and new blocks go there only when the open grains are full, lowest first. So what is closed
//! drains as its blocks are replaced, and can then be deregistered and unmapped.
//!
//! A review is made by the free that makes it due, and not by a later round: survivors that were replaced before it
//! would stay where they are.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::policy::User;
use super::state::{History, State};
use crate::os::clock;
use crate::pool::budget::Budget;
use crate::pool::class::{Fit, UNIT, UNITS_PER_GRAIN};
use crate::pool::grain::Flag;
use crate::pool::want::{Placing, Want};
use crate::size::MIB;
use crate::space::GRAIN;

/// This much may be open however little is live. It is also what a small registration may have.
pub(super) const SLACK_GRAINS: usize = 16 * MIB / GRAIN;

/// Reviews come in bursts of at most this many, and then one in each interval.
const REVIEW_BURST: u64 = 96;
const REVIEW_INTERVAL_MS: u64 = 25;

/// For how long a large request shows that the program may make another.
const LARGE_MEMORY_MS: u64 = 1000;

/// The grains that this many units need, with a quarter to spare.
fn grains_for(units: usize) -> usize {
    (units + units / 4) / UNITS_PER_GRAIN
}

impl History {
    /// Whether there have been too many reviews lately.
    pub(super) fn is_too_soon(&self, now: u64) -> bool {
        self.review_clock > now + REVIEW_BURST * REVIEW_INTERVAL_MS
    }

    /// The largest requests of the period that it is now, and of the one before.
    fn aged(&self, period: u64) -> [usize; 2] {
        match period.wrapping_sub(self.period) {
            0 => self.largest,
            1 => [0, self.largest[0]],
            _ => [0, 0],
        }
    }

    /// Remembers the size of a request that has been met.
    pub(super) fn note_request(&mut self, fit: Fit) {
        let period = clock::millis() / LARGE_MEMORY_MS;
        let [now, before] = self.aged(period);
        (self.largest, self.period) = ([now.max(fit.units), before], period);
    }

    /// The units of the largest recent request.
    pub(super) fn largest(&self) -> usize {
        self.aged(clock::millis() / LARGE_MEMORY_MS).into_iter().max().unwrap_or(0)
    }
}

impl State {
    /// The units in blocks that are taken, and in caches.
    #[inline]
    pub(super) fn live(&self) -> usize {
        self.taken.saturating_sub(self.spare / UNIT)
    }

    /// The grains that this many live units need beyond the permanent ones. The caches' part of those is left out.
    #[inline]
    pub(super) fn grains_needed(&self, live: usize) -> usize {
        grains_for(live.saturating_sub(Budget::part_of(self.permanent.len() * UNITS_PER_GRAIN)))
    }

    /// A zone that has no slack of its own still has room for one block to come and another to go.
    fn slack(&self) -> usize {
        let for_blocks = || 1 + 2 * self.history.largest() / UNITS_PER_GRAIN;
        if self.policy.has_slack() { SLACK_GRAINS } else { for_blocks().min(SLACK_GRAINS) }
    }

    /// The grains by which to widen a registration, however little is pinned. A zone that has no slack grows by a
    /// quarter while it is small, and makes up for those steps by going on to twice the slack.
    pub(crate) fn least_widening(&self) -> usize {
        if self.policy.has_slack() {
            SLACK_GRAINS
        } else {
            self.open_grains().div_ceil(4).min(2 * SLACK_GRAINS)
        }
    }

    /// Whether more is open than what is live needs.
    pub(in crate::pool) fn is_in_scraps(&self) -> bool {
        self.open_grains() > grains_for(self.live())
    }

    /// Whether a sixth less is live than before, which is more than the caches swing by.
    #[inline]
    fn has_shrunk(&self) -> bool {
        self.live() < self.history.peak_live - self.history.peak_live / 6
    }

    /// The open grains beyond the slack and what is needed. Once the zone has shrunk, blocks that are draining do not
    /// count. They would hide the last sparse grains from a review until new blocks had been put there.
    #[inline]
    fn excess(&self) -> usize {
        let live = if self.has_shrunk() { self.live().min(self.counts.in_open) } else { self.live() };
        self.counts.open.saturating_sub(self.slack() + self.grains_needed(live))
    }

    /// Whether a review is due. While as much is live as before, it allows for what the last one could not close, and
    /// for a tenth more. It would otherwise close grains that have just been opened, and strand the new blocks there.
    #[inline]
    pub(super) fn needs_review(&self) -> bool {
        let allowed = || self.history.excess_left + self.grains_needed(self.live()) / 10;
        self.excess() > if self.has_shrunk() { 0 } else { allowed() }
    }

    /// Updates the history, and ends a reservation that has served its purpose.
    #[inline]
    pub(super) fn note_growth_in_use(&mut self) {
        self.history.peak_live = self.history.peak_live.max(self.live());
        self.history.excess_left = self.history.excess_left.min(self.excess());
        if self.reservation.as_ref().is_some_and(|it| it.is_used && self.taken >= it.goal) {
            self.set_reservation(None);
        }
    }

    /// The run of grains that registrations join this one to. They can be released only together.
    pub(super) fn joined_to(&self, number: usize) -> Range<usize> {
        let is_joined = |number| self.own(number).is_some_and(|grain| grain.joins.get() != 0);
        let (mut start, mut end) = (number, number + 1);
        while is_joined(start) {
            start -= 1;
        }
        while is_joined(end) {
            end += 1;
        }
        start..end
    }

    /// Whether to put a block among grains that are draining, which keeps them all. That is so if there is use for them,
    /// or they are expected back, or they are few beside the zone or the block.
    ///
    /// A block of over half a grain seldom fits between survivors. It would pass over many such runs and keep one for
    /// itself, and so it does not count on their being few.
    pub(super) fn is_worth_opening(&self, joined: &Range<usize>, fit: Fit) -> bool {
        let is_needed = self.counts.open + joined.len() <= self.slack() + grains_for(self.live() + fit.units);
        let is_empty = || joined.clone().all(|number| self.grain(number).taken.get() == 0);
        // To pass over them is to pin a new run, which may be as long as this.
        let widening = self.least_widening().max(self.open_grains() / 8).max(self.slack());
        // Only a very large block may have the registration of a huge one.
        let most = if fit.window().is_none() { usize::MAX } else { SLACK_GRAINS * UNITS_PER_GRAIN };
        let is_few = joined.len() <= widening + grains_for(self.history.largest().clamp(fit.units, most));
        let may_scatter =
            fit.units > UNITS_PER_GRAIN / 2 && joined.len() > 2 * grains_for(fit.units) && !is_empty();
        is_needed || self.grain(joined.start).is_expected_back() || is_few && !may_scatter
    }

    /// Opens a grain, and those joined to it.
    pub(super) fn open(&mut self, number: usize) {
        if self.policy.user != User::Essentials {
            if self.excess() == 0 {
                // What was freed before this is no reason to close them again.
                self.history.peak_live = self.live();
            }
            self.joined_to(number).for_each(|number| self.set_open(number, true));
        }
    }

    /// Opens the grain of a slab that is draining, if `want` allows. Returns whether the slab may be used.
    pub(in crate::pool) fn reopen(&mut self, unit: usize, want: &Want) -> bool {
        let number = unit / UNITS_PER_GRAIN;
        let may_open = match want.placing {
            Placing::Open => false,
            Placing::Tidy => self.is_worth_opening(&self.joined_to(number), want.fit),
            Placing::Anywhere => true,
        };
        if may_open {
            self.open(number);
        }
        may_open
    }

    /// Opens or closes one grain, and keeps the counts and the class map in step.
    pub(super) fn set_open(&mut self, number: usize, is_open: bool) {
        let grain = self.grain(number);
        let (added, removed) = (usize::from(is_open), usize::from(grain.is_open()));
        let taken = usize::from(grain.taken.get());
        self.counts.in_open = self.counts.in_open + added * taken - removed * taken;
        if !self.permanent.contains(&number) {
            self.counts.open = self.counts.open + added - removed;
        }
        grain.set(Flag::Open, is_open);
        if grain.slabs.get() != 0 {
            self.class_map.set_open(self.tables.address(number * UNITS_PER_GRAIN), is_open);
        }
    }

    /// If a review is due, closes empty grains, and then sparse ones if too many are still open. After too many
    /// reviews, it leaves that to a round of maintenance.
    pub(super) fn review_if_due(&mut self) {
        if !self.needs_review() {
            return;
        }
        let now = clock::millis();
        if self.history.is_too_soon(now) {
            return self.zone().ask_for_round();
        }
        self.history.review_clock = self.history.review_clock.max(now) + REVIEW_INTERVAL_MS;
        // Closing what is empty disturbs no cache, and may be enough.
        self.close_where(|state, joined| joined.clone().all(|number| state.grain(number).taken.get() == 0));
        if self.excess() != 0 {
            self.close_where(Self::is_sparse);
            // Even if none was: what the caches hold makes grains look full.
            self.zone().drains.fetch_add(1, Relaxed);
            self.tables.announce_work();
            self.zone().ask_for_round();
        }
        // In this order, so that the excess is that of a zone which has not shrunk.
        self.history.peak_live = self.live();
        self.history.excess_left = self.excess();
    }

    /// Whether less than three quarters of these grains is in taken blocks.
    fn is_sparse(&self, grains: &Range<usize>) -> bool {
        grains.clone().map(|number| self.tables.live_in(number)).sum::<usize>() < grains.len() * GRAIN / 4 * 3
    }

    /// Closes each run of joined grains that `chosen` accepts, unless it is permanent or reserved.
    fn close_where(&mut self, chosen: impl Fn(&Self, &Range<usize>) -> bool) {
        let mut number = self.bounds.start;
        while number < self.bounds.end {
            if self.permanent.contains(&number) {
                number = self.permanent.end;
            } else if self.own(number).is_some_and(|grain| grain.is_open()) {
                let joined = self.joined_to(number);
                if !self.is_reserved(&joined) && chosen(self, &joined) {
                    joined.clone().for_each(|number| self.set_open(number, false));
                }
                number = joined.end;
            } else {
                number += 1;
            }
        }
    }
}
