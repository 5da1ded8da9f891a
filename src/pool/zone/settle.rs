//! When a zone reviews its grains and gives idle ones back.
//!
//! A round of maintenance gives back what has been empty for long enough. But with no upkeep thread, a program that
//! frees its memory and then sleeps has no more rounds. So there the free itself gives back what is idle beyond the
//! bound on memory, unless it is expected back.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::drain::SLACK_GRAINS;
use super::release::Urgency;
use super::state::{State, Zone};
use crate::os::{UPKEEP, clock};
use crate::pool::class::{UNITS_PER_GRAIN, grains_of};
use crate::size::MIB;
use crate::space::GRAIN;

/// The permanent grains may stay idle, up to this many.
const MOST_FOR_PERMANENT: usize = 64 * MIB / GRAIN;

/// A pass looks at every free grain, so one is made only when this part of the zone has fallen idle since the last.
const PASS_PER: usize = 64;

impl State {
    /// The idle grains that the bound on memory has room for.
    fn idle_allowed(&self) -> usize {
        let least = if self.policy.has_slack() { 2 } else { 0 };
        let resident = self.permanent.len().min(MOST_FOR_PERMANENT) + self.grains_needed(self.live());
        least + resident.saturating_sub(self.counts.used)
    }

    /// The idle grains that may stay because they are expected back: enough for the temporaries of a loop, but not
    /// for a whole heap that happened to be built twice.
    fn idle_allowed_if_expected(&self) -> usize {
        let largest = self.history.largest().div_ceil(UNITS_PER_GRAIN);
        self.idle_allowed() + MOST_FOR_PERMANENT + 2 * (self.counts.used + largest)
    }

    fn has_too_much_idle(&self) -> bool {
        let worth_a_pass = self.history.idle_left + self.counts.held / PASS_PER;
        !UPKEEP.is_running() && self.counts.idle > worth_a_pass && self.counts.idle > self.idle_allowed()
    }

    /// Asks for a call to [`Zone::settle`], if there is work for it. That cannot be done here, under the lock.
    pub(super) fn check_if_unsettled(&mut self) {
        let needs_review = self.needs_review();
        if needs_review && !self.history.is_too_soon(clock::millis()) || self.has_too_much_idle() {
            self.zone().is_unsettled.store(true, Relaxed);
            self.tables.announce_work();
        } else if needs_review {
            self.zone().ask_for_round();
        }
    }

    /// Tells the zone that the free blocks in a pool's slabs have gone from `old` bytes to `new`.
    pub(in crate::pool) fn note_spare(&mut self, old: usize, new: usize) {
        self.spare = self.spare + new - old;
        self.note_growth_in_use();
        self.check_if_unsettled();
    }
}

impl Zone {
    /// Makes a review if one is due, and without upkeep gives back what is too much. Call it with no lock held.
    #[inline]
    pub(crate) fn settle(&self) {
        if self.is_unsettled.load(Relaxed) {
            self.settle_now();
        }
    }

    #[cold]
    fn settle_now(&self) {
        let mut state = self.lock();
        self.is_unsettled.store(false, Relaxed);
        state.review_if_due();
        if state.has_too_much_idle() {
            let (allowed, if_expected) = (state.idle_allowed(), state.idle_allowed_if_expected());
            drop(state);
            // Well under, so that the next few frees make no system call.
            self.release(Urgency::Unexpected(allowed / 4 * 3));
            if self.lock().history.idle_left > if_expected {
                self.release(Urgency::DownTo(if_expected));
            }
        }
    }

    /// Its part of a round of maintenance. Returns whether it had asked for one, and so may need another.
    pub(crate) fn maintain(&self) -> bool {
        let has_asked = self.wants_round.load(Relaxed) && self.wants_round.swap(false, Relaxed);
        if has_asked {
            self.lock().review_if_due();
            self.release(Urgency::Stale);
        }
        has_asked
    }

    /// Gives back as many idle pages as a very large block, which has just been taken, will fault in. They did not
    /// suit it, and would otherwise stay beside it and raise the program's peak. Those that are expected back stay.
    /// Call it with no lock held.
    pub(crate) fn make_way_for(&self, extent: &Range<usize>) {
        let state = self.lock();
        let fresh = grains_of(extent).filter(|&number| state.grain(number).fresh_from.get() == 0).count();
        // With a device, the slack is spent on the empty grains that registrations have taken in, which cannot go.
        let kept = if state.is_registered() { 0 } else { SLACK_GRAINS + state.counts.used / 16 };
        let idle = state.counts.idle;
        drop(state);
        if fresh != 0 && idle > kept {
            self.release(Urgency::Unexpected(kept.max(idle.saturating_sub(fresh))));
        }
    }
}
