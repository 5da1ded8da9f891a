//! Giving pages that nothing pins back to the kernel.
//!
//! A long run of free grains is unmapped and leaves the zone. A short one between blocks is only purged,
//! since each hole would be one more of the process's limited mappings.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::grain::Flag;
use super::growth::Reshaping;
use super::{State, Zone, units_of};
use crate::os::{clock, memory, notice};
use crate::pool::class::UNITS_PER_GRAIN;
use crate::pool::tables::Tables;
use crate::space::GRAIN;

/// For how long a grain must have been empty before upkeep takes its pages.
const STALE_MS: u64 = 600;

/// The shortest hole that is worth a mapping, in grains.
const LEAST_HOLE: usize = 8;

/// The most grains with pages that go in one system call, which growth may be waiting for.
const BATCH: usize = 32;

/// Which free memory should go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// What is over the budget of a zone that has no upkeep.
    Excess,
    /// What has not been needed for a while.
    Stale,
    /// All that may.
    All,
}

/// Free grains that are out of the zone's free extents for the length of a system call.
struct Run {
    grains: Range<usize>,
    action: Action,
}

/// How a run's pages go.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    /// Its addresses go too, and it leaves the zone.
    Unmap,
    /// It stays mapped, and reads as zeros.
    Purge,
}

/// How far down a release has got, and what it has seen.
struct Progress {
    below: usize,
    /// How many more idle grains should go.
    wanted: usize,
    /// The grains that have been empty since this time or longer may go.
    empty_since: u64,
    met_young_grains: bool,
    /// The kernel has refused a purge.
    has_failed: bool,
    /// How many frees had emptied a grain of the zone when the release began.
    emptyings: usize,
}

impl Zone {
    /// Gives free memory back to the kernel. Returns whether anything is left that will be stale later. Call it with
    /// no lock held.
    pub(crate) fn release(&self, urgency: Urgency) -> bool {
        // Only upkeep and `trim` may wait. The others are frees.
        let may_wait = urgency == Urgency::All || crate::os::thread::is_ours();
        if !may_wait {
            let Some(reshaping) = self.try_reshape() else { return true };
            return self.release_while(&reshaping, urgency);
        }
        let mut reshaping = self.reshape();
        let mut progress = self.begin_release(urgency);
        while self.release_run(&reshaping, urgency, &mut progress) {
            // A thread that must grow gets its turn between two runs.
            drop(reshaping);
            reshaping = self.reshape();
        }
        progress.met_young_grains
    }

    /// Like [`release`](Self::release), for a caller that keeps the lock on reshaping throughout.
    pub(super) fn release_while(&self, reshaping: &Reshaping<'_>, urgency: Urgency) -> bool {
        let mut progress = self.begin_release(urgency);
        while self.release_run(reshaping, urgency, &mut progress) {}
        progress.met_young_grains
    }

    /// Whether [`call_upkeep`](Self::call_upkeep) has been called since this last was.
    pub(crate) fn take_call_for_upkeep(&self) -> bool {
        self.wants_upkeep.load(Relaxed) && self.wants_upkeep.swap(false, Relaxed)
    }

    fn begin_release(&self, urgency: Urgency) -> Progress {
        let state = self.lock();
        Progress {
            below: usize::MAX / UNITS_PER_GRAIN,
            wanted: if urgency == Urgency::Excess { state.excess() } else { usize::MAX },
            empty_since: match urgency {
                Urgency::Stale => clock::millis().saturating_sub(STALE_MS),
                Urgency::Excess | Urgency::All => u64::MAX,
            },
            met_young_grains: false,
            has_failed: false,
            emptyings: state.budget.emptyings(),
        }
    }

    /// Unmaps or purges one run of grains, with the zone's lock let go for the system call. Returns whether there may
    /// be more.
    fn release_run(&self, _: &Reshaping<'_>, urgency: Urgency, progress: &mut Progress) -> bool {
        let mut state = self.lock();
        let idle_before = state.counts.idle;
        let Some(Run { grains, action }) = state.take_run(urgency, progress) else {
            // A grain that another thread has emptied meanwhile may lie where this release had already looked.
            let has_seen_all = !progress.met_young_grains && state.budget.emptyings() == progress.emptyings;
            if has_seen_all && !progress.has_failed {
                state.exempt_what_is_left(progress.wanted);
            }
            return false;
        };
        let (is_limited, idle) = (state.policy.source.is_limited, idle_before - state.counts.idle);
        if urgency == Urgency::Excess {
            state.budget.note_purged(idle);
        }
        drop(state);

        self.tables.discard_sheets(grains.clone());
        if action == Action::Unmap {
            // SAFETY: the grains were free and not pinned, and no zone has them now.
            unsafe { self.tables.space.unmap(grains, is_limited) };
            return true;
        }
        // SAFETY: the grains are free, and while they are `Dropping` nothing can take or pin them.
        let is_purged = unsafe { self.tables.purge(grains.clone()) };
        let mut state = self.lock();
        for grain in grains.clone().map(|number| self.tables.grain(number)) {
            grain.set(Flag::Dropping, false);
            state.edit(grain, |grain| {
                grain.fresh_from.set(if is_purged { 0 } else { UNITS_PER_GRAIN as u16 })
            });
        }
        state.add_free(units_of(&grains));
        if !is_purged {
            state.exempt_what_is_left(usize::MAX);
            progress.has_failed = true;
        }
        true
    }

    /// Ends the owner's use of the zone. Nothing more is registered, and the permanent grains may go.
    pub(crate) fn close(&self) {
        let mut state = self.lock();
        if state.is_closed {
            return;
        }
        state.is_closed = true;
        let permanent = state.permanent.clone();
        if !permanent.is_empty() {
            permanent.clone().for_each(|number| state.set_open(number, false));
            state.fence(&permanent, -1);
            state.count_runs(&permanent, false);
            state.permanent = 0..0;
            state.count_runs(&permanent, true);
            self.permanent.set(0);
        }
    }
}

impl State {
    /// Takes out the highest run that should go.
    fn take_run(&mut self, urgency: Urgency, progress: &mut Progress) -> Option<Run> {
        self.free.park_long();
        while progress.wanted != 0 && !memory::KEEPS_PAGES.load(Relaxed) {
            let free = self.free.tree.last_before(progress.below * UNITS_PER_GRAIN, UNITS_PER_GRAIN)?;
            let whole = free.start.div_ceil(UNITS_PER_GRAIN)..free.end / UNITS_PER_GRAIN;
            let Some(run) = self.run_in(whole.clone(), urgency, progress) else {
                progress.below = free.start / UNITS_PER_GRAIN;
                continue;
            };
            progress.below = run.grains.start;
            self.free.carve(free, units_of(&run.grains));
            if run.action == Action::Unmap {
                self.count_runs(&run.grains, false);
                self.set_held(self.counts.held - run.grains.len());
            }
            for number in run.grains.clone() {
                let grain = self.grain(number);
                progress.wanted = progress.wanted.saturating_sub(grain.is_idle().into());
                self.edit(grain, |grain| grain.fresh_from.set(0));
                if run.action == Action::Unmap {
                    self.set_open(number, false);
                    grain.set_detoured(self.tables.address(number * UNITS_PER_GRAIN), false);
                    grain.leave();
                } else {
                    grain.set(Flag::Dropping, true);
                }
            }
            if run.action == Action::Unmap && self.is_reserved(&run.grains) {
                self.reservation = None;
            }
            return Some(run);
        }
        None
    }

    /// The highest run that should go among these free grains.
    fn run_in(&self, whole: Range<usize>, urgency: Urgency, progress: &mut Progress) -> Option<Run> {
        let is_edge = self.own(whole.start.wrapping_sub(1)).is_none() || self.own(whole.end).is_none();
        let is_worth_a_hole = urgency == Urgency::All || whole.len() >= LEAST_HOLE || is_edge;
        // `None` leaves the grain as it is.
        let mut action_for = |number: usize| {
            let grain = self.grain(number);
            let is_permanent = self.permanent.contains(&number);
            let unmaps = !is_permanent && (is_worth_a_hole || !grain.is_purgeable());
            let purges =
                grain.is_idle() && grain.is_purgeable() && !(is_permanent && self.policy.keeps_pages);
            if grain.pins.get() != 0 || !(unmaps || purges) {
                return None;
            }
            let is_young = grain.emptied_at.get() > progress.empty_since;
            progress.met_young_grains |= is_young;
            (!is_young).then_some(if unmaps { Action::Unmap } else { Action::Purge })
        };
        // Pages larger than a grain go whole or not at all.
        let step = self.policy.source.pages.hugetlb_size().map_or(1, |page| page / GRAIN);
        let mut end = whole.end.min(progress.below) / step * step;
        let most_idle = BATCH.min(progress.wanted).max(step);
        while end >= whole.start + step {
            let action = action_for(end - 1);
            let (mut start, mut idle) = (end, 0);
            while action.is_some()
                && start > whole.start
                && idle < most_idle
                && action_for(start - 1) == action
            {
                start -= 1;
                idle += usize::from(self.grain(start).is_idle());
            }
            match (action, start.next_multiple_of(step)) {
                (Some(action), start) if start < end => {
                    return Some(Run { grains: start..end, action });
                }
                _ => end -= step,
            }
        }
        None
    }
}

impl Tables {
    /// Drops the grains' pages, after telling other libraries' caches. Returns whether they went.
    ///
    /// # Safety
    /// The grains' contents are dead, and they are marked as `Dropping`.
    unsafe fn purge(&self, grains: Range<usize>) -> bool {
        memory::announce_unmapping(self.space.addresses(grains.clone()));
        // SAFETY: nobody needs the contents, and the mark keeps devices away.
        let purged = unsafe { self.space.discard(grains.clone()) };
        if let Err(errno) = purged {
            notice::once!(
                Other,
                "idle pages cannot be given back to the kernel (madvise: {errno}). After mlockall, that needs \
                 Linux 5.18."
            );
        }
        self.forget_density(grains);
        purged.is_ok()
    }

    /// Drops the pages of the first run of whole grains in `range` that nothing pins, and returns the run.
    ///
    /// # Safety
    /// The range is inside a block of the caller's, and its contents are dead.
    pub(in crate::pool) unsafe fn drop_pages_in(&self, range: Range<usize>) -> Option<Range<usize>> {
        let whole = self.space.grain_of(range.start + GRAIN - 1)..self.space.grain_of(range.end);
        if whole.is_empty() || memory::KEEPS_PAGES.load(Relaxed) {
            return None;
        }
        let state = self.lock_zone_at(range.start)?;
        let may_drop =
            |&number: &usize| self.grain(number).pins.get() == 0 && self.grain(number).is_purgeable();
        let start = whole.clone().find(may_drop)?;
        let run = start..start + (start..whole.end).take_while(may_drop).count();
        let mark = |on| run.clone().for_each(|number| self.grain(number).set(Flag::Dropping, on));
        mark(true);
        let zone = state.zone();
        drop(state);
        // SAFETY: the grains lie in the range, and have just been marked.
        let is_purged = unsafe { self.purge(run.clone()) };
        let state = zone.lock();
        mark(false);
        drop(state);
        is_purged.then(|| self.space.addresses(run))
    }
}

#[cfg(test)]
mod tests {
    use rdma_heap_test_support::alone;

    use super::super::{Growth, Policy, Purpose};
    use super::*;
    use crate::Pages;
    use crate::pool::{Fit, Pool, Want};
    use crate::size::GIB;
    use crate::space::PageSource;

    #[test]
    fn what_is_freed_during_a_release_is_not_taken_for_memory_that_cannot_go() {
        // With no upkeep thread, which another test might start.
        alone().run(|| {
            for urgency in [Urgency::Excess, Urgency::All] {
                let tables = Box::leak(Box::new(Tables::new(Some(GIB), None, None).unwrap()));
                let source = PageSource { pages: Pages::Base, numa_node: None, is_limited: false };
                let zone = Zone::create(tables, Policy::new(Purpose::Local, source)).unwrap();
                let (pool, fit) = (Pool::in_zone(zone), Fit { units: 64 * UNITS_PER_GRAIN, align: 1 });
                let reshaping = zone.reshape();
                let mut blocks = [(); 2].map(|()| {
                    zone.grow(&reshaping, Growth { fit, wanted: 64 * GRAIN, offset: None }).unwrap();
                    pool.take_extent(&Want::new(fit, false)).unwrap()
                });
                blocks.sort_unstable();
                // SAFETY: each block is this pool's, and is given back once.
                let free = |block| unsafe { pool.give_extent(block) };

                free(blocks[0]);
                let mut progress = zone.begin_release(urgency);
                assert!(zone.release_run(&reshaping, urgency, &mut progress));
                free(blocks[1]);
                while zone.release_run(&reshaping, urgency, &mut progress) {}
                assert!(zone.lock().keeps_more_than_promised());

                zone.release_while(&reshaping, urgency);
                assert!(zone.lock().counts.idle <= 2);
            }
        });
    }
}
