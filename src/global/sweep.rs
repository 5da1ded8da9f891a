//! Taking back what threads have cached, with no help from them, and the one budget that says when.
//!
//! The budget bounds the caches' capacity, which changes seldom, and not their contents. When it is passed,
//! every cache is emptied. Those whose threads then go on allocating get room on top of the budget, so
//! busy threads soon stop being swept, and idle ones keep nothing.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Global;
use super::cache::Cache;
use super::threads::Threads;
use crate::os::{UPKEEP, barrier, fork, notice};
use crate::size::MIB;

const BUDGET: usize = 8 * MIB;

/// In bytes.
#[derive(Default)]
pub(super) struct Budget {
    /// The sum of all caches' capacities.
    capacity: AtomicUsize,
    /// The room for the threads that have come back since the last sweep.
    extra: AtomicUsize,
}

impl Budget {
    pub(super) fn borrow(&self, bytes: usize) {
        // Upkeep goes to sleep while the caches are too small to matter.
        if self.capacity.fetch_add(bytes, Relaxed) == 0 || bytes >= BUDGET {
            UPKEEP.raise();
        }
    }

    pub(super) fn repay(&self, bytes: usize) {
        self.capacity.fetch_sub(bytes, Relaxed);
    }

    pub(super) fn reset(&self, capacity: usize) {
        self.capacity.store(capacity, Relaxed);
    }

    /// Twice over, so that caches which are still growing are swept only a few times.
    pub(super) fn make_room_again(&self, bytes: usize) {
        self.extra.fetch_add(2 * bytes, Relaxed);
    }

    #[inline]
    pub(super) fn is_exceeded(&self) -> bool {
        self.capacity.load(Relaxed) > BUDGET + self.extra.load(Relaxed)
    }
}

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
        if !is_due() {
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
