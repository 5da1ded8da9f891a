//! Taking extents from a zone, and giving them back.
//!
//! A zone counts the units that are taken from each grain, and does not care how they are divided. So a shard may cut
//! and merge what it has been lent, and give back any run of it.

use std::ops::Range;

use super::free::Set;
use super::place::Place;
use super::policy::User;
use super::state::State;
use crate::os::clock;
use crate::pool::class::{Class, SMALL_SLAB, UNITS_PER_GRAIN, grains_of, units_of};
use crate::pool::grain::Flag;
use crate::pool::want::{Kind, Want};
use crate::space::GRAIN;

/// The part of an extent that is in one grain.
fn len_in(extent: &Range<usize>, number: usize) -> u16 {
    (extent.end.min((number + 1) * UNITS_PER_GRAIN) - extent.start.max(number * UNITS_PER_GRAIN)) as u16
}

impl State {
    /// Takes an extent, which may be longer than was asked for.
    pub(in crate::pool) fn take(&mut self, want: &Want) -> Option<Range<usize>> {
        let Place { mut set, mut free, extent, begins_slab_grain } = self.find(want)?;
        self.history.note_request(want.fit);
        let first = extent.start / UNITS_PER_GRAIN;
        if let Some(reservation) = &mut self.reservation {
            reservation.is_used |= reservation.grains.contains(&first);
        }
        if begins_slab_grain {
            let whole = units_of(&(first..first + 1));
            self.free[Set::General as usize].carve(free, whole.clone());
            self.free[Set::ForSlabs as usize].insert(whole.clone());
            self.grain(first).set(Flag::ForSlabs, true);
            self.choose_pages_for_slabs(first);
            (set, free) = (Set::ForSlabs, whole);
        }
        self.occupy(set, free, extent.clone());
        self.tables.edges_in(&extent).for_each(|edge| edge.straddle(&extent));
        self.count_slabs(&extent, want.kind, 1);
        Some(extent)
    }

    /// Takes up to `most` of the free units that follow a block which was just taken for `want`, for a shard to cut.
    pub(in crate::pool) fn lend(&mut self, start: usize, most: usize, want: &Want) -> Range<usize> {
        let free = self.free_after(start).filter(|_| most != 0 && self.policy.usable == GRAIN);
        let Some(free) = free else { return start..start };
        let may_lend = |&number: &usize| {
            let grain = self.grain(number);
            let is_draining = !grain.is_open() && (grain.taken.get() != 0 || grain.pins.get() != 0);
            let is_spoken_for = grain.has(Flag::ForLargeBlock) || self.is_set_aside(number);
            let is_unready =
                want.ready && !grain.has(Flag::Ready) || self.reservation.is_some() && grain.pins.get() == 0;
            !is_draining && !is_spoken_for && !is_unready && !self.is_barred(number)
        };
        let wanted = start..free.end.min(start + most).min(self.end());
        let last = grains_of(&wanted).take_while(may_lend).last();
        let lent = start..last.map_or(start, |last| wanted.end.min((last + 1) * UNITS_PER_GRAIN));
        if !lent.is_empty() {
            self.occupy(Set::General, free, lent.clone());
        }
        lent
    }

    /// Frees an extent that [`take`](Self::take) gave for this kind, or any run of what was lent or was a large block.
    pub(in crate::pool) fn give(&mut self, extent: Range<usize>, kind: Kind) {
        self.tables.edges_in(&extent).for_each(|edge| edge.clear());
        self.count_slabs(&extent, kind, -1);
        self.vacate(extent);
    }

    /// Makes a large block's extent `len` long where it is. Returns `false` if the units after it cannot be had.
    pub(in crate::pool) fn resize(&mut self, old: Range<usize>, len: usize) -> bool {
        let new = old.start..old.start + len;
        if new.end > old.end {
            let free = self.free_after(old.end).filter(|free| new.end <= free.end.min(self.end()));
            let is_among_slabs = self.grain(old.start / UNITS_PER_GRAIN).has(Flag::ForSlabs);
            let Some(free) = free.filter(|_| !is_among_slabs) else { return false };
            // A fence that it straddles already counts too: the registration there has given its key for the grains
            // that the block would now reach.
            let mut added = grains_of(&old).end..grains_of(&new).end;
            let is_fenced = !added.is_empty() && self.tables.edges_in(&new).any(|edge| edge.is_fenced());
            if is_fenced || added.any(|number| self.is_barred(number)) {
                return false;
            }
            self.occupy(Set::General, free, old.end..new.end);
        } else if new.end < old.end {
            self.tables.edges_in(&old).for_each(|edge| edge.clear());
            self.vacate(new.end..old.end);
        }
        self.tables.edges_in(&new).for_each(|edge| edge.straddle(&new));
        true
    }

    /// Sends the frees in a slab of the global allocator's to threads' stacks, or with no class, the slow way.
    pub(in crate::pool) fn map_class(&self, addresses: Range<usize>, class: Option<Class>) {
        debug_assert!(
            class.is_none() || self.policy.user != User::Home || !self.tables.is_draining(addresses.start)
        );
        addresses.step_by(SMALL_SLAB).for_each(|address| self.class_map.set(address, class));
    }

    /// Sends every free in the 64 KiB around a small block the slow way, for as long as its slab lasts.
    pub(crate) fn hide_from_stacks(&self, block: usize) {
        self.class_map.set(block, None);
    }

    /// Takes `part` out of the free extent `free`.
    fn occupy(&mut self, set: Set, free: Range<usize>, part: Range<usize>) {
        self.free[set as usize].carve(free, part.clone());
        self.taken += part.len();
        for number in grains_of(&part) {
            let grain = self.grain(number);
            debug_assert_eq!(grain.has(Flag::ForSlabs), set == Set::ForSlabs);
            if grain.taken.get() == 0 {
                grain.note_wanted(clock::millis);
                self.counts.used += 1;
                self.counts.idle -= usize::from(grain.is_idle());
            }
            grain.taken.set(grain.taken.get() + len_in(&part, number));
            if grain.is_open() {
                self.counts.in_open += usize::from(len_in(&part, number));
            } else {
                self.open(number);
            }
        }
        self.history.idle_left = self.history.idle_left.min(self.counts.idle);
        self.note_growth_in_use();
    }

    fn vacate(&mut self, part: Range<usize>) {
        self.taken -= part.len();
        let mut now = None;
        for number in grains_of(&part) {
            let grain = self.grain(number);
            grain.taken.set(grain.taken.get() - len_in(&part, number));
            if grain.is_open() {
                self.counts.in_open -= usize::from(len_in(&part, number));
            }
            if grain.taken.get() == 0 {
                grain.note_emptied(*now.get_or_insert_with(clock::millis));
                self.counts.used -= 1;
                self.counts.idle += usize::from(grain.is_idle());
                self.zone().ask_for_round();
            }
        }
        let first = part.start / UNITS_PER_GRAIN;
        if self.grain(first).has(Flag::ForSlabs) {
            debug_assert_eq!(grains_of(&part).len(), 1);
            self.free[Set::ForSlabs as usize].merge(part, |_| false);
            if self.grain(first).taken.get() == 0 {
                self.free[Set::ForSlabs as usize].remove(&units_of(&(first..first + 1)));
                self.grain(first).set(Flag::ForSlabs, false);
                self.add_free(units_of(&(first..first + 1)));
            }
        } else {
            self.add_free(part);
        }
        self.check_if_unsettled();
    }

    /// Counts an extent that may have small blocks in, or with a `change` of -1, out.
    fn count_slabs(&mut self, extent: &Range<usize>, kind: Kind, change: i16) {
        if kind == Kind::Large {
            return;
        }
        for slabs in grains_of(extent).map(|number| &self.grain(number).slabs) {
            debug_assert!(slabs.get().checked_add_signed(change).is_some());
            slabs.set(slabs.get().wrapping_add_signed(change));
        }
        if let Kind::Slab { class, .. } = kind {
            let count = &mut self.counts.in_slabs[usize::from(class.slab_size() > SMALL_SLAB)];
            *count = count.wrapping_add_signed(isize::from(change) * extent.len() as isize);
        }
    }
}
