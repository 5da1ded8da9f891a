//! From an address to the entries that may hold it, in constant time and with no lock.
//!
//! An entry's *level* is the least power of two that is no smaller than it. At that level it touches at
//! most two aligned *granules*, and is filed under both in a hash table. A look-up tries its address's
//! granule at each level in use. A reader that races with the writer may overlook an entry or be offered
//! a wrong one, so callers check what they are offered, and ask again under the lock before giving up.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::os::{Relaxed32, Relaxed64, RelaxedUsize};

const FIRST_ORDER: usize = 6;

/// One thread at a time may change it.
pub(super) struct Directory {
    /// Table `n` has `2^n` cells. Outgrown ones stay for late readers; together they are smaller than the
    /// newest. A cell is zero, or a granule's hash above an entry's number.
    tables: [OnceLock<Box<[Relaxed64]>>; 40],
    order: AtomicUsize,
    filled: RelaxedUsize,
    /// A bit for each level whose population is not zero.
    levels: Relaxed64,
    populations: [Relaxed32; 64],
}

/// For a length from 1 to `isize::MAX`.
#[inline(always)]
pub(super) fn level(len: usize) -> u32 {
    usize::BITS - (len - 1).leading_zeros()
}

/// The upper half of a cell. Never zero.
#[inline(always)]
fn hash(address: usize, level: u32) -> u64 {
    const ODD: u64 = 0x9E37_79B9_7F4A_7C15;
    let mixed = ((address >> level << 6) as u64 | u64::from(level)).wrapping_mul(ODD);
    ((mixed ^ mixed >> 32).wrapping_mul(ODD) >> 32 | 1) << 32
}

/// Every index of `table`, from where a cell belongs.
#[inline(always)]
fn from_home(table: &[Relaxed64], cell: u64) -> impl Iterator<Item = usize> {
    let home = ((u128::from(cell >> 32 << 32) * table.len() as u128) >> 64) as usize;
    (home..home + table.len()).map(|index| index & (table.len() - 1))
}

fn cells(range: &Range<usize>, number: u32) -> impl Iterator<Item = u64> {
    let level = level(range.len());
    (range.start >> level..=(range.end - 1) >> level)
        .map(move |granule| hash(granule << level, level) | u64::from(number))
}

fn place(table: &[Relaxed64], cell: u64) {
    let empty = from_home(table, cell).find(|&index| table[index].get() == 0);
    table[empty.expect("a table is at most half full")].set(cell);
}

impl Directory {
    pub(super) fn new() -> Self {
        Self {
            tables: [const { OnceLock::new() }; _],
            order: FIRST_ORDER.into(),
            filled: Default::default(),
            levels: Default::default(),
            populations: std::array::from_fn(|_| Default::default()),
        }
    }

    #[inline(always)]
    fn table(&self) -> &[Relaxed64] {
        // Acquire: pairs with `grow`, so the table has been filled.
        self.tables[self.order.load(Acquire)].get().map_or(&[], |table| table)
    }

    /// Offers `accept` the number of every entry that contains `range`, and some others, until it does.
    #[inline(always)]
    pub(super) fn find<T>(
        &self,
        range: &Range<usize>,
        mut accept: impl FnMut(u32) -> Option<T>,
    ) -> Option<T> {
        let table = self.table();
        for level in self.levels_from(level(range.end - range.start)) {
            let hash = hash(range.start, level);
            for cell in from_home(table, hash).map(|index| table[index].get()) {
                if cell == 0 {
                    break;
                } else if cell >> 32 == hash >> 32
                    && let Some(found) = accept(cell as u32)
                {
                    return Some(found);
                }
            }
        }
        None
    }

    /// The levels in use, from `least` up.
    #[inline(always)]
    pub(super) fn levels_from(&self, least: u32) -> impl Iterator<Item = u32> + use<> {
        let mut left = self.levels.get() >> least << least;
        std::iter::from_fn(move || {
            let level = (left != 0).then(|| left.trailing_zeros())?;
            left &= left - 1;
            Some(level)
        })
    }

    pub(super) fn insert(&self, range: &Range<usize>, number: u32) {
        for cell in cells(range, number) {
            self.filled.set(self.filled.get() + 1);
            if 2 * self.filled.get() > self.table().len() {
                self.grow();
            }
            place(self.table(), cell);
        }
        self.populate(range, 1);
    }

    fn grow(&self) {
        let order = self.order.load(Acquire) + 1;
        let table =
            self.tables[order].get_or_init(|| (0..1usize << order).map(|_| Default::default()).collect());
        self.table().iter().map(Relaxed64::get).filter(|&cell| cell != 0).for_each(|cell| place(table, cell));
        self.order.store(order, Release);
    }

    pub(super) fn remove(&self, range: &Range<usize>, number: u32) {
        let table = self.table();
        for cell in cells(range, number) {
            // Linear probing allows no gap in a run, so each later cell that may move into this one does.
            let run = from_home(table, cell).skip_while(|&index| table[index].get() != cell);
            let mask = table.len() - 1;
            let mut gap = None;
            for index in run.take_while(|&index| table[index].get() != 0) {
                let next = table[index].get();
                let home = from_home(table, next).next().unwrap_or(index);
                let behind = |other: usize| index.wrapping_sub(other) & mask;
                if gap.is_none_or(|gap| behind(gap) <= behind(home)) {
                    gap.replace(index).inspect(|&gap| table[gap].set(next));
                }
            }
            table[gap.expect("it was inserted")].set(0);
            self.filled.set(self.filled.get() - 1);
        }
        self.populate(range, -1);
    }

    fn populate(&self, range: &Range<usize>, change: i32) {
        let level = level(range.len());
        let population = &self.populations[level as usize];
        population.set(population.get().wrapping_add_signed(change));
        self.levels.set(self.levels.get() & !(1 << level) | u64::from(population.get() != 0) << level);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn offered(directory: &Directory, range: &Range<usize>) -> Vec<u32> {
        let mut numbers = Vec::new();
        directory.find(range, |number| {
            numbers.push(number);
            None::<()>
        });
        numbers
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_entry_is_lost_or_left_behind(
            entries in prop::collection::vec((0..1usize << 16, 0..16u32, any::<usize>(), any::<bool>()), 0..300)
        ) {
            let range = |&(start, level, len, _): &(usize, u32, usize, bool)| start..start + 1 + len % (1 << level);
            let directory = Directory::new();
            (0..).zip(&entries).for_each(|(number, entry)| directory.insert(&range(entry), number));
            let removed = (0..).zip(&entries).filter(|(_, entry)| !entry.3);
            removed.for_each(|(number, entry)| directory.remove(&range(entry), number));
            for (number, entry) in (0..).zip(&entries) {
                let Range { start, end } = range(entry);
                for part in [start..end, start..start + 1, end - 1..end] {
                    prop_assert_eq!(offered(&directory, &part).contains(&number), entry.3);
                }
            }
        }
    }

    #[test]
    fn a_look_up_meets_no_more_entries_as_they_multiply() {
        for stride in [64, 4096, 4112, 1 << 21, 1 << 30] {
            let directory = Directory::new();
            let ranges = (0..100_000).map(|number| number * stride + 16..(number + 1) * stride);
            (0..).zip(ranges.clone()).for_each(|(number, range)| directory.insert(&range, number));
            let table = directory.table();
            let steps = ranges.map(|range| {
                let hash = hash(range.start, level(range.len()));
                from_home(table, hash).take_while(|&index| table[index].get() != 0).count()
            });
            assert!(steps.sum::<usize>() < 5 * 100_000, "long runs at a stride of {stride}");
        }
    }
}
