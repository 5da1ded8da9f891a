//! The part of an entry that a hit touches: one cache line, taken and given back without a lock.
//!
//! Holds are counted twice over, as `taken` and as `returned`, and neither count ever restarts. So
//! `taken` tells one use of a slot from the next, counts the hits, and cannot be overflowed by guards
//! that were forgotten. Closing subtracts it from `returned`, which reaches zero as the last hold ends.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::device::Access;
use crate::os::sync::UnsafeCell;
use crate::os::{Relaxed8, Relaxed64, RelaxedUsize};

/// In `taken`: new holds are allowed.
const OPEN: u64 = 1;
const HOLD: u64 = 2;

/// Some bytes, and the rights that are wanted or granted on them.
#[derive(PartialEq, Eq)]
pub(super) struct Request {
    pub(super) range: Range<usize>,
    /// An [`Access`], in a form that fits an atomic.
    rights: u8,
}

impl Request {
    #[inline(always)]
    pub(super) fn new(range: Range<usize>, access: Access) -> Self {
        Self { range, rights: access.ibv_bits() as u8 }
    }

    /// Local rights cover any part of the range. Remote rights cover only the request that made them.
    #[inline(always)]
    pub(super) fn covers(&self, wanted: &Self) -> bool {
        const MOST_LOCAL: u8 = Access::LOCAL_WRITE.ibv_bits() as u8;
        if self.rights > MOST_LOCAL {
            self == wanted
        } else {
            wanted.rights <= self.rights
                && self.range.start <= wanted.range.start
                && wanted.range.end <= self.range.end
        }
    }
}

#[derive(Default)]
#[repr(align(64))]
pub(super) struct Slot<K> {
    taken: AtomicU64,
    returned: AtomicU64,
    start: RelaxedUsize,
    end: RelaxedUsize,
    /// When it was last asked for, by its cache's clock.
    pub(super) used: Relaxed64,
    pub(super) number: u32,
    rights: Relaxed8,
    watched: Relaxed8,
    key: UnsafeCell<K>,
}

// SAFETY: the key is written only while the slot is closed with no hold, and read only under a hold.
unsafe impl<K: Send + Sync> Sync for Slot<K> {}

impl<K: Copy> Slot<K> {
    /// Opens the slot, with one hold for the caller.
    ///
    /// # Safety
    /// It is new, or closed with every hold returned, and no other thread is opening it.
    pub(super) unsafe fn open(&self, granted: &Request, watched: bool, key: K) {
        self.start.set(granted.range.start);
        self.end.set(granted.range.end);
        self.rights.set(granted.rights);
        self.watched.set(watched.into());
        // SAFETY: the caller's promise.
        self.key.with_mut(|slot| unsafe { slot.write(key) });
        let taken = self.taken.load(Relaxed);
        self.returned.store(taken / HOLD, Relaxed);
        // Release: whoever takes a hold sees all of the above.
        self.taken.store(taken + HOLD + OPEN, Release);
    }

    pub(super) fn range(&self) -> Range<usize> {
        self.grant().range
    }

    #[inline(always)]
    pub(super) fn is_watched(&self) -> bool {
        self.watched.get() != 0
    }

    #[inline(always)]
    pub(super) fn grant(&self) -> Request {
        Request { range: self.start.get()..self.end.get(), rights: self.rights.get() }
    }

    /// Takes a hold, if the slot is open and `suits`.
    #[inline(always)]
    pub(super) fn take_if(&self, mut suits: impl FnMut(&Self) -> bool) -> bool {
        // The exchange fails if the slot was used again since the load, so `suits` judged what we get.
        let held = |taken| (taken & OPEN != 0 && suits(self)).then_some(taken + HOLD);
        self.taken.fetch_update(AcqRel, Acquire, held).is_ok()
    }

    /// Returns a hold. True if it was the last one on a closed slot.
    #[inline(always)]
    pub(super) fn give_back(&self) -> bool {
        // AcqRel: every use of the key comes before its deregistration.
        self.returned.fetch_add(1, AcqRel) == u64::MAX
    }

    /// Allows no more holds on an open slot. True if none is out.
    pub(super) fn close(&self) -> bool {
        let taken = self.taken.fetch_and(!OPEN, AcqRel) / HOLD;
        self.returned.fetch_sub(taken, AcqRel) == taken
    }

    /// Closes an open slot only if no hold is out.
    pub(super) fn close_if_idle(&self) -> bool {
        let idle = self.returned.load(Acquire).wrapping_mul(HOLD);
        self.taken.compare_exchange(idle + OPEN, idle, AcqRel, Relaxed).is_ok()
    }

    pub(super) fn is_open(&self) -> bool {
        self.taken.load(Relaxed) & OPEN != 0
    }

    pub(super) fn is_idle(&self) -> bool {
        self.returned.load(Relaxed).wrapping_mul(HOLD) + OPEN == self.taken.load(Relaxed)
    }

    /// The holds ever taken on it.
    pub(super) fn uses(&self) -> u64 {
        self.taken.load(Relaxed) / HOLD
    }
}

/// A hold on a slot, in one word. It is made only with the hold, and kept only beside the slot's cache.
pub(super) struct Claim<K>(NonNull<Slot<K>>);

/// In a claim's address: the entry is known to be fresh only because of this hold, and closes with it.
const ANCHOR: usize = 1;

// SAFETY: it is a shared reference to a slot.
unsafe impl<K: Send + Sync> Send for Claim<K> {}
// SAFETY: as above.
unsafe impl<K: Send + Sync> Sync for Claim<K> {}

impl<K: Copy> Claim<K> {
    /// # Safety
    /// The caller hands over a hold on the slot, and uses the claim only while the slot exists.
    #[inline(always)]
    pub(super) unsafe fn new(slot: NonNull<Slot<K>>, anchor: bool) -> Self {
        Self(slot.map_addr(|address| address | if anchor { ANCHOR } else { 0 }))
    }

    #[inline(always)]
    pub(super) fn is_anchor(&self) -> bool {
        self.0.addr().get() & ANCHOR != 0
    }

    #[inline(always)]
    pub(super) fn slot(&self) -> &Slot<K> {
        // SAFETY: the promise to `new`.
        unsafe { &*self.0.as_ptr().map_addr(|address| address & !ANCHOR) }
    }

    #[inline(always)]
    pub(super) fn key(&self) -> K {
        // SAFETY: we have a hold.
        self.slot().key.with(|key| unsafe { key.read() })
    }
}

/// Slots by number, in chunks that double and never move.
pub(super) struct Slots<K>([OnceLock<Box<[Slot<K>]>>; 33]);

impl<K: Default> Slots<K> {
    pub(super) fn new() -> Self {
        Self([const { OnceLock::new() }; _])
    }

    /// Makes the slot if it is new.
    pub(super) fn get(&self, number: u32) -> &Slot<K> {
        let chunk = (u64::from(number) + 1).ilog2();
        let first = (1u64 << chunk) - 1;
        let slot = |number| Slot { number: number as u32, ..Slot::default() };
        let slots = self.0[chunk as usize].get_or_init(|| (first..=2 * first).map(slot).collect());
        &slots[number as usize - first as usize]
    }
}
