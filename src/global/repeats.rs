//! Freed blocks that are too large for the extent cache, in sizes that their thread asks for again and again.
//!
//! Such sizes are too many for a stack each, and such blocks too large to keep on speculation. So each request
//! that misses takes over one of a few slots, and the slot keeps a block only if another had that size already.

use crate::os::{Relaxed8, RelaxedUsize, Zeroable};
use crate::pool::{ExtentCache, UNIT};
use crate::size::MIB;

const SLOTS: usize = 4;

/// One thread at a time changes it. Empty when zeroed.
pub(super) struct Repeats {
    slots: [Slot; SLOTS],
    /// The slot to take over next.
    oldest: Relaxed8,
}

struct Slot {
    units: RelaxedUsize,
    /// 0 while it has no block.
    address: RelaxedUsize,
    is_repeat: Relaxed8,
}

// SAFETY: every field is an atomic integer, or an array of structures of them.
unsafe impl Zeroable for Repeats {}

impl Repeats {
    /// The most bytes that it holds.
    pub(super) const CAP: usize = 16 * MIB;

    /// Whether extents of this length are kept at all.
    #[inline]
    pub(super) fn suits(units: usize) -> bool {
        units <= Self::CAP / UNIT
    }

    fn held(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().filter(|slot| slot.address.get() != 0)
    }

    /// `evict` gets a block that makes way for this size.
    pub(super) fn take(&self, units: usize, evict: impl FnOnce(usize)) -> Option<usize> {
        if let Some(slot) = self.held().find(|slot| slot.units.get() == units) {
            return slot.take();
        }
        // Lengths up to 1 MiB are rounded to a few sizes, so two of them are often equal by chance.
        let enough = if ExtentCache::suits(units) { 2 } else { 1 };
        let is_repeat = self.slots.iter().filter(|slot| slot.units.get() == units).count() >= enough;
        let slot = &self.slots[usize::from(self.oldest.get()) % SLOTS];
        self.oldest.set(self.oldest.get().wrapping_add(1));
        slot.units.set(units);
        slot.is_repeat.set(is_repeat.into());
        if let Some(address) = slot.take() {
            evict(address);
        }
        None
    }

    /// Returns whether it kept the block.
    pub(super) fn put(&self, address: usize, units: usize) -> bool {
        let wants =
            |slot: &&Slot| slot.units.get() == units && slot.is_repeat.get() != 0 && slot.address.get() == 0;
        let slot = self.slots.iter().find(wants).filter(|_| self.bytes() + units * UNIT <= Self::CAP);
        if let Some(slot) = slot {
            slot.address.set(address);
        }
        slot.is_some()
    }

    pub(super) fn holds(&self, address: usize) -> bool {
        self.held().any(|slot| slot.address.get() == address)
    }

    pub(super) fn bytes(&self) -> usize {
        self.held().map(|slot| slot.units.get() * UNIT).sum()
    }

    /// Hands every block to `evict`, and forgets the sizes.
    pub(super) fn drain(&self, evict: impl FnMut(usize)) {
        self.slots.iter().filter_map(Slot::take).for_each(evict);
        self.slots.iter().for_each(|slot| slot.units.set(0));
    }
}

impl Slot {
    fn take(&self) -> Option<usize> {
        let address = self.address.get();
        self.address.set(0);
        (address != 0).then_some(address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of the requests miss, when each round takes a block of every size and then frees them.
    fn misses(rounds: usize, sizes: impl Fn(usize) -> Vec<usize>) -> usize {
        // SAFETY: it is `Zeroable`.
        let (repeats, mut misses) = (unsafe { std::mem::zeroed::<Repeats>() }, 0);
        for round in 0..rounds {
            let mut take = |units| {
                repeats.take(units, drop).unwrap_or_else(|| {
                    misses += 1;
                    misses
                })
            };
            let blocks = Vec::from_iter(sizes(round).into_iter().map(|units| (take(units), units)));
            blocks.into_iter().for_each(|(address, units)| _ = repeats.put(address, units));
            assert!(repeats.bytes() <= Repeats::CAP);
        }
        misses
    }

    #[test]
    fn sizes_that_come_again_soon_stop_missing() {
        for sizes in [&[4096][..], &[1024; 4], &[300, 700], &[300, 700, 300], &[300, 400, 500, 600]] {
            assert_eq!(misses(100, |_| sizes.into()), misses(10, |_| sizes.into()), "{sizes:?}");
        }
        assert_eq!(misses(100, |round| vec![300 + round]), 100);
        assert!(misses(100, |_| vec![4096; 2]) >= 100);
    }
}
