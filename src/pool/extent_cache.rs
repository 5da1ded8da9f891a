//! A few recently freed extents of up to 1 MiB, which spare their next user the pool's lock.

use super::bins::{bin_of, least_in};
use super::class::{CACHEABLE_UNITS, Fit, UNIT};
use crate::os::{Relaxed8, Relaxed64, RelaxedUsize, Zeroable};
use crate::size::MIB;

/// A size is the bin that it begins.
const SIZES: usize = 64;
const DEPTH: usize = 4;

const _: () = assert!(bin_of(CACHEABLE_UNITS) < SIZES);

/// One thread at a time changes it. Empty when zeroed.
pub(crate) struct ExtentCache {
    bytes: RelaxedUsize,
    /// A bit for each size that has an extent.
    stocked: Relaxed64,
    /// The size that made room last.
    victim: Relaxed8,
    counts: [Relaxed8; SIZES],
    addresses: [[RelaxedUsize; DEPTH]; SIZES],
}

// SAFETY: every field is an atomic integer, or an array of them.
unsafe impl Zeroable for ExtentCache {}

impl ExtentCache {
    /// The most bytes that it holds.
    pub(crate) const CAP: usize = 2 * MIB;

    /// Whether extents of this length are kept at all.
    #[inline]
    pub(crate) fn suits(units: usize) -> bool {
        units <= CACHEABLE_UNITS
    }

    /// Drops what it holds, in whatever state that was left.
    pub(crate) fn forget(&self) {
        self.counts.iter().for_each(|count| count.set(0));
        self.stocked.set(0);
        self.bytes.set(0);
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes.get()
    }

    #[inline]
    pub(crate) fn take(&self, fit: Fit) -> Option<usize> {
        if Self::suits(fit.units) && fit.align == 1 { self.pop(bin_of(fit.units)) } else { None }
    }

    #[inline]
    fn pop(&self, size: usize) -> Option<usize> {
        let top = self.counts[size].get().checked_sub(1)?;
        self.counts[size].set(top);
        self.stocked.set(self.stocked.get() & !(u64::from(top == 0) << size));
        self.bytes.set(self.bytes.get() - least_in(size) * UNIT);
        Some(self.addresses[size][usize::from(top)].get())
    }

    /// Keeps an extent, if it is of a size that is kept and fits in `room` bytes. `evict` gets any that make way.
    #[inline]
    pub(crate) fn put(
        &self,
        address: usize,
        units: usize,
        room: usize,
        mut evict: impl FnMut(usize),
    ) -> bool {
        let size = bin_of(units);
        if !Self::suits(units) || units * UNIT > room || usize::from(self.counts[size].get()) == DEPTH {
            return false;
        }
        while self.bytes.get() + units * UNIT > room
            && let Some(victim) = self.pop_any()
        {
            evict(victim);
        }
        let count = self.counts[size].get();
        self.addresses[size][usize::from(count)].set(address);
        self.counts[size].set(count + 1);
        self.stocked.set(self.stocked.get() | 1 << size);
        self.bytes.set(self.bytes.get() + units * UNIT);
        true
    }

    pub(crate) fn holds(&self, address: usize, units: usize) -> bool {
        let held = |size: usize| self.addresses[size].iter().take(self.counts[size].get().into());
        Self::suits(units) && held(bin_of(units)).any(|held| held.get() == address)
    }

    pub(crate) fn drain(&self, evict: impl FnMut(usize)) {
        std::iter::from_fn(|| self.pop_any()).for_each(evict);
    }

    /// Takes the sizes in turn, so that none that is no longer used stays for long.
    fn pop_any(&self) -> Option<usize> {
        let from = u32::from(self.victim.get()) + 1;
        let size = (from + self.stocked.get().rotate_right(from).trailing_zeros()) as usize % SIZES;
        self.victim.set(size as u8);
        self.pop(size)
    }
}
