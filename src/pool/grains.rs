//! What each grain of a region holds: enough to tell which pages are idle, and which are still zero.

use std::ops::Range;

use super::class::UNIT;
use crate::os::{Relaxed16, Table, Zeroable};
use crate::space::GRAIN;

pub(super) const UNITS_PER_GRAIN: usize = GRAIN / UNIT;

pub(super) struct Grain {
    taken: Relaxed16,
    /// The units from this one on have not been handed out since the kernel zeroed them.
    fresh_from: Relaxed16,
}

// SAFETY: every field is an atomic integer.
unsafe impl Zeroable for Grain {}

impl Grain {
    pub(super) fn reset(&self) {
        self.taken.set(0);
        self.fresh_from.set(0);
    }

    /// It has pages, and nothing in them.
    pub(super) fn is_idle(&self) -> bool {
        self.taken.get() == 0 && self.fresh_from.get() != 0
    }

    /// Notes that it has pages. Returns whether that makes it newly idle.
    pub(super) fn note_resident(&self) -> bool {
        let was_idle = self.is_idle();
        self.fresh_from.set(self.fresh_from.get().max(1));
        self.is_idle() && !was_idle
    }

    pub(super) fn note_purged(&self) {
        self.fresh_from.set(0);
    }
}

/// The parts of an extent, in units, that may not be zero.
#[derive(Default)]
pub(crate) struct Dirty {
    runs: [Range<usize>; 8],
    count: usize,
}

impl Dirty {
    /// Runs come in rising order. When there are too many, the last one takes in the rest.
    pub(super) fn note(&mut self, run: Range<usize>) {
        let full = self.count == self.runs.len();
        match self.runs.get_mut(self.count.wrapping_sub(1)) {
            _ if run.is_empty() => {}
            Some(last) if full || last.end == run.start => last.end = run.end,
            _ => {
                self.runs[self.count % 8] = run;
                self.count += 1;
            }
        }
    }

    pub(super) fn runs(self) -> impl Iterator<Item = Range<usize>> {
        self.runs.into_iter().take(self.count)
    }
}

/// Calls `each` with every grain that `units` touches, its first unit, and the part of `units` in it.
#[inline(always)]
fn for_each(grains: &Table<Grain>, units: Range<usize>, mut each: impl FnMut(&Grain, usize, Range<usize>)) {
    let mut start = units.start;
    while start < units.end {
        let first = start / UNITS_PER_GRAIN * UNITS_PER_GRAIN;
        let end = units.end.min(first + UNITS_PER_GRAIN);
        each(&grains[start / UNITS_PER_GRAIN], first, start..end);
        start = end;
    }
}

/// Notes that `units` are taken. Returns how many of their grains were idle, and how many had no pages.
#[inline(always)]
pub(super) fn occupy(
    grains: &Table<Grain>,
    units: Range<usize>,
    dirty: Option<&mut Dirty>,
) -> (usize, usize) {
    if let Some(dirty) = dirty {
        for_each(grains, units.clone(), |grain, first, part| {
            dirty.note(part.start..part.end.min(first + usize::from(grain.fresh_from.get())));
        });
    }
    let (mut empty, mut fresh) = (0, 0);
    for_each(grains, units, |grain, first, part| {
        let (taken, fresh_from) = (grain.taken.get(), grain.fresh_from.get());
        empty += usize::from(taken == 0);
        fresh += usize::from(fresh_from == 0);
        grain.taken.set(taken + (part.end - part.start) as u16);
        grain.fresh_from.set(fresh_from.max((part.end - first) as u16));
    });
    (empty - fresh, fresh)
}

/// Notes that `units` are free, and returns how many grains fell idle.
#[inline(always)]
pub(super) fn vacate(grains: &Table<Grain>, units: Range<usize>) -> usize {
    let mut idled = 0;
    for_each(grains, units, |grain, _, part| {
        grain.taken.set(grain.taken.get() - (part.end - part.start) as u16);
        idled += usize::from(grain.is_idle());
    });
    idled
}
