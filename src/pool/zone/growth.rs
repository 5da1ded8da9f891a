//! Giving a zone more grains. That maps addresses and touches no page, so it is cheap to take plenty.

use std::ops::Range;

use super::policy::{Policy, User};
use super::reshaping::Reshaping;
use super::state::{State, Zone};
use crate::os::clock;
use crate::pool::class::{Fit, UNIT, UNITS_PER_GRAIN, units_of};
use crate::pool::class_map::ClassMap;
use crate::pool::grain::Flag;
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

impl Zone {
    /// Maps more grains, and adds them to the free extents.
    pub(crate) fn grow(&self, _: &Reshaping<'_>, growth: Growth) -> Result<(), Failure> {
        let (grains, pages) = self.map(growth)?;
        self.lock().add(grains, pages);
        // Whoever asked for it may not use it.
        self.ask_for_round();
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
        state.free.iter_mut().for_each(|set| set.set_permanent(units_of(&grains)));
        state.add(grains.clone(), pages);
        state.fence(&grains, 1);
        for number in grains {
            state.grain(number).set(Flag::Permanent, true);
            state.open(number);
        }
        self.permanent.set(self.held.get());
        Ok(pages)
    }

    /// Maps the grains right after a taken extent that ends the zone's memory, so that it can be `len` long.
    ///
    /// Returns whether it did.
    pub(crate) fn grow_behind(&self, extent: Range<usize>, len: usize, wanted: usize) -> bool {
        let reshaping = self.reshape();
        let state = self.lock();
        let end = state.free_after(extent.end).map_or(extent.end, |free| free.end);
        let is_last = end.is_multiple_of(UNITS_PER_GRAIN) && state.own(end / UNITS_PER_GRAIN).is_none();
        let is_fenced = (extent.start / UNITS_PER_GRAIN + 1..=end / UNITS_PER_GRAIN)
            .any(|number| self.tables.grains.get(number).is_some_and(|grain| grain.edge.is_fenced()));
        drop(state);
        let fit = Fit { units: (extent.start + len).saturating_sub(end), align: 1 };
        is_last
            && !is_fenced
            && self.grow(&reshaping, Growth { fit, wanted, offset: Some(end * UNIT) }).is_ok()
    }

    /// Maps grains and their records. They are in no zone yet.
    fn map(&self, Growth { fit, wanted, offset }: Growth) -> Result<(Range<usize>, Pages), Failure> {
        let Policy { user, source, file, stable, .. } = self.lock().policy;
        let (within, is_stable) = (fit.window().map(|units| units * UNIT), stable.is_some());
        let request = MapRequest {
            least: fit.bytes(),
            wanted,
            align: fit.align_bytes(),
            within,
            offset,
            source,
            file,
            is_stable,
        };
        let (grains, pages) = self.tables.space.map(request)?;
        // One more, for a fence at the end.
        let entries = grains.start..(grains.end + 1).min(self.tables.space.size() / GRAIN);
        if let Err(errno) = self.tables.grains.cover(entries) {
            // SAFETY: just mapped, and no zone has had them.
            unsafe { self.tables.space.unmap(grains, source.is_limited) };
            return Err(Failure::SideTables(errno));
        }
        if user == User::Home {
            self.extend_class_map(self.tables.space.addresses(grains.clone()).end);
        }
        Ok((grains, pages))
    }

    /// Has the class map reach `end`. It leaves out the heap's lower half, which is used last. Frees that it does not
    /// reach, there or for lack of memory, take the slow path.
    fn extend_class_map(&self, end: usize) {
        let start = self.tables.space.base() + self.tables.space.size() / 2;
        if end > start.max(self.class_map_end.get())
            && let Ok(longer) = ClassMap::new(start, end)
        {
            let mut state = self.lock();
            if longer.end() > state.class_map.end() {
                std::mem::replace(&mut state.class_map, longer).move_to(longer);
                self.class_map_end.set(longer.end());
            }
        }
    }
}

impl State {
    /// Makes newly mapped grains part of the zone: free, and closed until they are first used.
    fn add(&mut self, grains: Range<usize>, pages: Pages) {
        let now = clock::millis();
        for grain in grains.clone().map(|number| self.tables.grain(number)) {
            // It stands in for one that was given back, whose addresses another zone may have taken.
            if self.history.unmapped != 0 && !grain.has(Flag::WasUsed) {
                grain.note_emptied(self.history.unmapped_emptied_at);
            }
            self.history.unmapped = self.history.unmapped.saturating_sub(1);
            grain.enter(std::ptr::from_ref(self.zone()).cast(), pages, now);
            self.counts.idle += usize::from(grain.is_idle());
        }
        self.bounds = match self.counts.held {
            0 => grains.clone(),
            _ => self.bounds.start.min(grains.start)..self.bounds.end.max(grains.end),
        };
        self.set_held(self.counts.held + grains.len());
        self.add_free(units_of(&grains));
    }
}
