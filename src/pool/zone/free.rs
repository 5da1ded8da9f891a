//! A set of a zone's free extents. A zone has one for its slabs' grains, and one for all the others.
//!
//! The short ones are on lists by length. The others are in a tree by address, so that the lowest is used first and
//! the highest released. Those are the ones of a grain or more, and the *parked* ones, which were found to be draining.
//!
//! None merges across an end of the permanent grains, which have lists of their own. All ranges are of units.

use std::ops::Range;

use crate::pool::class::UNITS_PER_GRAIN;
use crate::pool::lists::Lists;
use crate::pool::page::Mark;
use crate::pool::tables::Tables;
use crate::pool::tree::Tree;

/// Which of a zone's sets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Set {
    General,
    /// None of its extents crosses from one grain to the next.
    ForSlabs,
}

pub(super) struct FreeExtents {
    tables: &'static Tables,
    pub(super) tree: Tree,
    in_tree: Mark,
    permanent: Range<usize>,
    /// The lists for grains that are not permanent, and then for those that are.
    lists: [Lists; 2],
}

impl FreeExtents {
    pub(super) fn new(tables: &'static Tables, set: Set) -> Self {
        let [listed, in_tree] = [0, 1].map(|number| Mark::of_zone(2 * set as u32 + number));
        Self { tables, tree: Tree::new(tables), in_tree, permanent: 0..0, lists: [listed; 2].map(Lists::new) }
    }

    /// Says which units are permanent. Call it before any of them is added.
    pub(super) fn set_permanent(&mut self, units: Range<usize>) {
        self.permanent = units;
    }

    pub(super) fn lists(&self, is_permanent: bool) -> &Lists {
        &self.lists[usize::from(is_permanent)]
    }

    fn lists_at(&mut self, unit: usize) -> &mut Lists {
        &mut self.lists[usize::from(self.permanent.contains(&unit))]
    }

    /// The length of the extent that begins or ends on `unit`, which is one of the zone's.
    fn len_at(&self, unit: usize) -> Option<usize> {
        let page = self.tables.page(unit);
        (page.has(self.in_tree) || page.has(self.lists[0].mark())).then(|| page.footprint())
    }

    /// The free extent that begins on `unit`, which is one of the zone's, and follows one that is not free.
    pub(super) fn beginning_on(&self, unit: usize) -> Option<Range<usize>> {
        self.len_at(unit).map(|len| unit..unit + len)
    }

    /// Adds an extent, without merging it with its neighbours.
    pub(super) fn insert(&mut self, extent: Range<usize>) {
        let tables = self.tables;
        if extent.len() < UNITS_PER_GRAIN {
            self.lists_at(extent.start).insert(tables, extent);
        } else {
            self.insert_in_tree(extent);
        }
    }

    fn insert_in_tree(&mut self, extent: Range<usize>) {
        self.mark_in_tree(&extent);
        self.tree.insert(extent);
    }

    fn mark_in_tree(&self, extent: &Range<usize>) {
        self.tables.page(extent.start).set_mark(self.in_tree, extent.len());
        self.tables.page(extent.end - 1).set_mark(self.in_tree, extent.len());
    }

    fn is_in_tree(&self, extent: &Range<usize>) -> bool {
        self.tables.page(extent.start).has(self.in_tree)
    }

    pub(super) fn remove(&mut self, extent: &Range<usize>) {
        debug_assert_eq!(self.beginning_on(extent.start).as_ref(), Some(extent));
        let tables = self.tables;
        if !self.is_in_tree(extent) {
            return self.lists_at(extent.start).remove(tables, extent);
        }
        self.tree.set_len(extent.end, 0);
        tables.page(extent.start).clear();
        tables.page(extent.end - 1).clear();
    }

    /// Gives an extent a new start, or removes it if that is its end.
    fn move_start(&mut self, extent: &Range<usize>, start: usize) {
        if self.is_in_tree(extent) && extent.end - start >= UNITS_PER_GRAIN {
            self.tables.page(extent.start).clear();
            self.mark_in_tree(&(start..extent.end));
            self.tree.set_len(extent.end, extent.end - start);
            return;
        }
        self.remove(extent);
        if start < extent.end {
            self.insert(start..extent.end);
        }
    }

    /// Moves a listed extent to the tree.
    pub(super) fn park(&mut self, extent: Range<usize>) {
        self.remove(&extent);
        self.insert_in_tree(extent);
    }

    /// Takes `part` out of the free extent `whole`.
    pub(super) fn carve(&mut self, whole: Range<usize>, part: Range<usize>) {
        debug_assert!(whole.start <= part.start && part.start < part.end && part.end <= whole.end);
        self.move_start(&whole, part.end);
        if whole.start < part.start {
            self.insert(whole.start..part.start);
        }
    }

    /// Adds an extent, as one with the free ones that it touches. `may_reach` says whether it may go on into a grain.
    pub(super) fn merge(&mut self, mut extent: Range<usize>, may_reach: impl Fn(usize) -> bool) {
        let may_cross = |free: &Self, boundary: usize, beyond: usize| {
            !boundary.is_multiple_of(UNITS_PER_GRAIN)
                || boundary != free.permanent.start
                    && boundary != free.permanent.end
                    && may_reach(beyond / UNITS_PER_GRAIN)
        };
        if may_cross(self, extent.start, extent.start.wrapping_sub(1))
            && let Some(len) = self.len_at(extent.start - 1)
        {
            self.remove(&(extent.start - len..extent.start));
            extent.start -= len;
        }
        if may_cross(self, extent.end, extent.end)
            && let Some(after) = self.beginning_on(extent.end)
        {
            self.move_start(&after, extent.start);
        } else {
            self.insert(extent);
        }
    }

    /// The extents in order, after checking their marks, lists and tree.
    #[cfg(test)]
    pub(super) fn checked_extents(&self) -> Vec<Range<usize>> {
        let mut all = self.tree.checked_extents();
        for extent in &all {
            let ends = [extent.start, extent.end - 1].map(|unit| self.tables.page(unit));
            assert!(ends.iter().all(|end| end.has(self.in_tree) && end.footprint() == extent.len()));
        }
        for is_permanent in [false, true] {
            let listed = self.lists(is_permanent).checked_extents(self.tables);
            assert!(listed.iter().all(|it| self.permanent.contains(&it.start) == is_permanent));
            assert!(listed.iter().all(|it| it.len() < UNITS_PER_GRAIN));
            all.extend(listed);
        }
        all.sort_by_key(|extent| extent.start);
        all
    }
}
