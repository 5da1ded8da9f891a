//! Choosing the grains of a registration.

use std::ops::Range;

use super::policy::User;
use super::state::State;
use crate::pool::class::{UNIT, UNITS_PER_GRAIN, grains_of, units_of};
use crate::pool::grain::{Flag, Grain};
use crate::space::GRAIN;

impl State {
    /// The grains of the block that `range` is in. `None` if the range runs past the end of anything that a
    /// registration could cover. A range over several blocks gets the grains of them all.
    pub(crate) fn block_grains(&self, range: &Range<usize>) -> Option<Range<usize>> {
        let touched = self.tables.space.grains_of(range);
        for number in touched.clone() {
            let grain = self.own(number)?;
            if number > touched.start && grain.edge.is_fenced() && grain.edge.straddler().is_none() {
                return None;
            }
        }
        let straddler_at = |address: usize| {
            let unit = self.tables.unit(address);
            let around = [0, 1].map(|step| self.own(unit / UNITS_PER_GRAIN + step)?.edge.straddler());
            around.into_iter().flatten().find(|extent| extent.contains(&unit))
        };
        let start = straddler_at(range.start).map_or(touched.start, |extent| grains_of(&extent).start);
        let end = straddler_at(range.end - 1).map_or(touched.end, |extent| grains_of(&extent).end);
        Some(self.whole_pages(start..end))
    }

    /// Rounds a run of grains out to whole hugetlb pages, since a device may refuse part of one.
    pub(crate) fn whole_pages(&self, grains: Range<usize>) -> Range<usize> {
        let step = self.policy.grains_per_page();
        grains.start / step * step..grains.end.next_multiple_of(step)
    }

    /// Whether a grain's start is *clean*: no block straddles it.
    pub(crate) fn is_clean(&self, number: usize) -> bool {
        self.own(number).is_none_or(|grain| grain.edge.straddler().is_none())
    }

    /// Whether a slab or a large block lies in a grain. What a shard has only borrowed is neither.
    pub(crate) fn has_block(&self, number: usize) -> bool {
        let mut pages = units_of(&(number..number + 1)).map(|unit| self.tables.page(unit));
        !self.is_clean(number) || pages.any(|page| page.large_units().is_some() || page.class().is_some())
    }

    /// Widens a run of grains until both its ends are clean.
    pub(crate) fn to_clean_ends(&self, mut grains: Range<usize>) -> Range<usize> {
        while !self.is_clean(grains.start) {
            grains.start -= 1;
        }
        while !self.is_clean(grains.end) {
            grains.end += 1;
        }
        grains
    }

    /// The permanent grains to register along with a block in them: all, or else as many as `longest` allows within
    /// `bounds`, to an end that is clean if there is one. `None` if the block itself is too long.
    pub(crate) fn piece(
        &self,
        block: &Range<usize>,
        bounds: &Range<usize>,
        longest: usize,
    ) -> Option<Range<usize>> {
        let step = self.policy.grains_per_page();
        let (longest, mut start) = (longest / step * step, bounds.start.max(self.permanent.start));
        if self.permanent.len() <= longest {
            return Some(self.permanent.clone());
        }
        while block.len() <= longest {
            let farthest = (start + longest).min(bounds.end).min(self.permanent.end);
            let end_from = |least| {
                (least..=farthest).rev().step_by(step).find(|&it| self.is_clean(it)).unwrap_or(farthest)
            };
            if block.end <= farthest {
                return Some(start..end_from(block.end));
            }
            start = end_from(start + 1).min(block.start);
        }
        None
    }

    /// Keeps blocks off the clean ends of a piece that has just been fenced, for the rest of a stable zone's life.
    pub(crate) fn keep_seams(&mut self, piece: &Range<usize>, longest: usize) {
        for number in [piece.start, piece.end] {
            if number > self.permanent.start && number < self.permanent.end && self.is_clean(number) {
                self.grain(number).edge.set_seam(true);
                self.longest_piece = self.longest_piece.min(longest);
            }
        }
    }

    /// The addresses at which a stable zone has seams.
    pub(crate) fn seams(&self) -> impl Iterator<Item = usize> + use<> {
        let tables = self.tables;
        let seams = self.permanent.clone().filter(|&number| tables.grain(number).edge.is_seam());
        seams.map(|number| tables.address(number * UNITS_PER_GRAIN))
    }

    /// The part of `bounds` around a block's grains, and at most `reach` from them, that has no small block. `None` if
    /// those grains have any.
    pub(crate) fn without_slabs(
        &self,
        own: &Range<usize>,
        reach: usize,
        bounds: &Range<usize>,
    ) -> Option<Range<usize>> {
        let has_slabs = |&number: &usize| self.own(number).is_some_and(|grain| grain.slabs.get() != 0);
        let (lowest, end) =
            (own.start.saturating_sub(reach).max(bounds.start), (own.end + reach).min(bounds.end));
        let start = (lowest..own.start).rev().find(has_slabs).map_or(lowest, |number| number + 1);
        own.clone().find(has_slabs).is_none().then(|| start..(own.end..end).find(has_slabs).unwrap_or(end))
    }

    /// Widens a block's grains over their neighbours, to at most `most` in all and within `bounds`, so that
    /// those need no registration of their own. Each end moves to where no block straddles, if it can.
    pub(crate) fn widen(&self, own: &Range<usize>, most: usize, bounds: &Range<usize>) -> Range<usize> {
        if self.policy.grains_per_page() > 1 {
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
        let is_clean_fence = |number: usize| self.grain(number).edge.is_fenced() && self.is_clean(number);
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
        let straddler = |number| self.own(number)?.edge.straddler().filter(matters).map(|it| grains_of(&it));
        let start = straddler(grains.start).map_or(grains.start, |straddler| straddler.end);
        start..straddler(grains.end).map_or(grains.end, |straddler| straddler.start).max(start)
    }

    /// The bytes to register for these grains.
    pub(crate) fn addresses(&self, grains: Range<usize>) -> Range<usize> {
        let range = self.tables.space.addresses(grains);
        let end = self.policy.file.map_or(usize::MAX, |file| file.end);
        range.start..(range.end - (GRAIN - self.policy.usable)).min(end)
    }

    /// The addresses of an arena's permanent grains, if they begin at `start`.
    pub(crate) fn reserve_from(&self, start: usize) -> Option<Range<usize>> {
        Some(self.addresses(self.permanent.clone()))
            .filter(|it| it.start == start && self.policy.user == User::Arena)
    }

    /// The first grain from `from` on that arenas may take from.
    pub(crate) fn next_ready(&self, from: usize) -> Option<usize> {
        (from.max(self.bounds.start)..self.bounds.end)
            .find(|&number| self.own(number).is_some_and(|grain| grain.has(Flag::Ready)))
    }

    pub(crate) fn next_permanent(&self, from: usize) -> Option<usize> {
        (from.max(self.permanent.start)..self.permanent.end).next()
    }

    /// The first grain from `from` on that has blocks in it.
    pub(crate) fn next_used(&self, from: usize) -> Option<usize> {
        (from.max(self.bounds.start)..self.bounds.end)
            .find(|&number| self.own(number).is_some_and(|grain| grain.taken.get() != 0))
    }

    /// A range that begins a grain and ends with the block that straddles its end, if one does.
    pub(crate) fn blocks_of(&self, number: usize) -> Range<usize> {
        let first = self.own(number).and_then(|grain| grain.edge.straddler()).map_or(0, |it| it.end);
        let first = first.clamp(number * UNITS_PER_GRAIN, (number + 1) * UNITS_PER_GRAIN - 1);
        let range = self.addresses(number..number + 1);
        self.tables.address(first).min(range.end - UNIT)..range.end
    }
}
