//! A few recently freed extents of up to 1 MiB, which spare their next user the pool's lock.

use super::bins::{bin_of, round_up};
use super::class::{CACHEABLE_UNITS, Fit, UNIT};
use crate::os::{Relaxed8, RelaxedUsize, Zeroable};
use crate::size::MIB;

const SIZES: usize = bin_of(CACHEABLE_UNITS) + 1;
const DEPTH: usize = 4;
const CAP: usize = 2 * MIB;

/// One thread at a time changes it. Empty when zeroed.
pub(crate) struct ExtentCache {
    bytes: RelaxedUsize,
    /// The size that makes room next.
    victim: Relaxed8,
    counts: [Relaxed8; SIZES],
    addresses: [[RelaxedUsize; DEPTH]; SIZES],
}

// SAFETY: every field is an atomic integer, or an array of them.
unsafe impl Zeroable for ExtentCache {}

impl ExtentCache {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes.get()
    }

    #[inline]
    pub(crate) fn take(&self, fit: Fit) -> Option<usize> {
        if fit.units > CACHEABLE_UNITS || fit.align > 1 {
            return None;
        }
        let size = bin_of(fit.units);
        let top = usize::from(self.counts.get(size)?.get()).checked_sub(1)?;
        self.counts[size].set(top as u8);
        self.bytes.set(self.bytes.get() - fit.bytes());
        Some(self.addresses[size][top % DEPTH].get())
    }

    /// Keeps an extent, if it is of a size that is kept. `evict` gets any that make room for it.
    #[inline]
    pub(crate) fn put(&self, address: usize, units: usize, mut evict: impl FnMut(usize)) -> bool {
        let size = bin_of(units);
        if units > CACHEABLE_UNITS || usize::from(self.counts[size].get()) == DEPTH {
            return false;
        }
        while self.bytes.get() + units * UNIT > CAP {
            self.evict_one(&mut evict);
        }
        let count = self.counts[size].get();
        self.addresses[size][usize::from(count) % DEPTH].set(address);
        self.counts[size].set(count + 1);
        self.bytes.set(self.bytes.get() + units * UNIT);
        true
    }

    pub(crate) fn holds(&self, address: usize, units: usize) -> bool {
        let size = bin_of(units);
        let held = |count: &Relaxed8| {
            self.addresses[size].iter().take(count.get().into()).any(|held| held.get() == address)
        };
        self.counts.get(size).is_some_and(held)
    }

    pub(crate) fn drain(&self, mut evict: impl FnMut(usize)) {
        while self.bytes.get() != 0 {
            self.evict_one(&mut evict);
        }
    }

    /// Takes the sizes in turn, so that none that is no longer used stays for long.
    fn evict_one(&self, evict: &mut impl FnMut(usize)) {
        let mut units = usize::from(self.victim.get());
        loop {
            units = round_up(units % CACHEABLE_UNITS + 1);
            if let Some(address) = self.take(Fit { units, align: 1 }) {
                self.victim.set(units as u8);
                return evict(address);
            }
        }
    }
}
