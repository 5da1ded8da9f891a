//! A zone's free extents.
//!
//! Most are on lists by length, from which a good fit comes in constant time. The others are in a tree by address,
//! so that the lowest is used first and the highest released. Those are the very long ones, the long ones in the
//! permanent grains, and the *parked* ones: those that were found to be draining, or that a search by address needed.
//!
//! Each has a mark in the page map on its first and last unit, by which its neighbours find it. None merges
//! across an end of the permanent grains, which have lists of their own.

use std::ops::Range;

use crate::pool::bins::bin_of;
use crate::pool::class::UNITS_PER_GRAIN;
use crate::pool::page_map::Mark;
use crate::pool::tables::Tables;
use crate::pool::tree::Tree;

const NONE: u32 = u32::MAX;
const BINS: usize = 96;

/// An extent is listed only if it is shorter than this, and in the permanent grains only if shorter than a grain.
const LISTED_BELOW: usize = 16 * UNITS_PER_GRAIN;

const _: () = assert!(bin_of(LISTED_BELOW - 1) < BINS);

/// The length from which an extent is not listed.
#[inline(always)]
pub(super) fn listed_below(is_permanent: bool) -> usize {
    if is_permanent { UNITS_PER_GRAIN } else { LISTED_BELOW }
}

struct Lists {
    /// A bit for each list that has an extent.
    in_use: u128,
    heads: [u32; BINS],
}

/// A zone's free extents. All ranges are of units.
pub(super) struct FreeExtents {
    tables: &'static Tables,
    pub(super) tree: Tree,
    permanent: Range<usize>,
    /// How many of the tree's extents are permanent.
    pub(super) permanent_in_tree: usize,
    /// The lists for grains that are not permanent, and then for those that are.
    lists: [Lists; 2],
}

/// A walk over listed extents, from short to long. The extent that it last gave may be removed.
pub(super) struct Walk {
    is_permanent: bool,
    next_bin: usize,
    next: u32,
    per_list: usize,
    left: usize,
}

impl Walk {
    /// Over the lists that may have an extent of `len`, and at most `per_list` from each.
    #[inline]
    pub(super) fn new(is_permanent: bool, len: usize, per_list: usize) -> Self {
        Self { is_permanent, next_bin: bin_of(len).min(BINS - 1), next: NONE, per_list, left: 0 }
    }

    #[inline]
    pub(super) fn next(&mut self, free: &FreeExtents) -> Option<Range<usize>> {
        if self.next == NONE || self.left == 0 {
            let lists = &free.lists[usize::from(self.is_permanent)];
            let bin = (lists.in_use >> self.next_bin << self.next_bin).trailing_zeros() as usize;
            (self.next, self.next_bin, self.left) = (*lists.heads.get(bin)?, bin + 1, self.per_list);
        }
        let (start, page) = (self.next as usize, free.tables.page(self.next as usize));
        (self.next, self.left) = (page.links().1, self.left - 1);
        Some(start..start + page.footprint())
    }
}

impl FreeExtents {
    pub(super) fn new(tables: &'static Tables) -> Self {
        let lists = [const { Lists { in_use: 0, heads: [NONE; BINS] } }; 2];
        Self { tables, tree: Tree::new(tables), permanent: 0..0, permanent_in_tree: 0, lists }
    }

    /// Says which units are permanent. Call it before any of them is added.
    pub(super) fn set_permanent(&mut self, units: Range<usize>) {
        self.permanent = units;
    }

    /// The free extent that begins on `unit`, which is one of the zone's.
    #[inline]
    pub(super) fn beginning_on(&self, unit: usize) -> Option<Range<usize>> {
        let page = self.tables.page(unit);
        page.mark().map(|_| unit..unit + page.footprint())
    }

    /// Adds an extent, without merging it with its neighbours.
    #[inline(always)]
    fn insert(&mut self, extent: Range<usize>) {
        let is_permanent = self.permanent.contains(&extent.start);
        if extent.len() >= listed_below(is_permanent) {
            return self.insert_in_tree(extent);
        }
        self.mark(&extent, Mark::Listed);
        let (lists, bin) = (&mut self.lists[usize::from(is_permanent)], bin_of(extent.len()));
        let next = std::mem::replace(&mut lists.heads[bin], extent.start as u32);
        lists.in_use |= 1 << bin;
        self.tables.page(extent.start).set_links((NONE, next));
        if next != NONE {
            let page = self.tables.page(next as usize);
            page.set_links((extent.start as u32, page.links().1));
        }
    }

    fn insert_in_tree(&mut self, extent: Range<usize>) {
        self.mark(&extent, Mark::InTree);
        self.permanent_in_tree += usize::from(self.permanent.contains(&extent.start));
        self.tree.insert(extent);
    }

    #[inline(always)]
    fn mark(&self, extent: &Range<usize>, mark: Mark) {
        self.tables.page(extent.start).set_mark(mark, extent.len());
        self.tables.page(extent.end - 1).set_mark(mark, extent.len());
    }

    #[inline(always)]
    fn is_in_tree(&self, extent: &Range<usize>) -> bool {
        self.tables.page(extent.start).mark() == Some(Mark::InTree)
    }

    #[inline(always)]
    fn remove(&mut self, extent: &Range<usize>) {
        debug_assert_eq!(self.beginning_on(extent.start).as_ref(), Some(extent));
        let (first, is_permanent) = (self.tables.page(extent.start), self.permanent.contains(&extent.start));
        if self.is_in_tree(extent) {
            self.permanent_in_tree -= usize::from(is_permanent);
            self.tree.set_len(extent.end, 0);
        } else {
            let (previous, next) = first.links();
            if next != NONE {
                let page = self.tables.page(next as usize);
                page.set_links((previous, page.links().1));
            }
            if previous != NONE {
                let page = self.tables.page(previous as usize);
                page.set_links((page.links().0, next));
            } else {
                let (lists, bin) = (&mut self.lists[usize::from(is_permanent)], bin_of(extent.len()));
                lists.heads[bin] = next;
                lists.in_use &= !(u128::from(next == NONE) << bin);
            }
        }
        first.clear();
        self.tables.page(extent.end - 1).clear();
    }

    /// Gives an extent a new start, or removes it if that is its end.
    #[inline(always)]
    fn move_start(&mut self, extent: &Range<usize>, start: usize) {
        if self.is_in_tree(extent) && extent.end - start >= listed_below(self.permanent.contains(&start)) {
            self.tables.page(extent.start).clear();
            self.mark(&(start..extent.end), Mark::InTree);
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

    /// Parks every listed extent of a grain or more.
    pub(super) fn park_long(&mut self) {
        let mut walk = Walk::new(false, UNITS_PER_GRAIN, usize::MAX);
        while let Some(extent) = walk.next(self) {
            self.park(extent);
        }
    }

    /// Takes `part` out of the free extent `whole`.
    #[inline]
    pub(super) fn carve(&mut self, whole: Range<usize>, part: Range<usize>) {
        debug_assert!(whole.start <= part.start && part.start < part.end && part.end <= whole.end);
        self.move_start(&whole, part.end);
        if whole.start < part.start {
            self.insert(whole.start..part.start);
        }
    }

    /// Adds an extent, as one with the free ones that it touches. `is_ours` says whether a grain is this zone's.
    #[inline]
    pub(super) fn merge(&mut self, mut extent: Range<usize>, is_ours: impl Fn(usize) -> bool) {
        let may_cross = |free: &Self, boundary: usize, beyond: usize| {
            !boundary.is_multiple_of(UNITS_PER_GRAIN)
                || boundary != free.permanent.start
                    && boundary != free.permanent.end
                    && is_ours(beyond / UNITS_PER_GRAIN)
        };
        if may_cross(self, extent.start, extent.start.wrapping_sub(1)) {
            let last = self.tables.page(extent.start - 1);
            if last.mark().is_some() {
                let before = extent.start - last.footprint()..extent.start;
                self.remove(&before);
                extent.start = before.start;
            }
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
        assert!(all.iter().all(|extent| self.is_in_tree(extent)));
        assert_eq!(
            self.permanent_in_tree,
            all.iter().filter(|it| self.permanent.contains(&it.start)).count()
        );
        for is_permanent in [false, true] {
            let mut walk = Walk::new(is_permanent, 1, usize::MAX);
            while let Some(extent) = walk.next(self) {
                assert!(!self.is_in_tree(&extent) && bin_of(extent.len()) + 1 == walk.next_bin);
                assert_eq!(self.permanent.contains(&extent.start), is_permanent);
                all.push(extent);
            }
        }
        all.sort_by_key(|extent| extent.start);
        for extent in &all {
            let [first, last] = [extent.start, extent.end - 1].map(|unit| self.tables.page(unit));
            assert!(
                first.mark() == last.mark()
                    && first.footprint() == extent.len()
                    && last.footprint() == extent.len()
            );
        }
        let may_touch = |unit| unit == self.permanent.start || unit == self.permanent.end;
        assert!(
            all.windows(2).all(|pair| pair[0].end < pair[1].start || may_touch(pair[0].end)),
            "free extents touch"
        );
        all
    }
}
