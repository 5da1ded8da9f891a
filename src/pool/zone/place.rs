//! Choosing where an extent goes: the lowest place that will do, in an open grain if one is at hand.
//!
//! Taking the lowest packs the blocks that live together, so that the rest of the zone can drain.
//!
//! A registration can end only where no block straddles, so there should be such a place every few
//! grains. A *tidy* extent therefore crosses no multiple of its window, which is about eight times its
//! size and at most 16 MiB. One that is too large for that has whole grains to itself. Nothing relies on
//! this: where memory is registered already, or short, extents are packed as they come.

use std::ops::Range;

use super::grain::Flag;
use super::{Dirty, State, grains_of, units_of};
use crate::pool::class::{Fit, UNIT, UNITS_PER_GRAIN};

/// After this many places that are long enough but will not do, only much longer ones are tried. All are,
/// before the zone is called full.
const NEAR_MISSES: usize = 8;

/// What an extent must be like, and where it may be.
#[derive(Clone, Copy)]
pub(crate) struct Want {
    pub(crate) fit: Fit,
    /// Follow the rules that let memory be cut apart and drained. Without this, any free units will do.
    pub(crate) tidy: bool,
    /// Only where every device that should has registered it.
    pub(crate) ready: bool,
    /// Only in the permanent grains.
    pub(crate) permanent: bool,
    /// Only at the front of a free extent that is this many times as long.
    pub(crate) room: usize,
    /// It is the first slab of its class.
    pub(crate) is_rare: bool,
    /// A grain that is draining is opened only if it lies below this unit.
    pub(crate) opens_below: usize,
}

impl Want {
    pub(crate) fn new(fit: Fit, tidy: bool) -> Self {
        Self { fit, tidy, ready: false, permanent: false, room: 1, is_rare: false, opens_below: usize::MAX }
    }
}

/// Memory that the user has had registered for blocks to come. It does not drain.
pub(super) struct Reservation {
    pub(super) grains: Range<usize>,
    /// Until its first use, it stays however long it is empty.
    pub(super) is_used: bool,
    /// There is unregistered memory below it, which would otherwise be used first.
    is_preferred: bool,
    /// It has served its purpose when the zone has this much taken.
    pub(super) goal: usize,
}

pub(super) struct Place {
    free: Range<usize>,
    pub(super) extent: Range<usize>,
}

impl State {
    /// Returns the extent, which may be longer than was asked for.
    #[inline]
    pub(in crate::pool) fn take(&mut self, want: &Want, dirty: Option<&mut Dirty>) -> Option<Range<usize>> {
        self.drain.note_request(want.fit);
        let Place { free, extent } = self.find(want)?;
        if let Some(reservation) = &mut self.reservation {
            reservation.is_used |= reservation.grains.contains(&(extent.start / UNITS_PER_GRAIN));
        }
        self.occupy(free, extent.start, extent.clone(), dirty);
        Some(extent)
    }

    /// Whether [`take`](Self::take) would succeed.
    pub(crate) fn has_room_for(&self, want: &Want) -> bool {
        self.find(want).is_some()
    }

    #[inline]
    pub(super) fn find(&self, want: &Want) -> Option<Place> {
        // Alignment is reckoned on offsets, which holds for addresses only up to the heap's own.
        if want.fit.align_bytes() > self.tables.space.size() {
            return None;
        }
        if want.permanent {
            return self.search(want, units_of(&self.permanent), usize::MAX);
        }
        if let Some(reservation) = self.reservation.as_ref().filter(|it| it.is_preferred)
            && let Some(place) = self.search(want, units_of(&reservation.grains), NEAR_MISSES)
        {
            return Some(place);
        }
        self.search(want, 0..usize::MAX, NEAR_MISSES).or_else(|| self.search(want, 0..usize::MAX, usize::MAX))
    }

    #[inline]
    fn search(&self, want: &Want, within: Range<usize>, mut near_misses: usize) -> Option<Place> {
        let (mut from, mut len) = (within.start, want.fit.units.checked_mul(want.room)?);
        // The lowest place in a grain that is draining, and how many more are tried for an open one.
        let (mut draining, mut tries) = (None, NEAR_MISSES);
        while let Some(free) = self.free.first_after(from, len).filter(|free| free.start < within.end) {
            let part = free.start.max(from)..free.end.min(within.end);
            from = free.end;
            match self.place_in(want, part) {
                Some(extent) if self.grain(extent.start / UNITS_PER_GRAIN).is_open() => {
                    return Some(Place { free, extent });
                }
                Some(extent) if draining.is_none() && extent.start < want.opens_below => {
                    draining = Some(Place { free, extent });
                    continue;
                }
                _ => {}
            }
            if draining.is_some() {
                tries -= 1;
                if tries == 0 {
                    break;
                }
            } else if near_misses == 0 {
                len = len.max(2 * want.fit.units + want.fit.align);
            } else {
                near_misses -= 1;
            }
        }
        draining
    }

    /// The lowest extent in `free` that will do.
    #[inline]
    fn place_in(&self, want: &Want, free: Range<usize>) -> Option<Range<usize>> {
        let mut start = free.start;
        loop {
            start = (start + want.fit.align - 1) & !(want.fit.align - 1);
            if start + want.fit.units > free.end {
                return None;
            }
            let extent = self.lay_out(want, start);
            if extent.end > free.end {
                return None;
            }
            if extent.start != start {
                start = extent.start;
                continue;
            }
            match self.obstacle(want, &extent) {
                Some(grain) => start = grain * UNITS_PER_GRAIN,
                None => return Some(extent),
            }
        }
    }

    /// The first extent from `start` on that is as tidy as it needs to be.
    #[inline]
    fn lay_out(&self, want: &Want, start: usize) -> Range<usize> {
        let (units, number) = (want.fit.units, start / UNITS_PER_GRAIN);
        if !want.tidy
            || self.permanent.contains(&number)
            || self.grain(number).joins_or_begins_a_registration()
        {
            return start..start + units;
        }
        match want.fit.window() {
            Some(window) if (start & (window - 1)) + units <= window => start..start + units,
            Some(window) => start.next_multiple_of(window)..start.next_multiple_of(window) + units,
            None => {
                let start = start.next_multiple_of(UNITS_PER_GRAIN);
                start..start + units.next_multiple_of(UNITS_PER_GRAIN)
            }
        }
    }

    /// If the extent may not be where it is, the next grain that it could begin on.
    #[inline]
    fn obstacle(&self, want: &Want, extent: &Range<usize>) -> Option<usize> {
        let grains = grains_of(extent);
        if self.profile.usable < UNITS_PER_GRAIN * UNIT
            && extent.end > grains.start * UNITS_PER_GRAIN + self.profile.usable / UNIT
        {
            return Some(grains.start + 1);
        }
        if want.tidy && !want.is_rare && self.profile.sets_aside && grains.contains(&(self.permanent.end - 1))
        {
            // A block that has much of the first region should not be sent elsewhere for this.
            if want.fit.window().is_some() {
                return Some(self.permanent.end);
            }
        }
        for number in grains.clone() {
            let grain = self.grain(number);
            if number > grains.start && grain.fences.get() != 0 {
                return Some(number);
            }
            let is_unready = want.ready && !grain.has(Flag::Ready);
            if is_unready || want.tidy && grain.has(Flag::Spoken) || self.is_barred(number) {
                return Some(number + 1);
            }
        }
        if want.tidy && !self.grain(grains.start).is_open() {
            let joined = self.joined_to(grains.start);
            if !self.is_worth_opening(&joined, want.fit) {
                return Some(joined.end);
            }
        }
        None
    }

    /// Keeps grains for the next `bytes` of blocks, in place of any that were kept before.
    pub(crate) fn reserve(&mut self, grains: Range<usize>, bytes: usize, is_preferred: bool) {
        if !self.permanent.contains(&grains.start) {
            grains.clone().for_each(|number| self.open(number));
            let goal = self.taken + bytes / UNIT / 4 * 3;
            self.reservation = Some(Reservation { grains, is_used: false, is_preferred, goal });
        }
    }
}
