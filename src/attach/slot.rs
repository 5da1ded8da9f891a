//! One region's key on one device, published to readers that take no lock.
//!
//! A reader needs no epoch. It asks about memory that it borrows, and takes the key only if the
//! slot's range holds that memory. So the region has a block in it, and a slot is cleared only once
//! its region has none (or its attachment has no handle). The whole range is checked, in one load,
//! because a split may have moved the block to another region since the reader found the slot.

use std::mem::MaybeUninit;
use std::ops::Range;

use crate::os::sync::Ordering::{Acquire, Relaxed, Release};
use crate::os::sync::{AtomicUsize, UnsafeCell};

pub(crate) struct Slot<K> {
    /// The registration's first grain, and above it the grain after its last. 0 if there is none.
    pub(crate) grains: AtomicUsize,
    pub(crate) key: UnsafeCell<MaybeUninit<K>>,
}

// SAFETY: the key is written only while no reader can be reading it; see `publish`.
unsafe impl<K: Send + Sync> Sync for Slot<K> {}

impl<K: Copy> Slot<K> {
    /// The key, if it covers the grains from `first` to `last`.
    ///
    /// # Safety
    /// The caller keeps a block in the grain `first`, if that is in a region.
    #[inline(always)]
    pub(crate) unsafe fn get(&self, first: usize, last: usize) -> Option<K> {
        // Acquire: pairs with `publish`, so the key is there.
        let grains = self.grains.load(Acquire);
        let is_covered = grains as u32 as usize <= first && last < grains >> 32;
        // SAFETY: it was published, and the caller's block keeps it from being written again.
        is_covered.then(|| self.key.with(|key| unsafe { key.read().assume_init() }))
    }

    /// # Safety
    /// The slot is clear, and no other thread is publishing to it.
    pub(crate) unsafe fn publish(&self, key: K, grains: Range<usize>) {
        // SAFETY: readers leave the key of a clear slot alone.
        self.key.with_mut(|slot| unsafe { slot.write(MaybeUninit::new(key)) });
        self.grains.store(grains.end << 32 | grains.start, Release);
    }

    pub(crate) fn is_clear(&self) -> bool {
        self.grains.load(Relaxed) == 0
    }

    /// Relaxed: the locks through which the region's number is used again order this.
    pub(crate) fn clear(&self) {
        self.grains.store(0, Relaxed);
    }
}
