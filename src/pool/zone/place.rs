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

use super::free::{Walk, listed_below};
use super::grain::Flag;
use super::{Dirty, State, grains_of, units_of};
use crate::pool::class::{Fit, UNIT, UNITS_PER_GRAIN};

/// After this many places that are long enough but will not do, longer ones are tried. All are, before the
/// zone is called full.
const NEAR_MISSES: usize = 4;

/// How many extents are tried for an open grain, once there is a place in one that is draining.
const TRIES_FOR_OPEN: usize = 4;

const EVERYWHERE: Range<usize> = 0..usize::MAX;

/// What an extent must be like, and where it may be.
#[derive(Clone, Copy)]
pub(crate) struct Want {
    pub(crate) fit: Fit,
    /// Follow the rules that let memory be cut apart and drained. Without this, any free units will do.
    pub(crate) tidy: bool,
    /// Only where every device that should has registered it.
    pub(crate) ready: bool,
    /// Only where some device has registered it.
    pub(crate) registered: bool,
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
        Self {
            fit,
            tidy,
            ready: false,
            registered: false,
            permanent: false,
            room: 1,
            is_rare: false,
            opens_below: usize::MAX,
        }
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

/// An extent that could be taken, and the free extent that it is part of.
pub(super) struct Place {
    free: Range<usize>,
    pub(super) extent: Range<usize>,
}

impl State {
    /// Takes an extent, which may be longer than was asked for. `dirty` gets the parts of it that may not be zero.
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
    pub(crate) fn has_room_for(&mut self, want: &Want) -> bool {
        self.find(want).is_some()
    }

    /// Finds the place for an extent, without taking it.
    #[inline]
    pub(super) fn find(&mut self, want: &Want) -> Option<Place> {
        // Alignment is reckoned on offsets, which holds for addresses only up to the heap's own.
        if want.fit.align_bytes() > self.tables.space.size() {
            return None;
        }
        if let Some(reservation) = self.reservation.as_ref().filter(|it| it.is_preferred && !want.permanent) {
            let within = units_of(&reservation.grains);
            self.free.park_long();
            if let Some(place) = self.search_tree(want, within, NEAR_MISSES) {
                return Some(place);
            }
        }
        // A very large block would need a registration to itself, beside the one that it passed over.
        if want.fit.window().is_none()
            && self.registrations != 0
            && !want.permanent
            && !want.ready
            && let Some(place) = self.search(&Want { registered: true, ..*want }, NEAR_MISSES)
        {
            return Some(place);
        }
        self.search(want, NEAR_MISSES).or_else(|| self.search_everything(want))
    }

    #[cold]
    fn search_everything(&mut self, want: &Want) -> Option<Place> {
        self.search(want, usize::MAX)
    }

    /// Searches the permanent grains, and then the others.
    #[inline(always)]
    fn search(&mut self, want: &Want, near_misses: usize) -> Option<Place> {
        let mut place = self.search_lists(want, true, near_misses);
        if place.is_none() && self.free.permanent_in_tree != 0 {
            place = self.search_tree(want, units_of(&self.permanent), near_misses);
        }
        if place.is_some() || want.permanent {
            return place;
        }
        self.search_lists(want, false, near_misses)
            .or_else(|| self.search_tree(want, EVERYWHERE, near_misses))
    }

    /// Searches the listed extents for a good fit in an open grain. Those that it finds draining are parked.
    #[inline(always)]
    fn search_lists(&mut self, want: &Want, is_permanent: bool, near_misses: usize) -> Option<Place> {
        let len = want.fit.units.checked_mul(want.room).filter(|&len| len < listed_below(is_permanent))?;
        let mut walk = Walk::new(is_permanent, len, near_misses);
        while let Some(free) = walk.next(&self.free) {
            if !self.grain(free.start / UNITS_PER_GRAIN).is_open() {
                self.free.park(free);
            } else if free.len() >= len
                && let Some(extent) = self.place_in(want, free.clone())
            {
                let is_open = |unit: usize| self.grain(unit / UNITS_PER_GRAIN).is_open();
                if is_open(extent.start) && is_open(extent.end - 1) {
                    return Some(Place { free, extent });
                }
                self.free.park(free);
            }
        }
        None
    }

    /// Searches the tree for the lowest place, or one in an open grain if that comes soon after.
    fn search_tree(&self, want: &Want, within: Range<usize>, mut near_misses: usize) -> Option<Place> {
        let (mut from, mut len) = (within.start, want.fit.units.checked_mul(want.room)?);
        // The lowest place in a grain that is draining, and how many more are tried for an open one.
        let (mut draining, mut tries) = (None, TRIES_FOR_OPEN);
        while let Some(free) = self.free.tree.first_after(from, len).filter(|free| free.start < within.end) {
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
    #[inline(always)]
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
    #[inline(always)]
    fn lay_out(&self, want: &Want, start: usize) -> Range<usize> {
        let (units, number) = (want.fit.units, start / UNITS_PER_GRAIN);
        if !want.tidy || self.permanent.contains(&number) {
            return start..start + units;
        }
        let is_apart =
            units >= UNITS_PER_GRAIN / 2 && self.policy.keeps_large_apart && self.registrations != 0;
        if !is_apart && self.grain(number).joins_or_begins_a_registration() {
            return start..start + units;
        }
        match want.fit.window().filter(|_| !is_apart) {
            Some(window) if (start & (window - 1)) + units <= window => start..start + units,
            Some(window) => start.next_multiple_of(window)..start.next_multiple_of(window) + units,
            None => {
                let start = start.next_multiple_of(UNITS_PER_GRAIN);
                start..start + units.next_multiple_of(UNITS_PER_GRAIN)
            }
        }
    }

    /// If the extent may not be where it is, the next grain that it could begin on.
    #[inline(always)]
    fn obstacle(&self, want: &Want, extent: &Range<usize>) -> Option<usize> {
        let grains = grains_of(extent);
        if self.policy.usable < UNITS_PER_GRAIN * UNIT
            && extent.end > grains.start * UNITS_PER_GRAIN + self.policy.usable / UNIT
        {
            return Some(grains.start + 1);
        }
        if want.tidy && !want.is_rare && self.policy.sets_aside && grains.contains(&(self.permanent.end - 1))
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
            let is_unready =
                want.ready && !grain.has(Flag::Ready) || want.registered && grain.pins.get() == 0;
            if is_unready || want.tidy && grain.has(Flag::ForLargeBlock) || self.is_barred(number) {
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
