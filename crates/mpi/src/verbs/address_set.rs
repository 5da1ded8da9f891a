//! A set of addresses that takes no lock and never allocates, so that a `madvise` hook or a forked
//! child may use it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// An address is in one of this many places after its home. All are searched, so an emptied place
/// needs no mark.
const REACH: usize = 32;

/// Relaxed throughout: whoever asks about an address was handed it by the thread that inserted it.
pub(super) struct AddressSet<const PLACES: usize = { 1 << 18 }>([AtomicUsize; PLACES]);

impl<const PLACES: usize> AddressSet<PLACES> {
    pub(super) const fn new() -> Self {
        Self([const { AtomicUsize::new(0) }; _])
    }

    /// The places in which `address` may be.
    fn places(&self, address: usize) -> &[AtomicUsize] {
        let home = address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - PLACES.ilog2());
        let home = home.min(PLACES - REACH);
        &self.0[home..home + REACH]
    }

    /// Changes the first of the address's places that holds `old` to `new`. Returns whether there was one.
    fn replace(&self, address: usize, old: usize, new: usize) -> bool {
        if address == 0 {
            return false;
        }
        for place in self.places(address) {
            if place.load(Relaxed) == old && place.compare_exchange(old, new, Relaxed, Relaxed).is_ok() {
                return true;
            }
        }
        false
    }

    /// Adds an address. Returns `false` if there is no room.
    pub(super) fn insert(&self, address: usize) -> bool {
        self.replace(address, 0, address)
    }

    /// Takes an address out. Returns whether it was there.
    pub(super) fn remove(&self, address: usize) -> bool {
        self.replace(address, address, 0)
    }

    pub(super) fn contains(&self, address: usize) -> bool {
        self.replace(address, address, address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_set_refuses_and_loses_nothing() {
        const PLACES: usize = 1 << 18;
        static SET: AddressSet = AddressSet::new();
        let addresses = (1..=2 * PLACES).map(|number| 0x5555_0000_0000 + number * 272);
        let (kept, refused): (Vec<_>, Vec<_>) = addresses.partition(|&address| SET.insert(address));
        assert!(kept.len() > PLACES / 2 && refused.len() >= PLACES);
        assert!(!refused.iter().any(|&address| SET.contains(address) || SET.remove(address)));
        assert!(
            kept.iter()
                .all(|&address| SET.contains(address) && SET.remove(address) && !SET.contains(address))
        );
        assert!(!SET.insert(0) && !SET.contains(0) && !SET.remove(0));
    }
}
