//! Choosing where an extent goes.
//!
//! The permanent grains come first, then the open ones, and last the lowest of those that are draining. That
//! packs the blocks that live together, so that the rest of the zone can empty.
//!
//! A registration can end only where no block straddles, so there should be such a place every few
//! grains. A *tidy* extent therefore crosses no multiple of its window, which is about eight times its
//! size and at most 16 MiB. One that is too large for that has whole grains to itself. Nothing relies on
//! this: where memory is registered already, or short, extents are packed as they come.

use std::ops::Range;

use super::free::Set;
use super::policy::{SlabGrains, User};
use super::state::{Reservation, State};
use crate::pool::class::{Fit, UNIT, UNITS_PER_GRAIN, grains_of, units_of};
use crate::pool::grain::Flag;
use crate::pool::lists::Walk;
use crate::pool::want::{Kind, Want};

/// After this many places that are long enough but will not do, longer ones are tried. All are, before the
/// zone is called full.
const NEAR_MISSES: usize = 4;

/// How many extents are tried for an open grain, once there is a place in one that is draining.
const TRIES_FOR_OPEN: usize = 4;

const EVERYWHERE: Range<usize> = 0..usize::MAX;

/// An extent that could be taken, and the free extent that it is part of.
pub(super) struct Place {
    pub(super) set: Set,
    pub(super) free: Range<usize>,
    pub(super) extent: Range<usize>,
    /// It is a slab at the start of a free grain, which would be kept for slabs.
    pub(super) begins_slab_grain: bool,
}

impl Place {
    fn new(set: Set, free: Range<usize>, extent: Range<usize>) -> Self {
        Self { set, free, extent, begins_slab_grain: false }
    }

    fn grain(&self) -> usize {
        self.extent.start / UNITS_PER_GRAIN
    }
}

impl State {
    /// Whether [`take`](Self::take) would succeed.
    pub(crate) fn has_room_for(&mut self, want: &Want) -> bool {
        self.find(want).is_some()
    }

    /// Finds the place for an extent, without taking it. Slabs and large blocks share a grain only if they must.
    pub(super) fn find(&mut self, want: &Want) -> Option<Place> {
        // Alignment is reckoned on offsets, which holds for addresses only up to the heap's own.
        if want.fit.align_bytes() > self.tables.space.size() {
            return None;
        }
        let (place, other_set) = match want.kind {
            Kind::Slab { .. } if self.policy.slabs == SlabGrains::Apart => {
                (self.find_for_slab(want), Set::General)
            }
            _ => (self.find_in(Set::General, want), Set::ForSlabs),
        };
        if place.is_some() || want.is_tidy() { place } else { self.find_in(other_set, want) }
    }

    /// Finds a place among other slabs, or at the start of a free grain if that comes first in the usual order.
    fn find_for_slab(&mut self, want: &Want) -> Option<Place> {
        let among_slabs = self.find_in(Set::ForSlabs, want);
        let mut whole = Want { fit: Fit::WHOLE_GRAIN, ..*want };
        match &among_slabs {
            Some(place) if self.permanent.contains(&place.grain()) => return among_slabs,
            Some(place) if self.grain(place.grain()).is_open() => whole.permanent = true,
            Some(place) => whole.opens_below = place.extent.start,
            None => {}
        }
        let begin = |place: Place| {
            let extent = place.extent.start..place.extent.start + want.fit.units;
            Place { extent, begins_slab_grain: true, ..place }
        };
        self.find_in(Set::General, &whole).map(begin).or(among_slabs)
    }

    fn find_in(&mut self, set: Set, want: &Want) -> Option<Place> {
        if let Some(reservation) = self.reservation.as_ref().filter(|it| it.is_preferred && !want.permanent)
            && let Some(place) = self.search_tree(set, want, units_of(&reservation.grains), NEAR_MISSES)
        {
            return Some(place);
        }
        // A very large block would need a registration to itself, beside the one that it passed over.
        if want.fit.window().is_none()
            && self.registrations != 0
            && !want.permanent
            && !want.ready
            && let Some(place) = self.search(set, &Want { registered: true, ..*want }, NEAR_MISSES)
        {
            return Some(place);
        }
        let place = self.search(set, want, NEAR_MISSES);
        // Only a request that would otherwise have the zone grow, or fail, is worth a look at every extent.
        let is_preference = want.room != 0 || want.permanent || want.opens_below != usize::MAX;
        let is_last_try = !want.is_tidy() || set == Set::General && !is_preference;
        if place.is_none() && is_last_try { self.search(set, want, usize::MAX) } else { place }
    }

    /// Searches the permanent grains, and then the others.
    fn search(&mut self, set: Set, want: &Want, near_misses: usize) -> Option<Place> {
        let place = self.search_lists(set, want, true, near_misses);
        let place = place.or_else(|| self.search_tree(set, want, units_of(&self.permanent), near_misses));
        if place.is_some() || want.permanent {
            return place;
        }
        self.search_lists(set, want, false, near_misses)
            .or_else(|| self.search_tree(set, want, EVERYWHERE, near_misses))
    }

    /// Searches the listed extents for a good fit in an open grain. Those that it finds draining are parked.
    fn search_lists(
        &mut self,
        set: Set,
        want: &Want,
        is_permanent: bool,
        near_misses: usize,
    ) -> Option<Place> {
        let len = want.fit.units + want.room;
        let mut walk = Walk::new(len, near_misses);
        while let Some(free) = walk.next(self.free[set as usize].lists(is_permanent), self.tables) {
            let is_open = |unit: usize| self.grain(unit / UNITS_PER_GRAIN).is_open();
            if !is_open(free.start) {
                self.free[set as usize].park(free);
            } else if free.len() >= len
                && let Some(extent) = self.place_in(want, free.clone())
            {
                if is_open(extent.start) && is_open(extent.end - 1) {
                    return Some(Place::new(set, free, extent));
                }
                self.free[set as usize].park(free);
            }
        }
        None
    }

    /// Searches the tree for the lowest place, or one in an open grain if that comes soon after.
    fn search_tree(
        &self,
        set: Set,
        want: &Want,
        within: Range<usize>,
        mut near_misses: usize,
    ) -> Option<Place> {
        let (tree, mut from, mut len) =
            (&self.free[set as usize].tree, within.start, want.fit.units + want.room);
        // The lowest place in a grain that is draining, and how many more are tried for an open one.
        let (mut draining, mut tries) = (None, TRIES_FOR_OPEN);
        while let Some(free) = tree.first_after(from, len).filter(|free| free.start < within.end) {
            let part = free.start.max(from)..free.end.min(within.end);
            from = free.end;
            let mut is_hopeless = false;
            match self.place_in(want, part) {
                Some(extent) if self.is_open_to(want, &extent) => return Some(Place::new(set, free, extent)),
                Some(extent) if draining.is_none() && extent.start < want.opens_below => {
                    draining = Some(Place::new(set, free, extent));
                    continue;
                }
                Some(_) => is_hopeless = true,
                None => {}
            }
            if draining.is_some() || is_hopeless {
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

    /// Whether an extent begins in an open grain, and also ends in one if it may open none.
    fn is_open_to(&self, want: &Want, extent: &Range<usize>) -> bool {
        let is_open = |unit: usize| self.grain(unit / UNITS_PER_GRAIN).is_open();
        is_open(extent.start) && (want.opens_below != 0 || is_open(extent.end - 1))
    }

    /// The lowest extent in `free` that will do.
    fn place_in(&self, want: &Want, free: Range<usize>) -> Option<Range<usize>> {
        let mut start = free.start;
        let (first, stride) =
            self.policy.stable.map_or((0, 1), |it| (units_of(&self.permanent).start, it.stride));
        loop {
            start = first + (start.next_multiple_of(want.fit.align) - first).next_multiple_of(stride);
            if start + want.fit.units > free.end {
                return None;
            }
            let extent = self.lay_out(want, start);
            if extent.end > free.end.min(self.end()) {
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

    /// The unit after the last that may be used. A file may end inside a grain.
    pub(super) fn end(&self) -> usize {
        self.policy.file.map_or(usize::MAX, |file| self.tables.unit(file.end))
    }

    /// The first extent from `start` on that is as tidy as it needs to be.
    fn lay_out(&self, want: &Want, start: usize) -> Range<usize> {
        let (units, grain) = (want.fit.units, self.grain(start / UNITS_PER_GRAIN));
        if !want.is_tidy() || grain.has(Flag::Permanent) {
            return start..start + units;
        }
        let is_apart = units >= UNITS_PER_GRAIN / 2 && self.policy.is_cramped && self.registrations != 0;
        let is_registered = grain.joins.get() != 0 || grain.edge.is_fenced() && grain.pins.get() != 0;
        if !is_apart && is_registered {
            return start..start + units;
        }
        match want.fit.window().filter(|_| !is_apart) {
            Some(window) if start % window + units <= window => start..start + units,
            Some(window) => start.next_multiple_of(window)..start.next_multiple_of(window) + units,
            None => {
                let start = start.next_multiple_of(UNITS_PER_GRAIN);
                start..start + units.next_multiple_of(UNITS_PER_GRAIN)
            }
        }
    }

    /// Whether a grain is kept for the first slab of each class. A program's few long-lived odds and ends would
    /// otherwise land wherever a burst had got to, and keep that memory pinned.
    pub(super) fn is_set_aside(&self, number: usize) -> bool {
        let is_plentiful = self.permanent.len() >= 16 && !self.policy.registers_whole;
        self.policy.user == User::Home && is_plentiful && number == self.permanent.end - 1
    }

    /// If the extent may not be where it is, the next grain that it could begin on.
    fn obstacle(&self, want: &Want, extent: &Range<usize>) -> Option<usize> {
        let grains = grains_of(extent);
        if self.policy.usable < UNITS_PER_GRAIN * UNIT
            && extent.end > grains.start * UNITS_PER_GRAIN + self.policy.usable / UNIT
        {
            return Some(grains.start + 1);
        }
        // A block that has much of the first region should not be sent elsewhere for this.
        let may_have_any =
            matches!(want.kind, Kind::Slab { is_first: true, .. }) || want.fit.window().is_none();
        for number in grains.clone() {
            let grain = self.grain(number);
            if number > grains.start && grain.edge.is_fenced() {
                return Some(number);
            }
            let is_unready =
                want.ready && !grain.has(Flag::Ready) || want.registered && grain.pins.get() == 0;
            let is_spoken_for = grain.has(Flag::ForLargeBlock) || !may_have_any && self.is_set_aside(number);
            let bars_slabs = want.kind != Kind::Large && grain.slab_bars.get() != 0;
            if is_unready || want.is_tidy() && is_spoken_for || bars_slabs || self.is_barred(number) {
                return Some(number + 1);
            }
        }
        if want.is_tidy() && !self.grain(grains.start).is_open() {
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
            self.set_reservation(Some(Reservation { grains, is_used: false, is_preferred, goal }));
        }
    }
}
