//! A long table of which little is used. Only the parts that were asked for take any addresses.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::{Errno, Table, Zeroable, memory};

const LEAF: usize = 512;

/// A directory of leaves. A leaf, once made, stays until the table is dropped.
pub(crate) struct Sparse<T: Sync> {
    directory: Table<AtomicPtr<[T; LEAF]>>,
}

/// What a look-up needs of a [`Sparse`], small enough to copy to where it saves a load.
pub(crate) struct SparseRef<'a, T>(&'a [AtomicPtr<[T; LEAF]>]);

impl<T> Clone for SparseRef<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for SparseRef<'_, T> {}

impl<'a, T> SparseRef<'a, T> {
    /// The entry at `index`. `None` if that is out of range, or in no leaf yet.
    #[inline(always)]
    pub(crate) fn get(self, index: usize) -> Option<&'a T> {
        // Acquire: pairs with `cover`.
        let leaf = self.0.get(index / LEAF)?.load(Acquire);
        // SAFETY: a leaf begins as valid zeros, and is mapped for as long as the table is borrowed.
        Some(&unsafe { leaf.as_ref() }?[index % LEAF])
    }
}

impl<T: Zeroable + Sync> Sparse<T> {
    pub(crate) fn new(len: usize) -> Result<Self, Errno> {
        Ok(Self { directory: Table::new(len.div_ceil(LEAF))? })
    }

    /// Makes sure that these entries exist.
    pub(crate) fn cover(&self, entries: Range<usize>) -> Result<(), Errno> {
        let places = self.directory.get(entries.start / LEAF..entries.end.div_ceil(LEAF));
        for place in places.ok_or(Errno(libc::ERANGE))? {
            if !place.load(Acquire).is_null() {
                continue;
            }
            let leaf = memory::map_for::<[T; LEAF]>(1)?;
            // Release publishes the leaf to `get`. Acquire, here and above, makes another thread's leaf usable on
            // return.
            if place.compare_exchange(ptr::null_mut(), leaf.as_ptr(), AcqRel, Acquire).is_err() {
                // SAFETY: another thread's leaf won, so nobody has seen this one.
                unsafe { memory::unmap_for(leaf, 1) };
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn borrow(&self) -> SparseRef<'_, T> {
        SparseRef(&self.directory)
    }

    #[inline(always)]
    pub(crate) fn get(&self, index: usize) -> Option<&T> {
        self.borrow().get(index)
    }

    /// The entries that exist, with their indexes.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (usize, &T)> {
        let firsts = (0..self.directory.len()).map(|leaf| leaf * LEAF);
        let indexes = firsts.filter(|&first| self.get(first).is_some()).flat_map(|first| first..first + LEAF);
        indexes.filter_map(|index| Some((index, self.get(index)?)))
    }
}

impl<T: Sync> Drop for Sparse<T> {
    fn drop(&mut self) {
        for leaf in self.directory.iter().filter_map(|place| NonNull::new(place.load(Acquire))) {
            // SAFETY: `cover` mapped it, and no borrow of it outlives `self`.
            unsafe { memory::unmap_for(leaf, 1) };
        }
    }
}
