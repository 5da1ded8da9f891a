//! What a zone does for registrations: cutting them to size, and keeping their pages in place.

use std::ops::Range;

use super::drain::SLACK_GRAINS;
use super::grain::{ALL_FRESH, Flag};
use super::{Grain, State, Want, Zone, grains_of};
use crate::os::Relaxed32;
use crate::os::fork::{Phase, Process};
use crate::pool::class::{UNIT, UNITS_PER_GRAIN};
use crate::settings::Pages;
use crate::space::GRAIN;

/// Keeps grains' pages where they are. Every registration of heap memory holds one. Dropping it takes the
/// zone's lock.
pub(crate) struct Pin {
    zone: &'static Zone,
    grains: Range<usize>,
    /// It is for a registration that serves every block in it, so it has a fence at each end.
    is_fenced: bool,
    /// Peers can reach the grains. See [`State::count_as_remote`].
    pub(super) is_remote: bool,
    process: Process,
}

/// Free memory that is being registered for blocks to come. Meanwhile it is not unmapped, and no
/// registration of it counts as empty. Dropping it takes the zone's lock.
pub(crate) struct Claim {
    pin: Pin,
    pub(crate) range: Range<usize>,
}

/// Adds to a count that only the holder of the zone's lock writes.
fn adjust(count: &Relaxed32, change: i32) {
    debug_assert!(count.get().checked_add_signed(change).is_some());
    count.set(count.get().wrapping_add_signed(change));
}

impl Grain {
    pub(super) fn joins_or_begins_a_registration(&self) -> bool {
        self.joins.get() != 0 || self.fences.get() != 0 && self.pins.get() != 0
    }
}

impl State {
    /// The grains of the block that `range` is in. `None` if the range runs past the end of anything that a
    /// registration could cover. A range over several blocks gets the grains of them all.
    pub(crate) fn block_grains(&self, range: &Range<usize>) -> Option<Range<usize>> {
        let touched = self.tables.space.grains_of(range);
        for number in touched.clone() {
            let grain = self.own(number)?;
            if number > touched.start && grain.fences.get() != 0 && grain.straddler().is_none() {
                return None;
            }
        }
        let straddler_at = |address: usize| {
            let unit = self.tables.unit(address);
            let around = [0, 1].map(|step| self.own(unit / UNITS_PER_GRAIN + step)?.straddler());
            around.into_iter().flatten().find(|extent| extent.contains(&unit))
        };
        let start = straddler_at(range.start).map_or(touched.start, |extent| grains_of(&extent).start);
        let end = straddler_at(range.end - 1).map_or(touched.end, |extent| grains_of(&extent).end);
        Some(self.whole_pages(start..end))
    }

    /// Rounds a run of grains out to whole hugetlb pages, since a device may refuse part of one.
    pub(crate) fn whole_pages(&self, grains: Range<usize>) -> Range<usize> {
        let step = self.grains_per_page();
        grains.start / step * step..grains.end.next_multiple_of(step)
    }

    fn grains_per_page(&self) -> usize {
        self.policy.source.pages.hugetlb_size().map_or(1, |page| page / GRAIN)
    }

    /// Whether a grain's start is *clean*: no block straddles it.
    fn is_clean(&self, number: usize) -> bool {
        self.own(number).is_none_or(|grain| grain.straddler().is_none())
    }

    /// Widens a block's grains over their neighbours, to at most `most` in all and within `bounds`, so that
    /// those need no registration of their own. Each end moves to where no block straddles, if it can.
    pub(crate) fn widen(&self, own: &Range<usize>, most: usize, bounds: &Range<usize>) -> Range<usize> {
        if self.grains_per_page() > 1 {
            return own.clone();
        }
        let (is_open, is_permanent) = (self.grain(own.start).is_open(), self.permanent.contains(&own.start));
        let may_join = |number: usize| {
            let is_wanted = |grain: &Grain| {
                // Around a block that is draining, nothing new is to come.
                let has_use = is_open || grain.taken.get() != 0 || grain.claims.get() != 0;
                has_use && !grain.has(Flag::Dropping) && !self.is_barred(number)
            };
            bounds.contains(&number)
                && self.permanent.contains(&number) == is_permanent
                && self.own(number).is_some_and(is_wanted)
                && !self.awaits_first_touch(number)
        };
        // Ending where other devices' registrations do lets them all go at once.
        let is_clean_fence = |number: usize| self.grain(number).fences.get() != 0 && self.is_clean(number);
        let lower_ends = |room: usize| {
            let reach = (own.start.saturating_sub(room)..own.start).rev();
            reach
                .take_while(move |&it| may_join(it) && !is_clean_fence(it + 1))
                .filter(|&it| self.is_clean(it))
        };

        let room = most.saturating_sub(own.len());
        let start =
            if self.is_clean(own.start) { None } else { lower_ends(room).next() }.unwrap_or(own.start);
        let reach =
            (own.end..(start + most).max(own.end)).take_while(|&it| may_join(it) && !is_clean_fence(it));
        let ends = reach.map(|number| number + 1);
        // The permanent grains are packed, and may have no clean place. A registration that stopped short
        // there would overlap the next at every grain.
        let farthest = ends.clone().last().filter(|_| is_permanent && !self.is_clean(own.end));
        let end = ends.filter(|&end| self.is_clean(end)).last().or(farthest).unwrap_or(own.end);
        lower_ends(most.saturating_sub(end - own.start)).last().unwrap_or(start)..end
    }

    /// Those of a registration's grains in which it covers every block whole, but perhaps the one at `except`.
    pub(crate) fn covered_whole(&self, grains: &Range<usize>, except: Option<usize>) -> Range<usize> {
        let matters = |extent: &Range<usize>| except.is_none_or(|it| !extent.contains(&self.tables.unit(it)));
        let straddler = |number| self.own(number)?.straddler().filter(matters).map(|it| grains_of(&it));
        let start = straddler(grains.start).map_or(grains.start, |straddler| straddler.end);
        start..straddler(grains.end).map_or(grains.end, |straddler| straddler.start).max(start)
    }

    /// The bytes to register for these grains.
    pub(crate) fn addresses(&self, grains: Range<usize>) -> Range<usize> {
        let range = self.tables.space.addresses(grains);
        range.start..range.end - (GRAIN - self.policy.usable)
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Keeps these grains' pages in place. `None` while the pages of one of them are being dropped, which soon ends.
    pub(crate) fn pin(&mut self, grains: Range<usize>, is_fenced: bool, process: Process) -> Option<Pin> {
        if grains.clone().any(|number| self.grain(number).has(Flag::Dropping)) {
            return None;
        }
        self.count_pin(&grains, is_fenced, 1);
        if is_fenced && grains.clone().any(|number| self.grain(number).is_open()) {
            self.open(grains.start);
        }
        Some(Pin { zone: self.zone(), grains, is_fenced, is_remote: false, process })
    }

    /// Adds a pin to the counts of its grains, or with a `change` of -1 takes it off.
    fn count_pin(&mut self, grains: &Range<usize>, is_fenced: bool, change: i32) {
        for number in grains.clone() {
            let grain = self.grain(number);
            self.edit(grain, |grain| {
                adjust(&grain.pins, change);
                if is_fenced {
                    // Most registrations fault the pages in.
                    grain.fresh_from.set(grain.fresh_from.get().max(ALL_FRESH));
                }
            });
            if is_fenced && number > grains.start {
                adjust(&grain.joins, change);
            }
        }
        if is_fenced {
            self.fence(grains, change);
            self.registrations = self.registrations.wrapping_add_signed(change as isize);
        }
    }

    /// Adds or removes a fence at each end. The grain after the last may be another zone's, which is why
    /// the count is changed atomically.
    pub(super) fn fence(&self, grains: &Range<usize>, change: i32) {
        for grain in [grains.start, grains.end].into_iter().filter_map(|it| self.tables.grains.get(it)) {
            grain.fences.add_atomically(change as u32);
        }
    }

    /// Since when these pinned grains have held nothing, if they hold nothing and nothing waits for them.
    pub(crate) fn empty_since(&self, grains: &Range<usize>) -> Option<u64> {
        let mut since = 0;
        for grain in grains.clone().map(|number| self.grain(number)) {
            if grain.taken.get() != 0 || grain.claims.get() != 0 {
                return None;
            }
            since = since.max(grain.emptied_at.get());
        }
        Some(since)
    }

    /// Whether `reserve` registered these grains, and no block has used them yet.
    pub(crate) fn is_awaited(&self, grains: &Range<usize>) -> bool {
        self.is_reserved(grains) && self.reservation.as_ref().is_some_and(|it| !it.is_used)
    }

    /// Keeps new blocks out of the grains of an empty registration that is about to end. If the device fails
    /// to let go, it may still reach them, and that is for good. Returns whether another library must be told,
    /// because it has their key.
    pub(crate) fn begin_withdrawal(&mut self, grains: &Range<usize>) -> bool {
        for grain in grains.clone().map(|number| self.grain(number)) {
            grain.set(Flag::Ready, false);
            adjust(&grain.withdrawals, 1);
        }
        if self.is_reserved(grains) {
            self.reservation = None;
        }
        self.tables.space.expire(grains.clone())
    }

    /// Finds the place where an extent would go, and keeps it while it is registered.
    pub(crate) fn claim(&mut self, want: &Want, process: Process) -> Option<Claim> {
        self.drain.note_request(want.fit);
        let extent = self.find(want)?.extent;
        let pin = self.pin(grains_of(&extent), false, process)?;
        for number in pin.grains.clone() {
            adjust(&self.grain(number).claims, 1);
            self.grain(number).set(Flag::ForLargeBlock, pin.grains.len() > SLACK_GRAINS);
            self.open_if_closed(number);
        }
        Some(Claim { pin, range: self.tables.addresses(extent.start..extent.start + want.fit.units) })
    }

    fn open_if_closed(&mut self, number: usize) {
        if !self.grain(number).is_open() {
            self.open(number);
        }
    }

    /// Lets arenas take from those of these grains that are this zone's.
    pub(crate) fn set_ready(&mut self, grains: Range<usize>) {
        grains.filter_map(|number| self.own(number)).for_each(|grain| grain.set(Flag::Ready, true));
    }

    /// The first grain from `from` on that arenas may take from.
    pub(crate) fn next_ready(&self, from: usize) -> Option<usize> {
        (from.max(self.bounds.start)..self.bounds.end)
            .find(|&number| self.own(number).is_some_and(|grain| grain.has(Flag::Ready)))
    }

    /// The first grain from `from` on that has blocks in it.
    pub(crate) fn next_used(&self, from: usize) -> Option<usize> {
        (from.max(self.bounds.start)..self.bounds.end)
            .find(|&number| self.own(number).is_some_and(|grain| grain.taken.get() != 0))
    }

    /// A range that begins a grain and ends with the block that straddles its end, if one does.
    pub(crate) fn blocks_of(&self, number: usize) -> Range<usize> {
        let first = self.own(number).and_then(Grain::straddler).map_or(0, |it| it.end);
        let first = first.clamp(number * UNITS_PER_GRAIN, (number + 1) * UNITS_PER_GRAIN - 1);
        let range = self.addresses(number..number + 1);
        self.tables.address(first).min(range.end - UNIT)..range.end
    }

    /// In a forked child, forgets the parent's pins.
    pub(super) fn around_fork(&mut self, phase: Phase) {
        if phase.is_child() {
            self.forget_pins();
        }
    }

    /// Clears every count of pins in a forked child, whose pages are copies that no device has pinned.
    fn forget_pins(&mut self) {
        self.remote.pins = 0;
        self.registrations = 0;
        for number in self.bounds.clone() {
            if let Some(grain) = self.own(number) {
                self.edit(grain, |grain| grain.pins.set(0));
                grain.joins.set(0);
                grain.claims.set(0);
                grain.withdrawals.set(0);
                grain.set(Flag::Dropping, false);
                grain.set(Flag::ForLargeBlock, false);
            }
        }
        if !self.permanent.is_empty() {
            self.fence(&self.permanent, 1);
        }
        self.zone().call_upkeep();
    }
}

impl Pin {
    pub(crate) fn zone(&self) -> &'static Zone {
        self.zone
    }

    /// Lets blocks into the grains again, once the device has let go. See [`State::begin_withdrawal`].
    pub(crate) fn end_withdrawal(self) {
        if self.process.is_current() {
            let state = self.zone.lock();
            for number in self.grains.clone() {
                adjust(&state.grain(number).withdrawals, -1);
            }
        }
    }

    /// Asks for huge pages, if the zone has held them back. Call it with no lock held.
    pub(crate) fn promote(&self) {
        self.zone.promote(self.grains.clone());
    }

    /// The pages that the grains really got.
    pub(crate) fn pages(&self) -> impl Iterator<Item = Pages> {
        self.grains.clone().map(|number| self.zone.tables.grain(number).pages())
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if self.process.is_current() {
            let mut state = self.zone.lock();
            state.count_pin(&self.grains, self.is_fenced, -1);
            state.remote.pins -= usize::from(self.is_remote);
            // Its idle pages may go now.
            self.zone.call_upkeep();
        }
    }
}

impl Claim {
    pub(crate) fn pin(&self) -> &Pin {
        &self.pin
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.pin.process.is_current() {
            let state = self.pin.zone.lock();
            let now = crate::os::clock::millis();
            for grain in self.pin.grains.clone().map(|number| state.grain(number)) {
                adjust(&grain.claims, -1);
                grain.set(Flag::ForLargeBlock, false);
                grain.emptied_at.set(now);
            }
        }
    }
}
