//! Giving pages that nothing pins back to the kernel. A [grain](crate::pool::grain) says when its time has come.
//!
//! A long run of free grains is unmapped and leaves the zone. A short one between blocks is only purged,
//! since each hole would be one more of the process's limited mappings.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::free::Set;
use super::policy::User;
use super::reshaping::Reshaping;
use super::state::{State, Zone};
use crate::os::memory::{self, Advice, KEEPS_PAGES};
use crate::os::{clock, notice, thread};
use crate::pool::class::{UNITS_PER_GRAIN, units_of};
use crate::pool::grain::{Flag, Grain};
use crate::pool::tables::Tables;
use crate::space::GRAIN;

/// The shortest hole that is worth a mapping, in grains.
const LEAST_HOLE: usize = 8;

/// The most grains with pages that go in one system call, which growth may be waiting for.
const BATCH: usize = 32;

/// Which free memory should go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// What has been empty for longer than it is kept.
    Stale,
    /// That, and what is not expected back, until only this many grains are idle.
    Unexpected(usize),
    /// Any, until only this many grains are idle.
    DownTo(usize),
    /// All that may. What comes after this is not taken for a load that repeats.
    All,
}

/// How a run's pages go.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    /// Its addresses go too, and it leaves the zone.
    Unmap,
    /// It stays mapped, and reads as zeros.
    Purge,
}

/// One pass over a zone's free grains, from the highest down.
struct Pass {
    urgency: Urgency,
    now: u64,
    below: usize,
    /// Of the grains that were idle as it began, those that it has not taken.
    idle_left: usize,
}

impl Pass {
    /// How many more idle grains should go.
    fn wanted(&self) -> usize {
        match self.urgency {
            Urgency::Unexpected(kept) | Urgency::DownTo(kept) => self.idle_left.saturating_sub(kept),
            Urgency::Stale | Urgency::All => usize::MAX,
        }
    }

    fn spares(&self, grain: &Grain) -> bool {
        match self.urgency {
            Urgency::Stale => self.now < grain.kept_until(),
            Urgency::Unexpected(_) => self.now < grain.kept_until() && grain.is_expected_back(),
            Urgency::DownTo(_) | Urgency::All => false,
        }
    }
}

impl Zone {
    /// Gives free memory back to the kernel. Call it with no lock held.
    pub(crate) fn release(&self, urgency: Urgency) {
        // Only upkeep and `trim` may wait for a thread that is mapping. The others are allocating or freeing.
        let may_wait = urgency == Urgency::All || thread::is_ours();
        let mut pass =
            Pass { urgency, now: clock::millis(), below: usize::MAX, idle_left: self.lock().counts.idle };
        // A thread that must grow gets its turn between two runs.
        while let Some(reshaping) = if may_wait { Some(self.reshape()) } else { self.try_reshape() } {
            if !self.release_run(&reshaping, &mut pass) {
                return;
            }
        }
        self.ask_for_round();
    }

    /// Unmaps or purges one run of grains, with the zone's lock let go for the system call. Returns whether there may
    /// be more.
    fn release_run(&self, _: &Reshaping<'_>, pass: &mut Pass) -> bool {
        let mut state = self.lock();
        let Some((grains, action)) = state.take_run(pass) else {
            // What other threads have emptied meanwhile is not among these, and so can set off another pass.
            state.history.idle_left = pass.idle_left.min(state.counts.idle);
            state.check_if_unsettled();
            return false;
        };
        let (is_limited, was_promoted) =
            (state.policy.source.is_limited, state.set_promoted(grains.clone(), false));
        if action == Action::Unmap {
            state.remove(grains.clone());
            state.history.unmapped *= usize::from(pass.urgency != Urgency::All);
        }
        drop(state);

        self.tables.discard_sheets(grains.clone());
        if action == Action::Unmap {
            // SAFETY: the grains were free and not pinned, and no zone has them now.
            unsafe { self.tables.space.unmap(grains, is_limited) };
            return true;
        }
        // SAFETY: the grains are free, and while they are `Dropping` nothing can take or pin them.
        let is_purged = unsafe { self.tables.purge(grains.clone(), was_promoted) };
        let mut state = self.lock();
        for grain in grains.clone().map(|number| self.tables.grain(number)) {
            grain.set(Flag::Dropping, false);
            state.edit(grain, |grain| {
                grain.fresh_from.set(if is_purged { 0 } else { UNITS_PER_GRAIN as u16 })
            });
        }
        pass.idle_left += if is_purged { 0 } else { grains.len() };
        state.add_free(units_of(&grains));
        true
    }

    /// Ends the owner's use of the zone. Nothing more is registered, and the permanent grains may go.
    pub(crate) fn close(&self) {
        let mut state = self.lock();
        let permanent = state.permanent.clone();
        if !std::mem::replace(&mut state.is_closed, true) && !permanent.is_empty() {
            for number in permanent.clone() {
                state.set_open(number, false);
                state.grain(number).set(Flag::Permanent, false);
                state.grain(number).edge.set_seam(false);
            }
            state.fence(&permanent, -1);
            state.permanent = 0..0;
            self.permanent.set(0);
        }
    }
}

impl State {
    /// Takes out the highest run that should go.
    fn take_run(&mut self, pass: &mut Pass) -> Option<(Range<usize>, Action)> {
        if !self.is_closed && (KEEPS_PAGES.load(Relaxed) || self.policy.keeps_pages()) {
            return None;
        }
        while pass.wanted() != 0 {
            let general = &self.free[Set::General as usize];
            let free =
                general.tree.last_before(pass.below.saturating_mul(UNITS_PER_GRAIN), UNITS_PER_GRAIN)?;
            let whole = free.start.div_ceil(UNITS_PER_GRAIN)..free.end / UNITS_PER_GRAIN;
            let is_reserve = self.policy.user == User::Arena && self.permanent.contains(&whole.start);
            let Some((grains, action)) = (!is_reserve).then(|| self.run_in(whole, pass)).flatten() else {
                pass.below = free.start / UNITS_PER_GRAIN;
                continue;
            };
            pass.below = grains.start;
            self.free[Set::General as usize].carve(free, units_of(&grains));
            for grain in grains.clone().map(|number| self.tables.grain(number)) {
                pass.idle_left = pass.idle_left.saturating_sub(grain.is_idle().into());
                self.edit(grain, |grain| grain.fresh_from.set(0));
                grain.lose_patience();
                grain.set(Flag::WasUsed, grain.has(Flag::WasUsed) && pass.urgency != Urgency::All);
                grain.set(Flag::Dropping, action == Action::Purge);
            }
            return Some((grains, action));
        }
        None
    }

    /// Takes grains that are about to be unmapped out of the zone.
    fn remove(&mut self, grains: Range<usize>) {
        self.set_held(self.counts.held - grains.len());
        if self.is_reserved(&grains) {
            self.set_reservation(None);
        }
        for number in grains {
            let (grain, history) = (self.grain(number), &mut self.history);
            history.unmapped += 1;
            if grain.has(Flag::WasUsed) {
                history.unmapped_emptied_at = history.unmapped_emptied_at.max(grain.emptied_at.get());
            }
            self.set_open(number, false);
            grain.leave();
        }
    }

    /// The highest run that should go among these free grains.
    fn run_in(&self, whole: Range<usize>, pass: &Pass) -> Option<(Range<usize>, Action)> {
        let is_edge = self.own(whole.start.wrapping_sub(1)).is_none() || self.own(whole.end).is_none();
        let is_worth_a_hole = match pass.urgency {
            Urgency::All => true,
            Urgency::Stale => whole.len() >= LEAST_HOLE || is_edge,
            // Blocks are still coming and going. Holes would cut up the runs that they need, and so make the zone grow.
            Urgency::Unexpected(_) | Urgency::DownTo(_) => whole.len() >= 2 * LEAST_HOLE,
        };
        let is_purgeable = self.policy.is_purgeable();
        // `None` leaves the grain as it is.
        let action_for = |number: usize| {
            let grain = self.grain(number);
            let unmaps = !grain.has(Flag::Permanent) && (is_worth_a_hole || !is_purgeable);
            let purges = grain.is_idle() && is_purgeable;
            if grain.pins.get() != 0 || !(unmaps || purges) {
                return None;
            }
            if pass.spares(grain) {
                self.zone().ask_for_round();
                return None;
            }
            Some(if unmaps { Action::Unmap } else { Action::Purge })
        };
        // Pages larger than a grain go whole or not at all.
        let step = self.policy.grains_per_page();
        let mut end = whole.end.min(pass.below) / step * step;
        let most_idle = BATCH.min(pass.wanted()).max(step);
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
                (Some(action), start) if start < end => return Some((start..end, action)),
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
    unsafe fn purge(&self, grains: Range<usize>, was_promoted: bool) -> bool {
        let range = self.space.addresses(grains);
        memory::announce_unmapping(range.clone());
        // SAFETY: nobody needs the contents, and the mark keeps devices away.
        let purged = unsafe { memory::discard(range.clone()) };
        if let Err(errno) = purged {
            notice::once!(
                Other,
                "idle pages cannot be given back to the kernel (madvise: {errno}). After mlockall, that needs \
                 Linux 5.18."
            );
        }
        if was_promoted {
            _ = memory::advise(range, Advice::BasePages);
        }
        purged.is_ok()
    }

    /// Drops the pages of the first run of whole grains in `range` that nothing pins, and returns the run.
    ///
    /// # Safety
    /// The range is inside a block of the caller's, and its contents are dead.
    pub(in crate::pool) unsafe fn drop_pages_in(&self, range: Range<usize>) -> Option<Range<usize>> {
        let whole = self.space.grain_of(range.start + GRAIN - 1)..self.space.grain_of(range.end);
        if whole.is_empty() || KEEPS_PAGES.load(Relaxed) {
            return None;
        }
        let mut state = self.lock_zone_at(range.start).filter(|state| state.policy.is_purgeable())?;
        let is_unpinned = |&number: &usize| self.grain(number).pins.get() == 0;
        let start = whole.clone().find(is_unpinned)?;
        let run = start..start + (start..whole.end).take_while(is_unpinned).count();
        let mark = |on| run.clone().for_each(|number| self.grain(number).set(Flag::Dropping, on));
        mark(true);
        let (zone, was_promoted) = (state.zone(), state.set_promoted(run.clone(), false));
        drop(state);
        // SAFETY: the grains lie in the range, and have just been marked.
        let is_purged = unsafe { self.purge(run.clone(), was_promoted) };
        let state = zone.lock();
        mark(false);
        drop(state);
        is_purged.then(|| self.space.addresses(run))
    }
}
