//! From an address to the entries that may hold it, in constant time and with no lock.
//!
//! An entry's *level* is the least power of two that is no smaller than it. At that level it touches at
//! most two aligned *granules*, and is filed under both in a hash table. A look-up tries its address's
//! granule at each level in use. A reader that races with the writer may overlook an entry or be offered
//! a wrong one, so callers check what they are offered, and ask again under the lock before giving up.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::os::{Relaxed32, Relaxed64, RelaxedUsize};

const FIRST_ORDER: usize = 6;

/// It hands back the pointers that it was given, and never follows one. One thread at a time may change it.
pub(super) struct Directory<T> {
    /// Table `n` has `2^n` buckets, and is at most half full. Outgrown ones stay for late readers; together
    /// they are smaller than the newest.
    tables: [OnceLock<Box<[Bucket<T>]>>; 64],
    order: AtomicUsize,
    filled: RelaxedUsize,
    /// A bit for each level whose population is not zero.
    levels: Relaxed64,
    populations: [Relaxed32; 64],
}

struct Bucket<T> {
    /// Of a granule, or zero in an empty bucket. It belongs at this index, wrapped, or soon after.
    hash: RelaxedUsize,
    entry: AtomicPtr<T>,
}

impl<T> Bucket<T> {
    fn get(&self) -> (usize, *mut T) {
        // Acquire: pairs with `set`.
        (self.hash.get(), self.entry.load(Acquire))
    }

    fn set(&self, (hash, entry): (usize, *mut T)) {
        // Release: a reader may follow the pointer.
        self.entry.store(entry, Release);
        self.hash.set(hash);
    }
}

/// The level of an entry whose length is from 1 to `isize::MAX`.
#[inline(always)]
pub(super) fn level(len: usize) -> u32 {
    usize::BITS - (len - 1).leading_zeros()
}

/// The hash of an address's granule at a level. It is never zero.
#[inline(always)]
fn hash(address: usize, level: u32) -> usize {
    const ODD: usize = 0x9E37_79B9_7F4A_7C15;
    let mixed = ((address >> level << 6) | level as usize).wrapping_mul(ODD);
    ((mixed ^ mixed >> 32).wrapping_mul(ODD) | 1).rotate_left(32)
}

fn hashes(range: &Range<usize>) -> impl Iterator<Item = usize> {
    let level = level(range.len());
    (range.start >> level..=(range.end - 1) >> level).map(move |granule| hash(granule << level, level))
}

#[inline(always)]
fn at<T>(table: &[Bucket<T>], index: usize) -> &Bucket<T> {
    &table[index & (table.len() - 1)]
}

/// The indexes, not yet wrapped, of the buckets that are in use from `index` on.
#[inline(always)]
fn run<T>(table: &[Bucket<T>], index: usize) -> impl Iterator<Item = usize> {
    let indexes = std::iter::successors(Some(index), |index| Some(index.wrapping_add(1)));
    indexes.take_while(|&index| at(table, index).hash.get() != 0)
}

fn place<T>(table: &[Bucket<T>], (hash, entry): (usize, *mut T)) {
    at(table, hash.wrapping_add(run(table, hash).count())).set((hash, entry));
}

impl<T> Directory<T> {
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
    fn table(&self) -> &[Bucket<T>] {
        // Acquire: pairs with `grow`, so the table has been filled.
        self.tables[self.order.load(Acquire) % 64].get().map_or(&[], |table| table)
    }

    /// Offers `accept` every entry that contains `range`, and some others, until it takes one.
    #[inline(always)]
    pub(super) fn find(
        &self,
        range: &Range<usize>,
        mut accept: impl FnMut(NonNull<T>) -> bool,
    ) -> Option<NonNull<T>> {
        let table = Some(self.table()).filter(|table| !table.is_empty())?;
        for level in self.levels_from(level(range.end - range.start)) {
            let hash = hash(range.start, level);
            for bucket in run(table, hash).map(|index| at(table, index)) {
                if bucket.hash.get() == hash
                    && let Some(entry) = NonNull::new(bucket.entry.load(Acquire))
                    && accept(entry)
                {
                    return Some(entry);
                }
            }
        }
        None
    }

    /// The levels in use, from `least` up.
    #[inline(always)]
    pub(super) fn levels_from(&self, least: u32) -> impl Iterator<Item = u32> + use<T> {
        let mut left = self.levels.get() >> least << least;
        std::iter::from_fn(move || {
            let level = (left != 0).then(|| left.trailing_zeros())?;
            left &= left - 1;
            Some(level)
        })
    }

    pub(super) fn insert(&self, range: &Range<usize>, entry: NonNull<T>) {
        for hash in hashes(range) {
            self.filled.set(self.filled.get() + 1);
            if 2 * self.filled.get() > self.table().len() {
                self.grow();
            }
            place(self.table(), (hash, entry.as_ptr()));
        }
        self.populate(range, 1);
    }

    fn grow(&self) {
        let order = self.order.load(Acquire) + 1;
        // No loop fills it: with our allocator inlined before such a loop, Rust 1.95 can crash in a release build.
        // SAFETY: a bucket is two atomics, and zeros make it an empty one.
        let empty = || unsafe { Box::new_zeroed_slice(1 << order).assume_init() };
        let table = self.tables[order].get_or_init(empty);
        for bucket in self.table().iter().map(Bucket::get).filter(|&(hash, _)| hash != 0) {
            place(table, bucket);
        }
        // Release: a reader that sees the new order finds its table filled.
        self.order.store(order, Release);
    }

    pub(super) fn remove(&self, range: &Range<usize>, entry: NonNull<T>) {
        let table = self.table();
        for hash in hashes(range) {
            let mut run = run(table, hash);
            let mut gap =
                run.find(|&index| at(table, index).get() == (hash, entry.as_ptr())).expect("inserted");
            // A run may have no gap, so each later bucket that belongs at or before this one moves into it.
            for index in run {
                let later = at(table, index).get();
                if index.wrapping_sub(gap) <= index.wrapping_sub(later.0) % table.len() {
                    at(table, gap).set(later);
                    gap = index;
                }
            }
            at(table, gap).hash.set(0);
            self.filled.set(self.filled.get() - 1);
        }
        self.populate(range, -1);
    }

    /// Counts an entry in or out of its level.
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

    fn entry(number: usize) -> NonNull<u8> {
        NonNull::without_provenance((number + 1).try_into().unwrap())
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_entry_is_lost_or_left_behind(
            entries in prop::collection::vec((0..1usize << 16, 0..16u32, any::<usize>(), any::<bool>()), 0..300)
        ) {
            let range = |&(start, level, len, _): &(usize, u32, usize, bool)| start..start + 1 + len % (1 << level);
            let (directory, all) = (Directory::new(), || (0..).map(entry).zip(&entries));
            all().for_each(|(entry, plan)| directory.insert(&range(plan), entry));
            all().filter(|(_, plan)| !plan.3).for_each(|(entry, plan)| directory.remove(&range(plan), entry));
            for (entry, plan) in all() {
                let Range { start, end } = range(plan);
                for part in [start..end, start..start + 1, end - 1..end] {
                    prop_assert_eq!(directory.find(&part, |offered| offered == entry).is_some(), plan.3);
                }
            }
        }
    }

    #[test]
    fn a_look_up_meets_no_more_entries_as_they_multiply() {
        for stride in [64, 4096, 4112, 1 << 21, 1 << 30] {
            let directory = Directory::new();
            let ranges = (0..100_000).map(|number| number * stride + 16..(number + 1) * stride);
            (0..).zip(ranges.clone()).for_each(|(number, range)| directory.insert(&range, entry(number)));
            let steps =
                ranges.map(|range| run(directory.table(), hash(range.start, level(range.len()))).count());
            assert!(steps.sum::<usize>() < 5 * 100_000, "long runs at a stride of {stride}");
        }
    }
}
