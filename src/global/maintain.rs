//! Taking back what the caches hold, and what the zones no longer need.
//!
//! There are two occasions. A slow path *settles* what it has itself made due: a review, and a sweep if that closed
//! anything. All that depends on time is done in a *round*, which the upkeep thread makes four times a second while there
//! is anything to do. With no such thread, whichever thread next [looks at the clock](super::ticker) makes it.
//!
//! Call these with no lock held, but perhaps `reshaping`.

use std::sync::atomic::Ordering::Relaxed;

use super::Global;
use super::cache::{Cache, ThreadCache};
use super::threads::Threads;
use crate::os::{Errno, UPKEEP, barrier, clock, fork, notice};
use crate::pool::Zone;

pub(crate) const ROUND_MS: u64 = 250;

impl Global {
    /// Ends a slow path. Usually nothing is due, and finding that out reads only words that seldom change.
    #[inline(always)]
    pub(super) fn after_slow_call(&'static self, cache: Option<ThreadCache>) {
        match cache {
            Some(own) => self.after_call(own, own.cache.ticker.count_call()),
            None => {
                self.settle();
                self.maintain_if_due(clock::millis());
            }
        }
    }

    /// As `after_slow_call`, for a thread that has counted the call itself. `now` is the time, if it looked.
    #[inline(always)]
    pub(super) fn after_call(&'static self, own: ThreadCache, now: Option<u64>) {
        self.settle();
        if let Some(now) = now {
            own.cache.is_used.set(1);
            self.maintain_if_due(now);
        }
    }

    #[inline(always)]
    pub(crate) fn settle(&'static self) {
        if self.tables.take_announced_work() {
            self.settle_now();
        }
    }

    #[cold]
    fn settle_now(&'static self) {
        self.essential_zone.settle();
        self.home_zones().for_each(Zone::settle);
        let has_drained = || self.homes().any(|home| home.zone.drains() != home.swept_drains.get());
        if has_drained() {
            // Threads that notice at once sweep only once.
            self.sweep_if(has_drained);
            self.home_zones().for_each(Zone::settle);
        }
    }

    #[inline]
    fn maintain_if_due(&'static self, now: u64) {
        let due = self.next_round.load(Relaxed);
        // Relaxed: it only picks one thread.
        if now >= due
            && !UPKEEP.is_running()
            && UPKEEP.is_raised()
            && self.next_round.compare_exchange(due, now + ROUND_MS, Relaxed, Relaxed).is_ok()
        {
            UPKEEP.lower();
            if self.maintain() {
                UPKEEP.raise();
            }
        }
    }

    /// One round: empties the caches that are idle or have too much, and gives back the memory whose time has come.
    /// Returns whether a later round may find more.
    #[cold]
    pub(crate) fn maintain(&'static self) -> bool {
        let budget = &self.tables.budget;
        // A sweep interrupts every running thread for a moment, so it is not made for a little of the first region.
        let stacks_matter =
            self.home_zones().any(Zone::has_grown) || budget.granted() > budget.allowance() / 2;
        let mut is_more_to_come = false;
        if stacks_matter {
            let _one_at_a_time = self.sweeping.lock();
            self.sweep_threads(|cache| {
                let is_busy = cache.is_used.get() != 0 && !budget.is_overdrawn_by(cache.stacks.capacity());
                cache.is_used.set(0);
                is_more_to_come |= is_busy && cache.gate.is_open();
                !is_busy && cache.gate.is_open()
            });
        }
        is_more_to_come |= self.shard_list.maintain(budget);
        self.zones.all().for_each(|zone| is_more_to_come |= zone.maintain());
        self.settle();
        is_more_to_come
    }

    /// Empties every thread's cache, and every shard.
    #[cold]
    pub(crate) fn sweep(&'static self) {
        self.sweep_if(|| true);
    }

    /// For when memory is short: a [`sweep`](Self::sweep) that also empties the checked mode's quarantine.
    #[cold]
    pub(crate) fn give_up_freed_blocks(&'static self) {
        self.release_quarantined(0);
        self.sweep();
    }

    fn sweep_if(&'static self, is_due: impl FnOnce() -> bool) {
        let _one_at_a_time = self.sweeping.lock();
        if is_due() {
            self.homes().for_each(|home| home.swept_drains.set(home.zone.drains()));
            // A push that was under way during an earlier sweep has left its block in a cache that is shut.
            self.sweep_threads(|cache| cache.gate.is_open() || cache.stacks.bytes() != 0);
            self.shard_list.empty_all();
        }
    }

    /// Empties the chosen threads' caches, with no help from them. The caller holds `sweeping`.
    fn sweep_threads(&'static self, mut is_chosen: impl FnMut(&Cache) -> bool) {
        let own = Threads::existing(self).map(|own| own.cache);
        let is_other = |cache: &Cache| own.is_none_or(|own| !std::ptr::eq(own, cache));
        // A fork handler cannot wait for threads that are waiting for the fork's locks.
        let is_in_reach = |cache: &Cache| !is_other(cache) || !fork::is_under_way();

        let (mut has_any, mut has_others) = (false, false);
        for cache in self
            .threads
            .all()
            .filter(|cache| cache.thread.get() != 0 && is_in_reach(cache) && is_chosen(cache))
        {
            cache.close(&self.tables.budget);
            (has_any, has_others) = (true, has_others || is_other(cache));
        }
        let may_take_others = has_others && barrier::heavy().inspect_err(report_no_barrier).is_ok();
        let may_take = |cache: &&Cache| cache.thread.get() != 0 && (may_take_others || !is_other(cache));
        for cache in self.threads.all().take_while(|_| has_any).filter(may_take) {
            // SAFETY: the gate keeps the thread out, after a barrier if that is another thread. Only a
            // sweep or the thread itself closes a cache, so none that is shut was closed after the barrier,
            // unless by its own thread, which then sees that it is shut.
            cache.gate.sweep_if_shut(|| unsafe { cache.empty(self) });
        }
    }
}

fn report_no_barrier(errno: &Errno) {
    notice::once!(
        Other,
        "idle threads keep what they have cached, up to 6 MiB each, since membarrier failed ({errno}). Allow \
         it in the seccomp profile; it needs Linux 4.14."
    );
}
