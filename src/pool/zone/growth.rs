//! Giving a zone more grains. That maps addresses and touches no page, so it is cheap to take plenty.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::{Policy, State, Urgency, Zone, units_of};
use crate::os::{Guard, clock};
use crate::pool::class::{Fit, UNIT, UNITS_PER_GRAIN};
use crate::settings::Pages;
use crate::space::{Failure, GRAIN, MapRequest};

/// What to grow by.
#[derive(Clone, Copy)]
pub(crate) struct Growth {
    /// A tidy extent like this will fit.
    pub(crate) fit: Fit,
    /// The bytes to take if they can be had.
    pub(crate) wanted: usize,
    /// Where in the heap it must be, if that matters.
    pub(crate) offset: Option<usize>,
}

thread_local! {
    static IS_RESHAPING: Cell<bool> = const { Cell::new(false) };
}

/// While it lives, no other thread has free memory out of the zone, or is adding any.
pub(crate) struct Reshaping<'a>(Option<Guard<'a, ()>>);

impl Reshaping<'_> {
    /// Whether this thread has one. A call to the allocator is then from another library's hook.
    pub(crate) fn is_held() -> bool {
        IS_RESHAPING.get()
    }
}

impl Drop for Reshaping<'_> {
    fn drop(&mut self) {
        if self.0.is_some() {
            IS_RESHAPING.set(false);
        }
    }
}

impl Zone {
    /// Takes the lock for mapping and unmapping, unless this thread holds such a lock already.
    ///
    /// The lock is held across `mmap` and `munmap`, whose hooks may allocate. Such a call goes on without
    /// it, which is safe, and at worst makes the zone grow when it need not.
    pub(crate) fn reshape(&self) -> Reshaping<'_> {
        if IS_RESHAPING.get() {
            return Reshaping(None);
        }
        IS_RESHAPING.set(true);
        Reshaping(Some(self.reshaping.lock()))
    }

    /// Like [`reshape`](Self::reshape), for a free, which never waits.
    pub(super) fn try_reshape(&self) -> Option<Reshaping<'_>> {
        if IS_RESHAPING.get() {
            return None;
        }
        let guard = self.reshaping.try_lock()?;
        IS_RESHAPING.set(true);
        Some(Reshaping(Some(guard)))
    }

    /// Maps more grains, and adds them to the free extents.
    pub(crate) fn grow(&self, reshaping: &Reshaping<'_>, growth: Growth) -> Result<(), Failure> {
        // What is idle did not do, and should not stay beside what takes its place.
        if growth.fit.window().is_none() && self.lock().is_over_budget() {
            self.release_while(reshaping, Urgency::Excess);
        }
        let (grains, pages) = self.map(growth)?;
        self.lock().add(grains, pages);
        // Whoever asked for it may not use it.
        self.call_upkeep();
        Ok(())
    }

    /// Gives a zone that has no grains those that it keeps for life. Returns the pages that they got.
    pub(crate) fn grow_permanent(&self, growth: Growth) -> Result<Pages, Failure> {
        let (grains, pages) = self.map(growth)?;
        let mut state = self.lock();
        if !state.permanent.is_empty() {
            // A hook on that `mmap` allocated, and its call got here first.
            state.add(grains, pages);
            return Ok(pages);
        }
        state.permanent = grains.clone();
        state.free.set_permanent(units_of(&grains));
        state.policy.sets_aside &= grains.len() >= 16;
        state.add(grains.clone(), pages);
        state.fence(&grains, 1);
        grains.clone().for_each(|number| state.open(number));
        self.permanent.set(self.held.get());
        Ok(pages)
    }

    /// Maps the grains right after a taken extent that ends the zone's memory, so that it can be `len` long.
    ///
    /// Returns whether it did.
    pub(crate) fn grow_behind(&self, start: usize, len: usize, wanted: usize) -> bool {
        let reshaping = self.reshape();
        let state = self.lock();
        let start = self.tables.unit(start);
        let mut end = start + self.tables.page(start).footprint();
        if let Some(free) = state.free_after(end) {
            end = free.end;
        }
        let is_last = end.is_multiple_of(UNITS_PER_GRAIN) && state.own(end / UNITS_PER_GRAIN).is_none();
        let is_fenced = (start / UNITS_PER_GRAIN + 1..=end / UNITS_PER_GRAIN)
            .any(|number| self.tables.grains.get(number).is_some_and(|grain| grain.fences.get() != 0));
        drop(state);
        let fit = Fit { units: (start + len).saturating_sub(end), align: 1 };
        if !is_last || is_fenced {
            return false;
        }
        self.grow(&reshaping, Growth { fit, wanted, offset: Some(end * UNIT) }).is_ok()
    }

    /// Maps grains and their records. They are in no zone yet.
    fn map(&self, Growth { fit, wanted, offset }: Growth) -> Result<(Range<usize>, Pages), Failure> {
        let Policy { source, file, .. } = self.lock().policy;
        let within = fit.window().map(|units| units * UNIT);
        let request =
            MapRequest { least: fit.bytes(), wanted, align: fit.align_bytes(), within, offset, source, file };
        let (grains, pages) = self.tables.space.map(request)?;
        // One more, for a fence at the end.
        let entries = grains.start..(grains.end + 1).min(self.tables.space.size() / GRAIN);
        if let Err(errno) = self.tables.grains.cover(entries) {
            // SAFETY: just mapped, and no zone has had them.
            unsafe { self.tables.space.unmap(grains, source.is_limited) };
            return Err(Failure::SideTables(errno));
        }
        Ok((grains, pages))
    }
}

impl State {
    /// Makes newly mapped grains part of the zone: free, and closed until they are first used.
    fn add(&mut self, grains: Range<usize>, pages: Pages) {
        let now = clock::millis();
        self.count_runs(&grains, true);
        for number in grains.clone() {
            let grain = self.tables.grain(number);
            grain.enter(self.zone(), pages, now);
            super::grain::set_tag(self.tables.address(number * UNITS_PER_GRAIN), self.policy.tag);
            self.counts.idle += usize::from(grain.is_idle());
            self.set_open(number, false);
        }
        self.bounds = match self.counts.held {
            0 => grains.clone(),
            _ => self.bounds.start.min(grains.start)..self.bounds.end.max(grains.end),
        };
        self.set_held(self.counts.held + grains.len());
        self.add_free(units_of(&grains));
    }

    /// Sets the count of grains, and its copy outside the lock.
    pub(super) fn set_held(&mut self, grains: usize) {
        self.counts.held = grains;
        self.zone().held.set(grains * self.policy.usable);
    }

    /// Keeps the count of runs right for grains that are about to come or go. The permanent ones are a
    /// run of their own.
    pub(super) fn count_runs(&mut self, grains: &Range<usize>, are_coming: bool) {
        let is_like = |number: usize| {
            self.own(number).is_some()
                && self.permanent.contains(&number) == self.permanent.contains(&grains.start)
        };
        let neighbours =
            isize::from(is_like(grains.start.wrapping_sub(1))) + isize::from(is_like(grains.end));
        let change = if are_coming { 1 - neighbours } else { neighbours - 1 };
        self.counts.runs = self.counts.runs.wrapping_add_signed(change);
        self.tables.zones.runs.fetch_add(change as usize, Relaxed);
    }
}
