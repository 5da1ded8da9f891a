//! Free extents on lists by length, eight lists to each power of two, from which a good fit comes in constant time.
//!
//! The links are in the page map, and so are the marks by which an extent's neighbours find it. All ranges are of units.

use std::ops::Range;

use super::page::Mark;
use super::tables::Tables;

const NONE: u32 = u32::MAX;

/// The first list has every extent up to the shortest large block, and the last has every one from 8 MiB.
#[inline(always)]
fn list_of(len: usize) -> usize {
    let len = len.clamp(9, 2048);
    let shift = len.ilog2() as usize - 3;
    8 * shift + (len >> shift) - 9
}

pub(super) struct Lists {
    mark: Mark,
    /// A bit for each list that has an extent.
    in_use: u64,
    heads: [u32; 64],
}

/// A walk over listed extents, from short to long. The extent that it last gave may be removed.
pub(super) struct Walk {
    /// A bit for each list that is still to come.
    lists_left: u64,
    next: u32,
    per_list: usize,
    left: usize,
}

impl Walk {
    /// Over the lists that may have an extent of `len`, and at most `per_list` from each.
    #[inline(always)]
    pub(super) fn new(len: usize, per_list: usize) -> Self {
        Self { lists_left: u64::MAX << list_of(len), next: NONE, per_list, left: 0 }
    }

    #[inline(always)]
    pub(super) fn next(&mut self, lists: &Lists, tables: &Tables) -> Option<Range<usize>> {
        if self.next == NONE || self.left == 0 {
            let list = (lists.in_use & self.lists_left).trailing_zeros() as usize;
            (self.next, self.left) = (*lists.heads.get(list)?, self.per_list);
            self.lists_left = u64::MAX << list << 1;
        }
        let (start, page) = (self.next as usize, tables.page(self.next as usize));
        (self.next, self.left) = (page.next.get(), self.left - 1);
        Some(start..start + page.footprint())
    }
}

impl Lists {
    pub(super) const fn new(mark: Mark) -> Self {
        Self { mark, in_use: 0, heads: [NONE; _] }
    }

    #[inline(always)]
    pub(super) fn mark(&self) -> Mark {
        self.mark
    }

    /// Adds an extent as it is.
    #[inline(always)]
    pub(super) fn insert(&mut self, tables: &Tables, extent: Range<usize>) {
        debug_assert!(!extent.is_empty());
        let (list, first) = (list_of(extent.end - extent.start), tables.page(extent.start));
        first.set_mark(self.mark, extent.end - extent.start);
        tables.page(extent.end - 1).set_mark(self.mark, extent.end - extent.start);
        let next = std::mem::replace(&mut self.heads[list], extent.start as u32);
        self.in_use |= 1 << list;
        first.previous.set(NONE);
        first.next.set(next);
        if next != NONE {
            tables.page(next as usize).previous.set(extent.start as u32);
        }
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, tables: &Tables, extent: &Range<usize>) {
        let first = tables.page(extent.start);
        debug_assert!(
            first.has(self.mark) && first.footprint() == extent.len(),
            "an extent is not on its list"
        );
        let (previous, next) = (first.previous.get(), first.next.get());
        if next != NONE {
            tables.page(next as usize).previous.set(previous);
        }
        if previous != NONE {
            tables.page(previous as usize).next.set(next);
        } else {
            let list = list_of(extent.end - extent.start);
            self.heads[list] = next;
            self.in_use &= !(u64::from(next == NONE) << list);
        }
        first.clear();
        tables.page(extent.end - 1).clear();
    }

    /// The extents, after checking their marks and that each is on the right list.
    #[cfg(test)]
    pub(super) fn checked_extents(&self, tables: &Tables) -> Vec<Range<usize>> {
        let (mut walk, mut all) = (Walk::new(1, usize::MAX), Vec::new());
        while let Some(extent) = walk.next(self, tables) {
            assert_eq!(walk.lists_left, u64::MAX << list_of(extent.len()) << 1);
            for end in [extent.start, extent.end - 1].map(|unit| tables.page(unit)) {
                assert!(end.has(self.mark) && end.footprint() == extent.len());
            }
            all.push(extent);
        }
        all
    }
}

#[test]
fn the_lists_follow_each_other_and_are_all_used() {
    assert!((1..10_000).all(|len| (0..=1).contains(&(list_of(len + 1) - list_of(len)))));
    assert_eq!((list_of(1), list_of(usize::MAX)), (0, 63));
}
