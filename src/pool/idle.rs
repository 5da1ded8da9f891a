//! Giving idle memory back: by age when upkeep runs, and against a cap on slow paths when it does not.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::extents::{Extents, Loosened};
use super::grains::UNITS_PER_GRAIN;
use super::span::{Span, State, Tenure};
use super::{Memory, Pool};
use crate::os::{Relaxed8, RelaxedUsize, UPKEEP, memory, notice};
use crate::space::Region;

/// The rounds of upkeep that an empty span sits through before it goes.
const ROUNDS_EMPTY: u8 = 3;

/// The runs of idle grains that one visit to the lock takes out.
const RUNS: usize = 32;

/// Which idle memory should go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    /// What has not been needed for a while.
    Stale,
    /// All that may.
    None,
    /// Reserves too: the pool is going.
    Closing,
}

/// Written under the `extents` lock.
#[derive(Default)]
pub(super) struct Watch {
    /// Idle grains that the last purge had to leave, and that should not set off the next.
    excused: RelaxedUsize,
    /// Non-zero once upkeep has been told that there is something to look at.
    reported: Relaxed8,
}

fn cap(extents: &mut Extents) -> usize {
    extents.allowance.grains(extents.taken / UNITS_PER_GRAIN, extents.idle_grains)
}

/// What a purge should take, to leave the pool well under its cap.
fn excess(extents: &mut Extents) -> usize {
    extents.idle_grains.saturating_sub(cap(extents) / 2)
}

impl Watch {
    /// Looks at what has just changed, and wakes upkeep if there is new work for it.
    #[inline]
    pub(super) fn has_passed_cap(&self, extents: &mut Extents) -> bool {
        self.excused.set(self.excused.get().min(extents.idle_grains));
        let loosened = std::mem::replace(&mut extents.loosened, Loosened::Nothing);
        if loosened == Loosened::Nothing {
            return false;
        }
        if self.reported.get() == 0 {
            self.reported.set(1);
            UPKEEP.raise();
        }
        // An empty span can go whole, even where its pages could not go singly.
        let excused = if loosened == Loosened::Span { 0 } else { self.excused.get() };
        extents.idle_grains > excused + cap(extents)
    }
}

impl Pool {
    /// Call it after giving memory back, with no lock held. Returns whether idle memory had passed
    /// its cap, which means that the program is shrinking.
    #[inline]
    pub(crate) fn settle(&self, release_regions: bool) -> bool {
        self.overfull.load(Relaxed) && self.shed_excess(release_regions)
    }

    #[cold]
    fn shed_excess(&self, release_regions: bool) -> bool {
        // Whoever holds the lock may be this thread, inside another library's `madvise` hook.
        let Some(_reshaping) = self.reshaping.try_lock() else { return false };
        if !UPKEEP.is_heard() {
            let before = self.extents.lock().idle_grains;
            while release_regions
                && self.with_extents(excess) > 0
                && self.release_one_unpinned(Patience::Stale)
            {}
            self.purge_locked(self.with_extents(excess));
            self.with_extents(|extents| {
                extents.allowance.note_purged(before.saturating_sub(extents.idle_grains))
            });
        }
        self.with_extents(|extents| self.idle.excused.set(excess(extents)));
        self.overfull.store(false, Relaxed);
        true
    }

    /// Releases an empty region that needs no device call. The caller holds `reshaping`.
    pub(crate) fn release_one_unpinned(&self, patience: Patience) -> bool {
        let closes = |span: &Span| {
            let may_go = span.tenure() == Tenure::Transient
                || span.tenure() == Tenure::Awaited && patience == Patience::None;
            may_go && self.region_of(span).is_some_and(|region| region.pins.close())
        };
        let Some(Memory::Region(region)) = self.remove(closes) else { return false };
        // SAFETY: it was empty, and is out of the pool and closed.
        unsafe { self.tables.release_closed(region) };
        true
    }

    /// Takes out an empty span, for the caller to deregister and release.
    pub(crate) fn retire(&self, patience: Patience) -> Option<Memory> {
        let _reshaping = self.reshaping.lock();
        self.remove(|span| match (patience, span.tenure()) {
            (Patience::Stale, Tenure::Transient) => span.age.get() > ROUNDS_EMPTY,
            (Patience::None, Tenure::Transient | Tenure::Awaited) | (Patience::Closing, _) => true,
            _ => false,
        })
    }

    /// Gives idle pages of unpinned regions back to the kernel. With `Stale`, this is one round of
    /// upkeep, and it returns whether another is needed.
    pub(crate) fn purge(&self, patience: Patience) -> bool {
        let _reshaping = self.reshaping.lock();
        let stale = self.with_extents(|extents| {
            self.idle.reported.set(0);
            self.count_prefaulted(extents);
            if patience == Patience::Stale { extents.least_idle } else { usize::MAX }
        });
        self.purge_locked(stale);
        self.with_extents(|extents| {
            extents.least_idle = extents.idle_grains;
            let mut again = false;
            for span in extents.spans() {
                let waiting = span.taken.get() == 0 && span.tenure() == Tenure::Transient;
                span.age.set(if waiting { span.age.get().saturating_add(1) } else { 0 });
                again |= waiting || self.purgeable(span).is_some();
            }
            again
        })
    }

    /// The pages that a registration faulted in are idle once it is gone.
    fn count_prefaulted(&self, extents: &mut Extents) {
        for rank in 0..extents.spans().count() {
            let span = extents.span(rank);
            if let Some(region) = self.region_of(span)
                && region.prefaulted.get() != 0
                && !region.pins.is_pinned()
            {
                region.prefaulted.set(0);
                let grains = span.units().start / UNITS_PER_GRAIN..span.units().end / UNITS_PER_GRAIN;
                extents.note_idled(
                    span,
                    grains.filter(|&grain| self.tables.grains[grain].note_resident()).count(),
                );
            }
        }
    }

    fn purgeable(&self, span: &Span) -> Option<&'static Region> {
        let has_idle = span.idle_grains.get() != 0 && span.tenure() != Tenure::Reserved;
        self.region_of(span).filter(|region| has_idle && region.is_purgeable() && !region.pins.is_pinned())
    }

    /// Purges up to `grains`, newest span and highest address first. The runs are taken out like
    /// blocks meanwhile, so that no lock that allocation needs is held across the system calls.
    fn purge_locked(&self, mut grains: usize) {
        while grains > 0 {
            let mut runs = [const { 0..0 }; RUNS];
            let Some((span, _unpinned)) = self.with_extents(|extents| {
                let exclude = |span| Some((span, self.purgeable(span)?.pins.exclude()?));
                let (span, exclusion) = extents.spans().rev().find_map(exclude)?;
                self.take_idle_runs(extents, span, &mut runs, &mut grains);
                Some((span, exclusion))
            }) else {
                return;
            };
            let runs = runs.iter().filter(|run| !run.is_empty());
            // SAFETY: the runs were free, are ours until given back, and cannot be pinned.
            let purged = runs
                .clone()
                .try_for_each(|run| unsafe { memory::discard(self.tables.addresses(run.clone())) });
            // The tags at a run's two ends are in use.
            runs.clone()
                .for_each(|run| self.tables.uncover(self.tables.addresses(run.start + 1..run.end - 1)));
            self.with_extents(|extents| {
                for run in runs {
                    let grains = run.start / UNITS_PER_GRAIN..run.end / UNITS_PER_GRAIN;
                    grains
                        .filter(|_| purged.is_ok())
                        .for_each(|grain| self.tables.grains[grain].note_purged());
                    extents.vacate(span, run.clone());
                }
                extents.loosened = Loosened::Nothing;
            });
            if let Err(errno) = purged {
                notice::once!(
                    Other,
                    "idle pages cannot be given back to the kernel (madvise: {errno}). Is memory locked?"
                );
                return;
            }
        }
    }

    fn take_idle_runs(
        &self,
        extents: &mut Extents,
        span: &Span,
        runs: &mut [Range<usize>; RUNS],
        left: &mut usize,
    ) {
        let is_idle = |grain: &usize| self.tables.grains[*grain].is_idle();
        let (mut starts, mut count) = ([0; RUNS], 0);
        for free in span.free_extents(&self.tables.tags, UNITS_PER_GRAIN, usize::MAX) {
            let (first, mut end) = (free.start.div_ceil(UNITS_PER_GRAIN), free.end / UNITS_PER_GRAIN);
            while count < RUNS
                && *left > 0
                && let Some(last) = (first..end).rfind(is_idle)
            {
                let len = (first..=last).rev().take_while(is_idle).take(*left).count();
                (end, *left) = (last + 1 - len, *left - len);
                (starts[count], runs[count]) =
                    (free.start, end * UNITS_PER_GRAIN..(last + 1) * UNITS_PER_GRAIN);
                count += 1;
            }
        }
        // Within an extent the runs fall, so what is left of it keeps its first unit.
        for (&start, run) in starts.iter().zip(runs).take(count) {
            extents.occupy(span, start..start + self.tables.tags[start].len(), run.clone(), None);
            span.tag(&self.tables.tags[run.start], State::Internal, run.len());
        }
    }
}
