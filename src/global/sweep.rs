//! Taking back what threads have cached, with no help from them. The [budget](super::budget) says when.

use std::sync::atomic::Ordering::Relaxed;

use super::Global;
use super::budget::BUDGET;
use super::cache::Cache;
use super::threads::Threads;
use crate::os::{barrier, fork, notice};

impl Global {
    /// Empties every thread's cache, and the depot. Call it with no lock held, but perhaps `reshaping`.
    #[cold]
    pub(crate) fn sweep(&'static self) {
        self.sweep_if(|| true);
    }

    /// Sweeps if the budget is passed, or a home has begun to drain. Threads that notice at once sweep only once.
    #[cold]
    pub(super) fn sweep_if_due(&'static self) {
        self.sweep_if(|| self.needs_sweep());
    }

    pub(super) fn needs_sweep(&self) -> bool {
        self.budget.is_exceeded() || self.homes().any(|home| home.zone.drains() != home.swept_drains.get())
    }

    fn sweep_if(&'static self, is_due: impl FnOnce() -> bool) {
        let _one_at_a_time = self.sweeping.lock();
        let has_tightened = self.tighten_budget();
        if !has_tightened && !is_due() {
            return;
        }
        self.homes().for_each(|home| home.swept_drains.set(home.zone.drains()));
        // It goes only once the caches are empty, or other threads would find the budget passed meanwhile.
        let old_extra = self.budget.extra.load(Relaxed);
        let own = Threads::existing(self).map(|own| own.cache);
        let is_other = |cache: &Cache| own.is_none_or(|own| !std::ptr::eq(own, cache));
        let needs_sweeping = |cache: &&Cache| cache.gate.is_open() || cache.bytes() != 0;
        // A fork handler cannot wait for threads that are waiting for the fork's locks.
        let reaches = |cache: &&Cache| !is_other(cache) || !fork::is_under_way();

        let mut has_others = false;
        for cache in self.threads.all().filter(needs_sweeping).filter(reaches) {
            cache.close();
            has_others |= is_other(cache);
        }
        let may_take_others = has_others && barrier::heavy().inspect_err(report_no_barrier).is_ok();
        for cache in self.threads.all().filter(|cache| may_take_others || !is_other(cache)) {
            // SAFETY: the gate keeps the thread out, after a barrier if that is another thread. Only a
            // sweep or the thread itself closes a cache, so none that is shut was closed after the barrier,
            // unless by its own thread, which then sees that it is shut.
            cache.gate.sweep_if_shut(|| unsafe { cache.empty(self) });
        }
        if has_others && !may_take_others {
            self.budget.extra.store(self.budget.capacity.load(Relaxed), Relaxed);
        } else {
            self.budget.extra.fetch_sub(old_extra, Relaxed);
        }
        self.drain_depot();
    }

    /// For when memory is short: a [`sweep`](Self::sweep) that also empties the checked mode's quarantine.
    #[cold]
    pub(crate) fn give_up_freed_blocks(&'static self) {
        self.release_quarantined(0);
        self.sweep();
    }

    pub(crate) fn drain_depot(&self) {
        // SAFETY: a depot holds only free blocks of the homes.
        self.homes()
            .for_each(|home| home.depot.drain(|class, blocks| unsafe { self.give_blocks(class, blocks) }));
    }

    /// Whether what the caches hold could be a real part of the memory beyond the first region.
    pub(crate) fn caches_may_hold_memory(&self) -> bool {
        let capacity = self.budget.capacity.load(Relaxed);
        let beyond = self
            .zones()
            .filter(|zone| zone.has_grown())
            .map(|zone| zone.lock().taken_beyond_permanent())
            .sum();
        // One cached block keeps a whole slab.
        capacity != 0 && (1..(16 * capacity).max(BUDGET)).contains(&beyond)
    }
}

fn report_no_barrier(errno: &crate::os::Errno) {
    notice::once!(
        Other,
        "idle threads keep what they have cached, up to 8 MiB each, since membarrier failed ({errno}). Allow \
         it in the seccomp profile; it needs Linux 4.14."
    );
}
