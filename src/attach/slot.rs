//! One region's key on one device, published to readers that take no lock.
//!
//! A reader needs no epoch. It asks about memory that it borrows, so the region has a block in it,
//! and a slot is cleared only once its region has none (or its attachment has no handle).

use std::mem::MaybeUninit;

use crate::os::sync::Ordering::{Acquire, Relaxed, Release};
use crate::os::sync::{AtomicUsize, UnsafeCell};

pub(crate) struct Slot<K> {
    /// Where the registration ends, or 0 if there is none: one comparison checks both.
    pub(crate) end: AtomicUsize,
    pub(crate) key: UnsafeCell<MaybeUninit<K>>,
}

// SAFETY: the key is written only while no reader can be reading it; see `publish`.
unsafe impl<K: Send + Sync> Sync for Slot<K> {}

impl<K: Copy> Slot<K> {
    /// The key, if the region is registered up to `end`, which is not 0.
    ///
    /// # Safety
    /// The caller keeps a block in the region, or otherwise keeps this slot from being cleared.
    #[inline(always)]
    pub(crate) unsafe fn get(&self, end: usize) -> Option<K> {
        // Acquire: pairs with `publish`, so the key is there.
        // SAFETY: it was published, and the caller keeps it from being written again.
        (end <= self.end.load(Acquire)).then(|| self.key.with(|key| unsafe { key.read().assume_init() }))
    }

    /// # Safety
    /// The slot is clear, and no other thread is publishing to it.
    pub(crate) unsafe fn publish(&self, key: K, end: usize) {
        // SAFETY: readers leave the key of a clear slot alone.
        self.key.with_mut(|slot| unsafe { slot.write(MaybeUninit::new(key)) });
        self.end.store(end, Release);
    }

    pub(crate) fn is_clear(&self) -> bool {
        self.end.load(Relaxed) == 0
    }

    /// Relaxed: the locks through which the region's number is used again order this.
    pub(crate) fn clear(&self) {
        self.end.store(0, Relaxed);
    }
}
