//! Emptying sparse memory while the program goes on working.
//!
//! When a zone has much more open than is live, a *review* closes every grain that is less than three
//! quarters full, together with those that a registration joins it to. A block that is freed there goes to
//! no cache, and new blocks go there only when the open grains are full, lowest first. So what is closed
//! drains as its blocks are replaced, and can then be deregistered and unmapped.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::grain::Flag;
use super::{State, Urgency, Zone};
use crate::os::{UPKEEP, clock};
use crate::pool::class::{Fit, UNIT, UNITS_PER_GRAIN};
use crate::size::MIB;
use crate::space::GRAIN;

/// This much may be open however little is live. It is also what a small registration may have.
pub(super) const SLACK_GRAINS: usize = 16 * MIB / GRAIN;

/// A zone that has no such slack still has room for one block to come and another to go.
const LEAST_SLACK_GRAINS: usize = 2;

/// Reviews come in bursts of at most this many, and then one in each interval.
const REVIEW_BURST: u64 = 48;
const REVIEW_INTERVAL_MS: u64 = 25;

/// For how long a large request shows that the program may make another.
const LARGE_MEMORY_MS: u64 = 1000;

/// How often a zone without upkeep looks after itself, while it has work outstanding.
const ALARM_INTERVAL_MS: u64 = 250;

/// What a zone remembers, to decide when to review and what to reopen.
#[derive(Default)]
pub(super) struct History {
    /// The units in slabs that are not in taken blocks, as the pool last said.
    spare: usize,
    /// The most that has been live since the last review.
    peak_live: usize,
    /// The fewest grains that have been open since then.
    least_open: usize,
    /// Limits the rate: each review moves this an interval further ahead, and none is made while it is too far.
    review_clock: u64,
    /// A review was refused, and is left to upkeep or the alarm. Frees do not ask again meanwhile.
    is_put_off: bool,
    /// The largest request of this period and of the one before, and this period's number.
    largest: [usize; 2],
    period: u64,
}

impl History {
    /// Whether there have been too many reviews lately.
    fn is_too_soon(&self, now: u64) -> bool {
        self.review_clock > now + REVIEW_BURST * REVIEW_INTERVAL_MS
    }

    /// Remembers the size of a request, if it is large enough to have whole grains.
    #[inline]
    pub(super) fn note_request(&mut self, fit: Fit) {
        if fit.window().is_none() {
            let period = clock::millis() / LARGE_MEMORY_MS;
            self.largest = match period - self.period {
                0 => self.largest,
                1 => [0, self.largest[0]],
                _ => [0, 0],
            };
            self.period = period;
            self.largest[0] = self.largest[0].max(fit.units);
        }
    }
}

impl State {
    /// The units in blocks that are taken.
    #[inline]
    pub(super) fn live(&self) -> usize {
        self.taken.saturating_sub(self.drain.spare)
    }

    /// Whether this many open grains are too many for `live` units.
    #[inline]
    fn is_too_many(&self, open: usize, live: usize) -> bool {
        let slack = if self.policy.has_slack { SLACK_GRAINS } else { LEAST_SLACK_GRAINS };
        open > slack + (live + live / 4) / UNITS_PER_GRAIN
    }

    /// Whether a review is due. One that found nothing to close is not repeated until something has changed by an
    /// eighth.
    #[inline]
    fn needs_review(&self) -> bool {
        let (History { peak_live, least_open, .. }, open, live) =
            (&self.drain, self.counts.open, self.live());
        self.is_too_many(open, live)
            && (live < peak_live - peak_live / 8 || open > least_open + least_open / 8)
    }

    /// Updates the peak, and ends a reservation that has served its purpose.
    #[inline]
    pub(super) fn note_growth_in_use(&mut self) {
        self.drain.peak_live = self.drain.peak_live.max(self.live());
        if self.reservation.as_ref().is_some_and(|it| it.is_used && self.taken >= it.goal) {
            self.reservation = None;
        }
    }

    /// Asks for a call to [`Zone::settle`], if there is work for it. That cannot be done here, under the lock.
    #[inline]
    pub(super) fn check_if_unsettled(&mut self) {
        if !self.drain.is_put_off && self.needs_review() || !UPKEEP.is_running() && self.is_over_budget() {
            self.zone().is_unsettled.store(true, Relaxed);
            self.tables.zones.announce_work();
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

    /// Whether to put a block among grains that are draining. One small block must not keep a registration
    /// that was made for a far larger heap, or for a far larger block.
    pub(super) fn is_worth_opening(&self, joined: &Range<usize>, fit: Fit) -> bool {
        let large = if fit.window().is_none() { self.drain.largest[0].max(self.drain.largest[1]) } else { 0 };
        joined.len() <= SLACK_GRAINS.max(self.open_grains() / 4)
            || !self.is_too_many(joined.len(), large)
            || !self.is_too_many(self.counts.open + joined.len(), self.live() + fit.units)
    }

    /// Opens a grain, and those joined to it.
    pub(super) fn open(&mut self, number: usize) {
        if !self.policy.is_uncached {
            self.joined_to(number).for_each(|number| self.set_open(number, true));
        }
    }

    /// Opens the grain of a slab that is draining, unless that would be untidy. Returns whether it may be used.
    pub(in crate::pool) fn reopen(&mut self, unit: usize, want: &super::Want) -> bool {
        let number = unit / UNITS_PER_GRAIN;
        let may_open = !want.tidy || self.is_worth_opening(&self.joined_to(number), want.fit);
        if may_open {
            self.open(number);
        }
        may_open
    }

    /// Opens or closes one grain, and keeps the counts and its detour in step.
    pub(super) fn set_open(&mut self, number: usize, is_open: bool) {
        let grain = self.grain(number);
        if !self.permanent.contains(&number) {
            self.counts.open = self.counts.open + usize::from(is_open) - usize::from(grain.is_open());
            self.drain.least_open = self.drain.least_open.min(self.counts.open);
        }
        grain.set(Flag::Open, is_open);
        let is_detoured = !is_open || self.zone().alarm.load(Relaxed) != 0;
        grain.set_detoured(self.tables.address(number * UNITS_PER_GRAIN), is_detoured);
    }

    /// If a review is due, closes empty grains, and then sparse ones if too many are still open. Returns `false` if
    /// that had to be put off, because there have been too many reviews lately.
    fn review_if_due(&mut self) -> bool {
        if !self.needs_review() {
            self.drain.is_put_off = false;
            return true;
        }
        let now = clock::millis();
        self.drain.is_put_off = self.drain.is_too_soon(now);
        if self.drain.is_put_off {
            return false;
        }
        self.drain.review_clock = self.drain.review_clock.max(now) + REVIEW_INTERVAL_MS;
        // Closing what is empty disturbs no cache, and may be enough.
        self.close_where(|state, joined| joined.clone().all(|number| state.grain(number).taken.get() == 0));
        if self.is_too_many(self.counts.open, self.live()) {
            let has_closed = self.close_where(Self::is_sparse);
            if has_closed {
                self.zone().drains.fetch_add(1, Relaxed);
                self.tables.zones.announce_work();
                self.zone().call_upkeep();
            }
        }
        (self.drain.peak_live, self.drain.least_open) = (self.live(), self.counts.open);
        true
    }

    /// Whether less than three quarters of these grains is in taken blocks.
    fn is_sparse(&self, grains: &Range<usize>) -> bool {
        let enough = grains.len() * GRAIN / 4 * 3;
        let taken: usize = grains.clone().map(|it| usize::from(self.grain(it).taken.get()) * UNIT).sum();
        // A grain that is all in one large block has no slabs to look at.
        let has_slabs = |&number: &usize| {
            let covers = |extent: Range<usize>| extent.end >= (number + 1) * UNITS_PER_GRAIN;
            self.grain(number).taken.get() != 0 && !self.grain(number).straddler().is_some_and(covers)
        };
        let spare = || grains.clone().filter(has_slabs).map(|it| self.tables.spare_in(it)).sum::<usize>();
        taken < enough || taken < enough + spare()
    }

    /// Closes each run of joined grains that `chosen` accepts, unless it is permanent or reserved. Returns whether it
    /// closed any.
    fn close_where(&mut self, chosen: impl Fn(&Self, &Range<usize>) -> bool) -> bool {
        let (mut number, mut any) = (self.bounds.start, false);
        while number < self.bounds.end {
            if self.permanent.contains(&number) {
                number = self.permanent.end;
            } else if self.own(number).is_some_and(|grain| grain.is_open()) {
                let joined = self.joined_to(number);
                if !self.is_reserved(&joined) && chosen(self, &joined) {
                    joined.clone().for_each(|number| self.set_open(number, false));
                    any = true;
                }
                number = joined.end;
            } else {
                number += 1;
            }
        }
        any
    }

    /// Whether any of these grains is in the reservation.
    pub(super) fn is_reserved(&self, grains: &Range<usize>) -> bool {
        self.reservation
            .as_ref()
            .is_some_and(|it| it.grains.start < grains.end && grains.start < it.grains.end)
    }

    /// Sets the alarm for an interval from now, or clears it.
    ///
    /// With no upkeep thread, nothing would bring the zone back to work that it has put off, since the
    /// fast path calls nobody. So while the alarm is set, every free takes a detour past [`Zone::tick`].
    fn set_alarm(&mut self, is_set: bool) {
        let at = if is_set { clock::millis() + ALARM_INTERVAL_MS } else { 0 };
        let was_set = self.zone().alarm.swap(at, Relaxed) != 0;
        if was_set != is_set {
            self.tables.zones.alarms.fetch_add(if is_set { 1 } else { usize::MAX }, Relaxed);
            for number in self.bounds.clone() {
                if let Some(grain) = self.own(number) {
                    self.set_open(number, grain.is_open());
                }
            }
        }
    }
}

impl Zone {
    /// Tells the zone how many of its taken bytes are free blocks in slabs.
    pub(in crate::pool) fn note_spare(&self, bytes: usize) {
        let mut state = self.lock();
        state.drain.spare = bytes / UNIT;
        state.drain.is_put_off = state.drain.is_put_off && state.drain.is_too_soon(clock::millis());
        state.note_growth_in_use();
        state.check_if_unsettled();
    }

    /// Whether [`settle`](Self::settle) has work to do.
    #[inline]
    pub(crate) fn is_unsettled(&self) -> bool {
        self.is_unsettled.load(Relaxed)
    }

    /// Makes a review if one is due, and without upkeep gives back what is over the budget. Call it with no
    /// lock held.
    #[cold]
    pub(in crate::pool) fn settle(&self) {
        let mut state = self.lock();
        self.is_unsettled.store(false, Relaxed);
        let is_put_off = !state.review_if_due();
        if UPKEEP.is_running() {
            if is_put_off {
                self.is_unsettled.store(true, Relaxed);
                self.call_upkeep();
            }
            return;
        }
        if state.is_over_budget() {
            drop(state);
            self.release(Urgency::Excess);
            state = self.lock();
        }
        if is_put_off || state.keeps_more_than_promised() {
            self.is_behind.store(true, Relaxed);
            drop(state);
            self.set_alarm();
        }
    }

    /// Whether it has work that only a [`tick`](Self::tick) will do.
    #[inline]
    pub(crate) fn is_behind(&self) -> bool {
        self.is_behind.load(Relaxed)
    }

    /// Has frees in this zone look at the clock, until the next tick finds no need.
    pub(crate) fn set_alarm(&self) {
        if !self.has_alarm() {
            self.lock().set_alarm(true);
        }
    }

    /// Whether frees should call [`tick`](Self::tick).
    #[inline]
    pub(crate) fn has_alarm(&self) -> bool {
        self.alarm.load(Relaxed) != 0
    }

    /// Does what was put off, if the alarm has gone.
    pub(in crate::pool) fn tick(&self, spare: impl FnOnce() -> usize) {
        let alarm = self.alarm.load(Relaxed);
        if alarm == 0 || clock::millis() < alarm {
            return;
        }
        self.note_spare(spare());
        self.lock().set_alarm(true);
        self.release(Urgency::Stale);
        let mut state = self.lock();
        let is_put_off = !state.review_if_due();
        let is_needed = !UPKEEP.is_running() && (is_put_off || state.keeps_more_than_promised());
        self.is_behind.store(is_needed, Relaxed);
        state.set_alarm(is_needed);
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Policy, Purpose};
    use super::*;
    use crate::Pages;
    use crate::pool::Tables;
    use crate::space::PageSource;

    #[test]
    fn a_review_that_is_put_off_is_asked_for_again_only_when_it_can_be_made() {
        let tables = Box::leak(Box::new(Tables::new(Some(1 << 30), None, None).unwrap()));
        let source = PageSource { pages: Pages::Base, numa_node: None, is_limited: false };
        let zone = Zone::create(tables, Policy::new(Purpose::Local, source)).unwrap();
        let mut state = zone.lock();
        state.counts.open = 10 * SLACK_GRAINS;
        state.drain.review_clock = u64::MAX;
        assert!(!state.review_if_due());
        drop(state);

        zone.note_spare(0);
        assert!(!tables.zones.take_announced_work());
        zone.lock().drain.review_clock = 0;
        zone.note_spare(0);
        assert!(tables.zones.take_announced_work());
    }
}
