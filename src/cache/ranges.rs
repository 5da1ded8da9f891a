//! A set of address ranges that never overlap. Ranges that only touch stay apart, as mappings can.

use std::collections::BTreeMap;
use std::ops::Range;

/// No address is this high, which leaves room to round a range up to whole pages.
pub(super) const ADDRESS_LIMIT: usize = 1 << 62;

#[inline]
pub(super) fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

/// The end of the range at each start.
#[derive(Default)]
pub(super) struct Ranges(BTreeMap<usize, usize>);

impl Ranges {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Range<usize>> {
        self.0.iter().map(|(&start, &end)| start..end)
    }

    pub(super) fn overlaps(&self, range: &Range<usize>) -> bool {
        self.last_in(range).is_some()
    }

    /// Whether one range has bytes on both sides of `address`.
    pub(super) fn straddles(&self, address: usize) -> bool {
        self.0.range(..address).next_back().is_some_and(|(_, &end)| end > address)
    }

    /// Adds a range, in place of whatever was at its addresses.
    pub(super) fn insert(&mut self, range: Range<usize>) {
        self.remove(&range);
        if !range.is_empty() {
            self.0.insert(range.start, range.end);
        }
    }

    /// Takes these addresses out, and keeps the parts on either side.
    pub(super) fn remove(&mut self, range: &Range<usize>) {
        while let Some(found) = self.last_in(range) {
            self.0.remove(&found.start);
            for rest in [found.start..range.start, range.end..found.end] {
                if !rest.is_empty() {
                    self.0.insert(rest.start, rest.end);
                }
            }
        }
    }

    fn last_in(&self, range: &Range<usize>) -> Option<Range<usize>> {
        let (&start, &end) = self.0.range(..range.end).next_back()?;
        overlap(&(start..end), range).then_some(start..end)
    }

    /// The addresses in any of these ranges, which come in order of their starts.
    pub(super) fn union(sorted: impl Iterator<Item = Range<usize>>) -> Self {
        let mut merged = Vec::<(usize, usize)>::new();
        for range in sorted {
            debug_assert!(merged.last().is_none_or(|last| last.0 <= range.start));
            match merged.last_mut() {
                Some((_, end)) if range.start < *end => *end = range.end.max(*end),
                _ => merged.push((range.start, range.end)),
            }
        }
        Self(merged.into_iter().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_range_is_not_hidden_by_a_short_one_inside_it() {
        let ranges = Ranges::union([0..100, 10..20, 100..110].into_iter());
        assert!(ranges.overlaps(&(50..60)) && !ranges.overlaps(&(110..120)));
        assert!(ranges.straddles(20) && !ranges.straddles(100));
    }

    #[test]
    fn a_hole_leaves_both_sides() {
        let mut ranges = Ranges::union([0..10, 10..20, 30..60].into_iter());
        ranges.remove(&(5..35));
        ranges.insert(40..50);
        assert!(ranges.iter().eq([0..5, 35..40, 40..50, 50..60]));
    }
}
