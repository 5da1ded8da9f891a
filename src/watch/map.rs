//! A hash table from addresses to records, which takes nothing from the heap.
//!
//! It probes linearly and is at most half full, so every search ends at a vacant slot. A key is never 0.

use crate::os::{Errno, UnhookedVec, Zeroable};

pub(super) struct Map<V> {
    /// None, or a power of two of them.
    slots: UnhookedVec<Slot<V>>,
    len: usize,
}

#[derive(Clone, Copy)]
struct Slot<V> {
    key: usize,
    value: V,
}

// SAFETY: an integer, and a value that is `Zeroable`.
unsafe impl<V: Zeroable> Zeroable for Slot<V> {}

/// Spreads keys that differ only in their middle bits, as addresses do, over the low bits.
pub(super) fn spread(key: usize) -> usize {
    let product = key as u128 * 0x9E37_79B9_7F4A_7C15;
    (product >> 64) as usize ^ (product as usize).rotate_left(32)
}

impl<V: Zeroable + Copy> Map<V> {
    pub(super) const fn new() -> Self {
        Self { slots: UnhookedVec::new(), len: 0 }
    }

    /// The slot that has `key`, or the vacant one where it would go. `None` only while there are no slots.
    fn place(&self, key: usize) -> Option<usize> {
        let mask = self.slots.len().checked_sub(1)?;
        let mut places = (0..=mask).map(|step| spread(key).wrapping_add(step) & mask);
        places.find(|&place| self.slots[place].key == key || self.slots[place].key == 0)
    }

    fn find(&self, key: usize) -> Option<usize> {
        self.place(key).filter(|&place| self.slots[place].key != 0)
    }

    pub(super) fn get(&self, key: usize) -> Option<V> {
        self.find(key).map(|place| self.slots[place].value)
    }

    pub(super) fn get_mut(&mut self, key: usize) -> Option<&mut V> {
        self.find(key).map(|place| &mut self.slots[place].value)
    }

    /// The value of `key`, which is set to `new` if there was none.
    pub(super) fn get_or_insert(&mut self, key: usize, new: V) -> Result<&mut V, Errno> {
        debug_assert_ne!(key, 0);
        if 2 * (self.len + 1) > self.slots.len() {
            let mut larger = Self::new();
            larger.slots.extend((2 * self.slots.len()).max(256))?;
            for (key, value) in self.iter() {
                larger.get_or_insert(key, value)?;
            }
            *self = larger;
        }
        let place = self.place(key).ok_or(Errno(libc::ENOMEM))?;
        if self.slots[place].key == 0 {
            self.slots[place] = Slot { key, value: new };
            self.len += 1;
        }
        Ok(&mut self.slots[place].value)
    }

    pub(super) fn remove(&mut self, key: usize) -> Option<V> {
        let mut hole = self.find(key)?;
        let (value, mask) = (self.slots[hole].value, self.slots.len() - 1);
        let mut next = (hole + 1) & mask;
        while self.slots[next].key != 0 {
            // An entry moves into the hole if a search for it would pass there.
            if next.wrapping_sub(spread(self.slots[next].key)) & mask >= next.wrapping_sub(hole) & mask {
                self.slots[hole] = self.slots[next];
                hole = next;
            }
            next = (next + 1) & mask;
        }
        self.slots[hole].key = 0;
        self.len -= 1;
        Some(value)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (usize, V)> {
        self.slots.iter().filter(|slot| slot.key != 0).map(|slot| (slot.key, slot.value))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_tree_through_growth_and_removal() {
        let (mut map, mut model) = (Map::<usize>::new(), BTreeMap::new());
        for step in 0..100_000 {
            let key = (1 + spread(step) % 5000) << 12;
            assert_eq!(map.get_mut(key), model.get_mut(&key));
            if spread(!step).is_multiple_of(3) {
                assert_eq!(map.remove(key), model.remove(&key));
            } else {
                assert_eq!(map.get_or_insert(key, step).unwrap(), model.entry(key).or_insert(step));
            }
        }
        assert_eq!(map.iter().collect::<BTreeMap<_, _>>(), model);
    }
}
