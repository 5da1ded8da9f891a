//! What follows a slow path: the zones drain and shed what they should, and the caches follow.
//!
//! Usually nothing is due, and finding that out reads only words that seldom change. Call these with no lock held.

use super::Global;
use super::cache::ThreadCache;
use crate::pool::Zone;

impl Global {
    #[inline]
    pub(super) fn after_free(&'static self, cache: Option<ThreadCache>) {
        if self.tables.zones.have_alarms() && cache.is_none_or(ThreadCache::counts_to_a_tick) {
            self.tick();
        }
        self.settle();
    }

    /// Does what was put off, if its time has come.
    #[inline(never)]
    fn tick(&'static self) {
        self.sweep_repeats_if_due();
        self.homes().for_each(|home| home.pool.tick(home.zone));
        self.share_alarms();
    }

    #[inline]
    pub(crate) fn settle(&'static self) {
        if self.tables.zones.take_announced_work() || self.budget.is_exceeded() {
            self.settle_each_home();
        }
    }

    #[cold]
    fn settle_each_home(&'static self) {
        self.homes().for_each(|home| home.pool.settle(home.zone));
        self.essentials.settle(self.essential_zone);
        if self.needs_sweep() {
            self.sweep_if_due();
            self.settle_now();
        }
        self.share_alarms();
    }

    /// A zone that is behind may have only idle threads, so the frees of every home must then look at the clock.
    pub(super) fn share_alarms(&self) {
        if self.lanes.needs_alarm() || !self.has_one_home() && self.zones().any(Zone::is_behind) {
            self.zones().for_each(Zone::set_alarm);
        }
    }

    /// Has the zones look at themselves, whether or not they have asked to.
    pub(crate) fn settle_now(&self) {
        self.homes().for_each(|home| home.pool.settle_now(home.zone));
    }
}
