//! The part of an entry that a hit touches: one cache line, taken and given back without a lock.
//!
//! Holds are counted twice over, as `taken` and as `returned`, and neither count ever restarts. So
//! `taken` tells one use of an entry from the next, counts the hits, and cannot be overflowed by guards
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
pub(super) struct Scope {
    pub(super) range: Range<usize>,
    /// An [`Access`], in a form that fits an atomic.
    rights: u8,
}

impl Scope {
    #[inline(always)]
    pub(super) fn new(range: Range<usize>, access: Access) -> Self {
        Self { range, rights: access.ibv_bits() as u8 }
    }

    #[inline(always)]
    pub(super) fn is_remote(&self) -> bool {
        u32::from(self.rights) > Access::LOCAL_WRITE.ibv_bits()
    }

    /// Whether a registration for this scope serves `wanted`. Local rights cover any part of the range. Remote
    /// rights cover only the very scope that they were made for.
    #[inline(always)]
    pub(super) fn covers(&self, wanted: &Self) -> bool {
        if self.is_remote() {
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
pub(super) struct Entry<K> {
    taken: AtomicU64,
    returned: AtomicU64,
    start: RelaxedUsize,
    end: RelaxedUsize,
    /// When it was last asked for, by its cache's clock.
    pub(super) used: Relaxed64,
    pub(super) number: u32,
    rights: Relaxed8,
    watched: Relaxed8,
    /// It is watched by asking a GPU's driver, and not by the monitor. Set before it opens.
    pub(super) is_on_gpu: Relaxed8,
    key: UnsafeCell<K>,
}

// SAFETY: the key is written only while the entry is closed with no hold, and read only under a hold.
unsafe impl<K: Send + Sync> Sync for Entry<K> {}

impl<K: Copy> Entry<K> {
    /// Opens the entry, with one hold for the caller.
    ///
    /// # Safety
    /// It is new, or closed with every hold returned, and no other thread is opening it.
    pub(super) unsafe fn open(&self, granted: &Scope, watched: bool, key: K) {
        self.start.set(granted.range.start);
        self.end.set(granted.range.end);
        self.rights.set(granted.rights);
        self.watched.set(watched.into());
        // SAFETY: the key is read only under a hold, and none is out or can be taken. No other thread is writing.
        self.key.with_mut(|place| unsafe { place.write(key) });
        // Relaxed: nothing else changes the counts of a closed entry with no hold.
        let taken = self.taken.load(Relaxed);
        self.returned.store(taken / HOLD, Relaxed);
        // Release: whoever takes a hold sees all of the above.
        self.taken.store(taken + HOLD + OPEN, Release);
    }

    pub(super) fn range(&self) -> Range<usize> {
        self.scope().range
    }

    #[inline(always)]
    pub(super) fn is_watched(&self) -> bool {
        self.watched.get() != 0
    }

    /// What it was opened for.
    #[inline(always)]
    pub(super) fn scope(&self) -> Scope {
        Scope { range: self.start.get()..self.end.get(), rights: self.rights.get() }
    }

    /// Takes a hold, if the entry is open and `suits`.
    #[inline(always)]
    pub(super) fn take_if(&self, mut suits: impl FnMut(&Self) -> bool) -> bool {
        // The exchange fails if the entry was used again since the load, so `suits` judged what we get.
        // Acquire: pairs with `open`. Release: what `suits` read comes before a close, and so before any reuse.
        let held = |taken| (taken & OPEN != 0 && suits(self)).then_some(taken + HOLD);
        self.taken.fetch_update(AcqRel, Acquire, held).is_ok()
    }

    /// Ends a hold. True if it was the last one on a closed entry.
    #[inline(always)]
    pub(super) fn give_back(&self) -> bool {
        // AcqRel: every use of the key comes before its deregistration.
        self.returned.fetch_add(1, AcqRel) == u64::MAX
    }

    /// Allows no more holds on an open entry. True if none is out.
    pub(super) fn close(&self) -> bool {
        // AcqRel, as in `give_back`: whichever of us finds no hold out has seen every use of the key.
        let taken = self.taken.fetch_and(!OPEN, AcqRel) / HOLD;
        self.returned.fetch_sub(taken, AcqRel) == taken
    }

    /// Closes an open entry only if no hold is out.
    pub(super) fn close_if_idle(&self) -> bool {
        // Acquire: the holds that are counted here are done with the key. The exchange fails if another was taken.
        let idle = self.returned.load(Acquire).wrapping_mul(HOLD);
        self.taken.compare_exchange(idle + OPEN, idle, AcqRel, Relaxed).is_ok()
    }

    /// Whether it takes new holds. Relaxed: that changes only under the cache's lock, which the caller holds.
    pub(super) fn is_open(&self) -> bool {
        self.taken.load(Relaxed) & OPEN != 0
    }

    /// Whether it is open with no hold. Relaxed, as is `uses`: both are for the statistics.
    pub(super) fn is_idle(&self) -> bool {
        self.returned.load(Relaxed).wrapping_mul(HOLD) + OPEN == self.taken.load(Relaxed)
    }

    /// The holds ever taken on it.
    pub(super) fn uses(&self) -> u64 {
        self.taken.load(Relaxed) / HOLD
    }
}

/// A hold on an entry, in one word. It is kept only beside the entry's cache, and must be given back to it.
pub(super) struct EntryHold<K>(NonNull<Entry<K>>);

/// In an `EntryHold`'s pointer: the entry is known to be fresh only because of this hold, and closes with it.
const ANCHOR: usize = 1;

// SAFETY: it is a shared reference to an entry, which is `Sync` for such a key.
unsafe impl<K: Send + Sync> Send for EntryHold<K> {}
// SAFETY: through `&self` it gives only a shared reference to the entry, and a copy of the key.
unsafe impl<K: Send + Sync> Sync for EntryHold<K> {}

impl<K: Copy> EntryHold<K> {
    /// # Safety
    /// The caller hands over a hold on the entry, and uses the result only while the entry exists.
    #[inline(always)]
    pub(super) unsafe fn new(entry: NonNull<Entry<K>>, anchor: bool) -> Self {
        Self(entry.map_addr(|address| address | if anchor { ANCHOR } else { 0 }))
    }

    #[inline(always)]
    pub(super) fn is_anchor(&self) -> bool {
        self.0.addr().get() & ANCHOR != 0
    }

    #[inline(always)]
    pub(super) fn entry(&self) -> &Entry<K> {
        // SAFETY: without the anchor's bit this is the pointer that `new` was given, and its entry outlives us.
        unsafe { &*self.0.as_ptr().map_addr(|address| address & !ANCHOR) }
    }

    #[inline(always)]
    pub(super) fn key(&self) -> K {
        // SAFETY: the key was written before the entry opened, and is not written again while this hold is out.
        self.entry().key.with(|key| unsafe { key.read() })
    }
}

/// Entries by number, in chunks that double and never move.
pub(super) struct EntriesByNumber<K>([OnceLock<Box<[Entry<K>]>>; 33]);

impl<K: Default> EntriesByNumber<K> {
    pub(super) fn new() -> Self {
        Self([const { OnceLock::new() }; _])
    }

    /// Makes the entry if it is new.
    pub(super) fn get(&self, number: u32) -> &Entry<K> {
        let chunk = (u64::from(number) + 1).ilog2();
        let first = (1u64 << chunk) - 1;
        let entry = |number| Entry { number: number as u32, ..Entry::default() };
        let entries = self.0[chunk as usize].get_or_init(|| (first..=2 * first).map(entry).collect());
        &entries[number as usize - first as usize]
    }
}
