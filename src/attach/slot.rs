//! One grain's key on one device, published to readers that take no lock.
//!
//! A reader needs no epoch. It asks about memory that it borrows, so the grain has a block in it. And a slot
//! is cleared only once its grain has none, or its attachment has no handle. Revoking clears one sooner, which
//! leaves the key as it is, and nothing is published there again before the grain has left its zone.

use std::mem::MaybeUninit;

use crate::os::sync::Ordering::{Acquire, Relaxed, Release};
use crate::os::sync::{AtomicU32, UnsafeCell};

pub(crate) struct Slot<K> {
    /// The grain after the registration's last, or 0 if there is none.
    pub(crate) end: AtomicU32,
    pub(crate) key: UnsafeCell<MaybeUninit<K>>,
}

// SAFETY: the key is written only while no reader can be reading it; see `publish`.
unsafe impl<K: Send + Sync> Sync for Slot<K> {}

impl<K: Copy> Slot<K> {
    /// The key, if it covers all from this grain to the grain `last`.
    ///
    /// # Safety
    /// The caller keeps a block in this grain.
    #[inline(always)]
    pub(crate) unsafe fn get(&self, last: usize) -> Option<K> {
        // Acquire: pairs with `publish`, so the key is there.
        let is_covered = last < self.end.load(Acquire) as usize;
        // SAFETY: an end above zero means that the key was written, and the caller's block keeps it from being
        // written again.
        is_covered.then(|| self.key.with(|key| unsafe { key.read().assume_init() }))
    }

    /// Sets the key, unless the slot has one.
    ///
    /// # Safety
    /// No other thread is publishing to it or clearing it.
    pub(crate) unsafe fn publish(&self, key: K, end: usize) {
        if self.is_clear() {
            // SAFETY: readers leave the key of a clear slot alone, and there is no other writer.
            self.key.with_mut(|slot| unsafe { slot.write(MaybeUninit::new(key)) });
            // Release: a reader that sees the end sees the key.
            self.end.store(end as u32, Release);
        }
    }

    /// Whether it has no key. Relaxed: the key is not read on the strength of this.
    pub(crate) fn is_clear(&self) -> bool {
        self.end.load(Relaxed) == 0
    }

    /// Takes the key away. Relaxed: it is done under the zone's lock, through which the grain's next block comes.
    pub(crate) fn clear(&self) {
        if !self.is_clear() {
            self.end.store(0, Relaxed);
        }
    }
}
